"""The memory plan: values whose lifetimes are disjoint share a slot of the workspace."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from operator import or_
from typing import Generic, TypeVar

from monotensor.codegen.steps import Loop, Step, Storage, blocks, flat, places
from monotensor.codegen.target import ALIGNMENT
from monotensor.tensors.graph import Node
from monotensor.tensors.symbolic import Size, at_most, ceil_div, product, substitute, unproved_maximum, variables

_TYPICAL_SIZE = 64  # stands for a run-time size when slots are compared; the plan is right for any
_SHARED_BYTES = 32 << 10  # a smaller value is seldom shared among threads

T = TypeVar("T")


def byte_size(node: Node) -> Size:
    return product(node.shape) * node.dtype.itemsize


def aligned(size: Size) -> Size:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


@lru_cache(maxsize=1 << 12)
def typical(size: Size, guess: int = _TYPICAL_SIZE) -> int:
    return int(substitute(size, {dim: min(max(dim.low, guess), dim.high) for dim in variables(size)}))


def _covers(larger: Size, smaller: Size) -> bool:
    """A proof takes long to fail, so one example is tried first."""
    return typical(smaller) <= typical(larger) and at_most(smaller, larger)


@dataclass(eq=False)
class Slot(Generic[T]):
    """A stretch of the workspace, as long as the largest value that it ever holds."""

    items: list[T] = field(default_factory=list)
    needs: list[Size] = field(default_factory=list)  # the sizes of which none is known to cover another

    def take(self, item: T, size: Size) -> None:
        self.items.append(item)
        if not any(_covers(need, size) for need in self.needs):
            self.needs = [*(need for need in self.needs if not _covers(size, need)), size]

    @property
    def size(self) -> Size:
        return aligned(reduce(unproved_maximum, self.needs))

    def margin(self, size: Size) -> Size:
        """Where a value starts. In the middle, a thread's part of it covers lines that the same thread had before."""
        return 0 if typical(size) < _SHARED_BYTES else (self.size - size) // (2 * ALIGNMENT) * ALIGNMENT


class _Bookings:
    """Which slots are taken during which steps: a binary tree over the steps, with one bit for each slot.

    A life meets another if that holds its first step, or starts within it.
    """

    def __init__(self, steps: int) -> None:
        self._steps, self._holding, self._starting = steps, [0] * (2 * steps), [0] * (2 * steps)

    def _covering(self, first: int, last: int) -> Iterator[int]:
        low, high = first + self._steps, last + self._steps + 1
        while low < high:
            yield from [low] * (low % 2) + [high - 1] * (high % 2)
            low, high = (low + 1) // 2, high // 2

    def book(self, first: int, last: int) -> int:
        """Take the lowest slot that is free for a whole life, and give its number."""
        leaf, within = first + self._steps, list(self._covering(first, last))
        above = [leaf >> level for level in range(leaf.bit_length())]
        taken = reduce(or_, [self._holding[at] for at in above] + [self._starting[at] for at in within])
        lowest = ~taken & (taken + 1)
        for table, branches in ((self._holding, within), (self._starting, above)):
            for at in branches:
                table[at] |= lowest
        return lowest.bit_length() - 1


def plan_slots(steps: Sequence[Sequence[T]], size_of: Callable[[T], Size]) -> list[Slot[T]]:
    """Slots for the buffers that the steps touch.

    The largest values choose first, so that they share with each other, and the smaller ones fill the gaps.
    """
    lives: dict[T, tuple[int, int]] = {}
    for number, items in enumerate(steps):
        lives |= {item: (lives.get(item, (number,))[0], number) for item in items}
    slots: list[Slot[T]] = []
    bookings = _Bookings(len(steps))
    for item in sorted(lives, key=lambda item: -typical(size_of(item))):
        if (number := bookings.book(*lives[item])) == len(slots):
            slots.append(Slot())
        slots[number].take(item, size_of(item))
    return slots


def lay_out(
    steps: Sequence[Step], is_own: Callable[[Storage], bool], centred: bool
) -> tuple[list[Slot[Storage]], dict[Storage, Size], Size]:
    """The slots for some of the steps' buffers, where each buffer starts, and the bytes of them all."""
    slots = plan_slots([list(filter(is_own, each)) for each in _touched(steps, set())], lambda storage: storage.size)
    starts: dict[Storage, Size] = {}
    end: Size = 0
    for slot in slots:
        starts |= {item: end + (slot.margin(item.size) if centred else 0) for item in slot.items}
        end += slot.size
    return slots, starts, end


def _touched(steps: Sequence[Step], seen: set[Storage]) -> Iterator[list[Storage]]:
    """The buffers that each moment needs. What a loop takes from before, or fills step by step, spans all of it."""
    for step in steps:
        own = [place.storage for place in places(step)]
        if isinstance(step, Loop):
            inside = [place for each in flat(step.body) for place in places(each)]
            own += [x.storage for x in inside if x.storage in seen or step.counter in variables(x.offset)]
        seen.update(own)
        yield own
        for block in blocks(step):
            yield from _touched(block, seen)
        if isinstance(step, Loop):
            yield own
