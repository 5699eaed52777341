"""The tensor graph: the first of the compiler's two IRs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from textwrap import indent
from typing import Any, final

from numpy.typing import NDArray

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, backend_for, setting
from monotensor.tensors.dtypes import DType
from monotensor.tensors.ops import AnyOp, Control, Op, Type
from monotensor.tensors.symbolic import Shape, Size, Symbolic, Variable, substitute
from monotensor.tensors.tensor import AnyTensor

_UNSHOWN = ("shape", "dtype", "bodies")


def _stated(op: AnyOp, /, *operands: AnyTensor, shape: Shape, dtype: DType, **_: Any) -> Type:
    return Type(shape, dtype)


INPUT = Op(_stated).named("input")  # an argument, or the value of a `State` when the call starts
CONSTANT = Op(_stated).named("constant")  # a weight; its values are the node's `data`
PROJECT = Op(_stated).named("project")  # result number `index` of a control-flow node


@final
@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value: an operation applied to earlier values."""

    op: AnyOp
    operands: tuple[Node, ...]
    attributes: Mapping[str, Any]
    shape: Shape
    dtype: DType
    data: NDArray[Any] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"

    def resized(self, sizes: Mapping[Variable, Size]) -> Node:
        """The node with some size variables replaced."""

        def change(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(change, value))
            if isinstance(value, Graph):
                return value.resized(sizes)
            return substitute(value, sizes) if isinstance(value, Symbolic) else value

        attributes = {name: change(value) for name, value in self.attributes.items()}
        return replace(self, attributes=attributes, shape=change(self.shape))


def in_order(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Every node that the roots depend on, each after its operands."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, ready = pending.pop()
        if ready:
            done[node] = None
        elif node not in done:
            pending += [(node, True), *[(operand, False) for operand in reversed(node.operands)]]
    return tuple(done)


@final
@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A function from input nodes to output nodes. What no output needs is not in it."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return in_order((*self.inputs, *self.outputs))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    @cached_property
    def names(self) -> dict[Node, str]:
        return {node: f"%{number}" for number, node in enumerate(self.nodes)}

    def resized(self, sizes: Mapping[Variable, Size]) -> Graph:
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = replace(node.resized(sizes), operands=tuple(new[operand] for operand in node.operands))
        return Graph(tuple(new[node] for node in self.inputs), tuple(new[node] for node in self.outputs))

    def count(self) -> Counter[str]:
        """How often each operation occurs."""
        return Counter(node.op.name for node in self.nodes)

    def __repr__(self) -> str:
        lines = []
        for node in self.nodes:
            shown = {name: value for name, value in node.attributes.items() if name not in _UNSHOWN}
            arguments = [*[self.names[x] for x in node.operands], *[f"{name}={x!r}" for name, x in shown.items()]]
            lines.append(f"{self.names[node]}: {node.type} = {node.op}({', '.join(arguments)})")
            lines += [indent(f"body:\n{indent(repr(body), '  ')}", "  ") for body in node.attributes.get("bodies", ())]
        return "\n".join([*lines, f"return {', '.join(self.names[node] for node in self.outputs)}"])

    def __reduce__(self) -> tuple[Any, ...]:
        # As a flat list, because pickle would recurse once for each node of a chain.
        place = {node: number for number, node in enumerate(self.nodes)}
        flat = [(replace(node, operands=()), [place[x] for x in node.operands]) for node in self.nodes]
        return _linked, (flat, [place[node] for node in self.inputs], [place[node] for node in self.outputs])


def _linked(flat: list[tuple[Node, list[int]]], inputs: list[int], outputs: list[int]) -> Graph:
    nodes: list[Node] = []
    for node, operands in flat:
        nodes.append(replace(node, operands=tuple(nodes[number] for number in operands)))
    return Graph(tuple(nodes[number] for number in inputs), tuple(nodes[number] for number in outputs))


def evaluate(node: Node, backend: Backend, *operands: AnyTensor) -> AnyTensor:
    """Carry out one node on a backend."""
    if node.data is not None:
        return backend.from_numpy(node.data)
    with setting(TRANSFORM, TRANSFORM.get() if backend is TRANSFORM.get() else None):
        if hasattr(Backend, node.op.name):
            result: AnyTensor = getattr(backend, node.op.name)(*operands, **node.attributes)
            return result
        return backend.apply(node.op, *operands, **node.attributes)


def replay(graph: Graph, *inputs: AnyTensor, wider: Mapping[DType, DType] | None = None) -> list[AnyTensor]:
    """Run a graph one operation at a time, on the backend of its inputs, with some dtypes replaced by `wider` ones."""
    pairs = [
        pair for node, x in zip(graph.inputs, inputs, strict=True) for pair in zip(node.shape, x.shape, strict=True)
    ]
    sizes = {size: given for size, given in pairs if isinstance(size, Variable)}
    return _replay(graph.resized(sizes), list(inputs), wider or {}, backend_for(inputs))


def run_body(graph: Graph, inputs: list[AnyTensor]) -> list[AnyTensor]:
    """Run the body of a control-flow node, whose sizes are those of the function that it stands in."""
    return _replay(graph, inputs, {}, backend_for(inputs))


def _replay(graph: Graph, inputs: list[AnyTensor], wider: Mapping[DType, DType], base: Backend) -> list[AnyTensor]:
    backend = TRANSFORM.get() or base
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    uses = Counter([*graph.outputs, *[operand for node in graph.nodes for operand in node.operands]])
    for node in graph.nodes:
        operands = [values[operand] for operand in node.operands]
        if isinstance(node.op, Control):
            values[node] = node.op.run(partial(_replay, wider=wider, base=base), operands, **node.attributes)
        elif node.op is PROJECT:
            values[node] = operands[0][node.attributes["index"]]
        else:
            step = node
            if node.op is Backend.bitcast:
                operands = [operands[0].astype(node.operands[0].dtype)]
            elif node.op is Backend.astype and node.dtype in wider and node.operands[0].dtype not in wider.values():
                step = replace(node, attributes={"dtype": wider[node.dtype]})
            value = values[node] if node.op is INPUT else evaluate(step, backend, *operands)
            values[node] = value.astype(wider.get(node.dtype, node.dtype))
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[node] for node in graph.outputs]
