"""Functions of several steps on 16-bit floats: every step is taken in float32, and only the result is rounded."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce, wraps
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from monotensor.tensors.dispatch import Handle, backend_for
from monotensor.tensors.dtypes import INEXACT, DType, float32, is_float, is_half, kind_of, promote, working
from monotensor.tensors.functions.operands import as_tensor, cast, is_tensor

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

F = TypeVar("F", bound=Callable[..., Any])

_ARRAYS = (Handle, np.ndarray)


def widened(x: AnyTensor) -> AnyTensor:
    """A tensor of 16-bit floats as float32. Any other stays as it is."""
    return cast(x, working(x.dtype))


def _rounded(result: Any, dtype: DType) -> Any:
    if isinstance(result, tuple | list):
        return type(result)(_rounded(x, dtype) for x in result)
    return cast(result, dtype) if is_tensor(result) and result.dtype == float32 else result


def _call_widened(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = (*args, *kwargs.values())
    floats = [x for x in given if isinstance(x, _ARRAYS) and is_float(x.dtype)]

    def wide(x: Any) -> Any:
        return widened(as_tensor(x, backend_for(given))) if isinstance(x, _ARRAYS) and is_half(x.dtype) else x

    result = function(*map(wide, args), **{name: wide(x) for name, x in kwargs.items()})
    dtype = reduce(promote, [x.dtype for x in floats if x.shape] or [x.dtype for x in floats])
    return _rounded(result, dtype) if is_half(dtype) else result


def in_float32(function: F) -> F:
    """Widen the arguments that hold 16-bit floats, and round the results to the type that the floats promote to."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(x, _ARRAYS) and x.dtype.itemsize == 2 and is_half(x.dtype):
                return _call_widened(function, args, kwargs)
        return function(*args, **kwargs)

    return call  # type: ignore[return-value]


def floats_in_float32(function: F) -> F:
    """`in_float32` for a function that makes floats of integers, which a backend's 16-bit float may not hold."""
    inner = in_float32(function)

    @wraps(function)
    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, Handle) and (dtype := x.backend.float_dtype).itemsize == 2 and kind_of(x.dtype) not in INEXACT:
            return _rounded(function(cast(as_tensor(x), float32), *args, **kwargs), dtype)
        return inner(x, *args, **kwargs)

    return call  # type: ignore[return-value]
