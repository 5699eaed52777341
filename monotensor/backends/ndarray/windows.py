"""Quick eager convolution and pooling, and their gradients. Only in float32, since float64 is the oracle."""

import math
from collections.abc import Iterable, Iterator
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
    return np.array(strides, np.int64) @ np.indices(shape).reshape(len(shape), math.prod(shape))


def _viewer(shape: Axes, strides: Axes) -> Spelling:
    """What sees a contiguous float32 array with another shape and other strides. NumPy checks that they fit."""
    in_bytes = tuple(4 * stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return lambda x: np.ndarray(shape, x.dtype, x, 0, in_bytes)


def _count(length: int, size: int, step: int, dilation: int) -> int:
    return (length - dilation * (size - 1) - 1) // step + 1


class _Windows:
    """Where a convolution's windows lie in one channel of its input, once that is padded and contiguous."""

    def __init__(self, x: Typed, taps: Axes, stride: Axes, widths: Widths, dilation: Axes, fill: float = 0) -> None:
        widths = ((0, 0), (0, 0), *widths)
        self.pad: Spelling = padder(x, widths, fill) if any(map(any, widths)) else np.ascontiguousarray
        sizes = padded_shape(x, widths)[2:]
        self.plane = math.prod(sizes)
        self.taps, self.tap_strides = taps, _times(_strides(sizes), dilation)
        self.places = tuple(map(_count, sizes, taps, stride, dilation))
        self.place_strides = _times(_strides(sizes), stride)
        self._unfold = _viewer(
            (*x.shape[:2], *taps, *self.places),
            (x.shape[1] * self.plane, self.plane, *self.tap_strides, *self.place_strides),
        )

    def columns(self, x: Array, groups: int) -> Iterator[tuple[slice, Array]]:
        """A few examples at a time, each with a matrix for each group that has one window in each column."""
        windows = self._unfold(self.pad(x))
        together = max(_MOST_COLUMNS * len(x) // windows.size, 1)
        for first in range(0, len(x), together):
            some = np.ascontiguousarray(windows[first : first + together])
            yield slice(first, first + together), some.reshape(len(some), groups, -1, math.prod(self.places))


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
    batch, outputs, depth = x.shape[0], weight.shape[0], math.prod(weight.shape[1:])

    def convolve(x: Array, weight: Array) -> Array:
        filters = np.ascontiguousarray(weight).reshape(groups, -1, depth)
        out = np.empty((batch, groups, outputs // groups, math.prod(windows.places)), x.dtype)
        for examples, columns in windows.columns(x, groups):
            np.matmul(filters, columns, out[examples])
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


@loop(*[reads("float32", 2)] * 3, reads("int64"), reads("int64"), "boolean", writes("float32", 2))
def _send_back(g: Array, planes: Array, y: Array, taps: Array, starts: Array, to_all: bool, out: Array) -> None:
    """Add each window's gradient to all its taps, or to the first that holds its maximum or a NaN."""
    first = np.zeros(starts.size, np.int64)
    for p in range(len(g)):
        for tap in taps[::-1]:
            plane, totals = planes[p, tap:], out[p, tap:]
            for w in range(starts.size):
                if to_all:
                    totals[np.uint64(starts[w])] += g[p, w]
                else:
                    value = plane[np.uint64(starts[w])]  # unsigned, or Numba would test for a count from the end
                    first[w] += (tap - first[w]) * ((value == y[p, w]) | (value != value))
        for w in range(0 if to_all else starts.size):
            out[p, np.uint64(starts[w] + first[w])] += g[p, w]


@Tailored
def unpool(
    g: Typed, x: Typed, y: Typed, axes: Axes, sizes: Axes, stride: Axes, padding: Widths, dilation: Axes, combine: str
) -> Spelling | None:
    if not is_single(g, x) or axes != tuple(range(2, len(x.shape))) or any(min(pair) < 0 for pair in padding):
        return None
    windows, count = _Windows(x, sizes, stride, padding, dilation, -np.inf), math.prod(x.shape[:2])
    taps, starts = _offsets(sizes, windows.tap_strides), _offsets(windows.places, windows.place_strides)
    inside = (..., *[span(before, 1, size) for (before, _), size in zip(padding, x.shape[2:], strict=True)])

    def send_back(g: Array, x: Array, y: Array) -> Any:
        whole = windows.pad(x)
        out, rows = np.zeros_like(whole), [np.ascontiguousarray(each).reshape(count, -1) for each in (g, whole, y)]
        _send_back.run(*rows, taps, starts, combine == "add", out.reshape(count, -1))
        return out[inside]

    return send_back


@loop(reads("float32", 2), reads("float32", 2), reads("int64"), reads("int64"), "int64", writes("float64", 2))
def _add_taps(g: Array, planes: Array, taps: Array, starts: Array, repeats: int, out: Array) -> None:
    """The gradient of depthwise filters, whose products are too thin for BLAS."""
    for p in range(len(g)):
        plane, totals = planes[p // repeats], out[p % len(out)]
        for w in range(starts.size):
            for t in range(taps.size):
                totals[t] += g[p, w] * plane[np.uint64(starts[w] + taps[t])]


@Tailored
def correlate(
    x: Typed, g: Typed, sizes: Axes, stride: Axes, padding: Widths, dilation: Axes, groups: int
) -> Spelling | None:
    """The columns of a convolution again, with the gradient in place of the filters."""
    if not is_single(x, g) or any(min(pair) < 0 for pair in padding) or not stride:
        return None
    windows, (batch, outputs) = _Windows(x, sizes, stride, padding, dilation), g.shape[:2]
    depth, places = x.shape[1] // groups * math.prod(sizes), math.prod(windows.places)
    if groups > 1 and groups == x.shape[1]:
        taps, starts = _offsets(sizes, windows.tap_strides), _offsets(windows.places, windows.place_strides)

        def depthwise(x: Array, g: Array) -> Any:
            total, planes = np.zeros((outputs, depth)), windows.pad(x).reshape(-1, windows.plane)
            _add_taps.run(np.ascontiguousarray(g).reshape(-1, places), planes, taps, starts, outputs // groups, total)
            return total.astype(x.dtype).reshape(outputs, 1, *sizes)

        return depthwise
    if places < _WIDE_ROW:  # one deep product is better than many thin ones
        return None

    def filters(x: Array, g: Array) -> Any:
        rows = np.ascontiguousarray(g).reshape(batch, groups, -1, places)
        total = np.zeros((groups, outputs // groups, depth))
        for examples, columns in windows.columns(x, groups):
            total += np.add.reduce(rows[examples] @ columns.mT, 0)
        return total.astype(x.dtype).reshape(outputs, -1, *sizes)

    return filters
