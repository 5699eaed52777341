"""Drafts: kernels as formulas that may still be merged. Their buffers are numbered as the nodes of the whole graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from monotensor.codegen.kernels.formula import Element, Expr, Write, walk
from monotensor.codegen.kernels.groups import UPDATES, Group
from monotensor.codegen.kernels.views import COPY, Axis
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Node
from monotensor.tensors.symbolic import same, variables


class Numbering(dict[Node, int]):
    """Gives each node a number when it is first asked for."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __missing__(self, node: Node) -> int:
        self.nodes.append(node)
        return self.setdefault(node, len(self))


@dataclass(frozen=True, eq=False)
class Draft:
    """It does all `writes` at each point of `axes`, or along `group.inner` there. `operands` are the anchor's."""

    group: Group
    axes: tuple[Axis, ...]
    writes: tuple[Write, ...]
    operands: tuple[Expr, ...]
    fused: tuple[Node, ...]

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(*self.writes, *self.operands)

    @cached_property
    def loads(self) -> list[Element]:
        return [expr for expr in self.exprs if isinstance(expr, Element)]

    @cached_property
    def reads(self) -> frozenset[int]:
        return frozenset(load.buffer for load in self.loads)

    @cached_property
    def written(self) -> frozenset[int]:
        return frozenset(write.buffer for write in self.writes)

    @property
    def row_writes(self) -> Sequence[Write]:
        """Those that fill a whole row of a reduction."""
        inner = self.group.inner
        return [write for write in self.writes if inner is not None and inner in variables(write.offset)]

    @property
    def copied(self) -> Node | None:
        """The node that it copies, if that is all it does."""
        group = self.group
        plain = group.target.op in (*UPDATES, COPY) and not group.indirect and not self.fused and len(self.writes) == 1
        return group.root if plain else None

    def may_overwrite(self, old: int, new: int) -> bool:
        """Whether two buffers may be one: if it reads the old, then only the element that it is about to write."""
        if old not in self.reads:
            return True
        anchor, places = self.group.anchor, [write.offset for write in self.writes if write.buffer == new]
        once = len(places) == 1 and not self.row_writes and (anchor is None or anchor.node.op is Backend.matmul)
        streamed = any(isinstance(x, Element) and x.buffer == old for x in walk(*self.operands))
        return once and not streamed and all(same(x.offset, places[0]) for x in self.loads if x.buffer == old)
