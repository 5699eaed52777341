"""Running totals along an axis, and their inverse, `diff`. `axis=None` runs over the flattened tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import INEXACT, Bool, int64, kind_of
from monotensor.tensors.functions.operands import Operand, as_axis, as_size, as_tensor, cast
from monotensor.tensors.functions.padding import along, pad_axis
from monotensor.tensors.functions.shapes import concat
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.plans import planned

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor


def _running(name: str, combine: str, value: Any, axis: int | None, initial: int | None = None) -> AnyTensor:
    x = as_tensor(value) if axis is not None else as_tensor(value).reshape(-1)
    at = as_axis(name, axis or 0, x.ndim)
    if combine in ("add", "multiply") and kind_of(x.dtype) not in INEXACT:
        x = cast(x, int64)
    result = run(Backend.cumulative, x, axis=at, combine=combine)
    return result if initial is None else pad_axis(result, at, 1, 0, initial)


@planned
def cumsum(x: Tensor[B, Any, Any], axis: int | None = None, *, include_initial: bool = False) -> Tensor[B, Any, Any]:
    """The running sum, after a 0 if `include_initial`. That of integers or bools is int64."""
    return _running("cumsum", "add", x, axis, 0 if include_initial else None)


@planned
def cumprod(x: Tensor[B, Any, Any], axis: int | None = None, *, include_initial: bool = False) -> Tensor[B, Any, Any]:
    """The running product, after a 1 if `include_initial`. That of integers or bools is int64."""
    return _running("cumprod", "multiply", x, axis, 1 if include_initial else None)


cumulative_sum, cumulative_prod = cumsum, cumprod


@planned
def cummax(x: Tensor[B, Any, K], axis: int | None = None) -> Tensor[B, Any, K]:
    """The greatest element so far, which is NaN from the first NaN on."""
    return _running("cummax", "maximum", x, axis)


@planned
def cummin(x: Tensor[B, Any, K], axis: int | None = None) -> Tensor[B, Any, K]:
    """The least element so far, which is NaN from the first NaN on."""
    return _running("cummin", "minimum", x, axis)


@planned
@in_float32
def diff(
    x: Tensor[B, D, K], n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor[B, D, K]:
    """Each element less the one before it, `n` times over. For bools, whether they differ."""
    x = as_tensor(x)
    at = as_axis("diff", axis, x.ndim)
    if int(as_size("diff", n)) < 0:
        raise ShapeError(f"diff needs an order that is not negative, but got {n}")
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:at], 1, *x.shape[at + 1 :])
        parts = [as_tensor(part, x.backend) for part in (prepend, x, append) if part is not None]
        x = concat([part if part.ndim else part.broadcast_to(edge) for part in parts], at)
    for _ in range(n):
        later, earlier = along(x, at, slice(1, None)), along(x, at, slice(-1))
        x = later ^ earlier if kind_of(x.dtype) is Bool else later - earlier
    return x
