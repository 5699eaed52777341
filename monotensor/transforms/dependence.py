"""Follows marks, such as "has a gradient" or "differs by example", through the bodies of control flow."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any, TypeAlias, TypeVar

from monotensor.tensors.control import COND, WHILE
from monotensor.tensors.graph import PROJECT, Graph, Node
from monotensor.tensors.ops import Control
from monotensor.transforms.custom import CUSTOM

Mark = TypeVar("Mark", bool, int)  # an integer is a set of marks, one for each bit
Flags: TypeAlias = list[bool]
Passes: TypeAlias = Callable[[Node], bool]  # whether a node takes the marks of its operands


def union(marks: Iterable[Any]) -> Any:
    return reduce(or_, marks, False)


def _outputs(graph: Graph, inputs: list[Mark], passes: Passes) -> list[Mark]:
    marked: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes[len(graph.inputs) :]:
        operands = [marked[x] for x in node.operands]
        if isinstance(node.op, Control):
            marked[node] = reached(node.op, operands, node.attributes, passes)[1]
        else:
            marked[node] = passes(node) and (
                operands[0][node.attributes["index"]] if node.op is PROJECT else union(operands)
            )
    return [marked[node] for node in graph.outputs]


def reached(
    op: Control, operands: list[Mark], attributes: Mapping[str, Any], passes: Passes
) -> tuple[list[Mark], list[Mark]]:
    """The operands' marks, where a carry has all that it gains at any step; and the results' marks."""
    bodies, carries = attributes["bodies"], attributes.get("carries", 0)
    if op is CUSTOM:  # its rule may say anything of its results
        written, flow = attributes["written"], _outputs(bodies[0], operands, passes)
        return operands, flow[:written] + [union(operands)] * (len(flow) - written)
    while True:
        each = [_outputs(body, operands[op is COND :], passes) for body in bodies]
        deciding: Any = op in (COND, WHILE) and operands[0]  # a predicate marks all that it chooses between
        results: list[Mark] = [deciding | union(marks) for marks in zip(*each, strict=True)]
        widened = [a | b for a, b in zip(operands[:carries], results, strict=False)] + operands[carries:]
        if widened == operands:
            return operands, operands[:carries] + results[carries:]
        operands = widened
