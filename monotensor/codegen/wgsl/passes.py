"""The graph passes for a GPU, in order."""

from functools import partial

from monotensor.codegen.kernels.narrow import encoded
from monotensor.codegen.kernels.views import COPY, PADDED, is_constant, stride_of, viewed
from monotensor.codegen.passes.convolutions import fold_scales, lower_convolutions
from monotensor.codegen.passes.folding import fold_constants, folding
from monotensor.codegen.passes.hoisting import hoist_products
from monotensor.codegen.passes.narrowing import narrow
from monotensor.codegen.passes.products import merge_siblings
from monotensor.codegen.passes.pruning import prune_control_flow
from monotensor.codegen.passes.recovery import recover
from monotensor.codegen.passes.rewrite import Rewriter, rewrite
from monotensor.codegen.passes.simplify import WINDOWED, expand, tidy
from monotensor.codegen.wgsl.scatter import order_scatters
from monotensor.codegen.wgsl.target import PORTABLE
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.ops import Elementwise, Reduction, Search, View
from monotensor.tensors.symbolic import product, same
from monotensor.tensors.tensor import AnyTensor

_MOST_INDICES = PORTABLE.bindings - 2  # beside the values that are read, and the result


def _expand(t: Rewriter, node: Node) -> AnyTensor | None:
    """Of the composed operations, only these have a schedule here. A Fourier transform becomes matrix products."""
    op = node.op
    # One query would leave one workgroup to read all its keys. Reductions share them out, but they read
    # every key, so they do not suit a cache that is filled up to a length from data.
    if op is Backend.attention and not (same(node.shape[-2], 1) and viewed(node.operands[4]).op is Backend.full):
        return expand(t, node)
    if op.definition is None or op in (*WINDOWED, COPY, Backend.dequantize) or isinstance(op, Search):
        return None
    return op.definition(t, *t.operands(node), **node.attributes)


def _simplify(graph: Graph, evaluator: Backend) -> Graph:
    return rewrite(graph, evaluator, tidy, _expand)


def _weighted_mean(t: Rewriter, node: Node) -> AnyTensor | None:
    """sum(x * w) / f(sum(w))  ->  the same with w broadcast to x, so that both sums are one kernel."""
    if node.op is not Backend.divide:
        return None
    (above, below), steps = node.operands, list[Node]()
    while isinstance(below.op, Elementwise) and all(x.op is Backend.full for x in below.operands[1:]):
        steps, below = [below, *steps], below.operands[0]
    total, count = (x.operands[0] if x.op is Backend.reshape else x for x in (above, below))
    if not (total.op is count.op is Backend.sum and total.attributes == count.attributes):
        return None
    (terms,), (weights,) = total.operands, count.operands
    kept = [size for axis, size in enumerate(count.shape) if axis not in count.attributes["axes"]]
    lined_up = same(below.shape, count.shape if above is total else tuple(kept)) and len(below.shape) == len(
        above.shape
    )
    if weights not in terms.operands or not isinstance(terms.op, Elementwise) or same(weights.shape, terms.shape):
        return None
    if not lined_up or not same(node.shape, above.shape) or len(weights.shape) != len(terms.shape):
        return None
    divisor = t.sum(t.tensor(weights).broadcast_to(terms.shape), **count.attributes).reshape(above.shape)
    for step in steps:
        divisor = t.apply(step.op, divisor, *t.operands(step)[1:], **step.attributes)
    return t.apply(COPY, t.divide(t.tensor(above), divisor))


def _fewer_indices(t: Rewriter, node: Node) -> AnyTensor | None:
    """x[i, j, k, l, m]  ->  x.flatten(0, 3)[places[i, j, k, l], m], since each index takes a binding."""
    if node.op not in (Backend.gather, Backend.scatter):
        return None
    (x, *others), first = t.operands(node), int(node.op is Backend.scatter)
    values, indices = others[:first], others[first:]
    if sum(viewed(index.native).op is not Backend.iota for index in indices) <= _MOST_INDICES:
        return None
    table, rest = x.shape[:_MOST_INDICES], x.shape[_MOST_INDICES:]
    places = t.gather(t.iota(size=product(table)).reshape(table), *indices[:_MOST_INDICES])
    flat = x.reshape(product(table), *rest)
    return t.apply(node.op, flat, *values, places, *indices[_MOST_INDICES:], **node.attributes).reshape(node.shape)


def _plain_weights(t: Rewriter, node: Node) -> AnyTensor | None:
    """A product reads a weight where it lies, by rows or by columns, unless that takes divisions."""
    if node.op is Backend.matmul and is_constant(right := node.operands[1]) and encoded(right) is right:
        strides = [stride_of(right, axis) for axis in (-2, -1) if not same(right.shape[axis], 1)]
        if any(same(stride, -1) for stride in strides) and right.op is not Backend.full:
            return t.matmul(t.tensor(node.operands[0]), t.apply(COPY, t.tensor(right)))
    return None


def _checks_indices(node: Node) -> bool:
    """Whether a kernel that computes this node may look up indices, which in a margin could be anything."""
    pending, seen = [node], {node}
    while pending:
        if (each := pending.pop()).op in (Backend.gather, Backend.dynamic_slice):
            return True
        if isinstance(each.op, View | Elementwise | Reduction):
            pending += [x for x in each.operands if x not in seen]
            seen.update(each.operands)
    return False


def _virtual_padding(t: Rewriter, node: Node) -> AnyTensor | None:
    """A test in the load costs a GPU less than the dispatches that would fill the margins."""
    if node.op is not Backend.pad:
        return None
    (x,) = t.operands(node)
    # An index that is a view of a range is taken to be known, which in a margin it is not.
    stored = viewed(x.native).op in (Backend.iota, Backend.full) or _checks_indices(x.native)
    return t.apply(PADDED, t.apply(COPY, x) if stored else x, **node.attributes)


PASSES = (
    prune_control_flow,
    recover,
    _simplify,
    order_scatters,
    lambda graph, evaluator: rewrite(graph, evaluator, _fewer_indices),
    fold_constants,
    fold_scales,
    partial(lower_convolutions, tiled=False),
    hoist_products,
    merge_siblings,
    partial(narrow, on_gpu=True),
    lambda graph, evaluator: rewrite(graph, evaluator, folding(graph), _plain_weights, _weighted_mean),
    lambda graph, evaluator: rewrite(graph, evaluator, _virtual_padding),  # last: other passes would take it for a view
)


def optimise(graph: Graph, evaluator: Backend) -> Graph:
    """An equivalent graph of the operations that have GPU kernels. `evaluator` computes whatever is constant."""
    for step in PASSES:
        graph = step(graph, evaluator)
    return graph
