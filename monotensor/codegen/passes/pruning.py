"""Drops what control flow computes, carries or is given in vain. Differentiation leaves much of that behind."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from monotensor.tensors.backend import Backend
from monotensor.tensors.control import COND, SCAN, WHILE
from monotensor.tensors.graph import PROJECT, Graph, Node
from monotensor.tensors.ops import Control


class _Pruned(NamedTuple):
    """A node that has only some of its operands, and the numbers that its results had."""

    node: Node
    results: list[int]


def _only(nodes: Sequence[Node], numbers: Iterable[int]) -> tuple[Node, ...]:
    return tuple(nodes[number] for number in numbers)


def _pruned(node: Node, wanted: set[int]) -> _Pruned:
    first, carries = int(node.op is COND), node.attributes.get("carries", 0)  # a predicate is no input of a body
    wanted = wanted | {0} if node.op is WHILE else wanted
    while True:  # a carry that a step reads must be computed by the step before
        results = sorted(wanted)
        bodies = [_without_waste(Graph(x.inputs, _only(x.outputs, results))) for x in node.attributes["bodies"]]
        read = {at for body in bodies for at, x in enumerate(body.inputs) if body.users[x] or x in body.outputs}
        carried = {at for at in read | wanted if at < carries}
        if carried <= wanted:
            break
        wanted = wanted | carried
    inputs = sorted(read | carried)
    attributes = {**node.attributes, "bodies": tuple(Graph(_only(x.inputs, inputs), x.outputs) for x in bodies)}
    if node.op is not COND:
        attributes["carries"] = len(carried)
    if node.op is SCAN:
        attributes["xs"] = sum(carries <= at < carries + attributes["xs"] for at in inputs)
    operands = (*node.operands[:first], *_only(node.operands[first:], inputs))
    return _Pruned(replace(node, operands=operands, attributes=attributes), results)


def _without_waste(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    needed, pruned = set(graph.outputs), dict[Node, _Pruned]()
    for node in (node for node in reversed(graph.nodes) if node in needed):
        if isinstance(node.op, Control):
            pruned[node] = _pruned(node, {user.attributes["index"] for user in graph.users[node] if user in needed})
        needed.update(pruned[node].node.operands if node in pruned else node.operands)
    new = {node: node for node in graph.inputs}
    for old in (node for node in graph.nodes if node in needed and node not in new):
        node = pruned[old].node if old in pruned else old
        if node.op is PROJECT:
            index = pruned[node.operands[0]].results.index(node.attributes["index"])
            node = replace(node, attributes={**node.attributes, "index": index})
        new[old] = replace(node, operands=tuple(new[x] for x in node.operands)) if node.operands else node
    return Graph(graph.inputs, tuple(new[node] for node in graph.outputs))


def prune_control_flow(graph: Graph, evaluator: Backend) -> Graph:
    return _without_waste(graph)
