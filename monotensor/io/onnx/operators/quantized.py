"""Quantised operators. Each is written with `dequantize`, behind which the compiler finds the bytes."""

from typing import Any

import monotensor as mt
from monotensor.io.onnx.arrays import dtype_of
from monotensor.io.onnx.operators.windows import conv
from monotensor.io.onnx.registry import operator
from monotensor.nn.spatial import along, on_axis
from monotensor.tensors.dtypes import DType, uint8
from monotensor.tensors.functions.operands import as_axis
from monotensor.tensors.quantization import dequantized
from monotensor.tensors.symbolic import same
from monotensor.tensors.tensor import AnyTensor

_EXACT_DEPTH = 256  # products of bytes, whose sum float32 still holds exactly


def _spread(values: AnyTensor, x: AnyTensor, axis: int, block: int = 0) -> AnyTensor:
    """A scale or a zero point for the whole tensor, for each slice along an axis, or for each block of it."""
    if same(values.size, 1):
        return values.reshape(())
    axis = as_axis("the quantised axis", axis, x.ndim)
    if block:
        return mt.repeat(values, block, axis)[on_axis(axis, slice(x.shape[axis]))]
    return along(values, axis, x.ndim) if values.ndim == 1 else values


def _centred(x: AnyTensor, zero: AnyTensor | None, axis: int, dtype: str) -> AnyTensor:
    """Integers less their zero, as a type that holds the sums of their products exactly."""
    return dequantized(x, mt.ones((), dtype, x.backend), None if zero is None else _spread(zero, x, axis))


def _saturated(steps: AnyTensor, zero: AnyTensor | None, dtype: DType) -> AnyTensor:
    return (steps.round() if zero is None else steps.round() + zero).astype(dtype)


@operator("QuantizeLinear")
def quantize(
    x: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> AnyTensor:
    dtype = dtype_of(output_dtype) if output_dtype else uint8 if zero is None else zero.dtype
    shift = None if zero is None else _spread(zero, x, axis, block_size)
    return _saturated(x / _spread(scale, x, axis, block_size), shift, dtype)


@operator("DequantizeLinear")
def dequantize(
    x: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> AnyTensor:
    y = dequantized(
        x, _spread(scale, x, axis, block_size), None if zero is None else _spread(zero, x, axis, block_size)
    )
    return y.astype(dtype_of(output_dtype)) if output_dtype else y


@operator("DynamicQuantizeLinear", outputs=3)
def quantize_dynamically(x: AnyTensor) -> tuple[AnyTensor, AnyTensor, AnyTensor]:
    low, high = mt.minimum(x.min(), 0), mt.maximum(x.max(), 0)
    scale = mt.where(high == low, 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, uint8)
    return quantize(x, scale, zero), scale, zero


@operator("MatMulInteger")
def integer_matmul(
    a: AnyTensor, b: AnyTensor, a_zero: AnyTensor | None = None, b_zero: AnyTensor | None = None
) -> AnyTensor:
    return _centred(a, a_zero, -2, "int32") @ _centred(b, b_zero, -1, "int32")


@operator("QLinearMatMul")
def quantized_matmul(
    a: AnyTensor,
    a_scale: AnyTensor,
    a_zero: AnyTensor,
    b: AnyTensor,
    b_scale: AnyTensor,
    b_zero: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor,
) -> AnyTensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    step = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(scale, sums, -1)
    return _saturated(sums * step, _spread(zero, sums, -1), zero.dtype)


@operator("ConvInteger")
def integer_conv(
    x: AnyTensor, weight: AnyTensor, x_zero: AnyTensor | None = None, w_zero: AnyTensor | None = None, **layout: Any
) -> AnyTensor:
    exact = "float32" if int(weight[0].size) <= _EXACT_DEPTH else "float64"
    return conv(_centred(x, x_zero, 1, exact), _centred(weight, w_zero, 0, exact), **layout).astype("int32")


@operator("QLinearConv")
def quantized_conv(
    x: AnyTensor,
    x_scale: AnyTensor,
    x_zero: AnyTensor,
    weight: AnyTensor,
    w_scale: AnyTensor,
    w_zero: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor,
    bias: AnyTensor | None = None,
    **layout: Any,
) -> AnyTensor:
    sums = integer_conv(x, weight, x_zero, w_zero, **layout)
    sums = sums if bias is None else sums + along(bias, 1, sums.ndim)
    step = _spread(x_scale, x, 1) * _spread(w_scale, sums, 1) / _spread(scale, sums, 1)
    return _saturated(sums * step, _spread(zero, sums, 1), zero.dtype)
