"""Indexing against NumPy: eager, and traced with symbolic sizes."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import monotensor as mt
from monotensor.tensors.graph import Graph, replay
from monotensor.tensors.tracer import Tracer
from tests.paths import assert_matches

BOUNDS = st.none() | st.integers(-6, 6)
PLACES = st.integers(-3, 3)
ITEMS = st.one_of(
    PLACES,
    PLACES.map(np.int8),
    PLACES.map(np.array),
    st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, 3, -1, -2])),
    st.sampled_from([None, ..., slice(None)]),
    st.lists(PLACES, min_size=1, max_size=2),
    st.lists(PLACES, min_size=1, max_size=3).map(lambda places: np.array(places, "int16")[:, None]),
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([4, 5, 3, 1, 0]), max_size=4), st.lists(ITEMS, max_size=4).map(tuple))
def test_any_key_agrees_with_numpy(shape, key):
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    try:
        want = x[key]
    except IndexError:
        with pytest.raises((mt.BoundsError, mt.ShapeError)):
            mt.tensor(x)[key]
    else:
        assert_matches(mt.tensor(x)[key].numpy(), want)


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_a_slice_of_a_symbolic_axis_is_right_at_every_size(step):
    keys = [slice(*bounds, step) for bounds in itertools.product([None, -7, -3, -1, 0, 1, 2, 5], repeat=2)]
    tracer = Tracer(mt.NdArray())
    x = tracer.input((mt.Dim("n"),), mt.int64)
    with tracer.active():
        graph = Graph((x.native,), tuple(x[key].native for key in keys))
    assert not tracer.assumptions.guards
    for size in range(9):
        for key, got in zip(keys, replay(graph, mt.arange(size)), strict=True):
            assert_matches(got.numpy(), np.arange(size)[key], label=f"{key} of {size}")


def test_an_empty_list_selects_nothing():
    assert mt.ones((3, 4))[[]].shape == (0, 4)


def test_numpy_integers_serve_as_counts_and_axes():
    x = mt.arange(6)
    assert [part.tolist() for part in x.split(np.int64(2), np.int8(0))] == [[0, 1, 2], [3, 4, 5]]
    assert x.reshape(np.array([2, 3])).sum(np.int32(1)).tolist() == [3, 12]
    assert mt.arange(np.uint8(200), np.uint8(100), np.int8(-128)).tolist() == [200]
    assert mt.arange(np.int8(-100), np.int8(100), np.uint8(150)).tolist() == [-100, 50]
