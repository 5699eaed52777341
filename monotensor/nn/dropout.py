"""Dropout, of single elements and of whole channels. The layers take PyTorch's `inplace`, which has no effect."""

from monotensor.nn.checks import check_fraction
from monotensor.runtime.errors import ShapeError
from monotensor.tensors import random
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.operands import as_float
from monotensor.tensors.module import Module
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor


def _drop(x: AnyTensor, p: float, training: bool, spatial: int) -> AnyTensor:
    """One draw decides for all of the last `spatial` axes."""
    check_fraction("the probability of dropout", p)
    if not training or p == 0:
        return x
    x = as_float(x)
    if spatial and x.ndim - spatial not in (1, 2):
        wanted = f"(batch, channels) or (channels,) and then {spatial} more axes"
        raise ShapeError(f"dropout{spatial}d needs {wanted}, not the shape {x.shape}")
    kept = random.bernoulli(1 - p, (*x.shape[: x.ndim - spatial], *[1] * spatial), x.backend)
    return where(kept, x if p == 1 else x * (1 / (1 - p)), 0)


def dropout(x: Tensor[B, D], p: float = 0.5, training: bool = True) -> Tensor[B, D]:
    """While training, each element becomes 0 with probability `p`, and the others are divided by `1 - p`."""
    return _drop(x, p, training, 0)


def dropout1d(x: Tensor[B, D], p: float = 0.5, training: bool = True) -> Tensor[B, D]:
    """`dropout` of whole channels of `(batch, channels, length)`."""
    return _drop(x, p, training, 1)


def dropout2d(x: Tensor[B, D], p: float = 0.5, training: bool = True) -> Tensor[B, D]:
    """`dropout` of whole channels of `(batch, channels, height, width)`."""
    return _drop(x, p, training, 2)


def dropout3d(x: Tensor[B, D], p: float = 0.5, training: bool = True) -> Tensor[B, D]:
    """`dropout` of whole channels of `(batch, channels, depth, height, width)`."""
    return _drop(x, p, training, 3)


class Dropout(Module):
    """Applies `dropout` in training mode, and nothing in evaluation mode."""

    _SPATIAL = 0

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_fraction("the probability of dropout", p)
        self.p = p

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return _drop(x, self.p, self.p > 0 and self.training, self._SPATIAL)


class Dropout1d(Dropout):
    """`dropout1d` as a layer."""

    _SPATIAL = 1


class Dropout2d(Dropout):
    """`dropout2d` as a layer."""

    _SPATIAL = 2


class Dropout3d(Dropout):
    """`dropout3d` as a layer."""

    _SPATIAL = 3
