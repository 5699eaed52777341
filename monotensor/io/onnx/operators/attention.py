"""Attention and rotary embeddings. With heads, a tensor has the axes (batch, head, position, channel)."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal

import monotensor as mt
from monotensor.io.onnx.registry import operator
from monotensor.nn.positions import turned
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.symbolic import Size, at_most, same
from monotensor.tensors.tensor import AnyTensor


def by_head(x: AnyTensor, heads: Size) -> AnyTensor:
    return x if x.ndim == 4 else x.unflatten(2, (heads, x.shape[2] // heads)).swapaxes(1, 2)


def merged(x: AnyTensor) -> AnyTensor:
    return x.swapaxes(1, 2).flatten(2)


def as_bias(masks: Sequence[AnyTensor | None], like: AnyTensor) -> AnyTensor | None:
    """The sum of some masks, each of floats or else true where a key may be seen."""
    given = [x for x in masks if x is not None]
    biases = [x if x.dtype.kind == "f" else mt.where(x, mt.zeros((), like.dtype), -math.inf) for x in given]
    return reduce(mt.add, biases) if biases else None


def in_window(queries: Size, keys: Size, offset: Any, left: int, right: int) -> AnyTensor | None:
    """Whether each key is at most `left` before each query and `right` after it. -1 sets no bound."""
    ahead = mt.arange(keys) - (mt.arange(queries)[:, None] + offset)
    bounds = [ahead >= -left] * (left >= 0) + [ahead <= right] * (right >= 0)
    return reduce(mt.logical_and, bounds) if bounds else None


def _grouped(x: AnyTensor, groups: Size) -> AnyTensor:
    """The heads that share their keys, on an axis of their own."""
    x = x.reshape(*[1] * (4 - x.ndim), *x.shape)
    return x[:, None] if same(x.shape[1], 1) else x.unflatten(1, (groups, x.shape[1] // groups))


def attend(
    q: AnyTensor,
    k: AnyTensor,
    v: AnyTensor,
    bias: AnyTensor | None,
    scale: float | None,
    causal: bool = False,
    lengths: AnyTensor | None = None,
) -> AnyTensor:
    """`mt.attention`, where several heads of queries may share one of keys. `lengths` are by example."""
    if same(q.shape[1], k.shape[1]):
        return mt.attention(q, k, v, bias, causal, None if lengths is None else lengths[:, None], scale)
    q, k, v = (_grouped(x, k.shape[1]) for x in (q, k, v))
    bias = None if bias is None else _grouped(bias, k.shape[1])
    return mt.attention(q, k, v, bias, causal, None if lengths is None else lengths[:, None, None], scale).flatten(1, 2)


def in_stages(
    q: AnyTensor, k: AnyTensor, v: AnyTensor, bias: AnyTensor | None, scale: float | None, softcap: float
) -> list[AnyTensor]:
    """The scores as they are multiplied, capped, masked and normalised, and then the result."""
    k, v = (mt.repeat(x, int(q.shape[1] // x.shape[1]), 1) for x in (k, v))
    raw = (q * (int(q.shape[-1]) ** -0.5 if scale is None else scale)) @ k.mT
    capped = mt.tanh(raw / softcap) * softcap if softcap > 0 else raw
    masked = capped if bias is None else capped + bias
    blind = (masked == -math.inf).all(-1, keepdims=True)
    weights = mt.where(blind, 0, mt.where(blind, 0, masked).softmax())
    return [raw, capped, masked, weights, weights @ v]


@operator("Attention", since=23, outputs=4)
def attention(
    query: AnyTensor,
    key: AnyTensor,
    value: AnyTensor,
    mask: AnyTensor | None = None,
    past_key: AnyTensor | None = None,
    past_value: AnyTensor | None = None,
    lengths: AnyTensor | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> tuple[AnyTensor, ...]:
    q, k, v = by_head(query, q_num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    queries, fresh = q.shape[2], k.shape[2]
    if past_key is not None and past_value is not None:
        k, v = mt.concat([past_key, k], 2), mt.concat([past_value, v], 2)
    keys = k.shape[2]
    if mask is not None:
        mask = mask if mask.dtype.kind == "b" else mask.astype(q.dtype)
        if at_most(mask.shape[-1] + 1, keys) or same(mask.shape[-1], 1):
            mask = pad_axis(mask, mask.ndim - 1, 0, keys - mask.shape[-1], -math.inf if mask.dtype.kind == "f" else 0)

    # The kernel's own causal mask aligns the last query with the last valid key.
    whole = softcap <= 0 and outputs < 4
    aligned = bool(is_causal) and whole and (lengths is not None or same(queries, fresh))
    offset = keys - fresh if lengths is None else lengths[:, None, None, None] - queries
    right = -1 if aligned else 0 if is_causal else right_window_size
    masks = [mask, in_window(queries, keys, offset, left_window_size, right)]
    if whole:
        y, rest = attend(q, k, v, as_bias(masks, q), scale, aligned, lengths), []
    else:
        masks += [] if lengths is None else [mt.arange(keys) < lengths[:, None, None, None]]
        *stages, y = in_stages(q, k, v, as_bias(masks, q), scale, softcap)
        rest = [stages[qk_matmul_output_mode]]
    return merged(y) if query.ndim == 3 else y, k, v, *rest


@operator("RotaryEmbedding", since=23)
def rotary(
    x: AnyTensor,
    cos: AnyTensor,
    sin: AnyTensor,
    positions: AnyTensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> AnyTensor:
    heads = by_head(x, num_heads)
    pairs = int(rotary_embedding_dim or heads.shape[-1]) // 2
    cos, sin = ((table if positions is None else table[positions])[:, None, :, :pairs] for table in (cos, sin))
    y = turned(heads, cos, sin, bool(interleaved))
    return merged(y) if x.ndim == 3 else y
