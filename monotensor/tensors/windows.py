"""Sliding windows: the rules and the plain definitions of convolution and pooling, for any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from itertools import product as combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.dtypes import FLOAT, NUMBER, limits
from monotensor.tensors.guards import require
from monotensor.tensors.ops import AnyOp, Type, check_kind
from monotensor.tensors.symbolic import Shape, Size, at_most, maximum, product, same

if TYPE_CHECKING:
    from monotensor.tensors.backend import Backend
    from monotensor.tensors.tensor import AnyTensor

Ints = tuple[int, ...]
Widths = tuple[tuple[Size, Size], ...]  # before and after, for each axis

FEW_TAPS = 25  # up to here a pool is one expression of shifted views; beyond, one reduction for each axis


def positions(
    name: str, length: Size, size: int, step: int, dilation: int, padding: tuple[Size, Size] = (0, 0)
) -> Size:
    """How many windows fit along an axis."""
    room = length + padding[0] + padding[1] - (dilation * (size - 1) + 1)
    if not require(room >= 0, name):
        raise ShapeError(
            f"{name}: a window of {size} with dilation {dilation} does not fit an axis of {length} "
            f"padded by {padding}; use a larger input or more padding"
        )
    return maximum(room // step + 1, 0)  # the compiler divides by sizes, and does not see the guard


def unfold(op: AnyOp, x: AnyTensor, *, axis: int, size: int, step: int, dilation: int) -> Type:
    count = positions(op.name, x.shape[axis], size, step, dilation)
    return Type((*x.shape[:axis], count, *x.shape[axis + 1 :], size), x.dtype)


def unfold_source(
    index: Shape, result: Shape, operand: Shape, *, axis: int, step: int, dilation: int, **_: Any
) -> Shape:
    return (*index[:axis], index[axis] * step + index[-1] * dilation, *index[axis + 1 : -1])


def padded(backend: Any, x: AnyTensor, axes: Sequence[int], padding: Widths, value: float = 0) -> AnyTensor:
    by_axis = dict(zip(axes, padding, strict=True))
    widths = tuple(by_axis.get(axis, (0, 0)) for axis in range(x.ndim))
    result: AnyTensor = x if all(same(pair, (0, 0)) for pair in widths) else backend.pad(x, widths=widths, value=value)
    return result


def unfolded(backend: Any, x: AnyTensor, axes: Sequence[int], sizes: Shape, stride: Ints, dilation: Ints) -> AnyTensor:
    """The axes count windows instead of elements, and the place within a window follows as new last axes."""
    for axis, size, step, gap in zip(axes, sizes, stride, dilation, strict=True):
        x = backend.unfold(x, axis=axis, size=int(size), step=step, dilation=gap)
    return x


def _check_filters(op: AnyOp, x: AnyTensor, weight: AnyTensor, channels: Size, outputs: Size, groups: int) -> None:
    check_kind(op, x, FLOAT)
    if (
        x.ndim != weight.ndim
        or not require(x.shape[1] == channels, op.name)
        or not require(outputs % groups == 0, op.name)
    ):
        raise ShapeError(
            f"{op} with a weight of shape {weight.shape} and {groups} groups needs an input of shape "
            f"(batch, {channels}{', length' * (weight.ndim - 2)}), and groups that divide the channels; got {x.shape}"
        )


def conv(
    op: AnyOp, x: AnyTensor, weight: AnyTensor, *, stride: Ints, padding: Widths, dilation: Ints, groups: int
) -> Type:
    _check_filters(op, x, weight, weight.shape[1] * groups, weight.shape[0], groups)
    spatial = zip(x.shape[2:], map(int, weight.shape[2:]), stride, dilation, padding, strict=True)
    return Type((x.shape[0], weight.shape[0], *[positions(op.name, *each) for each in spatial]), x.dtype)


def plain_conv(
    backend: Any, x: AnyTensor, weight: AnyTensor, *, stride: Ints, padding: Widths, dilation: Ints, groups: int
) -> AnyTensor:
    """Each group's filters times a matrix that has one window in each column."""
    rank, axes = x.ndim, range(2, x.ndim)
    windows = unfolded(backend, padded(backend, x, axes, padding), axes, weight.shape[2:], stride, dilation)
    places, depth = windows.shape[2:rank], product(weight.shape[1:])
    columns = windows.permute(0, 1, *range(rank, windows.ndim), *axes).reshape(
        x.shape[0], groups, depth, product(places)
    )
    return (weight.reshape(groups, weight.shape[0] // groups, depth) @ columns).reshape(
        x.shape[0], weight.shape[0], *places
    )


def _spread_sizes(x: AnyTensor, weight: AnyTensor, stride: Ints, padding: Widths, dilation: Ints) -> list[Size]:
    spatial = zip(x.shape[2:], weight.shape[2:], stride, dilation, padding, strict=True)
    return [maximum((n - 1) * step + gap * (k - 1) + 1 - sum(cut), 0) for n, k, step, gap, cut in spatial]


def conv_transpose(
    op: AnyOp, x: AnyTensor, weight: AnyTensor, *, stride: Ints, padding: Widths, dilation: Ints, groups: int
) -> Type:
    """`padding` is cut from the full result. Where it is negative, zeros are added."""
    _check_filters(op, x, weight, weight.shape[0], weight.shape[0], groups)
    sizes = _spread_sizes(x, weight, stride, padding, dilation)
    if not all(require(size >= 1, op.name) for size in (*sizes, *x.shape[2:])):
        raise ShapeError(f"{op} of shape {x.shape} with padding {padding} leaves no elements; use less padding")
    return Type((x.shape[0], weight.shape[1] * groups, *sizes), x.dtype)


def _phase_runs(size: int, step: int, gap: int) -> list[tuple[Ints, list[list[int]]]]:
    """The runs of neighbouring phases that have the same delays, longest delay first, and each one's taps for them."""
    taps = [[tap for tap in reversed(range(size)) if tap * gap % step == phase] for phase in range(step)]
    runs = groupby(taps, lambda own: tuple(tap * gap // step for tap in own))
    return [(delays, list(run)) for delays, run in runs]


def plain_conv_transpose(
    backend: Backend, x: AnyTensor, weight: AnyTensor, *, stride: Ints, padding: Widths, dilation: Ints, groups: int
) -> AnyTensor:
    """Plain convolutions give the phases of the stride as channels, which are then interleaved.

        y[q * stride + phase] = sum of x[q - delay] w[tap],  where  tap * dilation = delay * stride + phase

    Phases with the same delays share a convolution. Filling the others up with zero taps would spread a NaN.
    """
    wanted = (x.shape[0], weight.shape[1] * groups, *_spread_sizes(x, weight, stride, padding, dilation))
    rank, inputs, outputs = x.ndim - 2, weight.shape[0] // groups, weight.shape[1]
    windows = list(zip(map(int, weight.shape[2:]), stride, dilation, strict=True))
    around = tuple(
        (gap * (size - 1) - cut[0], gap * (size - 1) - cut[1])
        for (size, _, gap), cut in zip(windows, padding, strict=True)
    )
    if set(stride) == {1} and all(
        at_most(0, width) for pair in around for width in pair
    ):  # one phase, and nothing to cut
        filters = weight.flip(tuple(range(2, x.ndim))).reshape(groups, inputs, *weight.shape[1:]).swapaxes(1, 2)
        filters = filters.reshape(wanted[1], inputs, *weight.shape[2:])
        return backend.conv(x, filters, stride=stride, padding=around, dilation=dilation, groups=groups)
    longest = [gap * (size - 1) // step for size, step, gap in windows]
    places = [n + delay for n, delay in zip(x.shape[2:], longest, strict=True)]

    def phases(*runs: tuple[Ints, list[list[int]]]) -> AnyTensor:
        """(batch, places..., groups, phases..., outputs), for one run of phases on each of the first axes."""
        if len(runs) < rank:
            parts = [phases(*runs, run) for run in _phase_runs(*windows[len(runs)])]
            return parts[0] if len(parts) == 1 else backend.concat(*parts, axis=2 + rank + len(runs))
        shape = (x.shape[0], *places, groups, *[len(taps) for _, taps in runs], outputs)
        if not all(delays for delays, _ in runs):
            return backend.full(shape=shape, value=0, dtype=x.dtype)
        filters = weight.reshape(groups, inputs, *weight.shape[1:])
        for number, (_, taps) in enumerate(runs):
            filters = filters.take(np.array(taps), 3 + 2 * number)  # its axis becomes (phases, delays)
        filters = filters.permute(0, *range(3, filters.ndim, 2), 2, 1, *range(4, filters.ndim, 2))
        filters = filters.reshape(product(shape[1 + rank :]), inputs, *[len(delays) for delays, _ in runs])
        around = tuple((delays[0], most - delays[-1]) for (delays, _), most in zip(runs, longest, strict=True))
        gaps = tuple(delays[0] - delays[1] if delays[1:] else 1 for delays, _ in runs)
        result: AnyTensor = backend.conv(x, filters, stride=(1,) * rank, padding=around, dilation=gaps, groups=groups)
        return result.permute(0, *range(2, x.ndim), 1).reshape(shape)

    order = [axis for number in range(1, rank + 1) for axis in (number, 1 + rank + number)]
    full = phases().permute(0, 1 + rank, 2 + 2 * rank, *order)
    full = full.reshape(*wanted[:2], *[n * step for n, step in zip(places, stride, strict=True)])
    spans = list(zip(padding, wanted[2:], full.shape[2:], strict=True))
    grown = tuple((maximum(-before, 0), maximum(before + size - has, 0)) for (before, _), size, has in spans)
    starts = [maximum(before, 0) for before, _ in padding]
    full = padded(backend, full, range(2, x.ndim), grown)
    result: AnyTensor = backend.strided_slice(full, starts=(0, 0, *starts), steps=(1,) * x.ndim, shape=wanted)
    return result


def pool(
    op: AnyOp, x: AnyTensor, *, axes: Ints, sizes: Ints, stride: Ints, padding: Widths, dilation: Ints, combine: str
) -> Type:
    check_kind(op, x, NUMBER)
    shape = list(x.shape)
    for axis, *window in zip(axes, sizes, stride, dilation, padding, strict=True):
        shape[axis] = positions("pooling", shape[axis], *window)  # type: ignore[arg-type]
    return Type(tuple(shape), x.dtype)


def plain_pool(
    backend: Any, x: AnyTensor, *, axes: Ints, sizes: Ints, stride: Ints, padding: Widths, dilation: Ints, combine: str
) -> AnyTensor:
    """`combine` is "maximum" or "add". The padding is its identity."""
    x = padded(backend, x, axes, padding, limits(x.dtype)[0] if combine == "maximum" else 0)
    if math.prod(sizes) <= FEW_TAPS:
        windows = unfolded(backend, x, axes, sizes, stride, dilation)
        return reduce(getattr(backend, combine), [windows[(..., *tap)] for tap in combinations(*map(range, sizes))])
    for axis, size, step, gap in zip(axes, sizes, stride, dilation, strict=True):
        windows = backend.unfold(x, axis=axis, size=size, step=step, dilation=gap)
        x = (backend.max if combine == "maximum" else backend.sum)(windows, axes=(x.ndim,)).squeeze(-1)
    return x
