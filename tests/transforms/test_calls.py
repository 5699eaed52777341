"""What a specialised function accepts, returns and refuses."""

import collections
import gc
import json
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def add():
    return mt.specialize(lambda x, y: x + y, mt.Spec(("n", 3)), mt.Spec(("n", 3)))


def rows(count):
    return RANDOM.standard_normal((count, 3), np.float32)


def test_arrays_give_arrays_and_tensors_give_tensors(add):
    x, y = rows(4), rows(4)
    assert type(add(x, y)) is np.ndarray
    result = add(mt.tensor(x), y)
    assert isinstance(result, mt.Tensor)
    np.testing.assert_array_equal(result.numpy(), x + y, strict=True)


def test_inputs_go_by_position_or_name(add):
    x, y = rows(2), rows(2)
    np.testing.assert_array_equal(add(y=y, x=x), x + y)
    np.testing.assert_array_equal(add(x, y=y), x + y)
    for args, named, message in [
        ((x,), {}, "is missing 'y'"),
        ((x, y, x), {}, "got 3 arguments"),
        ((x, y), {"x": x}, "got 'x' twice"),
        ((x, y), {"z": x}, "has no 'z'"),
    ]:
        with pytest.raises(TypeError, match=message):
            add(*args, **named)


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        unaligned,
        lambda x: np.repeat(x, 2, axis=0)[::2],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.view(np.recarray),
        np.ndarray.tolist,
    ],
)
def test_any_layout_gives_the_same_result(add, disguise):
    x, y = rows(5), rows(5)
    np.testing.assert_array_equal(add(disguise(x), y), x + y, strict=True)


def test_wrong_inputs_name_the_cause_and_the_line(add):
    x = rows(2)
    with pytest.raises(mt.DTypeError, match=r"(?s)y must be float32, not float64.*asarray.*test_calls\.py"):
        add(x, x.astype(float))
    with pytest.raises(mt.ShapeError, match=r"x must have shape \(n, 3\), not \(3,\)"):
        add(x[0], x)
    with pytest.raises(mt.ShapeError, match="n is 2 in x"):
        add(x, rows(1))
    with pytest.raises(mt.DTypeError, match="masked"):
        add(np.ma.masked_less(x, 0), x)
    for junk in (None, "text", object(), {"a": 1}):
        with pytest.raises(mt.DTypeError, match="x must be float32"):
            add(junk, x)


def test_integers_of_another_width_are_taken_if_they_fit():
    double = mt.specialize(lambda i: i * 2, mt.Spec(("n",), "int32"))
    for dtype in ("int8", "int64", "uint64", "longlong"):
        np.testing.assert_array_equal(double(np.array([1, 100], dtype)), np.array([2, 200], "int32"), strict=True)
    with pytest.raises(mt.DTypeError, match=f"cannot hold its value {2**31}"):
        double(np.array([1, 2**31]))
    with pytest.raises(mt.DTypeError, match="not float64"):
        double([0.5])


def test_python_numbers_are_run_time_values():
    scale = mt.specialize(lambda x, factor: x * factor, rows(1), 0.5)
    x = rows(1)
    np.testing.assert_array_equal(scale(x, 3.0), x * 3)
    np.testing.assert_array_equal(scale(x, 2), x * 2)


@pytest.mark.parametrize("count", [2, 5000])
def test_out_is_filled_and_returned(add, count):
    x, y = rows(count), rows(count)
    for out in (np.empty_like(x), np.empty((3, count), np.float32).T, unaligned(x), x.astype(">f4")):
        assert add(x, y, out=out) is out
        np.testing.assert_array_equal(out, x + y)


def test_out_may_overlap_an_input():
    flip = mt.specialize(lambda x: x[::-1] * 2, mt.Spec(("n",)))
    x = np.arange(1000, dtype=np.float32)
    expected = x[::-1] * 2
    flip(x, out=x)
    np.testing.assert_array_equal(x, expected)


def test_a_wrong_out_is_refused(add):
    x = rows(2)
    with pytest.raises(mt.ShapeError, match=r"must have shape \(2, 3\)"):
        add(x, x, out=rows(3))
    with pytest.raises(mt.DTypeError, match="of float32"):
        add(x, x, out=np.empty((2, 3)))
    with pytest.raises(mt.DTypeError, match="read-only"):
        add(x, x, out=np.broadcast_to(x.copy(), x.shape))


def test_nested_arguments_and_results():
    def mix(pair, extra, unused):
        return {"sum": pair[0] + extra["w"], "both": [pair[1], (pair[1], None)], "count": pair[0].shape[0]}

    spec = mt.Spec(("n", 3))
    fast = mt.specialize(mix, (spec, spec), {"w": spec}, None)
    a, b, w = rows(2), rows(2), rows(2)
    result = fast([a, b], {"w": w})
    np.testing.assert_equal(result, {"sum": a + w, "both": [b, (b, None)], "count": 2})
    assert not np.shares_memory(result["both"][0], b)
    assert not np.shares_memory(result["both"][0], result["both"][1][0])
    with pytest.raises(TypeError, match=r"extra must be a dict with the keys \['w'\]"):
        fast((a, b), {"v": w})


@pytest.mark.parametrize("count", [2, 5000])
def test_a_result_is_its_callers_alone(add, count):
    x = rows(count)
    first = add(x, x)
    add(x, -x)
    np.testing.assert_array_equal(first, x + x)
    assert first.flags.writeable and first.flags.c_contiguous


def test_calls_keep_no_reference():
    pick = mt.specialize(lambda x, i: (x[i], x), mt.Spec(("n",)), mt.Spec((), "int64"))
    x, good, bad, dtype = np.ones(9000, np.float32), np.array(0), np.array(9000), np.dtype("float32")
    out = pick(x, good)

    def counts():
        for _ in range(100):
            pick(x, good), pick(x, good, out=out)
            with pytest.raises(IndexError):
                pick(x, bad)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, good, bad, dtype, out, *out)]

    assert counts() == counts()


def test_a_size_that_cannot_be_allocated_is_a_memory_error():
    outer = mt.specialize(lambda x: x[:, None, None] * x[:, None] * x, mt.Spec(("n",)))
    with pytest.raises(MemoryError, match=r"3\.55 PiB"):
        outer(np.ones(100_000, np.float32))
    with pytest.raises(MemoryError, match="n = 3000000"):
        outer(np.ones(3_000_000, np.float32))
    inside = mt.specialize(lambda x: (x[:, None] * x).exp() @ x[:, None].broadcast_to((x.shape[0], 2)), mt.Spec("n"))
    with pytest.raises(MemoryError, match=r"36,000,.* bytes for the workspace"):
        inside(np.ones(3_000_000, np.float32))
    assert inside(np.zeros(2, np.float32)).shape == (2, 2)


def test_ledger_profile_metadata_and_explain():
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 16))
    fast = mt.specialize(model, mt.Spec(("batch", 16)))
    assert fast.memory_ledger(batch=10) == {
        "weights": 4 * (16 * 128 + 128 + 128 * 16 + 16),
        "state": 0,
        "workspace 0": 4 * 10 * 128,
        "input x": 4 * 10 * 16,
        "output result": 4 * 10 * 16,
    }
    with pytest.raises(mt.ShapeError, match="batch"):
        fast.memory_ledger()
    profile = fast.profile(np.ones((10, 16), np.float32))
    assert [name.partition(": ")[2] for name, _ in profile.launches] == ["matmul, add, maximum", "matmul, add"]
    assert all(time >= 0 for _, time in profile.launches)
    metadata = json.loads(json.dumps(fast.metadata()))
    assert metadata["entries"][0]["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 16]}]
    assert "stored because matmul reads it many times" in fast.explain()
    for stage, text in {"graph": "matmul(", "kernels": "Product(", "loops": "for v", "llvm": "define "}.items():
        assert text in fast.explain(stage)
    assert "run0:" in fast.explain("assembly")


def test_closing_is_final_and_harmless_twice():
    x = rows(1)
    with mt.specialize(lambda x: -x, x) as fast:
        other, call = fast.session(), fast.run
    fast.close()
    for use in (lambda: fast(x), lambda: call(x), fast.session, fast.explain):
        with pytest.raises(mt.BackendError, match="closed"):
            use()
    np.testing.assert_array_equal(other(x), -x)


def test_a_pickle_holds_the_graph_and_not_the_code():
    model = nn.Sequential(nn.Linear(3, 70), nn.GELU())
    fast, x = mt.specialize(model, mt.Spec((mt.Dim("n", max=9), 3))), rows(4)
    data = pickle.dumps(fast)
    assert b"\x7fELF" not in data
    copy = pickle.loads(data)
    np.testing.assert_array_equal(copy(x), fast(x))
    with pytest.raises(mt.ShapeError, match="n <= 9"):
        copy(rows(10))


Pair = collections.namedtuple("Pair", ["low", "high"])


def test_named_tuples_keep_their_class():
    x = np.ones(2, np.float32)
    fast = mt.specialize(lambda pair: Pair(pair.low - 1, pair.high + 1), Pair(x, x))
    from_array = mt.specialize(lambda x: Pair(x - 1, x + 1), x)
    for result in (fast(Pair(x, x)), pickle.loads(pickle.dumps(fast))((x, x)), from_array(x)):
        assert (result.low[0], result.high[0]) == (0, 2)


def test_a_python_float_keeps_its_digits_beside_float64():
    x = np.ones(1)
    assert mt.specialize(lambda x, scale: x * scale, x, 1.0)(x, 0.1)[0] == 0.1


def test_float64_arrays_are_not_narrowed_inside_a_list_or_a_wrapper():
    class Table:
        def __array__(self, dtype=None, copy=None):
            return np.ones((1, 2))

    fast = mt.specialize(lambda x: x, mt.Spec((1, 2)))
    for value in ([np.ones(2)], Table()):
        with pytest.raises(mt.DTypeError, match="must be float32, not float64"):
            fast(value)


def test_the_ledger_takes_only_whole_sizes():
    with pytest.raises(mt.DTypeError, match="needs integers"):
        mt.specialize(lambda x: x, mt.Spec(("n",))).memory_ledger(n=2.5)


def test_a_dropped_program_and_model_free_their_weights_without_a_collection():
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
        mt.specialize(model, mt.Spec(("n", 256))).close()
        del model
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(trace.size for trace in arrays.traces) < 256 * 256
