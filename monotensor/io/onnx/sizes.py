"""Shape arithmetic: operators on arrays of symbolic sizes, carried out while the model is traced.

Each gives None for what has no formula. The operator then runs in the program, on tensors that hold the sizes.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from monotensor.io.onnx.arrays import HALVES, dtype_of
from monotensor.io.onnx.values import Known, Value, is_constant
from monotensor.tensors.dtypes import DType, bool_, limits
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import KNOWLEDGE, Condition, Size, at_most, ceil_div, maximum, minimum, product

Fold = Callable[[Sequence[Value]], list[Value] | None]

_FINEST = 2**10  # the largest denominator of a float that multiplies sizes without rounding

# Operators that only move elements, with the inputs that they take them from.
_MOVING = dict.fromkeys(
    ("Expand", "Flatten", "Gather", "GatherElements", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
    slice(1),
) | {"Unsqueeze": slice(1), "Concat": slice(None), "ScatterND": slice(0, 3, 2), "ScatterElements": slice(0, 3, 2)}


def _not_above(a: Size, b: Size) -> Size:
    """1 if a <= b, and else 0."""
    answer, known = a <= b, KNOWLEDGE.get()
    if isinstance(answer, Condition) and known is not None:
        answer = known.decide(answer)
    return minimum(maximum(b - a + 1, 0), 1) if isinstance(answer, Condition) else int(answer)


def _divisor(size: Size) -> Size:
    if not require(size >= 1, "a division"):
        raise ZeroDivisionError("a size is divided by 0")
    return size if at_most(0, size) else maximum(size, 1)


def _quotient(a: Size, b: Size) -> Size:
    """Rounded toward zero."""
    return -_quotient(a, -b) if at_most(b, -1) else maximum(a, 0) // _divisor(b) - maximum(-a, 0) // _divisor(b)


def _modulo(a: Size, b: Size) -> Size:
    return -_modulo(-a, -b) if at_most(b, -1) else a % _divisor(b)


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Abs": lambda a: maximum(a, -a),
    "Neg": operator.neg,
    "Relu": lambda a: maximum(a, 0),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": _modulo,
    "Min": lambda *sizes: reduce(minimum, sizes),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Clip": lambda a, *bounds: reduce(minimum, bounds[1:], reduce(maximum, bounds[:1], a)),
    "Where": lambda truth, a, b: truth * a + (1 - truth) * b,
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": maximum,
}
_COMPARISONS: dict[str, Callable[[Size, Size], Size]] = {
    "Equal": lambda a, b: _not_above(a, b) * _not_above(b, a),
    "Less": lambda a, b: _not_above(a + 1, b),
    "LessOrEqual": _not_above,
    "Greater": lambda a, b: _not_above(b + 1, a),
    "GreaterOrEqual": lambda a, b: _not_above(b, a),
}
_TOTALS: dict[str, Callable[[list[Size]], Size]] = {
    "ReduceProd": product,
    "ReduceSum": sum,
    "ReduceMin": lambda sizes: reduce(minimum, sizes),
    "ReduceMax": lambda sizes: reduce(maximum, sizes),
}


def on_sizes(name: str, inputs: Sequence[Value], attributes: Mapping[str, Any], fold: Fold) -> list[Value] | None:
    """The results of an operator whose inputs are all known, and not all constant. `fold` runs it on constants."""
    known = [x for x in inputs if isinstance(x, Known)]
    if len(known) < len(inputs):
        return None
    if name in _MOVING:
        return _moved(known, _MOVING[name], fold) if attributes.get("reduction", "none") == "none" else None
    if name in ("Cast", "CastLike"):
        wanted = known[1].dtype if known[1:] else None if attributes["to"] in HALVES else dtype_of(attributes["to"])
        result = None if wanted is None or not known[0].symbolic else _cast(known[0], wanted)
    elif any(x.dtype.kind == "f" for x in known):
        result = _fractional(name, known)
    elif name in _TOTALS and len(known[0].shape) == 1 and not attributes.get("noop_with_empty_axes"):
        total = _TOTALS[name](known[0].array.tolist())
        result = Known.sizes([total], (1,) * attributes.get("keepdims", 1), known[0].dtype)
    elif name in _COMPARISONS:
        result = _mapped(_COMPARISONS[name], known, bool_)
    else:
        plain = name in _ARITHMETIC and not attributes.get("fmod")
        result = _mapped(_ARITHMETIC[name], known, known[-1].dtype) if plain else None
    return None if result is None else [result]


def _sizes(x: Known) -> Any:
    return x.array if x.symbolic else x.array.astype(np.int64).astype(object)


def _mapped(function: Callable[..., Size], operands: Sequence[Known], dtype: DType, denominator: int = 1) -> Known:
    together = np.broadcast(*map(_sizes, operands))
    return Known.sizes([function(*sizes) for sizes in together], together.shape, dtype, denominator)


def _moved(inputs: list[Known], data: slice, fold: Fold) -> list[Value] | None:
    """Run the operator on the places of the sizes in a table, and look up what comes out."""
    table: list[Size] = []
    places = list[Value](inputs)
    first = inputs[data][0]
    for at in range(len(inputs))[data]:
        x = inputs[at]
        if x.denominator != first.denominator or (x.dtype.kind == "f" and not x.symbolic):
            return None
        places[at] = Known.of(len(table) + np.arange(x.array.size, dtype=np.int64).reshape(x.shape))
        table += list(_sizes(x).flat)
    results = fold(places) if all(map(is_constant, places)) else None
    if results is None:
        return None
    moved = [x for x in results if isinstance(x, Known)]
    return [Known.sizes([table[at] for at in x.array.flat], x.shape, first.dtype, first.denominator) for x in moved]


def _cast(x: Known, dtype: DType) -> Known | None:
    if dtype.kind == "f":
        return Known(x.array, dtype, x.denominator)
    if dtype.kind == "b":
        return _mapped(lambda a: 1 - _COMPARISONS["Equal"](a, 0), [x], dtype)
    if dtype.itemsize < 4:
        return None
    result, (low, high) = _mapped(lambda a: _quotient(a, x.denominator), [x], dtype), limits(dtype)
    narrow = result.array.flat if result.symbolic and dtype != np.int64 else ()
    reason = f"a size used as {dtype}"
    fits = all(require(size >= int(low), reason) and require(size <= min(int(high), 2**62), reason) for size in narrow)
    return result if fits else None


def _fractional(name: str, inputs: list[Known]) -> Known | None:
    """Sizes as floats, as in `ceil(height / 2)`. Only what float32 computes exactly, or rounds once and then whole."""
    if name in ("Floor", "Ceil"):
        (x,), rounded = inputs, operator.floordiv if name == "Floor" else ceil_div
        return _mapped(lambda a: rounded(a, x.denominator), [x], x.dtype)
    if name not in ("Add", "Sub", "Mul", "Div"):
        return None
    a, b = map(_as_fraction, inputs)
    if a is None or b is None:
        return None
    if name == "Div":
        divisor = None if inputs[1].symbolic or b.array.size != 1 else b.array.item()
        if divisor is None or divisor <= 0:
            return None
        return _mapped(lambda n, _: n * b.denominator, [a, b], a.dtype, a.denominator * divisor)
    scales = (1, 1) if name == "Mul" else (b.denominator, a.denominator)
    combine = _ARITHMETIC[name]
    return _mapped(lambda m, n: combine(m * scales[0], n * scales[1]), [a, b], a.dtype, a.denominator * b.denominator)


def _as_fraction(x: Known) -> Known | None:
    """Whole numbers over a small power of two."""
    if not x.symbolic:
        if not np.isfinite(x.array).all():
            return None
        denominator = math.lcm(*[Fraction(value).denominator for value in x.array.reshape(-1).tolist()])
        wholes = [int(Fraction(value) * denominator) for value in x.array.reshape(-1).tolist()]
        x = Known(np.array(wholes, object).reshape(x.shape), x.dtype, denominator)
    return x if _FINEST % x.denominator == 0 else None
