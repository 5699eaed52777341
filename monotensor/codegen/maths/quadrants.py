"""Reduces an angle of any size to n pi/2 + r, with |r| about pi/4 at most and accurate to its last bit."""

import math
from functools import cache, partial

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.maths.coefficients import HALF_PI, TWO_OVER_PI
from monotensor.codegen.maths.floats import bits, by_dtype, exact_product, exact_sum, format_of, parts, redo_lanes
from monotensor.tensors.dtypes import float32, float64, int64, uint64, unsigned_like

_LIMB, _LIMBS = 30, 6  # products of limbs fit 64 bits; 180 bits outlast the worst cancellation, which takes 61
_LIMB_MASK = (1 << _LIMB) - 1
_PADDING = 64  # zero bits in the table before the binary point of 2/pi


def reduce_angle(k: Builder, angle: Value) -> tuple[Value, Value]:
    """An unsigned integer whose two low bits are those of n, and r. The angle is not negative."""
    rounder = format_of(angle).rounder
    rounded = k.mul_add(angle, 2 / math.pi, rounder)
    # Each product of n with a part of pi/2 must be exact: through FMA, or because both are short.
    widths: tuple[int, ...]
    if k.target.fuses(angle.dtype):
        dtype, limit, widths = angle.dtype, by_dtype(angle, (2.0**17, 2.0**40)), by_dtype(angle, ((24,) * 3, (53,) * 3))
    elif angle.dtype == float32 and not k.target.quick_float64:
        dtype, limit, widths = float32, 2.0**12, (12, 12, 12, 24)
    else:
        dtype, limit, widths = float64, 2.0**15, (38, 38, 53)
    n, r = (rounded - rounder).convert(dtype), angle.convert(dtype)
    for part in parts(HALF_PI, *widths):
        r = k.mul_add(n, -part, r)
    huge = (angle > limit) & (angle < math.inf)
    quadrant, r = redo_lanes(k, huge, (bits(rounded), r.convert(angle.dtype)), partial(_reduce_huge, k), angle)
    return quadrant, r


@cache
def _words() -> list[int]:
    """The bits of 2/pi, in words of 64 that start every 32."""
    return [int(TWO_OVER_PI * 2 ** (start + 64) / 2**_PADDING) % 2**64 for start in range(0, 1216, 32)]


def _reduce_huge(k: Builder, angle: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: for angle = m 2**e, only a window of the bits of 2/pi matters to angle 2/pi mod 4."""
    narrow = angle.dtype == float32 and not k.target.quick_float64
    raw = (bits(angle).convert(uint64) << 52 - 23) + (1023 - 127 << 52) if narrow else bits(angle.convert(float64))
    mantissa = (raw & (1 << 52) - 1) | 1 << 52
    mantissa_low, mantissa_high = mantissa & _LIMB_MASK, mantissa >> _LIMB
    window = (raw >> 52) - (1023 + 52 + 2 - _PADDING)  # the bits before it make multiples of 4
    table = k.table(raw.dtype, _words())

    product: list[Value] = []  # least significant limb first
    carry = k.constant(0, raw.dtype)
    for index in reversed(range(_LIMBS)):
        start = window + index * _LIMB
        limb = (k.load(table, start >> 5) << (start & 31)) >> 64 - _LIMB
        total = mantissa_low * limb + carry
        product.append(total & _LIMB_MASK)
        carry = (total >> _LIMB) + mantissa_high * limb

    # The product is upper 2**-58 + lower 2**-118. Read as signed, each part is what rounding the one above it leaves.
    lower = ((product[-3] << _LIMB | product[-4]) << 4).bitcast(int64) >> 4
    upper = (product[-1] << _LIMB | product[-2]).bitcast(int64) - (lower >> 63)
    quadrant = (upper + (1 << 57)) >> 58
    upper -= quadrant << 58
    if narrow:  # float32's worst cancellation leaves 28 of the bits of `upper`
        return bits(quadrant).convert(unsigned_like(float32)), upper.convert(float32) * float(HALF_PI / 2**58)
    leading = upper.convert(float64)
    trailing = (upper - leading.convert(int64)).convert(float64) + lower.convert(float64) * 2.0**-60
    leading, trailing = exact_sum(leading, trailing)
    unit, unit_low = parts(HALF_PI / 2**58, 53, 53)
    r, r_low = exact_product(k, leading, k.constant(unit, float64))
    r += r_low + leading * unit_low + trailing * unit
    return bits(quadrant).convert(unsigned_like(angle.dtype)), r.convert(angle.dtype)
