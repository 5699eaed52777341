"""The standard's functions of element types, and what it lets code ask about a library."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from monotensor.runtime.errors import DTypeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import (
    ELEMENTS,
    INEXACT,
    DType,
    as_dtype,
    complex_like,
    float_info,
    is_half,
    kind_of,
    promote,
    working,
)
from monotensor.tensors.functions.operands import LARGEST_RANK, is_tensor, promoted
from monotensor.tensors.interchange import asarray
from monotensor.tensors.selection import BackendLike, get_backend
from monotensor.tensors.tensor import AnyTensor


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def _dtype(of: Any) -> DType:
    return of.dtype if is_tensor(of) else as_dtype(of)


def astype(x: AnyTensor, dtype: DType, /, *, copy: bool = True, device: BackendLike | None = None) -> AnyTensor:
    return asarray(x, dtype=dtype, device=device, copy=copy or None)


def result_type(*arrays_and_dtypes: Any) -> DType:
    numbers = [x for x in arrays_and_dtypes if isinstance(x, int | float | complex)]
    dtypes = [_dtype(x) for x in arrays_and_dtypes if not isinstance(x, int | float | complex)]
    if not dtypes:
        raise DTypeError("result_type needs a tensor or a dtype")
    dtype = reduce(promote, dtypes)
    return promoted([get_backend("ndarray").from_numpy(np.empty(0, dtype)), *numbers])[0].dtype if numbers else dtype


def can_cast(from_: DType | AnyTensor, to: DType, /) -> bool:
    source, target = _dtype(from_), as_dtype(to)
    if {kind_of(source), kind_of(target)} <= set(INEXACT):
        return promote(source, target) == target
    return kind_of(source) is kind_of(target) and np.can_cast(source, target)


def isdtype(dtype: DType, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    return np.isdtype(working(as_dtype(dtype)), kind) if isinstance(kind, str) else as_dtype(dtype) == as_dtype(kind)


def finfo(type: DType | AnyTensor, /) -> FloatInfo:
    info = float_info(_dtype(type))
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.tiny), info.dtype)


def iinfo(type: DType | AnyTensor, /) -> np.iinfo[Any]:
    return np.iinfo(_dtype(type))


class Info:
    """What `__array_namespace_info__()` gives. A device is a backend."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": LARGEST_RANK}

    def default_device(self) -> Backend:
        return get_backend()

    def devices(self) -> list[Backend]:
        """Those that are open for certain. Any other backend will do as well."""
        return list(dict.fromkeys([get_backend(), get_backend("ndarray")]))

    def default_dtypes(self, *, device: BackendLike | None = None) -> dict[str, DType]:
        home = get_backend(device)
        floats = {"real floating": home.float_dtype, "complex floating": complex_like(home.float_dtype)}
        return floats | {"integral": home.int_dtype, "indexing": home.int_dtype}

    def dtypes(self, *, device: BackendLike | None = None, kind: Any = None) -> dict[str, DType]:
        widest = get_backend(device).widest_float
        standard = [x for x in ELEMENTS if not is_half(x)]  # the standard allows no others here
        held = [x for x in standard if x.kind not in "fc" or np.finfo(x).bits <= 8 * widest.itemsize]
        return {dtype.name: dtype for dtype in held if kind is None or isdtype(dtype, kind)}
