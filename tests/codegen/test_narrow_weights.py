"""Weights stay narrow, and are stored once, however a model uses them."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.draws import normal


def error(got, want):
    got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def integer_products(fast):
    return sum(": int32" in line and "= matmul(" in line for line in fast.explain("graph").splitlines())


USES = {
    "by a vector": (lambda w, x: w @ x, (64,), (64,)),
    "as a stack": (lambda w, x: x @ w.reshape(2, 64, 64), (2, 3, 64), (2, 3, 64)),
    "repeated": (lambda w, x: x @ w.broadcast_to((x.shape[0], 128, 64)), ("batch", 3, 128), (2, 3, 128)),
    "repeated alone": (lambda w, x: x @ w.broadcast_to((2, 128, 64)), (3, 128), (3, 128)),
    "in a loop too": (
        lambda w, x: mt.scan(lambda h, y: ((h @ w).tile((1, 2)) / 16 + y, h), (x[0] @ w).tile((1, 2)), x)[1],
        (3, 2, 128),
        (3, 2, 128),
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_matrix_is_stored_once_as_bytes(use):
    function, spec, shape = USES[use]
    w, x = mt.tensor(normal(128, 64)), normal(*shape)
    fast = mt.specialize(lambda x: function(w, x), mt.Spec(spec), precision="int8")
    assert error(fast(x), function(w, mt.tensor(x))) < 0.02
    assert integer_products(fast) == 1
    assert fast.metadata()["weight_bytes"] < 1.2 * w.size


def test_a_slice_of_a_table_does_not_keep_the_table_in_float32():
    table, ids = mt.tensor(normal(128, 64)), np.array([5, 99])
    fast = mt.specialize(lambda ids: table[ids] + table[:2], ids, precision="int8")
    assert error(fast(ids), table[ids] + table[:2]) < 0.01
    assert fast.metadata()["weight_bytes"] < 1.2 * table.size


@pytest.mark.parametrize(("channels", "size", "padding"), [(3, 3, 1), (8, 1, 0)])
def test_images_of_any_size_reach_the_integer_kernels(channels, size, padding):
    conv, x = nn.Conv2d(channels, 16, size, padding=padding), normal(2, channels, 5, 7)
    fast = mt.specialize(conv, mt.Spec(("batch", channels, "height", "width")), precision="int8")
    assert error(fast(x), conv(x)) < 0.02
    assert integer_products(fast) == 1


@pytest.mark.parametrize(
    ("precision", "scale"), [("float16", 1e-8), ("float16", 1e8), ("int8", 1e-33), ("int4", np.inf)]
)
def test_a_weight_that_is_out_of_range_is_left_alone_with_a_warning(precision, scale):
    w, x = mt.tensor(np.abs(normal(8, 8)) * np.float32(scale)), np.ones((2, 8), np.float32)
    with pytest.warns(UserWarning, match="found no weight to narrow"):
        fast = mt.specialize(lambda x: x @ w, x, precision=precision)
    np.testing.assert_allclose(fast(x), x @ w.numpy(), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_quantised_16_bit_model_keeps_its_type_and_its_bytes(dtype):
    model, ids = nn.Sequential(nn.Embedding(128, 64), nn.Linear(64, 128, bias=False)), np.array([5, 99])
    model[0].weight = model[1].weight = mt.Param(model[0].weight.value.astype(dtype))
    small = mt.quantize(model, "int8-weights")
    fast = mt.specialize(small, ids)
    assert fast(ids).dtype == small(ids).dtype == model(ids).dtype
    assert max(error(fast(ids), model(ids)), error(small(ids), model(ids))) < 0.02
    assert fast.metadata()["weight_bytes"] < 1.2 * 128 * 64


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRUCell])
def test_recurrent_layers_are_quantised(layer):
    model, x = layer(16, 8), normal(3, 16)
    assert 0 < error(mt.quantize(model)(x)[0], model(x)[0]) < 0.02


def test_calibration_passes_on_what_is_not_an_array():
    model, x = nn.MultiheadAttention(8, 2), normal(3, 2, 8)
    small = mt.quantize(model, calibration=[{"query": x, "key": x, "value": x, "attn_mask": None, "is_causal": False}])
    assert error(small(x, x, x)[0], model(x, x, x)[0]) < 0.03


def test_quantize_says_what_is_wrong():
    model, x = nn.Linear(8, 8), normal(2, 8)
    with pytest.raises(mt.OptionError, match="with no labels"):
        mt.quantize(model, calibration=[(x, np.arange(2))])
    with pytest.raises(mt.DTypeError, match="an iterable of them, not 5"):
        mt.quantize(model, calibration=5)
    with pytest.raises(mt.OptionError, match="is quantised already"):
        mt.quantize(mt.quantize(model), "int4")
    with pytest.raises(mt.DTypeError, match="cannot be set"):
        mt.quantize(model).weight.value = model.weight.value
