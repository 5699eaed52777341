"""Complex vectors in registers, and the Fourier transform of a few of them."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

from monotensor.codegen.loops.builder import Number, Value


@dataclass(frozen=True, eq=False)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex | complex) -> Complex:
        k, c, s = self.real.k, other.real, other.imag
        return Complex(k.mul_add(self.real, c, -(self.imag * s)), k.mul_add(self.real, s, self.imag * c))

    def scaled(self, scale: Number, plus: Complex | None = None) -> Complex:
        if plus is None:
            return Complex(self.real * scale, self.imag * scale)
        k = self.real.k
        return Complex(k.mul_add(self.real, scale, plus.real), k.mul_add(self.imag, scale, plus.imag))

    def quarter_turn(self, sign: int) -> Complex:
        """Times ±i."""
        return Complex(-self.imag, self.real) if sign > 0 else Complex(self.imag, -self.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def reversed(self) -> Complex:
        """With the lanes in the opposite order."""
        return Complex(*(x.k.shuffle(x, x, range(x.lanes)[::-1]) for x in (self.real, self.imag)))


def butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """X[k] = Σ x[j] exp(sign 2πi jk / n), in each lane."""
    n = len(x)
    if n % 2:
        return _odd(x, sign)
    even, odd = butterfly(x[::2], sign), butterfly(x[1::2], sign)
    for at in range(1, n // 2):
        odd[at] = odd[at].quarter_turn(sign) if 4 * at == n else odd[at] * cmath.rect(1, sign * math.tau * at / n)
    return [a + b for a, b in zip(even, odd, strict=True)] + [a - b for a, b in zip(even, odd, strict=True)]


def _odd(x: Sequence[Complex], sign: int) -> list[Complex]:
    """X[±k] = x[0] + Σ (x[j] + x[-j]) cos(2π jk / n) ± sign i Σ (x[j] - x[-j]) sin(2π jk / n), for 0 < j < n / 2."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
    result = [sum(sums, x[0])] * n
    for at in half:
        cosines, sines = x[0], None
        for j, total, difference in zip(half, sums, differences, strict=True):
            angle = math.tau * (j * at % n) / n
            cosines, sines = total.scaled(math.cos(angle), cosines), difference.scaled(math.sin(angle), sines)
        assert sines is not None
        result[at], result[-at] = cosines + sines.quarter_turn(sign), cosines - sines.quarter_turn(sign)
    return result
