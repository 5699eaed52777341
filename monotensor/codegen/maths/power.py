"""`pow` as exp(y log|x|). The exponential magnifies the error of the product, which therefore needs extra bits."""

import math
from fractions import Fraction

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.maths.coefficients import ATANH_REST, EXPM1
from monotensor.codegen.maths.exponential import Octaves, clamped, exp_limits, ln2_parts
from monotensor.codegen.maths.floats import by_dtype, exact_product, exact_sum, parts, polynomial, times_sign
from monotensor.codegen.maths.logarithm import exponent_and_offset, with_log_edges
from monotensor.codegen.maths.rounding import trunc
from monotensor.tensors.dtypes import float32, float64


def _log_pair(k: Builder, x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two floats: e ln(2) + 2 (s + s**3 / 3 + s**5 P(s**2)), with only the last term rounded."""
    exponent, f = exponent_and_offset(k, x)
    divisor, divisor_low = exact_sum(2, f)
    s = f / divisor
    back, back_low = exact_product(k, s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor

    square, square_low = exact_product(k, s, s)
    cube, cube_low = exact_product(k, square, s)
    third, third_low = parts(Fraction(1, 3), *by_dtype(x, ((24, 24), (53, 53))))
    term, term_low = exact_product(k, cube, k.constant(third, x.dtype))
    term_low += k.mul_add(square_low, s, cube_low) * third + cube * third_low
    term_low = k.mul_add(cube * square, polynomial(k, square, by_dtype(x, ATANH_REST)), term_low)
    half, half_low = exact_sum(s, term)
    slope = polynomial(k, square, (1, 1, 1))  # of atanh at s
    half_low += k.mul_add(s_low, slope, term_low)

    ln2, ln2_low = ln2_parts(x)
    total, total_low = exact_sum(exponent * ln2, half + half)
    total, total_low = exact_sum(total, total_low + k.mul_add(exponent, ln2_low, half_low + half_low))
    return with_log_edges(k, x, total), total_low


def _exp_of_pair(k: Builder, x: Value, x_low: Value) -> Value:
    """Only the terms from r**2 on are rounded before the end, so a power that a float can hold comes out exactly."""
    inside = clamped(k, x, *exp_limits(x))
    octaves, (ln2, ln2_low) = Octaves(k, inside), ln2_parts(x)
    correction = k.mul_add(octaves.n, -ln2_low, k.select(inside.equals(x), x_low, 0))
    r, r_low = exact_sum(k.mul_add(octaves.n, -ln2, inside), correction)
    head, head_low = exact_sum(1, r)
    rest = k.mul_add(r * r, polynomial(k, r, by_dtype(x, EXPM1)), k.mul_add(r_low, head, head_low))
    return octaves.times(head + rest)


def _single_magnitude(k: Builder, base: Value, exponent: Value) -> Value:
    """In float64, where short Taylor series give the 33 bits that are needed."""
    octave, offset = exponent_and_offset(k, base)
    f = offset.convert(float64)
    s = f / (f + 2)
    series = polynomial(k, s * s, [2 / (2 * n + 1) / math.log(2) for n in range(6)])
    power = exponent.convert(float64) * k.mul_add(s, series, with_log_edges(k, base, octave).convert(float64))
    power = clamped(k, power, -200, 200)
    octaves = Octaves(k, power, math.log(2))
    near_one = polynomial(k, power - octaves.n, [math.log(2) ** n / math.factorial(n) for n in range(9)])
    return octaves.times(near_one, to_the_top=False).convert(float32)


def _magnitude(k: Builder, base: Value, exponent: Value) -> Value:
    if base.dtype == float32 and k.target.quick_float64:
        return _single_magnitude(k, base, exponent)
    logarithm, logarithm_low = _log_pair(k, base)
    product, product_low = exact_product(k, exponent, logarithm)
    return _exp_of_pair(k, product, k.mul_add(exponent, logarithm_low, product_low))


def pow(k: Builder, base: Value, exponent: Value) -> Value:
    """With C99's special cases."""
    size = k.select(abs(base).equals(1) | exponent.equals(0), 1, _magnitude(k, abs(base), exponent))
    whole = trunc(k, exponent)
    fractional, half = whole.differs(exponent), whole * 0.5
    odd = ~fractional & trunc(k, half).differs(half)
    not_real = fractional & (base < 0) & (base > -math.inf)
    return k.select(not_real, math.nan, k.select(odd, times_sign(size, base), size))
