"""Says which operations make each example's rows from that example's own, and rewrites them for fewer examples."""

from collections.abc import Sequence
from dataclasses import replace

from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Node
from monotensor.tensors.ops import Elementwise, Reduction
from monotensor.tensors.symbolic import Size, same


def has_rows(node: Node, batch: Size) -> bool:
    """Whether the first axis gives each example of a batch as many rows."""
    return bool(node.shape) and not same(node.shape[0], 0) and same(node.shape[0] // batch * batch, node.shape[0])


def cut_operands(node: Node, batch: Size) -> list[bool] | None:
    """Which operands have the node's rows; the others are the same for all of them. None if it mixes examples."""
    if not has_rows(node, batch) or not _keeps_rows(node):
        return None
    if node.op is Backend.reshape:
        return [True] if has_rows(node.operands[0], batch) else None
    cut = [x.ndim == node.ndim and same(x.shape[0], node.shape[0]) for x in node.operands]
    if node.op is Backend.conv or (node.op is Backend.matmul and node.ndim == 2):
        return [True, False] if cut[0] else None
    shared = [x.ndim < node.ndim or same(x.shape[0], 1) for x in node.operands]
    return cut if any(cut) and all(map(max, cut, shared)) else None


def _keeps_rows(node: Node) -> bool:
    """Whether an operation with as many rows as its operands makes each from theirs."""
    options = node.attributes
    match node.op:
        case Backend.strided_slice:
            return bool(options["steps"][0] == 1)
        case Backend.permute:
            return bool(options["axes"][0] == 0)
        case Backend.concat:
            return bool(options["axis"] != 0)
        case Backend.pool | Reduction():
            return 0 not in options["axes"]
        case Backend.attention:
            return node.ndim > 2 and not node.operands[4].shape
        case Backend.reshape | Backend.broadcast_to | Backend.pad | Backend.matmul | Backend.conv | Backend.dequantize:
            return True
    return isinstance(node.op, Elementwise)


def shortened(node: Node, operands: Sequence[Node], batch: Size, examples: Size) -> Node:
    shape = (node.shape[0] // batch * examples, *node.shape[1:])
    attributes = {**node.attributes, "shape": shape} if "shape" in node.attributes else node.attributes
    return replace(node, operands=tuple(operands), attributes=attributes, shape=shape)
