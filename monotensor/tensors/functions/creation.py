"""Functions that make tensors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dispatch import backend_for, backend_for_new
from monotensor.tensors.dtypes import as_dtype, is_half
from monotensor.tensors.functions.operands import (
    SCALARS,
    Scalar,
    ShapeLike,
    as_shape,
    as_size,
    as_tensor,
    cast,
    copied,
    filled,
    is_tensor,
    scalar_dtype,
)
from monotensor.tensors.selection import BackendLike
from monotensor.tensors.symbolic import Size, ceil_div, maximum, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, Tensor


def tensor(data: Any, dtype: DTypeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """A tensor with a copy of the data. Arrays keep their dtype; Python floats become float32, and ints int64."""
    wanted = None if dtype is None else as_dtype(dtype)
    if is_tensor(data):
        moved = data if backend is None else data.to(backend)
        result = moved if wanted is None else cast(moved, wanted)
        # Another library's array stays itself, so that its autograd still follows it.
        return result.backend.duplicate(result) if isinstance(result.native, np.ndarray) else result
    if isinstance(data, SCALARS) and not hasattr(data, "dtype"):
        return full((), data, wanted, backend)
    return copied(data, backend_for_new(backend), wanted)


def full(
    shape: ShapeLike, fill_value: Scalar, dtype: DTypeLike | None = None, backend: BackendLike | None = None
) -> AnyTensor:
    """A tensor that holds one value."""
    if isinstance(fill_value, np.generic) and is_half(fill_value.dtype):  # a bfloat16 is no `np.number`
        fill_value = float(fill_value)
    if not isinstance(fill_value, SCALARS):
        raise DTypeError(f"full needs a number, not a {type(fill_value).__name__}; broadcast_to repeats a tensor")
    home = backend_for_new(backend)
    wanted = scalar_dtype(fill_value, home) if dtype is None else as_dtype(dtype)
    return filled(home, as_shape("full", shape), fill_value, wanted)


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """A tensor of zeros, by default of floats."""
    return full(shape, 0.0, dtype, backend)


def ones(shape: ShapeLike, dtype: DTypeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """A tensor of ones, by default of floats."""
    return full(shape, 1.0, dtype, backend)


def full_like(x: Tensor[B, D, Any], fill_value: Scalar, dtype: DTypeLike | None = None) -> Tensor[B, D, Any]:
    """One value, with the shape, dtype and backend of `x`."""
    like = as_tensor(x)
    return full(like.shape, fill_value, like.dtype if dtype is None else dtype, backend_for([like]))


def zeros_like(x: Tensor[B, D, Any], dtype: DTypeLike | None = None) -> Tensor[B, D, Any]:
    """Zeros, with the shape, dtype and backend of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: Tensor[B, D, Any], dtype: DTypeLike | None = None) -> Tensor[B, D, Any]:
    """Ones, with the shape, dtype and backend of `x`."""
    return full_like(x, 1, dtype)


def arange(
    start: float | Size,
    stop: float | Size | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """Evenly spaced values from `start` up to, but without, `stop`; from 0 if only one bound is given."""
    home = backend_for_new(backend)
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ShapeError("arange needs a step other than 0")
    if home.float_dtype in [scalar_dtype(value, home) for value in (start, stop, step)]:
        if not math.isfinite(steps := (float(stop) - float(start)) / float(step)):
            raise ShapeError(f"arange needs a finite number of steps, but got {start}, {stop} and {step}")
        (count,) = as_shape("arange", max(math.ceil(steps), 0))
        values = cast(home.iota(size=count), home.widest_float) * step + start
        return cast(values, home.float_dtype if dtype is None else as_dtype(dtype))
    first, span = as_size("arange", start), as_size("arange", stop) - as_size("arange", start)
    (count,) = as_shape("arange", maximum(ceil_div(span if step > 0 else -span, abs(int(step))), 0))
    values = home.iota(size=count)
    if step != 1 or not same(first, 0):
        values = values * step + first
    return values if dtype is None else cast(values, as_dtype(dtype))
