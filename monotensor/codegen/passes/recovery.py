"""Recovers attention, the norms and GELU from the small operations that exporters and people spell them with.

A recovered operation differs from its spelling only in rounding: where that gives a NaN, so does this.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias

from monotensor.codegen.kernels.views import is_constant, viewed
from monotensor.codegen.passes.rewrite import Plan, Rewriter, rewrite, with_bodies
from monotensor.codegen.passes.simplify import WIDEST_HEAD
from monotensor.tensors.attention import Masking
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import Float, int64, kind_of
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.operands import filled
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.ops import Elementwise
from monotensor.tensors.symbolic import Shape, at_most, same
from monotensor.tensors.tensor import AnyTensor

Polynomial: TypeAlias = dict[tuple[int, int], float]  # coefficients, by the powers of two unknowns

_ARITHMETIC = (Backend.add, Backend.subtract, Backend.multiply, Backend.divide)
_DEEPEST = 5  # operations, one inside another, in a spelling of GELU or of its argument
_LONGEST = 32  # scales, biases and masks between a product and its softmax
_CUBIC = math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)


def recover(graph: Graph, evaluator: Backend) -> Graph:
    graphs = list(with_bodies(graph))
    if not any(
        node.op in (Backend.softmax, Backend.sqrt, Backend.erf, Backend.tanh) for g in graphs for node in g.nodes
    ):
        return graph
    planned = {node: plan for each in graphs for node in each.nodes if (plan := _attention(each, node))}
    return rewrite(graph, evaluator, _norm, _gelu, planned=planned)


def _number(node: Node) -> float | None:
    """The value of a node that is one constant throughout."""
    source = viewed(node)
    if source.data is not None and source.data.size == 1:
        return float(source.data.item())
    value = source.attributes.get("value") if source.op is Backend.full else None
    return float(value) if isinstance(value, int | float) else None


def _orders(node: Node) -> Iterator[tuple[Node, ...]]:
    """A node's two operands, and the other way round too if it commutes."""
    yield node.operands
    if node.op in (Backend.add, Backend.multiply):
        yield node.operands[::-1]


def _scaled(node: Node) -> tuple[Node, float] | None:
    """`(x, c)` if the node is `x * c`, for a constant that is moderate and positive."""
    for x, other in _orders(node) if node.op in (Backend.multiply, Backend.divide) else ():
        if (c := _number(other)) is not None and 1e-6 < c < 1e6 and same(x.shape, node.shape):
            return x, c if node.op is Backend.multiply else 1 / c
    return None


# Attention:  softmax(mask(q kᵀ * c + bias)) v


@dataclass(frozen=True)
class _Scores:
    """`product * scale + biases`, and then `fill` wherever a mask hides it. Each term has the shape that it met."""

    product: Node
    scale: float = 1.0
    biases: tuple[tuple[Node, Shape], ...] = ()
    masks: tuple[tuple[Node, Shape, bool], ...] = ()  # with the value at which each one hides
    fill: float | None = None


def _keeps_matrices(node: Node) -> bool:
    """Whether a node at most regroups the leading axes of its operand."""
    return node.op is Backend.reshape and len(node.shape) > 1 and same(node.shape[-2:], node.operands[0].shape[-2:])


def _private(graph: Graph, node: Node, uses: int = 1) -> bool:
    return len(graph.users[node]) == uses and node not in graph.outputs


def _scores(graph: Graph, node: Node, depth: int = _LONGEST) -> _Scores | None:
    def within(x: Node) -> _Scores | None:
        return _scores(graph, x, depth - 1) if same(x.shape, node.shape) else None

    if not depth or not _private(graph, node):
        return None
    if node.op is Backend.matmul:
        return _Scores(node)
    if _keeps_matrices(node):
        return _scores(graph, node.operands[0], depth - 1)
    if (scaled := _scaled(node)) and (inner := within(scaled[0])) and not inner.biases + inner.masks:
        return replace(inner, scale=inner.scale * scaled[1])
    for x, bias in _orders(node) if node.op is Backend.add else ():
        if (inner := within(x)) and not inner.masks:
            return replace(inner, biases=(*inner.biases, (bias, node.shape)))
    for hides in (True, False) if node.op is Backend.where else ():
        mask, (filler, x) = node.operands[0], node.operands[1:][:: 1 if hides else -1]
        if (fill := _number(filler)) is not None and fill < 0 and (inner := within(x)) and inner.fill in (None, fill):
            return replace(inner, masks=(*inner.masks, (mask, node.shape, hides)), fill=fill)
    return None


def _attention(graph: Graph, node: Node) -> Plan | None:
    if node.op is not Backend.matmul or kind_of(node.dtype) is not Float:
        return None
    weights, uses = node.operands[0], 1
    while _keeps_matrices(weights) and _private(graph, weights):
        (weights,) = weights.operands
    match weights:  # PyTorch exports its fused attention with where(isnan(p), 0, p)
        case Node(op=Backend.where, operands=(Node(op=Backend.not_equal) as test, zero, p)) if _private(graph, weights):
            if test.operands == (p, p) and _number(zero) == 0 and same(p.shape, weights.shape):
                weights, uses = p, 3
    if weights.op is not Backend.softmax or weights.attributes["axis"] != len(weights.shape) - 1:
        return None
    scores = _scores(graph, weights.operands[0]) if _private(graph, weights, uses) else None
    if scores is None or is_constant(scores.product.operands[1]):  # a weight is better packed for a plain product
        return None
    widths = scores.product.operands[0].shape[-1], node.shape[-1]
    if not all(isinstance(width, int) and 0 < width <= WIDEST_HEAD for width in widths):
        return None
    return partial(_attend, node, scores, uses > 1)


def _unscaled(t: Rewriter, x: AnyTensor) -> tuple[AnyTensor, float]:
    """A tensor without the constant factor that it ends with. Exporters give q and k one each."""
    scaled = _scaled(x.native)
    return (x, 1.0) if scaled is None else (t.tensor(scaled[0]), scaled[1])


def _narrowest(t: Rewriter, node: Node, depth: int = _DEEPEST) -> AnyTensor:
    """A mask before it was broadcast. One that is the same for every query is quicker to apply."""
    if node.op is Backend.full:
        return t.full(**{**node.attributes, "shape": ()})
    if node.op is Backend.broadcast_to:
        return _narrowest(t, node.operands[0], depth)
    if isinstance(node.op, Elementwise) and depth:
        return t.apply(node.op, *[_narrowest(t, x, depth - 1) for x in node.operands], **node.attributes)
    return t.tensor(node)


def _attend(node: Node, scores: _Scores, guarded: bool, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    leading = node.operands[0].shape[:-2]

    def regrouped(x: AnyTensor, met: Shape) -> AnyTensor:
        if same(met[:-2], leading):
            return x
        matrix = (1, 1, *x.shape)[-2:]
        return x.broadcast_to((*met[:-2], *matrix)).reshape(*leading, *matrix)

    (q, a), (k, b) = (_unscaled(t, new(x)) for x in scores.product.operands)
    q, k = regrouped(q * (a * b * scores.scale), scores.product.shape), regrouped(k, scores.product.shape).mT
    terms = [regrouped(_narrowest(t, new(x).native), met) for x, met in scores.biases]
    bias = reduce(t.add, terms) if terms else filled(t, (), 0, node.dtype)
    masking = Masking(None, blind="guarded" if guarded else "nan")
    if scores.fill is not None:  # +inf marks what is hidden. One that was there already would have given NaN
        masking, bias = replace(masking, marker=math.inf, fill=scores.fill), where(bias == math.inf, math.nan, bias)
    for mask, met, hides in scores.masks:
        bias = where(regrouped(_narrowest(t, new(mask).native), met), *(math.inf, bias)[:: 1 if hides else -1])
    keys = filled(t, (), k.shape[-2], int64)
    result = t.attention(q, k, new(node.operands[1]), bias, keys, causal=False, masking=masking)
    return result if at_most(1, k.shape[-2]) or same(k.shape[-2], q.shape[-2]) else where(keys == 0, 0, result)


# The norms:  x / sqrt(mean(x²) + eps), where for a layer norm x is y - mean(y)


def _mean_of(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    if node.op is Backend.mean:
        return node.operands[0], node.attributes["axes"]
    if node.op is Backend.divide and (total := node.operands[0]).op is Backend.sum and same(total.shape, node.shape):
        (x,), axes = total.operands, total.attributes["axes"]
        sizes = [size for at, size in enumerate(x.shape) if at in axes and isinstance(size, int)]
        return (x, axes) if len(sizes) == len(axes) and _number(node.operands[1]) == math.prod(sizes) else None
    return None


def _root_mean_square(node: Node) -> tuple[Node, tuple[int, ...], float] | None:
    """`(x, axes, eps)` if the node is `sqrt(mean(x²) + eps)`."""
    if node.op is Backend.sqrt and (total := node.operands[0]).op is Backend.add:
        for variance, small in _orders(total):
            if (
                (eps := _number(small)) is not None
                and same(variance.shape, node.shape)
                and (mean := _mean_of(variance))
            ):
                squares, axes = mean
                if squares.op is Backend.multiply and squares.operands[0] is squares.operands[1]:
                    return squares.operands[0], axes, eps
    return None


def _norm(t: Rewriter, node: Node) -> AnyTensor | None:
    if node.op is Backend.pow and _number(node.operands[1]) in (2, 3) and same(node.operands[0].shape, node.shape):
        return t.operands(node)[0] ** int(_number(node.operands[1]) or 0)
    if node.op is Backend.divide and _number(node.operands[0]) is None and _root_mean_square(node.operands[1]):
        values, root = t.operands(node)
        return values * (1 / root)  # one division for each row
    for x, factor in _orders(node) if node.op is Backend.multiply else ():
        inverse = factor.op is Backend.divide and _number(factor.operands[0]) == 1 and same(x.shape, node.shape)
        if inverse and (found := _root_mean_square(factor.operands[1])) and found[0] is x and x.op is Backend.subtract:
            (y, centre), (_, axes, eps) = x.operands, found
            if _mean_of(centre) == (y, axes):
                return t.layer_norm(t.tensor(y), axes=axes, eps=eps)
    return None


# GELU:  x (1 + g) / 2, in any order of operations, where g is erf(x / √2) or tanh(a x + b x³)


def _ingredients(node: Node, depth: int = _DEEPEST) -> Iterator[Node]:
    yield node
    for operand in node.operands if node.op in _ARITHMETIC and depth else ():
        yield from _ingredients(operand, depth - 1)


def _polynomial(node: Node, x: Node, g: Node, depth: int = _DEEPEST) -> Polynomial | None:
    if node is x or node is g:
        return {(int(node is x), int(node is g)): 1.0}
    if (value := _number(node)) is not None:
        return {(0, 0): value}
    if node.op not in _ARITHMETIC or not depth:
        return None
    a, b = (_polynomial(operand, x, g, depth - 1) for operand in node.operands)
    if a is None or b is None or (node.op is Backend.divide and (list(b) != [(0, 0)] or not b[0, 0])):
        return None
    if node.op in (Backend.add, Backend.subtract):
        terms = [*a.items(), *[(powers, c if node.op is Backend.add else -c) for powers, c in b.items()]]
    else:
        factors = b if node.op is Backend.multiply else {(0, 0): 1 / b[0, 0]}
        terms = [((i + m, j + n), c * d) for (i, j), c in a.items() for (m, n), d in factors.items()]
    total: Polynomial = defaultdict(float)
    for powers, c in terms:
        total[powers] += c
    return total


def _is(node: Node, x: Node, g: Node, wanted: Polynomial) -> bool:
    found, tolerance = _polynomial(node, x, g) or {}, 2e-7 if node.dtype.itemsize == 4 else 1e-15
    return found.keys() == wanted.keys() and all(math.isclose(found[k], wanted[k], rel_tol=tolerance) for k in wanted)


def _gelu(t: Rewriter, node: Node) -> AnyTensor | None:
    if node.op not in (Backend.multiply, Backend.divide):
        return None
    for g in (each for each in _ingredients(node, 3) if each.op in (Backend.erf, Backend.tanh)):
        argument = {(1, 0): math.sqrt(0.5)} if g.op is Backend.erf else {(1, 0): _CUBIC[0], (3, 0): _CUBIC[1]}
        for source in _ingredients(g.operands[0]):
            fits = same(source.shape, node.shape) and _is(g.operands[0], source, g, argument)
            if fits and _is(node, source, g, {(1, 0): 0.5, (1, 1): 0.5}):
                x = t.tensor(source)
                if g.op is Backend.erf:
                    return where(x == -math.inf, math.nan, t.gelu(x))
                return x * (x * (2 * _CUBIC[0] + 2 * _CUBIC[1] * (x * x))).sigmoid()  # (1 + tanh u) / 2 is sigmoid 2u
    return None
