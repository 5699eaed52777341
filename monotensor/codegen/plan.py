"""The plan of a program: which kernels each entry point launches, and where every buffer lies."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from monotensor.codegen.kernels.assemble import assemble
from monotensor.codegen.kernels.fusion import COPY, fuse
from monotensor.codegen.kernels.kinds import Kernel
from monotensor.codegen.memory import Slot, aligned, plan_slots
from monotensor.codegen.source import EntryPoint, Source
from monotensor.tensors.graph import CONSTANT, INPUT, Graph, Node
from monotensor.tensors.symbolic import Size, key, product, same


@dataclass(frozen=True, eq=False)
class Place:
    """A byte offset into the weights, state or workspace, or the number of an input or output."""

    region: Literal["weights", "state", "workspace", "inputs", "outputs"]
    at: Size

    def __repr__(self) -> str:
        return f"{self.region}[{self.at}]"


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    buffers: tuple[Place, ...]
    target: Node
    fused: tuple[Node, ...]
    reason: str  # why its result is stored, not fused into its users


@dataclass(frozen=True)
class Check:
    """Return if a kernel has failed. State is written only after this, so a failed call leaves it as it was."""


Step: TypeAlias = Launch | Check


@dataclass(frozen=True, eq=False)
class EntryPlan:
    entry: EntryPoint
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    slots: tuple[Slot, ...]
    workspace_bytes: Size

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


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
        arrays = [(at, node.data) for node, at in self.weights.items() if node.data is not None]
        initial = [(at, self.source.state[name]) for name, at in self.state.items() if at < self.initial_bytes]
        return arrays + [(self.initial_offset + at, array) for at, array in initial]

    def key(self) -> str:
        """Everything that the generated code depends on. The values of weights are no part of it."""
        lines = []
        for plan in self.entries:
            conditions = [guard.condition for guard in plan.entry.guards]
            lines.append(f"entry {[key(size) for size in (*plan.entry.sizes, plan.workspace_bytes)]}")
            lines += [f"guard {key(c.left)} {c.relation} {key(c.right)}" for c in conditions]
            for role, nodes in (("input", plan.inputs), ("output", plan.outputs)):
                lines += [f"{role} {node.dtype} {[key(size) for size in node.shape]}" for node in nodes]
            for step in plan.steps:
                launch = step if isinstance(step, Launch) else None
                lines.append(
                    f"{launch.kernel.key} {[(x.region, key(x.at)) for x in launch.buffers]}" if launch else "check"
                )
        return "\n".join(lines)


def plan_program(source: Source) -> Plan:
    state: dict[str, int] = {}
    state_bytes = initial_bytes = 0
    is_zero = {name: not array.tobytes().strip(b"\0") for name, array in source.state.items()}
    for name in sorted(source.state, key=is_zero.__getitem__):
        state[name] = state_bytes
        state_bytes += int(aligned(source.state[name].nbytes))
        initial_bytes = initial_bytes if is_zero[name] else state_bytes
    weights = _Weights()
    entries = tuple(_plan_entry(entry, graph, weights, state) for entry, graph in source)
    return Plan(source, entries, weights.offsets, state, state_bytes, weights.end, initial_bytes)


class _Weights:
    def __init__(self) -> None:
        self.offsets: dict[Node, int] = {}
        self.end = 0

    def place(self, node: Node) -> Place:
        if node not in self.offsets:
            assert node.data is not None
            self.offsets[node] = self.end
            self.end += int(aligned(node.data.nbytes))
        return Place("weights", self.offsets[node])


def _copy(node: Node) -> Node:
    return Node(COPY, (node,), {}, node.shape, node.dtype)


def _plan_entry(entry: EntryPoint, graph: Graph, weights: _Weights, state: dict[str, int]) -> EntryPlan:
    # Each result and each new state is computed into a buffer of its own.
    results: dict[Node, None] = {}
    for node in graph.outputs:
        results[_copy(node) if node in results or node.op in (INPUT, CONSTANT) else node] = None
    graph = replace(graph, outputs=tuple(results))
    inputs, outputs = graph.inputs[: len(entry.inputs)], graph.outputs[: entry.outputs]
    updates = graph.outputs[entry.outputs :]
    commit = Graph(tuple(Node(INPUT, (), {}, x.shape, x.dtype) for x in updates), ())
    commit = replace(commit, outputs=tuple(map(_copy, commit.inputs)))

    places = {node: Place("inputs", number) for number, node in enumerate(inputs)}
    places |= {node: Place("outputs", number) for number, node in enumerate(outputs)}
    in_state = zip((*graph.inputs[len(inputs) :], *commit.outputs), (*entry.reads, *entry.writes), strict=True)
    places |= {node: Place("state", state[name]) for node, name in in_state}

    alias = dict(zip(commit.inputs, updates, strict=True))
    work, writes = _launches(graph), _launches(commit)
    touched = [tuple(alias.get(node, node) for node in nodes) for _, nodes in (*work, *writes)]
    places |= {node: weights.place(node) for nodes in touched for node in nodes if node.op is CONSTANT}
    slots = plan_slots(touched, places)
    end: Size = 0
    for slot in slots:
        places |= dict.fromkeys(slot.nodes, Place("workspace", end))
        end += slot.size

    steps: list[Step] = [
        replace(launch, buffers=tuple(places[node] for node in nodes))
        for (launch, _), nodes in zip((*work, *writes), touched, strict=True)
    ]
    steps[len(work) : len(work)] = [Check()] * bool(writes)
    return EntryPlan(entry, inputs, outputs, tuple(steps), tuple(slots), end)


def _launches(graph: Graph) -> list[tuple[Launch, tuple[Node, ...]]]:
    """The launches of a graph, still without places, each with the nodes in its buffers."""
    fusion = fuse(graph)
    launches = []
    for group in fusion.groups:
        if not same(product(group.root.shape), 0):
            kernel, nodes = assemble(group)
            fused = tuple(dict.fromkeys(node for node, _ in reversed(group.members.values())))
            launches.append((Launch(kernel, (), group.target, fused, fusion.stored[group.target]), nodes))
    return launches
