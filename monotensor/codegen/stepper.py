"""Turns a graph into steps: its kernels in order, with control flow as loops and branches around them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from monotensor.codegen.kernels.assemble import assemble
from monotensor.codegen.kernels.fusion import fuse
from monotensor.codegen.kernels.groups import PLACING, ROW_WISE, UPDATES, Group
from monotensor.codegen.kernels.kinds import Product, RowWise
from monotensor.codegen.kernels.scratch import stages
from monotensor.codegen.kernels.views import COPY, is_reshape, viewed
from monotensor.codegen.memory import aligned, byte_size
from monotensor.codegen.steps import Branch, Check, Launch, Loop, Place, Step, temporary
from monotensor.tensors.control import COND, SCAN
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import Type
from monotensor.tensors.symbolic import Dim, Size, product, same


def _leaf(like: Node | Type) -> Node:
    return Node(INPUT, (), {}, like.shape, like.dtype)


class _Cut:
    """A graph cut into launches and control-flow nodes, each with the nodes in its buffers.

    An update of a value that nothing reads afterwards is its `heir`: it takes over the buffer instead of copying it.
    """

    def __init__(self, graph: Graph, bindings: int | None) -> None:
        results: dict[Node, None] = {}
        for node in graph.outputs:
            if viewed(node).op in (PROJECT, *PLACING, *ROW_WISE) and is_reshape(node) and viewed(node) not in results:
                node = viewed(node)  # which is stored in any case, and so might as well be stored here
            placed = node in results or node.op in (INPUT, CONSTANT)
            results[Node(COPY, (node,), {}, node.shape, node.dtype) if placed else node] = None
        self.graph = replace(graph, outputs=tuple(results))
        self.units: list[tuple[Launch | Node, tuple[Node, ...]]] = []
        fusion, copies = fuse(self.graph, bindings), {}
        for unit in fusion.units:
            if not isinstance(unit, Group):
                self.units.append((unit, unit.operands))
            elif not same(product(unit.root.shape), 0):
                kernel, nodes = assemble(unit, with_scratch=bindings is None)
                fused = tuple(dict.fromkeys(node for node, _ in reversed(unit.members.values())))
                if unit.target.op in (*UPDATES, COPY) and not unit.indirect and not fused:
                    copies[len(self.units)] = unit.root, unit.target
                self.units.append((Launch(kernel, (), unit.target, fused, fusion.stored[unit.target]), nodes))
        last_use = {node: number for number, (_, nodes) in enumerate(self.units) for node in nodes}
        self.heir = {
            old: new
            for number, (old, new) in copies.items()
            if last_use[old] == number and old.op is not CONSTANT and old not in results
        }

    def is_updated_in_place(self, number: int) -> bool:
        """Whether an output is the input with the same number after updates, and so can have its buffer."""
        node = self.graph.inputs[number]
        while node in self.heir:
            node = self.heir[node]
        return node is self.graph.outputs[number]


class Stepper:
    """Turns graphs into steps. `weight` gives the place of a constant.

    For a GPU, `bindings` is how many buffers a kernel may have. Its schedules see to their own stages and scratch.
    """

    def __init__(self, weight: Callable[[Node], Place], bindings: int | None = None) -> None:
        self._weight, self._bindings = weight, bindings
        self._counters = (Dim(f"step#{number}") for number in itertools.count())

    def steps(self, graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place]) -> list[Step]:
        """The steps that compute a graph's outputs into their places, none of which is an input's."""
        return self._placed(_Cut(graph, self._bindings), inputs, outputs)

    def _placed(self, cut: _Cut, inputs: Sequence[Place], outputs: Sequence[Place]) -> list[Step]:
        known = dict(zip((*cut.graph.inputs, *cut.graph.outputs), (*inputs, *outputs), strict=True))

        def place_of(node: Node) -> Place:
            while node not in known and node in cut.heir:
                node = cut.heir[node]
            if node not in known:
                known[node] = self._weight(node) if node.op is CONSTANT else temporary(byte_size(node))
            return known[node]

        steps: list[Step] = []
        for unit, nodes in cut.units:
            buffers = tuple(map(place_of, nodes))
            if isinstance(unit, Node):
                taken = {x.attributes["index"]: place_of(x) for x in cut.graph.users[unit] if x.op is PROJECT}
                steps += self._control(unit, list(buffers), taken)
            elif len(buffers) != 2 or buffers[0] is not buffers[1]:  # else it would copy a buffer onto itself
                launch = replace(unit, buffers=buffers)
                on_cpu = self._bindings is None
                steps += self._staged(launch, unit.kernel) if on_cpu and isinstance(unit.kernel, RowWise) else [launch]
        return steps

    def _staged(self, launch: Launch, kernel: RowWise) -> Iterator[Step]:
        """The launches through which threads share a long row. They all have the same buffers."""
        for stage, times in stages(kernel):
            if same(times, 1):
                yield replace(launch, kernel=replace(kernel, stage=stage))
            elif not same(times, 0):
                turn = next(self._counters)
                yield Loop(turn, times, (replace(launch, kernel=replace(kernel, stage=stage, turn=turn)),), ())

    def copies(self, like: Sequence[Node], sources: Sequence[Place], targets: Sequence[Place]) -> list[Step]:
        leaves = tuple(map(_leaf, like))
        return self.steps(Graph(leaves, leaves), sources, targets)

    def _control(self, node: Node, operands: list[Place], taken: dict[int, Place]) -> list[Step]:
        """`taken` has the place of each result that something uses."""
        bodies: tuple[Graph, ...] = node.attributes["bodies"]
        if node.op is COND:
            wanted = [replace(body, outputs=tuple(body.outputs[index] for index in taken)) for body in bodies]
            if_true, if_false = (tuple(self.steps(body, operands[1:], list(taken.values()))) for body in wanted)
            return [Branch(operands[0], if_true, if_false)]

        (body,), count, counter = bodies, node.attributes["carries"], next(self._counters)
        given, ys = operands[count:], {index: taken[index] for index in taken if index >= count}
        carries = body.inputs[:count]
        cut = _Cut(
            replace(body, outputs=(*body.outputs[:count], *[body.outputs[index] for index in ys])), self._bindings
        )
        # A carry has two buffers, which the steps read and write in turn, unless it is only updated.
        halves = [0 if cut.is_updated_in_place(i) else aligned(byte_size(x)) for i, x in enumerate(carries)]
        wholes = [temporary(size + byte_size(x)) for size, x in zip(halves, carries, strict=True)]

        def half(turn: Size) -> list[Place]:
            return [x if same(n, 0) else Place(x.storage, n * (turn % 2)) for x, n in zip(wholes, halves, strict=True)]

        limit: Size | Place = half(counter)[0] if node.op is not SCAN else node.attributes["length"]
        if not isinstance(limit, Place):
            at = limit - 1 - counter if node.attributes["reverse"] else counter

            def row(place: Place, like: Node) -> Place:
                return Place(place.storage, place.offset + at * byte_size(like))

            given[: node.attributes["xs"]] = map(row, given[: node.attributes["xs"]], body.inputs[count:])
            ys = {index: row(place, body.outputs[index]) for index, place in ys.items()}
        inside = self._placed(cut, [*half(counter), *given], [*half(counter + 1), *ys.values()])
        inside = [_alternating(step, counter) for step in inside]
        kept = [index for index in taken if index < count]
        after = self.copies([carries[i] for i in kept], [half(counter)[i] for i in kept], [taken[i] for i in kept])
        # What a failed kernel leaves behind could keep a loop going for ever.
        inside += [Check()] * isinstance(limit, Place)
        return [*self.copies(carries, operands[:count], half(0)), Loop(counter, limit, tuple(inside), tuple(after))]


def _alternating(step: Step, counter: Dim) -> Step:
    """Tell a product that it is run again and again, so that it can make use of what the last run left in cache."""
    if isinstance(step, Launch) and isinstance(step.kernel, Product) and step.kernel.packed:
        return replace(step, kernel=replace(step.kernel, turn=counter))
    return step
