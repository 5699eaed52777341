"""Lets the products around attention read and write their heads in place, so that no kernel only moves them."""

from collections.abc import Callable
from functools import partial

from monotensor.codegen.kernels.views import COPY
from monotensor.codegen.passes.rewrite import Plan, Rewriter, rewrite, with_bodies
from monotensor.codegen.passes.simplify import tidy
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.ops import Elementwise
from monotensor.tensors.tensor import AnyTensor


def _is_epilogue(graph: Graph, node: Node) -> bool:
    """Whether a node is a product, or can be computed in the kernel of one."""
    while isinstance(node.op, Elementwise) and len(graph.users[node.operands[0]]) == 1:
        node = node.operands[0]
    return node.op in (Backend.matmul, Backend.attention)


def _swaps_leading_axes(node: Node) -> bool:
    return node.op is Backend.permute and node.attributes["axes"][-1] == len(node.shape) - 1


def _stored_joined(joining: Node, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    axes = joining.attributes["axes"]
    return t.apply(COPY, new(joining.operands[0]).permute(axes)).permute([axes.index(at) for at in range(len(axes))])


def _scaled_first(scaled: Node, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    heads, scale = scaled.operands
    (split,) = heads.operands
    return (new(split.operands[0]) * new(scale)).reshape(split.shape).permute(heads.attributes["axes"])


def place_heads(graph: Graph, evaluator: Backend) -> Graph:
    """A result whose heads are then joined is stored joined, and queries are scaled before they are split."""
    planned: dict[Node, Plan] = {}
    for each, node in ((body, x) for body in with_bodies(graph) for x in body.nodes if _swaps_leading_axes(x)):
        (source,), users = node.operands, each.users[node]
        if _is_epilogue(each, source) and any(user.op is Backend.reshape for user in users):
            if any(len(each.users[x]) > 1 for x in (source, node, *users)):
                planned[source] = partial(_stored_joined, node)
        elif source.op is Backend.reshape and len(users) == 1 and users[0].op is Backend.multiply:
            whole, scale = source.operands[0], users[0].operands[1]
            if not scale.shape and len(each.users[whole]) == 1 and _is_epilogue(each, whole):
                planned[users[0]] = partial(_scaled_first, users[0])
    return rewrite(graph, evaluator, tidy, planned=planned) if planned else graph
