"""Cuts long sums with few results into parts, which threads can share and whose operands stay in cache.

The parts depend only on the sizes, so the number of threads still changes no bit.
"""

from collections.abc import Callable
from functools import partial

from monotensor.codegen.kernels.views import is_constant, stride_of, viewed
from monotensor.codegen.passes.rewrite import Plan, Rewriter, rewrite, with_bodies
from monotensor.codegen.passes.simplify import tidy
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import INPUT, Graph, Node
from monotensor.tensors.ops import Reduction, Search
from monotensor.tensors.symbolic import Size, at_most, ceil_div, product, same
from monotensor.tensors.tensor import AnyTensor

_SHORTEST_DEPTH = 192  # of a part of a product: storing its sums and adding them up then costs under 2%
_MOST_PARTS = 64
_PART_ELEMENTS = 16384  # of a reduction: about what repays a thread
_FEW_TASKS = 4  # up to here, the results of a reduction alone do not keep threads busy
_COLUMNS = 128  # that one task of a reduction takes
_LANES = 16


def depth_parts(count: Size, each: Size, rows: Size, columns: Size) -> Size:
    """Into how many parts to cut a depth of `count` runs of `each` steps. Their sums take little memory."""

    def fits(steps: Size) -> bool:
        return at_most(_SHORTEST_DEPTH, steps) and at_most(4 * rows * columns, steps * (rows + columns))

    if not isinstance(count, int):
        return count if fits(each) else 1
    return max(n for n in range(1, _MOST_PARTS + 1) if n == 1 or (count % n == 0 and fits(count // n * each)))


def deep_product(left: AnyTensor, right: AnyTensor, parts: Size) -> AnyTensor:
    """`left.mT @ right`, in parts."""
    if same(parts, 1):
        return left.mT @ right
    left, right = (x.reshape(*x.shape[:-2], parts, x.shape[-2] // parts, x.shape[-1]) for x in (left, right))
    return (left.mT @ right).sum(-3)


def _used_lanes(columns: Size) -> float:
    return columns / int(ceil_div(columns, _LANES) * _LANES) if isinstance(columns, int) else 1


def _weight_gradient(node: Node, turned: bool, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    """`aᵀ b` or its transpose, `bᵀ a`, whichever lies as its user wants; unless that would leave lanes empty."""
    a, b = new(node.operands[0]).T, new(node.operands[1])
    swapped = turned and _used_lanes(a.shape[1]) >= 0.9 * _used_lanes(b.shape[1])
    parts = depth_parts(a.shape[0], 1, a.shape[1], b.shape[1])
    result = deep_product(b, a, parts) if swapped else deep_product(a, b, parts)
    return result if swapped == turned else result.T


def _in_parts(node: Node, x: AnyTensor, t: Rewriter, may_cut: bool) -> AnyTensor | None:
    """`may_cut` says that the operand is stored in any case, and so may be read by two kernels."""
    axes = node.attributes["axes"]
    outer, length = product(x.shape[: axes[0]]), product(x.shape[axes[0] : axes[-1] + 1])
    columns = product(x.shape[axes[-1] + 1 :])
    if not isinstance(columns, int) or not at_most(outer * ceil_div(columns, _COLUMNS), _FEW_TASKS):
        return None
    steps, x = max(_PART_ELEMENTS // min(columns, _COLUMNS), 1), x.reshape(outer, length, columns)
    if at_most(length, 2 * steps - 1):
        return None

    def folded(part: AnyTensor, count: Size, each: Size) -> AnyTensor:
        partial_results = t.apply(node.op, part.reshape(outer, count, each, columns), axes=(2,))
        return t.apply(node.op, partial_results, axes=(1,)).reshape(node.shape)

    if isinstance(length, int):
        even = [n for n in range(2, min(length // steps, 4 * _MOST_PARTS) + 1) if length % n == 0]
        if even:
            return folded(x, even[-1], length // even[-1])
    elif node.op in (Backend.sum, Backend.prod):
        each = product(node.operands[0].shape[axes[0] + 1 : axes[-1] + 1])
        if at_most(steps // 4, each):
            return folded(x, node.operands[0].shape[axes[0]], each)
    if not may_cut or node.op is not Backend.sum or (not isinstance(length, int) and columns > 1):
        return None
    whole = length // steps * steps
    rest = t.strided_slice(x, starts=(0, whole, 0), steps=(1, 1, 1), shape=(outer, length - whole, columns))
    most = t.strided_slice(x, starts=(0, 0, 0), steps=(1, 1, 1), shape=(outer, whole, columns))
    return folded(most, length // steps, steps) + rest.sum(1).reshape(node.shape)


def _split_reduction(node: Node, may_cut: bool, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    parts = _in_parts(node, new(node.operands[0]), t, may_cut)
    return new(node) if parts is None else parts


def split_sums(graph: Graph, evaluator: Backend) -> Graph:
    planned: dict[Node, Plan] = {}
    for each, node in ((body, x) for body in with_bodies(graph) for x in body.nodes):
        users = each.users[node]
        if node.op is Backend.matmul and len(node.shape) == 2 and not any(map(is_constant, node.operands)):
            if same(stride_of(node.operands[0], 0), 1) and same(stride_of(node.operands[1], 1), 1):
                turned = len(users) == 1 and users[0].op is Backend.permute and node not in each.outputs
                planned[users[0] if turned else node] = partial(_weight_gradient, node, turned)
        elif isinstance(node.op, Reduction) and not isinstance(node.op, Search) and node.op is not Backend.peak:
            (x,), axes = node.operands, node.attributes["axes"]
            along_rows = same(product(x.shape[axes[-1] + 1 :]), 1)
            # Rows that are read again, as a softmax's are, share one kernel with their sums.
            alone = not along_rows or (same(product(node.shape), 1) and not _is_spread(each, node))
            if alone and not at_most(product(x.shape), 2 * _PART_ELEMENTS - 1):
                planned[node] = partial(_split_reduction, node, viewed(x).op is INPUT or len(each.users[x]) > 1)
    return rewrite(graph, evaluator, tidy, planned=planned) if planned else graph


def _is_spread(graph: Graph, node: Node) -> bool:
    """Whether a single number comes to be combined with as many elements as it was made from."""
    pending, size = [node], product(node.operands[0].shape)
    for each in pending:
        for user in graph.users[each]:
            if same(product(user.shape), size):
                return True
            if same(product(user.shape), 1) and user not in pending:
                pending.append(user)
    return False
