"""Activation functions. Each holds over the whole range, infinities included, and keeps NaN."""

import math
from typing import Any, Literal

from monotensor.nn.checks import check_choice
from monotensor.runtime.errors import OptionError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.functions.elementwise import (
    clip,
    expm1,
    greater_of,
    lesser_of,
    maximum,
    minimum,
    sigmoid,
    tanh,
    where,
)
from monotensor.tensors.functions.neural import softmax
from monotensor.tensors.functions.operands import as_float, as_tensor, promoted
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor

# The constants that give SELU a fixed point at mean 0 and variance 1.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@planned
def relu(x: Tensor[B, D]) -> Tensor[B, D]:
    """`max(x, 0)`. Its gradient at 0 is 0."""
    return run(Backend.relu, promoted((x, 0))[0])


def relu6(x: Tensor[B, D]) -> Tensor[B, D]:
    """`x` limited to the range from 0 to 6."""
    return hardtanh(x, 0, 6)


@planned
def leaky_relu(x: Tensor[B, D], negative_slope: float = 0.01) -> Tensor[B, D]:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_float(x)
    return where(x > 0, x, x * negative_slope) if negative_slope else relu(x)


@planned
def prelu(x: Tensor[B, D], weight: Tensor[B, Any]) -> Tensor[B, D]:
    """`leaky_relu` whose slope is a tensor: one value, or one for each channel along axis 1."""
    x, slope = as_float(x), as_tensor(weight)
    shared = slope.ndim <= 1 and slope.size == 1
    if not shared and not (slope.ndim == 1 and x.ndim > 1 and require(x.shape[1] == slope.shape[0], "prelu")):
        raise ShapeError(f"prelu needs one slope, or one for each channel on axis 1 of {x.shape}, not {slope.shape}")
    return where(x > 0, x, x * slope.reshape(() if shared else (slope.shape[0], *[1] * (x.ndim - 2))))


def _exponential(x: AnyTensor, scale: float, rate: float) -> AnyTensor:
    x = as_float(x)
    positive = x > 0
    below = x.masked_fill(positive, 0)  # so that the side which is not chosen cannot overflow
    return where(positive, x, expm1(below if rate == 1 else below * rate) * scale)


@planned
@in_float32
def elu(x: Tensor[B, D], alpha: float = 1.0) -> Tensor[B, D]:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _exponential(x, alpha, 1)


@planned
@in_float32
def celu(x: Tensor[B, D], alpha: float = 1.0) -> Tensor[B, D]:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise OptionError("celu's alpha cannot be 0; use relu")
    return _exponential(x, alpha, 1 / alpha)


@planned
@in_float32
def selu(x: Tensor[B, D]) -> Tensor[B, D]:
    """`elu` scaled so that it keeps the mean at 0 and the variance at 1."""
    return elu(x, _SELU_ALPHA) * _SELU_SCALE


def _gated(x: Tensor[B, D], gate: Tensor[B, D]) -> Tensor[B, D]:
    """`x * gate`. The gate is 0 below the floor, which keeps -inf from giving `-inf * 0`."""
    return maximum(x, -1e4) * gate


@planned
@in_float32
def gelu(x: Tensor[B, D], approximate: Literal["none", "tanh"] = "none") -> Tensor[B, D]:
    """`x` times the normal distribution function at `x`, or the approximation of that by `tanh`."""
    check_choice("gelu's approximate", approximate, ("none", "tanh"))
    x = as_float(x)
    if approximate == "none":
        return run(Backend.gelu, x)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u
    near = clip(x, -30, 30)  # beyond which the gate is 0 or 1, and the cube's gradient could overflow
    return _gated(x, sigmoid(near * (scale + scale * 0.044715 * (near * near))))


@planned
@in_float32
def silu(x: Tensor[B, D]) -> Tensor[B, D]:
    """`x * sigmoid(x)`."""
    return _gated(x, sigmoid(x))


@planned
@in_float32
def mish(x: Tensor[B, D]) -> Tensor[B, D]:
    """`x * tanh(softplus(x))`."""
    e = minimum(as_float(x), 20).exp()  # from there on the gate is 1, even in float64
    n = e * (e + 2)  # tanh(log(1 + e)) = ((1 + e)² - 1) / ((1 + e)² + 1)
    return _gated(x, n / (n + 2))


def softplus_excess(x: Tensor[B, D]) -> Tensor[B, D]:
    """`softplus(x) - relu(x)`, which is even and at most `log(2)`. At 0 it has the derivatives of its right side."""
    return lesser_of(-x, x).exp().log1p()


@planned
@in_float32
def softplus(x: Tensor[B, D], beta: float = 1.0, threshold: float = 20.0) -> Tensor[B, D]:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above the threshold."""
    if beta == 0:
        raise OptionError("softplus's beta cannot be 0")
    x = as_float(x)
    scaled = x if beta == 1 else x * beta
    smooth = greater_of(scaled, 0) + softplus_excess(scaled)
    return where(scaled > threshold, x, smooth if beta == 1 else smooth / beta)


@planned
@in_float32
def logsigmoid(x: Tensor[B, D]) -> Tensor[B, D]:
    """`log(sigmoid(x))`."""
    x = as_float(x)
    return lesser_of(x, 0, strict=True) - softplus_excess(x)


@planned
@in_float32
def softsign(x: Tensor[B, D]) -> Tensor[B, D]:
    """`x / (1 + abs(x))`."""
    finite = clip(as_float(x), -1e18, 1e18)  # from there on the result is ±1, even in float64
    return finite / (finite.abs() + 1)


@planned
def hardtanh(x: Tensor[B, D], min_val: float = -1.0, max_val: float = 1.0) -> Tensor[B, D]:
    """`x` limited to a range. At a limit its gradient is 0."""
    if min_val > max_val:
        raise OptionError(f"hardtanh needs min_val <= max_val, but got {min_val} and {max_val}")
    return lesser_of(greater_of(x, min_val, strict=True), max_val, strict=True)


@planned
@in_float32
def hardsigmoid(x: Tensor[B, D], alpha: float = 1 / 6, beta: float = 0.5) -> Tensor[B, D]:
    """`alpha * x + beta`, limited to the range from 0 to 1."""
    return hardtanh(as_float(x) * alpha + beta, 0, 1)


@planned
@in_float32
def hardswish(x: Tensor[B, D]) -> Tensor[B, D]:
    """`x * hardsigmoid(x)`."""
    return _gated(x, hardsigmoid(x))


def threshold(x: Tensor[B, D], threshold: float, value: float) -> Tensor[B, D]:
    """`x` where it is above the threshold, and `value` elsewhere."""
    x = as_float(x)
    return x.masked_fill(x <= threshold, value)


def hardshrink(x: Tensor[B, D], lambd: float = 0.5) -> Tensor[B, D]:
    """`x`, or 0 where it is within `lambd` of 0."""
    x = as_float(x)
    return x.masked_fill(x.abs() <= lambd, 0)


@in_float32
def softshrink(x: Tensor[B, D], lambd: float = 0.5) -> Tensor[B, D]:
    """`x` moved toward 0 by `lambd`, but not past it."""
    if lambd < 0:
        raise OptionError(f"softshrink's lambd must be 0 or more, not {lambd}")
    x = as_float(x)
    return x - clip(x, -lambd, lambd)


@in_float32
def tanhshrink(x: Tensor[B, D]) -> Tensor[B, D]:
    """`x - tanh(x)`."""
    return x - tanh(x)


def softmin(x: Tensor[B, D], axis: int = -1) -> Tensor[B, D]:
    """`softmax(-x)`."""
    return softmax(-as_float(x), axis)


@planned
@in_float32
def glu(x: Tensor[B, D], axis: int = -1) -> Tensor[B, D]:
    """The first half of an axis times the sigmoid of its second half."""
    values, gate = as_float(x).split(2, axis)
    return values * sigmoid(gate)


hard_sigmoid, log_sigmoid = hardsigmoid, logsigmoid  # Burn's names
