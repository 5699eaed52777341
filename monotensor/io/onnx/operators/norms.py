"""Normalisation. Statistics are computed in the tensor's own type, which is never narrower than a `stash_type`."""

from collections.abc import Sequence
from typing import Literal

import monotensor as mt
from monotensor import nn
from monotensor.io.onnx.arrays import dtype_of
from monotensor.io.onnx.registry import operator
from monotensor.tensors.functions.operands import as_axis
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.tensor import AnyTensor


@operator("BatchNormalization", outputs=3, since=14)
def batch_norm(
    x: AnyTensor,
    scale: AnyTensor,
    bias: AnyTensor,
    mean: AnyTensor,
    var: AnyTensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[AnyTensor, ...]:
    if not training_mode:
        return (frozen_batch_norm(x, scale, bias, mean, var, epsilon=epsilon),)
    axes = (0, *range(2, x.ndim))
    seen = x.mean(axes), x.var(axes)
    running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, var), seen, strict=True)]
    return frozen_batch_norm(x, scale, bias, *seen, epsilon=epsilon), *running


@operator("BatchNormalization")
def frozen_batch_norm(
    x: AnyTensor,
    scale: AnyTensor,
    bias: AnyTensor,
    mean: AnyTensor,
    var: AnyTensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> AnyTensor:
    columns = x[:, None] if x.ndim == 1 else x if spatial else x.flatten(1)
    mean, var, scale, bias = (each.flatten().astype(x.dtype) for each in (mean, var, scale, bias))
    return nn.batch_norm(columns, mean, var, scale, bias, eps=epsilon).reshape(x.shape)


@operator("InstanceNormalization")
def instance_norm(x: AnyTensor, scale: AnyTensor, bias: AnyTensor, *, epsilon: float = 1e-5) -> AnyTensor:
    return nn.group_norm(x, int(scale.shape[0]), scale, bias, epsilon)


@operator("GroupNormalization", since=21)
def group_norm(
    x: AnyTensor, scale: AnyTensor, bias: AnyTensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> AnyTensor:
    return nn.group_norm(x, num_groups, scale, bias, epsilon)


@operator("GroupNormalization", since=18)
def group_norm_scaled_by_group(
    x: AnyTensor, scale: AnyTensor, bias: AnyTensor, *, num_groups: int, epsilon: float = 1e-5
) -> AnyTensor:
    scale, bias = (mt.repeat(each, int(x.shape[1] // each.shape[0]), 0) for each in (scale, bias))
    return nn.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: AnyTensor,
    scale: AnyTensor,
    bias: AnyTensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[AnyTensor, ...]:
    axes = range(as_axis("LayerNormalization", axis, x.ndim), x.ndim)
    y = mt.layer_norm(x, x.shape[axes[0] :], scale, bias, epsilon)
    if outputs == 1:
        return (y,)
    statistics = x.mean(axes, keepdims=True), (x.var(axes, keepdims=True) + epsilon).rsqrt()
    return y, *[each.astype(dtype_of(stash_type)) for each in statistics]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: AnyTensor, scale: AnyTensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> AnyTensor:
    return nn.rms_norm(x, x.shape[as_axis("RMSNormalization", axis, x.ndim) :], scale, epsilon).astype(scale.dtype)


@operator("MeanVarianceNormalization")
def standardise(x: AnyTensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> AnyTensor:
    return (x - x.mean(axes or None, keepdims=True)) / (x.std(axes or None, keepdims=True) + epsilon)


@operator("LpNormalization")
def unit_length(x: AnyTensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> AnyTensor:
    length = x.norm(p, axis, keepdims=True)
    return mt.where(length == 0, 0, x / length)


@operator("LRN")
def local_response_norm(
    x: AnyTensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> AnyTensor:
    squares = pad_axis(x.square(), 1, (size - 1) // 2, size // 2).unfold(1, size).sum(-1)
    return x / (squares * (alpha / size) + bias) ** beta
