"""The one rewrite driver. Replaying a graph through it also drops dead code and merges common subexpressions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

from monotensor.codegen.kernels.views import is_constant
from monotensor.runtime.errors import BoundsError
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import SCAN, WHILE
from monotensor.tensors.graph import Graph, Node, evaluate, in_order
from monotensor.tensors.ops import Control
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.tracer import Tracer, identity

# A rule sees a node whose operands are rewritten already. It writes a replacement in tensor code, or gives None.
Rule: TypeAlias = Callable[["Rewriter", Node], AnyTensor | None]
# A plan writes the replacement for one node, given the way to look up what that node and earlier ones have become.
Plan: TypeAlias = Callable[["Rewriter", Callable[[Node], AnyTensor]], AnyTensor]


class Rewriter(Tracer):
    """A tracer that offers each node to some rules in turn, including the nodes that the rules themselves make."""

    def __init__(self, base: Backend, rules: tuple[Rule, ...], planned: Mapping[Node, Plan]) -> None:
        super().__init__(base)
        self._rules, self._planned = rules, planned
        self._around: list[Node] = []  # the control-flow nodes whose bodies are in hand
        self._replaced: dict[object, tuple[Node, AnyTensor]] = {}  # the node keeps its array, and so its key, alive

    def record(self, node: Node) -> AnyTensor:
        key = identity(node)
        if key not in self._replaced:
            try:
                better = next((x for rule in self._rules if (x := rule(self, node)) is not None), None)
            except BoundsError:
                if not self._around:
                    raise
                better = None  # the body may never run, so a constant index fails only when it does
            assert better is None or (better.dtype, better.ndim) == (node.dtype, len(node.shape)), f"{node}: {better}"
            self._replaced[key] = node, self.tensor(node) if better is None else better
        return self._replaced[key][1]

    def operands(self, node: Node) -> list[AnyTensor]:
        return [self.tensor(operand) for operand in node.operands]

    @property
    def in_loop(self) -> bool:
        return any(node.op in (SCAN, WHILE) for node in self._around)

    def values(self, constant: Node) -> NDArray[Any]:
        """Those of a node that depends on no input."""
        values: dict[Node, AnyTensor] = {}
        for step in in_order([constant]):
            values[step] = evaluate(step, self.base, *[values[operand] for operand in step.operands])
        return self.base.to_numpy(values[constant])

    def replay(self, graph: Graph, known: Mapping[Node, Node]) -> Graph:
        """The graph under the rules, with some of its inputs replaced."""
        new = {node: node for node in graph.inputs} | dict(known)
        for node in graph.nodes:
            if node not in new:
                operands = tuple([new[operand] for operand in node.operands])
                copy = node if operands == node.operands else replace(node, operands=operands)
                new[node] = self.record(self._with_bodies(copy) if isinstance(node.op, Control) else copy).native
                if node in self._planned:
                    new[node] = self._planned[node](self, lambda old: self.tensor(new[old])).native
        return Graph(graph.inputs, tuple(new[node] for node in graph.outputs))

    def _with_bodies(self, node: Node) -> Node:
        """Rewrite a node's bodies. The constants that they capture move inside, where they can be folded."""
        assert isinstance(node.op, Control)
        first = node.op.captures_from(**node.attributes)
        captured = dict(enumerate(node.operands[first:], first - len(node.operands)))  # numbered from the end
        self._around.append(node)
        bodies = [
            self.replay(body, {body.inputs[at]: x for at, x in captured.items() if is_constant(x)})
            for body in node.attributes["bodies"]
        ]
        self._around.pop()
        used = [at for at in captured if any(b.users[b.inputs[at]] or b.inputs[at] in b.outputs for b in bodies)]
        kept = [(*b.inputs[: len(b.inputs) - len(captured)], *[b.inputs[at] for at in used]) for b in bodies]
        attributes = {**node.attributes, "bodies": tuple(map(Graph, kept, [body.outputs for body in bodies]))}
        return replace(node, operands=(*node.operands[:first], *[captured[at] for at in used]), attributes=attributes)


def rewrite(graph: Graph, base: Backend, *rules: Rule, planned: Mapping[Node, Plan] | None = None) -> Graph:
    """Replay a graph under rules. A change that had to be worked out from the whole graph is `planned` by node."""
    rewriter = Rewriter(base, rules, dict(planned or {}))
    with rewriter.active():
        rewritten = rewriter.replay(graph, {})
    rewriter.release()
    return rewritten


def with_bodies(graph: Graph) -> Iterator[Graph]:
    """A graph, and every control-flow body inside it."""
    yield graph
    for node in graph.nodes:
        for body in node.attributes.get("bodies", ()):
            yield from with_bodies(body)


def has(graph: Graph, *ops: object) -> bool:
    return any(node.op in ops for each in with_bodies(graph) for node in each.nodes)
