"""Cuts images into patches, and puts patches or pooled values back into images."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

from monotensor.nn.checks import check_shape
from monotensor.nn.spatial import PerAxis, along, batched, per_axis, sizes_per_axis, spatial_axes, with_rank
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import Int
from monotensor.tensors.functions.creation import arange, zeros
from monotensor.tensors.functions.elementwise import add
from monotensor.tensors.functions.operands import as_sizes, as_tensor
from monotensor.tensors.functions.padding import pad_axis, window
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.symbolic import Size, maximum, product
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor
from monotensor.tensors.windows import Ints, padded, positions, unfolded


def _geometry(name: str, kernel: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis) -> list[Ints]:
    given = {"kernel_size": kernel, "dilation": dilation, "padding": padding, "stride": stride}
    return [per_axis(f"{name}'s {what}", value, 2, int(what != "padding")) for what, value in given.items()]


def unfold(
    x: Tensor[B, Any], kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Tensor[B, Any]:
    """One column for each window: `(batch, channels, height, width)` becomes `(batch, channels * taps, windows)`."""
    kernel, gaps, widths, steps = _geometry("unfold", kernel_size, dilation, padding, stride)

    def columns(images: AnyTensor) -> AnyTensor:
        backend = backend_for([images])
        images = padded(backend, backend.lift(images), (2, 3), tuple(zip(widths, widths, strict=True)))
        return unfolded(backend, images, (2, 3), kernel, steps, gaps).permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)

    return batched("unfold", as_tensor(x), 2, columns)


def _overlapped(x: AnyTensor, axis: int, step: int, gap: int) -> AnyTensor:
    """Merge `axis`, which counts windows, with the next, which runs along each, adding where the windows overlap.

    Each window is cut into pieces of one step. Its n-th pieces, end to end, are the result moved by n steps.
    """
    span = gap * (int(x.shape[axis + 1]) - 1) + 1
    if gap > 1:
        x = window(pad_axis(x.unsqueeze(axis + 2), axis + 2, 0, gap - 1).flatten(axis + 1, axis + 2), axis + 1, 0, span)
    count = math.ceil(span / step)
    x = pad_axis(x, axis + 1, 0, count * step - span)
    pieces = [window(x, axis + 1, n * step, step).flatten(axis, axis + 1) for n in range(count)]
    return reduce(add, [pad_axis(piece, axis, n * step, (count - 1 - n) * step) for n, piece in enumerate(pieces)])


@in_float32
def fold(
    x: Tensor[B, Any],
    output_size: Size | Sequence[Size],
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor[B, Any]:
    """The transpose of `unfold`: puts each column back in its window, and adds where windows overlap."""
    kernel, gaps, widths, steps = _geometry("fold", kernel_size, dilation, padding, stride)
    sizes, taps = sizes_per_axis("fold's output_size", output_size, 2), math.prod(kernel)
    counts = [positions("fold", sizes[n], kernel[n], steps[n], gaps[n], (widths[n], widths[n])) for n in (0, 1)]

    def images(columns: AnyTensor) -> AnyTensor:
        batch, rows, found = columns.shape
        if not (require(rows % taps == 0, "fold") and require(found == product(counts), "fold")):
            raise ShapeError(
                f"fold to {sizes} needs a shape (batch, channels * {taps}, {product(counts)}), but got {columns.shape}"
            )
        y = columns.reshape(batch, rows // taps, *kernel, *counts).permute(0, 1, 4, 2, 5, 3)
        for n in (1, 0):
            axis = 2 + 2 * n
            y = _overlapped(y, axis, steps[n], gaps[n])
            y = window(
                pad_axis(y, axis, 0, maximum(widths[n] + sizes[n] - y.shape[axis], 0)), axis, widths[n], sizes[n]
            )
        return y

    return batched("fold", as_tensor(x), 1, images)


def max_unpool(
    rank: int,
    x: Tensor[B, D],
    indices: Tensor[B, D, Int],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[Size] | None = None,
) -> Tensor[B, D]:
    """Zeros, with each value of `x` back at the index that max pooling gave for it."""
    name, x, indices = f"max_unpool{rank}d", as_tensor(x), as_tensor(indices)
    leading = x.shape[: spatial_axes(name, x, rank)[0]]
    check_shape(f"{name}'s indices", indices, x.shape)
    kernel, widths = (
        per_axis(f"{name}'s kernel_size", kernel_size, rank),
        per_axis(f"{name}'s padding", padding, rank, 0),
    )
    steps = kernel if stride is None else per_axis(f"{name}'s stride", stride, rank)
    least = [(x.shape[n - rank] - 1) * steps[n] + kernel[n] - 2 * widths[n] for n in range(rank)]
    wanted = least if output_size is None else as_sizes(name, output_size)[-rank:]
    sizes = sizes_per_axis(f"{name}'s output_size", wanted, rank)
    flat = product(leading), product(x.shape[-rank:])
    rows = along(arange(flat[0], backend=x.backend), 0, 2)
    empty = zeros((flat[0], product(sizes)), x.dtype, x.backend)
    return empty.at[rows, indices.reshape(flat)].set(x.reshape(flat)).reshape(*leading, *sizes)


max_unpool1d = with_rank(max_unpool, 1)
max_unpool2d = with_rank(max_unpool, 2)
max_unpool3d = with_rank(max_unpool, 3)


class Unfold(Module):
    """`unfold` as a layer."""

    def __init__(self, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1) -> None:
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, x: Tensor[B, Any]) -> Tensor[B, Any]:
        return unfold(x, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module):
    """`fold` as a layer."""

    def __init__(
        self,
        output_size: PerAxis,
        kernel_size: PerAxis,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
    ) -> None:
        self.output_size = output_size
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, x: Tensor[B, Any]) -> Tensor[B, Any]:
        return fold(x, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


class _MaxUnpool(Module):
    rank: ClassVar[int]

    def __init__(self, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding

    def forward(
        self, x: Tensor[B, D], indices: Tensor[B, D, Int], output_size: Sequence[Size] | None = None
    ) -> Tensor[B, D]:
        return max_unpool(self.rank, x, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxUnpool1d(_MaxUnpool):
    """`max_unpool1d` as a layer."""

    rank = 1


class MaxUnpool2d(_MaxUnpool):
    """`max_unpool2d` as a layer."""

    rank = 2


class MaxUnpool3d(_MaxUnpool):
    """`max_unpool3d` as a layer."""

    rank = 3
