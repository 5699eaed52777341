"""Lengths of vectors, and the distances and angles between them."""

from typing import Any

from monotensor.runtime.errors import OptionError
from monotensor.tensors.functions.elementwise import maximum
from monotensor.tensors.functions.operands import AxisLike, as_axis, as_float, promoted
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.module import Module
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor


def _length(x: AnyTensor, p: float, axis: AxisLike, keepdims: bool = True) -> AnyTensor:
    if p <= 0:
        raise OptionError(f"the order p of a norm must be above 0, not {p}")
    return x.norm(p, axis, keepdims)


@in_float32
def normalize(x: Tensor[B, D], p: float = 2.0, axis: AxisLike = 1, eps: float = 1e-12) -> Tensor[B, D]:
    """`x` divided by its `p`-norm along an axis, or by `eps` if that is more."""
    x = as_float(x)
    return x / maximum(_length(x, p, axis), eps)


@in_float32
def cosine_similarity(x1: Tensor[B, Any], x2: Tensor[B, Any], axis: int = 1, eps: float = 1e-8) -> Tensor[B, Any]:
    """The cosine of the angle between vectors along an axis. The other axes broadcast."""
    a, b = promoted((x1, x2), floats=True)
    products = a * b
    at = as_axis("cosine_similarity", axis, products.ndim)

    def length(x: AnyTensor) -> AnyTensor:
        x = x[(None,) * (products.ndim - x.ndim)]
        sizes = list(x.shape)
        sizes[at] = products.shape[at]  # a vector of one element is broadcast too
        return maximum(_length(x.broadcast_to(sizes), 2, at, keepdims=False), eps)

    return products.sum(at) / length(a) / length(b)


@in_float32
def pairwise_distance(
    x1: Tensor[B, Any], x2: Tensor[B, Any], p: float = 2.0, eps: float = 1e-6, keepdims: bool = False
) -> Tensor[B, Any]:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    return _length(as_float(x1) - x2 + eps, p, -1, keepdims)


class CosineSimilarity(Module):
    """`cosine_similarity` as a layer."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor[B, Any], x2: Tensor[B, Any]) -> Tensor[B, Any]:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """`pairwise_distance` as a layer."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.p, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor[B, Any], x2: Tensor[B, Any]) -> Tensor[B, Any]:
        return pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
