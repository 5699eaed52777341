"""Adaptive pooling over 1 to 3 axes: windows chosen to give a result of a given size."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from monotensor.nn.pooling import avg_pool, first_place, max_pool, places, pooled_axes
from monotensor.nn.spatial import sizes_per_axis, with_rank
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.functions.elementwise import minimum, where
from monotensor.tensors.functions.operands import as_float, as_tensor
from monotensor.tensors.functions.shapes import moveaxis
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.module import Module
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, ceil_div, resolve, same
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor

OutputSize: TypeAlias = Size | Sequence[Size | None]


def _counts(name: str, x: AnyTensor, rank: int, output_size: OutputSize) -> dict[int, Size]:
    """The number of windows along each pooled axis. `None` keeps an axis as it is."""
    axes = pooled_axes(name, x, rank)
    wanted: Any = output_size
    if isinstance(wanted, tuple | list) and len(wanted) == rank:
        wanted = [x.shape[axis] if count is None else count for axis, count in zip(axes, wanted, strict=True)]
    return dict(zip(axes, sizes_per_axis(f"{name}'s output_size", wanted, rank), strict=True))


def _even_windows(x: AnyTensor, counts: dict[int, Size]) -> list[int] | None:
    """The windows' sizes, if they are fixed and tile the input."""
    sizes = []
    for axis, count in counts.items():
        size = resolve(x.shape[axis] // count)
        if not isinstance(size, int) or not same(size * count, x.shape[axis]):
            return None
        sizes.append(size)
    return sizes


def _windows(x: AnyTensor, axis: int, count: Size) -> tuple[AnyTensor, AnyTensor]:
    """The windows along an axis, side by side, and their lengths. A short one repeats its last element.

    Window i runs from floor(i n / count) to ceil((i + 1) n / count). The place within it follows `axis`.
    """
    backend, length = backend_for([x]), x.shape[axis]
    numbers = backend.iota(size=count)[:, None]
    starts, stops = numbers * length // count, ((numbers + 1) * length + (count - 1)) // count
    longest = ceil_div(length + count - 1, count)
    return x.take(minimum(starts + backend.iota(size=longest), stops - 1), axis), stops - starts


def _all_windows(x: AnyTensor, counts: dict[int, Size]) -> AnyTensor:
    for axis, count in counts.items():
        x = moveaxis(_windows(x, axis, count)[0], axis + 1, -1)
    return x


@planned
@in_float32
def adaptive_avg_pool(rank: int, x: Tensor[B, D], output_size: OutputSize) -> Tensor[B, D]:
    """The means of windows that cover the input, and overlap where the sizes do not divide."""
    x = as_float(x)
    counts = _counts(f"adaptive_avg_pool{rank}d", x, rank, output_size)
    x = x.mean([axis for axis, count in counts.items() if same(count, 1)], keepdims=True)
    if sizes := _even_windows(x, counts):
        return x if max(sizes) == 1 else avg_pool(rank, x, sizes)
    for axis, count in counts.items():
        if not same(count, x.shape[axis]):
            windows, lengths = _windows(x, axis, count)
            trailing = [1] * (x.ndim - axis - 1)
            inside = backend_for([x]).iota(size=windows.shape[axis + 1]) < lengths
            sums = where(inside.reshape(*inside.shape, *trailing), windows, 0).sum(axis + 1)
            x = sums / lengths.reshape(count, *trailing).astype(x.dtype)
    return x


@planned
def adaptive_max_pool(
    rank: int, x: Tensor[B, D], output_size: OutputSize, return_indices: bool = False
) -> Tensor[B, D] | Any:
    """The greatest elements of the same windows as `adaptive_avg_pool`, and with `return_indices` where they are."""
    x = as_tensor(x)
    counts = _counts(f"adaptive_max_pool{rank}d", x, rank, output_size)
    if (sizes := _even_windows(x, counts)) and not all(same(count, 1) for count in counts.values()):
        best = x if max(sizes) == 1 else max_pool(rank, x, sizes)
    else:
        best = x
        for axis, count in reversed(counts.items()):  # so that the first of equals, row by row, has the gradient
            if same(count, 1):
                best = run(Backend.first_max, best, axes=(axis,))
            elif not same(count, best.shape[axis]):
                best = run(Backend.first_max, _windows(best, axis, count)[0], axes=(axis + 1,)).squeeze(axis + 1)
    if not return_indices:
        return best
    return best, first_place(best, _all_windows(x, counts), _all_windows(places(x, tuple(counts)), counts))


adaptive_avg_pool1d = with_rank(adaptive_avg_pool, 1)
adaptive_avg_pool2d = with_rank(adaptive_avg_pool, 2)
adaptive_avg_pool3d = with_rank(adaptive_avg_pool, 3)
adaptive_max_pool1d = with_rank(adaptive_max_pool, 1)
adaptive_max_pool2d = with_rank(adaptive_max_pool, 2)
adaptive_max_pool3d = with_rank(adaptive_max_pool, 3)


class _AdaptiveAvgPool(Module):
    rank: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return adaptive_avg_pool(self.rank, x, self.output_size)


class _AdaptiveMaxPool(Module):
    rank: ClassVar[int]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D] | Any:
        return adaptive_max_pool(self.rank, x, self.output_size, self.return_indices)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer."""

    rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer."""

    rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`adaptive_avg_pool3d` as a layer."""

    rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`adaptive_max_pool1d` as a layer."""

    rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`adaptive_max_pool2d` as a layer."""

    rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`adaptive_max_pool3d` as a layer."""

    rank = 3
