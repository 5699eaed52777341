"""The plain definition of attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from monotensor.tensors.symbolic import same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor


@dataclass(frozen=True)
class Masking:
    """How keys are hidden. The default is `mt.attention`'s; the compiler asks for others when it recovers one.

    A score whose bias is `marker` becomes `fill`, whatever it was. A query that is left with only -inf is `blind`,
    and gives "zeros", or "nan" as a plain softmax does. "guarded" gives zeros for a NaN among the scores too.
    """

    marker: float | None = -math.inf
    fill: float = -math.inf
    blind: Literal["zeros", "nan", "guarded"] = "zeros"


HIDING = Masking()


def attention_weights(
    backend: Any,
    q: AnyTensor,
    k: AnyTensor,
    bias: AnyTensor,
    length: AnyTensor,
    causal: bool,
    masking: Masking = HIDING,
) -> tuple[AnyTensor, AnyTensor]:
    """The weights before they are divided by their total, and a column that is true for the keys beyond `length`."""
    queries, keys = q.shape[-2], k.shape[-2]
    # Indexing checks 0 <= length <= keys: a negative length is sent past the end, not counted from it.
    length = backend.iota(size=keys + 1)[length.masked_fill(length < 0, keys + 1)][..., None, None]
    key = backend.iota(size=keys)
    hidden = key >= length
    if causal and not same(queries, 1):
        hidden = hidden | (key > backend.iota(size=queries)[:, None] + (length - queries))
    scores = q @ k.mT + bias
    if masking.marker is not None:
        scores = scores.masked_fill(bias == masking.marker, masking.fill)
    scores = scores.masked_fill(hidden, -math.inf)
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
    masking: Masking = HIDING,
) -> AnyTensor:
    """softmax(q kᵀ + bias) v over the first `length` keys. A bias of -inf hides its key whatever the score.

    `drop` may scale each weight once their total is known, as dropout does.
    """
    weights, unused = attention_weights(backend, q, k, bias, length, causal, masking)
    total = weights.sum(-1, keepdims=True)
    blind = ~(total > 0) if masking.blind == "guarded" else total == 0
    mixed: AnyTensor = drop(weights) @ v.masked_fill(unused, 0) / total.masked_fill(blind, 1)
    return mixed.masked_fill(blind, math.nan if masking.blind == "nan" else 0)
