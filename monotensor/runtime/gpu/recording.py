"""An entry point worked out for one set of sizes: its buffers' sizes, and its dispatches with their uniforms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ..errors import BackendError
from .arrays import Memory
from .device import UNIFORM, UNIFORM_BYTES, Command, Device, Pipeline
from .format import LARGEST_INDEX, NOTHING, SCRATCH, STATUS, Code, DispatchCode, KernelCode, Role, Step, evaluate
from .pool import Buffer
from .tiling import Tile, best_way

Sizes: TypeAlias = dict[str, int]
Buffers: TypeAlias = Mapping[Role, Buffer]

_WORDS = UNIFORM_BYTES // 4
_KEPT_COMMANDS = 256  # of a recording, for different sets of buffers; but always those for eight sets


@dataclass(frozen=True, eq=False)
class Dispatch:
    name: str  # of its launch
    shader: int
    roles: tuple[Role, ...]
    tasks: int
    uniforms: tuple[int, ...]
    is_split: bool


@dataclass(frozen=True, eq=False)
class Fork:
    """A step that needs a value from the device: a branch, or a loop with a test."""

    step: Step
    sizes: Sizes
    paths: dict[object, "Recording"] = field(default_factory=dict)


@dataclass(frozen=True)
class _Kernel:
    sizes: Sizes
    scratch: int
    dispatches: list[tuple[DispatchCode, int, int]]  # with their tasks, and how many times they run


def _work_out(kernel: KernelCode, sizes: Sizes, units: int) -> _Kernel:
    sizes, variant = dict(sizes), None
    if (choice := kernel["choice"]) is not None:
        tiles = [tile and Tile(*tile) for tile in choice["tiles"]]
        tile, sizes[choice["splits"]] = best_way(tiles, *[evaluate(x, sizes) for x in choice["sizes"]], units=units)
        variant = tiles.index(tile)
    for name, formula in kernel["named"]:
        sizes[name] = evaluate(formula, sizes)
    chosen = [x for x in kernel["dispatches"] if x["variant"] == variant]
    counted = [(x, evaluate(x["tasks"], sizes), evaluate(x["times"], sizes)) for x in chosen]
    counted = [(x, tasks, times) for x, tasks, times in counted if tasks > 0 and times > 0]
    used = [sizes.get(name, 0) for x, _, _ in counted for name in x["sizes"]] + [tasks for _, tasks, _ in counted]
    # A thread's number is rounded up to whole workgroups, so some room is left.
    if (
        largest := max([0, *used, *[evaluate(x, sizes) for x in kernel["indices"] if counted]])
    ) > LARGEST_INDEX - 2**16:
        raise MemoryError(f"a GPU counts in 32 bits, and this would take it to {largest:,}; work on smaller parts")
    scratch = max([0, *[evaluate(formula, sizes) for owner, formula in kernel["scratch"] if owner == variant]])
    return _Kernel(sizes, scratch, counted)


def launches(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from [step] if "kernel" in step else []
        for block in (step.get("body", ()), step.get("after", ()), *step.get("branches", ())):
            yield from launches(block)


class Sized:
    """`outputs` are shapes. `needs` has the bytes of each buffer that is neither an input nor an output."""

    def __init__(self, device: Device, code: Code, entry: int, sizes: Sizes, pipeline: Callable[[int], Pipeline]):
        self.device, self.code, self.pipeline, own = device, code, pipeline, code["entries"][entry]
        self.outputs = [tuple(evaluate(size, sizes) for size in shape) for shape in own["outputs"]]
        self.needs = {("workspace", number): evaluate(size, sizes) for number, size in enumerate(own["slots"])}
        numbers = {step["kernel"] for step in launches(own["steps"])}
        self._kernels = {number: _work_out(code["kernels"][number], sizes, device.units) for number in numbers}
        shaders = [code["shaders"][x["shader"]] for kernel in self._kernels.values() for x, _, _ in kernel.dispatches]
        if any(role == SCRATCH for shader in shaders for role, _ in shader["bindings"]):
            self.needs[SCRATCH, 0] = max(kernel.scratch for kernel in self._kernels.values())
        if own["fails"]:
            self.needs[STATUS, 0] = 4
        if any(role[0] == NOTHING for step in launches(own["steps"]) for role, _ in step["buffers"]):
            self.needs[NOTHING, 0] = 0
        self.items = list(self.unrolled(own["steps"], sizes))

    def unrolled(self, steps: Sequence[Step], sizes: Sizes) -> Iterator[Dispatch | Fork]:
        for step in steps:
            if "kernel" in step:
                yield from self._dispatches(step, sizes)
            elif "times" in step:
                for turn in range(times := evaluate(step["times"], sizes)):
                    yield from self.unrolled(step["body"], sizes | {step["counter"]: turn})
                yield from self.unrolled(step["after"], sizes | {step["counter"]: times})
            else:
                yield Fork(step, sizes)

    def _dispatches(self, step: Step, sizes: Sizes) -> Iterator[Dispatch]:
        kernel, places = self._kernels[step["kernel"]], step["buffers"]
        starts = self.code["kernels"][step["kernel"]]["bases"]
        known = kernel.sizes | {name: evaluate(places[number][1], sizes) // unit for number, name, unit in starts}
        for each, tasks, times in kernel.dispatches:
            bindings = self.code["shaders"][each["shader"]]["bindings"]
            roles = tuple((x, 0) if isinstance(x, str) else tuple(places[x][0]) for x, _ in bindings)
            for turn in range(times):
                values = (tasks, *[known.get(name, turn) for name in each["sizes"]])
                yield Dispatch(step["name"], each["shader"], roles, tasks, values, each["is_split"])


class Recording:
    """Some steps, with their uniforms on the device. For buffers that it has seen, it creates nothing."""

    def __init__(self, sized: Sized, items: list[Dispatch | Fork]) -> None:
        self.sized, self.items = sized, items
        rows = {x.uniforms: None for x in items if isinstance(x, Dispatch)}
        self._offsets = {row: number * UNIFORM_BYTES for number, row in enumerate(rows)}
        table = np.zeros((len(rows), _WORDS), np.int32)
        for number, row in enumerate(rows):
            if len(row) > _WORDS:
                raise BackendError(f"a GPU kernel takes at most {_WORDS - 1} run-time sizes; fix some in the Spec")
            table[number, : len(row)] = row
        self._uniforms = Memory(sized.device, table.nbytes, "the sizes of the dispatches", UNIFORM).write(table)
        self._roles = list(
            {role: None for x in items if isinstance(x, Dispatch) for role in x.roles if role[0] != "weights"}
        )
        self._bound: dict[tuple[int, ...], list[list[Command] | Fork]] = {}
        self._groups: dict[tuple[int, ...], Any] = {}

    def bound(self, buffers: Buffers) -> list[list[Command] | Fork]:
        """Runs of commands, and the forks between them."""
        key = tuple([buffers[role].serial for role in self._roles])
        if (found := self._bound.get(key)) is None:
            if len(self._bound) >= max(_KEPT_COMMANDS // max(len(self.items), 1), 8):
                self._bound, self._groups = {}, {}
            found = []
            for item in self.items:
                if isinstance(item, Fork):
                    found.append(item)
                elif found and isinstance(found[-1], list):
                    found[-1].append(self._command(item, buffers))
                else:
                    found.append([self._command(item, buffers)])
            self._bound[key] = found
        return found

    def _command(self, dispatch: Dispatch, buffers: Buffers) -> Command:
        device, pipeline = self.sized.device, self.sized.pipeline(dispatch.shader)
        own = [buffers[x] for x in dispatch.roles]
        key = (dispatch.shader, *[buffer.serial for buffer in own])
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = device.bind_group(pipeline, self._uniforms.buffer, own)
        return device.command(pipeline, group, self._offsets[dispatch.uniforms], dispatch.tasks, dispatch)

    def path(self, fork: Fork, name: object, steps: Sequence[Step], turn: int = 0) -> "Recording":
        """One of the ways on from a fork. Only whether a loop's turn is odd matters, to where its carries lie."""
        if (name, turn) not in fork.paths:
            sizes = fork.sizes | ({fork.step["counter"]: turn} if "counter" in fork.step else {})
            # Another thread's must stay: its commands may be waiting to be submitted, and need its uniforms.
            fork.paths.setdefault((name, turn), Recording(self.sized, list(self.sized.unrolled(steps, sizes))))
        return fork.paths[name, turn]
