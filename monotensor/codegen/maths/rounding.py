"""Rounding to whole numbers. Where the target has no instruction for it, LLVM would call libm."""

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.maths.floats import format_of, times_sign
from monotensor.tensors.dtypes import float64


def _has_instructions(k: Builder, x: Value) -> bool:
    """WGSL promises nothing of float64. With AVX2, Mesa 22 rounds its ties wrongly, and keeps large ones' fractions."""
    return k.target.has_rounding and not (k.target.is_gpu and x.dtype == float64)


def _nearest(k: Builder, a: Value) -> Value:
    """For a >= 0. From 2**fraction_bits on, every float is whole, so adding that drops the fraction."""
    whole_from = 2.0 ** format_of(a).fraction_bits
    return k.select(a < whole_from, a + whole_from - whole_from, a)


def round(k: Builder, x: Value) -> Value:
    return k.compute("round", x) if _has_instructions(k, x) else times_sign(_nearest(k, abs(x)), x)


def trunc(k: Builder, x: Value) -> Value:
    if _has_instructions(k, x):
        return k.compute("trunc", x)
    nearest = _nearest(k, abs(x))
    return times_sign(k.select(nearest > abs(x), nearest - 1, nearest), x)


def floor(k: Builder, x: Value) -> Value:
    if _has_instructions(k, x):
        return k.compute("floor", x)
    nearest = round(k, x)
    return k.select(nearest > x, nearest - 1, nearest)


def ceil(k: Builder, x: Value) -> Value:
    return k.compute("ceil", x) if _has_instructions(k, x) else -floor(k, -x)
