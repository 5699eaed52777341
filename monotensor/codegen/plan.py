"""The plan of a program: the steps of each entry point, and where every buffer lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from monotensor.codegen.memory import Slot, aligned, lay_out
from monotensor.codegen.pairs import in_pairs
from monotensor.codegen.source import EntryPoint, Source
from monotensor.codegen.stepper import Stepper
from monotensor.codegen.steps import Launch, Loop, Place, Step, Storage, blocks, flat, places
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.symbolic import Size, key


@dataclass(frozen=True, eq=False)
class EntryPlan:
    entry: EntryPoint
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    slots: tuple[Slot[Storage], ...]
    starts: dict[Storage, Size]  # in the workspace
    workspace_bytes: Size

    @property
    def launches(self) -> list[Launch]:
        return [step for step in flat(self.steps) if isinstance(step, Launch)]

    def offset(self, place: Place) -> Size:
        """In bytes, from the start of the place's region, or of its input or output."""
        storage = place.storage
        return place.offset + (0 if storage.region in ("inputs", "outputs") else self.starts.get(storage, storage.at))

    def key(self) -> Iterator[str]:
        yield f"entry {[key(size) for size in (*self.entry.sizes, self.workspace_bytes)]} {self.entry.returns}"
        for c in (guard.condition for guard in self.entry.guards):
            yield f"guard {key(c.left)} {c.relation} {key(c.right)}"
        for role, nodes in (("input", self.inputs), ("output", self.outputs)):
            yield from (f"{role} {node.dtype} {[key(size) for size in node.shape]}" for node in nodes)
        for step in flat(self.steps):
            where = [(x.storage.region, x.storage.at, key(self.offset(x))) for x in places(step)]
            yield f"{type(step).__name__} {where} {list(map(len, blocks(step)))}"
            if isinstance(step, Launch):
                yield step.kernel.key
            elif isinstance(step, Loop):
                yield f"{step.counter} {step.seat} {isinstance(step.limit, Place) or key(step.limit)}"
                yield from map(key, step.rows or ())


@dataclass(frozen=True, eq=False)
class Plan:
    """The weights lie in the order of their first use, and end with the part of the first state that is not zero."""

    source: Source
    entries: tuple[EntryPlan, ...]
    weights: dict[Node, int]
    state: dict[str, int]
    state_bytes: int
    initial_offset: int
    initial_bytes: int

    @property
    def weight_bytes(self) -> int:
        return self.initial_offset + self.initial_bytes

    def contents(self) -> list[tuple[int, NDArray[Any]]]:
        """The arrays that make up the weights, by offset."""
        arrays = {at: node.data for node, at in self.weights.items() if node.data is not None and node.data.size}
        initial = [(at, self.source.state[name]) for name, at in self.state.items() if at < self.initial_bytes]
        return [*arrays.items(), *[(self.initial_offset + at, array) for at, array in initial]]

    def key(self) -> str:
        """Everything that the generated code depends on. The values of weights are no part of it."""
        return "\n".join(line for plan in self.entries for line in plan.key())


def plan_program(source: Source, bindings: int | None = None) -> Plan:
    """`bindings` is given for a GPU: the buffers that one kernel may have."""
    state: dict[str, int] = {}
    state_bytes = initial_bytes = 0
    is_zero = {name: not array.tobytes().strip(b"\0") for name, array in source.state.items()}
    for name in sorted(source.state, key=is_zero.__getitem__):
        state[name] = state_bytes
        state_bytes += int(aligned(source.state[name].nbytes))
        initial_bytes = initial_bytes if is_zero[name] else state_bytes
    weights = _Weights()
    on_cpu = bindings is None
    entries = tuple(_plan_entry(*each, Stepper(weights.place, bindings), state, on_cpu) for each in source)
    return Plan(source, entries, weights.offsets, state, state_bytes, weights.end, initial_bytes)


class _Weights:
    def __init__(self) -> None:
        self.offsets: dict[Node, int] = {}
        self.end = 0
        self._by_array: dict[int, int] = {}  # nodes in different bodies may hold one array

    def place(self, node: Node) -> Place:
        assert node.data is not None
        if id(node.data) not in self._by_array:
            self._by_array[id(node.data)] = self.end
            self.end += int(aligned(node.data.nbytes))
        self.offsets[node] = self._by_array[id(node.data)]
        return Place(Storage("weights", self.offsets[node]))


def _plan_entry(entry: EntryPoint, graph: Graph, stepper: Stepper, state: dict[str, int], on_cpu: bool) -> EntryPlan:
    inputs, outputs = graph.inputs[: len(entry.inputs)], graph.outputs[: entry.outputs]
    given = [Place(Storage("inputs", number)) for number in range(len(inputs))]
    reads = [Place(Storage("state", state[name])) for name in entry.reads]
    results = [Place(Storage("outputs", number)) for number in range(len(outputs))]
    read_at = {name: number for number, name in enumerate(entry.reads, len(inputs))}
    old = [*range(len(inputs) - entry.overwrites, len(inputs)), *[read_at[name] for name in entry.writes]]
    steps = stepper.renewing(in_pairs(graph), given + reads, results, old)

    slots, starts, end = lay_out(steps, lambda storage: storage.region == "workspace", centred=on_cpu)
    return EntryPlan(entry, inputs, outputs, tuple(steps), tuple(slots), starts, end)
