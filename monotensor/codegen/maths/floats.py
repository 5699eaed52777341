"""What the functions share: the layout of a float, polynomials, and a way to treat rare lanes one at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from monotensor.codegen.loops.builder import Builder, Cell, Number, Value
from monotensor.tensors.dtypes import DType, float32, float64, unsigned_like

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    """An IEEE 754 binary format."""

    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, which is left in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {float32: Format(23, 127), float64: Format(52, 1023)}


def format_of(x: Value) -> Format:
    return _FORMATS[x.dtype]


def by_dtype(x: Value, choices: tuple[T, T]) -> T:
    """The first choice for float32, the second for float64."""
    return choices[0] if x.dtype == float32 else choices[1]


def parts(constant: Fraction, *widths: int) -> list[float]:
    """Floats of so many significant bits each, whose sum approaches the constant."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(constant)[1] - width)
        found.append(float(round(constant / unit) * unit))
        constant -= Fraction(found[-1])
    return found


def bits(x: Value) -> Value:
    return x.bitcast(unsigned_like(x.dtype))


def sign_bit(x: Value) -> Value:
    return bits(x) & (1 << 8 * x.dtype.itemsize - 1)


def times_sign(x: Value, source: Value) -> Value:
    """`x`, negated where the source has its sign bit set."""
    return (bits(x) ^ sign_bit(source)).bitcast(x.dtype)


def polynomial(k: Builder, x: Value, coefficients: Sequence[Number]) -> Value:
    """Horner's rule; the lowest power comes first."""
    total = k.mul_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = k.mul_add(total, x, coefficient)
    return total


def odd_series(k: Builder, x: Value, square: Value, fitted: tuple[Sequence[float], Sequence[float]]) -> Value:
    """x + x**3 P(x**2). The leading term is exact, so the rest hardly adds to the last rounding."""
    return k.mul_add(x * square, polynomial(k, square, by_dtype(x, fitted)), x)


def exact_sum(large: Number, small: Value) -> tuple[Value, Value]:
    """The rounded sum and its error. The first operand is zero or has the greater exponent."""
    total = large + small
    return total, (large - total) + small


def exact_product(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product and its error. Without FMA, each factor is cut in halves whose products are exact."""
    product = a * b
    if k.target.fuses(a.dtype):
        return product, k.mul_add(a, b, -product)
    unit = 1 << format_of(a).fraction_bits // 2 + 1
    a_high, b_high = (((bits(x) + unit // 2) & -unit).bitcast(x.dtype) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def has_wide_instructions(k: Builder, dtype: DType, lanes: int) -> bool:
    """Whether `scale` and `lookup` exist for such a vector."""
    return k.target.has_scale and lanes >= k.target.lanes(dtype) and lanes.bit_count() == 1


def redo_lanes(
    k: Builder, rare: Value, results: Sequence[Value], redo: Callable[..., Sequence[Value]], *operands: Value
) -> list[Value]:
    """The results, with each rare lane replaced by what `redo` makes of that lane of the operands."""
    cells = [Cell(result) for result in results]
    with k.when(k.any(rare)):
        # Copies, since cells that were indexed by a variable could not stay in registers on the common path.
        values = [k.splat(x, rare.lanes) for x in (rare, *operands, *results)]
        copies = [k.scratch(x.dtype, x.lanes) for x in values]
        for copy, x in zip(copies, values, strict=True):
            k.store(copy, 0, x)
        inputs, outputs = copies[1 : -len(results)], copies[-len(results) :]
        with k.loop(rare.lanes) as lane, k.when(k.load(copies[0], lane)):
            for output, x in zip(outputs, redo(*(k.load(copy, lane) for copy in inputs)), strict=True):
                k.store(output, lane, x)
        for cell, output in zip(cells, outputs, strict=True):
            cell.value = k.load(output, 0, rare.lanes)
    return [cell.value for cell in cells]
