"""Replaces composed operations by their definitions, and removes the cases that schedules need not know of."""

from monotensor.codegen.kernels.spectra import Transform
from monotensor.codegen.kernels.views import COPY, stride_of
from monotensor.codegen.passes.rewrite import Rewriter, rewrite
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.graph import INPUT, Graph, Node
from monotensor.tensors.ops import Reduction, Search, View
from monotensor.tensors.symbolic import Size, at_most, product, same
from monotensor.tensors.tensor import AnyTensor

WIDEST_HEAD = 512  # the attention kernel keeps a few vectors of queries and of results on the stack
_PAIRING = (Backend.view_as_real, Backend.view_as_complex)  # each undoes the other
WINDOWED = (Backend.conv, Backend.correlate, Backend.pool, Backend.unpool)


def simplify(graph: Graph, evaluator: Backend) -> Graph:
    """Convolution and pooling stay whole, until the layout is chosen."""
    return rewrite(graph, evaluator, tidy, lambda t, x: None if x.op in WINDOWED else expand(t, x))


def expand(t: Rewriter, node: Node) -> AnyTensor | None:
    definition = node.op.definition
    if definition is None or node.op in (COPY, Backend.dequantize) or isinstance(node.op, Search) or _has_kernel(node):
        return None
    return definition(t, *t.operands(node), **node.attributes)


def tidy(t: Rewriter, node: Node) -> AnyTensor | None:
    op, operands = node.op, t.operands(node)
    if op in _PAIRING:
        return t.operands(node.operands[0])[0] if node.operands[0].op in _PAIRING else None
    if op not in (INPUT, Backend.full) and node.dtype.kind != "c" and same(product(node.shape), 0):
        return t.full(shape=node.shape, value=0, dtype=node.dtype)
    if isinstance(op, View):
        return _view(t, node)
    if isinstance(op, Reduction):
        return _reduction(t, node, op)
    if op is Backend.concat:
        parts = [x for x in operands if not same(x.size, 0)]
        if len(parts) == 1 or len(parts) < len(operands):
            return parts[0] if len(parts) == 1 else t.concat(*parts, **node.attributes)
    if op is Backend.pad and same(node.shape, operands[0].shape):
        return operands[0]
    if op is Backend.scatter:  # one value for each place that is written
        places = Backend.gather.infer(operands[0], *operands[2:]).shape
        if not same(operands[1].shape, places):
            return t.scatter(operands[0], operands[1].broadcast_to(places), *operands[2:], **node.attributes)
    if op is Backend.matmul and same(operands[0].shape[-1], 0):
        return t.full(shape=node.shape, value=0, dtype=node.dtype)
    column = op is Backend.matmul and same(node.shape[-1], 1) and kind_of(node.dtype) is Float
    if column and not same(stride_of(node.operands[0], -1), -1):  # it would fill one lane of a tile
        return (operands[0] * operands[1].mT).sum(-1, keepdims=True)
    return None


def _has_kernel(node: Node) -> bool:
    if node.op is Backend.fourier:
        return Transform.of(node).has_kernel
    if node.op is not Backend.attention:
        return False
    q, k, v, _, _ = node.operands
    widths = (q.shape[-1], v.shape[-1])
    return not same(k.shape[-2], 0) and all(isinstance(n, int) and 0 < n <= WIDEST_HEAD for n in widths)


def _view(t: Rewriter, node: Node) -> AnyTensor | None:
    (operand,) = node.operands
    if operand.op is Backend.full:
        return t.full(shape=node.shape, value=operand.attributes["value"], dtype=node.dtype)
    if node.op is Backend.strided_slice and operand.op is Backend.concat and set(node.attributes["steps"]) == {1}:
        corner: list[Size] = [0] * len(node.shape)
        for part in operand.operands:  # a slice that is exactly one of the parts
            if same(node.attributes["starts"], tuple(corner)) and same(node.shape, part.shape):
                return t.tensor(part)
            corner[operand.attributes["axis"]] += part.shape[operand.attributes["axis"]]
    if node.op is Backend.strided_slice and operand.op is Backend.pad and set(node.attributes["steps"]) == {1}:
        starts = [
            at - before for at, (before, _) in zip(node.attributes["starts"], operand.attributes["widths"], strict=True)
        ]
        spans = list(zip(starts, node.shape, operand.operands[0].shape, strict=True))
        if all(same((start, size), (0, inside)) for start, size, inside in spans):
            return t.operands(operand)[0]
        if any(at_most(start + size, 0) or at_most(inside, start) for start, size, inside in spans):
            return t.full(shape=node.shape, value=operand.attributes["value"], dtype=node.dtype)
    if node.op is Backend.permute:
        axes = node.attributes["axes"]
        if axes == tuple(sorted(axes)):
            return t.tensor(operand)
        if operand.op is Backend.permute:
            return t.operands(operand)[0].permute([operand.attributes["axes"][axis] for axis in axes])
    elif node.op in (Backend.reshape, Backend.broadcast_to):
        if same(node.shape, operand.shape):
            return t.tensor(operand)
        if operand.op is node.op:
            return t.apply(node.op, *t.operands(operand), shape=node.shape)
    return None


def _reduction(t: Rewriter, node: Node, op: Reduction[...]) -> AnyTensor | None:
    """Leave one run of neighbouring axes to each reduction, so that it is one loop with one stride."""
    (x,), axes = t.operands(node), node.attributes["axes"]
    if any(same(x.shape[axis], 0) for axis in axes):
        return t.full(shape=node.shape, value=op.identity(node.dtype), dtype=node.dtype)
    real = [axis for axis in axes if not same(x.shape[axis], 1)]
    if not real:
        return t.full(shape=node.shape, value=0, dtype=node.dtype) if isinstance(op, Search) else x
    gaps = [axis for axis in range(real[0], real[-1]) if axis not in axes and not same(x.shape[axis], 1)]
    if not gaps:
        return None
    inner = t.apply(op, x, axes=tuple(axis for axis in real if axis > gaps[-1]))
    return t.apply(op, inner, axes=tuple(axis for axis in real if axis < gaps[-1]))
