"""Reductions. `axis` is one axis, several, or `None` for all; `keepdims` leaves them with size 1."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import INEXACT, Bool, Float, Int, bool_, int64, kind_of
from monotensor.tensors.functions.complexes import squared_size
from monotensor.tensors.functions.elementwise import root
from monotensor.tensors.functions.operands import AxisLike, as_axes, as_axis, as_inexact, as_tensor, cast
from monotensor.tensors.functions.widening import floats_in_float32
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import maximum, product

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, K, Tensor


def _reduce(op: AnyOp, x: AnyTensor, axis: AxisLike, keepdims: bool) -> AnyTensor:
    axes = tuple(sorted(as_axes(op.name, axis, x.ndim)))
    if not axes:
        return x
    result = run(op, x, axes=axes)
    if keepdims:
        return result
    return run(Backend.reshape, result, shape=tuple([size for at, size in enumerate(x.shape) if at not in axes]))


def _widened(value: Any) -> AnyTensor:
    x = as_tensor(value)
    return x if kind_of(x.dtype) in INEXACT else cast(x, int64)


@planned
def sum(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Any]:
    """The sum. That of integers or bools is int64."""
    return _reduce(Backend.sum, _widened(x), axis, keepdims)


@planned
def prod(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Any]:
    """The product. That of integers or bools is int64."""
    return _reduce(Backend.prod, _widened(x), axis, keepdims)


@planned
def max(x: Tensor[B, Any, K], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, K]:
    """The greatest element, or NaN if there is one."""
    return _reduce(Backend.max, as_tensor(x), axis, keepdims)


@planned
def min(x: Tensor[B, Any, K], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, K]:
    """The least element, or NaN if there is one."""
    return _reduce(Backend.min, as_tensor(x), axis, keepdims)


@planned
def any(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Bool]:
    """Whether any element is true, along some axes or all."""
    return _reduce(Backend.any, cast(as_tensor(x), bool_), axis, keepdims)


@planned
def all(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Bool]:
    """Whether every element is true, along some axes or all."""
    return _reduce(Backend.all, cast(as_tensor(x), bool_), axis, keepdims)


@planned
@floats_in_float32
def mean(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Float]:
    """The mean along some axes, or all."""
    return _reduce(Backend.mean, as_inexact(x), axis, keepdims)


@planned
@floats_in_float32
def var(
    x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False, *, correction: int = 0
) -> Tensor[B, Any, Float]:
    """The variance: squared distances from the mean, divided by their number less `correction`."""
    values = as_inexact(x)
    centred = values - mean(values, axis, keepdims=True)
    count = product(values.shape[at] for at in as_axes("var", axis, values.ndim))
    return sum(squared_size(centred), axis, keepdims) / maximum(count - correction, 0)


@planned
@floats_in_float32
def std(
    x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False, *, correction: int = 0
) -> Tensor[B, Any, Float]:
    """The square root of `var`."""
    return root(var(x, axis, keepdims, correction=correction), 2)


def _place(op: AnyOp, x: AnyTensor, axis: int | None, keepdims: bool) -> AnyTensor:
    if axis is not None:
        return _reduce(op, x, as_axis(op.name, axis, x.ndim), keepdims)
    return _reduce(op, x.reshape(-1), 0, True).reshape((1,) * x.ndim if keepdims else ())


@planned
def argmax(x: Tensor[B, Any, Any], axis: int | None = None, keepdims: bool = False) -> Tensor[B, Any, Int]:
    """Where the first greatest element is. NaN counts as greatest."""
    return _place(Backend.argmax, as_tensor(x), axis, keepdims)


@planned
def argmin(x: Tensor[B, Any, Any], axis: int | None = None, keepdims: bool = False) -> Tensor[B, Any, Int]:
    """Where the first least element is. NaN counts as least."""
    return _place(Backend.argmin, as_tensor(x), axis, keepdims)
