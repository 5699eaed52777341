"""Arithmetic, logic, activations and casts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from typing import Any, Literal

from onnx import TensorProto

import monotensor as mt
from monotensor import nn
from monotensor.io.onnx.arrays import HALVES, dtype_of
from monotensor.io.onnx.registry import Operand, Raw, operator
from monotensor.io.onnx.values import Known, as_tensor, eagerly
from monotensor.tensors.tensor import AnyTensor

_UNARY: dict[str, Callable[[AnyTensor], AnyTensor]] = {
    **{name: getattr(mt, name.lower()) for name in ("Abs", "Ceil", "Floor", "Round", "Sign", "Reciprocal", "Sqrt")},
    **{name: getattr(mt, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p", "Sigmoid", "IsNaN")},
    **{name: getattr(mt, name.lower()) for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: getattr(mt, name.lower()) for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    **{name: getattr(nn, name.lower()) for name in ("Relu", "HardSwish", "Mish", "Softplus", "Softsign")},
    "Erf": lambda x: mt.erf(x).astype(x.dtype),
    "Neg": mt.negative,
    "Not": mt.logical_not,
    "BitwiseNot": mt.bitwise_invert,
}
_BINARY: dict[str, Callable[[AnyTensor, AnyTensor], AnyTensor]] = {
    "Add": mt.add,
    "Sub": mt.subtract,
    "Mul": mt.multiply,
    "Equal": mt.equal,
    "Less": mt.less,
    "LessOrEqual": mt.less_equal,
    "Greater": mt.greater,
    "GreaterOrEqual": mt.greater_equal,
    "And": mt.logical_and,
    "Or": mt.logical_or,
    "Xor": mt.logical_xor,
    "BitwiseAnd": mt.bitwise_and,
    "BitwiseOr": mt.bitwise_or,
    "BitwiseXor": mt.bitwise_xor,
}
_VARIADIC = {"Sum": mt.add, "Max": mt.maximum, "Min": mt.minimum}


def _declare(name: str) -> None:
    if name in _UNARY:
        operator(name)(lambda x: _UNARY[name](x))
    elif name in _BINARY:
        operator(name)(lambda a, b: _BINARY[name](a, b))
    else:
        operator(name)(lambda *operands: reduce(_VARIADIC[name], operands))


for _name in (*_UNARY, *_BINARY, *_VARIADIC):
    _declare(_name)


@operator("Mean")
def mean(*operands: AnyTensor) -> AnyTensor:
    return reduce(mt.add, operands) / len(operands)


@operator("Div")
def divide(a: AnyTensor, b: AnyTensor) -> AnyTensor:
    return a / b if a.dtype.kind == "f" else (a - mt.fmod(a, b)) // b


@operator("Mod")
def modulo(a: AnyTensor, b: AnyTensor, *, fmod: int = 0) -> AnyTensor:
    return mt.fmod(a, b) if fmod else a % b


@operator("Pow")
def power(base: AnyTensor, exponent: Raw) -> AnyTensor:
    """The result has the type of the base. A constant exponent stays a number, so that a square is a product."""
    literal = isinstance(exponent, Known) and not exponent.symbolic and exponent.array.size == 1
    y = exponent.array.item() if literal and len(exponent.shape) <= base.ndim else as_tensor(exponent)
    if base.dtype.kind != "f" and exponent.dtype.kind == "f":
        return (base.astype("float64") ** y).astype(base.dtype)
    return base ** (y.astype(base.dtype) if isinstance(y, mt.Tensor) else y)


@operator("BitShift")
def shift(x: AnyTensor, bits: AnyTensor, *, direction: Literal["LEFT", "RIGHT"]) -> AnyTensor:
    return x << bits if direction == "LEFT" else x >> bits


@operator("Where")
def where(condition: AnyTensor, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    return mt.where(condition, a, b)


@operator("IsInf")
def is_infinite(x: AnyTensor, *, detect_negative: int = 1, detect_positive: int = 1) -> AnyTensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("Clip")
def clip(x: AnyTensor, min: Operand | None = None, max: Operand | None = None) -> AnyTensor:
    return mt.clip(x, min, max)


@operator("Cast")
def cast(x: AnyTensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> AnyTensor:
    """The other attributes concern only 8-bit floats."""
    x = x.astype(dtype_of(to))
    if to not in HALVES:
        return x
    fixed = x.detach()
    rounded = fixed.astype("float16" if to == TensorProto.FLOAT16 else "bfloat16").astype(x.dtype)
    return mt.where(x.isfinite(), rounded - (fixed - x), x)  # less a zero, through which the gradient passes


@operator("CastLike")
def cast_like(x: Raw, like: Raw, *, saturate: int = 1, round_mode: str = "up") -> Any:
    if x.dtype == like.dtype:
        return x
    if isinstance(x, Known) and not x.symbolic:  # it stays known, whatever the other operand is
        with eagerly():
            return Known.of(x.tensor().astype(like.dtype).numpy())
    return as_tensor(x).astype(like.dtype)


@operator("BitCast")
def bit_cast(x: AnyTensor, *, to: int) -> AnyTensor:
    dtype = dtype_of(to)
    if "b" in (x.dtype.kind, dtype.kind) and x.dtype.itemsize == dtype.itemsize:
        return x.astype(dtype)
    return x.bitcast(dtype)


@operator("LeakyRelu")
def leaky_relu(x: AnyTensor, *, alpha: float = 0.01) -> AnyTensor:
    return nn.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: AnyTensor, slope: AnyTensor) -> AnyTensor:
    return mt.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: AnyTensor, alpha: float = 1.0) -> AnyTensor:
    return mt.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: AnyTensor, *, alpha: float = 1.0) -> AnyTensor:
    return nn.elu(x, alpha)


@operator("Celu")
def celu(x: AnyTensor, *, alpha: float = 1.0) -> AnyTensor:
    return nn.celu(x, alpha)


@operator("Selu")
def selu(x: AnyTensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> AnyTensor:
    return nn.elu(x, alpha) * gamma


@operator("HardSigmoid")
def hard_sigmoid(x: AnyTensor, alpha: float = 0.2, beta: float = 0.5) -> AnyTensor:
    return nn.hardsigmoid(x, alpha, beta)


@operator("Gelu")
def gelu(x: AnyTensor, *, approximate: Literal["none", "tanh"] = "none") -> AnyTensor:
    return nn.gelu(x, approximate)


@operator("Swish")
def swish(x: AnyTensor, *, alpha: float = 1.0) -> AnyTensor:
    return nn.silu(x) if alpha == 1 else x * mt.sigmoid(x * alpha)


@operator("Shrink")
def shrink(x: AnyTensor, *, bias: float = 0.0, lambd: float = 0.5) -> AnyTensor:
    return mt.where(x < -lambd, x + bias, mt.where(x > lambd, x - bias, 0)).astype(x.dtype)


def _affine(x: AnyTensor, alpha: float = 1.0, beta: float = 0.0) -> AnyTensor:
    return x * alpha + beta


def _scaled_tanh(x: AnyTensor, alpha: float = 1.0, beta: float = 1.0) -> AnyTensor:
    return mt.tanh(x * beta) * alpha


_ACTIVATIONS: dict[str, Callable[..., AnyTensor]] = {
    **{name.lower(): _UNARY[name] for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish")},
    "leakyrelu": nn.leaky_relu,
    "elu": nn.elu,
    "thresholdedrelu": thresholded_relu,
    "clip": mt.clip,
    "hardsigmoid": hard_sigmoid,
    "affine": _affine,
    "scaledtanh": _scaled_tanh,
}
_PARAMETERS = dict.fromkeys(("leakyrelu", "elu", "thresholdedrelu"), 1)
_PARAMETERS |= dict.fromkeys(("clip", "hardsigmoid", "affine", "scaledtanh"), 2)


def unknown_activations(inputs: Sequence[str], attributes: Mapping[str, Any]) -> list[str]:
    names = [*attributes.get("activations", ()), attributes.get("activation", "Relu")]
    return [f"the activation {name!r}" for name in names if name.lower() not in _ACTIVATIONS]


def activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Callable[[AnyTensor], AnyTensor]:
    """An activation that another operator names in an attribute. It takes the next alpha and beta, if it has them."""
    supplies = (alphas, betas)[: _PARAMETERS.get(name.lower(), 0)]
    parameters = [value for supply in supplies for value in islice(supply, 1)]
    return lambda x: _ACTIVATIONS[name.lower()](x, *parameters)
