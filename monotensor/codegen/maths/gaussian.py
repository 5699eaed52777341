"""erf and GELU, both from the tail of the normal distribution."""

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.maths.coefficients import ERF, ERF_LIMIT, GELU_LIMIT, PIECE_WIDTH, TAIL, TAIL_PIECES
from monotensor.codegen.maths.exponential import Octaves, expm1_near_zero
from monotensor.codegen.maths.floats import by_dtype, format_of, has_wide_instructions, polynomial, times_sign
from monotensor.tensors.dtypes import float32, int32


def erf(k: Builder, x: Value) -> Value:
    """-expm1(log(erfc(|x|))). The logarithm is smooth enough for one polynomial over the whole range."""
    a = k.lesser(by_dtype(x, ERF_LIMIT), abs(x))
    octaves = Octaves(k, a * (-1 - polynomial(k, a, by_dtype(x, ERF))))
    power = octaves.power()
    return times_sign(k.mul_add(-power, expm1_near_zero(k, octaves.rough_rest()), 1 - power), x)


def gelu(k: Builder, x: Value) -> Value:
    """x Phi(x). Below -1 the bound is absolute: 5e-8 in float32 and 2e-16 in float64, and far out the result is 0."""
    if x.dtype == float32 and k.target.has_scale:
        return _gelu_by_pieces(k, x)
    limit = by_dtype(x, GELU_LIMIT)
    a = k.lesser(limit, abs(x))
    octaves = Octaves(k, a * polynomial(k, a, by_dtype(x, TAIL)), shift=-1)
    power = octaves.power()
    tail = k.mul_add(power, expm1_near_zero(k, octaves.rough_rest()), power)
    return k.select(x < -limit, 0, x * k.select(x < 0, tail, 1 - tail))


def _gelu_by_pieces(k: Builder, x: Value) -> Value:
    """max(x, 0) - |x| Phi(-|x|), with a polynomial for each lane of a register. The last of them is zero."""
    pieces = len(TAIL_PIECES[0])
    if not has_wide_instructions(k, x.dtype, x.lanes):
        lanes = max(pieces, 1 << (x.lanes - 1).bit_length())
        padded = k.splat(x, lanes) if x.lanes == 1 else k.shuffle(x, x, [lane % x.lanes for lane in range(lanes)])
        result = _gelu_by_pieces(k, padded)
        return k.shuffle(result, result, range(x.lanes))
    a, rounder = k.lesser(abs(x), (pieces - 1) * PIECE_WIDTH), format_of(x).rounder
    piece = k.mul_add(a, 1 / PIECE_WIDTH, rounder)
    tables = [k.constant(row * (x.lanes // pieces), float32) for row in TAIL_PIECES]
    coefficients = [k.compute("lookup", piece.bitcast(int32), table) for table in tables]
    tail = polynomial(k, k.mul_add(piece - rounder, -PIECE_WIDTH, a), coefficients)
    return k.mul_add(-a, tail, k.greater(0, x))
