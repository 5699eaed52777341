"""Quick eager convolution and pooling. They take only float32: float64 is the oracle, so it runs the definitions."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from monotensor.backends.ndarray.loops import Array, Axes, is_single, loop, reads, writes
from monotensor.backends.ndarray.movement import COMBINE, Widths, padded_shape, padder, span
from monotensor.tensors.backend import Spelling, Tailored, Typed

_MOST_COLUMNS = 1 << 18  # elements unfolded at once: more would leave the cache, and fewer take more calls
_WIDE_ROW = 32  # elements that repay a vector loop of their own
_WIDEST_POOL = 16  # along one axis; a wider window is quicker as a reduction, and its sum is then pairwise


def _strides(shape: Axes) -> Axes:
    """Of a contiguous array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _times(a: Iterable[int], b: Iterable[int]) -> Axes:
    return tuple(m * n for m, n in zip(a, b, strict=True))


def _offsets(shape: Axes, strides: Axes) -> Array:
    """Where each element of a strided array lies."""
    return np.array([sum(_times(index, strides)) for index in np.ndindex(shape)], np.int64)


def _viewer(shape: Axes, strides: Axes) -> Spelling:
    """What sees a contiguous float32 array with another shape and other strides. NumPy checks that they fit."""
    in_bytes = tuple(4 * stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return lambda x: np.ndarray(shape, x.dtype, x, 0, in_bytes)


def _count(length: int, size: int, step: int, dilation: int) -> int:
    return (length - dilation * (size - 1) - 1) // step + 1


class _Windows:
    """Where a convolution's windows lie in one channel of its input, once that is padded and contiguous."""

    def __init__(self, x: Typed, taps: Axes, stride: Axes, widths: Widths, dilation: Axes) -> None:
        widths = ((0, 0), (0, 0), *widths)
        self.pad: Spelling = padder(x, widths, 0) if any(map(any, widths)) else np.ascontiguousarray
        sizes = padded_shape(x, widths)[2:]
        self.plane = math.prod(sizes)
        self.taps, self.tap_strides = taps, _times(_strides(sizes), dilation)
        self.places = tuple(map(_count, sizes, taps, stride, dilation))
        self.place_strides = _times(_strides(sizes), stride)


@Tailored
def conv(x: Typed, weight: Typed, stride: Axes, padding: Widths, dilation: Axes, groups: int) -> Spelling | None:
    if not is_single(x, weight) or any(min(pair) < 0 for pair in padding) or not stride:
        return None
    windows = _Windows(x, weight.shape[2:], stride, padding, dilation)
    if groups > 1 and weight.shape[1] == 1:
        return _depthwise(x, weight, windows)
    return _by_columns(x, weight, windows, groups)


def _by_columns(x: Typed, weight: Typed, windows: _Windows, groups: int) -> Spelling:
    """The filters times a matrix with one window in each column. For 1×1 filters that is the input itself."""
    (batch, channels), outputs, plane = x.shape[:2], weight.shape[0], windows.plane
    depth, places = math.prod(weight.shape[1:]), math.prod(windows.places)
    unfold = _viewer(
        (batch, channels, *windows.taps, *windows.places),
        (channels * plane, plane, *windows.tap_strides, *windows.place_strides),
    )
    together = max(_MOST_COLUMNS // (groups * depth * places), 1)

    def convolve(x: Array, weight: Array) -> Array:
        columns, filters = unfold(windows.pad(x)), np.ascontiguousarray(weight).reshape(groups, -1, depth)
        out = np.empty((batch, groups, outputs // groups, places), x.dtype)
        for first in range(0, batch, together):
            some = np.ascontiguousarray(columns[first : first + together])
            np.matmul(filters, some.reshape(-1, groups, depth, places), out[first : first + together])
        return out.reshape(batch, outputs, *windows.places)

    return convolve


@loop(reads("float32", 2), reads("float32", 2), reads("int64"), reads("int64"), "int64", writes("float32", 3))
def _filter_runs(planes: Array, filters: Array, taps: Array, starts: Array, repeats: int, out: Array) -> None:
    """out[p, r, i] = sum over t of filters[p, t] planes[p, starts[r] + taps[t] + i], each plane `repeats` times."""
    for p in range(out.shape[0]):
        plane, weights = planes[p // repeats], filters[p % filters.shape[0]]
        for r in range(starts.size):
            run = out[p, r]
            run[:] = 0
            for t in range(taps.size):
                weight, source = weights[t], plane[starts[r] + taps[t] :]
                for i in range(run.size):
                    run[i] += weight * source[i]


def _depthwise(x: Typed, weight: Typed, windows: _Windows) -> Spelling:
    """Filters every element of long contiguous runs, which vectorises, and keeps those where a window starts.

    A run is one row of windows. Where rows are short, it is the whole plane.
    """
    (batch, channels), outputs = x.shape[:2], weight.shape[0]
    places, strides = windows.places, windows.place_strides
    outer = len(places) - 1 if places[-1] * strides[-1] >= _WIDE_ROW else 0
    taps, starts = _offsets(windows.taps, windows.tap_strides), _offsets(places[:outer], strides[:outer])
    length = 1 + sum(_times([count - 1 for count in places[outer:]], strides[outer:]))
    keep = _viewer(
        (batch, outputs, *places), (*_strides((batch, outputs, *places[:outer], length))[:-1], *strides[outer:])
    )

    def convolve(x: Array, weight: Array) -> Array:
        runs = np.empty((batch * outputs, starts.size, length), x.dtype)
        planes, filters = windows.pad(x).reshape(-1, windows.plane), np.ascontiguousarray(weight).reshape(outputs, -1)
        _filter_runs.run(planes, filters, taps, starts, outputs // channels, runs)
        return np.ascontiguousarray(keep(runs))

    return convolve


@Tailored
def pool(
    x: Typed, axes: Axes, sizes: Axes, stride: Axes, padding: Widths, dilation: Axes, combine: str
) -> Spelling | None:
    """One axis after another, so a window of m × n takes m + n passes."""
    by_axis = dict(zip(axes, padding, strict=True))
    widths = tuple(by_axis.get(axis, (0, 0)) for axis in range(len(x.shape)))
    if not is_single(x) or max(sizes, default=0) > _WIDEST_POOL or any(min(pair) < 0 for pair in widths):
        return None
    pad = padder(x, widths, -np.inf if combine == "maximum" else 0) if any(map(any, widths)) else np.asarray
    passes = []
    for axis, size, step, gap in zip(axes, sizes, stride, dilation, strict=True):
        count = _count(padded_shape(x, widths)[axis], size, step, gap)
        passes.append([(*[slice(None)] * axis, span(tap * gap, step, count)) for tap in range(size)])

    def combine_taps(x: Array) -> Any:
        x = pad(x)
        for taps in passes:
            x = reduce(COMBINE[combine], [x[tap] for tap in taps])
        return x

    return combine_taps
