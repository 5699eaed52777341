"""Takes work out of loops: the sum of a product over all steps, and the packing of weights that are not constant."""

from dataclasses import replace
from functools import reduce
from operator import add

from monotensor.codegen.kernels.views import PACK
from monotensor.codegen.passes.rewrite import Rewriter, rewrite, with_bodies
from monotensor.codegen.passes.simplify import tidy
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import SCAN, WHILE
from monotensor.tensors.graph import INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import Control, Elementwise, View
from monotensor.tensors.symbolic import same
from monotensor.tensors.tensor import AnyTensor


def _has_loops(graph: Graph) -> bool:
    return any(node.op in (SCAN, WHILE) for each in with_bodies(graph) for node in each.nodes)


def hoist_products(graph: Graph, evaluator: Backend) -> Graph:
    """A carry that only adds up `a @ b` becomes one product, as deep as all steps: a recurrent weight's gradient."""
    results: dict[Node, list[AnyTensor]] = {}

    def rule(t: Rewriter, node: Node) -> AnyTensor | None:
        if node.op is SCAN and (hoisted := _without_products(t, node)) is not None:
            results[node] = hoisted
        known = node.op is PROJECT and node.operands[0] in results
        return results[node.operands[0]][node.attributes["index"]] if known else None

    return rewrite(graph, evaluator, rule, tidy) if _has_loops(graph) else graph


def _terms(body: Graph, node: Node) -> list[Node]:
    """What a node is the sum of, where nothing else takes the partial sums."""
    private = len(body.users[node]) + body.outputs.count(node) == 1
    if node.op is Backend.add and private and all(same(x.shape, node.shape) for x in node.operands):
        return [term for x in node.operands for term in _terms(body, x)]
    return [node]


def _product_in(term: Node) -> Node | None:
    """The product of two matrices that a term is, or is the transpose of."""
    node = term.operands[0] if term.op is Backend.permute else term
    return node if node.op is Backend.matmul and len(node.shape) == 2 else None


def _summed_products(body: Graph, number: int) -> list[Node]:
    """The terms that a step adds to a carry, if all are products and nothing else looks at the carry."""
    carry, terms = body.inputs[number], _terms(body, body.outputs[number])
    others = [term for term in terms if term is not carry]
    private = carry in terms and len(body.users[carry]) == 1 and carry not in body.outputs
    return others if private and all(map(_product_in, others)) else []


def _without_products(t: Rewriter, scan: Node) -> list[AnyTensor] | None:
    """The results of a scan, from one that gives the factors of those products instead."""
    (body,), carries, length = scan.attributes["bodies"], scan.attributes["carries"], scan.attributes["length"]
    sums = {at: terms for at in range(carries) if (terms := _summed_products(body, at))}
    if not sums:
        return None
    kept, operands = [at for at in range(len(body.outputs)) if at not in sums], t.operands(scan)
    stacked = {x: operands[at] for at, x in enumerate(body.inputs) if carries <= at < carries + scan.attributes["xs"]}
    products = {term: node for terms in sums.values() for term in terms if (node := _product_in(term))}
    factors = {term: (t.tensor(x.operands[0]).T.native, x.operands[1]) for term, x in products.items()}
    wanted = list(
        dict.fromkeys(
            x for pair in factors.values() for x in pair if x not in stacked and x not in body.outputs[carries:]
        )
    )
    outputs = (*[body.outputs[at] for at in kept], *wanted)
    shorter = Graph(tuple(x for at, x in enumerate(body.inputs) if at not in sums), outputs)
    attributes = {**scan.attributes, "bodies": (shorter,), "carries": carries - len(sums)}
    loop = t.apply(SCAN, *[x for at, x in enumerate(operands) if at not in sums], **attributes)
    shapes = [x.shape if at < attributes["carries"] else (length, *x.shape) for at, x in enumerate(outputs)]
    given = [t.apply(PROJECT, loop, index=at, shape=shapes[at], dtype=x.dtype) for at, x in enumerate(outputs)]
    stacked |= dict(zip(outputs[attributes["carries"] :], given[attributes["carries"] :], strict=True))

    def whole(term: Node) -> AnyTensor:
        left, right = (stacked[x].reshape(length * x.shape[0], x.shape[1]) for x in factors[term])
        return left.T @ right if term is products[term] else (left.T @ right).T

    results = dict(zip(kept, given, strict=False))
    for at, terms in sums.items():
        zero = operands[at].native.op is Backend.full and operands[at].native.attributes["value"] == 0
        results[at] = reduce(add, [*[operands[at]] * (not zero), *map(whole, terms)])
    return [results[at] for at in range(len(body.outputs))]


def hoist_packing(graph: Graph, evaluator: Backend) -> Graph:
    return rewrite(graph, evaluator, _packed_outside) if _has_loops(graph) else graph


def _packed_outside(t: Rewriter, loop: Node) -> AnyTensor | None:
    if loop.op not in (SCAN, WHILE):
        return None
    assert isinstance(loop.op, Control)
    (body,), first = loop.attributes["bodies"], loop.op.captures_from(**loop.attributes)
    outside = dict(zip(body.inputs[first:], loop.operands[first:], strict=True))
    inside: dict[Node, Node] = {}
    for node in body.nodes:
        operands = node.operands
        steady = node.op in (PACK, Backend.full) or isinstance(node.op, View | Elementwise)
        if steady and all(x in outside for x in operands):
            outside[node] = replace(node, operands=tuple(outside[x] for x in operands))
        if node.op is PACK and node in outside:
            inside[node] = Node(INPUT, (), {}, node.shape, node.dtype)
        else:
            inside[node] = replace(node, operands=tuple(inside[x] for x in operands)) if operands else node
    packs = [node for node in body.nodes if node.op is PACK and node in outside]
    if not packs:
        return None
    moved = Graph((*body.inputs, *[inside[x] for x in packs]), tuple(inside[x] for x in body.outputs))
    operands = (*loop.operands, *[outside[x] for x in packs])
    return t.record(replace(loop, operands=operands, attributes={**loop.attributes, "bodies": (moved,)}))
