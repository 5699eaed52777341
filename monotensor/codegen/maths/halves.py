"""Conversions between float32 and the 16-bit floats. Without an instruction for one, LLVM would call a helper."""

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.tensors.dtypes import DType, float16, float32, int32, uint16, uint32

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_REBIAS = 127 - 15 << 23  # between the exponents of the two formats
_LEAST_NORMAL, _TOO_LARGE = 113 << 23, 143 << 23  # for float16, in the bits of a float32: 2**-14 and 2**16


def widened(k: Builder, x: Value) -> Value:
    if x.dtype == float16 and k.target.has_float16 and not k.target.is_gpu:  # a GPU may flush the subnormals
        return x.convert(float32)
    bits = x.bitcast(uint16).convert(uint32)
    if x.dtype != float16:
        return (bits << 16).bitcast(float32)
    size = (bits & 0x7FFF).bitcast(int32)
    normal = (size << 13) + k.select(size >= 0x7C00, k.constant(2 * _REBIAS, int32), _REBIAS)
    wide = k.select(size < 0x400, (size.convert(float32) * 2.0**-24).bitcast(int32), normal)
    return (wide.bitcast(uint32) | (bits & 0x8000) << 16).bitcast(float32)


def narrowed(k: Builder, x: Value, dtype: DType) -> Value:
    """To the nearest, and on a tie to even."""
    if dtype == float16 and k.target.has_float16 and not k.target.is_gpu:
        return x.convert(float16)
    bits = x.bitcast(int32)
    size = bits & _MAGNITUDE
    if dtype != float16:
        return k.select(size > _INFINITY, 0x7FC0, _rounded(bits, 16)).convert(uint16).bitcast(dtype)
    small = (size.bitcast(float32) + 0.5).bitcast(int32) - 0x3F000000  # beside 1/2, the last place is worth 2**-24
    finite = k.select(size < _LEAST_NORMAL, small, _rounded(k.lesser(size, _TOO_LARGE) - _REBIAS, 13))
    return (k.select(size > _INFINITY, 0x7E00, finite) | bits >> 16 & 0x8000).convert(uint16).bitcast(dtype)


def _rounded(bits: Value, dropped: int) -> Value:
    return bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
