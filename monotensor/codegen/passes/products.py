"""Prepares matrix products: siblings become one, and right operands get the layout that the kernel streams."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from monotensor.codegen.kernels.narrow import encoded
from monotensor.codegen.kernels.views import PACK, PANEL, UNPACK, is_constant, stride_of
from monotensor.codegen.passes.folding import folding
from monotensor.codegen.passes.rewrite import Plan, Rewriter, rewrite, with_bodies
from monotensor.tensors.backend import Backend
from monotensor.tensors.functions.shapes import concat
from monotensor.tensors.graph import CONSTANT, Graph, Node
from monotensor.tensors.ops import View
from monotensor.tensors.symbolic import Size, at_most, product, same
from monotensor.tensors.tensor import AnyTensor

_FEW_ROWS = 12  # up to here a run-time operand is read too few times to pay for packing it
_NEAR = 512 << 10  # bytes


@dataclass(frozen=True)
class _Layer:
    """`x @ weight + bias`, whose value is the node `result`."""

    x: Node
    weight: Node
    bias: Node | None
    result: Node


def _layer(graph: Graph, node: Node) -> _Layer | None:
    x, weight = node.operands
    if len(weight.shape) != 2 or not is_constant(weight):
        return None
    match graph.users[node]:
        case [Node(op=Backend.add, operands=(left, right)) as total] if node not in graph.outputs:
            bias = right if left is node else left
            if bias.op is CONSTANT and same(bias.shape, weight.shape[1:]):
                return _Layer(x, weight, bias, total)
    return _Layer(x, weight, None, node)


def _merged_part(
    layers: Sequence[_Layer],
    made: dict[Node, AnyTensor],
    start: Size,
    stop: Size,
    t: Rewriter,
    new: Callable[[Node], AnyTensor],
) -> AnyTensor:
    """`made` keeps the whole product for the other parts."""
    if (x := new(layers[0].x)).native not in made:
        # Weights and biases are constants, which a replay leaves as they are.
        whole = x @ concat([t.tensor(layer.weight) for layer in layers], axis=1)
        if layers[0].bias is not None:
            whole = whole + concat([t.tensor(layer.bias) for layer in layers if layer.bias is not None])
        made[x.native] = whole
    return made[x.native][..., start:stop]


def merge_siblings(graph: Graph, evaluator: Backend) -> Graph:
    """x @ A + a, x @ B + b  ->  slices of x @ [A B] + [a b]: one launch, with more panels to share among threads.

    A product whose result goes on into elementwise work is left alone, since that work is free in its own epilogue.
    """
    families: dict[object, list[_Layer]] = defaultdict(list)
    for each, node in ((body, x) for body in with_bodies(graph) for x in body.nodes):
        if node.op is Backend.matmul and (layer := _layer(each, node)) is not None:
            users = each.users[layer.result]
            if users and all(isinstance(user.op, View) or user.op is Backend.attention for user in users):
                families[layer.x, layer.bias is None].append(layer)
    planned: dict[Node, Plan] = {}
    for layers in families.values():
        start: Size = 0
        part = partial(_merged_part, layers, {})
        for layer in layers if len(layers) > 1 else ():
            planned[layer.result] = partial(part, start, start + layer.weight.shape[1])
            start += layer.weight.shape[1]
    return rewrite(graph, evaluator, folding(graph), planned=planned) if planned else graph


def pack_weights(graph: Graph, evaluator: Backend) -> Graph:
    """a @ b  ->  a @ unpack(pack(b)). Where `b` is a weight, folding does the packing."""
    return rewrite(graph, evaluator, folding(graph), _pack)


def unpad_weights(graph: Graph, evaluator: Backend) -> Graph:
    """unpack(w)  ->  the plain matrix, for a weight whose last panel is not full. It trades speed for room."""

    def plain(t: Rewriter, node: Node) -> AnyTensor | None:
        packed = node.operands[0].data if node.op is UNPACK else None
        if packed is None or same(packed.size, product(node.shape)):
            return None
        return t.from_numpy(t.values(node).copy())

    return rewrite(graph, evaluator, plain)


def _stays_in_cache(right: Node) -> bool:
    """Whether a panel's rows, where they lie, spread over few enough pages and enough of the cache's sets."""
    step = stride_of(right, -2)
    return isinstance(step, int) and step > 0 and at_most(right.shape[-2] * step * right.dtype.itemsize, _NEAR)


def _pack(t: Rewriter, node: Node) -> AnyTensor | None:
    if node.op is not Backend.matmul or encoded(node.operands[1]).op is UNPACK:
        return None
    (a, b), right = t.operands(node), node.operands[1]
    if not is_constant(right):
        rows = product(a.shape[:-1]) if b.ndim == 2 else a.shape[-2]
        if same(stride_of(right, -1), 1) and (
            at_most(rows, _FEW_ROWS) or at_most(b.shape[-1], PANEL) or _stays_in_cache(right)
        ):
            return None
        if same(a.shape[-2], 1) and same(stride_of(right, -2), 1) and (b.ndim > 2 or same(rows, 1)):
            return t.sum(a * b.mT, axes=(len(node.shape) - 1,)).mT  # dot products along contiguous rows
    return t.matmul(a, t.apply(UNPACK, t.apply(PACK, b), shape=b.shape))
