"""Computes ahead of time what depends on no input."""

from functools import partial

from monotensor.codegen.kernels.views import PACK, viewed
from monotensor.codegen.passes.rewrite import Rewriter, rewrite
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import CONSTANT, Graph, Node, evaluate, in_order
from monotensor.tensors.ops import View
from monotensor.tensors.symbolic import Symbolic, product
from monotensor.tensors.tensor import AnyTensor


def fold_constants(graph: Graph, evaluator: Backend) -> Graph:
    largest = max((node.data.size for node in graph.nodes if node.data is not None), default=0)
    return rewrite(graph, evaluator, partial(_fold, largest=largest))


def _is_static(node: Node) -> bool:
    parts = [x for value in node.attributes.values() for x in (value if isinstance(value, tuple) else (value,))]
    return not any(isinstance(part, Symbolic) for part in (*node.shape, *parts))


def is_constant(node: Node) -> bool:
    """Whether this is a weight or a literal, or a view of one."""
    return viewed(node).op in (CONSTANT, Backend.full, Backend.iota) and all(map(_is_static, in_order([node])))


def _fold(t: Rewriter, node: Node, largest: int) -> AnyTensor | None:
    # A view stays one, so that weights which are seen in several ways are stored once.
    if not node.operands or isinstance(node.op, View) or not all(map(is_constant, node.operands)):
        return None
    sources = [viewed(operand) for operand in node.operands]
    weights = any(source.op is CONSTANT for source in sources)
    held = sum(1 if source.op is Backend.full else int(product(source.shape)) for source in sources)
    # What is much larger than its ingredients, such as a mask made from ranges, is cheaper to compute than to store.
    if not _is_static(node) or (int(product(node.shape)) > max(held, largest * weights) and node.op is not PACK):
        return None
    values: dict[Node, AnyTensor] = {}
    for step in in_order([node]):
        values[step] = evaluate(step, t.base, *[values[operand] for operand in step.operands])
    result = t.base.to_numpy(values[node])
    if result.size == 1 and not weights and (result == result).all():
        return t.full(shape=node.shape, value=result.item(), dtype=node.dtype)
    return t.from_numpy(result)
