"""The attention operators of the `com.microsoft` domain."""

from collections.abc import Sequence
from typing import Literal

import monotensor as mt
from monotensor.io.onnx.operators.attention import as_bias, attend, by_head, in_stages, in_window, merged, rotary
from monotensor.io.onnx.operators.microsoft import operator, plus
from monotensor.io.onnx.operators.shapes import pieces
from monotensor.io.onnx.registry import Count
from monotensor.runtime.errors import FormatError, ShapeError
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Size, maximum, same
from monotensor.tensors.tensor import AnyTensor


def _padding(mask: AnyTensor | None, q: AnyTensor, keys: Size, filler: float) -> AnyTensor | None:
    """The bias for a mask of ones and zeros, or for the end of each sequence, perhaps followed by its start."""
    if mask is None:
        return None
    batch = q.shape[0]
    if mask.ndim == 1:
        seen = mt.arange(keys) < mask[:batch, None]
        if same(mask.shape[0], 2 * batch) and not same(batch, 0):
            seen = seen & (mt.arange(keys) >= mask[batch:, None])
        elif not require(mask.shape[0] == batch, "a mask of lengths"):
            raise ShapeError(f"a mask of shape {mask.shape} for a batch of {batch} is not supported")
    elif mask.ndim <= 3:
        seen = mask > 0
    else:
        raise FormatError(f"a mask of shape {mask.shape} is not supported")
    return mt.where(seen[:, None, None] if seen.ndim == 2 else seen[:, None], mt.zeros((), q.dtype), filler)


@operator("Attention", outputs=2)
def self_attention(
    x: AnyTensor,
    weight: AnyTensor,
    bias: AnyTensor | None = None,
    mask: AnyTensor | None = None,
    past: AnyTensor | None = None,
    score_bias: AnyTensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
) -> tuple[AnyTensor, ...]:
    widths = qkv_hidden_sizes or [int(weight.shape[1]) // 3] * 3
    q, k, v = (by_head(part, num_heads) for part in pieces(plus(x @ weight, bias), -1, widths))
    if past is not None:
        k, v = mt.concat([past[0], k], 2), mt.concat([past[1], v], 2)
    masks = [_padding(mask, q, k.shape[2], mask_filter_value), score_bias]
    y = merged(attend(q, k, v, as_bias(masks, q), scale or None, bool(unidirectional)))
    return (y,) if outputs == 1 else (y, mt.stack([k, v]))


@operator("MultiHeadAttention", outputs=3)
def multi_head_attention(
    query: AnyTensor,
    key: AnyTensor | None = None,
    value: AnyTensor | None = None,
    bias: AnyTensor | None = None,
    mask: AnyTensor | None = None,
    score_bias: AnyTensor | None = None,
    past_key: AnyTensor | None = None,
    past_value: AnyTensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[AnyTensor, ...]:
    if key is None:  # packed, as (batch, position, head, 3, channel)
        parts = [x.flatten(2) for x in query.unbind(3)]
    else:
        parts = [query, *([x.flatten(2) for x in key.unbind(3)] if value is None else (key, value))]
    if bias is not None:  # keys and values that come by head have theirs already
        width = parts[0].shape[2]
        biases = pieces(bias, 0, [width, width, bias.shape[0] - 2 * width])
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, biases, strict=True)]
    q, k, v = (by_head(x, num_heads) for x in parts)
    queries, fresh = q.shape[2], k.shape[2]
    if past_key is not None and past_value is not None:
        k, v = mt.concat([past_key, k], 2), mt.concat([past_value, v], 2)
    keys, aligned = k.shape[2], bool(unidirectional) and same(queries, fresh)
    order = in_window(queries, keys, keys - fresh, -1, 0) if unidirectional and not aligned else None
    masks = [_padding(mask, q, keys, mask_filter_value), score_bias, order]
    return merged(attend(q, k, v, as_bias(masks, q), scale or None, aligned)), k, v


@operator("GroupQueryAttention", outputs=3)
def grouped_attention(
    query: AnyTensor,
    key: AnyTensor | None = None,
    value: AnyTensor | None = None,
    past_key: AnyTensor | None = None,
    past_value: AnyTensor | None = None,
    last: AnyTensor | None = None,
    total: Count = 0,
    cos: AnyTensor | None = None,
    sin: AnyTensor | None = None,
    positions: AnyTensor | None = None,
    score_bias: AnyTensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    causal: Literal[1] = 1,
    smooth_softmax: Literal[0, -1] = 0,
    qk_output: Literal[0] = 0,
) -> tuple[AnyTensor, ...]:
    """`last` is the place of each example's last key. The cache grows to `total` places, unless it has them."""
    if last is None:
        raise FormatError("its input seqlens_k is missing")
    if key is None or value is None:
        q, k, v = pieces(by_head(query, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        q, k, v = by_head(query, num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    (batch, _, queries, _), lengths = q.shape, last.reshape(-1).astype("int64") + 1
    starts = mt.maximum(lengths - queries, 0)  # a first prompt starts at 0, however it is padded
    places = starts[:, None] + mt.arange(queries)
    if do_rotary and cos is not None and sin is not None:
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * int(cos.shape[1])}
        q, k = (rotary(x, cos, sin, places if positions is None else positions, **options) for x in (q, k))

    def cached(past: AnyTensor | None, new: AnyTensor) -> AnyTensor:
        past = new[:, :, :0] if past is None else past
        room = pad_axis(past, 2, 0, maximum(total - past.shape[2], 0))
        return room.at[mt.arange(batch)[:, None, None], mt.arange(kv_num_heads)[:, None], places[:, None]].set(new)

    k, v = cached(past_key, k), cached(past_value, v)
    keys, left = k.shape[2], local_window_size - 1 if local_window_size > 0 else -1
    if score_bias is not None:
        score_bias = pad_axis(score_bias, 3, 0, keys - score_bias.shape[3])
    masks = [score_bias, in_window(queries, keys, starts[:, None, None, None], left, 0 if softcap > 0 else -1)]
    if softcap > 0:
        return merged(in_stages(q, k, v, as_bias(masks, q), scale or None, softcap)[-1]), k, v
    return merged(attend(q, k, v, as_bias(masks, q), scale or None, True, starts + queries)), k, v


@operator("RotaryEmbedding")
def rotary_from_positions(
    x: AnyTensor,
    positions: AnyTensor,
    cos: AnyTensor,
    sin: AnyTensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> AnyTensor:
    """One position is that of the first element."""
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + mt.arange(x.shape[-2])
    width = rotary_embedding_dim or 2 * int(cos.shape[1])
    heads = num_heads or int(x.shape[-1]) // width
    return rotary(x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width)
