"""`jit` gives what eager code gives, and compiles no more often than it must."""

import dataclasses
import math
import pickle
import types
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rich.console import Console

import monotensor as mt
from monotensor import nn, optim
from monotensor.transforms.jit import function
from monotensor.transforms.jit.bindings import find_bindings

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SCALE = 2.0


def compiles(jitted):
    return jitted.cache_info().compiles


def test_a_counter_counts_and_sees_eager_writes():
    count = mt.State(0)

    @mt.jit
    def tick():
        count.value += 1
        return count.value

    seen = [tick() for _ in range(4)]
    assert [int(x) for x in seen] == [1, 2, 3, 4]
    count.value = 10
    assert (int(tick()), int(count.value), compiles(tick)) == (11, 11, 1)


def test_a_failed_trace_or_call_changes_no_state():
    total = mt.State(np.zeros(3, np.float32))

    @mt.jit
    def add(x, at, branch):
        total.value += 1
        return x[at] if not branch or x.sum() > 0 else x

    with pytest.raises(mt.TraceError, match=r"(?s)mt\.cond.*test_jit\.py"):
        add(X, np.array([0]), True)
    with pytest.raises(IndexError):
        add(X, np.array([7]), False)
    assert_array_equal(total.value, 0)
    add(X, np.array([1]), False)
    assert_array_equal(total.value, 1)


def test_weights_are_frozen_until_they_change():
    model = nn.Linear(3, 4)
    fast = mt.jit(model)
    for _ in range(4):
        assert_allclose(fast(X), model(X), rtol=1e-5)
        model.weight.value *= 2
    assert compiles(fast) == 2
    assert "frozen" in fast.cache_info().reasons[-1]


def test_modes_and_attributes_take_effect():
    model = nn.Sequential(nn.Dropout(0.5))
    fast, ones = mt.jit(lambda x: model(x)), np.ones(64, np.float32)
    for _ in range(3):
        model.train()
        assert set(fast(ones).tolist()) == {0, 2}
        model.eval()
        assert set(fast(ones).tolist()) == {1}
    assert compiles(fast) == 2
    model.train()[0].p = 0.75
    assert set(fast(ones).tolist()) == {0, 4}


def scaled(x):
    return x * SCALE


def test_nothing_that_the_function_names_goes_stale(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Slots:
        gain: float = 1

    class Plain:
        gain = 1

    shift, options, slots, plain, table = (
        0,
        types.SimpleNamespace(gain=1, unused=0),
        Slots(),
        Plain(),
        UserDict(gain=[1]),
    )
    array = np.ones(3, np.float32)

    def eager(x):
        return scaled(x) * options.gain * slots.gain * plain.gain * table["gain"][0] * array + shift

    fast = mt.jit(eager)

    def check(expected):
        assert_array_equal(fast(X), eager(mt.tensor(X)))
        assert compiles(fast) == expected

    check(1)
    options.unused, shift = 5, int("0")
    monkeypatch.setitem(globals(), "SCALE", float("2"))
    check(1)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    check(2)
    assert fast.cache_info().reasons[-1] == "SCALE changed"
    shift = mt.ones(3)
    check(3)
    changes = [(options, "gain"), (slots, "gain"), (Plain, "gain"), (plain, "gain")]
    for number, (owner, name) in enumerate(changes, 4):
        setattr(owner, name, number)
        check(number)
    table["gain"][0] = 2
    check(8)
    array[1] = 5
    check(9)


def test_the_search_for_what_may_change_stays_out_of_libraries_and_runs_nothing():
    class Touchy:
        def __getattr__(self, name):
            raise RuntimeError(name)

    touchy, console, routine = Touchy(), Console(), numba.njit(lambda x: x)

    def eager(x):
        return x + 1 if x is not None else console.print(routine(getattr(touchy, x)))

    assert_array_equal(mt.jit(eager)(X), X + 1)
    assert len(find_bindings([("eager", eager)])) < 20


def test_a_log_that_the_function_keeps_is_no_reason_to_compile():
    log = []
    fast = mt.jit(lambda x: (log.append(x.shape), x + 1)[1])
    for _ in range(3):
        fast(X), fast(X[0])
    assert log == [(2, 3), (3,)]


def test_random_draws_advance_and_equal_the_eager_ones():
    def draw(x):
        return nn.dropout(x, 0.5) + mt.random.integers(0, 9, (64,))

    runs = []
    for each in (draw, mt.jit(draw)):
        mt.random.seed(3)
        runs.append([each(mt.ones(64)).tolist() for _ in range(5)] + [mt.random.bits((2,)).tolist()])
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs[1]))) == 6


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_numbers_are_run_time_values_that_act_as_in_eager_code(dtype):
    def eager(x, rate, step):
        decayed = rate * 0.9**step if step >= 0 and isinstance(rate, float) else 0
        return x * decayed + step, x.sum() * rate, x < step, x[step % 2], step + 1

    fast, x = mt.jit(eager), mt.tensor(X, dtype)
    for step in range(100):
        for got, wanted in zip(fast(x, 1 / (step + 3), step), eager(x, 1 / (step + 3), step), strict=True):
            assert_allclose(got, wanted, rtol=1e-15 if dtype == "float64" else 1e-6)
            assert getattr(got, "dtype", type(got)) == getattr(wanted, "dtype", type(wanted))
    assert compiles(fast) == 1


def test_scalars_of_numpy_are_numbers_too():
    def eager(x, rate, count):
        return x.sum() * (rate * np.float64(0.5)), x[:count] + count

    fast = mt.jit(eager)
    for rate in np.linspace(0, 1, 5):
        for got, wanted in zip(fast(X, rate, np.int32(1)), eager(mt.tensor(X), rate, np.int32(1)), strict=True):
            assert_array_equal(got, wanted, strict=True)
    assert compiles(fast) == 1


def test_offsets_and_rates_are_run_time_values():
    weight = mt.Param(np.zeros((2, 3), np.float32))
    sgd, cache, data = (
        optim.SGD({"weight": weight}),
        mt.State(np.zeros((9, 3), np.float32)),
        mt.arange(27.0).reshape(9, 3),
    )

    @mt.jit
    def step(at, rate):
        sgd.lr = rate
        sgd.step({"weight": data[at : at + 2]})
        cache.value = mt.dynamic_update_slice(cache.value, data.T[..., at : at + 1].T, (at, 0))

    for at in range(8):
        step(at, 1 / (at + 1))
    assert_allclose(weight.value, -sum(data[at : at + 2] / (at + 1) for at in range(8)), rtol=1e-6)
    assert_array_equal(cache.value[:8], data[:8])
    assert compiles(step) == 1
    with pytest.raises(mt.ShapeError):
        step(8, 1.0)  # the slice is cut short, as in eager code


def test_a_number_that_python_reads_selects_a_version():
    fast = mt.jit(lambda n, p: mt.ones(n) * (math.sqrt(p) if p > 4 else p))
    for _ in range(2):
        for n, p, wanted in [(2, 1.0, [1, 1]), (2, 3.0, [3, 3]), (1, 3.0, [3]), (1, 9.0, [3]), (1, 16.0, [4])]:
            assert fast(n, p).tolist() == wanted
    assert compiles(fast) == 4
    assert "a size or in a branch" in fast.cache_info().reasons[-1]


def test_an_axis_that_keeps_changing_becomes_symbolic():
    fast = mt.jit(lambda x, y: ((x + y).mean(0), x.shape[0]))
    for rows in range(2, 12):
        mean, count = fast(np.full((rows, 3), rows, np.float32), np.ones((rows, 3), np.float32))
        assert (mean.tolist(), count) == ([rows + 1] * 3, rows)
    assert compiles(fast) == 3
    assert fast(np.ones((5, 3), np.float32), X[:1])[0].tolist() == [1, 2, 3]
    with pytest.raises(mt.ShapeError):
        fast(np.ones((5, 3), np.float32), np.ones((4, 3), np.float32))


def test_the_cache_is_bounded_where_an_axis_cannot_be_symbolic(monkeypatch):
    monkeypatch.setattr(function, "MOST_VERSIONS", 3)
    fast = mt.jit(lambda x: sum(list(x)))
    with pytest.warns(UserWarning, match=r"compiled 4 times, last because the shapes \(5,\) are new"):
        assert [fast(np.ones(rows, np.float32)).item() for rows in range(2, 7)] == [2, 3, 4, 5, 6]
    assert fast.cache_info()[:2] == (5, 3)


def test_specs_are_checked_and_compile_once():
    fast = mt.jit(lambda x, k=1: x * k, mt.Spec(("rows", 3)))
    assert [fast(x=X[:rows], k=2).shape for rows in range(3)] == [(0, 3), (1, 3), (2, 3)]
    assert compiles(fast) == 1
    for bad, error in [(X.T, mt.ShapeError), (X[0], mt.ShapeError), (mt.tensor(X, "int32"), mt.DTypeError)]:
        with pytest.raises(error):
            fast(bad)


def test_nested_arguments_awkward_arrays_and_methods():
    class Model(nn.Module):
        def __init__(self, gain):
            self.gain = gain

        @mt.jit
        def forward(self, batch, *, mode):
            return {"x": batch["x"][0], "y": [batch["x"][0] * self.gain, None, mode]}

    for array in (X.T.copy(), X.T, X.T.astype(">f4")):
        for gain in (2, 3):
            result = Model(gain)({"x": [array]}, mode="train")
            assert_array_equal(result["y"][0], X.T * gain)
            assert result["y"][1:] == [None, "train"]
            assert not np.shares_memory(np.asarray(result["x"]), array)


def test_it_inlines_under_other_transforms_and_pickles():
    inner = mt.jit(scaled)
    assert_array_equal(mt.specialize(lambda x: inner(x) + 1, X)(X), X * 2 + 1)
    assert_array_equal(mt.jit(lambda x, k: inner(x * k))(X, 2.0), X * 4)
    assert compiles(inner) == 0
    assert_array_equal(pickle.loads(pickle.dumps(inner))(X), X * 2)


def test_threads_lose_no_update():
    total = mt.State(np.zeros(4096, np.float32))

    @mt.jit
    def add(x):
        total.value += x

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [1.0] * 400))
    assert_array_equal(total.value, 400)
    assert compiles(add) == 1


def test_a_traced_tensor_cannot_escape():
    kept = None

    @mt.jit
    def leak(x):
        nonlocal kept
        kept = x + 1

    with pytest.raises(mt.TraceError, match="kept"):
        leak(X)


def test_a_complex_number_is_returned_as_it_is():
    assert mt.jit(lambda x: (x + 1, 1j))(X)[1] == 1j


def test_a_number_passes_into_an_inner_jit():
    inner = mt.jit(lambda x, factor: x * factor)
    outer = mt.jit(lambda x, factor: inner(x, factor + 1))
    assert [outer(X, factor)[0, 1].item() for factor in (1.0, 2.0)] == [2, 3]
    assert outer.cache_info().compiles == 1
