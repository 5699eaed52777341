"""NdArray's quick versions of operations, against their definitions or against plain NumPy."""

import subprocess
import sys

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.backends.ndarray import random
from monotensor.tensors.ops import OPS
from monotensor.testing import references as ref
from tests.draws import normal
from tests.paths import assert_matches

BACKEND = mt.NdArray()


def spoilt(array):
    """The array with a NaN and both infinities in it."""
    array = array.copy()
    array.flat[[0, array.size // 2, -1]] = np.nan, np.inf, -np.inf
    return array


def assert_follows_definition(name, *arrays, **attributes):
    op = OPS[name]
    wide = [mt.tensor(x.astype(np.float64) if x.dtype.kind == "f" else x, backend=BACKEND) for x in arrays]
    assert BACKEND.spelling(op, *wide, **attributes) is None, "float64 is the oracle"
    want = op.definition(BACKEND, *wide, **attributes).numpy().astype(np.float32)
    for order in "CF":
        operands = [BACKEND.from_numpy(np.array(x, order=order)) for x in arrays]
        assert BACKEND.spelling(op, *operands, **attributes) is not None
        got = BACKEND.apply(op, *operands, **attributes).numpy()
        assert_matches(got, want, 16, np.abs(want[np.isfinite(want)]).max(initial=1), name)
        for operand, x in zip(operands, arrays, strict=True):
            np.testing.assert_array_equal(operand, x, "an operand was overwritten")


def test_every_overridden_definition_is_tested():
    composed = {name for name in BACKEND.table if OPS[name].definition}
    here = {"softmax", "layer_norm", "attention", "conv", "pool", "correlate", "unpool", "lstm", "argmax", "argmin"}
    assert composed == here | {"fourier", "invoke"}  # which test_fourier.py and test_kernel.py hold to theirs


@pytest.mark.parametrize("op", [mt.Backend.argmax, mt.Backend.argmin])
def test_places_of_extremes(op):
    x = mt.tensor(spoilt(normal(9, 11).round()), backend=BACKEND)
    for axis in range(2):
        np.testing.assert_array_equal(BACKEND.apply(op, x, axes=(axis,)), op.definition(BACKEND, x, axes=(axis,)))


@pytest.mark.parametrize("shape", [(5,), (7, 1), (2, 5, 67), (5, 4096)])
def test_softmax_and_layer_norm(shape):
    for x in (normal(*shape), spoilt(normal(*shape))):
        assert_follows_definition("softmax", 30 * x, axis=x.ndim - 1)
        assert_follows_definition("layer_norm", x, axes=(x.ndim - 1,), eps=1e-5)
    assert_follows_definition("layer_norm", normal(3, 2, 9), axes=(1, 2), eps=0.1)


@pytest.mark.parametrize("reverse", [False, True])
def test_lstm(reverse):
    for drive in (normal(9, 3, 28), 100 * normal(1, 3, 28), spoilt(normal(9, 3, 28))):
        assert_follows_definition("lstm", drive, normal(3, 7), -normal(3, 7), normal(28, 7) / 3, reverse=reverse)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [0, 3, 9])
def test_attention(length, causal):
    q, k, v = normal(2, 3, 5, 4), normal(2, 1, 9, 4), normal(2, 1, 9, 6)
    k[..., length:, :] = v[..., length:, :] = np.nan
    mask = np.where(normal(5, 9) > 0, normal(9), -np.inf).astype(np.float32)
    mask[1] = mask[:, 0] = -np.inf
    for bias in (np.zeros((), np.float32), normal(3, 1, 1), mask):
        for keys in (k, spoilt(k)):
            assert_follows_definition("attention", q, keys, v, bias, np.array(length), causal=causal)


@pytest.mark.parametrize(
    ("x", "weight", "stride", "padding", "dilation", "groups"),
    [
        ((2, 3, 9, 8), (4, 3, 3, 2), (1, 2), ((1, 2), (0, 1)), (2, 1), 1),
        ((2, 6, 5, 4), (4, 6, 1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1), 1),
        ((1, 6, 5, 4), (4, 3, 1, 1), (2, 2), ((0, 0), (0, 0)), (1, 1), 2),
        ((5, 16, 30, 30), (2, 16, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1),
        ((2, 4, 25, 5), (4, 1, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 4),
        ((2, 3, 9, 70), (6, 1, 2, 5), (2, 3), ((0, 1), (2, 0)), (3, 2), 3),
        ((1, 3, 50), (3, 1, 4), (1,), ((3, 0),), (2,), 3),
        ((1, 2, 3, 3), (2, 1, 3, 3), (2**40, 1), ((0, 0), (0, 0)), (1, 1), 2),
        ((2, 2, 4, 5, 6), (2, 1, 2, 2, 3), (1, 2, 1), ((0, 0), (1, 1), (1, 0)), (1, 1, 1), 2),
        ((2, 2, 4, 5, 6), (3, 2, 2, 2, 3), (1, 2, 1), ((0, 0), (1, 1), (1, 0)), (1, 1, 1), 1),
    ],
)
def test_convolution_and_pooling(x, weight, stride, padding, dilation, groups):
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    for image in (normal(*x), spoilt(normal(*x))):
        assert_follows_definition("conv", image, normal(*weight), groups=groups, **window)
        g = normal(*BACKEND.conv(mt.tensor(image), mt.ones(weight), groups=groups, **window).shape)
        if g[0, 0].size >= 32 or groups == x[1]:  # or it is left to the definition
            assert_follows_definition("correlate", image, g, sizes=weight[2:], groups=groups, **window)
        for combine in ("maximum", "add"):
            pool = {"axes": tuple(range(2, len(x))), "sizes": weight[2:], "combine": combine, **window}
            assert_follows_definition("pool", image, **pool)
            if max(stride) < 100:
                y = BACKEND.pool(mt.tensor(tied := image.round()), **pool).numpy()
                assert_follows_definition("unpool", normal(*y.shape), tied, y, **pool)


@pytest.mark.parametrize(("function", "reference"), [(mt.erf, ref.erf), (nn.gelu, ref.gelu)])
def test_the_float32_polynomials_are_within_one_ulp(function, reference):
    positive = np.concatenate([np.linspace(0, 16, 50_001), np.geomspace(1e-38, 3e38, 5000)]).astype(np.float32)
    x = np.concatenate([positive, -positive])
    assert_matches(function(mt.tensor(x)).numpy(), reference(x.astype(np.float64)).astype(np.float32), 1)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 7, 75])
def test_top_k_is_the_start_of_the_stable_sort(k, largest):
    rows = [normal(300), normal(300).round(), spoilt(normal(300)), np.where(normal(300) > -2, np.nan, 1)]
    for values in (*rows, np.stack(rows), (9 * normal(2, 300)).astype(np.int8)):
        x = mt.tensor(values, backend=BACKEND)
        want = BACKEND.argsort(x, descending=largest)[..., :k]
        np.testing.assert_array_equal(BACKEND.top_k(x, k=k, largest=largest), want)


def test_both_forms_of_threefry_agree():
    key, counter = np.array(2**32 - 5, np.uint32), np.arange(2**20 + 3, dtype=np.uint32)
    words = (key, counter[::-1], counter, key)
    np.testing.assert_array_equal(random.threefry(*words), random._rounds(*words))


def test_a_small_model_needs_no_numba():
    model = "from monotensor import nn, ones; nn.Linear(64, 64)(ones((1, 64))).softmax()"
    subprocess.run([sys.executable, "-c", f"{model}; import sys; assert 'numba' not in sys.modules"], check=True)
