"""Running folds, lane by lane, and the loop that feeds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from monotensor.codegen.arithmetic import lower
from monotensor.codegen.kernels.formula import Fold
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.strips import Strip
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import int32, int64
from monotensor.tensors.ops import Search
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div, minimum, same

_BLOCK = 64  # terms that are added one after another; the sums of blocks are added as a tree
_BRANCHES = 16
_LEVELS = 5


class Total:
    def __init__(self, k: Builder, fold: Fold, lanes: int) -> None:
        self.k, self.fold, dtype = k, fold, fold.parts[0].dtype
        self.identity = k.constant(fold.op.identity(dtype), dtype, lanes)
        self.cell = Cell(self.identity)

    @property
    def value(self) -> Value:
        return self.cell.value

    def combine(self, so_far: Value, x: Value) -> Value:
        return lower(self.k, self.fold.op.combine, x.dtype, so_far, x)

    def take(self, x: Value, strip: Strip) -> None:
        """Fold in the elements at some places of the reduced axis: one for each lane, or one for all."""
        combined = self.combine(self.cell.value, x)
        self.cell.value = combined if strip.mask is None else self.k.select(strip.mask, combined, self.cell.value)

    def narrowed(self, lanes: int) -> Total:
        total = Total(self.k, self.fold, lanes)
        total.cell.value = self.k.fold(self.cell.value, self.combine, lanes)
        return total


class _Best(Total):
    """The extreme so far, and the place where it first came."""

    def __init__(self, k: Builder, fold: Fold, lanes: int) -> None:
        super().__init__(k, fold, lanes)
        self.place = Cell(k.constant(0, int32 if at_most(fold.along.extent, 2**31 - 1024) else int64, lanes))

    @property
    def value(self) -> Value:
        return self.place.value.convert(int64)

    def beats(self, x: Value, best: Value) -> Value:
        no_better = x <= best if self.fold.op.combine == "maximum" else x >= best
        return ~no_better & best.equals(best)

    def take(self, x: Value, strip: Strip) -> None:
        k, dtype = self.k, self.place.value.dtype
        better = self.beats(x, self.cell.value)
        better = better if strip.mask is None else better & strip.mask
        places = k.size(strip.start).convert(dtype) + k.constant(range(strip.lanes), dtype)
        self.cell.value = k.select(better, x, self.cell.value)
        self.place.value = k.select(better, places, self.place.value)

    def narrowed(self, lanes: int) -> Total:
        k, best, place, total = self.k, self.cell.value, self.place.value, _Best(self.k, self.fold, lanes)
        while best.lanes > lanes:
            halves = range(best.lanes // 2), range(best.lanes // 2, best.lanes)
            (a, b), (i, j) = ([k.shuffle(whole, whole, half) for half in halves] for whole in (best, place))
            second = self.beats(b, a) | (~self.beats(a, b) & (j < i))
            best, place = k.select(second, b, a), k.select(second, j, i)
        total.cell.value, total.place.value = best, place
        return total


def total_for(k: Builder, fold: Fold, lanes: int) -> Total:
    return (_Best if isinstance(fold.op, Search) else Total)(k, fold, lanes)


def accumulate(
    k: Builder, totals: Sequence[Total], count: Size, step: Callable[[Size], None], *, may_stop: bool = False
) -> None:
    """Run `step`, which adds to the totals, for each of `range(count)`.

    `may_stop` says that the lanes of the one total will be folded together, so that one of them can settle `any`.
    """
    if may_stop and totals[0].fold.op in (Backend.any, Backend.all) and not at_most(count, _BLOCK):
        with k.loop(ceil_div(count, _BLOCK)) as block, k.when(~k.any(totals[0].value.differs(totals[0].identity))):
            _block(k, block, count, step)
        return
    sums = [total for total in totals if total.fold.op is Backend.sum and total.fold.dtype.kind == "f"]
    if not sums or at_most(count, _BLOCK):
        if not same(count, 0):
            with k.loop(count) as number:
                step(number)
        return
    # Rounding errors grow with the number of additions in a row. A level that has taken its share is emptied upward.
    depth = next((n for n in range(1, _LEVELS) if bounds(count)[1] <= _BLOCK * _BRANCHES**n), _LEVELS)
    levels = {total: [total.cell, *[Cell(total.identity) for _ in range(depth)]] for total in sums}
    with k.loop(ceil_div(count, _BLOCK)) as block, ExitStack() as nested:
        _block(k, block, count, step)
        for level in range(depth):
            if level:
                nested.enter_context(k.when(k.size((block + 1) % _BRANCHES**level).equals(0)))
            for total, cells in levels.items():
                cells[level + 1].value += cells[level].value
                cells[level].value = total.identity
    for total, cells in levels.items():
        total.cell.value = sum((cell.value for cell in cells[2:]), cells[1].value)


def _block(k: Builder, block: Size, count: Size, step: Callable[[Size], None]) -> None:
    with k.loop(minimum(_BLOCK, count - block * _BLOCK)) as number:
        step(block * _BLOCK + number)
