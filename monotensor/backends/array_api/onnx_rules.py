"""What ONNX or ONNX Runtime does otherwise than we do, mended in tensor code."""

import math
import operator
from functools import partial, reduce
from typing import Any

from monotensor.backends.array_api.rules import Rule, bare, element_type, through
from monotensor.backends.array_api.standard import Ints
from monotensor.backends.array_api.unsigned import on_the_bits
from monotensor.runtime.errors import BackendError
from monotensor.tensors.backend import Backend, Typed
from monotensor.tensors.dtypes import float16, float32, float64, int64, uint64, unsigned_like
from monotensor.tensors.functions.padding import pad_axis, window
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.symbolic import (
    Symbolic,
    at_most,
    product,
)
from monotensor.tensors.tensor import AnyTensor

_SHORT_SUM = 1024  # terms, which ONNX Runtime may add one after another in float32
_ONLY_SIGNED = ("where", "negative", "max", "min", "cumulative", "argsort", "matmul", "scatter")  # in 64 bits
LACKS = {
    **dict.fromkeys(["cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"], (float64,)),
    **dict.fromkeys(["erf", "gelu"], (float64,)),
    **dict.fromkeys(["atan2", "hypot", "view_as_complex"], (float32, float64)),
    "bitcast": (float16, float32, float64),
}


def _right_shift(backend: Backend, x: AnyTensor, count: AnyTensor) -> AnyTensor:
    """`BitShift` takes no sign, so a negative number is inverted before and after."""
    sign, unsigned = -(x < 0).astype(x.dtype), unsigned_like(x.dtype)
    return ((x ^ sign).astype(unsigned) >> count.astype(unsigned)).astype(x.dtype) ^ sign


def _exact_total(combine: str, backend: Backend, x: AnyTensor, *, axes: Ints) -> AnyTensor:
    """ONNX Runtime reduces integers in float64, and so rounds them. The last of the running totals is exact."""
    for axis in axes:
        x = backend.cumulative(pad_axis(x, axis, 1, 0, int(combine == "multiply")), axis=axis, combine=combine)
        x = window(x, axis, x.shape[axis] - 1, 1)
    return x


def _gather_rows(backend: Backend, x: AnyTensor, *indices: AnyTensor) -> AnyTensor:
    """Several indices as one, since ONNX cannot infer the rank of `GatherND` at sizes that vary."""
    leading, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    places = [backend.iota(size=size)[index] for size, index in zip(leading, indices, strict=True)]
    rows = reduce(operator.add, [place * product(leading[axis + 1 :]) for axis, place in enumerate(places)])
    return backend.gather(x.reshape(product(leading), *rest), rows)


def _argsort(backend: Backend, x: AnyTensor, *, descending: bool) -> AnyTensor:
    """`TopK` has no place for NaN, so a second stable sort moves it."""
    order = bare(backend, "argsort", x.masked_fill(x.isnan(), math.inf), descending=descending)
    return order.gather(-1, bare(backend, "argsort", x.isnan().astype(int64).gather(-1, order), descending=descending))


def rule_for(op: AnyOp, *operands: Typed, **attributes: Any) -> Rule | None:
    if not operands:
        return None
    x, dtype = operands[0], element_type(op, *operands)
    if op is Backend.gather and len(operands) > 2:
        return _gather_rows
    if op is Backend.argsort and dtype.kind == "f":
        return _argsort
    if op is Backend.bitwise_right_shift and dtype.kind == "i":
        return _right_shift
    if op.name in _ONLY_SIGNED and dtype == uint64:
        return partial(on_the_bits, op)
    if op in (Backend.sum, Backend.prod) and dtype.kind in "iu":
        return partial(_exact_total, "add" if op is Backend.sum else "multiply")
    if op is Backend.sum and dtype == float32:
        terms = product(x.shape[axis] for axis in attributes["axes"])
        if not at_most(terms, _SHORT_SUM):
            return partial(through, float64, op)
    if (
        op is Backend.cumulative
        and attributes["combine"] != "add"
        and isinstance(x.shape[attributes["axis"]], Symbolic)
    ):
        raise BackendError("ndonnx cannot do a running product or extreme along an axis of run-time size; fix the size")
    if op is Backend.bitcast and attributes["dtype"].kind == "f":
        raise BackendError("ndonnx cannot do bitcast to a float type; use backend='ndarray'")
    return None
