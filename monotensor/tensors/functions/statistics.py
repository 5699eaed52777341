"""Reductions that are composed of the primitive ones. `axis` and `keepdims` are as for `sum`."""

from __future__ import annotations

import math
from numbers import Real
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import DTypeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import Float, Int
from monotensor.tensors.functions.elementwise import isfinite, root, where
from monotensor.tensors.functions.operands import AxisLike, as_axes, as_float, as_inexact, as_tensor
from monotensor.tensors.functions.widening import floats_in_float32
from monotensor.tensors.plans import planned

if TYPE_CHECKING:
    from monotensor.tensors.tensor import B, Tensor


@planned
@floats_in_float32
def logsumexp(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Float]:
    """`log(sum(exp(x)))`, without overflow."""
    values = as_float(x)
    if not (axes := tuple(sorted(as_axes("logsumexp", axis, values.ndim)))):
        return values
    peak = run(Backend.peak, values, axes=axes)
    shift = where(isfinite(peak), peak, 0)
    total = (values - shift).exp().sum(axes, keepdims=True)
    empty = total == 0  # then the gradient is 0
    result = total.masked_fill(empty, 1).log().masked_fill(empty, -math.inf) + shift
    return result if keepdims else result.squeeze(axes)


@planned
@floats_in_float32
def norm(
    x: Tensor[B, Any, Any], ord: float = 2, axis: AxisLike = None, keepdims: bool = False
) -> Tensor[B, Any, Float]:
    """`sum(|x| ** ord) ** (1 / ord)`, so of a matrix the Frobenius norm. `ord` may be 0 or infinite, as in NumPy."""
    if not isinstance(ord, Real):
        raise DTypeError(f"norm's ord must be a number, not {ord!r}; the Frobenius norm is ord=2")
    values = as_inexact(x)
    values = values.abs() if values.dtype.kind == "c" else values
    if ord == 0:
        return count_nonzero(values, axis, keepdims).astype(values.dtype)
    if math.isinf(ord):
        return values.abs().max(axis, keepdims) if ord > 0 else values.abs().min(axis, keepdims)
    powers = (values if ord == 2 else values.abs()) ** ord if ord >= 1 else root(values.abs(), 1 / ord)
    return root(powers.sum(axis, keepdims), ord)


@planned
def count_nonzero(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Int]:
    """How many elements are not zero, along some axes or all."""
    return as_tensor(x).astype(bool).sum(axis, keepdims)
