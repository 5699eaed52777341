"""Matrix products, and the operations that neural networks are made of."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.attention import plain_attention
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.dtypes import Bool, Float, Int, int64, kind_of
from monotensor.tensors.functions.elementwise import rsqrt, where
from monotensor.tensors.functions.operands import (
    Operand,
    ShapeLike,
    as_axis,
    as_float,
    as_shape,
    as_tensor,
    cast,
    filled,
    promoted,
    promotion,
)
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import resolve

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, Tensor


@planned
def matmul(left: Operand, right: Operand) -> AnyTensor:
    """The matrix product, as in NumPy: leading axes broadcast, and a vector counts as one row or one column."""
    a, b = promoted((left, right))
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul needs operands with axes, but got {a.shape} and {b.shape}; multiply with *")
    result = run(Backend.matmul, a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    if a.ndim == 1:
        result = result.squeeze(-2)
    return result.squeeze(-1) if b.ndim == 1 else result


@planned
def softmax(x: Tensor[B, D, Any], axis: int = -1) -> Tensor[B, D, Float]:
    """`exp(x)`, divided by its sum along an axis."""
    values = as_float(x)
    return run(Backend.softmax, values, axis=as_axis("softmax", axis, values.ndim))


@planned
def log_softmax(x: Tensor[B, D, Any], axis: int = -1) -> Tensor[B, D, Float]:
    """The logarithm of `softmax`, which stays finite where that is too small for a float."""
    values = as_float(x)
    return run(Backend.log_softmax, values, axis=as_axis("log_softmax", axis, values.ndim))


@planned
@in_float32
def layer_norm(
    x: Tensor[B, D, Float],
    normalized_shape: ShapeLike | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor[B, D, Float]:
    """`x` with mean 0 and variance 1 over its trailing axes (the last by default), times `weight`, plus `bias`."""
    values = as_float(x)
    shape = values.shape[-1:] if normalized_shape is None else as_shape("layer_norm", normalized_shape)
    axes = tuple(range(values.ndim - len(shape), values.ndim))
    fits = (require(values.shape[axis] == size, "layer_norm") for axis, size in zip(axes, shape, strict=True))
    if not 0 < len(shape) <= values.ndim or not all(fits):
        raise ShapeError(f"layer_norm needs a tensor whose shape ends with {shape or 'an axis'}, not {values.shape}")
    result = run(Backend.layer_norm, values, axes=axes, eps=float(eps))
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@planned
def attention(
    q: Tensor[B, D, Float],
    k: Tensor[B, Any, Float],
    v: Tensor[B, Any, Float],
    mask: Operand | None = None,
    causal: bool = False,
    kv_length: Operand | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor[B, D, Float]:
    """`softmax(scale * q @ k.mT) @ v` over the keys that each query may see. A query that sees none gives zeros.

    `mask` broadcasts to `(..., queries, keys)`: `True` attends, and a float is added to the score. Only the first
    `kv_length` keys are read; it broadcasts to the leading axes. `causal` aligns the last query with the last valid
    key. `scale` is `1 / sqrt(width)` by default. `dropout` is the share of the weights that `mt.random` zeroes, in
    any mode; unless it is 0, the scores are held in memory.
    """
    (queries, keys, values), rounded = promotion((q, k, v), floats=True, wide=True)
    if min(queries.ndim, keys.ndim, values.ndim) < 2:
        raise ShapeError(f"attention needs two axes or more, but got {queries.shape}, {keys.shape} and {values.shape}")
    backend, dtype = backend_for((queries, keys, values, mask)), queries.dtype
    bias = as_tensor(True if mask is None else mask, backend)
    if kind_of(bias.dtype) is Int:
        raise DTypeError(f"attention's mask must be bool or float, not {bias.dtype}; for 1s and 0s, pass mask != 0")
    if kind_of(bias.dtype) is Bool:
        bias = filled(backend, (), 0, dtype) if mask is None else where(bias, filled(backend, (), 0, dtype), -math.inf)
    length = as_tensor(keys.shape[-2] if kv_length is None else kv_length, backend)
    length = cast(length, int64) if kind_of(length.dtype) is Int else length
    width = resolve(queries.shape[-1])
    if scale is None and isinstance(width, int):
        scale = max(width, 1) ** -0.5
    scaled = queries * (rsqrt(filled(backend, (), width, dtype)) if scale is None else scale)
    operands = scaled, keys, values, cast(bias, dtype), length
    if dropout == 0:
        return cast(run(Backend.attention, *operands, causal=bool(causal)), rounded)
    if not 0 < dropout <= 1:
        raise ShapeError(f"attention's dropout is a probability from 0 to 1, not {dropout}")
    from monotensor.tensors.random import bernoulli  # which needs `Tensor`, whose methods these functions are

    shape = (*Backend.attention.infer(*operands, causal=bool(causal)).shape[:-1], keys.shape[-2])
    kept, gain = bernoulli(1 - dropout, shape, backend), 1 / (1 - dropout) if dropout < 1 else 0
    mixed = plain_attention(backend, *operands, bool(causal), lambda weights: where(kept, weights * gain, 0))
    return cast(mixed, rounded)
