"""The memory plan: values whose lifetimes are disjoint share a slot of the workspace."""

from bisect import bisect, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Generic, TypeVar

from monotensor.codegen.target import ALIGNMENT
from monotensor.tensors.graph import Node
from monotensor.tensors.symbolic import Size, at_most, ceil_div, product, substitute, unproved_maximum, variables

_TYPICAL_SIZE = 64  # stands for a run-time size when slots are compared; the plan is right for any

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
    lives: list[tuple[int, int]] = field(default_factory=list)  # the first and last step of each item, sorted
    needs: list[Size] = field(default_factory=list)  # the sizes of which none is known to cover another

    def is_free(self, life: tuple[int, int]) -> bool:
        at = bisect(self.lives, life)
        return (at == 0 or self.lives[at - 1][1] < life[0]) and (at == len(self.lives) or life[1] < self.lives[at][0])

    def take(self, item: T, size: Size, life: tuple[int, int]) -> None:
        self.items.append(item)
        insort(self.lives, life)
        if not any(_covers(need, size) for need in self.needs):
            self.needs = [*(need for need in self.needs if not _covers(size, need)), size]

    @property
    def size(self) -> Size:
        return aligned(reduce(unproved_maximum, self.needs))


def plan_slots(steps: Sequence[Sequence[T]], size_of: Callable[[T], Size]) -> list[Slot[T]]:
    """Slots for the buffers that the steps touch.

    The largest values choose first, so that they share with each other, and the smaller ones fill the gaps.
    """
    lives: dict[T, tuple[int, int]] = {}
    for number, items in enumerate(steps):
        lives |= {item: (lives.get(item, (number,))[0], number) for item in items}
    slots: list[Slot[T]] = []
    for item in sorted(lives, key=lambda item: -typical(size_of(item))):
        slot = next((slot for slot in slots if slot.is_free(lives[item])), None)
        if slot is None:
            slots.append(slot := Slot())
        slot.take(item, size_of(item), lives[item])
    return slots
