"""An imported graph, checked and in order, and the way to run it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias, final

import monotensor as mt
from monotensor.io.onnx.registry import Operator
from monotensor.io.onnx.sizes import on_sizes
from monotensor.io.onnx.values import Known, UnknownValueError, Value, as_tensor, eagerly, is_constant
from monotensor.nn.quantized import QuantizedWeight
from monotensor.runtime.errors import Error, FormatError
from monotensor.tensors.state import State

Scope: TypeAlias = Mapping[str, "Value | State"]
Meaning: TypeAlias = Callable[[Sequence[Value], Mapping[str, Any], int], list[Value]]

_FEW_ELEMENTS = 4096  # constants up to this size are folded here, where a shape may need them; the compiler does more


@final
@dataclass(frozen=True, eq=False)
class Node:
    label: str
    meaning: Meaning
    inputs: tuple[str, ...]  # an empty name is an input or an output that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @cached_property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @cached_property
    def weight_axis(self) -> int | None:
        """If its second input is what it multiplies the first by, the axis along which that has its outputs."""
        axes = {"MatMul": 1, "Gemm": 1 - self.attributes.get("transB", 0), "Conv": 0}
        return axes.get(self.name) if len(self.inputs) > 1 else None

    @property
    def name(self) -> str:
        return self.meaning.name if isinstance(self.meaning, Operator) else ""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and what its subgraphs take from outside."""
        return *filter(None, self.inputs), *[name for graph in self.subgraphs.values() for name in graph.captured]


@final
@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[str, Known | State]
    nodes: tuple[Node, ...]

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def captured(self) -> tuple[str, ...]:
        used = [*[name for node in self.nodes for name in node.reads], *self.outputs]
        own = {*self.inputs, *self.constants, *self.producers}
        return tuple(dict.fromkeys(name for name in used if name not in own))

    @cached_property
    def _last_readers(self) -> dict[str, Node]:
        readers = {name: node for node in self.nodes for name in node.reads}
        return {name: node for name, node in readers.items() if name in self.producers and name not in self.outputs}

    def with_subgraphs(self) -> Iterator[Graph]:
        yield self
        for node in self.nodes:
            for graph in node.subgraphs.values():
                yield from graph.with_subgraphs()

    def run(self, outer: Scope, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) != len(self.inputs):
            raise FormatError(f"its body takes {len(self.inputs)} values, but is given {len(arguments)}")
        values: dict[str, Value | State] = {
            "": None,
            **self.constants,
            **dict(zip(self.inputs, arguments, strict=True)),
        }
        scope = ChainMap(values, outer) if self.captured else values  # type: ignore[arg-type]
        for node in self.nodes:
            try:
                results = _evaluate(node, scope)
            except Error as error:
                error.message = f"{node.label}: {error.message}"
                if isinstance(error, UnknownValueError):
                    error.sources = self._origins(node, error.sources, scope)
                raise
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise FormatError(f"{node.label} has inputs or attributes that do not fit it: {error}") from error
            if any(node.outputs[len(results) :]):
                raise FormatError(f"{node.label} has {len(node.outputs)} outputs, but gives only {len(results)}")
            values.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
            for name in node.reads:
                if self._last_readers.get(name) is node and not isinstance(values.get(name), Known):
                    values.pop(name, None)
        return [_read(scope, name) for name in self.outputs]

    def _origins(self, node: Node, sources: set[str | int], scope: Scope) -> set[str | int]:
        """Where some values of a node come from: the graph's inputs by position, and what it captures by name."""
        pending = [node.inputs[each] if isinstance(each, int) else each for each in sources]
        seen: set[str] = set()
        while pending:
            name = pending.pop()
            if name not in seen and not isinstance(scope.get(name), Known | State | QuantizedWeight):
                seen.add(name)
                pending += self.producers[name].reads if name in self.producers else ()
        return {*[at for at, name in enumerate(self.inputs) if name in seen], *seen.intersection(self.captured)}


@final
@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph, closed over the scope of its node."""

    graph: Graph
    scope: Scope

    @property
    def outputs(self) -> int:
        return len(self.graph.outputs)

    def __call__(self, arguments: Sequence[Value]) -> list[Value]:
        return self.graph.run(self.scope, arguments)


def _read(scope: Scope, name: str) -> Value:
    value = scope[name]
    return value.value if isinstance(value, State | QuantizedWeight) else value


def _evaluate(node: Node, scope: Scope) -> list[Value]:
    inputs = [_read(scope, name) for name in node.inputs]
    if node.weight_axis is not None and isinstance(weight := scope[node.inputs[1]], QuantizedWeight):
        inputs[0] = inputs[0] if node.attributes.get("transA") else weight.meets(as_tensor(inputs[0]))
    attributes = {**node.attributes, **{name: Body(graph, scope) for name, graph in node.subgraphs.items()}}

    def compute(values: Sequence[Value]) -> list[Value]:
        return node.meaning(values, attributes, len(node.outputs))

    # A weight stays in its bytes, however small it is.
    is_weight = node.name == "DequantizeLinear" and len(getattr(inputs[0], "shape", ())) > 1
    if not isinstance(node.meaning, Operator) or node.meaning.random or is_weight:
        return compute(inputs)
    sources = [scope[name] for name in node.reads]
    if all(isinstance(each, Known) and each.array.size <= _FEW_ELEMENTS for each in sources):
        if all(map(is_constant, inputs)):
            known = None if node.subgraphs else _folded(compute, inputs)
        else:
            known = on_sizes(node.meaning.name, inputs, attributes, partial(_folded, compute))
        if known is not None:
            return known
    return compute(inputs)


def _folded(compute: Callable[[Sequence[Value]], list[Value]], inputs: Sequence[Value]) -> list[Value] | None:
    """The results, computed at once whatever is being traced, unless they are too large to be shapes."""
    with eagerly():
        results = compute(inputs)
    tensors = [x for x in results if isinstance(x, mt.Tensor)]
    if any(isinstance(x, list) for x in results) or any(int(x.size) > _FEW_ELEMENTS for x in tensors):
        return None
    return [Known.of(x.numpy()) if isinstance(x, mt.Tensor) else x for x in results]
