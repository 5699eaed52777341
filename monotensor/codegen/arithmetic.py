"""What each elementwise operation means in loop IR. Every case is defined: nothing traps or yields poison."""

from collections.abc import Callable
from functools import partial

from monotensor.codegen import maths
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.ir import Operation
from monotensor.codegen.maths.halves import narrowed, widened
from monotensor.tensors.dtypes import DType, bool_, float16, float32, int32, is_half, limits, uint16, unsigned_like
from monotensor.tensors.threefry import INJECTIONS, PARITY, ROTATIONS

Lowering = Callable[..., Value]


def _instruction(operation: Operation) -> Lowering:
    return lambda k, *operands: k.compute(operation, *operands)


def _by_kind(*, floats: Lowering, integers: Lowering, bools: Lowering | None = None) -> Lowering:
    choices = {"f": floats, "i": integers, "u": integers, "b": bools or integers}
    return lambda k, x, *others: choices[x.dtype.kind](k, x, *others)


def astype(k: Builder, x: Value, dtype: DType) -> Value:
    if is_half(x.dtype) or is_half(dtype):  # the other side is float32
        return widened(k, x) if is_half(x.dtype) else narrowed(k, x, dtype)
    if dtype == bool_:
        return x.differs(0)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.convert(dtype)
    low, high = limits(dtype)
    if dtype.itemsize < 4:  # its limits are floats too, so two comparisons do; `greater` passes over a NaN
        raised = k.greater(x if low == 0 else k.select(x.equals(x), x, 0), low)
        return k.lesser(raised, high).convert(int32).convert(dtype)
    inside = k.greater(k.select(x.equals(x), x, 0), low).convert(dtype)
    return k.select(x >= float(high + 1), high, inside)


def _keeping_nan(pick: Callable[[Builder, Value, Value], Value]) -> Lowering:
    # `pick` gives its second operand when either is NaN, so only the first needs a test.
    return lambda k, a, b: k.select(b.differs(b), b, pick(k, b, a))


def _sign(k: Builder, x: Value) -> Value:
    zero_or_nan = k.select(x.equals(0), 0, x)
    return k.select(x > 0, 1, k.select(x < 0, -1, zero_or_nan))


def _divmod(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """Floored division. By 0 it gives 0 and 0; by -1 it negates, which wraps where the instruction would trap."""
    special = b.equals(0) | b.equals(-1) if a.dtype.kind == "i" else b.equals(0)
    divisor = k.select(special, 1, b)
    quotient = k.compute("quotient", a, divisor)
    rest = a - quotient * divisor
    too_high = rest.differs(0) & ((rest ^ b) < 0)
    return k.select(special, a * b, k.select(too_high, quotient - 1, quotient)), k.select(too_high, rest + b, rest)


def _integer_pow(k: Builder, base: Value, exponent: Value) -> Value:
    lanes = max(base.lanes, exponent.lanes)
    result, square = Cell(k.constant(1, base.dtype, lanes)), Cell(k.splat(base, lanes))
    bits = Cell(k.select(exponent < 0, exponent & 1, exponent))
    with k.loop(8 * base.dtype.itemsize), k.when(k.any(bits.value.differs(0))):
        result.value = k.select((bits.value & 1).equals(1), result.value * square.value, result.value)
        square.value, bits.value = square.value * square.value, bits.value >> 1
    return k.select((exponent < 0) & base.differs(1) & base.differs(-1), 0, result.value)


def _shift(operation: Operation, k: Builder, x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, shifts every bit out."""
    width = 8 * x.dtype.itemsize
    inside = count.bitcast(unsigned_like(count.dtype)) < width
    if operation == "shift_right" and x.dtype.kind == "i":
        return x >> k.select(inside, count, width - 1)
    return k.select(inside, k.compute(operation, x, count), 0)


def _threefry(k: Builder, key0: Value, key1: Value, a: Value, b: Value) -> Value:
    keys = (key0, key1, key0 ^ key1 ^ PARITY)
    a, b = a + key0, b + key1
    for turn in range(1, INJECTIONS + 1):
        for bits in ROTATIONS[(turn - 1) % 2]:
            a += b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return a ^ b


def _at_top(bits: int, word: Value, place: Value) -> Value:
    """A word moved up until its field number `place` is the highest."""
    return word << (32 - bits) - place * bits


def _float16_of(k: Builder, word: Value, place: Value) -> Value:
    half = (word >> place * 16).convert(uint16).bitcast(float16)
    return half.convert(float32) if k.target.has_float16 else widened(k, half)


_OR, _AND = _instruction("or"), _instruction("and")

LOWERINGS: dict[str, Lowering] = {
    **{name: _instruction(name) for name in ("subtract", "negative", "sqrt")},
    **{name: _instruction(name) for name in ("equal", "not_equal", "less", "less_equal")},
    **maths.FUNCTIONS,
    "add": _by_kind(floats=_instruction("add"), integers=_instruction("add"), bools=_OR),
    "multiply": _by_kind(floats=_instruction("multiply"), integers=_instruction("multiply"), bools=_AND),
    "divide": maths.divide,
    "floor_divide": _by_kind(floats=maths.floor_divide, integers=lambda k, a, b: _divmod(k, a, b)[0]),
    "remainder": _by_kind(floats=maths.remainder, integers=lambda k, a, b: _divmod(k, a, b)[1]),
    "pow": _by_kind(floats=maths.pow, integers=_integer_pow),
    "abs": _by_kind(floats=_instruction("abs"), integers=lambda k, x: k.select(x < 0, -x, x)),
    "sign": _sign,
    "maximum": _by_kind(floats=_keeping_nan(Builder.greater), integers=Builder.greater, bools=_OR),
    "minimum": _by_kind(floats=_keeping_nan(Builder.lesser), integers=Builder.lesser, bools=_AND),
    "greater_of": lambda k, so_far, x: k.greater(x, so_far),
    "bitwise_and": _AND,
    "bitwise_or": _OR,
    "bitwise_xor": _instruction("xor"),
    "bitwise_invert": lambda k, x: ~x,
    "bitwise_left_shift": partial(_shift, "shift_left"),
    "bitwise_right_shift": partial(_shift, "shift_right"),
    "exp_nonpositive": maths.exp_nonpositive,
    "int4_of": lambda k, word, place: _at_top(4, word, place) >> 28,
    "int8_of": lambda k, word, place: _at_top(8, word, place) >> 24,
    "float16_of": _float16_of,
    "bfloat16_of": lambda k, word, place: (_at_top(16, word, place) & -0x10000).bitcast(float32),
    "threefry": _threefry,
    "where": Builder.select,
    "first": lambda k, x, *checked: x,
}


def lower(k: Builder, name: str, dtype: DType, *operands: Value) -> Value:
    """One elementwise operation, whose result has this dtype."""
    if name == "astype":
        return astype(k, operands[0], dtype)
    return operands[0].bitcast(dtype) if name == "bitcast" else LOWERINGS[name](k, *operands)
