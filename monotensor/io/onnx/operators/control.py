"""`If`, `Loop` and `Scan`. What is known while tracing is decided then; the rest becomes native control flow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import monotensor as mt
from monotensor.io.onnx.graph import Body
from monotensor.io.onnx.registry import Raw, operator
from monotensor.io.onnx.values import Known, UnknownValueError, Value, as_result, as_tensor, elements, numbers
from monotensor.runtime.errors import DTypeError, FormatError, ShapeError
from monotensor.tensors.symbolic import KNOWLEDGE, Size, maximum, resolve, same, variables
from monotensor.tensors.tensor import AnyTensor

MOST_UNROLLED = 1024  # steps of a traced loop whose shapes change from one to the next
_TRUE = Known.of(True)


def _truth(value: Value) -> bool | None:
    array = numbers(value)
    return None if array is None else bool(array.item())


@operator("If", outputs=None)
def branch(condition: Raw, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    if (truth := _truth(condition)) is not None:
        return tuple((then_branch if truth else else_branch)([]))
    try:
        return tuple(
            mt.cond(as_tensor(condition), lambda: as_result(then_branch([])), lambda: as_result(else_branch([])))
        )
    except (ShapeError, DTypeError) as error:
        raise UnknownValueError(f"{error.message}. So its condition must be known to trace it", [0]) from None


class _MayStopError(Exception):
    """The body of a loop computes its condition."""


@operator("Loop", outputs=None)
def loop(limit: Raw = None, going: Raw = None, *initial: Raw, body: Body) -> tuple[Value, ...]:
    """The body's condition counts even where the first is left out. ONNX Script writes `break` that way."""
    going = _TRUE if going is None else going
    trips = None if limit is None else elements(limit)
    count = None if trips is None else maximum(trips.item(), 0)
    if KNOWLEDGE.get() is None:
        return _unrolled(body, None if limit is None else int(as_tensor(limit)), going, initial)
    short = isinstance(count, int) and count <= MOST_UNROLLED
    if short and (not count or any(isinstance(x, list) for x in initial)):
        return _unrolled(body, count, going, initial)
    try:
        try:
            if count is None or not _truth(going):
                raise _MayStopError
            return _counted(body, count, True, initial)
        except _MayStopError:
            return _open_ended(body, limit, going, initial)
    except (UnknownValueError, ShapeError):
        if not short:
            raise
        return _unrolled(body, count, going, initial)


def _unrolled(body: Body, count: Any, going: Value, initial: Sequence[Value]) -> tuple[Value, ...]:
    carried, rows = list(initial), list[list[Value]]()
    while (count is None or len(rows) < count) and (truth := _truth(going)) is not False:
        if truth is None:
            sources = range(2, 2 + len(initial)) if rows else [1]
            raise UnknownValueError("its shapes depend on the step at which it stops", sources)
        going, *results = body([Known.of(np.int64(len(rows))), _TRUE, *carried])
        carried = results[: len(initial)]
        rows.append(results[len(initial) :])
    if rows:
        return *carried, *[mt.stack(list(map(as_tensor, column))) for column in zip(*rows, strict=True)]
    stacked = _counted(body, 0, False, initial)[len(initial) :] if body.outputs > 1 + len(initial) else ()
    return *carried, *stacked


def _next(carried: Sequence[Any], results: list[Value]) -> list[Any]:
    """The carried values after a step. Asked to keep a shape that doubles, the trace would solve for a size of 0."""
    new: list[Any] = as_result(results)
    for old, x in zip(carried, new, strict=True):
        if isinstance(x, list) or isinstance(old, list):
            raise ShapeError("it carries a sequence, so its number of steps must be known to trace it")
        pairs = zip(map(resolve, old.shape), map(resolve, x.shape), strict=False)
        if any(not same(a, b) and variables(a) & variables(b) for a, b in pairs):
            raise ShapeError(f"a value that it carries must keep its shape, but {old.shape} becomes {x.shape}")
    return new


def _counted(body: Body, count: Size, checked: bool, initial: Sequence[Value]) -> tuple[Value, ...]:
    def step(carried: list[Any], number: AnyTensor) -> tuple[list[Any], list[Any]]:
        again, *results = body([number, _TRUE, *carried])
        if checked and not _truth(again):
            raise _MayStopError
        return _next(carried, results[: len(initial)]), as_result(results[len(initial) :])

    last, stacked = mt.scan(step, as_result(list(initial)), mt.arange(count))
    return *last, *stacked


def _open_ended(body: Body, limit: Value, going: Value, initial: Sequence[Value]) -> tuple[Value, ...]:
    if body.outputs > 1 + len(initial):
        raise UnknownValueError("the length of what it stacks depends on the step at which it stops", (0, 1))

    def test(state: list[Any]) -> Any:
        return state[1] if limit is None else state[1] & (state[0] < as_tensor(limit).reshape(()))

    def step(state: list[Any]) -> list[Any]:
        again, *results = body([state[0], _TRUE, *state[2:]])
        if limit is None and isinstance(again, Known) and _truth(again):
            raise FormatError("it would never end, as it has no count and its condition is always true")
        return [state[0] + 1, as_tensor(again).reshape(()), *_next(state[2:], results)]

    first = as_tensor(going).reshape(())
    return tuple(mt.while_loop(test, step, [mt.tensor(0), first, *as_result(list(initial))])[2:])


@operator("Scan", since=9, outputs=None)
def scan(
    *inputs: AnyTensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[AnyTensor, ...]:
    carries = len(inputs) - num_scan_inputs

    def step(carried: list[AnyTensor], slices: list[AnyTensor]) -> tuple[list[AnyTensor], list[AnyTensor]]:
        results = list(map(as_tensor, body([*carried, *slices])))
        return results[:carries], results[carries:]

    xs = [mt.moveaxis(x, scan_input_axes[at] if scan_input_axes else 0, 0) for at, x in enumerate(inputs[carries:])]
    last, ys = mt.scan(step, list(inputs[:carries]), _directed(xs, scan_input_directions))
    ys = _directed(ys, scan_output_directions)
    return *last, *[mt.moveaxis(y, 0, scan_output_axes[at] if scan_output_axes else 0) for at, y in enumerate(ys)]


def _directed(sequences: Sequence[AnyTensor], backward: Sequence[int]) -> list[AnyTensor]:
    return [x.flip(0) if backward and backward[at] else x for at, x in enumerate(sequences)]


@operator("Scan", outputs=None, refuses=lambda inputs, _: ["sequence_lens"] * bool(inputs[0]))
def batched_scan(
    lengths: Raw, *inputs: AnyTensor, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[AnyTensor, ...]:
    """In opset 8 every input has a batch axis first."""

    def example(_: None, own: list[AnyTensor]) -> tuple[None, tuple[AnyTensor, ...]]:
        return None, scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    return tuple(mt.scan(example, None, list(inputs))[1])
