"""Decides which values are stored, and which are computed inside the kernels that use them.

One pass from the outputs back. When it reaches a node, every use of the node is known as a kernel and an index. The
node joins those kernels if that is legal and profitable; otherwise it is stored, and starts a kernel of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from monotensor.codegen.kernels.anchors import ANCHORS, anchor_for, storage_order, streamed
from monotensor.codegen.kernels.bindings import cuts_for
from monotensor.codegen.kernels.formula import cycles
from monotensor.codegen.kernels.groups import PLACING, ROW_WISE, UPDATES, Group, Use, groups_for
from monotensor.codegen.kernels.views import (
    Axis,
    axis,
    coordinates,
    extents,
    is_tangled,
    source_index,
)
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import bool_
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Graph, Node
from monotensor.tensors.layout import flatten, unbroadcast, unflatten
from monotensor.tensors.ops import Control, Elementwise, Reduction, View
from monotensor.tensors.symbolic import Shape, Variable, at_most, product, same, variables

_LEAVES = (INPUT, CONSTANT, PROJECT)
_LARGEST_GROUP = 96  # nodes: more saves little memory traffic, and spills registers
_CHEAP_PATTERN = 8  # cycles up to which a value made only from ranges and literals is recomputed at every use


@dataclass(frozen=True)
class Fusion:
    units: list[Group | Node]  # kernels and control-flow nodes, in the order in which they run
    stored: dict[Node, str]  # and why


def fuse(graph: Graph, most_buffers: int | None = None) -> Fusion:
    """With `most_buffers`, a kernel that needs more is cut in two, and the graph is fused again."""
    cuts: list[Node] = []
    while True:
        fuser = _Fuser(graph, light_masks=most_buffers is not None)
        fuser.store(cuts, "its user's kernel could not bind all that it reads")
        fusion = fuser.run()
        groups = [unit for unit in fusion.units if isinstance(unit, Group)]
        found = [node for group in groups for node in cuts_for(group, most_buffers)] if most_buffers else []
        if not found:
            return fusion
        cuts += found


class _Fuser:
    def __init__(self, graph: Graph, light_masks: bool) -> None:
        """With `light_masks`, what is made from a bool input counts as a pattern: to a GPU that beats a dispatch."""
        self.graph = graph
        self.uses: dict[Node, dict[object, tuple[Group, Use]]] = defaultdict(dict)
        self.stored = dict.fromkeys(graph.outputs, "it is a result")
        self.patterns: dict[Node, int] = {}  # the cost of values that read no memory
        for node in graph.nodes:
            if node.op in (Backend.full, Backend.iota) or (light_masks and node.op is INPUT and node.dtype == bool_):
                self.patterns[node] = 0
            elif isinstance(node.op, View | Elementwise) and all(x in self.patterns for x in node.operands):
                own = cycles(node.op.name) if isinstance(node.op, Elementwise) else 1
                if (total := own + sum(self.patterns[x] for x in node.operands)) <= _CHEAP_PATTERN:
                    self.patterns[node] = total

    def run(self) -> Fusion:
        units: list[Group | Node] = []
        for node in reversed(self.graph.nodes):
            uses = list(self.uses.pop(node, {}).values())
            if isinstance(node.op, Control):
                units.append(node)
                self.store(node.operands, f"{node.op} takes it")
            if node.op in _LEAVES or not (uses or node in self.stored):
                continue
            reason = self.stored.get(node) or self.illegal(node, uses) or self.unprofitable(node, uses)
            if reason is None:
                for group, use in uses:
                    self.join(group, use)
                continue
            self.stored[node] = reason
            if node.op in UPDATES and len(self.graph.users[node.operands[0]]) > 1:
                # The new values may come from the old ones. Worked out first, they let the update be in place.
                self.store(
                    [x for x in node.operands[1:] if x not in self.patterns], f"{node.op} may overwrite its source"
                )
            for group in reversed(list(groups_for(node))):
                units.append(group)
                use = Use(group.root, coordinates(group.axes), group.axes)
                self.join(group, use) if group.root is node or group.root.op is Backend.full else self.need(group, use)
                self.need_indices(group, 0)
        return Fusion(units[::-1], self.stored)

    def store(self, nodes: Iterable[Node], reason: str) -> None:
        for node in nodes:
            self.stored.setdefault(node, reason)

    def illegal(self, node: Node, uses: list[tuple[Group, Use]]) -> str | None:
        if node.op in PLACING:
            return "it lays its parts out in memory"
        if node.op in ROW_WISE:
            return "it works on whole rows"
        if node.op not in ANCHORS and not isinstance(node.op, Reduction):
            return None
        if len(uses) > 1:
            return "it is used in several places"
        group, use = uses[0]
        if group.indirect or (group.root.op in ROW_WISE and group.root is group.target):
            return f"its user is the {group.target.op} kernel"
        if group.anchor is not None:
            return f"its user is already the {group.anchor.node.op} kernel"
        if isinstance(node.op, Reduction):
            return None if _row_axes(group, use) is not None else "its user does not run along the same rows"
        if group.inner is not None:
            return "its user is a reduction"
        return None if storage_order(group, use) is not None else "its user does not take each element once, by rows"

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
        if node.op is Backend.dynamic_slice or (
            node.op is Backend.gather and len(node.operands[0].shape) >= len(node.operands)
        ):
            return None  # whole rows, which are as quick to read from the table as from a copy
        return "it would be computed again and again" if _repeats(uses[0][1]) else None

    def need(self, group: Group, use: Use) -> Use:
        self.uses[use.node].setdefault((group, use.key), (group, use))
        return use

    def join(self, group: Group, use: Use) -> None:
        """Compute a node inside a group, which then needs the node's operands."""
        node, index, loops = use.node, use.index, use.loops
        known = len(group.lookups)
        operands: list[Use]
        if isinstance(node.op, View):
            operands = [Use(node.operands[0], source_index(node, index), loops)]
        elif isinstance(node.op, Reduction):
            operands = [_enter_reduction(group, use)]
        elif node.op in ANCHORS:
            group.anchor = anchor_for(group, use)
            operands = group.anchor.operands
            self.store(streamed(group.anchor), f"{node.op} reads it many times")
        elif node.op is Backend.gather:
            table, *indices = node.operands
            operands = [Use(table, group.indexed(table.shape, indices, index, loops), loops)]
        elif node.op is Backend.dynamic_slice:
            whole, starts = node.operands[0], dict(zip(node.attributes["axes"], node.operands[1:], strict=True))
            operands = [Use(whole, group.shifted(whole.shape, node.shape, starts, index), loops)]
        elif node.op in ROW_WISE:
            along = node.attributes.get("axis", len(index) - 1)
            group.inner = axis("r", node.operands[0].shape[along])
            operands = [
                Use(
                    x,
                    (*index[:along], group.inner.coordinate, *index[along + 1 :]),
                    (*loops[:along], group.inner, *loops[along + 1 :]),
                )
                for x in node.operands
            ]
        else:
            operands = [Use(x, unbroadcast(index, x.shape), loops) for x in node.operands]
        group.members[use.key] = node, [self.need(group, operand) for operand in operands]
        self.need_indices(group, known)

    def need_indices(self, group: Group, first: int) -> None:
        for use, _ in list(group.lookups.values())[first:]:
            self.need(group, use)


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
