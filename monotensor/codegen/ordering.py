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
        self._users: dict[int, set[int]] = {}
        self._before: dict[int, int] = {}  # one bit for each unit that it needs, directly or not

    def add(self, unit: int, needs: Iterable[int]) -> None:
        self._needs[unit], self._users[unit] = set(), set()
        self._link(unit, set(needs))
        self._before[unit] = self._reach(self._needs[unit])

    def _link(self, unit: int, needs: set[int]) -> None:
        self._needs[unit] |= needs
        for need in needs:
            self._users[need].add(unit)

    def _spread(self, units: Iterable[int], bits: int, lost: int = 0) -> None:
        """Let some units, and all that need them, come after those in `bits` and forget those in `lost`."""
        pending = list(units)
        for unit in pending:
            if (before := (self._before[unit] | bits) & ~lost) != self._before[unit]:
                self._before[unit] = before
                pending += self._users[unit]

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
        self._link(unit, new)
        self._spread([unit], self._reach(new))

    def can_merge(self, a: int, b: int) -> bool:
        """Whether no third unit lies between two."""
        return not self.precedes(a, self._needs[b] - {a}) and not self.precedes(b, self._needs[a] - {b})

    def merge(self, kept: int, gone: int) -> None:
        before = self._before[kept]
        self._before[kept] = bits = (before | self._before.pop(gone)) & ~(1 << kept | 1 << gone)
        needs, users = self._needs.pop(gone), self._users.pop(gone)
        for need in needs:
            self._users[need].remove(gone)
        for user in users:
            self._needs[user].remove(gone)
            self._link(user, {kept} - {user})
        self._link(kept, needs - {kept})
        self._spread(users - {kept} if bits == before else self._users[kept], bits | 1 << kept, 1 << gone)

    def order(self, nearest_first: bool) -> list[int]:
        """With `nearest_first`, the last units that need the fewest others are reached first, each by what it needs.

        So the way back through a network finishes with each layer, and frees its values, before it goes on.
        """
        users = self._users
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
