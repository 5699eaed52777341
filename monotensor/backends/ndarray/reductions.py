"""Eager sums, matrix products and sorting."""

import math
from functools import partial
from typing import Any

import numpy as np

from monotensor.backends.ndarray.loops import Array, Axes
from monotensor.tensors.backend import Spelling, Tailored, Typed

_SHORT_SUM = 16  # terms, which may be added one after another, as they are within a block of a pairwise sum
_FEW_ROWS, _LARGE_MATRIX = 64, 1 << 14  # within these, a product saves more than transposing its result costs
_LONG_ROW = 256  # from here on, selecting the best few before sorting repays its extra passes


def reduction(combine: np.ufunc, **options: Any) -> Tailored:
    return Tailored(lambda x, axes: partial(combine.reduce, axis=axes, dtype=x.dtype.type, keepdims=True, **options))


@Tailored
def total(x: Typed, axes: Axes) -> Spelling:
    """NumPy sums pairwise only along a contiguous axis. Elsewhere float32 is widened, and float64 rearranged."""
    rank, dtype, add = len(x.shape), x.dtype, np.add.reduce
    if dtype.kind != "f" or math.prod(x.shape[axis] for axis in axes) <= _SHORT_SUM:
        return lambda x: add(x, axes, dtype, keepdims=True)
    last = tuple(range(rank - len(axes), rank))

    def pairwise(x: Array) -> Any:
        if axes == last and x.flags.c_contiguous:
            return add(x, axes, keepdims=True)
        if x.itemsize < 8:
            return add(x, axes, np.float64, keepdims=True).astype(dtype)
        return np.expand_dims(np.ascontiguousarray(np.moveaxis(x, axes, last)).sum(last), axes)

    return pairwise


def _turned_product(a: Array, b: Array) -> Any:
    """BLAS multiplies a few rows by a transposed matrix, as a linear layer does, twice as fast the other way round."""
    return np.ascontiguousarray((b.T @ a.T).T) if b.flags.f_contiguous else a @ b


def _integer_product(a: Array, b: Array) -> Any:
    """NumPy has no BLAS for integers, but float64 holds their sums exactly unless they are large."""
    left, right = a.astype(np.float64), b.astype(np.float64)
    exact = np.abs(left).max(initial=0) * np.abs(right).max(initial=0) * a.shape[-1] < 2**53
    return (left @ right).astype(np.int64).astype(a.dtype) if exact else a @ b


@Tailored
def matmul(a: Typed, b: Typed) -> Spelling:
    if a.dtype == np.int32 and math.prod(b.shape[-2:]) >= _LARGE_MATRIX:
        return _integer_product
    if len(b.shape) > 2:
        return np.matmul
    rows, (depth, columns) = math.prod(a.shape[:-1]), b.shape
    product: Spelling = _turned_product if 1 < rows <= _FEW_ROWS and depth * columns >= _LARGE_MATRIX else np.matmul
    if len(a.shape) == 2:
        return product
    shape = (*a.shape[:-1], columns)
    return lambda a, b: product(a.reshape(rows, depth), b).reshape(shape)  # one large product, not many small ones


def argsort(x: Array, descending: bool) -> Any:
    if not descending:
        return x.argsort(kind="stable")
    return x.shape[-1] - 1 - x[..., ::-1].argsort(kind="stable")[..., ::-1]


def top_k(x: Array, k: int, largest: bool) -> Any:
    length = x.shape[-1]
    if length < _LONG_ROW or not 0 < k <= length // 4 or not x.size:
        return argsort(x, largest)[..., :k]
    edge = length - k if largest else k - 1
    last = np.partition(x, edge)[..., edge, None]
    beaten = x < last if largest else x > last  # false for NaN and for ties, which the sort then decides
    rivals = beaten.argsort(kind="stable")[..., : length - beaten.sum(-1).min()]
    return np.take_along_axis(rivals, argsort(np.take_along_axis(x, rivals, -1), largest)[..., :k], -1)
