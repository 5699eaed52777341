"""Elementwise functions. All broadcast and promote their operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import DTypeLike

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import Handle, run
from monotensor.tensors.dtypes import FLOAT, INEXACT, Bool, Complex, Float, as_dtype, bool_, float32, kind_of
from monotensor.tensors.functions.operands import Operand, as_inexact, as_tensor, cast, promoted, promotion
from monotensor.tensors.functions.widening import floats_in_float32
from monotensor.tensors.ops import Elementwise
from monotensor.tensors.plans import planned

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _public(function: F, name: str) -> F:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise `{name}`."
    return planned(function)


def _same_kind(op: Elementwise[...]) -> Callable[[Tensor[B, D, K]], Tensor[B, D, K]]:
    return _public(lambda x: run(op, as_tensor(x)), op.name)


def _to_float(op: Elementwise[...]) -> Callable[[Tensor[B, D, Any]], Tensor[B, D, Float]]:
    return _public(floats_in_float32(lambda x: run(op, as_inexact(x))), op.name)


def _rounding(op: Elementwise[...]) -> Callable[[Tensor[B, D, K]], Tensor[B, D, K]]:
    def function(x: Any) -> AnyTensor:
        values = as_tensor(x)
        return run(op, values) if kind_of(values.dtype) in INEXACT else values

    return _public(function, op.name)


def _binary(op: Elementwise[...], *, exact: bool = False) -> Callable[[Operand, Operand], AnyTensor]:
    floats = op.kinds == FLOAT

    def function(a: Any, b: Any) -> AnyTensor:
        alike = isinstance(a, Handle) and isinstance(b, Handle) and a.dtype is b.dtype
        if alike and (not floats or kind_of(a.dtype) is Float):
            return run(op, a, b)
        (a, b), dtype = promotion((a, b), floats=floats, complexes=True, exact=exact, wide=not exact)
        return run(op, a, b) if a.dtype == dtype else cast(run(op, a, b), dtype)

    return _public(function, op.name)


negative = _same_kind(Backend.negative)
abs = _same_kind(Backend.abs)
sign = _same_kind(Backend.sign)
bitwise_invert = _same_kind(Backend.bitwise_invert)

sqrt = _to_float(Backend.sqrt)
exp = _to_float(Backend.exp)
expm1 = _to_float(Backend.expm1)
log = _to_float(Backend.log)
log1p = _to_float(Backend.log1p)
log2 = _to_float(Backend.log2)
log10 = _to_float(Backend.log10)
sin = _to_float(Backend.sin)
cos = _to_float(Backend.cos)
tan = _to_float(Backend.tan)
asin = _to_float(Backend.asin)
acos = _to_float(Backend.acos)
atan = _to_float(Backend.atan)
sinh = _to_float(Backend.sinh)
cosh = _to_float(Backend.cosh)
tanh = _to_float(Backend.tanh)
asinh = _to_float(Backend.asinh)
acosh = _to_float(Backend.acosh)
atanh = _to_float(Backend.atanh)
erf = _to_float(Backend.erf)
sigmoid = _to_float(Backend.sigmoid)

floor = _rounding(Backend.floor)
ceil = _rounding(Backend.ceil)
trunc = _rounding(Backend.trunc)
round = _rounding(Backend.round)

add = _binary(Backend.add)
subtract = _binary(Backend.subtract)
multiply = _binary(Backend.multiply)
divide = _binary(Backend.divide)
floor_divide = _binary(Backend.floor_divide)
remainder = _binary(Backend.remainder)
maximum = _binary(Backend.maximum)
minimum = _binary(Backend.minimum)
atan2 = _binary(Backend.atan2)
hypot = _binary(Backend.hypot)
bitwise_and = _binary(Backend.bitwise_and)
bitwise_or = _binary(Backend.bitwise_or)
bitwise_xor = _binary(Backend.bitwise_xor)
bitwise_left_shift = _binary(Backend.bitwise_left_shift)
bitwise_right_shift = _binary(Backend.bitwise_right_shift)

equal = _binary(Backend.equal, exact=True)
not_equal = _binary(Backend.not_equal, exact=True)
less = _binary(Backend.less, exact=True)
less_equal = _binary(Backend.less_equal, exact=True)


def greater(a: Operand, b: Operand) -> AnyTensor:
    """Elementwise `greater`."""
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> AnyTensor:
    """Elementwise `greater_equal`."""
    return less_equal(b, a)


@planned
def pow(base: Operand, exponent: Operand) -> AnyTensor:
    """`base ** exponent`. An integer to a negative power is the true result rounded toward zero."""
    (x, power), dtype = promotion((base, exponent), wide=True)
    return cast(_power(x, power, exponent), dtype)


def _power(x: AnyTensor, power: AnyTensor, exponent: Operand) -> AnyTensor:
    if isinstance(exponent, int | float) and kind_of(x.dtype) is not Bool:
        if exponent in (1, 2, 3):
            return x if exponent == 1 else x * x if exponent == 2 else x * x * x
        if exponent in (0.5, -1) and kind_of(x.dtype) in INEXACT:  # NumPy's own shortcuts
            return sqrt(x) if exponent == 0.5 else reciprocal(x)
        if exponent == -0.5 and kind_of(x.dtype) is Float:  # unlike a root, a power takes -0 for 0 and -inf for inf
            return rsqrt(where(x == -math.inf, math.inf, x + 0.0))
    return run(Backend.pow, x, power)


def square(x: Tensor[B, D, K]) -> Tensor[B, D, K]:
    """Elementwise `square`."""
    return multiply(x, x)


def reciprocal(x: Tensor[B, D, Any]) -> Tensor[B, D, Float]:
    """Elementwise `reciprocal`."""
    return divide(1, x)


@planned
@floats_in_float32
def rsqrt(x: Tensor[B, D, Any]) -> Tensor[B, D, Float]:
    """`1 / sqrt(x)`."""
    return divide(1, sqrt(x))


def isnan(x: Tensor[B, D, Any]) -> Tensor[B, D, Bool]:
    """Elementwise `isnan`."""
    return not_equal(x, x)


def _of_size(value: Any, join: Callable[[AnyTensor], AnyTensor], test: Callable[[AnyTensor], AnyTensor]) -> AnyTensor:
    """A test of each element's size. For a complex one, the tests of its two parts are joined."""
    x = as_tensor(value)
    x = x if kind_of(x.dtype) in INEXACT else cast(x, float32)
    return join(test(abs(run(Backend.view_as_real, x)))) if kind_of(x.dtype) is Complex else test(abs(x))


@planned
def isinf(x: Tensor[B, D, Any]) -> Tensor[B, D, Bool]:
    """Elementwise `isinf`."""
    return _of_size(x, lambda both: both.any(-1), lambda size: equal(size, math.inf))


@planned
def isfinite(x: Tensor[B, D, Any]) -> Tensor[B, D, Bool]:
    """Elementwise `isfinite`."""
    return _of_size(x, lambda both: both.all(-1), lambda size: less(size, math.inf))


def _truth(x: Operand) -> AnyTensor:
    return cast(as_tensor(x), bool_)


@planned
def logical_not(x: Tensor[B, D, Any]) -> Tensor[B, D, Bool]:
    """Elementwise `logical_not`."""
    return bitwise_invert(_truth(x))


@planned
def logical_and(a: Operand, b: Operand) -> AnyTensor:
    """Elementwise `logical_and`."""
    return bitwise_and(_truth(a), _truth(b))


@planned
def logical_or(a: Operand, b: Operand) -> AnyTensor:
    """Elementwise `logical_or`."""
    return bitwise_or(_truth(a), _truth(b))


@planned
def logical_xor(a: Operand, b: Operand) -> AnyTensor:
    """Elementwise `logical_xor`."""
    return bitwise_xor(_truth(a), _truth(b))


@planned
def where(condition: Operand, a: Operand, b: Operand) -> AnyTensor:
    """`a` where the condition is true, and `b` elsewhere."""
    return run(Backend.where, _truth(condition), *promoted((a, b), beside=condition))


def masked_fill(x: Tensor[B, D, K], mask: Operand, value: Operand) -> Tensor[B, D, K]:
    """`x`, with `value` where the mask is true."""
    return where(mask, value, x)


def greater_of(a: Operand, b: Operand, strict: bool = False) -> AnyTensor:
    """`maximum`, where of equals `a` has all the gradient, or if `strict`, `b`."""
    return run(Backend.one_of, *promoted((a, b)), greater=True, strict=strict)


def lesser_of(a: Operand, b: Operand, strict: bool = False) -> AnyTensor:
    """`minimum`, where of equals `a` has all the gradient, or if `strict`, `b`."""
    return run(Backend.one_of, *promoted((a, b)), greater=False, strict=strict)


def root(x: AnyTensor, degree: float) -> AnyTensor:
    """`x ** (1 / degree)`, with the gradient 0 at 0, as a length has."""
    zero = x == 0
    return (x.masked_fill(zero, 1) ** (1 / degree)).masked_fill(zero, 0 if degree > 0 else math.inf)


@planned
def clip(x: Tensor[B, D, K], min: Operand | None = None, max: Operand | None = None) -> Tensor[B, D, K]:
    """`x` limited to a range. NaN stays NaN. At a limit, the gradient goes to `x`."""
    raised = as_tensor(x) if min is None else greater_of(x, min)
    return raised if max is None else lesser_of(raised, max)


@planned
def astype(x: Tensor[B, D, Any], dtype: DTypeLike) -> Tensor[B, D, Any]:
    """The values converted. Float to integer rounds toward zero and saturates, and NaN becomes 0."""
    return cast(as_tensor(x), as_dtype(dtype))


@planned
def bitcast(x: Tensor[B, D, Any], dtype: DTypeLike) -> Tensor[B, D, Any]:
    """The same bits read as another type of the same width."""
    return run(Backend.bitcast, as_tensor(x), dtype=as_dtype(dtype))
