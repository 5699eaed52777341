"""Sequences, which are Python lists while the model is traced, and optionals, which are a value or None."""

from typing import Any

import numpy as np

import monotensor as mt
from monotensor.io.onnx.graph import Body
from monotensor.io.onnx.operators.shapes import pieces
from monotensor.io.onnx.registry import Int, Raw, operator
from monotensor.io.onnx.values import Known, UnknownValueError, Value, as_tensor, elements
from monotensor.runtime.errors import BoundsError, FormatError
from monotensor.tensors.tensor import AnyTensor


def _checked(position: int, count: int, room: int = 0) -> int:
    if not -count <= position < count + room:
        raise BoundsError(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


@operator("SequenceConstruct", "SequenceEmpty")
def construct(*items: Raw, dtype: int = 1) -> list[Value]:
    return list(items)


@operator("SequenceLength")
def length(sequence: Raw) -> Known:
    return Known.of(np.int64(len(sequence)))


@operator("SequenceAt")
def item_at(sequence: Raw, position: Int) -> Any:
    return sequence[_checked(position, len(sequence))]


@operator("SequenceInsert")
def insert(sequence: Raw, item: Raw, position: Int | None = None) -> list[Value]:
    at = len(sequence) if position is None else _checked(position, len(sequence), 1)
    return [*sequence[:at], item, *sequence[at:]]


@operator("SequenceErase")
def erase(sequence: Raw, position: Int = -1) -> list[Value]:
    at = _checked(position, len(sequence))
    return [*sequence[:at], *sequence[at + 1 :]]


@operator("SequenceMap", outputs=None)
def map_over(sequence: Raw, *others: Raw, body: Body) -> tuple[list[Value], ...]:
    rows = [body([x[at] if isinstance(x, list) else x for x in (sequence, *others)]) for at in range(len(sequence))]
    return tuple([row[at] for row in rows] for at in range(body.outputs))


@operator("ConcatFromSequence")
def join(sequence: Raw, *, axis: int, new_axis: int = 0) -> AnyTensor:
    return (mt.stack if new_axis else mt.concat)(list(map(as_tensor, sequence)), axis)


@operator("SplitToSequence")
def split(x: AnyTensor, lengths: Raw = None, *, axis: int = 0, keepdims: int = 1) -> list[AnyTensor]:
    if lengths is None:
        return pieces(x, axis, [1] * int(x.shape[axis])) if keepdims else list(x.unbind(axis))
    if (given := elements(lengths)) is None:
        raise UnknownValueError("its input split must be known to trace it", [1])
    if given.ndim:
        return pieces(x, axis, given.tolist())
    whole, rest = divmod(int(x.shape[axis]), int(given.item()))
    return pieces(x, axis, [given.item()] * whole + [rest] * bool(rest))


@operator("Optional")
def optional(value: Raw = None, *, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement")
def has_element(value: Raw = None) -> Known:
    return Known.of(value is not None)


@operator("OptionalGetElement")
def element(value: Raw) -> Any:
    if value is None:
        raise FormatError("its optional is empty")
    return value
