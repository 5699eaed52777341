"""Anchors: the heavy operations that have a kernel of their own, with the axes that it runs over."""

from itertools import permutations

from monotensor.codegen.kernels.groups import Anchor, Group, Use
from monotensor.codegen.kernels.narrow import encoded
from monotensor.codegen.kernels.stencils import DEPTHWISE, FROM_TILES, TO_TILES
from monotensor.codegen.kernels.views import (
    Axis,
    axes_over,
    axis,
    coordinates,
    extents,
    is_constant,
    nest,
    offset_behind,
    viewed,
)
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Node
from monotensor.tensors.layout import flatten, regroup, unbroadcast, unflatten
from monotensor.tensors.symbolic import Shape, at_most, product, same

ANCHORS = (Backend.matmul, Backend.attention, DEPTHWISE, TO_TILES, FROM_TILES)
_MANY_ROWS = 100  # over which the cost of streaming the right operand once more does not show


def storage_order(group: Group, use: Use) -> tuple[int, ...] | None:
    """An order of an anchor's axes, the last staying last, in which its elements are those of the group's root."""
    shape, rank = use.node.shape, len(use.index)
    position = flatten(coordinates(group.axes), extents(group.axes))
    if same(product(shape), product(extents(group.axes))):
        for leading in permutations(range(rank - 1)) if rank <= 5 else [range(rank - 1)]:
            order = (*leading, rank - 1)
            if same(flatten([use.index[at] for at in order], [shape[at] for at in order]), position):
                return order
    return None


def anchor_for(group: Group, use: Use) -> Anchor:
    node, order = use.node, storage_order(group, use)
    assert order is not None
    axes, index, operands = (_multiplying if node.op in ANCHORS[:2] else _stencil)(node)
    in_root = regroup([index[at] for at in order], [node.shape[at] for at in order], extents(group.axes))
    return Anchor(node, axes, in_root, operands)


def _multiplying(node: Node) -> tuple[tuple[Axis, ...], Shape, list[Use]]:
    """The axes are the batch, the result's row and column, the depth and, for attention, the key."""
    split = len(node.shape) - 2
    if node.op is Backend.matmul and len(node.operands[1].shape) == 2:
        # Against one right operand, every leading axis only adds rows. But if enough rows are fixed, as the places of
        # an image may be, the axes before them stay a batch, so that the tiles and their offsets are fixed too.
        fixed = next(at for at in range(len(node.shape)) if isinstance(product(node.shape[at:-1]), int))
        split = fixed if at_most(_MANY_ROWS, product(node.shape[fixed:-1])) else 0
    elif node.op is Backend.matmul and is_constant(node.operands[1]) and same(node.operands[1].shape[-3], 1):
        split -= 1  # that axis too only adds rows
    batch, rows = axes_over(node.shape[:split], "b"), node.shape[split:-1]
    row, column = axis("m", product(rows)), axis("n", node.shape[-1])
    depth = axis("k", node.operands[0].shape[-1])
    index = (*coordinates(batch), *unflatten(row.coordinate, rows), column.coordinate)

    def operand(number: int, *along: Axis) -> Use:
        x = node.operands[number]
        return Use(x, unbroadcast((*index[:-2], *coordinates(along)), x.shape), (*batch, *along))

    if node.op is Backend.matmul:
        left = Use(node.operands[0], unbroadcast((*index[:-1], depth), node.operands[0].shape), ())
        return (
            (*batch, row, column, depth),
            index,
            [left, *[operand(number, depth, column) for number in range(1, len(node.operands))]],
        )
    keys = axis("j", node.operands[1].shape[-2])
    operands = [operand(0, row, depth), operand(1, keys, depth), operand(2, keys, column), operand(3, row, keys)]
    return (*batch, row, column, depth, keys), index, [*operands, operand(4)]


def _stencil(node: Node) -> tuple[tuple[Axis, ...], Shape, list[Use]]:
    """The axes are the result's, and then those of the first operand that the result lacks."""
    axes, source = axes_over(node.shape, "o"), node.operands[0]
    index = coordinates(axes)
    if node.op is FROM_TILES:
        _, y, down, across, x, _ = axes_over(source.shape, "t")
        at = coordinates((axes[0], y, down, across, x, axes[-1]))
        return (*axes, y, x, down, across), index, [Use(source, at, ())]
    shared = axes if node.op is DEPTHWISE else (*axes[:2], *axes[4:])
    taps = axes_over(source.shape[len(shared) :], "t")
    operands = [Use(source, coordinates((*shared, *taps)), ())]
    operands += [Use(weight, coordinates((*taps, axes[-1])), ()) for weight in node.operands[1:]]
    return (*axes, *taps), index, operands


def _is_narrow(weight: Node) -> bool:
    return encoded(weight) is not weight


def streamed(anchor: Anchor) -> list[Node]:
    """What must lie in memory, because the kernel reads it many times: a view's source, if its loops can walk that."""
    op = anchor.node.op
    loops = anchor.axes[-1:] if op is Backend.matmul else anchor.axes[-3:]
    nodes: list[Node] = []
    first: Shape = ()
    for operand in anchor.operands[1:3] if op is Backend.attention else anchor.operands:
        offset, source = offset_behind(operand.node, operand.index), viewed(operand.node)
        nests = [None if offset is None else nest(offset, loop) for loop in loops]
        # A product can walk its left operand with nested loops. Attention, as a source, stores in any order for free.
        nested = op is Backend.matmul and operand is anchor.operands[0] and source.op is not Backend.attention
        walkable = all(each is not None and (nested or len(each) == 1 or same(each, first)) for each in nests)
        first = nests[0] or () if nested and walkable else ()  # the same loops walk the right one
        laid_out = op is Backend.matmul and operand is not anchor.operands[0] and _is_narrow(anchor.node.operands[1])
        nodes.append(source if walkable or laid_out or op not in ANCHORS[:2] else operand.node)
    return nodes
