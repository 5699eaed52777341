"""The memory plan: values whose lifetimes are disjoint share a slot of the workspace."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from monotensor.codegen.target import ALIGNMENT
from monotensor.tensors.graph import Node
from monotensor.tensors.symbolic import Size, at_most, ceil_div, maximum, product, substitute, variables

_TYPICAL_SIZE = 64  # stands for a run-time size when slots are compared; the plan is right for any


def byte_size(node: Node) -> Size:
    return product(node.shape) * node.dtype.itemsize


def aligned(size: Size) -> Size:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _typical(size: Size) -> int:
    return int(substitute(size, {dim: min(max(dim.low, _TYPICAL_SIZE), dim.high) for dim in variables(size)}))


@dataclass(eq=False)
class Slot:
    """A stretch of the workspace, as long as the largest value that it ever holds."""

    nodes: list[Node] = field(default_factory=list)
    needs: list[Size] = field(default_factory=list)  # the sizes of which none is known to cover another
    typical: int = 0

    def take(self, node: Node) -> None:
        self.nodes.append(node)
        size = byte_size(node)
        if not any(at_most(size, need) for need in self.needs):
            self.needs = [*(need for need in self.needs if not at_most(need, size)), size]
            self.typical = max(self.typical, _typical(size))

    @property
    def size(self) -> Size:
        largest: Size = 0
        for need in self.needs:
            largest = maximum(largest, need)
        return aligned(largest)


def plan_slots(steps: Sequence[Sequence[Node]], placed: Collection[Node]) -> list[Slot]:
    """Slots for the nodes that the steps touch, except those that have a place already."""
    last_use = {node: number for number, nodes in enumerate(steps) for node in nodes}
    slots: list[Slot] = []
    free: list[Slot] = []
    held: dict[Node, Slot] = {}
    for number, nodes in enumerate(steps):
        for node in nodes:
            if node not in placed and node not in held:
                wanted = _typical(byte_size(node))
                # The tightest slot that fits, else the one that must grow least. Ties go to the one still in cache.
                fit = min(reversed(free), key=lambda s: (s.typical < wanted, abs(s.typical - wanted)), default=None)
                if fit is None:
                    slots.append(fit := Slot())
                else:
                    free.remove(fit)
                fit.take(node)
                held[node] = fit
        free += [held.pop(node) for node in nodes if last_use[node] == number and node in held]
    return slots
