"""The layers that hold parameters, and a chain of layers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from monotensor.nn import init
from monotensor.tensors.dtypes import Int
from monotensor.tensors.functions.creation import ones, zeros
from monotensor.tensors.functions.indexing import take
from monotensor.tensors.functions.neural import layer_norm
from monotensor.tensors.module import Module
from monotensor.tensors.plans import planned
from monotensor.tensors.state import Param
from monotensor.tensors.tensor import B, D, Tensor


@planned
def linear(x: Tensor[B, D], weight: Tensor[B, Any], bias: Tensor[B, Any] | None = None) -> Tensor[B, D]:
    """`x @ weight.T + bias`."""
    product = x @ weight.T
    return product if bias is None else product + bias


def _value(parameter: Param | None) -> Tensor[Any, Any] | None:
    return None if parameter is None else parameter.value


class Linear(Module):
    """An affine map of the last axis. `weight` has shape `(out_features, in_features)`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        bound = max(in_features, 1) ** -0.5
        self.weight = init.uniform((out_features, in_features), bound)
        self.bias = init.uniform((out_features,), bound) if bias else None

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return linear(x, self.weight.value, _value(self.bias))


class Embedding(Module):
    """A table of vectors, looked up by index. The result has one more axis than the indices."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = init.normal((num_embeddings, embedding_dim))

    def forward(self, indices: Tensor[B, Any, Int]) -> Tensor[B, Any]:
        return take(self.weight.value, indices, axis=0)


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
        return layer_norm(x, self.normalized_shape, _value(self.weight), _value(self.bias), self.eps)


class Sequential(Module):
    """Applies layers or functions in turn. Their parameters are keyed by position: `0.weight`."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self._length = len(layers)
        for position, layer in enumerate(layers):
            setattr(self, str(position), layer)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(position)) for position in range(self._length))

    def __getitem__(self, position: int) -> Any:
        return list(self)[position]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
