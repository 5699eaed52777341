"""Unsigned integers in terms of int64, for a library that can hold and convert them but not compute with them."""

from functools import partial
from typing import Any

from monotensor.backends.array_api.rules import ORDERINGS, Rule, element_type, through
from monotensor.tensors.backend import Backend, Typed
from monotensor.tensors.dtypes import int64, uint16, uint32, uint64
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.tensor import AnyTensor

_LEFT_ALONE = ("astype", "bitcast", "reshape", "permute", "broadcast_to", "threefry")  # the last must wrap at each step
_TOP_BIT = -(2**63)


def on_the_bits(op: AnyOp, backend: Backend, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
    """Sums, products and moves are the same for both types. So is the order, once the top bit is flipped."""
    ordered = op.name in ORDERINGS or attributes.get("combine") in ("maximum", "minimum")
    count = {"gather": 1, "scatter": 2}.get(op.name, len(operands))  # the rest are indices

    def flipped(x: AnyTensor) -> AnyTensor:
        return x ^ _TOP_BIT if ordered else x

    signed = [flipped(x.bitcast(int64)) if x.dtype == uint64 else x for x in operands[:count]]
    result = backend.apply(op, *signed, *operands[count:], **attributes)
    return flipped(result).bitcast(uint64) if op.infer(*operands, **attributes).dtype == uint64 else result


def _right_shift(backend: Backend, x: AnyTensor, count: AnyTensor) -> AnyTensor:
    places = count.minimum(64).bitcast(int64)
    return ((x.bitcast(int64) >> places) & ~(-1 << (64 - places))).bitcast(uint64)


def _floor_divide(backend: Backend, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    """Half of `a` fits the signed type. Twice its quotient is the answer, or one less."""
    nearly = ((a >> 1).bitcast(int64) // b.bitcast(int64)).bitcast(uint64).masked_fill(b >= 2**63, 0) << 1
    return (nearly + (a - nearly * b >= b)).masked_fill(b == 0, 0)


_OWN: dict[str, Rule] = {
    "bitwise_right_shift": _right_shift,
    "floor_divide": _floor_divide,
    "remainder": lambda backend, a, b: (a - a // b * b).masked_fill(b == 0, 0),
    # An odd number's powers repeat after 2**62, and an even one's are 0 from there on.
    "pow": lambda backend, a, b: on_the_bits(Backend.pow, backend, a, b & 2**63 - 1 | b >> 63 << 62),
    "abs": lambda backend, x: x,
    "sign": lambda backend, x: (x != 0).astype(uint64),
}


def rule_for(op: AnyOp, *operands: Typed) -> Rule | None:
    if not operands or op.name in _LEFT_ALONE or not hasattr(Backend, op.name):
        return None
    dtype = element_type(op, *operands)
    if dtype in (uint16, uint32):
        return partial(through, int64, op)
    if dtype != uint64 or (op.definition and op.name not in ORDERINGS):
        return None
    return _OWN.get(op.name) or partial(on_the_bits, op)
