"""Takes work out of loops: the sum of a product over all steps, and the packing of weights that are not constant."""

from dataclasses import replace
from functools import reduce
from operator import add

from monotensor.codegen.kernels.views import PACK
from monotensor.codegen.passes.rewrite import Rewriter, has, rewrite
from monotensor.codegen.passes.simplify import tidy
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import SCAN, WHILE
from monotensor.tensors.graph import INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import Control, Elementwise, View
from monotensor.tensors.symbolic import at_most, product, same
from monotensor.tensors.tensor import AnyTensor


def hoist_products(graph: Graph, evaluator: Backend) -> Graph:
    """A carry that only adds up `a @ b` becomes one product, as deep as all steps: a recurrent weight's gradient."""
    results: dict[Node, list[AnyTensor]] = {}

    def rule(t: Rewriter, node: Node) -> AnyTensor | None:
        if node.op is SCAN and (hoisted := _without_products(t, node)) is not None:
            results[node] = hoisted
        known = node.op is PROJECT and node.operands[0] in results
        return results[node.operands[0]][node.attributes["index"]] if known else None

    return rewrite(graph, evaluator, rule, tidy) if has(graph, SCAN, WHILE) else graph


def _terms(body: Graph, node: Node) -> list[Node]:
    """What a node is the sum of, where nothing else takes the partial sums."""
    terms, pending = [], [node]
    while pending:
        node = pending.pop()
        private = len(body.users[node]) + body.outputs.count(node) == 1
        if node.op is Backend.add and private and all(same(x.shape, node.shape) for x in node.operands):
            pending += node.operands[::-1]
        else:
            terms.append(node)
    return terms


def _factors(term: Node) -> tuple[Node, ...]:
    """`(a, b)` for a term that is `aᵀ b`, and `(a,)` for the sum of the rows of `a`. Both add up over the rows."""
    inner = term.operands[0] if term.op in (Backend.permute, Backend.reshape) else term
    if inner.op is Backend.matmul and len(inner.shape) == 2 and term.op is not Backend.reshape:
        left, right = inner.operands
        return _transposed(left), right
    by_rows = inner.op is Backend.sum and inner.attributes["axes"] == (0,) and len(inner.shape) == 2
    return inner.operands if by_rows and term.op is not Backend.permute else ()


def _transposed(x: Node) -> Node:
    if x.op is Backend.permute:
        return x.operands[0]
    return Node(Backend.permute, (x,), {"axes": (1, 0)}, x.shape[::-1], x.dtype)


def _added_terms(body: Graph, number: int) -> dict[Node, tuple[Node, ...]]:
    """The terms that a step adds to a carry, with their factors, if all have them and nothing else reads the carry."""
    carry, terms = body.inputs[number], _terms(body, body.outputs[number])
    others = {term: _factors(term) for term in terms if term is not carry}
    private = carry in terms and len(body.users[carry]) == 1 and carry not in body.outputs
    return others if private and len(others) == len(terms) - 1 and all(others.values()) else {}


def _without_products(t: Rewriter, scan: Node) -> list[AnyTensor] | None:
    """The results of a scan, from one that gives the factors of those terms instead."""
    (body,), carries, xs, length = (scan.attributes[name] for name in ("bodies", "carries", "xs", "length"))
    sums = {at: terms for at in range(carries) if (terms := _added_terms(body, at))}
    factors = list(dict.fromkeys(x for terms in sums.values() for own in terms.values() for x in own))
    sequences = (*body.inputs[carries : carries + xs], *body.outputs[carries:])
    new = [x for x in factors if x not in sequences]
    # Keeping them for every step must take no more than twice what the scan reads or writes anyway.
    room = sum(product(x.shape) for x in sequences)
    if not sums or not at_most(sum(product(x.shape) for x in new), 2 * room):
        return None
    kept = [at for at in range(len(body.outputs)) if at not in sums]
    operands, count = t.operands(scan), carries - len(sums)
    outputs = (*[body.outputs[at] for at in kept], *new)
    shorter = Graph(tuple(x for at, x in enumerate(body.inputs) if at not in sums), outputs)
    attributes = {**scan.attributes, "bodies": (shorter,), "carries": count}
    loop = t.apply(SCAN, *[x for at, x in enumerate(operands) if at not in sums], **attributes)
    shapes = [x.shape if at < count else (length, *x.shape) for at, x in enumerate(outputs)]
    given = [t.apply(PROJECT, loop, index=at, shape=shapes[at], dtype=x.dtype) for at, x in enumerate(outputs)]
    stacked = dict(zip(outputs[count:], given[count:], strict=True))
    stacked |= dict(zip(body.inputs[carries : carries + xs], operands[carries:], strict=False))

    def whole(term: Node, own: tuple[Node, ...]) -> AnyTensor:
        first, *second = (stacked[x].reshape(length * x.shape[0], x.shape[1]) for x in own)
        if not second:
            return first.sum(0).reshape(term.shape)
        return (first.T @ second[0]).T if term.op is Backend.permute else first.T @ second[0]

    results = dict(zip(kept, given, strict=False))
    for at, terms in sums.items():
        start = operands[at].native
        is_zero = start.op is Backend.full and start.attributes["value"] == 0
        results[at] = reduce(add, [*[operands[at]] * (not is_zero), *map(whole, terms, terms.values())])
    return [results[at] for at in range(len(body.outputs))]


def hoist_packing(graph: Graph, evaluator: Backend) -> Graph:
    return rewrite(graph, evaluator, _packed_outside) if has(graph, SCAN, WHILE) else graph


def _packed_outside(t: Rewriter, loop: Node) -> AnyTensor | None:
    if loop.op not in (SCAN, WHILE) or same(loop.attributes.get("length", 0), 1):  # one step is a checkpoint's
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
