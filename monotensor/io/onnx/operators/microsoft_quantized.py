"""The quantised operators of the `com.microsoft` domain, which ONNX Runtime's quantisers write."""

from collections.abc import Callable
from typing import Any, Literal

import monotensor as mt
from monotensor import nn
from monotensor.io.onnx.operators.microsoft import operator, plus
from monotensor.io.onnx.operators.quantized import dequantize, integer_matmul, quantize, quantize_dynamically
from monotensor.io.onnx.operators.windows import average_pool, global_average_pool
from monotensor.tensors.quantization import dequantized
from monotensor.tensors.tensor import AnyTensor

operator("QuantizeLinear")(quantize)
operator("DequantizeLinear")(dequantize)


def _like(x: AnyTensor, y: AnyTensor, scale: AnyTensor, zero: AnyTensor | None) -> AnyTensor:
    """`y` quantised, to the type of `x` if no zero gives one."""
    return quantize(y, scale, mt.zeros((), x.dtype, x.backend) if zero is None else zero)


def _declare_unary(name: str, function: Callable[..., AnyTensor]) -> None:
    @operator(name)
    def unary(
        x: AnyTensor,
        x_scale: AnyTensor,
        x_zero: AnyTensor,
        scale: AnyTensor,
        zero: AnyTensor | None = None,
        *,
        channels_last: Literal[0] = 0,
        **options: Any,
    ) -> AnyTensor:
        return _like(x, function(dequantize(x, x_scale, x_zero), **options), scale, zero)


def _declare_binary(name: str, function: Callable[[AnyTensor, AnyTensor], AnyTensor]) -> None:
    @operator(name)
    def binary(
        a: AnyTensor,
        a_scale: AnyTensor,
        a_zero: AnyTensor,
        b: AnyTensor,
        b_scale: AnyTensor,
        b_zero: AnyTensor,
        scale: AnyTensor,
        zero: AnyTensor | None = None,
    ) -> AnyTensor:
        return _like(a, function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)


def _softmax(x: AnyTensor, *, opset: int, axis: int = -1) -> AnyTensor:
    """Before opset 13 it is over all the axes from `axis` on."""
    return mt.softmax(x, axis) if opset >= 13 else mt.softmax(x.flatten(axis), -1).reshape(x.shape)


_declare_unary("QLinearSigmoid", mt.sigmoid)
_declare_unary("QLinearLeakyRelu", lambda x, alpha=0.01: nn.leaky_relu(x, alpha))
_declare_unary("QLinearSoftmax", _softmax)
_declare_unary("QLinearAveragePool", average_pool)
_declare_unary("QLinearGlobalAveragePool", global_average_pool)
_declare_binary("QLinearAdd", mt.add)
_declare_binary("QLinearMul", mt.multiply)


@operator("QLinearWhere")
def choose(
    condition: AnyTensor,
    a: AnyTensor,
    a_scale: AnyTensor,
    a_zero: AnyTensor,
    b: AnyTensor,
    b_scale: AnyTensor,
    b_zero: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor,
) -> AnyTensor:
    return quantize(mt.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)


@operator("QLinearConcat")
def concat(scale: AnyTensor, zero: AnyTensor, *parts: AnyTensor, axis: int) -> AnyTensor:
    """Each part is three inputs: its values, its scale and its zero."""
    return quantize(mt.concat([dequantize(*parts[at : at + 3]) for at in range(0, len(parts), 3)], axis), scale, zero)


@operator("QGemm")
def quantized_gemm(
    a: AnyTensor,
    a_scale: AnyTensor,
    a_zero: AnyTensor,
    b: AnyTensor,
    b_scale: AnyTensor,
    b_zero: AnyTensor,
    bias: AnyTensor | None = None,
    scale: AnyTensor | None = None,
    zero: AnyTensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> AnyTensor:
    """Without a scale for it, the result is floats."""
    sums = plus(integer_matmul(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero), bias)
    y = sums * (a_scale * b_scale * alpha)
    return y if scale is None else _like(a, y, scale, zero)


@operator("MatMulIntegerToFloat")
def integer_matmul_to_float(
    a: AnyTensor,
    b: AnyTensor,
    a_scale: AnyTensor,
    b_scale: AnyTensor,
    a_zero: AnyTensor | None = None,
    b_zero: AnyTensor | None = None,
    bias: AnyTensor | None = None,
) -> AnyTensor:
    return plus(integer_matmul(a, b, a_zero, b_zero) * (a_scale * b_scale), bias)


@operator("DynamicQuantizeMatMul")
def dynamic_matmul(
    a: AnyTensor, b: AnyTensor, b_scale: AnyTensor, b_zero: AnyTensor | None = None, bias: AnyTensor | None = None
) -> AnyTensor:
    steps, scale, zero = quantize_dynamically(a)
    return integer_matmul_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@operator("MatMulNBits")
def packed_matmul(
    a: AnyTensor,
    packed: AnyTensor,
    scales: AnyTensor,
    zeros: AnyTensor | None = None,
    groups: AnyTensor | None = None,
    bias: AnyTensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> AnyTensor:
    """Within a byte, the first weight has the lowest bits."""

    def unpacked(x: AnyTensor) -> AnyTensor:
        return mt.stack([x >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).reshape(N, -1)

    def by_weight(x: AnyTensor) -> AnyTensor:
        return mt.repeat(x, block_size, 1)[:, :K] if groups is None else x.take(groups[:K], 1)

    values, scales = unpacked(packed)[:, :K], by_weight(scales.reshape(N, -1))
    if zeros is not None and zeros.dtype.kind == "f":
        return plus(a @ ((values - by_weight(zeros.reshape(N, -1))) * scales).T, bias)
    zero = mt.full((), 1 << bits - 1, values.dtype, a.backend) if zeros is None else by_weight(unpacked(zeros))
    return plus(a @ dequantized(values, scales, zero).T, bias)
