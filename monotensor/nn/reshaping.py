"""Layers that only rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.functions.operands import as_axis, as_tensor
from monotensor.tensors.functions.shapes import flatten
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.symbolic import Shape
from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor

T = TypeVar("T")


def _split_image(name: str, x: AnyTensor, factor: int) -> Shape:
    if x.ndim < 3 or factor < 1:
        raise ShapeError(
            f"{name} needs a shape (..., channels, height, width) and a positive factor, not {x.shape} and {factor}"
        )
    return x.shape


def pixel_shuffle(x: Tensor[B, D, K], upscale_factor: int) -> Tensor[B, D, K]:
    """Spread each `r²` neighbouring channels over a square of pixels: `(C r², H, W)` becomes `(C, H r, W r)`."""
    x, r = as_tensor(x), upscale_factor
    *batch, channels, height, width = _split_image("pixel_shuffle", x, r)
    if not require(channels % (r * r) == 0, "pixel_shuffle"):
        raise ShapeError(f"pixel_shuffle by {r} needs a multiple of {r * r} channels, but got shape {x.shape}")
    at, channels = len(batch), channels // (r * r)
    squares = x.reshape(*batch, channels, r, r, height, width).permute(*range(at + 1), at + 3, at + 1, at + 4, at + 2)
    return squares.reshape(*batch, channels, height * r, width * r)


def pixel_unshuffle(x: Tensor[B, D, K], downscale_factor: int) -> Tensor[B, D, K]:
    """The inverse of `pixel_shuffle`."""
    x, r = as_tensor(x), downscale_factor
    *batch, channels, height, width = _split_image("pixel_unshuffle", x, r)
    if not all(require(size % r == 0, "pixel_unshuffle") for size in (height, width)):
        raise ShapeError(f"pixel_unshuffle needs a height and a width that {r} divides, but got shape {x.shape}")
    at, height, width = len(batch), height // r, width // r
    squares = x[..., : height * r, : width * r].reshape(*batch, channels, height, r, width, r)
    return squares.permute(*range(at + 1), at + 2, at + 4, at + 1, at + 3).reshape(
        *batch, channels * r * r, height, width
    )


class PixelShuffle(Module):
    """`pixel_shuffle` as a layer."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return pixel_shuffle(x, self.upscale_factor)


class PixelUnshuffle(Module):
    """`pixel_unshuffle` as a layer."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return pixel_unshuffle(x, self.downscale_factor)


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: T) -> T:
        return x


class Flatten(Module):
    """Merges a range of axes: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor[B, Any, Any]) -> Tensor[B, Any, Any]:
        return flatten(x, self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits one axis into several, of which one may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: Tensor[B, Any, Any]) -> Tensor[B, Any, Any]:
        x = as_tensor(x)
        axis = as_axis("Unflatten", self.dim, x.ndim)
        known = max(abs(math.prod(self.unflattened_size)), 1)  # -1 is worked out here, as the batch may be empty
        sizes = [x.shape[axis] // known if size == -1 else size for size in self.unflattened_size]
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
