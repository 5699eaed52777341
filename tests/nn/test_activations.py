"""Activations against PyTorch, and at the ends of the range."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.draws import normal
from tests.paths import assert_matches
from tests.pytorch import assert_agree, twins

PLAIN = "ReLU ReLU6 LeakyReLU PReLU ELU CELU SELU GELU SiLU Mish Softplus LogSigmoid Softsign Sigmoid Tanh"
PLAIN += " Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Tanhshrink"
LAYERS = [(name,) for name in PLAIN.split()]
LAYERS += [("ReLU", True), ("LeakyReLU", 0.3), ("LeakyReLU", 2.0), ("PReLU", 6), ("ELU", 0.4), ("CELU", 2.5)]
LAYERS += [("GELU", "tanh"), ("Softplus", 3.0, 4.0), ("Hardtanh", -0.3, 2.0), ("Threshold", 0.2, -7.0)]
LAYERS += [("Hardshrink", 1.5), ("Softshrink", 1.5), ("GLU", 1), ("Softmax", 1), ("LogSoftmax", 0), ("Softmin", -1)]


@pytest.mark.full
def test_layers(path):
    theirs, ours = zip(*[twins(*layer) for layer in LAYERS], strict=True)
    x = normal(3, 6, 19) * 4
    assert_agree(path, lambda x: [f(x.clone()) for f in theirs], lambda x: [f(x) for f in ours], x, tolerance=4)


def test_burns_spellings():
    x = mt.tensor([-9.0, -1.0, 0.5, 9.0])
    assert mt.allclose(nn.hard_sigmoid(x, alpha=0.2, beta=0.4), mt.tensor([0, 0.2, 0.5, 1]))
    assert mt.allclose(nn.log_sigmoid(x), mt.sigmoid(x).log(), atol=1e-6)


def test_the_ends_of_the_range(path):
    inf, nan, x = np.inf, np.nan, np.float32([-np.inf, -3e38, -200, 200, 3e38, np.inf, np.nan])
    ramp = np.maximum(x, 0)
    limits = dict.fromkeys([nn.mish, nn.hardswish, nn.silu, nn.softplus, lambda x: nn.leaky_relu(x, 0)], ramp)
    limits |= dict.fromkeys([nn.elu, nn.celu], np.maximum(x, -1))
    limits |= {
        nn.logsigmoid: np.minimum(x, 0),
        nn.softsign: [-1, -1, -200 / 201, 200 / 201, 1, 1, nan],
        nn.hardsigmoid: [0, 0, 0, 1, 1, 1, nan],
        nn.relu6: [0, 0, 0, 6, 6, 6, nan],
        nn.hardshrink: x,
        lambda x: nn.softplus(x, 50): ramp,
        lambda x: nn.threshold(x, 1, 5): [5, 5, 5, 200, 3e38, inf, nan],
    }
    for number, (got, want) in enumerate(zip(path(lambda x: [f(x) for f in limits], x), limits.values(), strict=True)):
        assert_matches(got, np.float32(want), 2, label=str(number))


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("approximate", lambda x: nn.GELU("fast")),
        ("alpha", lambda x: nn.celu(x, 0)),
        ("beta", lambda x: nn.softplus(x, 0)),
        ("min_val", lambda x: nn.hardtanh(x, 1, 0)),
        ("lambd", lambda x: nn.softshrink(x, -1)),
        ("each channel", lambda x: nn.PReLU(2)(x)),
        ("2 equal parts", nn.glu),
    ],
)
def test_errors(text, mistake):
    with pytest.raises(mt.Error, match=text):
        mistake(mt.zeros((2, 3)))
