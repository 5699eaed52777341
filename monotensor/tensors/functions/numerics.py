"""Elementwise functions that are composed of the primitive ones. All broadcast and promote their operands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import INEXACT, Bool, Complex, Float, as_dtype, float_info, kind_of
from monotensor.tensors.functions.elementwise import greater_of, isfinite, lesser_of, where
from monotensor.tensors.functions.operands import Operand, as_float, as_tensor, promoted
from monotensor.tensors.functions.widening import floats_in_float32, in_float32
from monotensor.tensors.plans import planned

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor


def stop_gradient(x: Tensor[B, D, K]) -> Tensor[B, D, K]:
    """The same values, marked as a constant for differentiation."""
    return run(Backend.stop_gradient, as_tensor(x))


@planned
@in_float32
def logaddexp(a: Operand, b: Operand) -> AnyTensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    x, y = promoted((a, b), floats=True)
    high, low = greater_of(x, y), lesser_of(y, x)
    gap = where((x == y) & x.isinf(), 0, low - high)  # equal infinities have no difference
    return high + gap.exp().log1p()


@planned
def signbit(x: Tensor[B, D, Any]) -> Tensor[B, D, Bool]:
    """Whether the sign is set, as it is in -0."""
    values = as_float(x)
    return values.bitcast(as_dtype(f"int{8 * values.dtype.itemsize}")) < 0


@planned
def copysign(magnitude: Operand, sign: Operand) -> AnyTensor:
    """The size of one operand with the sign of the other."""
    x, y = promoted((magnitude, sign), floats=True)
    return where(signbit(y), -x.abs(), x.abs())


@planned
@in_float32
def fmod(a: Operand, b: Operand) -> AnyTensor:
    """The remainder that has the sign of `a`, as in C and Rust. That of `%` has the sign of `b`."""
    x, y = promoted((a, b))
    if kind_of(x.dtype) is Float:
        return copysign(x.abs() % y.abs(), x)
    floored = x % y
    return where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


@planned
@floats_in_float32
def exp2(x: Tensor[B, D, Any]) -> Tensor[B, D, Float]:
    """`2 ** x`, as a float."""
    return run(Backend.exp2, as_float(x))


@planned
@in_float32
def lerp(start: Operand, end: Operand, weight: Operand) -> AnyTensor:
    """`start + weight * (end - start)`, exact at both ends."""
    a, b, share = promoted((start, end, weight), floats=True)
    return where(share < 0.5, a + share * (b - a), b - (1 - share) * (b - a))


@planned
def nan_to_num(
    x: Tensor[B, D, K], nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor[B, D, K]:
    """NaN and the infinities replaced, the latter by default with the greatest and the least finite value."""
    if kind_of((x := as_tensor(x)).dtype) is Complex:
        return run(Backend.view_as_complex, nan_to_num(run(Backend.view_as_real, x), nan, posinf, neginf))
    if kind_of(x.dtype) is not Float:
        return x
    limit = float(float_info(x.dtype).max)
    high = where(x == np.inf, limit if posinf is None else posinf, x)
    return where(x.isnan(), nan, where(x == -np.inf, -limit if neginf is None else neginf, high))


@planned
@in_float32
def isclose(a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> AnyTensor:
    """Whether `|a - b| <= atol + rtol * |b|`. An infinity is close only to itself."""
    x, y = promoted((a, b))
    if kind_of(x.dtype) not in INEXACT:
        x, y = x.astype(x.backend.widest_float), y.astype(x.backend.widest_float)
    close = (x == y) | (((x - y).abs() <= atol + rtol * y.abs()) & isfinite(y))
    return close | (x.isnan() & y.isnan()) if equal_nan else close


@planned
def allclose(a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> AnyTensor:
    """Whether `isclose` holds everywhere, as a tensor of rank 0."""
    return isclose(a, b, rtol, atol, equal_nan).all()
