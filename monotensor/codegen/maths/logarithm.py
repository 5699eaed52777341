"""Logarithms and inverse hyperbolic functions. With x = 2**e (1 + f), log(1 + f) is 2 atanh(f / (2 + f))."""

import math

from monotensor.codegen.loops.builder import Builder, Number, Value
from monotensor.codegen.maths.coefficients import ATANH, LOG10_2
from monotensor.codegen.maths.exponential import ln2_parts
from monotensor.codegen.maths.floats import bits, by_dtype, format_of, parts, polynomial, times_sign

_LARGE = 2.0**28  # from here on x**2 + 1 and x**2 - 1 round to x**2


def exponent_and_offset(k: Builder, x: Value) -> tuple[Value, Value]:
    """e and f, where 1 + f lies between sqrt(1/2) and sqrt(2), for positive finite x."""
    layout = format_of(x)
    if k.target.flushes_all(x.dtype):
        return _split(k, x)
    subnormal = x < 2.0 ** (1 - layout.bias)
    exponent, f = _split(k, k.select(subnormal, x * 2.0**layout.fraction_bits, x))
    return k.select(subnormal, exponent - layout.fraction_bits, exponent), f


def _split(k: Builder, x: Value) -> tuple[Value, Value]:
    layout = format_of(x)
    one, lowest, rounder = (bits(k.constant(number, x.dtype)) for number in (1, math.sqrt(0.5), layout.rounder))
    moved = bits(x) + (one - lowest)  # carries into the exponent from sqrt(2) on
    exponent = ((moved >> layout.fraction_bits) | rounder).bitcast(x.dtype) - (layout.rounder + layout.bias)
    return exponent, ((moved & (1 << layout.fraction_bits) - 1) + lowest).bitcast(x.dtype) - 1


def _log1p_near_zero(k: Builder, f: Value) -> Value:
    """2 s + 2 s**3 P(s**2). Writing 2 s as f - s f keeps the rounding of s out of the leading term."""
    s = f / (f + 2)
    square = s * s
    series = polynomial(k, square, [2 * coefficient for coefficient in by_dtype(f, ATANH)])
    return k.mul_add(s, k.mul_add(square, series, -f), f)


def with_log_edges(k: Builder, x: Value, y: Value) -> Value:
    """`y` where x is positive and finite, and elsewhere what every logarithm of x is."""
    edge = k.select(x.equals(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), y, edge)


def _log(k: Builder, x: Value, correction: Number = -0.0, doublings: Number = -0.0) -> Value:
    """log(x * 2**doublings) + correction. Adding -0.0 changes nothing, so the defaults cost nothing."""
    exponent, f = exponent_and_offset(k, x)
    exponent, (high, low) = exponent + doublings, ln2_parts(x)
    return with_log_edges(
        k, x, k.mul_add(exponent, high, _log1p_near_zero(k, f) + k.mul_add(exponent, low, correction))
    )


def log(k: Builder, x: Value) -> Value:
    return _log(k, x)


def log2(k: Builder, x: Value) -> Value:
    exponent, f = exponent_and_offset(k, x)
    return with_log_edges(k, x, k.mul_add(_log1p_near_zero(k, f), 1 / math.log(2), exponent))


def log10(k: Builder, x: Value) -> Value:
    exponent, f = exponent_and_offset(k, x)
    high, low = parts(LOG10_2, *by_dtype(x, ((15, 24), (42, 53))))
    rest = k.mul_add(_log1p_near_zero(k, f), math.log10(math.e), exponent * low)
    return with_log_edges(k, x, k.mul_add(exponent, high, rest))


def _log1p(k: Builder, x: Value, doublings: Number = -0.0) -> Value:
    """log(u + d) = log(u) + d / u, where d is what the rounding of u = 1 + x lost."""
    u = x + 1
    return _log(k, u, (x - (u - 1)) / u, doublings)


def log1p(k: Builder, x: Value) -> Value:
    return k.select(x.equals(0), x, _log1p(k, x))


def asinh(k: Builder, x: Value) -> Value:
    """log1p(a + a**2 / (1 + sqrt(1 + a**2))), where a = |x|; or log(2 a), where the square could overflow."""
    a = abs(x)
    large, square = a > _LARGE, a * a
    argument = k.select(large, a - 1, a + square / (1 + k.compute("sqrt", square + 1)))
    return times_sign(_log1p(k, argument, large.convert(x.dtype)), x)


def acosh(k: Builder, x: Value) -> Value:
    """log1p(t + sqrt(t**2 + 2 t)), where t = x - 1; or log(2 x), where the square could overflow."""
    t, large = x - 1, x > _LARGE
    argument = k.select(large, t, t + k.compute("sqrt", k.mul_add(t, t, t + t)))
    return k.select(x < 1, math.nan, _log1p(k, argument, large.convert(x.dtype)))


def atanh(k: Builder, x: Value) -> Value:
    """log1p(2 a / (1 - a)) / 2, where a = |x|."""
    a = abs(x)
    return times_sign(0.5 * _log1p(k, (a + a) / (1 - a)), x)
