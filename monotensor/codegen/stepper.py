"""Turns a graph into steps: its kernels in order, with control flow as loops and branches around them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from monotensor.codegen.cut import Cut, nodes_within
from monotensor.codegen.kernels.calls import Call
from monotensor.codegen.kernels.kinds import Product, RowWise
from monotensor.codegen.kernels.rebasing import rebased
from monotensor.codegen.kernels.scratch import stages
from monotensor.codegen.memory import aligned, byte_size, lay_out
from monotensor.codegen.steps import (
    MOST_SEATS,
    Branch,
    Check,
    Launch,
    Loop,
    Place,
    Step,
    changed,
    temporary,
)
from monotensor.codegen.undo import early_check, saved, undoing, updates_between
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import COND, SCAN, WHILE
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import Type
from monotensor.tensors.routines import CALL
from monotensor.tensors.symbolic import Dim, Size, ceil_div, minimum, product, same, substitute

_ALIKE_SHADERS = 8  # from here, one shader that is told where to start beats compiling them all


def _leaf(like: Node | Type) -> Node:
    return Node(INPUT, (), {}, like.shape, like.dtype)


class Stepper:
    """Turns graphs into steps. `weight` gives the place of a constant.

    For a GPU, `bindings` is how many buffers a kernel may have. Its schedules see to their own stages and scratch.
    """

    def __init__(self, weight: Callable[[Node], Place], bindings: int | None = None) -> None:
        self._weight, self._bindings = weight, bindings
        self._counters = (Dim(f"step#{number}") for number in itertools.count())

    def steps(self, graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place]) -> list[Step]:
        """The steps that compute a graph's outputs into their places, none of which is an input's."""
        return self._placed(Cut(graph, self._bindings), inputs, outputs)

    def renewing(
        self, graph: Graph, inputs: Sequence[Place], results: Sequence[Place], old: Sequence[int]
    ) -> list[Step]:
        """The steps of an entry point. The outputs after its results replace the inputs with the numbers in `old`.

        They are written in place where that is safe. The others are computed aside, and copied over the old at the end.
        """
        count = len(results)
        new = {at: x for at, x in zip(old, graph.outputs[count:], strict=True) if x is not graph.inputs[at]}
        # The check in a while loop would return with some updates made and others not.
        undoes = all(node.op is not WHILE for node in nodes_within(graph.nodes))
        chains = {at: updates_between(graph.inputs[at], x) for at, x in new.items() if undoes}
        kept = {update: saved(update) for chain in chains.values() for update in chain}
        # Until the check, an input that is not updated stays as it is, and so needs no copy.
        intact = {x: inputs[at] for at, x in enumerate(graph.inputs) if not chains.get(at)}
        notes = {x: temporary(byte_size(x)) for nodes in kept.values() for x in nodes if x not in intact}
        # An embedding's gradient comes last. Checked only then, it would hold back every update and its operands.
        vetted = [x for x in graph.nodes if new and x.op is Backend.scatter and len(x.operands) == 3 and x not in kept]
        checks = list(map(early_check, vetted))
        whole = replace(graph, outputs=(*graph.outputs[:count], *new.values(), *notes, *checks))
        cut = Cut(whole, self._bindings, dict(enumerate(new, count)), list(kept), vetted)
        aside = {at: temporary(byte_size(new[at])) for n, at in enumerate(new, count) if n not in cut.in_place}
        undo = [
            step
            for at in chains
            for update in (() if at in aside else chains[at])
            for step in self.steps(
                undoing(update), [inputs[at], *[notes.get(x) or intact[x] for x in kept[update]]], [inputs[at]]
            )
        ]
        outputs = [*results, *[aside.get(at, inputs[at]) for at in new], *notes.values()]
        outputs += [temporary(byte_size(x)) for x in checks]
        steps = [Check(tuple(undo)) if isinstance(step, Check) else step for step in self._placed(cut, inputs, outputs)]
        return steps + self.copies([new[at] for at in aside], list(aside.values()), [inputs[at] for at in aside])

    def _placed(self, cut: Cut, inputs: Sequence[Place], outputs: Sequence[Place]) -> list[Step]:
        known = dict(zip((*cut.graph.inputs, *cut.graph.outputs), (*inputs, *outputs), strict=True))

        def place_of(node: Node) -> Place:
            line = []
            while node not in known and node in cut.heir:
                line.append(node)
                node = cut.heir[node]
            if node not in known:
                known[node] = self._weight(node) if node.op is CONSTANT else temporary(byte_size(node))
            known.update(dict.fromkeys(line, known[node]))
            return known[node]

        steps: list[Step] = []
        on_cpu, kernels = self._bindings is None, [unit.kernel for unit, _ in cut.units if isinstance(unit, Launch)]
        shared = rebased(kernels, least_alike=1 if on_cpu else _ALIKE_SHADERS)
        for unit, nodes in cut.units:
            buffers = tuple(map(place_of, nodes))
            if isinstance(unit, Node):
                taken = {x.attributes["index"]: place_of(x) for x in cut.graph.users[unit] if x.op is PROJECT}
                steps += self._control(unit, list(buffers), taken)
            elif isinstance(unit, Check):
                steps.append(unit)
            elif len(buffers) != 2 or buffers[0] is not buffers[1]:  # else it would copy a buffer onto itself
                kernel, moves = shared.get(unit.kernel, (unit.kernel, {}))
                moved = [Place(x.storage, x.offset + moves[at]) if at in moves else x for at, x in enumerate(buffers)]
                launch = replace(unit, kernel=kernel, buffers=tuple(moved))
                steps += self._staged(launch, kernel) if on_cpu and isinstance(kernel, RowWise) else [launch]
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
        if node.op is CALL:
            kernel = Call.of(node, on_gpu=self._bindings is not None)
            result = Node(CALL, (), {}, kernel.fit.shape, kernel.buffers[0])
            return [Launch(kernel, (taken[0], *operands), result, (), "a routine writes it")]
        if node.op is COND:
            if_true, if_false = (tuple(self._branch(body, operands[1:], taken)) for body in bodies)
            return [Branch(operands[0], if_true, if_false)]

        if "parts" in node.attributes:
            return [self._in_parts(node, node.attributes["parts"], operands, taken)]
        return self._loop(node, operands, taken)

    def _branch(self, body: Graph, given: list[Place], taken: dict[int, Place]) -> list[Step]:
        """A result in the place of an operand is new `State`. Then the check is past, and nothing here can fail."""
        apart = {at: place for at, place in taken.items() if place not in given}
        old = {at: given.index(place) for at, place in taken.items() if at not in apart}
        wanted = replace(body, outputs=tuple(body.outputs[at] for at in (*apart, *old)))
        if not old:
            return self.steps(wanted, given, list(apart.values()))
        return [x for x in self.renewing(wanted, given, [*apart.values()], [*old.values()]) if not isinstance(x, Check)]

    def _in_parts(self, node: Node, parts: Size, operands: list[Place], taken: dict[int, Place]) -> Loop:
        """A node whose body is that of one part of the batch. Each seat has temporary buffers of its own."""
        part, seat, (body,) = next(self._counters), next(self._counters), node.attributes["bodies"]
        batch, rows = node.operands[0].shape[0], body.inputs[0].shape[0]
        # The rows of a scan may not share out evenly. Then they are a size that each part sets.
        uneven = rows if node.op is SCAN and isinstance(rows, Dim) else None
        first, stop = batch * part // parts, batch * (part + 1) // parts

        def own(place: Place, like: Node, is_cut: bool = True) -> Place:
            before = part * byte_size(like) if uneven is None else substitute(byte_size(like), {uneven: first})
            return Place(place.storage, place.offset + before) if is_cut else place

        outputs = {at: own(place, body.outputs[at]) for at, place in taken.items()}
        if node.op is SCAN:
            cut = [not same(whole, byte_size(x)) for whole, x in zip(_step_bytes(node), body.inputs, strict=True)]
            steps = self._loop(node, list(map(own, operands, body.inputs, cut)), outputs)
        else:
            inputs = [own(place, body.inputs[at], at < node.attributes["cut"]) for at, place in enumerate(operands)]
            steps = self._branch(body, inputs, outputs)
        outside = {place.storage for place in (*operands, *taken.values())}
        _, starts, size = lay_out(steps, lambda x: x.region == "workspace" and x not in outside, centred=True)
        size = size if uneven is None else substitute(size, {uneven: ceil_div(batch, parts)})
        seats = temporary(minimum(parts, MOST_SEATS) * size).storage

        def moved(x: Place) -> Place:
            return Place(seats, seat * size + starts[x.storage] + x.offset) if x.storage in starts else x

        seated = changed(steps, lambda x: replace(x, buffers=tuple(map(moved, x.buffers))))
        return Loop(part, parts, seated, (), seat, None if uneven is None else (uneven, stop - first))

    def _loop(self, node: Node, operands: list[Place], taken: dict[int, Place]) -> list[Step]:
        (body,), count, counter = node.attributes["bodies"], node.attributes["carries"], next(self._counters)
        given, ys = operands[count:], {index: taken[index] for index in taken if index >= count}
        carries = body.inputs[:count]
        cut = Cut(
            replace(body, outputs=(*body.outputs[:count], *[body.outputs[index] for index in ys])), self._bindings
        )
        # A carry has two buffers, which the steps read and write in turn, unless it is only updated.
        halves = [0 if cut.inherits(i, i) else aligned(byte_size(x)) for i, x in enumerate(carries)]
        wholes = [temporary(size + byte_size(x)) for size, x in zip(halves, carries, strict=True)]

        def half(turn: Size) -> list[Place]:
            return [x if same(n, 0) else Place(x.storage, n * (turn % 2)) for x, n in zip(wholes, halves, strict=True)]

        limit: Size | Place = half(counter)[0] if node.op is not SCAN else node.attributes["length"]
        if not isinstance(limit, Place):
            at = limit - 1 - counter if node.attributes["reverse"] else counter

            def row(place: Place, size: Size) -> Place:
                return Place(place.storage, place.offset + at * size)

            given[: node.attributes["xs"]] = map(row, given[: node.attributes["xs"]], _step_bytes(node)[count:])
            ys = {index: row(place, _result_bytes(node, body.outputs[index])) for index, place in ys.items()}
        inside = self._placed(cut, [*half(counter), *given], [*half(counter + 1), *ys.values()])
        inside = [_alternating(step, counter) for step in inside]
        kept = [index for index in taken if index < count]
        after = self.copies([carries[i] for i in kept], [half(counter)[i] for i in kept], [taken[i] for i in kept])
        # What a failed kernel leaves behind could keep a loop going for ever.
        inside += [Check()] * isinstance(limit, Place)
        return [*self.copies(carries, operands[:count], half(0)), Loop(counter, limit, tuple(inside), tuple(after))]


def _step_bytes(scan: Node) -> list[Size]:
    """How much of each operand one step takes, for the whole batch."""
    sequences = range(scan.attributes["carries"], scan.attributes["carries"] + scan.attributes["xs"])
    return [product(x.shape[at in sequences :]) * x.dtype.itemsize for at, x in enumerate(scan.operands)]


def _result_bytes(scan: Node, result: Node) -> Size:
    """How much of a result one step gives, for the whole batch."""
    if "parts" not in scan.attributes:
        return byte_size(result)
    rows: Size = scan.attributes["bodies"][0].inputs[0].shape[0]
    return byte_size(result) // rows * scan.operands[0].shape[0]


def _alternating(step: Step, counter: Dim) -> Step:
    """Tell a product that it is run again and again, so that it can make use of what the last run left in cache."""
    if isinstance(step, Launch) and isinstance(step.kernel, Product) and step.kernel.packed:
        return replace(step, kernel=replace(step.kernel, turn=counter))
    return step
