"""Reductions that are composed of the primitive ones. `axis` and `keepdims` are as for `sum`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import Float
from monotensor.tensors.functions.elementwise import isfinite, where
from monotensor.tensors.functions.operands import AxisLike, as_axes, as_float

if TYPE_CHECKING:
    from monotensor.tensors.tensor import B, Tensor


def logsumexp(x: Tensor[B, Any, Any], axis: AxisLike = None, keepdims: bool = False) -> Tensor[B, Any, Float]:
    """`log(sum(exp(x)))`, without overflow."""
    values = as_float(x)
    if not (axes := tuple(sorted(as_axes("logsumexp", axis, values.ndim)))):
        return values
    peak = run(Backend.peak, values, axes=axes)
    shift = where(isfinite(peak), peak, 0)
    result = (values - shift).exp().sum(axes, keepdims=True).log() + shift
    return result if keepdims else result.squeeze(axes)
