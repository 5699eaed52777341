"""The steps of an entry point: a tree of launches, loops and branches, over buffers that have no place yet."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from monotensor.codegen.kernels.assemble import assemble
from monotensor.codegen.kernels.fusion import fuse
from monotensor.codegen.kernels.groups import PLACING, ROW_WISE, Group
from monotensor.codegen.kernels.kinds import Kernel, Product, RowWise
from monotensor.codegen.kernels.scratch import stages
from monotensor.codegen.kernels.views import COPY, is_reshape, viewed
from monotensor.codegen.memory import aligned, byte_size
from monotensor.tensors.control import COND, SCAN
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import Type
from monotensor.tensors.symbolic import Dim, Size, product, same

Region: TypeAlias = Literal["weights", "state", "workspace", "inputs", "outputs"]


@dataclass(frozen=True, eq=False)
class Storage:
    """A buffer: at a byte offset into the weights or state, the input or output with a number, or in the workspace."""

    region: Region
    at: int = 0
    size: Size = 0  # in bytes, of one in the workspace


@dataclass(frozen=True, eq=False)
class Place:
    """Where a value lies. Inside a loop, the byte offset may depend on the loop's counter."""

    storage: Storage
    offset: Size = 0


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    buffers: tuple[Place, ...]
    target: Node
    fused: tuple[Node, ...]
    reason: str  # why its result is stored, not fused into its users


@dataclass(frozen=True)
class Check:
    """Return if a kernel has failed. State is written only after one, so a failed call leaves it as it was."""


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` `limit` times, or while the bool at `limit` is true. `after` sees the counter's final value."""

    counter: Dim
    limit: Size | Place
    body: tuple[Step, ...]
    after: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Place
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


Step: TypeAlias = Launch | Check | Loop | Branch


def blocks(step: Step) -> tuple[tuple[Step, ...], ...]:
    """The lists of steps inside a step."""
    if isinstance(step, Loop):
        return step.body, step.after
    return (step.if_true, step.if_false) if isinstance(step, Branch) else ()


def places(step: Step) -> tuple[Place, ...]:
    """What a step itself reads or writes."""
    match step:
        case Launch():
            return step.buffers
        case Branch(Place() as place) | Loop(_, Place() as place):
            return (place,)
    return ()


def flat(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in blocks(step):
            yield from flat(block)


def temporary(size: Size) -> Place:
    return Place(Storage("workspace", size=size))


def _leaf(like: Node | Type) -> Node:
    return Node(INPUT, (), {}, like.shape, like.dtype)


class Stepper:
    """Turns graphs into steps. `weight` gives the place of a constant."""

    def __init__(self, weight: Callable[[Node], Place]) -> None:
        self._weight = weight
        self._counters = (Dim(f"step#{number}") for number in itertools.count())

    def steps(self, graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place]) -> list[Step]:
        """The steps that compute a graph's outputs into their places, none of which is an input's."""
        results: dict[Node, Place] = {}
        for node, place in zip(graph.outputs, outputs, strict=True):
            if viewed(node).op in (PROJECT, *PLACING, *ROW_WISE) and is_reshape(node) and viewed(node) not in results:
                node = viewed(node)  # which is stored in any case, and so might as well be stored here
            placed = node in results or node.op in (INPUT, CONSTANT)
            results[Node(COPY, (node,), {}, node.shape, node.dtype) if placed else node] = place
        graph = replace(graph, outputs=tuple(results))
        known = dict(zip(graph.inputs, inputs, strict=True)) | results

        def place_of(node: Node) -> Place:
            if node not in known:
                known[node] = self._weight(node) if node.op is CONSTANT else temporary(byte_size(node))
            return known[node]

        fusion = fuse(graph)
        steps: list[Step] = []
        for unit in fusion.units:
            if not isinstance(unit, Group):
                taken = {x.attributes["index"]: place_of(x) for x in graph.users[unit] if x.op is PROJECT}
                steps += self._control(unit, list(map(place_of, unit.operands)), taken)
            elif not same(product(unit.root.shape), 0):
                kernel, nodes = assemble(unit)
                fused = tuple(dict.fromkeys(node for node, _ in reversed(unit.members.values())))
                launch = Launch(kernel, tuple(map(place_of, nodes)), unit.target, fused, fusion.stored[unit.target])
                steps += self._staged(launch, kernel) if isinstance(kernel, RowWise) else [launch]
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
        # Each carry has two buffers, which the steps read and write in turn.
        carries = body.inputs[:count]
        pairs = [(temporary(2 * aligned(byte_size(x))).storage, aligned(byte_size(x))) for x in carries]

        def half(turn: Size) -> list[Place]:
            return [Place(storage, size * (turn % 2)) for storage, size in pairs]

        given, ys = operands[count:], {index: taken[index] for index in taken if index >= count}
        limit: Size | Place = half(counter)[0] if node.op is not SCAN else node.attributes["length"]
        if not isinstance(limit, Place):
            at = limit - 1 - counter if node.attributes["reverse"] else counter

            def row(place: Place, like: Node) -> Place:
                return Place(place.storage, place.offset + at * byte_size(like))

            given[: node.attributes["xs"]] = map(row, given[: node.attributes["xs"]], body.inputs[count:])
            ys = {index: row(place, body.outputs[index]) for index, place in ys.items()}
        body = replace(body, outputs=(*body.outputs[:count], *[body.outputs[index] for index in ys]))
        inside = self.steps(body, [*half(counter), *given], [*half(counter + 1), *ys.values()])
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
