"""The circular functions, their inverses, and `hypot`."""

import math

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.maths.coefficients import ASIN, ATAN, COS, COT, HALF_PI, SIN
from monotensor.codegen.maths.floats import by_dtype, format_of, odd_series, parts, polynomial, sign_bit, times_sign
from monotensor.codegen.maths.quadrants import reduce_angle


def _sine(k: Builder, quadrant: Value, r: Value) -> Value:
    """sin(quadrant pi/2 + r)."""
    square = r * r
    cosine = polynomial(k, square, (1, *by_dtype(r, COS)))
    y = k.select((quadrant & 1).equals(0), odd_series(k, r, square, SIN), cosine)
    return times_sign(y, quadrant << 8 * r.dtype.itemsize - 2)


def sin(k: Builder, x: Value) -> Value:
    return times_sign(_sine(k, *reduce_angle(k, abs(x))), x)


def cos(k: Builder, x: Value) -> Value:
    quadrant, r = reduce_angle(k, abs(x))
    return _sine(k, quadrant + 1, r)


def tan(k: Builder, x: Value) -> Value:
    """r / c in even quadrants and -c / r in odd ones, where c = r cot(r)."""
    quadrant, r = reduce_angle(k, abs(x))
    even, c = (quadrant & 1).equals(0), polynomial(k, r * r, (1, *by_dtype(r, COT)))
    return times_sign(k.select(even, r, -c) / k.select(even, c, r), x)


def _quarters_minus(quarters: int, angle: Value) -> Value:
    """quarters * pi/2 - angle."""
    high, low = parts(quarters * HALF_PI, *by_dtype(angle, ((24, 24), (53, 53))))
    return high - angle + low


def _folded_asin(k: Builder, x: Value) -> tuple[Value, Value]:
    """Where |x| > 1/2; and there acos|x| = 2 asin(sqrt((1 - |x|) / 2)), elsewhere asin|x|."""
    a = abs(x)
    steep = a > 0.5
    square = k.select(steep, k.mul_add(a, -0.5, 0.5), a * a)
    root = k.compute("sqrt", square)
    return steep, odd_series(k, k.select(steep, root + root, a), square, ASIN)


def asin(k: Builder, x: Value) -> Value:
    steep, angle = _folded_asin(k, x)
    return times_sign(k.select(steep, _quarters_minus(1, angle), angle), x)


def acos(k: Builder, x: Value) -> Value:
    steep, angle = _folded_asin(k, x)
    return k.select(steep, k.select(x < 0, math.pi - angle, angle), math.pi / 2 - times_sign(angle, x))


def _first_quadrant(k: Builder, steep: Value, ratio: Value) -> Value:
    """atan(1 / ratio) where steep, elsewhere atan(ratio), for a ratio from 0 to 1."""
    angle = odd_series(k, ratio, ratio * ratio, ATAN)
    return k.select(steep, _quarters_minus(1, angle), angle)


def atan(k: Builder, x: Value) -> Value:
    a = abs(x)
    return times_sign(_first_quadrant(k, a > 1, k.select(a > 1, 1 / a, a)), x)


def atan2(k: Builder, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = k.select(steep, run, rise) / k.select(steep, rise, run)
    ratio = k.select(rise.equals(run), (rise > 0).convert(x.dtype), ratio)  # 0 / 0 counts as 0, and inf / inf as 1
    angle = _first_quadrant(k, steep, ratio)
    return times_sign(k.select(sign_bit(x).equals(0), angle, math.pi - angle), y)


def hypot(k: Builder, x: Value, y: Value) -> Value:
    """Large and small operands are scaled by a power of two, so that the greater square is a normal number."""
    a, b = abs(x), abs(y)
    size, bound = k.greater(a, b), 2.0 ** (format_of(x).bias // 3)

    def factor(if_large: float) -> Value:
        return k.select(size > bound, if_large, k.select(size < 1 / bound, 1 / if_large, k.constant(1, x.dtype)))

    u, v = a * factor(bound**-2), b * factor(bound**-2)
    length = k.compute("sqrt", k.mul_add(u, u, v * v)) * factor(bound**2)
    return k.select(a.equals(math.inf) | b.equals(math.inf), math.inf, length)
