"""The standard's functions that ours lack, or for which it has other arguments or results."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from monotensor.runtime.errors import ShapeError
from monotensor.tensors import ops
from monotensor.tensors.dtypes import DType, uint64, unsigned_like
from monotensor.tensors.functions import reductions, running, searching, selecting, shapes
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.numerics import signbit
from monotensor.tensors.functions.operands import AxisLike, Operand, ShapeLike, as_axes, as_tensor, promoted
from monotensor.tensors.interchange import asarray
from monotensor.tensors.symbolic import Shape
from monotensor.tensors.tensor import AnyTensor


def _total(function: Callable[..., AnyTensor], x: AnyTensor, dtype: DType | None, **options: Any) -> AnyTensor:
    """In the standard, unsigned integers add up to uint64."""
    x = as_tensor(x) if dtype is None else as_tensor(x).astype(dtype)
    result = function(x, **options)
    return result.astype(x.dtype if dtype is not None else uint64 if x.dtype.kind == "u" else result.dtype)


def sum(x: AnyTensor, /, *, axis: AxisLike = None, dtype: DType | None = None, keepdims: bool = False) -> AnyTensor:
    return _total(reductions.sum, x, dtype, axis=axis, keepdims=keepdims)


def prod(x: AnyTensor, /, *, axis: AxisLike = None, dtype: DType | None = None, keepdims: bool = False) -> AnyTensor:
    return _total(reductions.prod, x, dtype, axis=axis, keepdims=keepdims)


def cumulative_sum(
    x: AnyTensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> AnyTensor:
    return _total(running.cumsum, x, dtype, axis=axis, include_initial=include_initial)


def cumulative_prod(
    x: AnyTensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> AnyTensor:
    return _total(running.cumprod, x, dtype, axis=axis, include_initial=include_initial)


def positive(x: AnyTensor, /) -> AnyTensor:
    return as_tensor(x)


def nextafter(x1: Operand, x2: Operand, /) -> AnyTensor:
    """Among floats of one sign, the next in size has the next bits."""
    x, towards = promoted((x1, x2), floats=True)
    bits = x.abs().bitcast(unsigned_like(x.dtype))
    negative = where(x == 0, towards < 0, signbit(x))
    size = where((towards < x) == negative, bits + 1, bits - 1).bitcast(x.dtype)
    stepped = where(x == towards, towards, where(negative, -size, size))
    return stepped.masked_fill(x.isnan() | towards.isnan(), math.nan)


def broadcast_shapes(*shapes: Shape) -> Shape:
    return ops.broadcast_shapes("broadcast_shapes", (), *map(tuple, shapes))


def broadcast_arrays(*arrays: AnyTensor) -> list[AnyTensor]:
    shape = broadcast_shapes(*[x.shape for x in arrays])
    return [shapes.broadcast_to(x, shape) for x in arrays]


def concat(arrays: Sequence[AnyTensor], /, *, axis: int | None = 0) -> AnyTensor:
    return shapes.concat([shapes.reshape(x, -1) for x in arrays] if axis is None else arrays, axis or 0)


def expand_dims(x: AnyTensor, /, axis: int | Sequence[int] = 0) -> AnyTensor:
    x = as_tensor(x)
    for each in sorted(as_axes("expand_dims", axis, x.ndim + (len(axis) if isinstance(axis, Sequence) else 1))):
        x = x.unsqueeze(each)
    return x


def moveaxis(x: AnyTensor, source: AxisLike, destination: AxisLike, /) -> AnyTensor:
    sources, destinations = (as_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis needs a destination for each axis, but got {source} and {destination}")
    moved, others = dict(zip(destinations, sources, strict=True)), (at for at in range(x.ndim) if at not in sources)
    return x.permute([moved[at] if at in moved else next(others) for at in range(x.ndim)])


def permute_dims(x: AnyTensor, /, axes: Sequence[int]) -> AnyTensor:
    return shapes.permute_dims(x, axes)


def reshape(x: AnyTensor, /, shape: ShapeLike, *, copy: bool | None = None) -> AnyTensor:
    return asarray(shapes.reshape(x, shape), copy=copy)


def searchsorted(
    x1: AnyTensor, x2: Operand, /, *, side: Literal["left", "right"] = "left", sorter: AnyTensor | None = None
) -> AnyTensor:
    return searching.searchsorted(x1 if sorter is None else x1[sorter], x2, side)


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> AnyTensor:
    found: AnyTensor = searching.isin(x1, x2)
    return ~found if invert else found


class UniqueAll(NamedTuple):
    values: AnyTensor
    indices: AnyTensor
    inverse_indices: AnyTensor
    counts: AnyTensor


class UniqueCounts(NamedTuple):
    values: AnyTensor
    counts: AnyTensor


class UniqueInverse(NamedTuple):
    values: AnyTensor
    inverse_indices: AnyTensor


def unique_all(x: AnyTensor, /) -> UniqueAll:
    """In the standard, every NaN differs from the others. So each is told apart by its place."""
    x = as_tensor(x)
    groups = selecting.unique(x, return_inverse=True)[1]
    apart = where(x.isnan(), x.size + x.backend.iota(size=x.size).reshape(x.shape), groups)
    _, first, inverse, counts = selecting.unique(apart, True, True, True)
    return UniqueAll(x.take(first), first, inverse, counts)


def unique_counts(x: AnyTensor, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: AnyTensor, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: AnyTensor, /) -> AnyTensor:
    return unique_all(x).values
