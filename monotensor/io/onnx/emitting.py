"""Replays a graph on ndonnx, with its control flow as ONNX's `Loop` and `If`."""

from collections.abc import Sequence
from typing import Any

from monotensor.backends.array_api.ndonnx import Ndonnx
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import COND, SCAN, WHILE, Tensors
from monotensor.tensors.graph import INPUT, PROJECT, Graph, Node, evaluate
from monotensor.tensors.symbolic import Size, same
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.tracer import Tracer


def emit(backend: Ndonnx, graph: Graph, inputs: Tensors) -> Tensors:
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [values[operand] for operand in node.operands]
        if node.op in _CONTROL:
            values[node] = _CONTROL[node.op](backend, operands, **node.attributes)
        elif node.op is PROJECT:
            values[node] = operands[0][node.attributes["index"]]
        elif node.op is Backend.lstm:  # whose definition would unroll, unless it is traced
            (values[node],) = emit(backend, _traced_definition(backend, node), operands)
        elif node.op is not INPUT:
            values[node] = evaluate(node, backend, *operands)
    return [values[node] for node in graph.outputs]


def _traced_definition(backend: Ndonnx, node: Node) -> Graph:
    tracer = Tracer(backend)
    inputs = [tracer.input(x.shape, x.dtype) for x in node.operands]
    assert node.op.definition is not None
    with tracer.active():
        result = node.op.definition(tracer, *inputs, **node.attributes)
    return Graph(tuple(x.native for x in inputs), (result.native,))


def _unwrapped(tensors: Tensors) -> list[Any]:
    return [x.native.unwrap_spox() for x in tensors]


def _like(backend: Ndonnx, values: Sequence[Any], types: Sequence[Node | AnyTensor]) -> Tensors:
    return [backend.shaped(value, x.shape, x.dtype) for value, x in zip(values, types, strict=True)]


def _cond(backend: Ndonnx, given: Tensors, *, bodies: tuple[Graph, Graph]) -> Tensors:
    results = backend.onnx.if_(
        *_unwrapped(given[:1]),
        then_branch=lambda: _unwrapped(emit(backend, bodies[0], given[1:])),
        else_branch=lambda: _unwrapped(emit(backend, bodies[1], given[1:])),
    )
    return _like(backend, results, bodies[0].outputs)


def _while_loop(backend: Ndonnx, given: Tensors, *, bodies: tuple[Graph], carries: int) -> Tensors:
    def step(turn: Any, going: Any, *carried: Any) -> list[Any]:
        results = emit(backend, bodies[0], _like(backend, carried, given[:carries]) + given[carries:])
        return _unwrapped([results[0][None], *results])

    going, *carried = _unwrapped([given[0][None], *given[:carries]])
    return _like(backend, backend.onnx.loop(None, going, carried, body=step), given[:carries])


def _scan(
    backend: Ndonnx, given: Tensors, *, bodies: tuple[Graph], carries: int, xs: int, length: Size, reverse: bool
) -> Tensors:
    sequences = [x[::-1] if reverse else x for x in given[carries : carries + xs]]

    def step(turn: Any, going: Any, *carried: Any) -> list[Any]:
        rows = [backend.gather(x, backend.shaped(turn, (), backend.int_dtype)) for x in sequences]
        inputs = _like(backend, carried, given[:carries]) + rows + given[carries + xs :]
        return [going, *_unwrapped(emit(backend, bodies[0], inputs))]

    types = bodies[0].outputs[carries:]
    if same(length, 0):
        return given[:carries] + [backend.full(shape=(0, *y.shape), value=0, dtype=y.dtype) for y in types]
    turns, going = backend.value_of(length).unwrap_spox(), backend.onnx.const([True])
    results = backend.onnx.loop(turns, going, _unwrapped(given[:carries]), body=step)
    ys = [backend.shaped(value, (length, *y.shape), y.dtype) for value, y in zip(results[carries:], types, strict=True)]
    return _like(backend, results[:carries], given[:carries]) + [y[::-1] if reverse else y for y in ys]


_CONTROL: dict[object, Any] = {COND: _cond, WHILE: _while_loop, SCAN: _scan}
