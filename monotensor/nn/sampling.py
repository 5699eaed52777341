"""Reads images at positions that are data: `grid_sample` and deformable convolution."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product as combinations
from typing import Any

from monotensor.nn.checks import check_choice, check_shape
from monotensor.nn.convolution import Filters, checked_filters, conv2d
from monotensor.nn.layers import value_of
from monotensor.nn.pooling import pooled_axes
from monotensor.nn.resizing import as_index, taps_around
from monotensor.nn.spatial import PerAxis, along, per_axis
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.functions.creation import arange
from monotensor.tensors.functions.elementwise import add, logical_and, multiply, where
from monotensor.tensors.functions.operands import as_float, as_shape, promoted
from monotensor.tensors.functions.shapes import moveaxis
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Size, maximum
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor
from monotensor.tensors.windows import positions


def _brought_inside(position: AnyTensor, length: Size, padding: str, corners: bool) -> AnyTensor:
    if padding == "reflection":  # about the outer pixels' centres with `corners`, and else about their edges
        low, span = (0, maximum(length - 1, 1)) if corners else (-0.5, length)
        position = span - ((position - low) % (2 * span) - span).abs() + low
    return position if padding == "zeros" else position.clip(0, length - 1)


def _sample(x: AnyTensor, places: Sequence[AnyTensor], mode: str, padding: str, corners: bool) -> AnyTensor:
    """Each image of `x` at its own places, which come axis by axis in pixels. The channels are last in both."""
    by_axis = []
    for position, length in zip(places, x.shape[1:-1], strict=True):
        if mode == "bicubic":
            taps = [(_brought_inside(at, length, padding, corners), w) for at, w in taps_around(position, cubic=True)]
        else:
            position = _brought_inside(position, length, padding, corners)
            taps = taps_around(position, cubic=False) if mode == "bilinear" else [(position.round(), position)]
        by_axis.append([(as_index(at, length), weight, (at >= 0) & (at < length)) for at, weight in taps])
    images, terms = along(arange(x.shape[0], backend=x.backend), 0, places[0].ndim), []
    for corner in combinations(*by_axis):
        indices, weights, inside = zip(*corner, strict=True)
        pixels = x[(images, *indices)]
        term = pixels if mode == "nearest" else pixels * reduce(multiply, weights)[..., None]
        terms.append(where(reduce(logical_and, inside)[..., None], term, 0) if padding == "zeros" else term)
    return reduce(add, terms)


@in_float32
def grid_sample(
    x: Tensor[B, D],
    grid: Tensor[B, D],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor[B, D]:
    """`x` at the points of `grid`, whose last axis holds `(x, y)` or `(x, y, z)`. The image spans -1 to 1."""
    check_choice("grid_sample's mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice("grid_sample's padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x, grid = promoted((x, grid), floats=True)
    rank = x.ndim - 2
    if rank not in (2, 3) or grid.ndim != x.ndim:
        raise ShapeError(f"grid_sample needs an input and a grid of 4 axes each, or of 5; got {x.shape}, {grid.shape}")
    check_shape("grid_sample's grid", grid, (x.shape[0], *grid.shape[1:-1], rank))
    pooled_axes("grid_sample", x, rank)
    shifted = [(grid[..., rank - 1 - number] + 1, length) for number, length in enumerate(x.shape[2:])]
    places = [at / 2 * (length - 1) if align_corners else (at * length - 1) / 2 for at, length in shifted]
    return moveaxis(_sample(moveaxis(x, 1, -1), places, mode, padding_mode, bool(align_corners)), -1, 1)


@in_float32
def affine_grid(theta: Tensor[B, Any], size: Sequence[Size], align_corners: bool | None = None) -> Tensor[B, Any]:
    """The grid that applies one affine map, `(2, 3)` or `(3, 4)`, to each image of a result of shape `size`."""
    theta, shape = as_float(theta), as_shape("affine_grid", size)
    rank = len(shape) - 2
    if rank not in (2, 3):
        raise ShapeError(
            f"affine_grid's size must be (batch, channels, height, width), or have a depth too; got {size}"
        )
    check_shape("affine_grid's theta", theta, (shape[0], rank, rank + 1))
    maps = theta.reshape(shape[0], *[1] * rank, rank, rank + 1)
    grid = maps[..., rank]
    for number, length in enumerate(shape[2:]):
        span = maximum(length - 1, 1) if align_corners else length
        points = (2 * arange(length, dtype=theta.dtype, backend=theta.backend) - (length - 1)) / span
        grid = grid + maps[..., rank - 1 - number] * along(points, 1 + number, rank + 2)
    return grid


@in_float32
def deform_conv2d(
    x: Tensor[B, D],
    offset: Tensor[B, D],
    weight: Tensor[B, Any],
    bias: Tensor[B, Any] | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor[B, D] | None = None,
) -> Tensor[B, D]:
    """A convolution in which each tap is moved by its `(dy, dx)` in `offset`, and scaled by `mask`.

    As in torchvision, `offset` has `2 * offset_groups * taps` channels, `mask` half as many, and the groups follow
    from the shapes.
    """
    name = "deform_conv2d"
    x, weight = checked_filters(name, 2, x, weight)
    offset = as_float(offset).astype(x.dtype)
    if (x.ndim, offset.ndim) != (4, 4):
        raise ShapeError(f"{name} needs an input and offsets of 4 axes each, but got {x.shape} and {offset.shape}")
    pooled_axes(name, x, 2)
    batch, channels, (outputs, inputs, *kernel) = x.shape[0], x.shape[1], map(int, weight.shape)
    taps = math.prod(kernel)
    groups, fields = int(channels // inputs), int(offset.shape[1] // (2 * taps))
    if not all(count >= 1 and require(channels % count == 0, name) for count in (fields, inputs)):
        raise ShapeError(
            f"{name} needs channels that the weight's {inputs} divide, and {2 * taps} channels of offsets for each "
            f"equal group of them; got an input of shape {x.shape} and offsets of shape {offset.shape}"
        )
    steps, gaps = per_axis(f"{name}'s stride", stride, 2), per_axis(f"{name}'s dilation", dilation, 2)
    widths = per_axis(f"{name}'s padding", padding, 2, 0)
    sizes = [positions(name, x.shape[2 + n], kernel[n], steps[n], gaps[n], (widths[n], widths[n])) for n in (0, 1)]
    check_shape(f"{name}'s offset", offset, (batch, 2 * fields * taps, *sizes))

    # Each group of channels that shares its offsets is an image of its own: (images, height, width, *kernel).
    moves, places = offset.reshape(batch * fields, *kernel, 2, *sizes).permute(3, 0, 4, 5, 1, 2), []
    for n in (0, 1):
        starts = along(arange(sizes[n], backend=x.backend) * steps[n] - widths[n], 1 + n, 5)
        places.append(moves[n] + (starts + along(arange(kernel[n], backend=x.backend) * gaps[n], 3 + n, 5)))
    images = moveaxis(x.reshape(batch * fields, channels // fields, *x.shape[2:]), 1, -1)
    read = _sample(images, places, "bilinear", "zeros", False).reshape(batch, fields, *sizes, taps, channels // fields)
    if mask is not None:
        check_shape(f"{name}'s mask", mask := as_float(mask), (batch, fields * taps, *sizes))
        read = read * moveaxis(mask.reshape(batch, fields, taps, *sizes), 2, -1)[..., None]
    columns = moveaxis(read, 1, -2).reshape(batch, *sizes, taps, groups, inputs).swapaxes(3, 4).flatten(3)
    filters = moveaxis(weight, 1, -1).reshape(outputs, taps * inputs, 1, 1)
    return conv2d(moveaxis(columns, -1, 1), filters, bias, groups=groups)


class DeformConv2d(Filters):
    """`deform_conv2d` as a layer. Another layer predicts the offsets."""

    rank = 2

    def forward(self, x: Tensor[B, D], offset: Tensor[B, D], mask: Tensor[B, D] | None = None) -> Tensor[B, D]:
        weight, bias = self.weight.value, value_of(self.bias)
        return deform_conv2d(x, offset, weight, bias, self.stride, self.padding, self.dilation, mask)
