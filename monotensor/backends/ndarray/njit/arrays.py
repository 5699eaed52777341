"""The checks of inputs and of `out=` in Numba code. A wrong dtype or rank does not compile."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from monotensor.backends.ndarray.njit.sessions import is_absent
from monotensor.runtime import abi
from monotensor.runtime.signature import ArrayInfo

_BYTE_ORDER = 26  # its byte in a PyArray_Descr
_ROUNDED = {"f": types.Float, "c": types.Complex}  # the numbers that an input of rank 0 takes in any width


def _by_types(choose: Callable[..., Any]) -> Callable[..., Any]:
    """A function for Numba code, whose body `choose` gives for the types of its arguments."""

    def chosen(*args: Any) -> Any: ...

    overload(chosen, strict=False)(choose)
    return chosen


def _is_swapped(_: Any, array: Any) -> Any:
    """Numba's dispatch lets a big-endian array through, so look at the Python object that this one came from."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not isinstance(array, types.Array):
            return cgutils.false_bit
        parent = context.make_array(array)(context, builder, arguments[0]).parent
        swapped = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with builder.if_then(cgutils.is_not_null(builder, parent)):
            words = builder.bitcast(parent, cgutils.voidptr_t.as_pointer())
            order = builder.load(
                cgutils.gep(builder, builder.load(cgutils.gep(builder, words, abi.ARRAY_DTYPE)), _BYTE_ORDER)
            )
            builder.store(builder.icmp_unsigned("==", order, order.type(ord(">"))), swapped)
        return builder.load(swapped)

    return types.boolean(array), emit


def _overlaps(_: Any, array: Any, others: Any) -> Any:
    """Whether a contiguous array shares memory with any of some others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def span(kind: Any, value: Any) -> tuple[Any, Any]:
            fields = context.make_array(kind)(context, builder, value)
            start = builder.ptrtoint(fields.data, cgutils.intp_t)
            return start, builder.add(start, builder.mul(fields.nitems, fields.itemsize))

        (start, end), values = span(array, arguments[0]), cgutils.unpack_tuple(builder, arguments[1])
        spans = [span(*pair) for pair in zip(others, values, strict=True) if isinstance(pair[0], types.Array)]
        meets = [
            builder.and_(builder.icmp_unsigned("<", start, b), builder.icmp_unsigned("<", a, end)) for a, b in spans
        ]
        return reduce(builder.or_, meets, cgutils.false_bit)

    return types.boolean(array, others), emit


is_swapped, overlaps = intrinsic(_is_swapped), intrinsic(_overlaps)


def _fits(value: Any, info: ArrayInfo) -> bool:
    wanted = numba.from_dtype(np.dtype(info["dtype"])), len(info["shape"])
    return isinstance(value, types.Array) and (value.dtype, value.ndim) == wanted


def exact(info: ArrayInfo) -> Callable[..., Any]:
    """A function that gives its argument as a contiguous array, or as a number."""
    dtype, rank = np.dtype(info["dtype"]), len(info["shape"])
    element = numba.from_dtype(dtype)

    def choose(value: Any) -> Any:
        if _fits(value, info):
            return (lambda value: value) if value.layout == "C" else lambda value: value.copy()
        if rank == 0 and (value == element or isinstance(value, _ROUNDED.get(dtype.kind, ()))):
            return lambda value: element(value)
        raise TypingError(f"{info['name']} must be an array of {dtype} with {rank} axes, not {value}")

    return _by_types(choose)


def result(info: ArrayInfo, place: tuple[int, int] | None) -> Callable[..., Any]:
    """A function from `out=` and a shape to the array for a result, which is the only one or has a place among some."""
    dtype, (at, count) = np.dtype(info["dtype"]), place or (0, 0)

    def choose(out: Any, shape: Any) -> Any:
        if is_absent(out):
            return lambda out, shape: np.empty(shape, dtype)
        if place and not (isinstance(out, types.BaseTuple) and len(out) == count):
            raise TypingError(f"out= must be a tuple of {count} arrays, not {out}")
        if not _fits(given := out[at] if place else out, info) or not given.mutable:
            axes = len(info["shape"])
            raise TypingError(
                f"out= for {info['name']} must be a writable array of {dtype} with {axes} axes, not {given}"
            )
        return (lambda out, shape: out[at]) if place else lambda out, shape: out

    return _by_types(choose)


@_by_types
def writable(out: Any, array: Any, others: Any) -> Any:
    """Where the program writes a result: in its array, unless that is strided or overlaps others."""
    if is_absent(out):
        return lambda out, array, others: array
    if array.layout != "C":
        return lambda out, array, others: np.empty(array.shape, array.dtype)
    return lambda out, array, others: np.empty(array.shape, array.dtype) if overlaps(array, others) else array


@_by_types
def deliver(out: Any, array: Any, written: Any) -> Any:
    def copy(out: Any, array: Any, written: Any) -> None:
        if array.ctypes.data != written.ctypes.data:
            for index in np.ndindex(array.shape):
                array[index] = written[index]

    return (lambda out, array, written: None) if is_absent(out) else copy
