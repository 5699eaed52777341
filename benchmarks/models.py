"""The benchmarks' models, written for monotensor. Equal arguments give the same model, with the same weights."""

import math
from functools import cache
from itertools import chain, pairwise

import numpy as np

import monotensor as mt
from examples import minilm as example
from examples import resnet as resnet_example
from monotensor import B, D, Tensor, nn
from monotensor.tensors.module import members


class Softmax(nn.Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return mt.softmax(x)


class Elementwise(nn.Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return mt.tanh(1.5 * x + 0.5) * mt.sigmoid(x) + x * x


class Recurrent(nn.Module):
    """Gives a recurrent layer's outputs, without its last state."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def forward(self, x: Tensor[B, 3]) -> Tensor[B, 3]:
        return self.layer(x)[0]


class Residual(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        self.body = body

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return x + self.body(x)


class Skip(nn.Module):
    """Puts the channels of its input beside those that `body` makes of it."""

    def __init__(self, body: nn.Module) -> None:
        self.body = body

    def forward(self, x: Tensor[B, 4]) -> Tensor[B, 4]:
        return mt.concat([x, self.body(x)], axis=1)


def _seeded(model: nn.Module) -> nn.Module:
    """Draw every parameter afresh, so that none is a 0 or a 1 to fold, and none depends on which rows ran before."""
    random = np.random.default_rng(0)
    for key, parameter in model.parameters().items():
        shape = parameter.value.shape
        # A filter keeps the variance through a ReLU, so that the result of a deep stack still depends on its input.
        noise = random.uniform(-1, 1, shape) * (6 / math.prod(shape[1:]) if len(shape) > 2 else 1 / shape[-1]) ** 0.5
        parameter.value = (noise + key.endswith("norm.weight")).astype(np.float32)
    for _, layer in members(model):
        if isinstance(layer, nn.BatchNorm2d):
            for state, middle in ((layer.weight, 1), (layer.running_mean, 0), (layer.running_var, 1)):
                state.value = random.uniform(middle - 0.2, middle + 0.2, layer.num_features).astype(np.float32)
    return model.eval()


@cache
def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), activation())]
    return _seeded(nn.Sequential(*layers[:-1]))


@cache
def encoder(width: int, heads: int, layers: int) -> nn.Module:
    config = example.Config(
        hidden_size=width, intermediate_size=4 * width, num_attention_heads=heads, layer_norm_eps=1e-5
    )
    return _seeded(nn.Sequential(*[example.EncoderLayer(config) for _ in range(layers)]))


@cache
def words() -> nn.Module:
    return _seeded(nn.Sequential(nn.Embedding(20000, 96), *encoder(96, 3, 1)))


@cache
def cnn(height: int = 28, width: int = 28) -> nn.Module:
    stages = [(nn.Conv2d(*sizes, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for sizes in pairwise((1, 16, 32))]
    head = nn.Linear(32 * (height // 4) * (width // 4), 10)
    return _seeded(nn.Sequential(*chain(*stages), nn.Flatten(), head))


def _normed(inputs: int, outputs: int, kernel: int | tuple[int, int], **options: object) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, bias=False, **options), nn.BatchNorm2d(outputs), nn.ReLU()]


def _classifier(layers: list[nn.Module], channels: int, classes: int) -> nn.Module:
    return _seeded(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)))


@cache
def keyword_spotter() -> nn.Module:
    """DS-CNN. The first layer takes 49×10 features to 25×5."""
    layers = _normed(1, 64, (10, 4), stride=2, padding=(5, 1))
    for _ in range(4):
        layers += _normed(64, 64, 3, padding=1, groups=64) + _normed(64, 64, 1)
    return _classifier(layers, 64, 12)


def _plain(inputs: int, outputs: int, kernel: int, stride: int, groups: int = 1) -> list[nn.Module]:
    return _normed(inputs, outputs, kernel, stride=stride, padding=kernel // 2, groups=groups)


def _shortcut(layers: list[nn.Module], keeps_shape: bool) -> nn.Module:
    body = nn.Sequential(*layers[:-1])  # without the last ReLU
    return Residual(body) if keeps_shape else body


def _residual(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    layers = _plain(inputs, outputs, kernel, stride) + _plain(outputs, outputs, kernel, 1)
    return [_shortcut(layers, (inputs, stride) == (outputs, 1)), nn.ReLU()]


def _separable(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return _plain(inputs, inputs, kernel, stride, groups=inputs) + _normed(inputs, outputs, 1)


def _inverted(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    layers = _normed(inputs, 6 * inputs, 1) + _separable(6 * inputs, outputs, kernel, stride)
    return [_shortcut(layers, (inputs, stride) == (outputs, 1))]


BLOCKS = {"plain": _plain, "residual": _residual, "separable": _separable, "inverted": _inverted}


@cache
def convolutional(channels: int, blocks: tuple[tuple[str, int, int, int], ...], classes: int) -> nn.Module:
    """A block is its kind, its channels, the size of its filters and its stride."""
    layers = []
    for kind, outputs, kernel, stride in blocks:
        layers, channels = layers + BLOCKS[kind](channels, outputs, kernel, stride), outputs
    return _classifier(layers, channels, classes)


def mobile() -> nn.Module:
    """Inverted residual blocks, as in MobileNetV2, with filters of 3×3 and 5×5."""
    blocks = ((24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 3, 2), (80, 3, 1))
    return convolutional(3, (("plain", 16, 3, 2), *[("inverted", *block) for block in blocks]), 100)


@cache
def unet(*widths: int) -> nn.Module:
    def twice(inputs: int, outputs: int) -> list[nn.Module]:
        return _normed(inputs, outputs, 3, padding=1) + _normed(outputs, outputs, 3, padding=1)

    def level(inputs: int, width: int, *deeper: int) -> list[nn.Module]:
        if not deeper:
            return twice(inputs, width)
        below = nn.Sequential(nn.MaxPool2d(2), *level(width, *deeper), nn.ConvTranspose2d(deeper[0], width, 2, 2))
        return [*twice(inputs, width), Skip(below), *twice(2 * width, width)]

    return _seeded(nn.Sequential(*level(3, *widths), nn.Conv2d(widths[0], 2, 1)))


@cache
def recurrent(kind: str, inputs: int, hidden: int, layers: int = 1, bidirectional: bool = False) -> nn.Module:
    return _seeded(Recurrent(getattr(nn, kind)(inputs, hidden, layers, batch_first=True, bidirectional=bidirectional)))


minilm = cache(example.minilm)
resnet = cache(resnet_example.resnet)
