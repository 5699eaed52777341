"""Each primitive spelt in NumPy. Nothing here is shared with the compiler, so it can be the compiler's oracle."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monotensor.backends.ndarray.random import threefry
from monotensor.runtime.errors import BoundsError
from monotensor.tensors.dtypes import DType, limits

Array = NDArray[Any]
Axes = tuple[int, ...]


def _astype(x: Array, dtype: DType) -> Array:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    low, high = limits(dtype)
    beyond = x >= float(high + 1)  # a power of two, so exact in every float type
    inside = np.where(beyond | np.isnan(x), 0, np.maximum(x, low)).astype(dtype)
    return np.where(beyond, dtype.type(high), inside)


def _slice(x: Array, starts: Axes, steps: Axes, shape: Axes) -> Array:
    spans = zip(starts, steps, shape, strict=True)
    return x[tuple(slice(start, None, step) for start, step, _ in spans)][tuple(map(slice, shape))]


def _check_indices(x: Array, indices: tuple[Array, ...]) -> None:
    for index, size in zip(np.broadcast_arrays(*indices), x.shape, strict=False):
        for extreme in (int(index.min()), int(index.max())) if index.size else ():
            if not -size <= extreme < size:
                raise BoundsError(f"index {extreme} is out of range for an axis of size {size}")


def _gather(x: Array, *indices: Array) -> Any:
    _check_indices(x, indices)
    return x[indices]


_COMBINE = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _scatter(x: Array, values: Array, *indices: Array, combine: str) -> Array:
    _check_indices(x, indices)
    result = x.copy()
    if combine == "set":  # NumPy keeps the last of repeated indices if it goes through them in order, so make them flat
        flat = np.broadcast_arrays(*indices)
        values = np.broadcast_to(values, flat[0].shape + x.shape[len(flat) :])
        result[tuple(index.ravel() for index in flat)] = values.reshape(flat[0].size, *x.shape[len(flat) :])
    else:
        _COMBINE[combine].at(result, indices, values)
    return result


def _window(whole: Axes, part: Axes, starts: tuple[Array, ...], axes: Axes) -> tuple[Any, ...]:
    spans = [slice(None)] * len(whole)
    for axis, start in zip(axes, map(int, starts), strict=True):
        if not 0 <= start <= whole[axis] - part[axis]:
            raise BoundsError(f"{part[axis]} elements from offset {start} do not lie in an axis of size {whole[axis]}")
        spans[axis] = slice(start, start + part[axis])
    return (*spans, ...)


def _update_slice(x: Array, update: Array, *starts: Array, axes: Axes) -> Array:
    result = x.copy()
    result[_window(x.shape, update.shape, starts, axes)] = update
    return result


def _pad(x: Array, widths: tuple[tuple[int, int], ...], value: float) -> Array:
    result = np.full(
        [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)], value, x.dtype
    )
    result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True))] = x
    return result


def _unfold(x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x, dilation * (size - 1) + 1, axis)
    spans = [slice(None)] * windows.ndim
    spans[axis], spans[-1] = slice(None, None, step), slice(None, None, dilation)
    return windows[tuple(spans)]


def _argsort(x: Array, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def _sum(x: Array, axes: Axes) -> Any:
    """NumPy sums pairwise only along a contiguous axis. Elsewhere float32 is widened, and float64 rearranged."""
    along_rows = axes == tuple(range(x.ndim - len(axes), x.ndim)) and x.flags.c_contiguous
    if x.dtype.kind != "f" or along_rows:
        return x.sum(axes, x.dtype, keepdims=True)
    if x.itemsize < 8:
        return x.sum(axes, np.float64, keepdims=True).astype(x.dtype)
    last = tuple(range(-len(axes), 0))
    return np.expand_dims(np.ascontiguousarray(np.moveaxis(x, axes, last)).sum(last), axes)


def _matmul(a: Array, b: Array) -> Any:
    if b.ndim == 2 and a.ndim > 2:  # one large product instead of many small ones
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


def _pow(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    powers = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, powers)


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _gelu(x: float) -> float:
    return 0.0 if x == -math.inf else 0.5 * x * math.erfc(-x * math.sqrt(0.5))


def _erf(x: float) -> float:
    return math.erf(x)


def _compiled(function: Callable[[float], float]) -> Callable[[Array], Any]:
    """A loop that NumPy lacks, compiled by Numba when it is first used."""

    @cache
    def loop() -> Any:
        import numba

        return numba.vectorize(["float32(float32)", "float64(float64)"])(function)

    return lambda x: loop()(x)


_SAME_NAME = """
    add subtract multiply divide floor_divide remainder negative abs sign maximum minimum equal not_equal less
    less_equal bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift where sqrt exp
    expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh hypot floor ceil trunc
"""

TABLE: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "full": lambda shape, value, dtype: np.full(shape, value, dtype) if shape else np.array(value, dtype),
    "iota": lambda size: np.arange(size, dtype=np.int64),
    "astype": _astype,
    "bitcast": lambda x, dtype: x.view(dtype),
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.transpose(axes),
    "broadcast_to": np.broadcast_to,
    "strided_slice": _slice,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "gather": _gather,
    "scatter": _scatter,
    "unfold": _unfold,
    "pad": _pad,
    "dynamic_slice": lambda x, *starts, axes, shape: x[_window(x.shape, shape, starts, axes)],
    "dynamic_update_slice": _update_slice,
    "cumulative": lambda x, axis, combine: _COMBINE[combine].accumulate(x, axis, x.dtype),
    "sort": np.sort,
    "argsort": _argsort,
    "top_k": lambda x, k, largest: _argsort(x, largest)[..., :k],
    "threefry": threefry,
    "pow": _pow,
    "round": np.rint,
    "erf": _compiled(_erf),
    "gelu": _compiled(_gelu),
    "sigmoid": _sigmoid,
    "sum": _sum,
    "prod": lambda x, axes: x.prod(axes, x.dtype, keepdims=True),
    "max": lambda x, axes: x.max(axes, keepdims=True),
    "min": lambda x, axes: x.min(axes, keepdims=True),
    "peak": lambda x, axes: x.max(axes, keepdims=True, initial=-np.inf),
    "any": lambda x, axes: x.any(axes, keepdims=True),
    "all": lambda x, axes: x.all(axes, keepdims=True),
    "argmax": lambda x, axes: x.argmax(*axes, keepdims=True),
    "argmin": lambda x, axes: x.argmin(*axes, keepdims=True),
    "matmul": _matmul,
}
