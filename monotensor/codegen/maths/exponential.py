"""The exponential and the functions built on it. All start from exp(x) = 2**n exp(r), with |r| <= ln(2) / 2.

Clamps take the limit as their first operand, so that a NaN passes through them.
"""

import math

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.maths.coefficients import EXP, EXPM1, LN2, TANH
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

    def times(self, y: Value, *, to_the_top: bool = True) -> Value:
        """y * 2**(n + shift), for y near 1 and the exponents that `power` takes.

        Without `to_the_top` it is cheaper, but may overflow up to half an octave early.
        """
        if not self._shift and has_wide_instructions(self._k, y.dtype, y.lanes):
            return self._k.compute("scale", y, self.n)
        if not to_the_top:
            return y * self.power()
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


def exp2(k: Builder, x: Value) -> Value:
    inside = clamped(k, x, *(limit / _LN2 for limit in exp_limits(x)))
    octaves = Octaves(k, inside, _LN2)
    return octaves.times(_exp_near_zero(k, (inside - octaves.n) * _LN2))


def exp_nonpositive(k: Builder, x: Value) -> Value:
    """`exp`, bit for bit, for x <= 0 and NaN."""
    # `scale` takes any exponent, so it can reach 0 without passing through the flush.
    low = exp_limits(x)[0] * (2 if has_wide_instructions(k, x.dtype, x.lanes) else 1)
    octaves = Octaves(k, k.greater(low, x))
    return octaves.times(_exp_near_zero(k, octaves.rest()), to_the_top=False)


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
    return 1 / (1 + octaves.times(_exp_near_zero(k, -octaves.rest()), to_the_top=False))


def tanh(k: Builder, x: Value) -> Value:
    """The addition formula for x = n ln(2) / 2 + r, where tanh(n ln(2) / 2) = (2**n - 1) / (2**n + 1)."""
    limit = by_dtype(x, (10, 20))
    octaves = Octaves(k, clamped(k, x, -limit, limit), rate=2)
    r, power = octaves.rough_rest(), octaves.power()
    t = r * polynomial(k, r * r, (1, *by_dtype(x, TANH)))
    above, below = power + 1, -(1 - power)  # -0.0 when n is 0, which keeps the sign of a zero
    return k.mul_add(t, above, below) / k.mul_add(t, below, above)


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
