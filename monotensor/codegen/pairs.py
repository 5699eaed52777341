"""Takes the last complex values out of a graph: those that only pass in, out, or through control flow."""

from dataclasses import replace

import numpy as np

from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import part_dtype
from monotensor.tensors.graph import Graph, Node


def in_pairs(graph: Graph) -> Graph:
    """The graph with each complex value as real pairs along a last axis, which are the same bytes."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        operands, changed = tuple(new[x] for x in node.operands), node
        if node.op in (Backend.view_as_real, Backend.view_as_complex):
            (changed,) = operands
        elif node.dtype.kind == "c":
            kind = {"shape": (*node.shape, 2), "dtype": part_dtype(node.dtype)}
            data = None if node.data is None else np.stack([node.data.real, node.data.imag], -1)
            changed = Node(
                node.op, operands, {**node.attributes, **kind}, (*node.shape, 2), part_dtype(node.dtype), data
            )
        elif bodies := tuple(map(in_pairs, node.attributes.get("bodies", ()))):
            changed = replace(node, operands=operands, attributes={**node.attributes, "bodies": bodies})
        elif operands != node.operands:
            changed = replace(node, operands=operands)
        new[node] = changed
    return Graph(tuple(new[x] for x in graph.inputs), tuple(new[x] for x in graph.outputs))
