"""Which units of a graph must run before which, and an order that keeps few values alive."""

import heapq
from collections.abc import Iterable, Iterator


def _members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class Precedence:
    """Units by number, of which a lower one runs first unless something says otherwise."""

    def __init__(self) -> None:
        self._needs: dict[int, set[int]] = {}
        self._before: dict[int, int] = {}  # one bit for each unit that it needs, directly or not

    def add(self, unit: int, needs: Iterable[int]) -> None:
        self._needs[unit] = set(needs)
        self._before[unit] = self._reach(self._needs[unit])

    def _reach(self, units: Iterable[int]) -> int:
        bits = 0
        for unit in units:
            bits |= self._before[unit] | 1 << unit
        return bits

    def precedes(self, unit: int, others: Iterable[int]) -> bool:
        """Whether one of some other units needs this one."""
        return any(self._before[other] >> unit & 1 for other in others)

    def require(self, unit: int, needs: Iterable[int]) -> None:
        """Let a unit wait for some others, none of which it precedes."""
        new = set(needs) - {unit}
        self._needs[unit] |= new
        if bits := self._reach(new) & ~self._before[unit]:
            for other, before in self._before.items():
                if other == unit or before >> unit & 1:
                    self._before[other] = before | bits

    def can_merge(self, a: int, b: int) -> bool:
        """Whether no third unit lies between two."""
        return not self.precedes(a, self._needs[b] - {a}) and not self.precedes(b, self._needs[a] - {b})

    def merge(self, kept: int, gone: int) -> None:
        bits = (self._before[kept] | self._before.pop(gone)) & ~(1 << kept | 1 << gone)
        self._needs[kept] = (self._needs[kept] | self._needs.pop(gone)) - {kept, gone}
        for other, before in self._before.items():
            if other != kept and before & (1 << kept | 1 << gone):
                self._before[other] = (before | bits | 1 << kept) & ~(1 << gone)
                if gone in self._needs[other]:
                    self._needs[other] = self._needs[other] - {gone} | {kept}
        self._before[kept] = bits

    def order(self, nearest_first: bool) -> list[int]:
        """With `nearest_first`, the last units that need the fewest others are reached first, each by what it needs.

        So the way back through a network finishes with each layer, and frees its values, before it goes on.
        """
        users: dict[int, list[int]] = {unit: [] for unit in self._needs}
        for unit, needs in self._needs.items():
            for need in needs:
                users[need].append(unit)
        rank, ranked = dict.fromkeys(users, 0), 0
        ends = sorted((unit for unit in users if not users[unit]), key=lambda unit: self._before[unit].bit_count())
        for number, end in enumerate(ends if nearest_first else ()):
            new = self._reach([end]) & ~ranked
            rank |= dict.fromkeys(_members(new), number)
            ranked |= new
        waiting = {unit: len(needs) for unit, needs in self._needs.items()}
        ready, order = sorted((rank[unit], unit) for unit, count in waiting.items() if not count), []
        while ready:
            order.append(unit := heapq.heappop(ready)[1])
            for user in users[unit]:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, (rank[user], user))
        assert len(order) == len(waiting)
        return order
