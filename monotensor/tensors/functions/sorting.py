"""Sorting and order statistics. NaN is greater than everything, and equal elements keep their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.dtypes import Float, Int, float64, int64
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.indexing import take_along_axis
from monotensor.tensors.functions.operands import AxisLike, as_axes, as_axis, as_float, as_size, as_tensor, cast
from monotensor.tensors.functions.shapes import moveaxis
from monotensor.tensors.functions.widening import floats_in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, product

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor


def _along(op: AnyOp, value: Any, axis: int, **attributes: Any) -> AnyTensor:
    x = as_tensor(value)
    if (at := as_axis(op.name, axis, x.ndim)) == x.ndim - 1:
        return run(op, x, **attributes)
    return moveaxis(run(op, moveaxis(x, at, -1), **attributes), -1, at)


@planned
def sort(x: Tensor[B, D, K], axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor[B, D, K]:
    """The elements in order along an axis. `argsort` gives their places."""
    ascending = _along(Backend.sort, x, axis)
    return ascending.flip(axis) if descending else ascending


@planned
def argsort(x: Tensor[B, D, Any], axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor[B, D, Int]:
    """The indices that put the elements in order along an axis. It is always stable, in both directions."""
    return _along(Backend.argsort, x, axis, descending=bool(descending))


@planned
def topk(
    x: Tensor[B, D, K], k: Size, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor[B, D, K], Tensor[B, D, Int]]:
    """The `k` greatest or least elements along an axis, and their indices. They always come in order."""
    indices = _along(Backend.top_k, x, axis, k=as_size("topk", k), largest=bool(largest))
    return take_along_axis(x, indices, axis), indices


@floats_in_float32
def quantile(
    x: Tensor[B, Any, Any], q: float | Sequence[float], axis: AxisLike = None, keepdims: bool = False
) -> Tensor[B, Any, Float]:
    """The value a fraction `q` of the way up the sorted elements, interpolated. Several `q` add a first axis."""
    values, fractions = as_float(x), np.asarray(q, float64)
    axes = as_axes("quantile", axis, values.ndim)
    others, count = [at for at in range(values.ndim) if at not in axes], product(values.shape[at] for at in axes)
    if fractions.ndim > 1 or not np.all((fractions >= 0) & (fractions <= 1)) or not require(count >= 1, "quantile"):
        raise ShapeError(f"quantile needs elements, and q from 0 to 1; got shape {values.shape} and q={q}")
    rows = sort(values.permute([*others, *axes]).reshape(*[values.shape[at] for at in others], count))
    place = as_tensor(fractions.reshape(-1), backend_for([rows])) * (count - 1)
    below, above, last = rows[..., cast(place, int64)], rows[..., cast(place.ceil(), int64)], rows[..., -1, None]
    share = cast(place - place.floor(), rows.dtype)
    result = where(last.isnan(), last, where(below == above, below, below * (1 - share) + above * share))
    shape = [1 if at in axes else size for at, size in enumerate(values.shape) if keepdims or at not in axes]
    return moveaxis(result, -1, 0).reshape([*fractions.shape, *shape])


def median(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Float]:
    """The middle element, or as in NumPy the mean of the two middle ones. It is NaN if any element is."""
    return quantile(x, 0.5, axis, keepdims)
