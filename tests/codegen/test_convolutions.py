"""Launch counts that hold the fusion around convolutions, and the kernels that the op cases reach."""

import re

import numpy as np
import pytest

import monotensor as mt
from examples import resnet
from monotensor import nn
from monotensor.testing.cases import FAMILIES


def launches(function, *specs):
    """The kind and the description of each launch, without those that only write padding."""
    found = re.findall(r"^  kernel\d+  (\w+) (.*)", mt.specialize(function, *specs).explain(), re.MULTILINE)
    return [(kind, text) for kind, text in found if not text.endswith(": pad")]


def kinds(*layers, shape=(2, 16, 9, 9)):
    """A global mean comes last, so that no launch is spent on putting the channels first again."""
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))
    return [kind for kind, _ in launches(model, mt.Spec(shape))]


def trained_norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm(mt.arange(2.0 * channels).reshape(2, channels, 1, 1))
    return norm


@pytest.mark.parametrize(
    "shape",
    [(2, 16, 9, 9), pytest.param(("batch", 16, "height", "width"), marks=pytest.mark.full)],
    ids=["static", "symbolic"],
)
@pytest.mark.parametrize("options", [{"stride": 2}, {"groups": 16}, {}], ids=["direct", "depthwise", "winograd"])
def test_bias_batch_norm_and_activation_cost_no_launch(shape, options):
    bare, biased = (nn.Conv2d(16, 16, 3, padding=1, bias=bias, **options) for bias in (False, True))
    assert kinds(biased, trained_norm(16), nn.ReLU(), shape=shape) == kinds(bare, shape=shape)


def test_batch_norm_is_folded_into_the_weights():
    model = nn.Sequential(nn.Conv2d(16, 16, 1), trained_norm(16))
    assert not any("multiply" in text for _, text in launches(model, mt.Spec((2, 16, 9, 9))))


def test_channels_stay_last_between_convolutions():
    def block():
        return nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU()

    assert len(kinds(*block(), *block(), *block())) - len(kinds(*block())) <= 4


def test_a_residual_block_copies_nothing():
    one, two = (kinds(*[resnet.Block(32, 32) for _ in range(count)], shape=(1, 32, 12, 12)) for count in (1, 2))
    assert one.count("Map") == two.count("Map")
    assert len(two) - len(one) <= 6


def test_branches_write_into_their_concat():
    first, last, sides = nn.Conv2d(16, 16, 1), nn.Conv2d(32, 16, 1), [nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)]
    joined = kinds(first, lambda x: mt.concat([nn.relu(sides[0](x)), mt.tanh(sides[1](x * x))], axis=1), last)
    assert joined.count("Map") <= kinds(first).count("Map") + 1


def test_a_pool_and_what_follows_it_are_one_launch():
    assert len(launches(lambda x: nn.relu(nn.max_pool2d(x, 2)) + 1, mt.Spec(("batch", 3, 20, 20)))) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [("winograd 2", ", 4, 4, "), ("winograd 4", ", 6, 6, "), ("depthwise", "Depthwise")],
)
def test_the_op_cases_reach_each_kernel(name, expected):
    (case,) = (case for case in FAMILIES["convolutions"] if case.name == name)
    arrays = case.arrays(case.sizes[0])
    assert expected in mt.specialize(case.bind(list(map(mt.tensor, arrays))), arrays[0]).explain()


def test_an_extreme_scale_is_not_folded_into_the_weights():
    weight, scale = mt.full((4, 4, 1, 1), 1e20), mt.full((4, 1, 1), 1e20)
    x = np.full((1, 4, 2, 2), 1e-30, np.float32)
    np.testing.assert_allclose(mt.specialize(lambda x: nn.conv2d(x, weight) * scale, x)(x), 4e10, rtol=1e-6)


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (2, 3), (1, 1)])
def test_a_transposed_convolution_keeps_a_nan_under_its_kernel(path, size, dilation):
    weight, x = mt.ones((2, 4, size, size)), np.zeros((1, 2, 5, 5), np.float32)
    x[0, 0, 2, 2] = np.nan
    assert np.isnan(path(lambda x: nn.conv_transpose2d(x, weight, stride=2, dilation=dilation), x)).sum() == 4 * size**2
