"""The promises about numbers, shapes, indices and memory, each on every path."""

import ctypes
import ctypes.util
import mmap
from functools import partial

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.testing import references as ref
from tests.draws import normal
from tests.guard_pages import call_guarded
from tests.paths import assert_matches

inf, nan = np.inf, np.nan
f32, i32, i64 = (partial(np.array, dtype=dtype) for dtype in ("float32", "int32", "int64"))


def assert_all(results, expected, tolerance=0, scale=0.0):
    for number, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert_matches(got, want, tolerance, scale, f"result {number}")


# Numbers


def test_no_rewrite_hides_a_nan_or_an_infinity(path):
    def function(x):
        zeros = mt.zeros((x.shape[0], 2))
        return mt.isnan(x), x * 0, x - x, x / x, x == x, (x * 0).sum(), x @ zeros, x @ np.zeros((3, 1), "float32")

    zero = f32([nan, 0, nan])
    expected = [False, False, True], zero, zero, zero + 1, [True, True, False], f32(nan), f32([nan] * 2), f32([nan])
    assert_all(path(function, f32([inf, 2, nan])), expected)


def test_no_rewrite_drops_a_rounding_or_the_sign_of_zero(path):
    def function(x, wide):
        return (x + 2**24) - 2**24, wide.astype("float32").astype("float64"), x.astype("int32") + 0.0, 1 / (x + 0.0)

    x, wide = f32([0.25, 1.5, -0.0]), np.array([0.1, 1e300, 1 + 2**-40])
    assert_all(
        path(function, x, wide), [f32([0, 2, 0]), [float(f32(0.1)), inf, 1], f32([0, 1, 0]), f32([4, 1 / 1.5, inf])]
    )


def test_a_product_and_a_sum_are_rounded_apart(path):
    a, b = normal(100), normal(100, seed=1)
    assert_matches(path(lambda a, b, c: a * b - c, a, b, a * b), np.zeros(100, "float32"))


def test_a_recomputed_value_has_the_same_bits(path):
    x = np.tile(f32([1e11, 3e10]), (3, 1))
    got = path(lambda x: (mt.softmax(x * 0.3), mt.softmax(x.T * 0.3, 0).T, mt.log_softmax(x * 0.3)[:, 0]), x)
    assert_all(got, [f32(x > 5e10), f32(x > 5e10), f32([0, 0, 0])])


@pytest.mark.parametrize("length", [3, 83])
def test_extremes_keep_nan_and_ties_go_to_the_first(path, length):
    x = np.full((length, length), 4, "float32")
    x[:, 1:] = 9
    x[np.arange(1, length), np.arange(1, length)] = x[1:, -1] = nan

    def function(x, flipped):
        rows = [getattr(y, name)(axis) for name in names for y, axis in ((x, 1), (flipped, 0))]
        return *rows, nn.relu(x), mt.minimum(1, x), x.clip(5, 6)

    names = ("max", "min", "argmax", "argmin")
    rows = [getattr(x, name)(1) for name in names for _ in range(2)]
    assert_all(path(function, x, x.T.copy()), [*rows, x, np.minimum(1, x), x.clip(5, 6)])


def test_variance_and_the_norms_are_stable(path):
    got = path(lambda x: (x.var(), x.std(correction=1), mt.layer_norm(x)), f32([30000, 30001, 30002]))
    assert_all(got, [f32(2 / 3), f32(1), f32([-1, 0, 1] / np.sqrt(2 / 3 + 1e-5))], 4)


def test_long_sums_are_accurate_along_any_axis(path):
    def function(x, y):
        made = mt.full(x.shape, 0.3)
        return x.sum(0), y.sum(1), x.T.sum(1), y.T.sum(0), made.sum(0), x.mean(0) * 500000, x.sum() / 2 * mt.ones(2)

    x = np.full((500000, 2), 0.3, "float32")
    for got in path(function, x, x.T.copy()):
        np.testing.assert_allclose(got, [150000, 150000], rtol=1e-5)


def test_activations_hold_over_the_whole_range(path):
    def function(x):
        return nn.softplus(x), mt.tanh(x), mt.sigmoid(x), nn.gelu(x), nn.gelu(x, "tanh"), nn.silu(x)

    x = f32([-inf, -3e38, -200, -120, 0, 120, 200, 3e38, inf, nan])
    ramp = np.maximum(x, 0)
    expected = [ramp + f32(np.log(2)) * (x == 0), np.sign(x), (np.sign(x) + 1) / 2, ramp, ramp, ramp]
    assert_all(path(function, x), expected, 4)


def test_softmax_holds_over_the_whole_range(path):
    x = f32([[-30000, -30001], [3e38, 1e38], [-inf, 0], [-inf, -inf], [inf, 0], [nan, 0], [0, nan]])
    with np.errstate(all="ignore"):
        expected = [ref.wide(function)(x) for function in (ref.softmax, ref.log_softmax)]
    assert_all(path(lambda x: (mt.softmax(x), mt.log_softmax(x)), x), expected, 4)


def test_a_fully_masked_row_is_zero_in_attention_and_nan_in_softmax(path):
    def function(q, k, v, mask):
        plain = mt.softmax(mt.where(mask, q @ k.mT, -inf)) @ v
        return mt.attention(q, k, v, mask), mt.attention(q, k, v, mt.where(mask, 0, -inf)), plain

    mask = np.array([[False] * 5, [False, True, False, False, False], [False] * 5])
    v = normal(5, 4, seed=1)
    got = path(function, normal(3, 4), normal(5, 4), v, mask)
    assert_all(got, [np.where(mask.any(1)[:, None], v[1], f32(empty)) for empty in (0, 0, nan)])


def test_attention_keeps_a_nan_that_it_sees_and_no_other(path):
    q, k, v = normal(4, 3, 8), normal(4, 140, 8), normal(4, 140, 8, seed=1)
    k[:, 135:] = v[:, 135:] = k[0, 7] = nan  # past kv_length, and masked
    k[1, 3, 0], q[2, 1, 0], v[3, 130, 2] = nan, nan, inf
    arrays = q, k, v, np.arange(140) != 7, i64(135)
    got = path(lambda q, k, v, mask, n: mt.attention(q, k, v, mask, kv_length=n), *arrays)
    with np.errstate(all="ignore"):
        want = ref.wide(lambda q, k, v, mask, n: ref.attention(q, k, v, mask, kv_length=n))(*arrays)
    assert np.isfinite(want[0]).all()
    assert_matches(got, want, 32, 1)


def test_a_call_leaves_the_floating_point_mode_alone(path):
    maths, tiny = ctypes.CDLL(ctypes.util.find_library("m")), f32([1e-40, 1e-38])
    rounding = maths.fegetround()
    program = path.prepare(lambda x, i: x[i] * 0.5, path.spec(tiny), mt.Spec((), "int64"))
    assert program(tiny, i64(0)).view("int32") in (0, (tiny * 0.5).view("int32")[0])
    with pytest.raises(IndexError):
        program(tiny, i64(2))
    assert (tiny * 0.5).view("int32").all() and maths.fegetround() == rounding


def test_integer_division_floors_and_overflow_wraps(path):
    a, b = i32([-7, 7, 5, -(2**31), 2**31 - 1]), i32([4, -4, 0, -1, 2])
    got = path(lambda a, b: (a // b, a % b, a + b, a // 0, a // -1, a + 1 > a, abs(a) < 0), a, b)
    expected = [i32([-2, -2, 0, -(2**31), 2**30 - 1]), i32([1, -1, 0, 0, 1]), a + b, a * 0, -a]
    assert_all(got, [*expected, a != 2**31 - 1, a == -(2**31)])


def test_float_to_integer_saturates(path):
    x = f32([nan, 3e9, -3e9, -0.9, inf])
    got = path(lambda y: (y.astype("int32"), mt.tensor(x).astype("int32"), y.astype("uint8")), x)
    want = i32([0, 2**31 - 1, -(2**31), 0, 2**31 - 1])
    assert_all(got, [want, want, np.array([0, 255, 0, 0, 255], "uint8")])


def test_promotion(path):
    def function(x, long, short):
        return x * np.float64(0.5), x + long, short / short, short.sum(), short + 1, short * 0.5, (x > 1).sum()

    got = path(function, f32([1, 2]), i64([3, 4]), i32([2**31 - 1, 2]))
    assert_all(
        got, [f32([0.5, 1]), f32([4, 6]), f32([1, 1]), i64(2**31 + 1), i32([-(2**31), 3]), f32([2**30, 1]), i64(1)]
    )


def test_powers_by_a_number_agree_with_powers_by_a_tensor(path):
    x, exponents = f32([-inf, -2, -0.0, 0, 4, inf, nan]), (0, 1, 2, 3, -1, -0.5, 1.5)
    with np.errstate(all="ignore"):
        expected = [np.power(x, np.full_like(x, exponent)) for exponent in exponents]
    assert_all(path(lambda x: [x**exponent for exponent in exponents], x), expected, 4)


def _every_kind_of_kernel(x, y, places, mask):
    """`x` and `y` are (rows, columns), `places` is (rows,) and `mask` is (rows, rows)."""
    weight = normal(70, 37)
    return [
        *(x.tanh() + y, x.T, x[::-1, ::-1], x[:, ::2], x[:, ::-3], x[:, ::7], (x > 0) & (y > 0), x.astype("int8")),
        *(mt.concat([x, y], 1), x[places], x.T[:, places], x.reshape(-1)[places]),
        *(x.sum(), x.sum(0), x.sum(1), x.argmax(1), mask.any(1), x.softmax(0), x.softmax(1), mt.layer_norm(x)),
        *((x @ weight.T).tanh(), x.T @ y, x @ y.T, x[:1] @ y.T, mask.astype("float32") @ y + x),
        *(mt.attention(x, y, y, mask, causal=True), mt.attention(x, y, x, kv_length=places[0]) + y),
    ]


def _operands(rows):
    rng = np.random.default_rng(rows)
    return normal(rows, 37), normal(rows, 37, seed=1), rng.integers(0, rows, rows), rng.random((rows, rows)) < 0.8


def _program(path, rows, threads=None):
    """Its code is compiled once and then comes from the cache, whatever the number of threads."""
    rows = mt.Dim("rows", min=1) if path.symbolic else rows
    specs = mt.Spec((rows, 37)), mt.Spec((rows, 37)), mt.Spec((rows,), "int64"), mt.Spec((rows, rows), "bool")
    return path.prepare(_every_kind_of_kernel, *specs, backend=mt.NdArray(threads=threads))


def test_the_same_bits_on_every_run_and_with_any_number_of_threads(compiled_path):
    rows, runs = 300 if compiled_path.gpu else 1543, []
    arrays = _operands(rows)
    for threads in [None] * 2 if compiled_path.gpu else (1, 2, 3, 5):
        program = _program(compiled_path, rows, threads)
        assert program.metadata().get("threads") == threads
        runs += [[x.tobytes() for x in program(*arrays)] for _ in range(2)]
    assert all(run == runs[0] for run in runs)


# Shapes, indices, memory


def test_kernels_stay_inside_the_callers_buffers(compiled_path):
    program = _program(compiled_path, 1543)
    for rows in (1, 2, 7, 16, 33, 131) if compiled_path.symbolic else (1543,):
        call_guarded(program, _operands(rows), program(*_operands(rows)))


@pytest.mark.full
@pytest.mark.parametrize("rows", [1, 7, 33])
def test_small_kernels_stay_inside_the_callers_buffers(compiled_path, rows):
    program = _program(compiled_path, rows)
    call_guarded(program, _operands(rows), program(*_operands(rows)))


def test_empty_axes_and_rank_zero(path):
    def function(a, b, x):
        return a @ b, b.T @ b, b @ b.T, a.sum(1), a.prod(1), a.mean(1), (a > 0).all(1), a.softmax(1), x.sum() + x

    a, b = np.zeros((2, 0), "float32"), np.zeros((0, 3), "float32")
    expected = [a @ b, b.T @ b, b @ b.T, f32([0, 0]), f32([1, 1]), f32([nan, nan]), [True, True], a, f32(3)]
    assert_all(path(function, a, b, f32(1.5)), expected)
    with pytest.raises(mt.ShapeError, match="max"):
        path(lambda a: a.max(1), a)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i, 0],
        lambda x, i: x.T[:, i].sum(1),
        lambda x, i: x[i] @ np.ones((2, 5), "float32"),
        lambda x, i: x[:1].broadcast_to((3, 2))[i],
        lambda x, i: mt.ones(3)[i],
        lambda x, i: mt.arange(3)[i],
    ],
)
def test_indices_are_checked_and_negative_ones_count_from_the_end(path, use):
    x, places = f32([[10, 1], [20, 2], [30, 3]]), i64(np.arange(70) % 3)
    program = path.prepare(use, mt.Spec(x.shape), path.spec(places))
    for at, wrong in [(0, 3), (69, 3), (17, -4), (64, 2**32), (5, 2**63 - 1), (5, -(2**63))]:
        with pytest.raises(mt.BoundsError):
            program(x, np.where(np.arange(70) == at, wrong, places))
    assert_matches(program(x, places - 3), use(mt.tensor(x), mt.tensor(places)).numpy())


def test_narrow_and_unsigned_indices_do_not_wrap(path):
    x = np.arange(300, dtype="float32")
    assert_all(
        path(lambda x, i, j: (x[i], x[j]), x, np.array([-1, -128], "int8"), np.array([255, 0], "uint8")),
        [x[[-1, -128]], x[[255, 0]]],
    )
    with pytest.raises(mt.BoundsError):
        path(lambda x, i: x[i], x, np.array([2**64 - 1], "uint64"))


def test_slices_may_reach_far_beyond_an_axis(path):
    x = normal(5)
    keys = [slice(None, None, 2**64), slice(None, None, -(2**70)), slice(2**64, None), slice(-(2**64), 2**64, 2**62)]
    assert_all(path(lambda x: [x[key] for key in keys], x), [x[key] for key in keys])


def test_a_size_used_as_a_number_must_fit(path):
    x = np.ones((2, 3), "uint64")
    assert_matches(path(lambda x: x + x.size, x), x + 6)
    with pytest.raises(mt.Error):
        path(lambda x: x + (1 - x.shape[0]), x)


def test_a_product_of_constants_that_is_larger_than_they_are(path):
    """It is not folded until packing has padded a weight, and then its operand is a packed one."""
    weight = np.ones((19, 17), "float32")
    (got,) = path(lambda x: [x + mt.ones((20, 19)) @ weight], f32(1))
    assert_matches(got, np.full((20, 17), 20, "float32"))


@pytest.mark.parametrize("queries", [1, 3])
def test_kv_length_is_checked(path, queries):
    arrays = normal(queries, 4), normal(5, 4), i64(0)
    program = path.prepare(lambda q, k, n: mt.attention(q, k, k, kv_length=n), *map(path.spec, arrays))
    assert not program(*arrays).any()
    for wrong in (-1, 6, 2**40):
        with pytest.raises(mt.BoundsError):
            program(*arrays[:2], i64(wrong))


def test_every_call_checks_dtype_rank_and_sizes(compiled_path):
    x = normal(3, 4)
    program = compiled_path.prepare(lambda a, b: a + b, compiled_path.spec(x), compiled_path.spec(x))
    with pytest.raises(mt.DTypeError, match="must be float32, not float64; convert it"):
        program(x.astype("float64"), x)
    for wrong in (x[0], x[None], x[:2], x[:1], x.T):
        with pytest.raises(mt.ShapeError):
            program(x, wrong)


def test_any_layout_of_an_array_gives_the_right_result(path):
    x = normal(19, 21)
    unaligned = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, "uint8"), 1)
    unaligned[...] = x
    layouts = [x.T.copy().T, np.repeat(x, 2, 1)[:, ::2], x[::-1], unaligned, np.broadcast_to(x[0], x.shape)]
    program = path.prepare(lambda x: x * 2, path.spec(x))
    for array in (*layouts, np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)):
        assert_matches(program(array), array * 2)


def test_results_and_tensors_are_not_changed_afterwards(path):
    x, source = normal(4), normal(4, seed=1)
    kept, expected = mt.tensor(source), [x.copy(), x[::-1].copy(), source.copy(), x + source]
    program = path.prepare(lambda x: (x, x[::-1], kept, x + kept), path.spec(x))
    source[:] = 0
    first = program(x)
    x[:] = 0
    for result in program(x):
        result[:] = -1
    assert_all(first, expected)
    assert_matches(program(x)[2], expected[2])


def test_a_failed_call_leaves_state_and_earlier_reads_alone(path):
    total = mt.State(f32([1, 2]))

    def step(x, i):
        old = total.value
        total.value = old + x[i]
        return old

    x = f32([10, 20, 30])
    program = path.prepare(step, path.spec(x), mt.Spec((), "int64"))
    first = program(x, i64(0))
    with pytest.raises(IndexError):
        program(x, i64(3))
    assert_all([first, program(x, i64(1))], [f32([1, 2]), f32([11, 12])])


def test_offsets_are_64_bit(compiled_path):
    # Pages that are never touched take no memory.
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    x = np.frombuffer(mmap.mmap(-1, 5 * (2**30 + 3), flags), "uint8").reshape(5, -1)
    x[:, -1] = 1, 2, 3, 4, 5
    if compiled_path.gpu:
        with pytest.raises(MemoryError, match=r"binding limit|32 bits"):
            compiled_path(lambda x: x[:, -1], x)
        return
    got = compiled_path(lambda x, i: (x[:, -1], x[i, -2:], x[:, -20:].max(1)), x, i32([4, 2]))
    assert_all(got, [x[:, -1], x[[4, 2], -2:], x[:, -1]])


@pytest.mark.parametrize("shape", [(2**46,), (2**40, 2**40)])
def test_a_size_that_cannot_be_allocated_is_a_memory_error(path, shape):
    with pytest.raises(MemoryError, match=r"\d"):
        path(lambda x: x.sum().broadcast_to(shape) + 1, f32([1, 2]))
    with pytest.raises(MemoryError, match=r"\d"):
        path(lambda x: mt.ones((x.shape[0], *shape)), f32([1, 2]))
