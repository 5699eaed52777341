"""Groups: the nodes of one kernel, each with the index at which it is needed. `fusion` decides what joins them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from monotensor.codegen.kernels.views import (
    COPY,
    PACK,
    Axis,
    axes_over,
    axis,
    coordinates,
    offset_behind,
    packed_index,
    viewed,
)
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Node
from monotensor.tensors.layout import flatten, unbroadcast
from monotensor.tensors.symbolic import Shape, Size, Variable, at_most, key

# These are a copy of their first operand, which is then written to where data says.
UPDATES = (Backend.dynamic_update_slice, Backend.scatter)
# These are stored by writing each of their parts to its place.
PLACING = (Backend.concat, Backend.pad, *UPDATES, PACK, COPY)
# These need a whole row at once, and store it themselves.
ROW_WISE = (Backend.cumulative, Backend.sort, Backend.argsort, Backend.top_k, Backend.fourier)


@dataclass(frozen=True, eq=False)
class Use:
    """An element that a group needs, inside loops over `loops`."""

    node: Node
    index: Shape
    loops: tuple[Axis, ...]

    @property
    def key(self) -> tuple[object, ...]:
        return self.node, *map(key, self.index)


@dataclass(frozen=True, eq=False)
class Anchor:
    """The heavy operation of a group, whose epilogue the rest of the group is. `axes` are those of its kernel."""

    node: Node
    axes: tuple[Axis, ...]
    index: Shape  # of the result's element in the group's root, in these axes
    operands: list[Use]


@dataclass(eq=False)
class Group:
    """A kernel in the making. It writes `root`, over `axes`, to `store` in the buffer of `target`."""

    target: Node
    root: Node
    axes: tuple[Axis, ...]
    store: Size = 0
    members: dict[tuple[object, ...], tuple[Node, list[Use]]] = field(default_factory=dict)  # with their operands
    lookups: dict[Variable, tuple[Use, bool]] = field(default_factory=dict)  # indices from data, and if they may wrap
    inner: Axis | None = None  # what its reductions run along
    row: int = 0  # how many trailing `axes` are `inner`
    anchor: Anchor | None = None
    indirect: bool = False  # whether data decides where it writes

    @property
    def outer(self) -> tuple[Axis, ...]:
        return self.axes[: len(self.axes) - self.row]

    def look_up(self, use: Use, count: Size, *, wraps: bool) -> Size:
        """An element of a tensor as a coordinate in `range(count)`. Only one that comes from data needs a check."""
        source, known = viewed(use.node), None
        # A scatter takes the elements along an axis of its store to be apart, so where they may meet, data decides.
        if source.op is Backend.iota and not (self.indirect and _may_overlap(use.node)):
            known = offset_behind(use.node, use.index)
        elif source.op is Backend.full:
            known = source.attributes["value"]
        if known is None or not (at_most(0, known) and at_most(known + 1, count)):
            known = axis(f"g{len(self.lookups)}", count)
            self.lookups[known] = use, wraps
        return known

    def indexed(self, table: Shape, indices: Sequence[Node], index: Shape, loops: tuple[Axis, ...]) -> Shape:
        """The place in a table of the element of `table[indices]` at `index`."""
        split = len(index) - (len(table) - len(indices))
        uses = [Use(node, unbroadcast(index[:split], node.shape), loops) for node in indices]
        return *[self.look_up(use, size, wraps=True) for use, size in zip(uses, table, strict=False)], *index[split:]

    def shifted(self, whole: Shape, part: Shape, starts: dict[int, Node], index: Shape) -> Shape:
        """The place in the whole of a part's element, where the part starts at offsets from data."""
        moves = {at: self.look_up(Use(x, (), ()), whole[at] - part[at] + 1, wraps=False) for at, x in starts.items()}
        return tuple(coordinate + moves.get(at, 0) for at, coordinate in enumerate(index))


def _may_overlap(view: Node) -> bool:
    """Whether a view may come to one element of its source twice, other than along an axis that it ignores."""
    while view.op in (Backend.broadcast_to, Backend.permute, Backend.strided_slice):
        (view,) = view.operands
    while view.op in (Backend.reshape, Backend.permute, Backend.strided_slice):
        (view,) = view.operands
    return view.op is not Backend.iota


def _part(node: Node, root: Node, corner: Sequence[Size] | None = None) -> Group:
    axes = axes_over(root.shape)
    index = [at + start for at, start in zip(coordinates(axes), corner or [0] * len(axes), strict=True)]
    return Group(
        node, root, axes, flatten(packed_index(tuple(index), (), node.shape) if node.op is PACK else index, node.shape)
    )


def groups_for(node: Node) -> Iterator[Group]:
    """The kernels that fill a stored node, in the order in which they must run."""
    rank = len(node.shape)
    if node.op not in PLACING:
        yield _part(node, node)
    elif node.op is Backend.concat:
        along, corner = node.attributes["axis"], list[Size]([0] * rank)
        for root in node.operands:
            yield _part(node, root, corner)
            corner[along] += root.shape[along]
    elif node.op is Backend.pad:
        yield from _padding(node)
    else:
        yield _part(node, node.operands[0])
    if node.op in UPDATES:
        _, update, *indices = node.operands
        group = Group(node, update, axes_over(update.shape), indirect=True)
        if node.op is Backend.scatter:
            index = group.indexed(node.shape, indices, coordinates(group.axes), group.axes)
        else:
            starts = dict(zip(node.attributes["axes"], indices, strict=True))
            index = group.shifted(node.shape, update.shape, starts, coordinates(group.axes))
        group.store = flatten(index, node.shape)
        yield group


def _padding(node: Node) -> Iterator[Group]:
    """The two margins of each axis, which span the inside of the axes before it; and then the inside itself."""
    (inside,), widths = node.operands, node.attributes["widths"]
    corner = [before for before, _ in widths]
    for at, (before, after) in enumerate(widths):
        for start, width in ((0, before), (before + inside.shape[at], after)):
            shape = (*inside.shape[:at], width, *node.shape[at + 1 :])
            filled = {"shape": shape, "value": node.attributes["value"], "dtype": node.dtype}
            margin = Node(Backend.full, (), filled, shape, node.dtype)
            yield _part(node, margin, [*corner[:at], start, *[0] * (len(widths) - at - 1)])
    yield _part(node, inside, corner)
