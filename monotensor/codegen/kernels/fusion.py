"""Decides which values are stored, and which are computed inside the kernels that use them.

One pass from the outputs back. When it reaches a node, every use of the node is known as a kernel and an index. The
node joins those kernels if that is legal and profitable; otherwise it is stored, and starts a kernel of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations

from monotensor.codegen.kernels.formula import cycles
from monotensor.codegen.kernels.views import (
    PACK,
    Axis,
    axes_over,
    axis,
    coordinates,
    extents,
    is_tangled,
    offset_behind,
    packed_index,
    source_index,
    stride,
    viewed,
)
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import CONSTANT, INPUT, Graph, Node
from monotensor.tensors.layout import flatten, unbroadcast, unflatten
from monotensor.tensors.ops import Elementwise, Op, Reduction, Type, View
from monotensor.tensors.symbolic import Shape, Size, Variable, at_most, key, product, same, variables

COPY = Op(lambda op, x: Type(x.shape, x.dtype)).named("copy")  # gives a value a second place

_ANCHORS = (Backend.matmul, Backend.attention)
_LEAVES = (INPUT, CONSTANT)
_LARGEST_GROUP = 96  # nodes: more saves little memory traffic, and spills registers
_CHEAP_PATTERN = 8  # cycles up to which a value made only from ranges and literals is recomputed at every use


@dataclass(frozen=True, eq=False)
class Use:
    """An element that a group needs, inside loops over `loops`."""

    node: Node
    index: Shape
    loops: tuple[Axis, ...]

    @property
    def key(self) -> tuple[object, ...]:
        return self.node, *map(key, self.index)


@dataclass(eq=False)
class Group:
    """A kernel in the making. It writes `root`, over `axes`, to `store` in the buffer of `target`."""

    target: Node
    root: Node
    axes: tuple[Axis, ...]
    store: Size
    members: dict[tuple[object, ...], tuple[Node, list[Use]]] = field(default_factory=dict)  # with their operands
    lookups: dict[Variable, Use] = field(default_factory=dict)  # indices that come from data
    inner: Axis | None = None  # what its reductions run along
    row: int = 0  # how many trailing `axes` are `inner`
    anchor: Anchor | None = None

    @property
    def outer(self) -> tuple[Axis, ...]:
        return self.axes[: len(self.axes) - self.row]


@dataclass(frozen=True, eq=False)
class Anchor:
    """The product or attention of a group. Its `axes` end with the result's row and column, then the summed ones."""

    node: Node
    axes: tuple[Axis, ...]
    position: Size  # of the result's element in the group's root, in these axes
    operands: list[Use]


@dataclass(frozen=True)
class Fusion:
    groups: list[Group]  # in the order in which they run
    stored: dict[Node, str]  # and why


def fuse(graph: Graph) -> Fusion:
    return _Fuser(graph).run()


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.uses: dict[Node, dict[object, tuple[Group, Use]]] = defaultdict(dict)
        self.stored = dict.fromkeys(graph.outputs, "it is a result")
        self.patterns: dict[Node, int] = {}  # the cost of values that read no memory
        for node in graph.nodes:
            if node.op in (Backend.full, Backend.iota):
                self.patterns[node] = 0
            elif isinstance(node.op, View | Elementwise) and all(x in self.patterns for x in node.operands):
                own = cycles(node.op.name) if isinstance(node.op, Elementwise) else 1
                if (total := own + sum(self.patterns[x] for x in node.operands)) <= _CHEAP_PATTERN:
                    self.patterns[node] = total

    def run(self) -> Fusion:
        groups: list[Group] = []
        for node in reversed(self.graph.nodes):
            uses = list(self.uses.pop(node, {}).values())
            if node.op in _LEAVES or not (uses or node in self.stored):
                continue
            reason = self.stored.get(node) or self.illegal(node, uses) or self.unprofitable(node, uses)
            if reason is None:
                for group, use in uses:
                    self.join(group, use)
                continue
            self.stored[node] = reason
            for group in _groups_for(node):
                groups.append(group)
                use = Use(group.root, coordinates(group.axes), group.axes)
                self.join(group, use) if group.root is node else self.need(group, use)
        return Fusion(groups[::-1], self.stored)

    def illegal(self, node: Node, uses: list[tuple[Group, Use]]) -> str | None:
        if node.op in (Backend.concat, PACK, COPY):
            return "it lays its parts out in memory"
        if node.op not in _ANCHORS and not isinstance(node.op, Reduction):
            return None
        if len(uses) > 1:
            return "it is used in several places"
        group, use = uses[0]
        if group.anchor is not None:
            return f"its user is already the {group.anchor.node.op} kernel"
        if isinstance(node.op, Reduction):
            return None if _row_axes(group, use) is not None else "its user does not run along the same rows"
        if group.inner is not None:
            return "its user is a reduction"
        return None if _storage_order(group, use) is not None else "its user does not take each element once, by rows"

    def unprofitable(self, node: Node, uses: list[tuple[Group, Use]]) -> str | None:
        if node.op in (Backend.full, Backend.iota):
            return None
        room = _LARGEST_GROUP * (3 if isinstance(node.op, View) or node in self.patterns else 2) // 2
        if any(len(group.members) >= room for group, _ in uses):
            return "its user's kernel is full"
        if any(is_tangled(use.index) for _, use in uses):
            return "its user's index is too tangled"
        if isinstance(node.op, View) or node in self.patterns:
            return None
        if len(uses) > 1:
            return "it is used in several places"
        if node.op is Backend.gather and len(node.operands[0].shape) >= len(node.operands):
            return None  # whole rows, which are as quick to read from the table as from a copy
        return "it would be computed again and again" if _repeats(uses[0][1]) else None

    def need(self, group: Group, use: Use) -> Use:
        self.uses[use.node].setdefault((group, use.key), (group, use))
        return use

    def join(self, group: Group, use: Use) -> None:
        """Compute a node inside a group, which then needs the node's operands."""
        node, index, loops = use.node, use.index, use.loops
        operands: list[Use]
        if isinstance(node.op, View):
            operands = [Use(node.operands[0], source_index(node, index), loops)]
        elif isinstance(node.op, Reduction):
            operands = [_enter_reduction(group, use)]
        elif node.op in _ANCHORS:
            group.anchor = _anchor(group, use)
            operands = group.anchor.operands
            self.store_streamed(group.anchor)
        elif node.op is Backend.gather:
            operands = [self.gathered(group, use)]
        else:
            operands = [Use(x, unbroadcast(index, x.shape), loops) for x in node.operands]
        group.members[use.key] = node, [self.need(group, operand) for operand in operands]

    def gathered(self, group: Group, use: Use) -> Use:
        table, *indices = use.node.operands
        split = len(use.index) - (len(table.shape) - len(indices))
        chosen: list[Size] = []
        for node, size in zip(indices, table.shape, strict=False):
            at = unbroadcast(use.index[:split], node.shape)
            known = offset_behind(node, at) if viewed(node).op is Backend.iota else None
            if known is None or not at_most(known + 1, size):
                known = axis(f"g{len(group.lookups)}", size)
                group.lookups[known] = self.need(group, Use(node, at, use.loops))
            chosen.append(known)
        return Use(table, (*chosen, *use.index[split:]), use.loops)

    def store_streamed(self, anchor: Anchor) -> None:
        """An operand that an inner loop streams must lie in memory, with a stride along that loop."""
        if anchor.node.op is Backend.matmul:
            streamed = [(operand, anchor.axes[-1:]) for operand in anchor.operands]
        else:
            streamed = [(operand, anchor.axes[-3:]) for operand in anchor.operands[1:3]]
        for operand, loops in streamed:
            offset = offset_behind(operand.node, operand.index)
            strided = offset is not None and all(stride(offset, loop) is not None for loop in loops)
            node = viewed(operand.node) if strided else operand.node
            if node.op not in _LEAVES:
                self.stored.setdefault(node, f"{anchor.node.op} reads it many times")


def _groups_for(node: Node) -> Iterator[Group]:
    """The kernels that fill a stored node: one, or one for each part."""
    start: Size = 0
    for root in node.operands if node.op in (Backend.concat, PACK, COPY) else (node,):
        axes = axes_over(root.shape)
        index = coordinates(axes)
        if node.op is PACK:
            index = packed_index(index, root.shape, node.shape)
        elif node.op is Backend.concat:
            along = node.attributes["axis"]
            index = (*index[:along], index[along] + start, *index[along + 1 :])
            start += root.shape[along]
        yield Group(node, root, axes, flatten(index, node.shape))


def _axes_in(index: Shape) -> set[Variable]:
    return {variable for variable in variables(*index) if isinstance(variable, Axis)}


def _repeats(use: Use) -> bool:
    """Whether the loops come to the same element again. Staying at it in the innermost loops does not count."""
    loops, used = [loop for loop in use.loops if not same(loop.extent, 1)], _axes_in(use.index)
    outer = loops[: len(used)]
    return used != set(outer) or not at_most(product(extents(outer)), product(use.node.shape))


def _reduced_shape(node: Node) -> Shape:
    return tuple(node.operands[0].shape[at] for at in node.attributes["axes"])


def _row_axes(group: Group, use: Use) -> int | None:
    """How many of a group's trailing axes run along a reduction's rows, or None if the reduction does not fit in."""
    length, axes = product(_reduced_shape(use.node)), group.axes
    trailing = all(same(size, 1) for size in use.node.shape[use.node.attributes["axes"][0] :])
    for row in range(len(axes) + 1) if group.inner is None else (group.row,):
        outer, along = axes[: len(axes) - row], axes[len(axes) - row :]
        once = _axes_in(use.index) == _axes_in(coordinates(outer))
        fits = not row or (trailing and same(product(extents(along)), length))
        if once and fits and (group.inner is None or same(group.inner.extent, length)):
            return row
    return None


def _enter_reduction(group: Group, use: Use) -> Use:
    node, reduced = use.node, _reduced_shape(use.node)
    group.row = _row_axes(group, use) or 0
    group.inner = group.inner if group.inner is not None else axis("r", product(reduced))
    along = group.axes[len(group.outer) :] or (group.inner,)
    inside = dict(
        zip(node.attributes["axes"], unflatten(flatten(coordinates(along), extents(along)), reduced), strict=True)
    )
    return Use(node.operands[0], tuple(inside.get(at, x) for at, x in enumerate(use.index)), (*group.outer, *along))


def _storage_order(group: Group, use: Use) -> tuple[int, ...] | None:
    """An order of an anchor's axes, the last staying last, in which its elements are those of the group's root."""
    shape, rank = use.node.shape, len(use.index)
    position = flatten(coordinates(group.axes), extents(group.axes))
    if same(product(shape), product(extents(group.axes))):
        for leading in permutations(range(rank - 1)) if rank <= 5 else [range(rank - 1)]:
            order = (*leading, rank - 1)
            if same(flatten([use.index[at] for at in order], [shape[at] for at in order]), position):
                return order
    return None


def _anchor(group: Group, use: Use) -> Anchor:
    node, order = use.node, _storage_order(group, use)
    assert order is not None
    # Against one right operand, every leading axis only adds rows.
    split = 0 if node.op is Backend.matmul and len(node.operands[1].shape) == 2 else len(node.shape) - 2
    batch, rows = axes_over(node.shape[:split], "b"), node.shape[split:-1]
    row, column = axis("m", product(rows)), axis("n", node.shape[-1])
    depth = axis("k", node.operands[0].shape[-1])
    index = (*coordinates(batch), *unflatten(row.coordinate, rows), column.coordinate)
    position = flatten([index[at] for at in order], [node.shape[at] for at in order])

    def operand(number: int, *along: Axis) -> Use:
        x = node.operands[number]
        return Use(x, unbroadcast((*index[:-2], *coordinates(along)), x.shape), (*batch, *along))

    if node.op is Backend.matmul:
        left = node.operands[0]
        operands = [Use(left, unbroadcast((*index[:-1], depth), left.shape), ()), operand(1, depth, column)]
        return Anchor(node, (*batch, row, column, depth), position, operands)
    keys = axis("j", node.operands[1].shape[-2])
    operands = [operand(0, row, depth), operand(1, keys, depth), operand(2, keys, column), operand(3, row, keys)]
    return Anchor(node, (*batch, row, column, depth, keys), position, [*operands, operand(4)])
