"""The schedules of reductions: vectors along each row, or one column in each lane, whichever is contiguous."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from monotensor.codegen.arithmetic import lower
from monotensor.codegen.cpu.schedules.maps import row_tasks, vector_axis
from monotensor.codegen.cpu.schedules.reading import Point, Reader
from monotensor.codegen.cpu.schedules.strips import Strip, strips, tail, tail_lanes, task_grid
from monotensor.codegen.kernels.formula import Element, Expr, Fold, Lookup, cost, walk
from monotensor.codegen.kernels.kinds import Reduce
from monotensor.codegen.kernels.views import Axis, extents, has_stride
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.tensors.backend import Backend
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div, minimum, product, same, variables

_BLOCK = 64  # terms that are added one after another; the sums of blocks are added as a tree
_BRANCHES = 16
_LEVELS = 5
_PREFETCHED_ROW = range(128, 8193)  # elements: shorter rows come with their neighbours, and longer ones as a stream


def schedule_reduce(k: Builder, reader: Reader, kernel: Reduce) -> Size:
    folds = [expr for expr in walk(kernel.value) if isinstance(expr, Fold)]
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Element) and kernel.inner in expr.axes]
    outer, last = vector_axis(kernel.axes)
    contiguous = [sum(has_stride(load.offset, each, 1) for load in loads) for each in (kernel.inner, last)]
    if kernel.inner in variables(kernel.store) or contiguous[0] >= contiguous[1]:
        _Rows(k, reader, kernel, folds, loads).emit()
        return product(extents(kernel.axes)) * (
            ceil_div(kernel.inner.extent, reader.lanes) * reader.cost + 16 * len(folds)
        )
    wide = reader.widest(last, k.target.vector_registers // 4)
    with task_grid(k, (*extents(outer), ceil_div(last.extent, wide))) as (*index, part):
        place = dict(zip(outer, index, strict=True))
        for strip in strips(k, last.extent, wide, reader.lanes, part, wide):
            known: dict[Expr, Value] = {}
            for fold in folds:

                def term(
                    step: Size, strip: Strip = strip, fold: Fold = fold, known: dict[Expr, Value] = known
                ) -> Value:
                    return reader.at(place | {kernel.inner: step}, last, strip, known).value(fold.parts[0])

                known[fold] = _accumulate(k, fold, kernel.inner.extent, strip.lanes, term)
            reader.at(place, last, strip, known).store()
    return product(extents(outer)) * ceil_div(last.extent, reader.lanes) * kernel.inner.extent * reader.cost


def _identity(k: Builder, fold: Fold, lanes: int) -> Value:
    return k.constant(fold.op.identity(fold.dtype), fold.dtype, lanes)


def _combine(k: Builder, fold: Fold, so_far: Value, x: Value) -> Value:
    return lower(k, fold.op.combine, fold.dtype, so_far, x)


def _accumulate(k: Builder, fold: Fold, count: Size, lanes: int, term: Callable[[Size], Value]) -> Value:
    """Combine `term(0)` to `term(count - 1)`, lane by lane."""

    def run(first: Size, steps: Size) -> Value:
        total = Cell(_identity(k, fold, lanes))
        if not same(steps, 0):
            with k.loop(steps) as step:
                total.value = _combine(k, fold, total.value, term(first + step))
        return total.value

    if fold.op is not Backend.sum or fold.dtype.kind != "f" or at_most(count, _BLOCK):
        return run(0, count)
    # Rounding errors grow with the number of additions in a row. A level that has taken its share is emptied upward.
    depth = next((n for n in range(1, _LEVELS) if bounds(count)[1] <= _BLOCK * _BRANCHES**n), _LEVELS)
    levels = [Cell(_identity(k, fold, lanes)) for _ in range(depth)]
    with k.loop(ceil_div(count, _BLOCK)) as block, ExitStack() as nested:
        levels[0].value += run(block * _BLOCK, minimum(_BLOCK, count - block * _BLOCK))
        for level in range(1, depth):
            nested.enter_context(k.when(k.size((block + 1) % _BRANCHES**level).equals(0)))
            levels[level].value += levels[level - 1].value
            levels[level - 1].value = _identity(k, fold, lanes)
    return sum((level.value for level in levels[1:]), levels[0].value)


class _Rows:
    """One pass along the row for each fold, and one more if the whole row is written.

    Until that last pass, the result's row is free to keep one value that later passes would have to compute again.
    """

    def __init__(self, k: Builder, reader: Reader, kernel: Reduce, folds: list[Fold], loads: list[Element]) -> None:
        self.k, self.reader, self.kernel, self.folds, self.loads = k, reader, kernel, folds, loads
        self.inner, self.wide = kernel.inner, reader.widest(kernel.inner)
        self.writes_row = kernel.inner in variables(kernel.store)
        self.known: dict[Expr, Value] = {}
        self.kept: Expr | None = None

    def emit(self) -> None:
        k, length = self.k, self.inner.extent
        bodies = [fold.parts[0] for fold in self.folds] + [self.kernel.value] * self.writes_row
        with row_tasks(k, self.kernel.axes, length) as (place, _):
            busiest = max(self.folds, key=lambda fold: self.cost([fold.parts[0]], None))
            for number, fold in enumerate(self.folds):
                keep = self.worth_keeping(bodies[number], bodies[number + 1 :])
                self.known[fold] = self.reduce(place, fold, keep, prefetch=fold is busiest)
                self.kept = keep or self.kept
            if self.writes_row:
                for strip in strips(k, length, self.wide, self.reader.lanes):
                    self.point(place, strip).store()
            else:
                self.reader.at(place, known=self.known).store()

    def per_element(self, body: Expr, kept: Expr | None) -> Iterator[Expr]:
        exprs = walk(body, stop=lambda expr: expr is kept or self.inner not in expr.axes)
        return (expr for expr in exprs if expr is not kept and self.inner in expr.axes)

    def cost(self, bodies: Sequence[Expr], kept: Expr | None) -> int:
        return sum(cost(self.per_element(body, kept)) for body in bodies)

    def worth_keeping(self, body: Expr, later: Sequence[Expr]) -> Expr | None:
        if not self.writes_row or not has_stride(self.kernel.store, self.inner, 1):
            return None
        fitting = [
            x
            for x in self.per_element(body, self.kept)
            if x.dtype == self.kernel.value.dtype and not isinstance(x, Lookup)
        ]
        best = min(fitting, key=partial(self.cost, later), default=None)
        return (
            best if best is not None and self.cost(later, best) + len(later) + 2 < self.cost(later, self.kept) else None
        )

    def point(self, place: dict[Axis, Size], strip: Strip) -> Point:
        known = dict(self.known)
        if self.kept is not None:
            known[self.kept] = self.reader.at(place, self.inner, strip).load(0, self.kernel.store)
        return self.reader.at(place, self.inner, strip, known)

    def reduce(self, place: dict[Axis, Size], fold: Fold, keep: Expr | None, prefetch: bool) -> Value:
        k, length, combine = self.k, self.inner.extent, partial(_combine, self.k, fold)

        def term(strip: Strip) -> Value:
            point = self.point(place, strip)
            value = point.vector(fold.parts[0])
            if keep is not None:
                point.store(point.value(keep))
            if prefetch and len(self.folds) > 1:
                self.prefetch_next_row(place, strip)
            return value if strip.mask is None else k.select(strip.mask, value, _identity(k, fold, 1))

        total = _accumulate(k, fold, length // self.wide, self.wide, lambda n: term(Strip(n * self.wide, self.wide)))
        lanes = self.wide if same(length % self.wide, 0) else tail_lanes(length, self.wide, self.reader.lanes)
        rest = Cell(k.fold(total, combine, lanes))
        for strip in tail(k, length, self.wide, self.reader.lanes):
            rest.value = combine(rest.value, term(strip))
        return k.fold(rest.value, combine)

    def prefetch_next_row(self, place: dict[Axis, Size], strip: Strip) -> None:
        """The first pass over a row would wait for memory, and the busiest one leaves memory idle."""
        length, (_, rows) = self.inner.extent, vector_axis(self.kernel.axes)
        if isinstance(length, int) and length not in _PREFETCHED_ROW:
            return
        for load in self.loads:
            if rows in load.axes and not load.parts and has_stride(load.offset, self.inner, 1):
                for line in range(0, strip.lanes, 64 // load.dtype.itemsize):
                    point = self.reader.at(place | {rows: place[rows] + 1, self.inner: strip.start + line})
                    self.k.prefetch(self.reader.buffers[load.buffer], point.offset(load.offset))
