"""Numba functions as operations."""

import copy
import ctypes
import math
import pickle

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from monotensor.tensors.plans import PATIENCE
from tests.gpus import gpu
from tests.libraries import library


@mt.kernel(wgsl="return x * tanh(scale * x);")
def gated(x, scale=1.0):
    return x * math.tanh(scale * x)


@gated.gradient
def _(grad, out, x, scale):
    slope = 1 - mt.tanh(scale * x) ** 2
    return grad * (mt.tanh(scale * x) + x * scale * slope), grad * x * x * slope


@mt.kernel(
    "(n),()->(n)",
    wgsl="var level = 0.0; for (var i = 0; i < n; i++) { level = x[i] + rate * level; out[i] = level; }",
)
def decayed(x, rate, out):
    level = 0.0
    for i in range(len(x)):
        out[i] = level = x[i] + rate * level


@decayed.gradient
def _(grad, out, x, rate):
    back = decayed(grad[::-1], rate)[::-1]
    return back, (back[1:] * out[:-1]).sum()


@mt.kernel(
    "(n,c),(k)->(n-k+1,c),()",
    threads="n-k+1",
    wgsl="""
    for (var j = 0; j < c; j++) { for (var t = 0; t < k; t++) { out[thread, j] += x[thread + t, j] * taps[t]; } }
    if thread == 0 { last[0] = taps[-1]; }  // x[0] is not meant here
    """,
)
def filtered(x, taps, out, last):
    for i, j, t in np.ndindex(len(out), x.shape[1], len(taps)):
        out[i, j] += x[i + t, j] * taps[t]
    last[0] = taps[-1]


@mt.kernel("(n),()->()", wgsl="out[0] = x[at];")
def picked(x, at, out):
    out[0] = x[at]


def plain_decayed(x, rate):
    levels = [x[..., 0]]
    for i in range(1, x.shape[-1]):
        levels.append(x[..., i] + rate * levels[-1])
    return mt.stack(levels, -1)


def plain_filtered(x, taps):
    count = x.shape[-2] - 2
    return sum(x[..., t : t + count, :] * taps[t] for t in range(3)), taps[-1].broadcast_to(x.shape[:-2])


def everything(gated, decayed, filtered):
    def run(x, rates, taps):
        def loss(x, rates):
            return gated(decayed(x, rates), rates[:, None]).sum()

        mapped = mt.vmap(lambda row: decayed(row, 0.5))(x)
        return gated(x.mT * 2, 0.5) + 1, mapped, *filtered(x, taps), *mt.grad(loss, argnums=(0, 1))(x, rates)

    return run


OURS = everything(gated, decayed, filtered)
PLAIN = everything(lambda x, scale: x * mt.tanh(scale * x), plain_decayed, plain_filtered)


def inputs(batch=2):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(np.float32) for shape in ((batch, 5, 7), 5, 3)]


def assert_like_plain(results, arrays):
    for got, want in zip(results, PLAIN(*map(mt.tensor, arrays)), strict=True):
        assert_allclose(np.asarray(got), want.numpy(), rtol=1e-4, atol=1e-4, strict=True)


def test_kernels_match_tensor_code_eagerly_and_in_a_program(backend):
    assert_like_plain(OURS(*[mt.tensor(x, backend=backend) for x in inputs()]), inputs())
    fast = mt.specialize(OURS, mt.Spec(("batch", 5, 7)), mt.Spec((5,)), mt.Spec((3,)), backend=backend)
    for batch in (0, 1, 300):
        assert_like_plain(fast(*inputs(batch)), inputs(batch))
    assert "Call float32[batch, 5, 7]: decayed" in fast.explain()
    assert_like_plain(pickle.loads(pickle.dumps(fast))(*inputs()), inputs())


def test_transforms_nest_around_a_kernel_under_jit():
    def nested(decayed):
        def run(x, rates):
            each = mt.vmap(mt.grad(lambda row, rate: (decayed(row, rate) ** 2).sum(), argnums=1))(x, rates)
            looped = mt.scan(lambda row, rate: (decayed(row, rate), None), x[0], rates)[0]
            return each, looped, mt.jvp(lambda x: decayed(x, rates), (x,), (x,))[1]

        return run

    x, rates, _ = map(mt.tensor, inputs())
    for got, want in zip(mt.jit(nested(decayed))(x[0], rates), nested(plain_decayed)(x[0], rates), strict=True):
        assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_the_result_has_the_kind_that_the_function_returns():
    counts = np.array([1, 2, 3], np.int32)
    assert_allclose(gated(counts), np.float32(counts * np.tanh(counts)), rtol=1e-6, strict=True)
    assert gated(x=np.ones(2)).dtype == mt.float64
    assert_array_equal(mt.kernel(lambda n: n * 2)(counts), counts * 2, strict=True)
    assert_array_equal(mt.kernel(lambda n: n > 1)(counts), counts > 1, strict=True)
    assert mt.kernel(numba.njit(lambda n: n * 2), dtype="float64")(3).numpy().dtype == np.float64


def test_repeated_eager_calls_give_the_same_values_and_gradients():
    x, rates, taps = map(mt.tensor, inputs())
    for _ in range(PATIENCE + 2):
        assert_like_plain(OURS(x, rates, taps), inputs())


def test_a_kernel_that_fails_leaves_the_state_alone(backend):
    total = mt.State(mt.ones(4, backend=backend))

    def step(x, at):
        total.value += 1
        return picked(x, at)

    fast, x = mt.specialize(step, mt.Spec((3,)), mt.Spec((), "int32"), backend=backend), np.float32([5, 6, 7])
    assert fast(x, np.int32(-1)) == 7
    with pytest.raises((mt.BackendError, IndexError), match=r"a kernel raised|out of range"):
        fast(x, np.int32(3))
    assert_array_equal(*fast.get_state().values(), [2] * 4)
    with pytest.raises(IndexError):
        picked(mt.tensor(x, backend=backend), mt.tensor(3, "int32", backend)).numpy()


def test_a_kernel_may_allocate():
    @mt.kernel("(n)->(n)")
    def mirrored(x, out):
        spare = np.zeros((2, len(x)))
        for i in range(len(x)):
            spare[1, -1 - i] = math.hypot(x[i], x[i]) * math.gamma(1 + x[i] * 0)
        out[:] = spare.reshape(len(x), 2).reshape(2, len(x))[1]

    x = inputs()[0]
    assert_allclose(mt.specialize(mirrored, x)(x), abs(x[..., ::-1]) * 2**0.5, rtol=1e-6)


def test_the_compile_cache_follows_the_code():
    def program(factor):
        helper = numba.njit(lambda x: x * factor)
        return mt.specialize(mt.kernel(lambda x: helper(x)), mt.Spec((3,)))

    programs = [program(factor) for factor in (17, 18, 17)]
    assert [each(np.ones(3, np.float32))[0] for each in programs] == [17, 18, 17]
    assert [each.metadata()["from_cache"] for each in programs] == [False, False, True]


def test_kernels_pickle_and_copy():
    assert pickle.loads(pickle.dumps(gated)) is gated
    assert pickle.loads(pickle.dumps(copy.deepcopy(mt.kernel(lambda x: x + 1))))(1.0).item() == 2


def test_pytorch_loses_no_gradient_in_silence():
    torch = library("torch")
    x = mt.ones(2, backend="torch")
    assert_allclose(gated(x).numpy(), [math.tanh(1)] * 2, rtol=1e-6)
    with pytest.raises(mt.BackendError, match="autograd cannot follow gated"):
        gated(x.backend.wrap(torch.ones(2, requires_grad=True)))


def test_what_cannot_be_linked_says_so():
    absolute = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(abs)
    for function, cause in ((lambda x: x + np.random.random(), "it calls numba_"), (lambda x: absolute(x), "address")):
        with pytest.raises(mt.BackendError, match=f"<lambda> cannot be linked.*{cause}"):
            mt.specialize(mt.kernel(function), mt.Spec((3,)))


def test_a_gpu_needs_wgsl_that_compiles_and_ends():
    x = mt.ones(3, backend=gpu())
    with pytest.raises(mt.BackendError, match="has no WGSL"):
        mt.kernel(lambda x: x)(x)
    with pytest.raises(mt.BackendError, match="missing_name"):
        mt.kernel(lambda x: x, wgsl="return missing_name;")(x).numpy()
    try:
        assert decayed(mt.ones(70000, backend=gpu()), 1.0)[-1].item() == 70000
    except mt.BackendError as error:
        assert "ends loops" in str(error) and gpu().target.may_cut_loops


def _overwrite(x, out):
    x[0] = 1


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: mt.kernel("n->n"), mt.OptionError, "is no layout"),
        (lambda: mt.kernel("(n)->(m)"), mt.OptionError, "'m' is no size"),
        (lambda: mt.kernel("(n)->(n)")(lambda x: x), mt.OptionError, "must take 2 parameters"),
        (lambda: mt.kernel(math.sin), mt.DTypeError, "needs a Python function"),
        (lambda: mt.kernel(lambda x: x, threads="4"), mt.OptionError, "with a layout"),
        (lambda: mt.kernel(lambda x: (x, x))(1.0), mt.DTypeError, "must return one real number"),
        (lambda: mt.kernel(lambda x: x.nothing)(1.0), mt.DTypeError, "Numba cannot compile"),
        (lambda: mt.kernel("(n)->(n)")(_overwrite)(mt.ones(2)), mt.DTypeError, "readonly"),
        (lambda: mt.kernel("(n)->(n)")(lambda x, out: x)(mt.ones(2)), mt.DTypeError, "returns nothing"),
        (lambda: picked(mt.arange(2), 0), mt.DTypeError, "name its result's type"),
        (lambda: gated(1j), mt.DTypeError, "takes real tensors"),
        (lambda: decayed(1.0, 1.0), mt.ShapeError, "which x does not fit"),
        (lambda: decayed(mt.ones(2)), mt.DTypeError, "missing a required argument: 'rate'"),
        (lambda: decayed(mt.ones((2, 3)), mt.ones(3)), mt.ShapeError, "cannot broadcast"),
        (lambda: filtered(mt.ones((1, 1)), mt.ones(3)), mt.ShapeError, "would be negative"),
        (lambda: mt.grad(lambda x: picked(x, 0))(mt.ones(2)), mt.TraceError, "picked has no gradient"),
        (
            lambda: mt.grad(lambda x: mt.kernel(lambda x: x, gradient=lambda *_: 1.0)(x).sum())(mt.ones(2)),
            mt.ShapeError,
            r"for x must have shape \(2,\)",
        ),
    ],
)
def test_mistakes_are_explained(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
