"""The operations on the way back through convolution and pooling: their rules and their plain definitions."""

from __future__ import annotations

import math
from functools import reduce
from itertools import product as combinations
from operator import add
from typing import TYPE_CHECKING, Any

from monotensor.tensors.dtypes import uint8
from monotensor.tensors.gradients import block, folded, run_of
from monotensor.tensors.ops import AnyOp, Type
from monotensor.tensors.symbolic import Shape, Size, ceil_div, maximum, product
from monotensor.tensors.windows import FEW_TAPS, Ints, Widths, padded, unfolded

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor


def correlate(op: AnyOp, /, x: AnyTensor, g: AnyTensor, *, sizes: Ints, groups: int, **_: Any) -> Type:
    return Type((g.shape[1], x.shape[1] // groups, *sizes), x.dtype)


def plain_correlate(
    backend: Any, x: AnyTensor, g: AnyTensor, *, sizes: Ints, stride: Ints, padding: Widths, dilation: Ints, groups: int
) -> AnyTensor:
    """The gradient of the filters that take `x` to `g`: each group's outputs times its windows, over all places."""
    rank, axes, shape = x.ndim, range(2, x.ndim), (g.shape[1], x.shape[1] // groups, *sizes)
    windows = unfolded(backend, padded(backend, x, axes, padding), axes, sizes, stride, dilation)
    places = product((g.shape[0], *g.shape[2:]))
    rows = windows.permute(0, *axes, 1, *range(rank, windows.ndim)).reshape(places, groups, product(shape[1:]))
    outputs = g.swapaxes(0, 1).reshape(groups, shape[0] // groups, places)
    return (outputs @ rows.swapaxes(0, 1)).reshape(shape)


def unpool(op: AnyOp, /, g: AnyTensor, x: AnyTensor, y: AnyTensor, **_: Any) -> Type:
    return Type(x.shape, g.dtype)


def plain_unpool(
    backend: Any,
    g: AnyTensor,
    x: AnyTensor,
    y: AnyTensor,
    *,
    axes: Ints,
    sizes: Ints,
    stride: Ints,
    padding: Widths,
    dilation: Ints,
    combine: str,
) -> AnyTensor:
    """The gradient of a pool that takes `x` to `y`. Of a window's equal maxima, the first takes all."""
    whole, taps = padded(backend, x, axes, padding, -math.inf), math.prod(sizes)
    windows = unfolded(backend, whole, axes, sizes, stride, dilation)
    if taps <= FEW_TAPS and set(dilation) == {1}:
        first = _first_tap(backend, windows, y, sizes) if combine == "maximum" else None
        return _collected(backend, g, first, x.shape, axes, sizes, stride, padding)
    spread = g[..., None].broadcast_to((*g.shape, taps))
    if combine == "maximum":
        spread = spread.masked_fill(
            backend.iota(size=taps) != windows.reshape(spread.shape).argmax(-1, keepdims=True), 0
        )
    spread = spread.reshape(*g.shape, *sizes)
    for axis, step, gap, (before, _) in reversed(list(zip(axes, stride, dilation, padding, strict=True))):
        spread = folded(backend, spread, whole.shape[axis], axis, step, gap)
        spread = run_of(backend, spread, axis, before, x.shape[axis])
    return spread


def _first_tap(backend: Any, windows: AnyTensor, y: AnyTensor, sizes: Ints) -> AnyTensor:
    """The number of the first tap of each window that holds its maximum, or a NaN."""
    *earlier, (last, _) = enumerate(combinations(*map(range, sizes)))
    first: AnyTensor = backend.full(shape=y.shape, value=last, dtype=uint8)
    for number, tap in reversed(earlier):
        value = windows[(..., *tap)]
        first = first.masked_fill((value == y) | value.isnan(), number)
    return first


def _collected(
    backend: Any,
    g: AnyTensor,
    first: AnyTensor | None,
    shape: Shape,
    axes: Ints,
    sizes: Ints,
    stride: Ints,
    padding: Widths,
) -> AnyTensor:
    """Each element collects from the windows that cover it, so none is written twice.

    Place `q * stride + phase` of a padded axis is tap `delay * stride + phase` of window `q - delay`.
    """
    counts, phases, starts, delays = list(shape), [1] * g.ndim, list[Size]([0] * g.ndim), [1] * g.ndim
    for axis, size, step, (before, _) in zip(axes, sizes, stride, padding, strict=True):
        counts[axis], phases[axis] = ceil_div(before + shape[axis], step), step
        starts[axis], delays[axis] = before, -(-size // step)
    around = tuple((delays[axis] - 1, maximum(counts[axis] - g.shape[axis], 0)) for axis in axes)
    g, first = padded(backend, g, axes, around), None if first is None else padded(backend, first, axes, around)

    def from_window(delay: Ints) -> AnyTensor:
        def shifted(values: AnyTensor) -> AnyTensor:
            corner = tuple(most - 1 - own for most, own in zip(delays, delay, strict=True))
            return block(backend, values, corner, tuple(counts)).reshape([n for count in counts for n in (count, 1)])

        part, number = shifted(g), 0
        for axis, size, step in zip(axes, sizes, stride, strict=True):
            tap = backend.iota(size=step).reshape(step, *[1] * 2 * (g.ndim - 1 - axis)) + delay[axis] * step
            part = part.masked_fill(tap >= size, 0) if (delay[axis] + 1) * step > size else part
            number = number * size + tap
        return part if first is None else part.masked_fill(shifted(first) != number.astype(uint8), 0)  # type: ignore[attr-defined]

    total = reduce(add, map(from_window, combinations(*map(range, delays))))
    total = total.broadcast_to([n for pair in zip(counts, phases, strict=True) for n in pair])
    return block(
        backend, total.reshape([n * step for n, step in zip(counts, phases, strict=True)]), tuple(starts), shape
    )
