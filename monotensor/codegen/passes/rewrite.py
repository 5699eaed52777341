"""The one rewrite driver. Replaying a graph through it also drops dead code and merges common subexpressions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.tracer import Tracer

# A rule sees a node whose operands are rewritten already. It writes a replacement in tensor code, or gives None.
Rule: TypeAlias = Callable[["Rewriter", Node], AnyTensor | None]
# A plan writes the replacement for one node, given the way to look up what earlier nodes have become.
Plan: TypeAlias = Callable[[Callable[[Node], AnyTensor]], AnyTensor]


class Rewriter(Tracer):
    """A tracer that offers each node to a rule, including the nodes that the rule itself makes."""

    def __init__(self, base: Backend, rule: Rule) -> None:
        super().__init__(base)
        self._rule = rule

    def record(self, node: Node) -> AnyTensor:
        better = self._rule(self, node)
        if better is None:
            return super().record(node)
        assert better.dtype == node.dtype and better.ndim == len(node.shape), f"{node} became {better}"
        return better

    def operands(self, node: Node) -> list[AnyTensor]:
        return [self.tensor(operand) for operand in node.operands]


def rewrite(
    graph: Graph, base: Backend, rule: Rule = lambda t, node: None, planned: Mapping[Node, Plan] | None = None
) -> Graph:
    """Replay a graph under a rule. A change that had to be worked out from the whole graph is `planned` by node."""
    rewriter = Rewriter(base, rule)
    new = {node: node for node in graph.inputs}
    with rewriter.active():
        for node in graph.nodes:
            if planned and node in planned:
                new[node] = planned[node](lambda old: rewriter.tensor(new[old])).native
            elif node not in new:
                operands = tuple([new[operand] for operand in node.operands])
                copy = node if operands == node.operands else replace(node, operands=operands)
                new[node] = rewriter.record(copy).native
    return Graph(graph.inputs, tuple(new[node] for node in graph.outputs))
