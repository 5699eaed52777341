"""The fused operators of the `com.microsoft` domain, which ONNX Runtime's optimisers write, for plain floats."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import monotensor as mt
from monotensor import nn
from monotensor.io.onnx import registry
from monotensor.io.onnx.operators.elementwise import activation, swish, unknown_activations
from monotensor.io.onnx.operators.linear import gemm
from monotensor.io.onnx.operators.norms import layer_norm
from monotensor.io.onnx.operators.windows import conv
from monotensor.runtime.errors import FormatError
from monotensor.tensors.tensor import AnyTensor

operator = partial(registry.operator, domain=registry.MICROSOFT)


def _beyond(*known: str) -> registry.Refusal:
    """For an operator with an activation, which passes its other attributes on."""

    def refuses(inputs: Sequence[str], attributes: Mapping[str, Any]) -> list[str]:
        unknown = [f"the attribute {name}" for name in attributes if name not in (*known, "activation")]
        return unknown + unknown_activations(inputs, attributes)

    return refuses


def plus(x: AnyTensor, other: AnyTensor | None) -> AnyTensor:
    return x if other is None else x + other


@operator("Gelu", "BiasGelu")
def gelu(x: AnyTensor, bias: AnyTensor | None = None) -> AnyTensor:
    return nn.gelu(plus(x, bias))


@operator("FastGelu")
def fast_gelu(x: AnyTensor, bias: AnyTensor | None = None) -> AnyTensor:
    return nn.gelu(plus(x, bias), "tanh")


@operator("GemmFastGelu")
def gemm_fast_gelu(x: AnyTensor, weight: AnyTensor, bias: AnyTensor | None = None) -> AnyTensor:
    return fast_gelu(x @ weight, bias)


@operator("QuickGelu")
def quick_gelu(x: AnyTensor, *, alpha: float = 1.702) -> AnyTensor:
    return swish(x, alpha=alpha)


@operator("BiasSplitGelu")
def bias_split_gelu(x: AnyTensor, bias: AnyTensor) -> AnyTensor:
    values, gate = (x + bias).split(2, -1)
    return values * nn.gelu(gate)


@operator("BiasAdd")
def bias_add(x: AnyTensor, bias: AnyTensor, skip: AnyTensor) -> AnyTensor:
    return x + bias + skip


@operator("SkipLayerNormalization", outputs=4)
def skip_layer_norm(
    x: AnyTensor,
    skip: AnyTensor,
    gamma: AnyTensor,
    beta: AnyTensor | None = None,
    bias: AnyTensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[AnyTensor, ...]:
    total = plus(x, bias) + skip
    return *layer_norm(total, gamma, beta, epsilon=epsilon, outputs=outputs), total


@operator("SkipSimplifiedLayerNormalization", outputs=4)
def skip_rms_norm(
    x: AnyTensor, skip: AnyTensor, gamma: AnyTensor, bias: AnyTensor | None = None, *, epsilon: float = 1e-12
) -> tuple[AnyTensor, ...]:
    total = plus(x, bias) + skip
    scale = (total.square().mean(-1, keepdims=True) + epsilon).rsqrt()
    return total * scale * gamma, mt.zeros_like(scale), scale, total


@operator("EmbedLayerNormalization", outputs=3)
def embed(
    tokens: AnyTensor,
    segments: AnyTensor | None = None,
    word_table: AnyTensor | None = None,
    position_table: AnyTensor | None = None,
    segment_table: AnyTensor | None = None,
    gamma: AnyTensor | None = None,
    beta: AnyTensor | None = None,
    mask: AnyTensor | None = None,
    positions: AnyTensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[AnyTensor, ...]:
    if word_table is None or position_table is None:
        raise FormatError("its tables of words and positions are missing")
    total = word_table[tokens] + position_table[mt.arange(tokens.shape[1]) if positions is None else positions]
    total = total if segments is None or segment_table is None else total + segment_table[segments]
    lengths = mt.zeros(tokens.shape[0], "int32") if mask is None else (mask == 1).sum(1).astype("int32")
    return mt.layer_norm(total, None, gamma, beta, epsilon), lengths, total


@operator("FusedMatMul")
def fused_matmul(
    a: AnyTensor,
    b: AnyTensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> AnyTensor:
    def arranged(x: AnyTensor, batch: int, matrix: int) -> AnyTensor:
        x = mt.moveaxis(x, 0, -2) if batch else x
        return x.mT if matrix and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


@operator("FusedGemm", refuses=_beyond("alpha", "beta", "transA", "transB", "activation_alpha", "activation_beta"))
def fused_gemm(a: AnyTensor, b: AnyTensor, c: AnyTensor | None = None, **options: Any) -> AnyTensor:
    parameters = [[options.pop(key)] if key in options else [] for key in ("activation_alpha", "activation_beta")]
    return activation(options.pop("activation"), *map(iter, parameters))(gemm(a, b, c, **options))


@operator(
    "FusedConv",
    refuses=_beyond("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides", "activation_params"),
)
def fused_conv(
    x: AnyTensor,
    weight: AnyTensor,
    bias: AnyTensor | None = None,
    skip: AnyTensor | None = None,
    *,
    activation_params: Sequence[float] = (),
    **layout: Any,
) -> AnyTensor:
    name, parameters = layout.pop("activation", None), iter(activation_params)
    y = plus(conv(x, weight, bias, **layout), skip)
    return y if name is None else activation(name, parameters, parameters)(y)
