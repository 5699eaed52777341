"""The benchmarks' models, run by JAX in training mode. Convolutions have their channels last, which XLA prefers."""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax import numpy as jnp

import monotensor as mt
from benchmarks import models
from examples import minilm, resnet
from monotensor import nn

Weights = Callable[[mt.Param], Array]


def run(model: nn.Module, weights: Weights, x: Array) -> Array:
    """The model's result, with the value of each parameter from `weights`."""
    return _apply(model, weights, x.transpose(0, 2, 3, 1) if x.ndim == 4 else x)


def _apply(layer: nn.Module, w: Weights, x: Array) -> Array:
    def through(x: Array, *layers: nn.Module) -> Array:
        for each in layers:
            x = _apply(each, w, x)
        return x

    match layer:
        case nn.Sequential():
            return through(x, *layer)
        case nn.Identity():
            return x
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.Linear():
            return x @ w(layer.weight).T + w(layer.bias)
        case nn.Embedding():
            return w(layer.weight)[x]
        case nn.Conv2d():
            padding, layout = [(n, n) for n in layer.padding], ("NHWC", "OIHW", "NHWC")
            y = lax.conv_general_dilated(x, w(layer.weight), layer.stride, padding, None, None, layout, layer.groups)
            return y if layer.bias is None else y + w(layer.bias)
        case nn.MaxPool2d():
            return _max_pool(x, layer.kernel_size, layer.stride or layer.kernel_size, layer.padding)
        case nn.AdaptiveAvgPool2d():
            return x.mean((1, 2), keepdims=True)
        case nn.Flatten():
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        case nn.LayerNorm() | nn.BatchNorm2d():
            axes = -1 if isinstance(layer, nn.LayerNorm) else (0, 1, 2)
            return jax.nn.standardize(x, axes, epsilon=layer.eps) * w(layer.weight) + w(layer.bias)
        case minilm.SelfAttention():
            q, k, v = (
                through(x, f).reshape(*x.shape[:2], layer.heads, -1) for f in (layer.query, layer.key, layer.value)
            )
            return through(jax.nn.dot_product_attention(q, k, v).reshape(x.shape), layer.output)
        case minilm.EncoderLayer():
            x = through(x + through(x, layer.attention), layer.attention_norm)
            hidden = jax.nn.gelu(through(x, layer.expand), approximate=False)
            return through(x + through(hidden, layer.contract), layer.output_norm)
        case resnet.Block():
            y = through(x, layer.conv1, layer.bn1, nn.ReLU(), layer.conv2, layer.bn2)
            return jax.nn.relu(y + through(x, layer.downsample))
        case resnet.ResNet18():
            x = _max_pool(through(x, layer.conv1, layer.bn1, nn.ReLU()), 3, 2, 1)
            return through(through(x, layer.layer1, layer.layer2, layer.layer3, layer.layer4).mean((1, 2)), layer.fc)
        case models.Recurrent():
            x = x.swapaxes(0, 1)
            for number in range(layer.layer.num_layers):
                names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
                x = _sweep(
                    x, isinstance(layer.layer, nn.LSTM), *[w(getattr(layer.layer, f"{n}_l{number}")) for n in names]
                )
            return x.swapaxes(0, 1)
    raise NotImplementedError(f"{type(layer).__name__} has no twin in JAX")


def _max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    around = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), around)


def _sweep(x: Array, is_lstm: bool, weight_ih: Array, bias_ih: Array, weight_hh: Array, bias_hh: Array) -> Array:
    """One recurrent layer, with the inputs of all steps in one product."""
    sigmoid, turned = jax.nn.sigmoid, weight_hh.T

    def lstm(carry: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        admit, keep, candidate, emit = jnp.split(carry[0] @ turned + bias_hh + drive, 4, -1)
        c = sigmoid(keep) * carry[1] + sigmoid(admit) * jnp.tanh(candidate)
        h = sigmoid(emit) * jnp.tanh(c)
        return (h, c), h

    def gru(h: Array, drive: Array) -> tuple[Array, Array]:
        given, own = jnp.split(drive, 3, -1), jnp.split(h @ turned + bias_hh, 3, -1)
        new = jnp.tanh(given[2] + sigmoid(given[0] + own[0]) * own[2])
        h = new + sigmoid(given[1] + own[1]) * (h - new)
        return h, h

    zeros = jnp.zeros((x.shape[1], len(turned)))
    return lax.scan(lstm if is_lstm else gru, (zeros, zeros) if is_lstm else zeros, x @ weight_ih.T + bias_ih)[1]
