"""Takes a few examples at a time through a run of layers, so that their values stay in one core's cache.

Each thread takes its own examples, and waits for no other. A run ends at whatever mixes examples, and at a product
with too few rows to repay reading its weights for each part.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from monotensor.codegen.kernels.views import is_constant
from monotensor.codegen.memory import byte_size, typical
from monotensor.codegen.passes.rewrite import rewrite
from monotensor.codegen.passes.rows import cut_operands, has_rows, shortened
from monotensor.codegen.passes.winograd import TYPICAL_IMAGE
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import PARTS
from monotensor.tensors.graph import INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import Elementwise, View
from monotensor.tensors.symbolic import Size, at_most, key, product, same, variables

_PART_WORK = 1 << 20  # multiply-adds, about 20 µs: the least that hides the start of a part and of its kernels
_NEAR_WEIGHTS = 128 << 10  # bytes of one layer, which are read again at little cost
_ROWS, _ROWS_FOR_FAR_WEIGHTS = 24, 192  # of a product in one part
_GROWTH = 4  # times the largest value that is stored anyway: a float is as much larger than the byte it came from


def split_examples(graph: Graph, evaluator: Backend) -> Graph:
    batches = _batches(graph)
    work: dict[str, int] = defaultdict(int)
    for node, batch in batches.items():
        work[key(batch)] += _work(node, batch)
    counts = {name: _examples(batch, work[name]) for name, batch in {key(x): x for x in batches.values()}.items()}
    # Stages count the passages into runs, which are odd, and out. So no path leaves a run and comes back to it.
    stages: dict[Node, int] = {}
    cuts: dict[Node, list[bool]] = {}
    for node in graph.nodes:
        stage, batch = max((stages[x] for x in node.operands), default=0), batches.get(node, 1)
        count = counts.get(key(batch), 0)
        if count and _is_repaid(node, batch, count) and (cut := cut_operands(node, batch)):
            inside = [x for x in node.operands if x in cuts and stages[x] == stage]
            fits = all(same(batches[x], batch) for x in inside) and not any(
                x in inside for x, is_cut in zip(node.operands, cut, strict=True) if not is_cut
            )
            cuts[node], stages[node] = cut, stage | 1 if fits else stage + 2
        else:
            stages[node] = stage + stage % 2
    worthy = [run for run in _runs(graph, cuts, stages) if _is_worth(run, batches[run[0]], counts)]
    vast = _vast(graph) if worthy else set()
    runs = {run[0]: run for run in worthy if vast.isdisjoint(_border(graph, run))}
    if not runs:
        return graph
    new: dict[Node, Node] = {}
    members = {node for run in runs.values() for node in run}
    for node in sorted(graph.nodes, key=stages.__getitem__):
        if node in runs:
            new |= _in_parts(graph, runs[node], cuts, new, batches[node], counts[key(batches[node])])
        elif node not in members:
            new[node] = replace(node, operands=tuple(new[x] for x in node.operands)) if node.operands else node
    return rewrite(Graph(graph.inputs, tuple(new[x] for x in graph.outputs)), evaluator)


def _batches(graph: Graph) -> dict[Node, Size]:
    """For each value that depends on an input, the length of that input's first axis."""
    found = {x: x.shape[0] for x in graph.inputs if x.ndim > 1 and not at_most(x.shape[0], 1)}
    for node in graph.nodes:
        if known := [found[x] for x in node.operands if x in found]:
            found[node] = known[0]
    return found


def _rows(node: Node, batch: Size) -> int:
    """Those of a product or a convolution, for one example. A sequence of unknown length may have very few."""
    is_conv = node.op is Backend.conv
    rows = node.shape[0] // batch * product(node.shape[2:] if is_conv else node.shape[1:-1])
    return typical(rows, TYPICAL_IMAGE if is_conv else 1)


def _work(node: Node, batch: Size) -> int:
    """The multiply-adds of one example with frozen weights."""
    frozen = node.op in (Backend.conv, Backend.matmul) and is_constant(node.operands[1]) and has_rows(node, batch)
    return _rows(node, batch) * typical(product(node.operands[1].shape)) if frozen else 0


def _examples(batch: Size, work: int) -> int:
    """How many make a part, or 0 if the batch cannot be cut evenly into large enough ones."""
    least = math.ceil(_PART_WORK / max(work, 1))
    if variables(batch):
        return int(least == 1)
    return next((n for n in range(least, min(4 * least, int(batch) // 2 + 1)) if batch % n == 0), 0) if work else 0


def _is_repaid(node: Node, batch: Size, examples: int) -> bool:
    if any(x.dtype.kind == "c" for x in (node, *node.operands)):
        return False
    if node.op is not Backend.conv and (node.op is not Backend.matmul or node.operands[1].ndim > 2):
        return True
    weight = node.operands[1]
    least = _ROWS if at_most(byte_size(weight), _NEAR_WEIGHTS) else _ROWS_FOR_FAR_WEIGHTS
    tiled = node.op is Backend.conv and same(weight.shape[2:], (3, 3))  # Winograd's method has fewer rows
    return _work(node, batch) > 0 and _rows(node, batch) * examples >= least * (4 if tiled else 1)


def _runs(graph: Graph, cuts: dict[Node, list[bool]], stages: dict[Node, int]) -> Iterator[list[Node]]:
    """The connected nodes of each stage, in order."""
    order, left = {node: number for number, node in enumerate(cuts)}, set(cuts)
    for first in (node for node in cuts if node in left):
        run = [first]
        left.remove(first)
        for node in run:
            for other in (*node.operands, *graph.users[node]):
                if other in left and stages[other] == stages[first]:
                    left.remove(other)
                    run.append(other)
        yield sorted(run, key=order.__getitem__)


def _is_worth(run: list[Node], batch: Size, counts: dict[str, int]) -> bool:
    """One product alone passes nothing on, but a convolution is several kernels."""
    layers = {node: work for node in run if (work := _work(node, batch))}
    several = len(layers) > 1 or any(node.op is Backend.conv for node in layers)
    return several and 2 * sum(layers.values()) * counts[key(batch)] >= _PART_WORK


def _vast(graph: Graph) -> set[Node]:
    """Broadcasts, and formulas of them, that would dwarf all else if a run had to store them, not fuse them."""
    sizes = {node: typical(byte_size(node), TYPICAL_IMAGE) for node in graph.nodes}
    fusible = {x for x in sizes if isinstance(x.op, View | Elementwise) or x.op is Backend.full} - set(graph.outputs)
    largest = max(size for node, size in sizes.items() if node not in fusible)
    return {node for node in fusible if sizes[node] > _GROWTH * largest}


def _border(graph: Graph, run: list[Node]) -> list[Node]:
    """The values that enter a run, and those that leave it."""
    members, outputs = set(run), set(graph.outputs)
    entering = [x for node in run for x in node.operands if x not in members]
    return entering + [x for x in run if x in outputs or not members.issuperset(graph.users[x])]


def _in_parts(
    graph: Graph, run: list[Node], cuts: dict[Node, list[bool]], new: dict[Node, Node], batch: Size, examples: int
) -> dict[Node, Node]:
    """What stands for each value of a run that is used beyond it."""
    inside: dict[Node, Node] = {}
    taken: dict[bool, dict[Node, Node]] = {True: {}, False: {}}

    def operand(x: Node, is_cut: bool) -> Node:
        if x not in inside and x not in taken[is_cut]:
            whole = Node(INPUT, (), {}, x.shape, x.dtype)
            taken[is_cut][x] = shortened(whole, (), batch, examples) if is_cut else whole
        return inside.get(x) or taken[is_cut][x]

    for node in run:
        inside[node] = shortened(node, list(map(operand, node.operands, cuts[node])), batch, examples)
    results = [x for x in _border(graph, run) if x in inside]
    body = Graph((*taken[True].values(), *taken[False].values()), tuple(inside[x] for x in results))
    attributes = {"bodies": (body,), "cut": len(taken[True]), "parts": batch // examples}
    loop = Node(PARTS, tuple(new[x] for x in (*taken[True], *taken[False])), attributes, (), PARTS.infer().dtype)
    return {
        x: Node(PROJECT, (loop,), {"index": at, "shape": x.shape, "dtype": x.dtype}, x.shape, x.dtype)
        for at, x in enumerate(results)
    }
