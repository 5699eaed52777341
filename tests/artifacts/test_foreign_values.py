"""Operations, maths functions and 32-bit sizes on the emulated targets."""

import numpy as np
import pytest

import monotensor as mt
from monotensor.artifacts.deployment import Deployment
from monotensor.artifacts.emulation import EmulatedSession
from monotensor.runtime import status
from tests import test_values as values
from tests.artifacts.emulated import FOREIGN, EmulatedPath
from tests.codegen import test_maths as maths
from tests.halves import check_conversions

PATHS = [EmulatedPath(Deployment(target), symbolic) for symbolic in (True, False) for target in FOREIGN]
_QUICK_EVERY = 11  # batches. It shares no factor with the number of paths, so each path gets a turn


def _cases():
    """The paths take turns, with a step that gives neighbouring batches another target and the other kind of size."""
    for number, (name, cases) in enumerate(values._batches()):
        path = PATHS[7 * number % len(PATHS)]
        yield pytest.param(path, cases, id=f"{name}-{path}", marks=pytest.mark.full if number % _QUICK_EVERY else ())


@pytest.mark.parametrize(("path", "cases"), list(_cases()))
def test_values(path, cases):
    turns = values._turns(cases)
    values._run(path, cases, turns if path.symbolic else turns[:1])


def _with_subnormals(operands):
    """Each operand in turn is subnormal, and then both, beside the usual arguments."""
    dtype, rng = operands[0].dtype, np.random.default_rng(2)
    info = np.finfo(dtype)
    tiny = [(rng.choice([-1, 1], 300) * 2 ** rng.uniform(info.minexp - info.nmant, info.minexp, 300)) for _ in operands]
    usual = [rng.choice(x, 300) for x in operands]
    extra = (
        [tiny] if len(operands) == 1 else [tiny, [tiny[0], usual[1]], [usual[0], tiny[1]], [tiny[0], tiny[1] * 0 + 0.5]]
    )
    return [np.concatenate(column).astype(dtype) for column in zip(operands, *extra, strict=True)]


def _rounded(x):
    return {name: getattr(mt, name)(x) for name in ("floor", "ceil", "trunc", "round")}


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        pytest.param(target, dtype, marks=() if dtype == "float32" else pytest.mark.full)
        for target in FOREIGN
        for dtype in maths.DTYPES
    ],
)
def test_maths_functions(target, dtype):
    """Subnormal arguments are checked where they are kept: without a flush mode, and in Cortex-M4's soft doubles."""
    deployment, spec = Deployment(target), mt.Spec(("n",), dtype)
    entries = {
        "unary": (maths.every_unary, spec),
        "binary": (maths.every_binary, spec, spec),
        "whole": (_rounded, spec),
    }
    session = EmulatedSession(EmulatedPath(deployment).emulator(entries))
    keeps = not deployment.variants[0].flushes or (target, dtype) == ("cortex-m4", "float64")
    for arity, function in ((1, session.unary), (2, session.binary)):
        operands = maths.arguments(dtype, arity, 300)
        operands = _with_subnormals(operands) if keeps else operands
        for name, got in function(*operands).items():
            some = slice(None, None, 20 if dtype == "float64" and name in ("erf", "gelu") else 1)  # mpmath is slow
            given = [x[some] for x in operands]
            maths.assert_accurate(name, given, got[some], maths.reference(name, given))
    x = np.concatenate([*maths.arguments(dtype, 1, 300), np.arange(-9, 9, 0.25, dtype)])
    maths.assert_same_bits(
        session.whole(x), {name: getattr(np, name)(x) for name in ("floor", "ceil", "trunc", "round")}
    )


@pytest.mark.parametrize("target", ["aarch64-linux", "armv7-linux", "cortex-m4"])
def test_arm_flushes_subnormals(target):
    x = np.full(5, 1e-20, "float32")
    assert not EmulatedPath(Deployment(target)).prepare(lambda x: x * x, x)(x).any()


def test_sizes_on_a_32_bit_target():
    def arithmetic(x):
        n = x.shape[0]
        return mt.tensor(n * n * n), mt.tensor(n * n * 1000 // 7), x[: 2**40 : 2**35], mt.arange(n * n // 2**31)

    entries = {
        "arithmetic": (arithmetic, mt.Spec(("n",), "int8")),
        "outer": (lambda x: (x[:, None] * x).sum(), mt.Spec(("n",))),
        "rows": (lambda x: x @ mt.tensor(np.float32([[2, 3]])), mt.Spec(("n", 1))),
    }
    emulator = EmulatedPath(Deployment("wasm32")).emulator(entries)
    session, n = EmulatedSession(emulator), 100_000
    cube, quotient, first, counted = session.arithmetic(np.ones(n, "int8"))
    assert (cube, quotient, first.tolist(), counted.tolist()) == (n**3, n * n * 1000 // 7, [1], [0, 1, 2, 3])
    assert emulator.call("model_outer_output_shapes", 2**15, np.zeros(0)) == status.TOO_LARGE
    for size, code in ((2**32 + 1, status.TOO_LARGE), (2**29, status.TOO_LARGE), (-(2**32), status.FIRST_GUARD)):
        assert emulator.call("model_rows_output_shapes", size, np.zeros(2, "int64")) >= code
    x = np.arange(2_500_000, dtype="float32")[:, None]  # so many that tiles times blocks passes 2**32
    np.testing.assert_array_equal(session.rows(x), x * np.float32([2, 3]))


@pytest.mark.parametrize(
    ("target", "cpu", "features", "name", "needs"),
    [
        ("aarch64-linux", "cortex-a76", "+sve,-lse", "aarch64-neon", {"fullfp16", "rdm", "rcpc", "dotprod", "sve"}),
        ("armv7-linux", "cortex-a7", None, "armv7-neon", {"neon", "vfp4d16", "hwdiv-arm"}),
        ("armv7-linux", "cortex-a9", "-neon", "armv7-vfp", set()),
        ("riscv64-linux", None, "+v", "riscv64-gcv", {"v"}),
        ("wasm32", None, "-simd128", "wasm32-scalar", set()),
        ("cortex-m4", "cortex-m7", "+fp64", "cortex-m7", set()),
        pytest.param("cortex-m4", "cortex-m0plus", None, "cortex-m0plus", set(), marks=pytest.mark.full),
        pytest.param("cortex-m4", "cortex-m33", None, "cortex-m33", set(), marks=pytest.mark.full),
        pytest.param("cortex-m4", None, "-vfp4d16sp", "cortex-m4", set(), marks=pytest.mark.full),
    ],
)
def test_one_chip(target, cpu, features, name, needs):
    deployment, layer = Deployment(target, cpu, features), mt.nn.Linear(9, 21)
    assert [(variant.name, set(variant.needs)) for variant in deployment.variants] == [(name, needs)]
    x = np.random.default_rng(0).standard_normal((7, 9), "float32")

    def function(x):
        return mt.softmax(layer(x)).log()

    got = EmulatedPath(deployment).prepare(function, mt.Spec(("n", 9)))(x)
    np.testing.assert_allclose(got, function(mt.tensor(x)).numpy(), atol=1e-5)


@pytest.mark.parametrize("target", [pytest.param(x, marks=() if x == "wasm32" else pytest.mark.full) for x in FOREIGN])
def test_conversions_of_16_bit_floats(target):
    check_conversions(EmulatedPath(Deployment(target)))
