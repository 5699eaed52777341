"""Max and average pooling over 1 to 3 axes, with windows of a given size."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from monotensor.nn.spatial import PerAxis, along, per_axis, spatial_axes, with_rank
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.dtypes import int64, limits
from monotensor.tensors.functions.elementwise import maximum, minimum, where
from monotensor.tensors.functions.operands import as_float, as_tensor
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import product, same
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor
from monotensor.tensors.windows import Ints, Widths, padded, unfolded

NOWHERE = int(limits(int64)[1])


@dataclass(frozen=True)
class Windows:
    axes: Ints
    sizes: Ints
    stride: Ints
    padding: Widths
    dilation: Ints

    def combined(self, x: AnyTensor, combine: str) -> AnyTensor:
        return run(Backend.pool, x, combine=combine, **vars(self))

    def of(self, x: AnyTensor, fill: float) -> AnyTensor:
        backend = backend_for([x])
        x = padded(backend, backend.lift(x), self.axes, self.padding, fill)
        return unfolded(backend, x, self.axes, self.sizes, self.stride, self.dilation)

    def means(self, x: AnyTensor, counted: Widths) -> AnyTensor:
        """Each window's sum over the number of its taps that lie in `x`, or in the part of the padding that counts."""
        sums, counts = self.combined(x, "add"), list[Any]()
        for axis, size, step, gap, padding, (before, after) in zip(
            self.axes, self.sizes, self.stride, self.dilation, self.padding, counted, strict=True
        ):
            if same(padding, (before, after)):
                counts.append(size)
                continue
            starts = backend_for([x]).iota(size=sums.shape[axis]) * step - padding[0]
            early, within = -before - starts, x.shape[axis] + after - starts
            if gap > 1:
                early, within = (early + gap - 1) // gap, (within + gap - 1) // gap
            counts.append(along(minimum(within, size) - maximum(early, 0), axis, x.ndim).astype(x.dtype))
        means: AnyTensor = sums / math.prod(counts)
        return means


def pooled_axes(name: str, x: AnyTensor, rank: int) -> Ints:
    axes = spatial_axes(name, x, rank)
    if not all(require(x.shape[axis] >= 1, name) for axis in axes):
        raise ShapeError(f"{name} has nothing to pool in an input of shape {x.shape}; only the batch may be empty")
    return axes


def _windows(
    name: str, axes: Ints, kernel: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, ceil_mode: bool
) -> Windows:
    sizes = per_axis(f"{name}'s kernel_size", kernel, len(axes))
    steps = sizes if stride is None else per_axis(f"{name}'s stride", stride, len(axes))
    gaps = per_axis(f"{name}'s dilation", dilation, len(axes))
    widths = []
    for size, step, gap, width in zip(
        sizes, steps, gaps, per_axis(f"{name}'s padding", padding, len(axes), 0), strict=True
    ):
        if 2 * width > size:
            raise ShapeError(f"{name}'s padding {padding} must be at most half of its kernel_size {kernel}")
        # Rounding up is `step - 1` more padding, short of letting a window start beyond the input.
        widths.append((width, min(width + step - 1, gap * (size - 1)) if ceil_mode else width))
    return Windows(axes, sizes, steps, tuple(widths), gaps)


def places(x: AnyTensor, axes: Ints) -> AnyTensor:
    """Each element's index in its flattened image, shaped to broadcast against `x`."""
    sizes = x.shape[axes[0] :]
    return backend_for([x]).iota(size=product(sizes)).reshape(*[1] * axes[0], *sizes)


def first_place(best: AnyTensor, windows: AnyTensor, indices: AnyTensor) -> AnyTensor:
    """The least index at which each window holds its greatest value. The windows' own axes come last."""
    within = tuple(range(best.ndim, windows.ndim))
    found = (windows == best.reshape(*best.shape, *[1] * len(within))) | windows.isnan()
    return where(found, indices, NOWHERE).min(within)


@planned
def max_pool(
    rank: int,
    x: Tensor[B, D],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor[B, D] | Any:
    """The greatest element of each window, and with `return_indices` its index in the flattened image too."""
    name, x = f"max_pool{rank}d", as_tensor(x)
    windows = _windows(name, pooled_axes(name, x, rank), kernel_size, stride, padding, dilation, ceil_mode)
    best = windows.combined(x, "maximum")
    if not return_indices:
        return best
    return best, first_place(best, windows.of(x, 0), windows.of(places(x, windows.axes), NOWHERE))


@planned
@in_float32
def avg_pool(
    rank: int,
    x: Tensor[B, D],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor[B, D]:
    """The mean of each window. What `ceil_mode` adds beyond the padding is never counted."""
    name, x = f"avg_pool{rank}d", as_float(x)
    windows = _windows(name, pooled_axes(name, x, rank), kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise ShapeError(f"{name}'s divisor_override cannot be 0; pass None to divide by the window's size")
    if divisor_override is not None:
        return windows.combined(x, "add") / divisor_override
    return windows.means(x, tuple((before, before) if count_include_pad else (0, 0) for before, _ in windows.padding))


max_pool1d = with_rank(max_pool, 1)
max_pool2d = with_rank(max_pool, 2)
max_pool3d = with_rank(max_pool, 3)
avg_pool1d = with_rank(avg_pool, 1)
avg_pool2d = with_rank(avg_pool, 2)
avg_pool3d = with_rank(avg_pool, 3)


class _MaxPool(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D] | Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return max_pool(self.rank, x, *window, self.ceil_mode, self.return_indices)


class _AvgPool(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        window = self.kernel_size, self.stride, self.padding
        return avg_pool(self.rank, x, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    rank = 2


class MaxPool3d(_MaxPool):
    """`max_pool3d` as a layer."""

    rank = 3


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    rank = 2


class AvgPool3d(_AvgPool):
    """`avg_pool3d` as a layer."""

    rank = 3
