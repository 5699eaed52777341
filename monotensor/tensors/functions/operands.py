"""Turns what users pass into tensors of one dtype, and into checked shapes and axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import Handle, backend_for, run
from monotensor.tensors.dtypes import (
    INEXACT,
    KIND_ORDER,
    Bool,
    Complex,
    DType,
    Float,
    Int,
    as_dtype,
    bool_,
    complex_like,
    is_float,
    is_half,
    kind_of,
    limits,
    promote,
    working,
)
from monotensor.tensors.guards import require
from monotensor.tensors.numbers import Number, plain
from monotensor.tensors.symbolic import Shape, Size, Symbolic, resolve

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

Scalar: TypeAlias = bool | int | float | complex | np.number[Any] | np.bool_ | Symbolic
Operand: TypeAlias = "AnyTensor | NDArray[Any] | Scalar"
ShapeLike: TypeAlias = "Size | Sequence[Size]"
AxisLike: TypeAlias = int | Sequence[int] | None

SCALARS = (int, float, complex, np.number, np.bool_, Symbolic)
LARGEST_RANK = 32
_MOST_ELEMENTS = 2**59  # whose bytes an int64 still counts


def is_tensor(value: object) -> TypeGuard[AnyTensor]:
    return isinstance(value, Handle)


def copied(data: Any, backend: Backend, dtype: DType | None = None) -> AnyTensor:
    """A tensor with a copy of an array or of nested lists."""
    if (own := backend.accept(data, copy=True)) is not None:
        return own if dtype is None else cast(own, dtype)
    try:
        array = np.array(data, order="C")
    except ValueError as error:
        raise ShapeError(f"cannot make a tensor from lists of uneven length: {error}") from None
    _check_rank("tensor", array.ndim)
    if not hasattr(data, "dtype"):
        if array.dtype.kind in ("fO" if dtype is None else "iufO" if kind_of(dtype) is Int else ""):
            values = np.array(data, dtype=object)  # NumPy would make floats of a list that holds -1 and 2**63
            if values.size and all(isinstance(value, int) for value in values.flat):
                dtype = backend.int_dtype if dtype is None else dtype
                for value in (values.min(), values.max()):
                    _check_fits(value, dtype)
                array = values.astype(dtype)
        if dtype is None and array.dtype.kind == "f":
            dtype = backend.float_dtype
        elif dtype is None and array.dtype.kind == "c":
            dtype = complex_like(backend.float_dtype)
    alike = INEXACT if is_float(array.dtype) else (Complex,) if array.dtype.kind == "c" else ()
    if dtype is not None and kind_of(dtype) in alike:  # converted here, since the backend may lack the wider type
        with np.errstate(over="ignore"):
            array = array.astype(dtype, copy=False)
    x = backend.from_numpy(array.astype(as_dtype(array.dtype), copy=False).view(as_dtype(array.dtype)))
    return x if dtype is None else cast(x, dtype)


def _check_rank(name: str, rank: int) -> None:
    if rank > LARGEST_RANK:
        raise ShapeError(f"{name} was given {rank} axes, but a tensor has at most {LARGEST_RANK}")


def _check_fits(value: int, dtype: DType) -> None:
    if not limits(dtype)[0] <= value <= limits(dtype)[1]:
        raise DTypeError(f"{value} does not fit {dtype}; use a wider type, for example with .astype('int64')")


def scalar_dtype(value: object, backend: Backend) -> DType:
    if isinstance(value, bool | np.bool_):
        return bool_
    if isinstance(value, complex | np.complexfloating):
        return complex_like(backend.float_dtype)
    return backend.int_dtype if isinstance(value, int | np.integer | Symbolic) else backend.float_dtype


def filled(backend: Backend, shape: Shape, value: Any, dtype: DType) -> AnyTensor:
    """A tensor that holds one number, converted as `astype` would."""
    if isinstance(value, Number):
        given = None if isinstance(value, float) and kind_of(dtype) is Int else value.as_input(dtype)
        if given is not None:
            return backend.broadcast_to(backend.lift(given), shape=shape) if shape else backend.lift(given)
        value = plain(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, complex) and kind_of(dtype) not in (Complex, Bool):
        raise DTypeError(f"{value} is complex, which {dtype} cannot hold; take its .real, or use a complex tensor")
    if isinstance(value, Symbolic):
        if kind_of(dtype) is Int:
            low, high = limits(dtype)  # sizes are computed in int64, so there is no guard for a limit beyond that
            fits = [value >= int(low), value <= int(min(high, limits(backend.int_dtype)[1]))]
            if not all(require(condition, f"a size used as {dtype}") for condition in fits):
                raise DTypeError(f"the size {value} does not fit {dtype}; use a wider type")
        return cast(backend.full(shape=shape, value=value, dtype=backend.int_dtype), dtype)
    if kind_of(dtype) is Int:
        if isinstance(value, float):
            value = 0 if math.isnan(value) else min(max(value, limits(dtype)[0]), limits(dtype)[1])
        _check_fits(value, dtype)
    convert = {Complex: complex, Float: float, Int: int, Bool: bool}[kind_of(dtype)]
    return backend.full(shape=shape, value=convert(value), dtype=dtype)


def as_tensor(value: Any, backend: Backend | None = None) -> AnyTensor:
    if is_tensor(value):
        return value
    backend = backend or backend_for(())
    if isinstance(value, SCALARS):
        return filled(backend, (), value, scalar_dtype(value, backend))
    if not isinstance(value, list | tuple) and not hasattr(value, "__array__"):
        hint = "use its .value" if hasattr(value, "persistent") else "pass a tensor, an array or a number"
        raise DTypeError(f"a {type(value).__name__} is not a tensor; {hint}")
    return copied(value, backend)


def cast(x: AnyTensor, dtype: DType) -> AnyTensor:
    return x if x.dtype == dtype else run(Backend.astype, x, dtype=dtype)


def as_float(value: Any) -> AnyTensor:
    x = as_tensor(value)
    return x if kind_of(x.dtype) is Float else cast(x, x.backend.float_dtype)


def as_inexact(value: Any) -> AnyTensor:
    """As `as_float`, for a function that also takes complex tensors."""
    x = as_tensor(value)
    return x if kind_of(x.dtype) in INEXACT else cast(x, x.backend.float_dtype)


def _common_dtype(tensors: list[AnyTensor], numbers: list[Any], backend: Backend, exact: bool) -> DType:
    if len({x.dtype for x in tensors}) == 1 and kind_of(tensors[0].dtype) is Float:  # which no number widens
        is_complex = any(isinstance(x, complex | np.complexfloating) for x in numbers)
        return complex_like(tensors[0].dtype) if is_complex else tensors[0].dtype
    tiers = (
        [x.dtype for x in tensors if x.shape or (exact and kind_of(x.dtype) is Int)],
        [x.dtype for x in tensors if not x.shape],
        [scalar_dtype(x, backend) for x in numbers],
    )
    found = [reduce(promote, tier) for tier in tiers if tier]
    highest = max(found, key=lambda dtype: KIND_ORDER[kind_of(dtype)])
    return complex_like(next(x for x in found if kind_of(x) in INEXACT)) if kind_of(highest) is Complex else highest


def promoted(values: Sequence[Any], **options: Any) -> list[AnyTensor]:
    """The operands as tensors of one dtype. The options are those of `promotion`."""
    return promotion(values, **options)[0]


def promotion(
    values: Sequence[Any],
    *,
    floats: bool = False,
    complexes: bool = False,
    exact: bool = False,
    wide: bool = False,
    beside: object = None,
) -> tuple[list[AnyTensor], DType]:
    """The operands as tensors of one dtype, by PyTorch's rule, and that dtype.

    Tensors with axes outrank those without, which outrank numbers; a lower rank matters only if its kind is higher.
    `floats` asks for a float type, or with `complexes` a complex one too. `exact` never cuts an integer down to fit,
    as comparisons need. `beside` is a further operand, which has a say only in the backend. With `wide`, the
    tensors are float32 where the dtype is a 16-bit float, so that no number is rounded before the arithmetic.
    """
    backend = backend_for((*values, beside))
    operands = [x if isinstance(x, SCALARS) else as_tensor(x, backend) for x in values]
    tensors = [x for x in operands if is_tensor(x)]
    numbers = [x for x in operands if not is_tensor(x)]
    dtype = _common_dtype(tensors, numbers, backend, exact)
    if floats and kind_of(dtype) is not Float and not (complexes and kind_of(dtype) is Complex):
        dtype = backend.float_dtype
    if exact and kind_of(dtype) is Int and tensors and numbers:
        number: Any = numbers[0]
        low, high = limits(dtype)
        if isinstance(number, Symbolic):
            dtype = backend.int_dtype if dtype.itemsize < 8 else dtype
        elif not low <= number <= high:  # it lies beyond every element, as infinity does
            operands = [x if is_tensor(x) else math.inf if number > 0 else -math.inf for x in operands]
            dtype = backend.float_dtype
    if exact and is_half(dtype) and not any(is_half(x.dtype) for x in tensors):  # it is only the backend's float
        dtype = working(dtype)
    held = working(dtype) if wide else dtype
    return [cast(x, held) if is_tensor(x) else filled(backend, (), x, held) for x in operands], dtype


def as_size(name: str, size: Any) -> Size:
    if isinstance(size, Symbolic):
        return resolve(size)
    if not hasattr(size, "__index__"):
        raise DTypeError(f"{name} needs integers, not {size!r}")
    return operator.index(size)


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def as_sizes(name: str, sizes: Any) -> Shape:
    """One size, a sequence of sizes, or `*args` that hold either."""
    sizes = sizes if _is_sequence(sizes) else (sizes,)
    if len(sizes) == 1 and _is_sequence(sizes[0]):
        sizes = sizes[0]
    _check_rank(name, len(sizes))
    return tuple([as_size(name, size) for size in sizes])


def as_shape(name: str, sizes: Any) -> Shape:
    shape = as_sizes(name, sizes)
    if not all(require(size >= 0, name) for size in shape):
        raise ShapeError(f"{name} needs sizes that are not negative, but got {shape}")
    if math.prod([size for size in shape if isinstance(size, int) and size]) > _MOST_ELEMENTS:
        raise MemoryError(f"{name} was given the shape {shape}, which is larger than any memory")
    return shape


def as_axis(name: str, axis: Any, rank: int) -> int:
    axis = int(as_size(name, axis))
    if not -rank <= axis < rank:
        choices = f"; use one from {-rank} to {rank - 1}" if rank else ""
        raise ShapeError(f"{name}: axis {axis} is out of range for rank {rank}{choices}")
    return int(axis % rank)


def as_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    checked = tuple([as_axis(name, axis, rank) for axis in as_sizes(name, axes)])
    if len(set(checked)) != len(checked):
        raise ShapeError(f"{name}: {axes} names an axis twice")
    return checked
