"""The plainest layers that hold parameters: an affine map, a table and a norm."""

from collections.abc import Sequence
from typing import Any

from monotensor.nn import init
from monotensor.runtime.errors import BoundsError, ShapeError
from monotensor.tensors.dispatch import is_differentiating
from monotensor.tensors.dtypes import Int
from monotensor.tensors.functions.creation import ones, zeros
from monotensor.tensors.functions.indexing import as_indices, take
from monotensor.tensors.functions.neural import layer_norm
from monotensor.tensors.functions.operands import as_tensor
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.module import Module
from monotensor.tensors.plans import planned
from monotensor.tensors.state import Param, State
from monotensor.tensors.tensor import B, D, Tensor


@planned
@in_float32
def linear(x: Tensor[B, D], weight: Tensor[B, Any], bias: Tensor[B, Any] | None = None) -> Tensor[B, D]:
    """`x @ weight.T + bias`."""
    product = x @ weight.T
    return product if bias is None else product + bias


def value_of(parameter: State | None) -> Tensor[Any, Any] | None:
    return None if parameter is None else parameter.value


class Linear(Module):
    """An affine map of the last axis. `weight` has shape `(out_features, in_features)`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        bound = max(in_features, 1) ** -0.5
        self.weight = init.uniform((out_features, in_features), bound)
        self.bias = init.uniform((out_features,), bound) if bias else None

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return linear(self.weight.meets(x), self.weight.value, value_of(self.bias))


def _padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise BoundsError(f"padding_idx must be a row of the table, which has {rows}, not {padding_idx}")
    return None if padding_idx is None else padding_idx % rows


def embedding(indices: Tensor[B, Any, Int], weight: Tensor[B, Any], padding_idx: int | None = None) -> Tensor[B, Any]:
    """The rows of `weight` at the indices. The row `padding_idx` is looked up as any other is, but gets no gradient."""
    table = as_tensor(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding takes the indices and then a table with two axes, not one of shape {table.shape}")
    padding = None if padding_idx is None else _padding_row(padding_idx, int(table.shape[0]))
    rows = take(table, indices, axis=0)
    if padding is None or not is_differentiating():
        return rows
    places = as_indices(indices, table)[..., None]
    return rows.masked_fill((places == padding) | (places == padding - table.shape[0]), rows.detach())


class Embedding(Module):
    """A table of vectors, looked up by index. The row `padding_idx` starts as zeros."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = _padding_row(padding_idx, num_embeddings)
        self.weight = init.normal((num_embeddings, embedding_dim))
        if self.padding_idx is not None:
            self.weight.value = self.weight.value.at[self.padding_idx].set(0)
            self.weight.untrained = True

    def forward(self, indices: Tensor[B, Any, Int]) -> Tensor[B, Any]:
        return embedding(indices, self.weight.value, self.padding_idx)


class LayerNorm(Module):
    """Normalises the trailing axes, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self.weight = Param(ones(normalized_shape)) if elementwise_affine else None
        self.bias = Param(zeros(normalized_shape)) if elementwise_affine and bias else None

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return layer_norm(x, self.normalized_shape, value_of(self.weight), value_of(self.bias), self.eps)
