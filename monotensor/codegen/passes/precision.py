"""Gives the products and the tables of a traced graph a lower precision. Everything else stays float32."""

from functools import partial

from monotensor.codegen.kernels.views import is_constant, viewed
from monotensor.codegen.passes.convolutions import fold_scales
from monotensor.codegen.passes.folding import fold_constants, folding
from monotensor.codegen.passes.narrowing import identity_of
from monotensor.codegen.passes.pruning import prune_control_flow
from monotensor.codegen.passes.quantized import is_weight
from monotensor.codegen.passes.recovery import recover
from monotensor.codegen.passes.rewrite import Rewriter, rewrite
from monotensor.codegen.passes.simplify import simplify
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, setting
from monotensor.tensors.dtypes import float32, is_half
from monotensor.tensors.graph import CONSTANT, Graph, Node
from monotensor.tensors.quantization import Precision, as_rows, fits, from_rows, narrowed, restored, rounded
from monotensor.tensors.symbolic import at_most, same
from monotensor.tensors.tensor import AnyTensor

_LEAST_TABLE = 4096  # elements. A smaller one saves little, and is as likely to hold settings as embeddings


def reduce_precision(graph: Graph, evaluator: Backend, precision: Precision) -> Graph:
    """The result has only operations that every backend can run, so it is also the oracle for its program."""
    for step in (prune_control_flow, recover, simplify, fold_constants, fold_scales):
        graph = step(graph, evaluator)
    return rewrite(graph, evaluator, partial(_reduced, _Weights(precision)), folding(graph))


def _is_float_weight(node: Node) -> bool:
    plain = viewed(node).op is CONSTANT and is_constant(node)
    return node.dtype == float32 and (plain or (is_weight(node) and is_half(node.operands[0].dtype)))


class _Weights:
    """Each matrix is narrowed once, however many products and lookups take it."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self._made: dict[object, AnyTensor | None] = {}

    def narrowed(self, t: Rewriter, weight: AnyTensor) -> AnyTensor | None:
        """`weight` has its outputs first."""
        source = t.operands(weight.native)[0] if is_weight(weight.native) else weight
        if is_half(source.dtype) and not self.precision.is_integer:
            return None
        if (name := identity_of(source)) not in self._made:
            self._made[name] = self._make(t, weight)
        return self._made[name]

    def _make(self, t: Rewriter, weight: AnyTensor) -> AnyTensor | None:
        array = t.values(weight.native)
        with setting(TRANSFORM, None):
            rows = as_rows(t.base.from_numpy(array))
            if not fits(rows, self.precision):
                return None
            values, scales = narrowed(rows, self.precision)
        given = t.lift(values), None if scales is None else t.lift(scales)
        return from_rows(restored(*given, self.precision.group), array.shape)


def _reduced(weights: _Weights, t: Rewriter, node: Node) -> AnyTensor | None:
    if node.op not in (Backend.matmul, Backend.conv, Backend.gather) or len(node.operands) != 2:
        return None
    (a, b), precision = t.operands(node), weights.precision
    if node.op is Backend.gather:
        large = a.ndim == 2 and at_most(_LEAST_TABLE, a.size) and _is_float_weight(a.native)
        table = weights.narrowed(t, a) if large else None
        return None if table is None else t.gather(table, b)
    if node.op is Backend.matmul and a.ndim == 2 and _is_float_weight(a.native) and not is_constant(b.native):
        return t.matmul(b.mT, a.mT).mT
    if not _is_float_weight(b.native) or is_constant(a.native):
        return None
    # A recurrent state would be rounded at each step, and a depthwise filter has too few weights to be worth it.
    if node.op is Backend.matmul:
        weight = weights.narrowed(t, b.mT) if b.ndim == 2 else None
        return None if weight is None else t.matmul(a if t.in_loop else rounded(a, precision, 1), weight.mT)
    weight = None if same(b.shape[1], 1) and node.attributes["groups"] > 1 else weights.narrowed(t, b)
    return None if weight is None else t.conv(rounded(a, precision, a.ndim - 1), weight, **node.attributes)
