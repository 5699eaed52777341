"""DLPack, and the namespace of the array API standard against its strict reference and in other libraries."""

import copy
import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import monotensor as mt
from tests.libraries import library

xp = mt.ones(1).__array_namespace__()


def test_dlpack_shares_memory_both_ways():
    torch, x = library("torch"), mt.arange(6.0).reshape(2, 3)
    assert torch.from_dlpack(x.T).data_ptr() == np.from_dlpack(x).ctypes.data == x.native.ctypes.data
    theirs = torch.zeros(3)
    shared, copied = mt.from_dlpack(theirs), mt.from_dlpack(theirs, copy=True)
    theirs += 1
    assert (shared.tolist(), copied.tolist(), shared.backend.name) == ([1, 1, 1], [0, 0, 0], "ndarray")
    assert library("jax").numpy.from_dlpack(x).tolist() == mt.from_dlpack(x.to("jax").native).tolist() == x.tolist()


def test_copies_of_a_shared_tensor_keep_their_values():
    theirs = np.zeros(2)
    shared = mt.from_dlpack(theirs)
    copies = mt.tensor(shared), mt.State(shared).value, copy.deepcopy(shared)
    theirs += 1
    assert [x.tolist() for x in (shared, *copies)] == [[1, 1], [0, 0], [0, 0], [0, 0]]


def test_dlpack_copies_what_cannot_be_shared(backend):
    torch, x = library("torch"), mt.arange(3.0, backend=backend)
    for view in (x[::-1], x.broadcast_to((2, 3))):
        assert torch.from_dlpack(view).add_(1).tolist() == (view + 1).tolist()
        with pytest.raises(BufferError):
            np.from_dlpack(view, copy=False)


def test_jit_never_overwrites_shared_memory():
    lent = np.zeros(4, np.float32)
    state = mt.State(mt.from_dlpack(lent))

    @mt.jit
    def step():
        state.value = state.value + 1

    step(), step()
    whole = np.from_dlpack(state.value)
    step(), step()
    part = np.from_dlpack(state.value[1:])
    step()
    assert (lent[0], whole[0], part[0], state.value[0].item()) == (0, 2, 4, 5)


def test_every_function_takes_the_keywords_of_the_standard():
    strict = library("array_api_strict")
    for name in {*strict.__all__} - {"linalg", "Device", "ModuleType", "__version__"}:
        if "strict" in name.lower():
            continue
        theirs, ours = getattr(strict, name), getattr(xp, name)
        if inspect.isfunction(theirs):
            parameters = inspect.signature(theirs).parameters.values()
            named = {p.name: 0 for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
            inspect.signature(ours).bind(*[0 for p in parameters if p.kind is p.POSITIONAL_ONLY], **named)


CALLS = {
    "totals": lambda xp, x, n: (xp.sum(n), xp.sum(n, dtype=xp.int8), xp.prod(x, dtype=xp.float64, axis=0)),
    "running": lambda xp, x, n: (xp.cumulative_sum(n, include_initial=True), xp.cumulative_prod(n, dtype=xp.uint8)),
    "nextafter": lambda xp, x, n: (xp.nextafter(x, xp.flip(x)), xp.nextafter(x, -1.0), xp.nextafter(-x, 0.0)),
    "axes": lambda xp, x, n: (xp.moveaxis(x[None, ...], (0, 1), (2, 0)), xp.concat([x, x], axis=None)),
    "shapes": lambda xp, x, n: (
        *xp.broadcast_arrays(x, n),
        xp.reshape(x, shape=(-1,), copy=True),
        xp.expand_dims(x, axis=-1),
    ),
    "unique": lambda xp, x, n: (xp.sort(xp.unique_counts(x).counts), xp.unique_values(x)[:0], *xp.unique_all(n)),
    "inverse": lambda xp, x, n: (xp.take(*xp.unique_inverse(n)),),
    "sorter": lambda xp, x, n: (xp.searchsorted(n, n, side="right", sorter=xp.argsort(n)),),
    "making": lambda xp, x, n: (
        xp.full_like(n, 3),
        xp.eye(2, 3, k=1, dtype=x.dtype),
        xp.asarray([1, 2], device=x.device),
    ),
    "complex": lambda xp, x, n: (xp.conj(z := xp.astype(n, xp.complex64) * 1j), xp.imag(z), xp.real(z), +z),
    "types": lambda xp, x, n: (
        xp.asarray([xp.can_cast(n, xp.int16), xp.can_cast(n, xp.int8), xp.isdtype(n.dtype, "integral")]),
        xp.zeros(1, dtype=xp.result_type(n, xp.int8, 1)),
        xp.full((), xp.finfo(x).eps * xp.iinfo(n).max, dtype=xp.finfo(xp.complex64).dtype),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_namespace_agrees_with_the_strict_one(name):
    arrays = np.array([[0, -1.5, np.nan], [np.inf, np.nan, -1.5]], "float32"), np.array([200, 3, 200], "uint8")
    with np.errstate(all="ignore"):
        got, want = (CALLS[name](home, *map(home.asarray, arrays)) for home in (xp, library("array_api_strict")))
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours.numpy(), np.from_dlpack(theirs), strict=True)


def test_einops_works_eagerly_and_under_transforms():
    library("einops")
    from einops import array_api as einops

    def function(x):
        packed, shapes = einops.pack([x, einops.repeat(x, "b n -> b n 2")], "b *")
        return einops.reduce(einops.unpack(packed, shapes, "b *")[1], "b (n k) c -> n b", "sum", k=2)

    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    for run in (function, mt.jit(function)):
        assert run(mt.tensor(x)).tolist() == function(x).tolist()
    assert mt.grad(lambda x: function(x).sum())(mt.tensor(x)).tolist() == [[2] * 4] * 2


_SCIENCE = """
import numpy as np, sklearn, monotensor as mt
from scipy import cluster, fft, integrate, special, stats
from sklearn import metrics, preprocessing

sklearn.set_config(array_api_dispatch=True)
x = np.random.default_rng(0).uniform(1, 2, (9, 4))
for number, call in enumerate([
    special.softmax,
    special.erf,
    integrate.trapezoid,
    fft.rfft,
    stats.gmean,
    lambda x: stats.entropy(x),
    lambda x: stats.moment(x, order=3),
    lambda x: metrics.mean_squared_error(x, x * x, multioutput="raw_values"),
    lambda x: metrics.pairwise.linear_kernel(x),
    lambda x: metrics.pairwise.polynomial_kernel(x),
]):
    result = call(mt.tensor(x))
    assert isinstance(result, mt.Tensor), number
    np.testing.assert_allclose(result, call(x), err_msg=str(number))
assert metrics.accuracy_score(mt.tensor([0, 1, 2, 2]), mt.tensor([0, 1, 1, 2])) == 0.75
"""


def test_scipy_and_scikit_learn_take_tensors():
    """In a process of its own, because SciPy reads the variable when it is imported."""
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    done = subprocess.run([sys.executable, "-c", _SCIENCE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_dlpack_keeps_a_pending_sign_and_names_a_foreign_type():
    torch = library("torch")
    negated = torch.tensor([1j]).conj().imag
    assert mt.from_dlpack(negated).tolist() == np.from_dlpack(mt.asarray(negated)).tolist() == [-1]
    with pytest.raises((mt.DTypeError, BufferError), match=r"float8|dtype"):
        mt.from_dlpack(torch.ones(2, dtype=torch.float8_e5m2))


def test_copies_inside_transforms_lose_nothing():
    x = mt.ones(3)
    assert mt.grad(lambda x: copy.copy(x).sum() + copy.deepcopy(x).sum())(x).tolist() == [2, 2, 2]
    for transform, leave in [(mt.vmap, np.from_dlpack), (mt.grad, pickle.dumps)]:
        with pytest.raises(mt.TraceError):
            transform(leave)(x)


def test_clearing_the_cache_shows_a_write_to_a_weight():
    weight = mt.State(mt.zeros(4))
    shifted = mt.jit(lambda: weight.value + 1)
    shifted()
    np.from_dlpack(weight.value)[:] = 5
    shifted.clear_cache()
    assert shifted().tolist() == [6] * 4


def test_frequencies_take_a_device_and_linspace_complex_ends():
    assert xp.fft.fftfreq(4, d=0.5, device=mt.ones(1).device).tolist() == [0, 0.5, -1, -0.5]
    assert xp.fft.rfftfreq(4, dtype=xp.float64, device=None).tolist() == [0, 0.25, 0.5]
    assert xp.linspace(0, 2 + 4j, 3).tolist() == [0, 1 + 2j, 2 + 4j]
    assert xp.linspace(1j, 0, 2, dtype=xp.complex128).dtype == xp.complex128
