"""What each operation means for float16 and bfloat16: it is done in float32, and its result is rounded once.

This happens above every backend and transform, which only move such tensors and convert them to and from float32.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from monotensor.tensors.dtypes import float32, is_half

if TYPE_CHECKING:
    from monotensor.tensors.ops import AnyOp
    from monotensor.tensors.tensor import AnyTensor

_MOVES = """
    full bitcast reshape permute broadcast_to strided_slice concat gather unfold dynamic_slice dynamic_update_slice
    stop_gradient recall
"""
MOVES = frozenset(_MOVES.split())


def is_held(op: AnyOp, operands: tuple[AnyTensor, ...], attributes: dict[str, Any]) -> bool:
    """Whether a backend gets the operation as it is."""
    if op.name == "astype":
        return float32 in (operands[0].dtype, attributes["dtype"])
    return op.name in MOVES or (op.name == "scatter" and attributes["combine"] == "set")


def lower(backend: Any, op: AnyOp, operands: tuple[AnyTensor, ...], attributes: dict[str, Any]) -> AnyTensor:
    """Carry out an operation that takes or makes 16-bit floats."""
    dtype = op.infer(*operands, **attributes).dtype
    if op.name == "astype":
        result = backend.astype(*operands, dtype=float32)
    else:
        wide = [backend.astype(x, dtype=float32) if is_half(x.dtype) else x for x in operands]
        wanted = {"dtype": float32} if "dtype" in attributes and is_half(dtype) else {}
        result = getattr(backend, op.name)(*wide, **attributes | wanted)
    rounded: AnyTensor = result if result.dtype == dtype else backend.astype(result, dtype=dtype)
    return rounded
