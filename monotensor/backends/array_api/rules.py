"""Our rules for what the standard leaves open, as tensor code around a library's own functions.

A rule reaches the library's function through a `Bare` operation, to which no rule applies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from monotensor.tensors.backend import Backend, Typed
from monotensor.tensors.dtypes import DType, bool_, int64, limits, uint8, uint64
from monotensor.tensors.ops import OPS, AnyOp, Op, Reduction
from monotensor.tensors.symbolic import product, same
from monotensor.tensors.tensor import AnyTensor

Rule: TypeAlias = Callable[..., AnyTensor]

ORDERINGS = ("less", "less_equal", "maximum", "minimum", "max", "min", "argmax", "argmin", "sort", "argsort", "top_k")
_LOGICAL = {"add": "maximum", "multiply": "minimum"}


class Bare(Op[...]):
    """An operation as the library does it."""

    def __init__(self, name: str) -> None:
        super().__init__(lambda _, *operands, **attributes: OPS[name].infer(*operands, **attributes))
        self.name = name


def bare(backend: Backend, name: str, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
    return backend.apply(Bare(name), *operands, **attributes)


def through(dtype: DType, op: AnyOp, backend: Backend, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
    """The operation in another element type, which holds every value of its own."""
    narrow, wanted = element_type(op, *operands), op.infer(*operands, **attributes).dtype
    result = backend.apply(op, *[x.astype(dtype) if x.dtype == narrow else x for x in operands], **attributes)
    return result.astype(wanted)


def element_type(op: AnyOp, *operands: Typed) -> DType:
    return operands[op is Backend.where].dtype


def _on_bools(op: AnyOp, backend: Backend, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
    if "combine" in attributes:
        attributes["combine"] = _LOGICAL.get(attributes["combine"], attributes["combine"])
    return through(uint8, OPS[_LOGICAL.get(op.name, op.name)], backend, *operands, **attributes)


def _saturating(backend: Backend, x: AnyTensor, *, dtype: DType) -> AnyTensor:
    low, high = limits(dtype)
    beyond = x >= float(high + 1)  # a power of two, so exact in every float type
    inside = x.masked_fill(beyond | x.isnan(), 0).maximum(float(low))
    return bare(backend, "astype", inside, dtype=dtype).masked_fill(beyond, high)


def _traps(b: AnyTensor) -> AnyTensor:
    """The divisors on which a processor may stop: 0, and -1 under the least integer."""
    return (b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0


def _floor_divide(backend: Backend, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    traps = _traps(b)
    return backend.where(traps, a * b, bare(backend, "floor_divide", a, b.masked_fill(traps, 1)))


def _floor_divide_floats(backend: Backend, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    """As Python does it, from the exact remainder. The floor of a rounded quotient may be one too large."""
    rest = a.sign() * (a.abs() % b.abs())
    quotient = ((a - rest) / b).round() - ((rest != 0) & ((rest < 0) != (b < 0))).astype(a.dtype)
    return backend.stop_gradient(backend.where(b == 0, a / b, quotient))


def _remainder(backend: Backend, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    return bare(backend, "remainder", a, b.masked_fill(_traps(b), 1))


def _power(backend: Backend, base: AnyTensor, exponent: AnyTensor) -> AnyTensor:
    """By squaring. Of a negative power, only 1 and -1 leave more than 0."""
    vanishes, result = (exponent < 0) & (base.abs() != 1), base * 0 + 1
    for bit in range(8 * base.dtype.itemsize - (base.dtype.kind == "i")):
        result, base = result * base.masked_fill((exponent & (1 << bit)) == 0, 1), base * base
    return result.masked_fill(vanishes, 0)


def _shift(name: str, backend: Backend, x: AnyTensor, count: AnyTensor) -> AnyTensor:
    bits = 8 * x.dtype.itemsize
    whole = (count < 0) | (count >= bits)
    shifted = bare(backend, name, x, count.masked_fill(whole, bits - 1))
    return shifted if name == "bitwise_right_shift" and x.dtype.kind == "i" else shifted.masked_fill(whole, 0)


def _gather(backend: Backend, x: AnyTensor, *indices: AnyTensor) -> AnyTensor:
    """2**64 - 1 must not turn into -1."""
    return backend.gather(x, *[(i.minimum(2**63 - 1) if i.dtype == uint64 else i).astype(int64) for i in indices])


def scatter(backend: Backend, x: AnyTensor, values: AnyTensor, *indices: AnyTensor, combine: str) -> AnyTensor:
    """The library gets a matrix, as many rows of values as it gets checked row numbers, and never "set".

    Libraries do not say which of several values for one place is set. So the last one is found, and gathered.
    """
    leading, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    rows = backend.gather(backend.iota(size=product(leading)).reshape(leading), *indices)
    count, matrix = rows.size, x.reshape(product(leading), product(rest))
    if same(count * x.size, 0):
        return x
    values, rows = values.broadcast_to(rows.shape + rest).reshape(count, product(rest)), rows.reshape(count)
    if combine != "set":
        return bare(backend, "scatter", matrix, values, rows, combine=combine).reshape(x.shape)
    kept = backend.iota(size=product(leading)) - product(leading)  # from the end, where the old rows will be
    last = bare(backend, "scatter", kept[:, None], backend.iota(size=count)[:, None], rows, combine="maximum")
    return backend.gather(backend.concat(values, matrix, axis=0), last[:, 0]).reshape(x.shape)


RULES: dict[str, Rule] = {
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _power,
    **{name: partial(_shift, name) for name in ("bitwise_left_shift", "bitwise_right_shift")},
}


def rule_for(op: AnyOp, *operands: Typed, **attributes: Any) -> Rule | None:
    if not operands:
        return None
    dtype = operands[0].dtype
    if isinstance(op, Reduction) and not attributes["axes"]:
        return lambda backend, x, axes: x
    if dtype == bool_ and op.name in (*ORDERINGS, *_LOGICAL, "cumulative", "scatter"):
        return partial(_on_bools, op)
    if op is Backend.astype and dtype.kind == "f" and attributes["dtype"].kind in "iu":
        return _saturating
    if op is Backend.gather and any(index.dtype != int64 for index in operands[1:]):
        return _gather
    if op is Backend.scatter:
        return scatter
    if op is Backend.floor_divide and dtype.kind == "f":
        return _floor_divide_floats
    return RULES.get(op.name) if dtype.kind in "iu" else None
