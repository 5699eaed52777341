"""Activation functions, and layers that apply them."""

import math
from typing import Literal

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.functions.elementwise import maximum, sigmoid, tanh
from monotensor.tensors.functions.operands import as_float
from monotensor.tensors.module import Module
from monotensor.tensors.tensor import B, D, Tensor


def relu(x: Tensor[B, D]) -> Tensor[B, D]:
    """`max(x, 0)`. NaN stays NaN."""
    return maximum(x, 0)


def _gated(x: Tensor[B, D], gate: Tensor[B, D]) -> Tensor[B, D]:
    """`x * sigmoid(gate)`. The sigmoid is 0 below the floor, which keeps -inf from giving `-inf * 0`."""
    return maximum(x, -1e4) * sigmoid(gate)


def gelu(x: Tensor[B, D], approximate: Literal["none", "tanh"] = "none") -> Tensor[B, D]:
    """`x` times the normal distribution function at `x`, or the approximation of that by `tanh`."""
    x = as_float(x)
    if approximate == "none":
        return run(Backend.gelu, x)
    if approximate != "tanh":
        raise ValueError(f"gelu's approximate must be 'none' or 'tanh', not {approximate!r}")
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u
    return _gated(x, x * (scale + scale * 0.044715 * (x * x)))


def silu(x: Tensor[B, D]) -> Tensor[B, D]:
    """`x * sigmoid(x)`."""
    return _gated(x, x)


def softplus(x: Tensor[B, D]) -> Tensor[B, D]:
    """`log(1 + exp(x))`, without overflow."""
    x = as_float(x)
    return maximum(x, 0) + (-x.abs()).exp().log1p()


class ReLU(Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return relu(x)


class GELU(Module):
    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate: Literal["none", "tanh"] = approximate

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return gelu(x, self.approximate)


class SiLU(Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return silu(x)


class Sigmoid(Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return sigmoid(x)


class Tanh(Module):
    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return tanh(x)
