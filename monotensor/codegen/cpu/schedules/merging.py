"""A merge sort of keys in memory, a few vectors at a time and without a branch that depends on them.

Runs ascend and descend in turn, so two neighbours rise and then fall. A merge eats such a pair from both ends. It
needs no test for the end of a run, since what lies beyond one is the greatest keys of the other.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from monotensor.codegen.cpu.schedules.networks import Block, Keys, least, precedes
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.ir import Buffer
from monotensor.tensors.dtypes import limits
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div

_MERGED_VECTORS = 4  # in a step: more hide the wait for the next step's addresses, but deepen the network
_MASK_BITS = 64


@contextmanager
def stepping(k: Builder, start: Value, stop: Value, step: Value | int) -> Iterator[Value]:
    at = Cell(start)
    with k.loop_while(lambda: at.value < stop):
        yield at.value
        at.value += step


class Sorter:
    """Sorts keys that lie in one buffer for each of their words. Passes go to and fro between two copies."""

    def __init__(self, k: Builder, buffers: Sequence[Buffer]) -> None:
        self.k, self.buffers = k, buffers
        self.lanes = k.target.lanes(buffers[0].dtype)
        self.block = self.lanes * (
            k.target.vector_registers // 2 // len(buffers)
        )  # the other registers are working room
        self.step = min(_MERGED_VECTORS * self.lanes, _MASK_BITS, self.block)

    def load(self, at: Value, lanes: int = 1) -> Keys:
        return tuple(self.k.load(buffer, at, lanes) for buffer in self.buffers)

    def store(self, at: Value, *vectors: Keys) -> None:
        for number, keys in enumerate(vectors):
            for buffer, word in zip(self.buffers, keys, strict=True):
                self.k.store(buffer, at + number * word.lanes, word)

    def padding(self, lanes: int) -> Keys:
        """Keys that no other follows. One that ties with them has the same bits, so either may be taken."""
        return tuple(self.k.constant(limits(buffer.dtype)[1], buffer.dtype, lanes) for buffer in self.buffers)

    def pad(self, start: Value, stop: Value) -> None:
        """This may write up to a vector beyond `stop`."""
        with stepping(self.k, start, stop, self.lanes) as at:
            self.store(at, self.padding(self.lanes))

    def padded(self, count: Size) -> Size:
        return ceil_div(count, self.block) * self.block

    def passes(self, count: int) -> int:
        return ((count - 1) // self.block).bit_length()

    def cycles(self, count: Size, passes: int) -> Size:
        return ceil_div(count, self.lanes) * (24 + 8 * passes) * len(self.buffers) ** 2

    def sort_few(self, at: Value, count: int) -> None:
        """Sort in place a power of two of keys, from 4 to a block."""
        block = self._block(at, count)
        block.sort()
        self.store(at, *block.in_order())

    def sort(self, copies: tuple[Value, Value], start: Size, stop: Size, span: Size) -> Value:
        """Sort the blocks from `start` to `stop` of the first copy into runs of `span`. Give the copy with those."""
        k, first, last = self.k, self.k.size(start), self.k.size(stop)
        with stepping(k, first, last, self.block) as at:
            block = self._block(copies[0] + at, self.block)
            block.sort()
            self._store_run(block, (at & self.block).differs(0), copies[0] + at)
        if at_most(span, self.block) or bounds(span)[1] <= self.block:
            return copies[0]
        run, source, target = Cell(k.size(self.block)), Cell(copies[0]), Cell(copies[1])
        with k.loop_while(lambda: run.value < k.size(span)):
            pair = run.value * 2
            with stepping(k, first, last, pair) as low:
                high = k.lesser(low + pair, last)
                ends = source.value + low, source.value + high
                self.merge(*ends, target.value + low, high - low, (low & pair).differs(0))
            run.value, source.value, target.value = pair, target.value, source.value
        return source.value

    def merge(self, low: Value, high: Value, to: Value, count: Value, descending: Value) -> None:
        """Write the least `count` of the keys from `low` to `high`, which rise and then fall."""
        k, step, lanes = self.k, self.step, self.lanes
        left, right = Cell(low), Cell(high - step)
        place, onward = Cell(k.select(descending, to + count - step, to)), k.select(descending, k.size(-step), step)
        with stepping(k, k.size(0), count, step):
            pairs = [
                (self.load(left.value + at, lanes), self.load(right.value + at, lanes)) for at in range(0, step, lanes)
            ]
            # Lane by lane, the lesser keys are the least of all: some from the left, then the rest from the right.
            from_right = [k.bits(precedes(b, a)) << number * lanes for number, (a, b) in enumerate(pairs)]
            marks = reduce(operator.or_, from_right) | (1 << step) % (1 << _MASK_BITS)
            taken = k.compute("trailing_zeros", marks).convert(k.target.index_dtype)
            left.value, right.value = left.value + taken, right.value - step + taken
            block = Block(k, [least(k, a, b) for a, b in pairs])
            block.merge()
            self._store_run(block, descending, place.value)
            place.value += onward

    def split(self, low: Value, middle: Value, high: Value, count: Value) -> Value:
        """How many of the least `count` keys lie in the run that rises to `middle`, rather than the one that falls."""
        k = self.k
        fewest, most = Cell(k.greater(count - (high - middle), 0)), Cell(k.lesser(count, middle - low))
        with k.loop_while(lambda: fewest.value < most.value):
            guess = (fewest.value + most.value) >> 1
            enough = precedes(self.load(high - count + guess), self.load(low + guess))
            fewest.value, most.value = k.select(enough, fewest.value, guess + 1), k.select(enough, guess, most.value)
        return fewest.value

    def _block(self, at: Value, count: int) -> Block:
        lanes = min(self.lanes, count // 2)
        return Block(self.k, [self.load(at + start, lanes) for start in range(0, count, lanes)])

    def _store_run(self, block: Block, descending: Value, at: Value) -> None:
        for direction, condition in ((False, ~descending), (True, descending)):
            with self.k.when(condition):
                self.store(at, *block.in_order(direction))
