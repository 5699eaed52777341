"""Lets a program update part of a `State` in place before it is sure to succeed, as a cache that is read again needs.

The part is saved first, and put back if a kernel fails. An index that is out of range is replaced in the same way by
the kernel that saves, the one that updates and the one that puts back.
"""

from dataclasses import replace

from monotensor.codegen.kernels.groups import UPDATES
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import int64
from monotensor.tensors.graph import INPUT, Graph, Node


def updates_between(old: Node, new: Node) -> list[Node]:
    """The updates that make one node of another, the latest first; none if anything else happens on the way."""
    chain = []
    while new.op in UPDATES:
        chain.append(new)
        new = new.operands[0]
    return chain if new is old else []


def saved(update: Node) -> tuple[Node, ...]:
    """What undoing an update takes: the elements that it overwrites, and its indices."""
    whole, part, *indices = update.operands
    if update.op is Backend.scatter:
        return Node(Backend.gather, (whole, *indices), {}, part.shape, part.dtype), *indices
    attributes = {**update.attributes, "shape": part.shape}
    return Node(Backend.dynamic_slice, (whole, *indices), attributes, part.shape, part.dtype), *indices


def undoing(update: Node) -> Graph:
    """From an update's result and what was `saved`, the value before."""
    inputs = tuple(Node(INPUT, (), {}, x.shape, x.dtype) for x in update.operands)
    attributes = {"combine": "set"} if update.op is Backend.scatter else update.attributes
    return Graph(inputs, (replace(update, operands=inputs, attributes=attributes),))


def early_check(scatter: Node) -> Node:
    """A node that fails if a scatter by one index would, and needs only the index."""
    whole, _, index = scatter.operands
    places = Node(Backend.iota, (), {"size": whole.shape[0]}, whole.shape[:1], int64)
    return Node(Backend.gather, (places, index), {}, index.shape, int64)
