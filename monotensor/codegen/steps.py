"""The steps of an entry point: a tree of launches, loops and branches, over buffers that have no place yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from monotensor.codegen.kernels.kinds import Kernel
from monotensor.tensors.graph import Node
from monotensor.tensors.symbolic import Dim, Size

Region: TypeAlias = Literal["weights", "state", "workspace", "inputs", "outputs"]
MOST_SEATS = 64  # threads that can take the steps of one loop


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
    """Return if a kernel has failed. State is written after one, or put back by its `undo`, so it is then as it was."""

    undo: tuple[Step, ...] = ()


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` `limit` times, or while the bool at `limit` is true. `after` sees the counter's final value.

    If it has a `seat`, its steps depend on nothing that another writes, so threads may take them. Each thread is then
    in a seat of its own, which says where its temporary buffers lie.
    """

    counter: Dim
    limit: Size | Place
    body: tuple[Step, ...]
    after: tuple[Step, ...]
    seat: Dim | None = None
    rows: tuple[Dim, Size] | None = None  # a size that differs from step to step, and its value


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Place
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


Step: TypeAlias = Launch | Check | Loop | Branch


def blocks(step: Step) -> tuple[tuple[Step, ...], ...]:
    """The lists of steps inside a step."""
    if isinstance(step, Check):
        return (step.undo,)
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


def changed(steps: Sequence[Step], change: Callable[[Launch], Launch]) -> tuple[Step, ...]:
    """The same tree, with other launches."""

    def one(step: Step) -> Step:
        match step:
            case Launch():
                return change(step)
            case Loop():
                return replace(step, body=changed(step.body, change), after=changed(step.after, change))
            case Branch():
                return replace(step, if_true=changed(step.if_true, change), if_false=changed(step.if_false, change))
        return step

    return tuple(map(one, steps))


def temporary(size: Size) -> Place:
    return Place(Storage("workspace", size=size))
