"""The plain definition of attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monotensor.tensors.symbolic import same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor


def attention_weights(
    backend: Any, q: AnyTensor, k: AnyTensor, bias: AnyTensor, length: AnyTensor, causal: bool
) -> tuple[AnyTensor, AnyTensor]:
    """The weights before they are divided by their total, and a column that is true for the keys beyond `length`."""
    queries, keys = q.shape[-2], k.shape[-2]
    # Indexing checks 0 <= length <= keys: a negative length is sent past the end, not counted from it.
    length = backend.iota(size=keys + 1)[length.masked_fill(length < 0, keys + 1)][..., None, None]
    key = backend.iota(size=keys)
    hidden = (bias == -math.inf) | (key >= length)
    if causal and not same(queries, 1):
        hidden = hidden | (key > backend.iota(size=queries)[:, None] + (length - queries))
    scores = (q @ k.mT + bias).masked_fill(hidden, -math.inf)
    peak = backend.peak(scores, axes=(scores.ndim - 1,))
    return (scores - peak.masked_fill(peak == -math.inf, 0)).exp(), key[:, None] >= length


def plain_attention(
    backend: Any,
    q: AnyTensor,
    k: AnyTensor,
    v: AnyTensor,
    bias: AnyTensor,
    length: AnyTensor,
    causal: bool,
    drop: Callable[[AnyTensor], AnyTensor] = lambda weights: weights,
) -> AnyTensor:
    """softmax(q kᵀ + bias) v over the first `length` keys. A bias of -inf hides its key whatever the score.

    `drop` may scale each weight once their total is known, as dropout does.
    """
    weights, unused = attention_weights(backend, q, k, bias, length, causal)
    total = weights.sum(-1, keepdims=True)
    blind = total == 0
    mixed: AnyTensor = drop(weights) @ v.masked_fill(unused, 0) / total.masked_fill(blind, 1)
    return mixed.masked_fill(blind, 0)
