"""Division of floats, with NumPy's results. Floored division and its remainder both start from an exact `fmod`."""

import math
from functools import partial

from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.maths.floats import bits, exact_product, format_of, redo_lanes, times_sign
from monotensor.codegen.maths.rounding import floor, trunc
from monotensor.tensors.dtypes import int64, unsigned_like


def divide(k: Builder, a: Value, b: Value) -> Value:
    """A GPU multiplies by a rough reciprocal, so that 41 / 41 is under 1. A step of Newton's method puts that right."""
    if not k.target.is_gpu:
        return a / b
    layout = format_of(a)
    shrink = k.select(abs(b) > 2.0 ** (layout.bias - 1), 0.25, k.constant(1, a.dtype))  # or its reciprocal is flushed
    a, b = a * shrink, b * shrink
    quotient = a / b
    product, product_low = exact_product(k, quotient, b)
    step = (a - product - product_low) / b
    # The step is no number if anything overflowed, and is wrong if low bits were flushed.
    smallest = k.lesser(k.lesser(abs(a), abs(b)), abs(quotient))
    helps = (abs(step) < abs(quotient)) & (smallest > 2.0 ** (2 * layout.fraction_bits + 2 - layout.bias))
    return k.select(helps, quotient + step, quotient)


def _long_division(k: Builder, a: Value, lift: Value, lifted_b: Value) -> tuple[Value]:
    """fmod(a, b) * lift, for finite a >= b > 0, by dividing the mantissas as integers. Only b may be subnormal."""
    layout, word = format_of(a), unsigned_like(int64)
    one, step = 1 << layout.fraction_bits, 63 - layout.fraction_bits
    dividend, divisor = (((bits(x) & one - 1) | one).convert(word) for x in (a, lifted_b))
    of_a, of_lift, of_b = (bits(x) >> layout.fraction_bits for x in (a, lift, lifted_b))
    gap = (of_a + of_lift - layout.bias - of_b).convert(word)
    rest = Cell(k.compute("modulo", dividend << k.compute("modulo", gap, step), divisor))
    with k.loop(k.bind(k.compute("quotient", gap, step), 2 * layout.bias)):
        rest.value = k.compute("modulo", rest.value << step, divisor)
    return (rest.value.bitcast(int64).convert(a.dtype) * (1 / one) * (bits(lifted_b) & -one).bitcast(a.dtype),)


def _fmod(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """fmod(a, b) * lift, and the lift: a power of two that keeps the low bits of a tiny divisor from being flushed."""
    layout = format_of(a)
    headroom = 2 * layout.fraction_bits + 2
    lift = k.select(abs(b) < 2.0 ** (headroom - layout.bias), 2.0**headroom, k.constant(1, a.dtype))
    dividend, divisor = abs(a) * lift, abs(b) * lift
    quotient = trunc(k, dividend / divisor)  # right, or one too many
    product, product_low = exact_product(k, quotient, divisor)
    rest = dividend - product - product_low
    rest = k.select(dividend < divisor, dividend, k.select(rest < 0, rest + divisor, rest))
    unsure_bits = 0
    if k.target.is_gpu:  # there the quotient may be one too few as well
        rest, unsure_bits = k.select(rest >= divisor, rest - divisor, rest), 3

    beyond = (quotient >= 2.0 ** (layout.fraction_bits - unsure_bits)) | (dividend >= 2.0 ** (layout.bias - 1))
    rare = beyond & (dividend >= divisor) & (divisor > 0) & (abs(a) < math.inf)
    (rest,) = redo_lanes(k, rare, (rest,), partial(_long_division, k), abs(a), lift, divisor)
    return times_sign(rest, a), lift


def _opposes(rest: Value, b: Value) -> Value:
    """Where truncating the quotient did not floor it."""
    return rest.differs(0) & ((rest < 0) ^ (b < 0))


def remainder(k: Builder, a: Value, b: Value) -> Value:
    rest, lift = _fmod(k, a, b)
    return times_sign(abs(k.select(_opposes(rest, b), rest + b * lift, rest) / lift), b)


def floor_divide(k: Builder, a: Value, b: Value) -> Value:
    rest, lift = _fmod(k, a, b)
    nearly = (a * lift - rest) / (b * lift)  # an integer but for rounding
    nearly = k.select(_opposes(rest, b), nearly - 1, nearly)
    whole = floor(k, nearly)
    whole = k.select(nearly - whole > 0.5, whole + 1, whole)
    return k.select(b.equals(0), a / b, times_sign(times_sign(abs(whole), a), b))
