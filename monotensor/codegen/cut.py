"""Cuts a graph into launches and control-flow nodes, puts them in order, and finds what can be written in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from monotensor.codegen.kernels.assemble import assemble, draft_of
from monotensor.codegen.kernels.drafts import Draft, Numbering
from monotensor.codegen.kernels.fusion import fuse
from monotensor.codegen.kernels.groups import PLACING, ROW_WISE, UPDATES, Group
from monotensor.codegen.kernels.merging import is_open, merged
from monotensor.codegen.kernels.views import COPY, is_reshape, viewed
from monotensor.codegen.ordering import Precedence
from monotensor.codegen.steps import Check, Launch
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import COND, WHILE
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Graph, Node
from monotensor.tensors.routines import CALL
from monotensor.tensors.symbolic import product, same, variables

_MAY_FAIL = (Backend.gather, Backend.dynamic_slice, *UPDATES, Backend.attention, CALL, WHILE)  # a while loop checks
_NEIGHBOURS = 6  # of the kernels that read a value, how many of the latest are tried for a merge


def nodes_within(nodes: Iterable[Node]) -> Iterator[Node]:
    """Some nodes, and all that are in their bodies."""
    for node in nodes:
        yield node
        for body in node.attributes.get("bodies", ()):
            yield from nodes_within(body.nodes)


def _with_own_outputs(graph: Graph) -> Graph:
    """The graph with a different node, which can be stored, for each output."""
    results: dict[Node, None] = {}
    for node in graph.outputs:
        if viewed(node).op in (PROJECT, *PLACING, *ROW_WISE) and is_reshape(node) and viewed(node) not in results:
            node = viewed(node)  # which is stored in any case, and so might as well be stored here
        placed = node in results or node.op in (INPUT, CONSTANT)
        results[Node(COPY, (node,), {}, node.shape, node.dtype) if placed else node] = None
    return replace(graph, outputs=tuple(results))


class Cut:
    """`units` has the launches and control-flow nodes in order, each with the nodes in its buffers.

    An update of a value that nothing reads afterwards is its `heir`: it takes over the buffer instead of copying it.

    `renewed` gives, for the number of each output that is new `State`, that of the input with the old. Then a `Check`
    follows every unit that may fail, and after it the outputs `in_place` are written over their inputs. The updates in
    `undoable` are made before it, and so are any outputs after the new `State`, which serve to undo them
    or to check the indices of the `vetted` scatters.
    """

    def __init__(
        self,
        graph: Graph,
        bindings: int | None,
        renewed: Mapping[int, int] | None = None,
        undoable: Sequence[Node] = (),
        vetted: Sequence[Node] = (),
    ) -> None:
        self._vetted = set(vetted)
        self.graph = _with_own_outputs(graph)
        self._outputs = set(self.graph.outputs)
        self._fusion, self._numbers, self._precedence = fuse(self.graph, bindings), Numbering(), Precedence()
        self._units: dict[int, Draft | Node | Check] = {}
        self._writers, self._readers = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for number, unit in enumerate(self._fusion.units):
            if not isinstance(unit, Group):
                self._add(number, unit)
            elif not same(product(unit.root.shape), 0):
                self._add(number, draft_of(unit, self._numbers))
                self._merge(number, bindings, renewed is None)
        self._overwritten: dict[Node, Node] = {}
        if renewed:
            old_of = {self.graph.outputs[new]: graph.inputs[old] for new, old in renewed.items()}
            self._overwrite(old_of, undoable, self.graph.outputs[max(renewed) + 1 :])
        order = [self._units[number] for number in self._precedence.order(nearest_first=renewed is not None)]
        self.units = [self._finished(unit, with_scratch=bindings is None) for unit in order]
        last_use = {node: number for number, (_, nodes) in enumerate(self.units) for node in nodes}
        self.heir = {
            old: unit.group.target
            for number, unit in enumerate(order)
            if isinstance(unit, Draft) and (old := unit.copied) is not None
            if last_use.get(old) == number and old.op is not CONSTANT and old not in self._outputs
        }
        direct, undone = set(self._overwritten.values()), set(undoable)
        self.in_place = {
            new
            for new, old in (renewed or {}).items()
            if self.graph.outputs[new] in direct or (self.graph.outputs[new] in undone and self.inherits(old, new))
        }

    def inherits(self, given: int, result: int) -> bool:
        """Whether an output is an input after updates, and so can have its buffer."""
        node = self.graph.inputs[given]
        while node in self.heir and node is not self.graph.outputs[result]:
            node = self.heir[node]
        return node is self.graph.outputs[result]

    def _touched(self, unit: Draft | Node) -> tuple[Iterable[int], Iterable[int]]:
        """The buffers that a unit reads, and those that it writes."""
        if isinstance(unit, Draft):
            return unit.reads, unit.written
        return {self._numbers[x] for x in unit.operands}, [self._numbers[x] for x in self.graph.users[unit]]

    def _add(self, number: int, unit: Draft | Node) -> None:
        reads, written = self._touched(unit)
        needed = [*reads, *written] if isinstance(unit, Draft) and unit.group.indirect else reads
        self._precedence.add(number, [writer for buffer in needed for writer in self._writers[buffer]])
        self._enter(number, unit)

    def _enter(self, number: int, unit: Draft | Node) -> None:
        self._units[number] = unit
        for table, buffers in zip((self._readers, self._writers), self._touched(unit), strict=True):
            for buffer in buffers:
                table[buffer].append(number)

    def _leave(self, number: int) -> None:
        unit = self._units.pop(number)
        assert isinstance(unit, Draft)
        for table, buffers in zip((self._readers, self._writers), self._touched(unit), strict=True):
            for buffer in buffers:
                table[buffer].remove(number)

    def _merge(self, number: int, bindings: int | None, repeated: bool) -> None:
        """Merge a kernel with those that it takes values from or shares them with, for as long as any will do."""
        draft = self._units[number]
        if not isinstance(draft, Draft) or not is_open(draft):
            return
        sources = sorted({x for buffer in draft.reads for x in self._writers[buffer]}, reverse=True)
        sharers = sorted({x for buffer in draft.reads | draft.written for x in self._readers[buffer][-_NEIGHBOURS:]})
        nearby = list(islice(reversed(self._units), _NEIGHBOURS))[::-1] if repeated else []
        for other in dict.fromkeys(sources + sharers[::-1] + nearby):
            partner = self._units[other]
            if other == number or not isinstance(partner, Draft) or not is_open(partner):
                continue
            pair = (draft, partner) if draft.written & partner.reads else (partner, draft)
            if self._precedence.can_merge(other, number) and (both := merged(*pair, bindings, repeated)) is not None:
                kept, gone = sorted((other, number))
                self._leave(kept)
                self._leave(gone)
                self._enter(kept, both)
                self._precedence.merge(kept, gone)
                self._merge(kept, bindings, repeated)
                return

    def _overwrite(self, old_of: Mapping[Node, Node], undoable: Sequence[Node], notes: Sequence[Node]) -> None:
        precedence, check = self._precedence, len(self._fusion.units)
        for update in undoable:
            writers, readers = self._writers[self._numbers[update]], self._readers[self._numbers[update.operands[0]]]
            if writers and not precedence.precedes(writers[0], readers):
                precedence.require(writers[0], readers)
        early = [number for node in (*undoable, *notes) for number in self._writers[self._numbers[node]]]
        precedence.add(
            check, [*early, *[number for number, unit in self._units.items() if _may_fail(unit, self._vetted)]]
        )
        self._units[check] = Check()
        for new, old in old_of.items():
            writers, readers = self._writers[self._numbers[new]], self._readers[self._numbers[old]]
            unit = self._units[writers[0]] if len(writers) == 1 else None
            if isinstance(unit, Node):  # each branch sees to it, as a graph with new State of its own
                safe = unit.op is COND and unit.operands[0] is not old and unit.operands.count(old) <= 1
            else:
                safe = isinstance(unit, Draft) and unit.may_overwrite(self._numbers[old], self._numbers[new])
            if safe and not precedence.precedes(writers[0], [check, *readers]):
                precedence.require(writers[0], [check, *readers])
                self._overwritten[old] = new

    def _finished(
        self, unit: Draft | Node | Check, with_scratch: bool
    ) -> tuple[Launch | Node | Check, tuple[Node, ...]]:
        if not isinstance(unit, Draft):
            return unit, unit.operands if isinstance(unit, Node) else ()
        nodes = self._numbers.nodes
        needed = [x for x in unit.writes if self._readers[x.buffer] or nodes[x.buffer] in self._outputs]
        unit = replace(unit, writes=tuple(needed) or unit.writes)
        written = unit.written

        def node_in(buffer: int) -> Node:
            new = self._overwritten.get(nodes[buffer])
            return new if new is not None and self._numbers[new] in written else nodes[buffer]

        kernel, buffers = assemble(unit, node_in, with_scratch)
        return Launch(kernel, (), buffers[0], unit.fused, self._fusion.stored[buffers[0]]), buffers


def _may_fail(unit: Draft | Node | Check, vetted: Container[Node]) -> bool:
    if isinstance(unit, Draft):
        group, stored_by = unit.group, variables(unit.group.store)
        checked = group.target.operands[2] if group.indirect and group.target in vetted else None
        others = [use for at, (use, _) in group.lookups.items() if use.node is not checked or at not in stored_by]
        return bool(others) or any(node.op is Backend.attention for node in unit.fused)
    return isinstance(unit, Node) and any(node.op in _MAY_FAIL for node in nodes_within([unit]))
