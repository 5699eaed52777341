"""Attention layers and transformers against PyTorch, the kernels that they reach, and their errors."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.draws import normal
from tests.pytorch import assert_agree, copy_state, torch_module, twins


def _hidden(*shape):
    """A mask that leaves every query its first key."""
    return (normal(*shape) > 0.5) & (np.arange(shape[-1]) > 0)


def _later(queries, keys):
    return np.arange(keys) > np.arange(queries)[:, None]


OPTIONS = [{}, {"batch_first": True, "bias": False}, {"kdim": 6, "vdim": 10}]
OPTIONS += [{"add_bias_kv": True, "add_zero_attn": True, "batch_first": True}]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("batch", [(2,), ()])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_multihead_attention(path, options, batch):
    def uses(layer):
        return lambda q, k, v, padding, mask, heads, later: [
            layer(q, k, v),
            layer(q, k, v, padding, attn_mask=mask, average_attn_weights=False),
            layer(q, k, v, padding, False, heads),
            layer(q, k, v, padding, attn_mask=later, is_causal=True),
            [layer(q, q, q), layer(q, k, k)] if layer.kdim == 12 else [],
        ]

    theirs, ours = twins("MultiheadAttention", 12, 3, 0.5, **options)
    sizes = [(5, 12), (7, ours.kdim), (7, ours.vdim)]
    shapes = [(*batch, n, width) if ours.batch_first else (n, *batch, width) for n, width in sizes]
    masks = _hidden(*batch, 7), _hidden(5, 7), normal(3 * (1 + len(batch)), 5, 7), _later(5, 7)
    assert_agree(path, uses(theirs), uses(ours), *[normal(*x, seed=n) for n, x in enumerate(shapes)], *masks)


@pytest.mark.full
@pytest.mark.parametrize("keys", [5, 3, 21])
def test_scaled_dot_product_attention(path, keys):
    def uses(attend):
        return lambda q, k, v, mask, bias: [
            attend(q[:, :2], k, v),
            attend(q[:, :2], k, v, mask, scale=0.7),
            attend(q, k, v, is_causal=True, enable_gqa=True),
            *[attend(q, k, v, each, enable_gqa=True) for each in (mask, mask[0, 0], bias)],
        ]

    q, k, v, masks = normal(4, 6, 5, 8), normal(4, 2, keys, 8), normal(4, 2, keys, 9), ~_hidden(4, 1, 5, keys)
    functions = [uses(home.scaled_dot_product_attention) for home in (torch_module().nn.functional, nn)]
    assert_agree(path, *functions, q, k, v, masks, normal(6, 5, keys))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "norm_first": True, "activation": "gelu"}, {"bias": False}], ids=str
)
def test_transformer(path, options):
    def uses(model):
        return lambda src, tgt, mask, later, cross, source_padding, padding: [
            model(src, tgt, mask, later, cross, source_padding, padding, source_padding),
            model(src[0], tgt[0]) if model.batch_first else model(src, tgt, tgt_mask=later, tgt_is_causal=True),
        ]

    theirs, ours = twins("Transformer", 12, 3, 2, 2, 20, **options)
    src, tgt = (normal(*((2, n) if ours.batch_first else (n, 2)), 12) for n in (7, 5))
    masks = _hidden(7, 7), _later(5, 5), _hidden(5, 7), _hidden(2, 7), _hidden(2, 5)
    assert_agree(path, uses(theirs), uses(ours), src, tgt, *masks)
    masks = [model.generate_square_subsequent_mask(4).numpy() for model in (theirs, ours)]
    np.testing.assert_array_equal(*masks, strict=True)


@pytest.mark.full
def test_an_encoder_whose_activation_has_parameters(path):
    def encoder(home):
        return home.TransformerEncoder(home.TransformerEncoderLayer(12, 3, 20, activation=home.PReLU()), 2, None, False)

    assert_agree(path, *copy_state(encoder(torch_module().nn), encoder(nn)), normal(7, 2, 12))


def test_grouped_heads_equal_repeated_ones(path):
    grouped, plain = nn.MultiheadAttention(12, 6, num_kv_heads=2), nn.MultiheadAttention(12, 6)
    weight = grouped.in_proj_weight.value.numpy()
    plain.in_proj_weight.value = np.concat([weight[:12], weight[12:].reshape(4, 2, 12).repeat(3, 0).reshape(24, 12)])
    plain.out_proj = grouped.out_proj
    got = path(lambda x: [layer(x, x, x, is_causal=True) for layer in (grouped, plain)], normal(7, 3, 12))
    for ours, want in zip(*got, strict=True):
        np.testing.assert_allclose(ours, want, atol=1e-6)


def test_a_query_that_sees_no_key_gives_zeros():
    x = mt.ones((3, 1, 4))
    result, weights = nn.MultiheadAttention(4, 2)(x, x, x, mt.ones((1, 3), "bool"))
    assert not result.any() and not weights.any()


@pytest.mark.parametrize("groups", [4, 2])
def test_unused_weights_leave_two_products_and_the_fused_kernel(groups):
    layer = nn.MultiheadAttention(64, 4, 0.1, batch_first=True, num_kv_heads=groups)
    program = mt.specialize(lambda x: layer(x, x, x, is_causal=True)[0], mt.Spec(("batch", "time", 64)))
    assert "attention" in program.explain("graph") and program.metadata()["launches"] == 3


def test_dropout_acts_only_while_training():
    model, x = nn.Transformer(4, 2, 1, 1, 8, dropout=0.5), mt.tensor(normal(5, 2, 4))
    layer, stack = nn.MultiheadAttention(4, 2, 0.5), nn.GRU(4, 4, 2, dropout=0.5)
    runs = [lambda: model(x, x), lambda: layer(x, x, x)[1], lambda: layer(x, x, x, None, False)[0], lambda: stack(x)[0]]
    assert all((run() != run()).any() for run in runs)
    model.eval(), layer.eval(), stack.eval()
    assert all((run() == run()).all() for run in runs)


X = normal(5, 2, 4)


@pytest.mark.parametrize(
    ("error", "text", "mistake"),
    [
        (mt.ShapeError, "multiple", lambda layer: nn.MultiheadAttention(4, 3)),
        (mt.ShapeError, "multiple", lambda layer: nn.MultiheadAttention(4, 4, num_kv_heads=3)),
        (mt.ShapeError, "time, batch, width", lambda layer: layer(X, X[0], X[0])),
        (mt.ShapeError, r"key must have the shape \(5, 2, 4\)", lambda layer: layer(X, X[:, :1], X)),
        (mt.ShapeError, "value", lambda layer: layer(X, X, X[1:])),
        (mt.ShapeError, r"key_padding_mask .* \(2, 5\)", lambda layer: layer(X, X, X, _hidden(5, 2))),
        (mt.ShapeError, r"each head .* \(4, 5, 5\)", lambda layer: layer(X, X, X, attn_mask=_hidden(2, 5, 5))),
        (mt.DTypeError, "bool or float", lambda layer: layer(X, X, X, attn_mask=np.ones((5, 5), int))),
        (mt.ShapeError, "multiple", lambda _: nn.scaled_dot_product_attention(X, X[:2], X[:2], enable_gqa=True)),
        (mt.Error, "activation", lambda _: nn.TransformerEncoderLayer(4, 2, activation="swish")),
        (mt.ShapeError, "even", lambda _: nn.rotary(X[..., :3])),
        (mt.ShapeError, "offset", lambda _: nn.rotary(X, mt.arange(2))),
    ],
)
def test_errors(error, text, mistake):
    with pytest.raises(error, match=text):
        mistake(nn.MultiheadAttention(4, 2))
