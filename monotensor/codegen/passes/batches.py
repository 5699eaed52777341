"""Cuts the batch of a scan into parts that go through all steps on their own, so that threads never wait for a step.

The body is rewritten for the rows of one part. That is possible if every value either has the batch as its first axis,
each row made from the same row of others, or is the same for all rows.
"""

from dataclasses import replace

from monotensor.codegen.memory import byte_size
from monotensor.codegen.passes.rewrite import Rewriter, has, rewrite
from monotensor.codegen.passes.rows import cut_operands, shortened
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import SCAN
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.ops import Control
from monotensor.tensors.symbolic import LARGEST_SIZE, Dim, Size, at_most, bounds, maximum, minimum, same
from monotensor.tensors.tensor import AnyTensor

_ROWS = 12  # of a part, which keep a product at its peak; a smaller batch is still halved, down to half as many
_MOST_PARTS = 16
_CACHED_WEIGHTS = 512 << 10  # bytes. Every part reads them all, so threads do better to share larger ones


def split_batches(graph: Graph, evaluator: Backend) -> Graph:
    return rewrite(graph, evaluator, _in_parts) if has(graph, SCAN) else graph


def _in_parts(t: Rewriter, scan: Node) -> AnyTensor | None:
    if scan.op is not SCAN or "parts" in scan.attributes:
        return None
    (body,), carries, xs = (scan.attributes[name] for name in ("bodies", "carries", "xs"))
    weights = [byte_size(node.operands[1]) for node in body.nodes if node.op is Backend.matmul]
    batch = body.inputs[0].shape[0] if carries and body.inputs[0].shape else None
    if batch is None or at_most(batch, _ROWS - 1) or not weights or not at_most(sum(weights), _CACHED_WEIGHTS):
        return None
    parts, rows = _shares(batch)
    part = _for_rows(body, body.inputs[: carries + xs], batch, rows)
    if (
        part is None
        or any(isinstance(x.op, Control) for x in part.nodes)
        or not all(x.shape and same(x.shape[0], rows) for x in part.inputs[:carries])
    ):
        return None
    return t.record(replace(scan, attributes={**scan.attributes, "bodies": (part,), "parts": parts}))


def _shares(batch: Size) -> tuple[Size, Size]:
    """The number of parts, which is even or 1, and the rows of each: a size of its own, if they may differ."""
    most = 1 + minimum(batch // _ROWS, 1) * (2 * minimum(maximum(batch // (2 * _ROWS), 1), _MOST_PARTS // 2) - 1)
    if not isinstance(batch, int) or not isinstance(most, int):
        return most, Dim("rows#", max=min(bounds(batch)[1], LARGEST_SIZE))
    equal = next((parts for parts in range(most, most // 2, -2) if batch % parts == 0), None)
    return (equal, batch // equal) if equal else (most, Dim("rows#", min=batch // most, max=batch // most + 1))


def _for_rows(body: Graph, changing: tuple[Node, ...], batch: Size, rows: Size) -> Graph | None:
    new = {node: shortened(node, (), batch, rows) for node in changing if same(node.shape[:1], (batch,))}
    for node in body.nodes:
        if any(x in new for x in node.operands):
            pairs = list(zip(node.operands, cut_operands(node, batch) or (), strict=False))
            if not pairs or any(is_cut != (x in new) and x.op is not Backend.full for x, is_cut in pairs):
                return None
            operands = [new.get(x) or (shortened(x, (), batch, rows) if is_cut else x) for x, is_cut in pairs]
            new[node] = shortened(node, operands, batch, rows)
    if not all(x in new for x in body.outputs):
        return None
    return Graph(tuple(new.get(x, x) for x in body.inputs), tuple(new[x] for x in body.outputs))
