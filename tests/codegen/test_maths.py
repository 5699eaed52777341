"""The compiled maths functions against references of higher precision, on every instruction set."""

import itertools
import math
from functools import cache

import mpmath
import numpy as np
import pytest

import monotensor as mt
from monotensor.codegen.target import AVX2, AVX512, SSE, runs_here
from tests.gpus import PORTABLE, WHOLE, gpu
from tests.paths import GPU_EAGER

DTYPES = ("float32", "float64")
pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="float64 needs a wider reference")
WIDER = {"float32": np.float64, "float64": np.longdouble}


def _through_mpmath(function, x):
    def one(value):
        exact = function(mpmath.mpf(float(value)))
        return np.longdouble(float(exact)) + float(exact - float(exact))

    with mpmath.workprec(80):
        return np.array([one(value) for value in x])


def _erf(x):
    if x.dtype == np.float64:
        return np.frompyfunc(math.erf, 1, 1)(x).astype(x.dtype)
    return np.copysign(_through_mpmath(mpmath.erf, np.clip(x, -30, 30)), x)


def _gelu(x):
    if x.dtype == np.float64:
        share = np.frompyfunc(math.erfc, 1, 1)(-x * math.sqrt(0.5)).astype(x.dtype) / 2
    else:
        share = _through_mpmath(mpmath.ncdf, np.clip(x, -50, 50))
    return np.where(x == -np.inf, 0, x * share)


_UNARY = "exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
UNARY = {name: getattr(np, name) for name in _UNARY.split()} | {
    "erf": _erf,
    "gelu": _gelu,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
BINARY = {name: getattr(np, name) for name in ("atan2", "hypot", "pow", "floor_divide", "remainder")}
EXACT = ("floor_divide", "remainder")
GELU_TAIL_BOUND = {"float32": 5e-8, "float64": 2e-16}


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)


def any_floats(rng, dtype, count):
    """Spread evenly over the exponents."""
    x = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(x), np.nan, x)


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.tiny, 1.5 * info.tiny, 3 * info.tiny, info.eps, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3]
    sizes += [200, 2.0**info.nmant + 1, 2.0 ** (info.nmant + 1), 1e30, info.max / 3, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


@cache
@np.errstate(all="ignore")
def arguments(dtype, arity, count):
    """The special values, and `count` arguments from each region that some function finds hard."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def spread(low, high):
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(low, high, count)

    def uniform(bound):
        return rng.uniform(-bound, bound, count)

    def anything():
        return any_floats(rng, dtype, count)

    overflow = math.log(info.max)
    if arity == 1:
        closest_to_quarter_turn = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]  # in float32 and float64
        regions = [
            *(special_values(dtype), closest_to_quarter_turn, anything(), spread(-30, 45)),
            *(uniform(1), uniform(2), uniform(10), uniform(overflow + 2), spread(info.minexp, info.minexp + 6)),
            np.sign(uniform(1)) * (1 + spread(-info.nmant, 0)),
            np.sign(uniform(1)) * (overflow + uniform(2)),
            np.rint(spread(0, 24)) * (np.pi / 2),
        ]
        return (flushed(np.concatenate([np.asarray(x, dtype) for x in regions])),)

    near_one, wide, divisor = (1 + spread(-12, -1)).astype(dtype), abs(anything()), spread(-9, 9).astype(dtype)
    pairs = [
        zip(*itertools.product(special_values(dtype), repeat=2), strict=True),
        (anything(), anything()),
        (uniform(10), uniform(10)),
        (uniform(10), np.rint(uniform(40))),
        (spread(-40, 40), spread(-40, 40)),
        (near_one, uniform(overflow + 1) / np.log(near_one)),
        (wide, uniform(overflow + 1) / np.log(wide)),
        (divisor * np.rint(spread(0, info.nmant + 2)), divisor),
        (spread(info.minexp, info.minexp + 60), spread(info.minexp, info.minexp + 30)),
        (spread(info.maxexp - 4, info.maxexp), spread(info.maxexp - 30, info.maxexp)),
    ]
    return tuple(flushed(np.concatenate([np.asarray(x, dtype) for x in side])) for side in zip(*pairs, strict=True))


@np.errstate(all="ignore")
def reference(name, operands):
    dtype = operands[0].dtype.name
    return (UNARY | BINARY)[name](*(x.astype(dtype if name in EXACT else WIDER[dtype]) for x in operands))


@np.errstate(all="ignore")
def ulps(name, operands, got, true):
    """The error of each result; infinite for a wrong NaN, infinity or sign. Below the least normal, 0 is right too."""
    info, rounded = np.finfo(got.dtype), true.astype(got.dtype)
    unit = np.ldexp(true.dtype.type(1), np.maximum(np.frexp(true)[1] - 1, info.minexp) - info.nmant)
    if name == "gelu":
        unit = np.where(operands[0] < -1, GELU_TAIL_BOUND[got.dtype.name] / 4, unit)
    # An overflow counts as the first number past the greatest, so that a near miss of it is measured like any other.
    beyond = np.copysign(true.dtype.type(2) ** info.maxexp, got)
    error = abs(np.where(np.isinf(got), beyond, got) - true) / unit
    error[(got == 0) & (abs(true) < info.tiny * (1 + 4 * info.eps)) | np.isinf(got) & (got == rounded)] = 0
    signed = (name != "gelu") | (operands[0] >= -1)
    error[np.isnan(error) | signed & (np.signbit(got) != np.signbit(true))] = np.inf
    error[np.isnan(got) & np.isnan(true)] = 0
    return error


def every_unary(x):
    return {name: getattr(mt.nn if name == "gelu" else mt, name)(x) for name in UNARY}


def every_binary(x, y):
    return {name: getattr(mt, name)(x, y) for name in BINARY}


def specialized(target, dtype, *shapes):
    function = every_unary if len(shapes) == 1 else every_binary
    return mt.specialize(function, *(mt.Spec(shape, dtype) for shape in shapes), target=target)


@cache
def of_any_size(target, dtype, arity):
    return specialized(target, dtype, *[("n",)] * arity)


@pytest.fixture(params=[AVX512, AVX2, SSE], ids=lambda target: target.name)
def target(request):
    if not runs_here(request.param):
        pytest.skip(f"this CPU cannot run {request.param.name}")
    return request.param.name


@cache
def expected(name, dtype, count):
    """Which of the arguments are checked, and the true results for them."""
    operands = arguments(dtype, 1 + (name in BINARY), count)
    checked = np.arange(len(operands[0]))
    if dtype == "float64" and name in ("erf", "gelu"):  # mpmath is slow
        checked = checked[(checked < len(special_values(dtype))) | (checked % 20 == 0)]
    return checked, reference(name, [x[checked] for x in operands])


def assert_accurate(name, operands, got, true, slack=0):
    errors = ulps(name, operands, got, true)
    worst = errors.argmax()
    assert errors[worst] <= (0 if name in EXACT else 4 + slack), (
        f"{name}{tuple(x[worst] for x in operands)} is {got[worst]!r}, not {true[worst]!r}: {errors[worst]} ulp"
    )


def assert_same_bits(got, wanted):
    for name in wanted:
        a, b = (np.where(np.isnan(x), np.nan, x) for x in (got[name], wanted[name]))
        assert a.tobytes() == b.tobytes(), name


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("arity", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_and_sweeps(target, dtype, arity, count):
    operands = arguments(dtype, arity, count)
    for name, got in of_any_size(target, dtype, arity)(*operands).items():
        checked, true = expected(name, dtype, count)
        assert_accurate(name, [x[checked] for x in operands], got[checked], true)


@pytest.mark.full
@pytest.mark.parametrize("arity", [1, 2])
@pytest.mark.parametrize(("device", "dtype"), [(WHOLE, "float32"), (WHOLE, "float64"), (PORTABLE, "float32")])
def test_special_values_and_sweeps_on_the_gpu(device, dtype, arity, count=20_000):
    operands, backend = arguments(dtype, arity, count), gpu(device)
    for name in UNARY if arity == 1 else BINARY:
        got = getattr(mt.nn if name == "gelu" else mt, name)(*[mt.tensor(x, backend=backend) for x in operands]).numpy()
        checked, true = expected(name, dtype, count)
        assert_accurate(name, [x[checked] for x in operands], got[checked], true, GPU_EAGER.slack)


@pytest.mark.full
@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "gelu"])
def test_activations_where_their_errors_peak(target, name):
    program = mt.specialize(getattr(mt.nn if name == "gelu" else mt, name), mt.Spec(("n",)), target=target)
    start, stop = np.array([2**-4, 32], "float32").view("int32")
    sizes = np.arange(start, stop, 41, dtype="int32").view("float32")
    for x in (sizes, -sizes):
        assert_accurate(name, [x], program(x), reference(name, [x]))


@pytest.mark.parametrize("arity", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_result_depends_on_neither_its_neighbours_nor_its_place(target, dtype, arity):
    program, operands = of_any_size(target, dtype, arity), arguments(dtype, arity, 2000)
    whole = program(*operands)
    order = np.random.default_rng(1).permutation(len(operands[0]))
    for picks in (order, *np.split(order, np.arange(1, 40).cumsum())[:-1]):
        assert_same_bits(program(*(x[picks] for x in operands)), {name: y[picks] for name, y in whole.items()})


@pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("arity", [1, 2])
def test_a_short_vector_has_the_bits_of_a_long_one(target, arity, size):
    operands = arguments("float32", arity, 40)
    whole, short = of_any_size(target, "float32", arity)(*operands), specialized(target, "float32", *[(size,)] * arity)
    for start in range(0, len(operands[0]) - size, size):
        part = slice(start, start + size)
        assert_same_bits(short(*(x[part] for x in operands)), {name: y[part] for name, y in whole.items()})


@pytest.mark.parametrize("shapes", [[("n", 1), ("n",)], [("n",), ("n", 1)]], ids=["first", "second"])
def test_one_operand_may_be_the_same_in_every_lane(target, shapes):
    values = special_values("float32")
    operands = [values if len(shape) == 1 else values[:, None] for shape in shapes]
    got = specialized(target, "float32", *shapes)(*operands)
    assert_same_bits(got, of_any_size(target, "float32", 2)(*(x.ravel() for x in np.broadcast_arrays(*operands))))


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_people_expect_to_be_exact(target, dtype):
    unary, binary = (of_any_size(target, dtype, arity) for arity in (1, 2))
    counts = np.arange(11, dtype=dtype)
    at_zero, far = unary(counts[:1]), unary(np.array([-np.inf, -200, 200, np.inf], dtype))
    assert [at_zero[name][0] for name in ("exp", "cos", "cosh", "sigmoid")] == [1, 1, 1, 0.5]
    assert far["tanh"].tolist() == far["erf"].tolist() == [-1, -1, 1, 1]
    assert far["gelu"].tolist() == [0, 0, 200, np.inf]
    assert far["sigmoid"][[0, 2, 3]].tolist() == [0, 1, 1]
    assert (unary(2**counts)["log2"] == counts).all()
    assert (unary(10**counts)["log10"] == counts).all()
    bases, exponents = (x.ravel() for x in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    assert (binary(bases.astype(dtype), exponents.astype(dtype))["pow"] == bases**exponents).all()
    assert binary(np.array([3, 5, 8], dtype), np.array([4, 12, 15], dtype))["hypot"].tolist() == [5, 13, 17]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_exponential_inside_softmax(target, dtype):
    x = np.append(-np.geomspace(1e-9, 800, 2000), [-np.inf, np.nan]).astype(dtype)
    rows = np.stack([np.zeros_like(x), x], axis=1)
    got = mt.specialize(lambda rows: mt.nn.softmax(rows, -1), rows, target=target)(rows)[:, 1]
    info = np.finfo(dtype)
    np.testing.assert_allclose(got, reference("sigmoid", [x]), rtol=5 * info.eps, atol=info.tiny)
    assert got[-2] == 0
