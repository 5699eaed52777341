"""Bitonic sorting networks on a block of keys that is held in vector registers."""

from collections.abc import Sequence
from typing import TypeAlias

from monotensor.codegen.loops.builder import Builder, Value

# One key in each lane. A key is one or more signed words, the first of which counts most.
Keys: TypeAlias = tuple[Value, ...]


def precedes(a: Keys, b: Keys) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].equals(b[0]) & precedes(a[1:], b[1:]))


def least(k: Builder, a: Keys, b: Keys) -> Keys:
    return tuple(k.select(precedes(b, a), y, x) for x, y in zip(a, b, strict=True))


def greatest(k: Builder, a: Keys, b: Keys) -> Keys:
    return tuple(k.select(precedes(b, a), x, y) for x, y in zip(a, b, strict=True))


class Block:
    """Two, four or more vectors of keys, which a network moves to their ranks.

    Each step of a network compares the keys whose ranks differ in one bit. That is a plain minimum and maximum if the
    bit picks the vector rather than the lane, so a bit is first traded for one that does, at one shuffle a vector.
    """

    def __init__(self, k: Builder, vectors: Sequence[Keys]) -> None:
        self._k, self._vectors, self._lanes = k, list(vectors), vectors[0][0].lanes
        low = self._lanes.bit_length() - 1
        self._bits = low + len(vectors).bit_length() - 1
        self._high = range(low, self._bits)
        # The bit of the rank that each bit of a lane's number, and of a vector's, stands for.
        self._within, self._across = list(range(low)), list(self._high)

    def sort(self) -> None:
        # The keys start in no order, so the bits that are compared most often may as well pick the vector.
        self._across, self._within = list(range(len(self._high))), list(range(len(self._high), self._bits))
        self._run([(bit, bit == top) for top in range(self._bits) for bit in range(top, -1, -1)])

    def merge(self) -> None:
        """Sort keys that rise and then fall."""
        self._run([(bit, False) for bit in reversed(range(self._bits))])

    def in_order(self, descending: bool = False) -> list[Keys]:
        places = {self._rank(v, lane): (v, lane) for v in range(len(self._vectors)) for lane in range(self._lanes)}
        ranked = [places[rank] for rank in sorted(places, reverse=descending)]
        result = []
        for start in range(0, len(ranked), self._lanes):
            wanted = ranked[start : start + self._lanes]
            first, last = min(wanted)[0], max(wanted)[0]
            result.append(self._shuffle(first, last, [lane + (v != first) * self._lanes for v, lane in wanted]))
        return result

    def _run(self, steps: Sequence[tuple[int, bool]]) -> None:
        for number, (bit, mirrored) in enumerate(steps):
            if bit in self._within:  # it takes the place of the one that is needed last
                needed = [*[later for later, _ in steps[number:]], *self._high, *self._across]
                self._trade(bit, max(self._across, key=needed.index))
            if mirrored:
                self._mirror(bit)
            for low, high in self._pairs(bit):
                a, b = self._vectors[low], self._vectors[high]
                self._vectors[low], self._vectors[high] = least(self._k, a, b), greatest(self._k, a, b)
        # `in_order` draws each vector from two, so it makes the last trade itself.
        for bit in [bit for bit in self._within if bit in self._high][1:]:
            self._trade(bit, min(self._across))

    def _pairs(self, bit: int) -> list[tuple[int, int]]:
        step = 1 << self._across.index(bit)
        return [(v, v + step) for v in range(len(self._vectors)) if not v & step]

    def _trade(self, lane_bit: int, vector_bit: int) -> None:
        lanes, step = self._lanes, 1 << self._within.index(lane_bit)
        lower = [lanes + lane - step if lane & step else lane for lane in range(lanes)]
        upper = [pick + step for pick in lower]
        for low, high in self._pairs(vector_bit):
            self._vectors[low], self._vectors[high] = self._shuffle(low, high, lower), self._shuffle(low, high, upper)
        self._within[self._within.index(lane_bit)] = vector_bit
        self._across[self._across.index(vector_bit)] = lane_bit

    def _mirror(self, bit: int) -> None:
        """Reverse every other sorted run of `2**bit` keys, so that each pair of runs rises and then falls."""
        lane_flips, vector_flips = (
            sum(1 << at for at, each in enumerate(bits) if each < bit) for bits in (self._within, self._across)
        )
        picks = [lane ^ lane_flips for lane in range(self._lanes)]
        mirrored = {v ^ vector_flips: self._shuffle(v, v, picks) for _, v in self._pairs(bit)}
        self._vectors = [mirrored.get(v, keys) for v, keys in enumerate(self._vectors)]

    def _rank(self, vector: int, lane: int) -> int:
        place = vector * self._lanes + lane
        return sum((place >> at & 1) << bit for at, bit in enumerate([*self._within, *self._across]))

    def _shuffle(self, first: int, second: int, picks: list[int]) -> Keys:
        if picks == list(range(self._lanes)):
            return self._vectors[first]
        return tuple(
            self._k.shuffle(a, b, picks) for a, b in zip(self._vectors[first], self._vectors[second], strict=True)
        )
