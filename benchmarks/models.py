"""The benchmarks' models, written for monotensor. Equal arguments give the same model, with the same weights."""

from functools import cache
from itertools import pairwise

import numpy as np

import monotensor as mt
from examples import minilm as example
from monotensor import B, D, Tensor, nn


class Softmax(nn.Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return mt.softmax(x)


class Elementwise(nn.Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return mt.tanh(1.5 * x + 0.5) * mt.sigmoid(x) + x * x


def _seeded(model: nn.Module) -> nn.Module:
    """Draw every parameter afresh, so that none is a 0 or a 1 to fold, and none depends on which rows ran before."""
    random = np.random.default_rng(0)
    for key, parameter in model.parameters().items():
        shape = parameter.value.shape
        noise = random.uniform(-1, 1, shape) * shape[-1] ** -0.5
        parameter.value = (noise + key.endswith("norm.weight")).astype(np.float32)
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


minilm = cache(example.minilm)
