"""The element types, their kinds, and how they promote."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike

from monotensor.runtime.errors import DTypeError

DType: TypeAlias = np.dtype[Any]


class Kind:
    """A family of element types: the `K` of `Tensor[B, D, K]`."""


@final
class Float(Kind):
    """Real floating-point elements."""


@final
class Complex(Kind):
    """Complex elements: pairs of floats."""


@final
class Int(Kind):
    """Signed and unsigned integer elements."""


@final
class Bool(Kind):
    """True or false elements."""


Kinds: TypeAlias = tuple[type[Kind], ...]
FLOAT: Kinds = (Float,)
INT: Kinds = (Int,)
BOOL: Kinds = (Bool,)
NUMBER: Kinds = (Float, Int)
BITS: Kinds = (Int, Bool)
ANY: Kinds = (Float, Int, Bool)
INEXACT: Kinds = (Float, Complex)

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")


@dataclass(frozen=True)
class Element:
    """What generated code must know of a dtype: it is computed on as `dtype`, and lies in memory as `storage`."""

    dtype: DType
    kind: type[Kind]
    storage: DType


@cache
def bfloat16() -> DType:
    """NumPy has it from ml_dtypes, which can take most of a second to import. Its `kind` there is "V", not "f"."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


class _Elements(dict[DType, Element]):
    def __missing__(self, dtype: DType) -> Element:
        if dtype.name != "bfloat16":
            raise KeyError(dtype)
        return Element(bfloat16(), Float, bfloat16())


ELEMENTS = _Elements(
    (element.dtype, element)
    for element in (
        Element(bool_, Bool, uint8),
        *(Element(dtype, Int, dtype) for dtype in (int8, int16, int32, int64, uint8, uint16, uint32, uint64)),
        *(Element(dtype, Float, dtype) for dtype in (float16, float32, float64)),
        *(Element(dtype, Complex, dtype) for dtype in (complex64, complex128)),
    )
)
KIND_ORDER: dict[type[Kind], int] = {Bool: 0, Int: 1, Float: 2, Complex: 3}


def kind_of(dtype: DType) -> type[Kind]:
    return ELEMENTS[dtype].kind


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind in "fV"


def is_float(dtype: DType) -> bool:
    """Whether it is a real float type, which the `kind` of bfloat16 does not tell."""
    return dtype.kind == "f" or is_half(dtype)


def working(dtype: DType) -> DType:
    """The type that arithmetic on a type is done in."""
    return float32 if is_half(dtype) else dtype


def float_info(dtype: DType) -> "np.finfo[Any]":
    """`np.finfo`, which does not know bfloat16."""
    if dtype.kind != "V":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def unsigned_like(dtype: DType) -> DType:
    """The unsigned integer type of the same width."""
    return np.dtype(f"uint{8 * dtype.itemsize}")


def part_dtype(dtype: DType) -> DType:
    """The type of a complex type's parts."""
    return float32 if dtype == complex64 else float64


def complex_like(dtype: DType) -> DType:
    """The complex type whose parts hold a float type."""
    return np.promote_types(working(dtype), complex64)


def as_dtype(dtype: DTypeLike) -> DType:
    """The supported, native-endian dtype that a NumPy dtype or its name stands for."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        if dtype is not None:  # which NumPy takes for float64
            return ELEMENTS[np.dtype(dtype).newbyteorder("=")].dtype
    except (KeyError, TypeError, ValueError, SyntaxError):  # NumPy parses a name with a comma as Python
        pass
    names = ", ".join([*[known.name for known in ELEMENTS], "bfloat16"])
    raise DTypeError(f"{dtype!r} is not a supported element type; use one of {names}")


@cache
def promote(a: DType, b: DType) -> DType:
    """The higher kind wins outright; within a kind, the smallest type that holds both. A float keeps its digits."""
    if a != b and kind_of(a) in INEXACT and kind_of(b) in INEXACT:
        return np.promote_types(working(a), working(b))
    if kind_of(a) is not kind_of(b):
        return max(a, b, key=lambda dtype: KIND_ORDER[kind_of(dtype)])
    both = np.promote_types(a, b)
    if kind_of(both) is not kind_of(a):
        raise DTypeError(f"no integer type holds both {a} and {b}; convert one with .astype()")
    return both


@cache
def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a dtype."""
    if kind_of(dtype) is Int:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if kind_of(dtype) is Bool else (-np.inf, np.inf)
