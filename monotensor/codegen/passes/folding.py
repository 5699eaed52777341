"""Computes ahead of time what depends on no input."""

from functools import partial

from monotensor.codegen.kernels.views import COPY, PACK, is_constant, is_static, viewed
from monotensor.codegen.passes.quantized import is_weight, keep_weights_narrow
from monotensor.codegen.passes.rewrite import Rewriter, Rule, rewrite, with_bodies
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import CONSTANT, Graph, Node
from monotensor.tensors.ops import Control, View
from monotensor.tensors.symbolic import product
from monotensor.tensors.tensor import AnyTensor

_GROWTH = 4  # how much larger than its ingredients a value that is made from weights may be, and still be stored


def fold_constants(graph: Graph, evaluator: Backend) -> Graph:
    return rewrite(graph, evaluator, folding(graph))


def folding(graph: Graph) -> Rule:
    sizes = [node.data.size for each in with_bodies(graph) for node in each.nodes if node.data is not None]
    return partial(_fold, largest=max(sizes, default=0))


def _fold(t: Rewriter, node: Node, largest: int) -> AnyTensor | None:
    if is_weight(node):
        return None
    if (narrow := keep_weights_narrow(t, node)) is not None:
        return narrow
    # A view stays one, so that weights which are seen in several ways are stored once.
    if not node.operands or isinstance(node.op, View | Control) or not all(map(is_constant, node.operands)):
        return None
    sources = [viewed(operand) for operand in node.operands]
    weights = any(source.op in (CONSTANT, Backend.dequantize) for source in sources)
    held = sum(1 if source.op is Backend.full else int(product(source.shape)) for source in sources)
    # What is much larger than its ingredients, such as a mask made from ranges, is cheaper to compute than to store.
    room = max(_GROWTH * held, largest) if weights else held
    if not is_static(node) or (int(product(node.shape)) > room and node.op not in (PACK, COPY)):
        return None
    result = t.values(node)
    if result.size == 1 and not weights and node.dtype.kind != "c" and (result == result).all():
        return t.full(shape=node.shape, value=result.item(), dtype=node.dtype)
    return t.from_numpy(result)
