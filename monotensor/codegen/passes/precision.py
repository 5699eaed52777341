"""Gives the products and the tables of a traced graph a lower precision. Everything else stays float32.

A few outliers in a long row would leave the rest of it few of int8's steps. So a wide product is rotated first, by an
orthogonal H that spreads each value over its neighbours:  x @ W = (x H) @ (H W).
"""

from collections import Counter, defaultdict
from functools import partial, reduce

import numpy as np

from monotensor.codegen.kernels.views import is_constant, viewed
from monotensor.codegen.passes.convolutions import fold_scales
from monotensor.codegen.passes.folding import fold_constants, folding
from monotensor.codegen.passes.narrowing import identity_of
from monotensor.codegen.passes.pruning import prune_control_flow
from monotensor.codegen.passes.quantized import is_weight
from monotensor.codegen.passes.recovery import recover
from monotensor.codegen.passes.rewrite import Plan, Rewriter, rewrite, with_bodies
from monotensor.codegen.passes.simplify import simplify
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, setting
from monotensor.tensors.dtypes import float32, is_half
from monotensor.tensors.graph import CONSTANT, Graph, Node
from monotensor.tensors.ops import View
from monotensor.tensors.quantization import Precision, as_rows, fits, from_rows, narrowed, restored, rounded
from monotensor.tensors.symbolic import Size, at_most, product, same
from monotensor.tensors.tensor import AnyTensor

_LEAST_TABLE = 4096  # elements. A smaller one saves little, and is as likely to hold settings as embeddings
_WIDE = 512  # inputs and outputs, from which a rotation costs under an eighth of the product
_HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]], float32)] * 4) / 4  # which is its own inverse


def reduce_precision(graph: Graph, evaluator: Backend, precision: Precision) -> Graph:
    """The result has only operations that every backend can run, so it is also the oracle for its program."""
    for step in (prune_control_flow, recover, _weights_on_the_right, simplify, fold_constants, fold_scales):
        graph = step(graph, evaluator)
    graph = rewrite(graph, evaluator, _Reduction(graph, precision), folding(graph))
    return _without_unread_parts(graph, evaluator)


def _weights_on_the_right(graph: Graph, evaluator: Backend) -> Graph:
    """W @ x -> (x.T @ W.T).T, before `simplify` makes a sum of a product with one column. No batch repeats W."""

    def turn(t: Rewriter, node: Node) -> AnyTensor | None:
        if node.op is not Backend.matmul:
            return None
        a, b = (t.tensor(_unrepeated(x)) for x in node.operands)
        if _floats_in(a.native) and not is_constant(b.native):
            return (b.mT @ a.mT).mT.broadcast_to(node.shape)
        return None if b.native is node.operands[1] else (a @ b).broadcast_to(node.shape)

    return rewrite(graph, evaluator, folding(graph), turn)


def _unrepeated(node: Node) -> Node:
    inner = node.operands[0] if node.op is Backend.broadcast_to else node
    return inner if _floats_in(inner) and same(inner.shape[-2:], node.shape[-2:]) else node


def _without_unread_parts(graph: Graph, evaluator: Backend) -> Graph:
    """A few rows that are still read as floats, as of a table that is also sliced, do not keep all the others."""
    read: dict[int, list[Node]] = defaultdict(list)
    for each in with_bodies(graph):
        for node in each.nodes:
            last = node in each.outputs or not all(isinstance(user.op, View) for user in each.users[node])
            if last and viewed(node).op is CONSTANT and viewed(node).dtype == float32:
                read[id(viewed(node).data)].append(node)
    planned: dict[Node, Plan] = {
        part: partial(_copied, part)
        for parts in read.values()
        if all(map(is_constant, parts)) and sum(product(x.shape) for x in parts) < product(viewed(parts[0]).shape)
        for part in parts
    }
    return rewrite(graph, evaluator, planned=planned) if planned else graph


def _copied(part: Node, t: Rewriter, new: object) -> AnyTensor:
    return t.from_numpy(t.values(part).copy())


def _floats_in(node: Node) -> Node | None:
    """The constant, or the view of one, that holds a weight in 16 or 32 bits."""
    if is_weight(node):
        return node.operands[0] if is_half(node.operands[0].dtype) else None
    plain = viewed(node).op is CONSTANT and is_constant(node) and viewed(node).data is not _HADAMARD
    return node if plain and node.dtype == float32 else None


def _rotated(backend: Backend, x: AnyTensor) -> AnyTensor:
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // len(_HADAMARD), len(_HADAMARD))
    return (blocks @ backend.from_numpy(_HADAMARD)).reshape(x.shape)


def _wide_weights(graph: Graph) -> set[tuple[int, Size]]:
    """The array and the depth of each. Products that share their input share its rotation, and so count as one."""
    products = [
        (*x.operands, held) for x in graph.nodes if x.op is Backend.matmul and (held := _floats_in(x.operands[1]))
    ]
    outputs = Counter[Node]()
    for x, weight, _ in products:
        outputs[x] += int(weight.shape[-1])
    deep = [(x, held, int(weight.shape[-2])) for x, weight, held in products]
    return {
        (id(viewed(held).data), depth)
        for x, held, depth in deep
        if min(depth, outputs[x]) >= _WIDE and depth % len(_HADAMARD) == 0
    }


class _Reduction:
    """The rule. Each matrix is narrowed once, however many products and lookups take it."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self._precision = precision
        self._wide = _wide_weights(graph) if precision.is_integer and precision.rounds_inputs else set()
        self._made: dict[object, AnyTensor | None] = {}

    def __call__(self, t: Rewriter, node: Node) -> AnyTensor | None:
        if node.op not in (Backend.matmul, Backend.conv, Backend.gather) or len(node.operands) != 2:
            return None
        (a, b), precision = t.operands(node), self._precision
        if node.op is Backend.gather:
            large = a.ndim == 2 and at_most(_LEAST_TABLE, a.size)
            table = self._narrowed(t, a, precision.for_tables) if large else None
            return None if table is None else self._turned(t, t.gather(table, b), a)
        if is_constant(a.native):
            return None
        if node.op is Backend.conv:  # a depthwise filter has too few weights to be worth it
            weight = None if same(b.shape[1], 1) and node.attributes["groups"] > 1 else self._narrowed(t, b, precision)
            return None if weight is None else t.conv(rounded(a, precision, a.ndim - 1), weight, **node.attributes)
        if not _floats_in(b.native):
            return None
        # A stack of matrices, as of experts, is one matrix with all their outputs.
        rows = b.mT.flatten(0, -2)
        if (weight := self._narrowed(t, rows, precision)) is None:
            return None
        x = self._turned(t, a, rows)
        # In a loop, a recurrent state would be rounded at every step.
        return (x if t.in_loop else rounded(x, precision, 1)) @ weight.reshape(b.mT.shape).mT

    def _turned(self, backend: Backend, x: AnyTensor, weight: AnyTensor) -> AnyTensor:
        """`x`, rotated if this weight is. A weight has its outputs first."""
        held = _floats_in(weight.native)
        wide = held is not None and weight.ndim == 2 and (id(viewed(held).data), weight.shape[1]) in self._wide
        return _rotated(backend, x) if wide else x

    def _narrowed(self, t: Rewriter, weight: AnyTensor, precision: Precision) -> AnyTensor | None:
        held = _floats_in(weight.native)
        if held is None or (is_half(held.dtype) and not precision.is_integer):
            return None
        if (name := identity_of(t.tensor(held))) not in self._made:
            self._made[name] = self._make(t, weight, precision)
        return self._made[name]

    def _make(self, t: Rewriter, weight: AnyTensor, precision: Precision) -> AnyTensor | None:
        array = t.values(weight.native)
        with setting(TRANSFORM, None):
            rows = self._turned(t.base, as_rows(t.base.from_numpy(array)), weight)
            if not fits(rows, precision):
                return None
            values, scales = narrowed(rows, precision)
        given = t.lift(values), None if scales is None else t.lift(scales)
        return from_rows(restored(*given, precision.group), array.shape)
