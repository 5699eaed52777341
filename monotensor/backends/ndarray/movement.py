"""Eager operations that select, place and pad elements."""

import math
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from monotensor.backends.ndarray.loops import Array, Axes
from monotensor.runtime.errors import BoundsError
from monotensor.tensors.backend import Spelling, Tailored, Typed

Widths = tuple[tuple[int, int], ...]

_MANY_CHOICES = 2048  # from which mispredicted branches cost more than further calls do

COMBINE: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def span(start: int, step: int, count: int) -> slice:
    stop = start + step * count
    return slice(start, stop if stop >= 0 else None, step) if count else slice(0)


@Tailored
def strided_slice(x: Typed, starts: Axes, steps: Axes, shape: Axes) -> Spelling:
    return itemgetter(tuple(map(span, starts, steps, shape)))


@Tailored
def where(condition: Typed, a: Typed, b: Typed) -> Spelling:
    """NumPy branches on each element. Against a zero, as gradients are masked, the bits are multiplied instead."""
    if a.dtype.kind != "f" or (a.shape and b.shape) or math.prod(condition.shape) < _MANY_CHOICES:
        return np.where
    bits, keeps_a = np.dtype(f"int{8 * a.dtype.itemsize}"), not b.shape

    def choose(condition: Array, a: Array, b: Array) -> Any:
        if (b if keeps_a else a).view(bits):
            return np.where(condition, a, b)
        return (a.view(bits) * condition if keeps_a else b.view(bits) * ~condition).view(a.dtype)

    return choose


def check_index(index: int, size: int) -> None:
    if not -size <= index < size:
        raise BoundsError(f"index {index} is out of range for an axis of size {size}")


def _check_indices(x: Array, indices: tuple[Array, ...]) -> None:
    if all(index.size for index in indices):
        for index, size in zip(indices, x.shape, strict=False):
            check_index(int(index.min()), size)
            check_index(int(index.max()), size)


def gather(x: Array, *indices: Array) -> Any:
    # NumPy's own check is enough, except that it skips an empty result and takes 2**64 - 1 for -1.
    if x.size and np.uint64 not in [index.dtype for index in indices]:
        with suppress(IndexError):
            return x[indices]
    _check_indices(x, indices)
    return x[indices]


def scatter(x: Array, values: Array, *indices: Array, combine: str) -> Array:
    """On flat indices, NumPy goes through the updates in order, and `at` has a quick loop."""
    _check_indices(x, indices)
    result, leading, rest = x.copy(), x.shape[: len(indices)], x.shape[len(indices) :]
    if not x.size or not all(index.size for index in indices):
        return result
    rows = np.ravel_multi_index([index.astype(np.intp) for index in indices], leading, mode="wrap")
    values, width = np.broadcast_to(values, rows.shape + rest), math.prod(rest)
    if combine == "set":
        result.reshape(-1, width)[rows.ravel()] = values.reshape(-1, width)
    else:
        places = rows.reshape(-1, 1) * width + np.arange(width)
        COMBINE[combine].at(result.reshape(-1), places.ravel(), values.ravel())
    return result


def _window(whole: Axes, part: Axes, starts: tuple[Array, ...], axes: Axes) -> tuple[Any, ...]:
    spans = [slice(None)] * len(whole)
    for axis, start in zip(axes, map(int, starts), strict=True):
        if not 0 <= start <= whole[axis] - part[axis]:
            raise BoundsError(f"{part[axis]} elements from offset {start} do not lie in an axis of size {whole[axis]}")
        spans[axis] = slice(start, start + part[axis])
    return (*spans, ...)


def dynamic_slice(x: Array, *starts: Array, axes: Axes, shape: Axes) -> Any:
    return x[_window(x.shape, shape, starts, axes)]


def dynamic_update_slice(x: Array, update: Array, *starts: Array, axes: Axes) -> Array:
    result = x.copy()
    result[_window(x.shape, update.shape, starts, axes)] = update
    return result


def cumulative(x: Array, axis: int, combine: str) -> Array:
    """NumPy adds term by term, so a long float32 sum would drift. It is added in float64."""
    wide = np.float64 if combine == "add" and x.dtype.kind == "f" else x.dtype
    return COMBINE[combine].accumulate(x, axis, wide).astype(x.dtype, copy=False)


def scan(*operands: Array, step: Spelling, carries: int, xs: int, length: int, reverse: bool) -> list[Array]:
    """The loop of a plan, whose `step` is a function of arrays too."""
    carried, sequences, fixed = operands[:carries], operands[carries : carries + xs], operands[carries + xs :]
    rows: list[Any] = [None] * length
    for at in range(length)[:: -1 if reverse else 1]:
        results = step(*carried, *[x[at, ...] for x in sequences], *fixed)
        carried, rows[at] = results[:carries], results[carries:]
    return [*carried, *map(np.array, zip(*rows, strict=True))]


def padded_shape(x: Typed, widths: Widths) -> Axes:
    return tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))


def padder(x: Typed, widths: Widths, value: float) -> Spelling:
    shape = padded_shape(x, widths)
    inside = tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True))

    def pad(x: Array) -> Array:
        result = np.full(shape, value, x.dtype)
        result[inside] = x
        return result

    return pad


def unfold(x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x, dilation * (size - 1) + 1, axis)
    spans = [slice(None)] * windows.ndim
    spans[axis], spans[-1] = slice(None, None, step), slice(None, None, dilation)
    return windows[tuple(spans)]
