"""The promises about running totals, updates, offsets and data-dependent sizes, on every path."""

from functools import partial

import numpy as np
import pytest

import monotensor as mt
from tests.guard_pages import call_guarded
from tests.paths import assert_matches

inf, nan = np.inf, np.nan
f32 = partial(np.array, dtype="float32")


def test_running_extremes_keep_nan(path):
    highs, lows, total = path(lambda x: (x.cummax(), x.cummin(), x.logsumexp()), f32([4, 2, nan, 9, -9]))
    assert_matches(highs, f32([4, 4, nan, nan, nan]))
    assert_matches(lows, f32([4, 2, nan, nan, nan]))
    assert np.isnan(total)


def test_logsumexp_holds_over_the_whole_range(path):
    x = f32([[-inf, -inf], [inf, 0], [-30000, -30000], [-inf, 200]])
    assert_matches(path(lambda x: x.logsumexp(1), x), f32([-inf, inf, np.log(2) - 30000, 200]), 2)


def test_repeated_indices_add_all_and_set_the_last(path):
    def function(i, v):
        return mt.zeros(3).at[i].add(v), mt.zeros(3).at[i].set(v)

    assert [x.tolist() for x in path(function, np.array([2, 2, 0]), f32([1, 5, 7]))] == [[7, 0, 6], [7, 0, 5]]


@pytest.mark.parametrize(
    ("use", "right", "wrong"),
    [
        (lambda x, i: x.at[i].set(1), (-5, 4), (-6, 5, 2**40)),
        (lambda x, i: mt.one_hot(i, x.shape[0]), (0, 4), (5,)),
        (lambda x, i: mt.dynamic_slice(x, i, 2), (0, 3), (-1, 4, 2**63 - 1)),
        (lambda x, i: mt.dynamic_update_slice(x, x[:2], i), (0, 3), (-1, 4, -(2**63))),
        (lambda x, i: mt.nonzero(x < i, size=3), (0, 3), (4,)),
        (lambda x, i: mt.repeat(x, i, size=10), (0, 2), (-1, 3)),
        (lambda x, i: mt.bincount(i[None], size=3), (0, 2), (-1, 3)),
    ],
)
def test_indices_offsets_and_bounds_are_checked(path, use, right, wrong):
    x = np.arange(5, dtype="float32")
    program = path.prepare(use, path.spec(x), mt.Spec((), "int64"))
    for value in wrong:
        with pytest.raises(IndexError):
            program(x, np.array(value))
    for value in right:
        program(x, np.array(value))


def test_updates_stay_inside_the_callers_buffers(compiled_path):
    def function(x, i):
        blocks = x.at[1:, -3:].set(0), mt.dynamic_update_slice(x, x[:1], i[0]), mt.pad(x, 2, "reflect")
        return [x.at[i].add(1), x.at[:, i].max(x[:, :1]), x.cumsum(1), *blocks]

    arrays = np.arange(5 * 19, dtype="float32").reshape(5, 19), np.array([4, 0, -1])
    program = compiled_path.prepare(function, *map(compiled_path.spec, arrays))
    call_guarded(program, arrays, program(*arrays))


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, x: x[x > 1],
        lambda xp, x: x[1:, x[0] > 0],
        lambda xp, x: x[x[:, 0] > 0, [1]],
        lambda xp, x: x[x.max() > 0],
        lambda xp, x: xp.nonzero(x)[1],
        lambda xp, x: xp.argwhere(x),
        lambda xp, x: xp.unique(x),
        lambda xp, x: xp.bincount(x[0]),
        lambda xp, x: xp.repeat(x, x[0], 1),
    ],
)
def test_sizes_that_depend_on_data_run_eagerly_and_name_the_bound_under_tracing(use):
    x = np.array([[0, 2, 1], [2, 0, 3]])
    for _ in range(6):  # enough to be planned
        x = x[::-1]
        assert_matches(use(mt, mt.tensor(x)).numpy(), use(np, x))
    with pytest.raises(mt.TraceError, match=r"(?s)depends on data.*size=.*test_semantics_indexing"):
        mt.specialize(partial(use, mt), x)


def test_updates_agree_with_numpy_for_random_keys():
    rng, x = np.random.default_rng(0), np.arange(81).reshape(3, 3, 3, 3)
    arrays = [[2, 0], [[1], [1], [-1]], np.array([True, False, True]), np.arange(9).reshape(3, 3) % 5 == 0]
    items = [0, -1, None, ..., np.s_[:], np.s_[1:], np.s_[::-1], np.s_[::2], np.s_[2:0:-2], np.s_[3:], *arrays]
    for _ in range(1500):
        key = tuple(items[n] for n in rng.integers(len(items), size=rng.integers(5)))
        try:
            selected = x[key]
        except IndexError:
            with pytest.raises(mt.Error):
                mt.tensor(x).at[key].add(1)
            continue
        assert_matches(mt.tensor(x)[key].numpy(), selected, label=str(key))
        for values in (7, rng.integers(99, size=selected.shape), rng.integers(99, size=selected.shape[-1:])):
            want = x.copy()
            np.add.at(want, key, np.broadcast_to(values, selected.shape))
            assert_matches(mt.tensor(x).at[key].add(values).numpy(), want, label=str(key))
