"""The exponential and the functions built on it. All start from exp(x) = 2**n exp(r), with |r| <= ln(2) / 2.

Clamps take the limit as their first operand, so that a NaN passes through them.
"""

import math

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.maths.coefficients import EXP, EXPM1, LN2
from monotensor.codegen.maths.floats import (
    bits,
    by_dtype,
    format_of,
    has_wide_instructions,
    parts,
    polynomial,
    times_sign,
)

_LN2 = math.log(2)


def ln2_parts(x: Value) -> list[float]:
    """ln(2) as two floats. The product of the first with any exponent is exact."""
    return parts(LN2, *by_dtype(x, ((15, 24), (42, 53))))


class Octaves:
    """The integer n nearest to `rate * x / ln(2)`, and the power 2**(n + shift)."""

    def __init__(self, k: Builder, x: Value, rate: float = 1, shift: int = 0) -> None:
        self._k, self._x, self._rate, self._shift, self._format = k, x, rate, shift, format_of(x)
        offset = self._format.rounder + self._format.bias + shift
        self._biased = k.mul_add(x, rate / _LN2, offset)  # its low bits are the exponent field of the power
        self.n = self._biased - offset

    def rest(self) -> Value:
        """r / rate."""
        high, low = (-part / self._rate for part in ln2_parts(self._x))
        return self._k.mul_add(self.n, low, self._k.mul_add(self.n, high, self._x))

    def rough_rest(self) -> Value:
        """r / rate in one step, with an error that grows with n: for results that depend ever less on r."""
        return self._k.mul_add(self.n, -_LN2 / self._rate, self._x)

    def _power(self, biased: Value) -> Value:
        return (bits(biased) << self._format.fraction_bits).bitcast(biased.dtype)

    def power(self) -> Value:
        """For exponents from -bias, which gives 0, to bias + 1, which gives infinity."""
        return self._power(self._biased)

    def finite_power(self) -> tuple[Value, Value]:
        """The power, but halved where it would be infinite; and 1 in those lanes, 0 in the others."""
        capped = self._k.lesser(self._biased, self._format.rounder + 2 * self._format.bias)
        return self._power(capped), self._biased - capped

    def times(self, y: Value) -> Value:
        """y * 2**(n + shift), for y near 1 and the exponents that `power` takes."""
        if not self._shift and has_wide_instructions(self._k, y.dtype, y.lanes):
            return self._k.compute("scale", y, self.n)
        power, excess = self.finite_power()
        return self._k.mul_add(y, excess, y) * power


def exp_limits(x: Value) -> tuple[float, float]:
    """Arguments whose exponentials flush to 0 and overflow, and whose n is just within reach of `Octaves.power`."""
    bias = format_of(x).bias
    return -bias * _LN2, (bias + 1.25) * _LN2


def clamped(k: Builder, x: Value, low: float, high: float) -> Value:
    return k.lesser(high, k.greater(low, x))


def _exp_near_zero(k: Builder, r: Value) -> Value:
    return polynomial(k, r, (1, *by_dtype(r, EXP)))


def expm1_near_zero(k: Builder, r: Value) -> Value:
    return k.mul_add(r * r, polynomial(k, r, by_dtype(r, EXPM1)), r)


def exp(k: Builder, x: Value) -> Value:
    octaves = Octaves(k, clamped(k, x, *exp_limits(x)))
    return octaves.times(_exp_near_zero(k, octaves.rest()))


def exp_nonpositive(k: Builder, x: Value) -> Value:
    """`exp`, bit for bit, for x <= 0 and NaN."""
    octaves = Octaves(k, k.greater(exp_limits(x)[0], x))
    return _exp_near_zero(k, octaves.rest()) * octaves.power()


def expm1(k: Builder, x: Value) -> Value:
    """2**n expm1(r) + (2**n - 1)."""
    octaves = Octaves(k, clamped(k, x, *exp_limits(x)))
    power, excess = octaves.finite_power()
    y = k.mul_add(power, expm1_near_zero(k, octaves.rest()), power - 1)
    return k.select(x.equals(0), x, k.mul_add(y, excess, y))


def sigmoid(k: Builder, x: Value) -> Value:
    """1 / (1 + exp(-x)). Where the power of two overflows, the result is below the least normal number."""
    low, high = exp_limits(x)
    octaves = Octaves(k, clamped(k, x, -high, -low), rate=-1)
    power = octaves.power()
    return 1 / k.mul_add(_exp_near_zero(k, -octaves.rest()), power, 1)


def tanh(k: Builder, x: Value) -> Value:
    """e / (e + 2), where e = expm1(2 |x|). The factor 2 is moved into the constants."""
    octaves = Octaves(k, k.lesser(by_dtype(x, (10, 20)), abs(x)), rate=2)
    r, power = octaves.rough_rest(), octaves.power()
    doubled = [coefficient * 2 ** (degree + 1) for degree, coefficient in enumerate(by_dtype(x, EXPM1))]
    half_e = k.mul_add(k.mul_add(r * r, polynomial(k, r, doubled), r), power, k.mul_add(power, 0.5, -0.5))
    return times_sign(half_e / (half_e + 1), x)


def _half_exp_minus(k: Builder, x: Value, offset: float) -> Value:
    """exp(|x|) / 2 - offset, which is finite a little beyond the range of exp."""
    octaves = Octaves(k, k.lesser(exp_limits(x)[1] + _LN2, abs(x)), shift=-1)
    power, excess = octaves.finite_power()
    y = k.mul_add(power, expm1_near_zero(k, octaves.rest()), power - offset)
    return k.mul_add(y, excess, y)


def sinh(k: Builder, x: Value) -> Value:
    """h + h / (2 h + 1), where h = expm1(|x|) / 2."""
    half = _half_exp_minus(k, x, 0.5)
    bounded = k.lesser(half, 2.0**60)
    return k.select(abs(x) < 2.0**-30, x, times_sign(half + bounded / k.mul_add(bounded, 2, 1), x))


def cosh(k: Builder, x: Value) -> Value:
    half = _half_exp_minus(k, x, 0)
    return half + 0.25 / half
