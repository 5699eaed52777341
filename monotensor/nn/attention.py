"""PyTorch's attention function and its multi-head layer, on `mt.attention`."""

import math
from typing import Any

from monotensor.nn import init
from monotensor.nn.checks import check_fraction, check_positive, check_shape
from monotensor.nn.dropout import dropout
from monotensor.nn.layers import Linear, linear, value_of
from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dispatch import Transform
from monotensor.tensors.dtypes import Bool, Float, kind_of
from monotensor.tensors.functions.creation import arange, zeros
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.neural import attention
from monotensor.tensors.functions.operands import as_float, as_tensor, cast, promotion
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.functions.shapes import concat, moveaxis
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.symbolic import Size, resolve, same
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor


def _as_bias(name: str, given: AnyTensor, hides: bool) -> AnyTensor:
    """A mask as floats to add to the scores. A bool that equals `hides` hides its key."""
    mask = as_tensor(given)
    if kind_of(mask.dtype) is Float:
        return mask
    if kind_of(mask.dtype) is not Bool:
        raise DTypeError(f"{name} must be bool or float, not {mask.dtype}; for 1s and 0s, compare it with 0")
    return where(mask, -math.inf, 0.0) if hides else where(mask, 0.0, -math.inf)


def _causal(bias: AnyTensor | None, q: AnyTensor, k: AnyTensor) -> AnyTensor:
    """The bias, also hiding from query i the keys after key i."""
    later = arange(k.shape[-2], backend=q.backend) > arange(q.shape[-2], backend=q.backend)[:, None]
    return where(later, -math.inf, 0.0 if bias is None else bias)


def _grouped(q: AnyTensor, k: AnyTensor, v: AnyTensor, bias: AnyTensor | None) -> tuple[Any, ...]:
    """Heads become `(key heads, group)`, so that each key head is broadcast over its queries."""
    heads, groups = q.shape[-3], k.shape[-3]
    if same(groups, 0) or not require(heads % groups == 0, "attention"):
        raise ShapeError(f"the heads of the queries {q.shape} must be a multiple of those of the keys {k.shape}")

    def split(x: AnyTensor) -> AnyTensor:
        if x.ndim < 3 or same(x.shape[-3], 1):
            return x[..., None, :, :] if x.ndim > 2 else x
        return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])

    return split(q), k[..., None, :, :], v[..., None, :, :], None if bias is None else split(bias)


def scaled_dot_product_attention(
    query: Tensor[B, D],
    key: Tensor[B, Any],
    value: Tensor[B, Any],
    attn_mask: Tensor[B, Any, Any] | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor[B, D]:
    """`mt.attention` with PyTorch's arguments: `is_causal` aligns the first query with the first key.

    With `enable_gqa`, axis -3 of the keys and values may have fewer heads, each of which serves a run of query heads.
    """
    q, k, v = as_float(query), as_float(key), as_float(value)
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa:
        raise ShapeError(f"attention needs {2 + enable_gqa} axes or more, but got {q.shape}, {k.shape} and {v.shape}")
    bias = None if attn_mask is None else _as_bias("attn_mask", attn_mask, hides=False)
    if is_causal and not same(resolve(q.shape[-2]), resolve(k.shape[-2])):
        bias, is_causal = _causal(bias, q, k), False
    if grouped := enable_gqa and not same(q.shape[-3], k.shape[-3]):
        q, k, v, bias = _grouped(q, k, v, bias)
    mixed = attention(q, k, v, bias, is_causal, scale=scale, dropout=dropout_p)
    return mixed.flatten(-4, -3) if grouped else mixed


def _attend_with_weights(
    q: AnyTensor, k: AnyTensor, v: AnyTensor, bias: AnyTensor | None, p: float
) -> tuple[AnyTensor, AnyTensor]:
    """The result of attention over groups of heads, and its weights. A query that sees no key has weights of 0."""
    (q, k, v), dtype = promotion((q, k, v), wide=True)
    q, k, v, bias = _grouped(q, k, v, bias)
    scores = (q * int(q.shape[-1]) ** -0.5) @ k.mT
    if bias is None:
        weights = scores.softmax()
    else:
        hidden = bias == -math.inf
        blind = hidden.all(-1, keepdims=True) if hidden.ndim else hidden  # whose softmax would be NaN on the way
        scores = (scores + bias.astype(q.dtype)).masked_fill(hidden, -math.inf).masked_fill(blind, 0)
        weights = scores.softmax().masked_fill(hidden, 0)
    weights = dropout(weights, p)
    return cast(weights @ v, dtype).flatten(-4, -3), cast(weights, dtype).flatten(-4, -3)


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in several heads, and projects the result.

    With `num_kv_heads`, keys and values have fewer heads than queries, and their projections fewer rows.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        num_kv_heads: int | None = None,
    ) -> None:
        groups = num_heads if num_kv_heads is None else num_kv_heads
        check_positive("MultiheadAttention", embed_dim=embed_dim, num_heads=num_heads, num_kv_heads=groups)
        check_fraction("MultiheadAttention's dropout", dropout)
        if embed_dim % num_heads or num_heads % groups:
            sizes = f"{embed_dim}, {num_heads} and {groups}"
            raise ShapeError(f"embed_dim must be a multiple of num_heads, and that of num_kv_heads, but got {sizes}")
        self.embed_dim, self.num_heads, self.num_kv_heads = embed_dim, num_heads, groups
        self.head_dim, self.kdim, self.vdim = embed_dim // num_heads, kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        narrow, joined = groups * self.head_dim, self.kdim == self.vdim == embed_dim
        self._edges = (0, embed_dim, embed_dim + narrow, embed_dim + 2 * narrow)  # of the rows for q, k and v
        self.in_proj_weight = init.xavier_uniform((self._edges[-1], embed_dim)) if joined else None
        if not joined:
            self.q_proj_weight = init.xavier_uniform((embed_dim, embed_dim))
            self.k_proj_weight = init.xavier_uniform((narrow, self.kdim))
            self.v_proj_weight = init.xavier_uniform((narrow, self.vdim))
        self.in_proj_bias = init.zeros((self._edges[-1],)) if bias else None
        self.bias_k, self.bias_v = (init.xavier_normal((1, 1, narrow)) if add_bias_kv else None for _ in "kv")
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.out_proj.bias = init.zeros((embed_dim,)) if bias else None

    def forward(
        self,
        query: Tensor[B, D],
        key: Tensor[B, D],
        value: Tensor[B, D],
        key_padding_mask: Tensor[B, Any, Any] | None = None,
        need_weights: bool = True,
        attn_mask: Tensor[B, Any, Any] | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor[B, D], Tensor[B, Any] | None]:
        """The result, and the weights if they are needed. In both masks `True` hides a key, and a float is added."""
        given = [as_tensor(x) for x in (query, key, value)]
        time = int(self.batch_first and given[0].ndim == 3)
        self._check(given, time)
        # Each becomes (batch, heads, time, head_dim).
        q, k, v = (moveaxis(self._heads(x), time, -2) for x in self._project(given))
        bias = self._bias(q, k.shape[-2], attn_mask, key_padding_mask)
        if is_causal and (self.bias_k is not None or self.add_zero_attn):
            bias, is_causal = _causal(bias, q, k), False
        k, v, bias = self._extended(k, v, bias)
        p, mixed, weights = self.dropout and self.dropout * self.training, None, None
        if need_weights:
            mixed, weights = _attend_with_weights(q, k, v, _causal(bias, q, k) if is_causal else bias, p)
            weights = weights.mean(-3) if average_attn_weights else weights
        # A program takes its result from the fused kernel even so. Then weights that nothing uses cost nothing.
        if mixed is None or (p == 0 and isinstance(q.backend, Transform) and q.backend.records):
            mixed = scaled_dot_product_attention(q, k, v, bias, p, is_causal, enable_gqa=True)
        return self.out_proj(moveaxis(mixed, -2, time).flatten(-2)), weights

    def _check(self, given: list[AnyTensor], time: int) -> None:
        query, key, value = given
        if query.ndim not in (2, 3) or key.ndim != query.ndim:
            axes, shapes = "batch, time" if self.batch_first else "time, batch", f"{query.shape} and {key.shape}"
            raise ShapeError(f"a query and a key must both be ({axes}, width) or (time, width), not {shapes}")
        leading = (*query.shape[:time], key.shape[time], *query.shape[time + 1 : -1])
        check_shape("MultiheadAttention's query", query, (*query.shape[:-1], self.embed_dim))
        check_shape("MultiheadAttention's key", key, (*leading, self.kdim))
        check_shape("MultiheadAttention's value", value, (*leading, self.vdim))

    def _heads(self, x: AnyTensor) -> AnyTensor:
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.head_dim, self.head_dim)

    def _project(self, given: list[AnyTensor]) -> list[AnyTensor]:
        """Queries, keys and values. Neighbours that come from one tensor come from one product."""
        joined, bias, edges = value_of(self.in_proj_weight), value_of(self.in_proj_bias), self._edges
        starts = [at for at in range(3) if at == 0 or joined is None or given[at] is not given[at - 1]]
        parts: list[AnyTensor] = []
        for start, stop in zip(starts, [*starts[1:], 3], strict=True):
            rows = slice(edges[start], edges[stop])
            held = self.in_proj_weight or getattr(self, f"{'qkv'[start]}_proj_weight")
            weight = held.value if joined is None else joined[rows]
            product = linear(held.meets(given[start]), weight, None if bias is None else bias[rows])
            parts += product.split([edge - edges[start] for edge in edges[start + 1 : stop]], -1)
        return parts

    def _bias(self, q: AnyTensor, keys: Size, mask: AnyTensor | None, padding: AnyTensor | None) -> AnyTensor | None:
        """Both masks as one, which broadcasts to `(batch, heads, queries, keys)`."""
        *batch, heads, queries, _ = q.shape
        bias = None if mask is None else _as_bias("attn_mask", mask, hides=True)
        if bias is not None and bias.ndim == 3:
            check_shape("an attn_mask for each head", bias, (heads * (batch[0] if batch else 1), queries, keys))
            bias = bias.reshape(*batch, heads, queries, keys)
        elif bias is not None:
            check_shape("attn_mask", bias, (queries, keys))
        if padding is None:
            return bias
        padding = _as_bias("key_padding_mask", padding, hides=True)
        check_shape("key_padding_mask", padding, (*batch, keys))
        return padding[..., None, None, :] if bias is None else padding[..., None, None, :] + bias

    def _extended(self, k: AnyTensor, v: AnyTensor, bias: AnyTensor | None) -> tuple[Any, ...]:
        """With the learnt key and the zero key after the others, if the layer has them. Every query sees those."""
        extra = [(self.bias_k.value, self.bias_v.value)] if self.bias_k and self.bias_v else []
        if self.add_zero_attn:
            extra.append((zero := zeros(self.num_kv_heads * self.head_dim, k.dtype, k.backend), zero))
        shape = (*k.shape[:-2], 1, self.head_dim)
        for rows in extra:
            new_k, new_v = (row.reshape(shape[-3:]).broadcast_to(shape) for row in rows)
            k, v = concat([k, new_k], -2), concat([v, new_v], -2)
        return k, v, pad_axis(bias, bias.ndim - 1, 0, len(extra)) if extra and bias is not None else bias
