"""Follows a mark, such as "has a gradient" or "differs by example", through the bodies of control flow."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from monotensor.tensors.control import COND, WHILE
from monotensor.tensors.graph import PROJECT, Graph, Node
from monotensor.tensors.ops import Control
from monotensor.transforms.custom import CUSTOM

Flags: TypeAlias = list[bool]
Passes: TypeAlias = Callable[[Node], bool]  # whether a node takes the mark from its operands


def _outputs(graph: Graph, inputs: Flags, passes: Passes) -> Flags:
    marked: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes[len(graph.inputs) :]:
        operands = [marked[x] for x in node.operands]
        if isinstance(node.op, Control):
            marked[node] = reached(node.op, operands, node.attributes, passes)[1]
        elif node.op is PROJECT:
            marked[node] = operands[0][node.attributes["index"]]
        else:
            marked[node] = any(operands) and passes(node)
    return [marked[node] for node in graph.outputs]


def reached(op: Control, operands: Flags, attributes: Mapping[str, Any], passes: Passes) -> tuple[Flags, Flags]:
    """The marked operands, with every carry that becomes marked at some step, and the marked results."""
    bodies, carries = attributes["bodies"], attributes.get("carries", 0)
    if op is CUSTOM:  # its rule may say anything of its results
        written, flow = attributes["written"], _outputs(bodies[0], operands, passes)
        return operands, flow[:written] + [any(operands)] * (len(flow) - written)
    while True:
        each = [_outputs(body, operands[op is COND :], passes) for body in bodies]
        decided = op in (COND, WHILE) and operands[0]  # a marked predicate marks all that it chooses between
        results = [decided or any(flags) for flags in zip(*each, strict=True)]
        widened = [a or b for a, b in zip(operands[:carries], results, strict=False)] + operands[carries:]
        if widened == operands:
            return operands, operands[:carries] + results[carries:]
        operands = widened
