"""The schedules of reductions: vectors along each row, or one column in each lane, whichever is contiguous."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from monotensor.codegen.cpu.schedules.totals import Total, accumulate, total_for
from monotensor.codegen.kernels.formula import Element, Expr, Fold, Lookup, cost, walk
from monotensor.codegen.kernels.kinds import Reduce
from monotensor.codegen.kernels.views import Axis, extents, has_stride
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.reading import Point, Reader
from monotensor.codegen.loops.strips import Strip, strips, tail, tail_lanes, task_grid
from monotensor.tensors.layout import unflatten
from monotensor.tensors.symbolic import Size, ceil_div, product, same, variables


def schedule_reduce(k: Builder, reader: Reader, kernel: Reduce) -> Size:
    folds = [expr for expr in walk(kernel.value) if isinstance(expr, Fold)]
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Element) and kernel.inner in expr.axes]

    def contiguous(along: Axis) -> int:
        return sum(1 << len(load.axes) for load in loads if has_stride(load.offset, along, 1))

    # The lanes go along the axis on which the largest loads are contiguous, even if the few stores then are not.
    last = max((kernel.inner, *kernel.axes[::-1]), key=contiguous)
    outer = [each for each in kernel.axes if each is not last]
    each = cost(expr for expr in walk(kernel.value) if kernel.inner in expr.axes) + 1  # for one vector of elements
    if kernel.inner in variables(kernel.store) or last is kernel.inner:
        _Rows(k, reader, kernel, folds).emit()
        row = ceil_div(kernel.inner.extent, reader.lanes) * each + 16 * len(folds) + reader.cost - each
        return product(extents(kernel.axes)) * row
    _columns(k, reader, kernel, folds, outer, last)
    return product(extents(outer)) * ceil_div(last.extent, reader.lanes) * (kernel.inner.extent * each + reader.cost)


def _columns(k: Builder, reader: Reader, kernel: Reduce, folds: list[Fold], outer: list[Axis], last: Axis) -> None:
    wide = reader.widest(last, k.target.vector_registers // 4)
    with task_grid(k, (*extents(outer), ceil_div(last.extent, wide))) as (*index, part):
        place = dict(zip(outer, index, strict=True))

        def take(total: Total, strip: Strip, known: dict[Expr, Value], step: Size) -> None:
            total.take(
                reader.at(place | {kernel.inner: step}, last, strip, known).vector(total.fold.parts[0]), Strip(step, 1)
            )

        for strip in strips(k, last.extent, wide, reader.lanes, part, wide):
            known: dict[Expr, Value] = {}
            for fold in folds:
                total = total_for(k, fold, strip.lanes)
                accumulate(k, [total], kernel.inner.extent, partial(take, total, strip, known))
                known[fold] = total.value
            reader.at(place, last, strip, known).store()


@dataclass(frozen=True, eq=False)
class _Pass:
    """One sweep along a row. It finds `kept` in the result's row, and leaves `keep` there."""

    body: Expr
    fold: Fold | None  # None for the sweep that writes the result
    kept: Expr | None
    keep: Expr | None


class _Rows:
    """One pass along a row for each fold, and one more if the whole row is written.

    The passes are a pipeline: one loop does pass 0 of a row, pass 1 of the row before it, and so on. So the passes
    that wait for memory hide behind the one that computes, and no pass waits for the fold that has just ended.
    Until its last pass, the result's row is free to keep one value that later passes would have to compute again.
    """

    def __init__(self, k: Builder, reader: Reader, kernel: Reduce, folds: list[Fold]) -> None:
        self.k, self.reader, self.kernel, self.folds = k, reader, kernel, folds
        self.writes_row = kernel.inner in variables(kernel.store)
        sweeps: list[tuple[Expr, Fold | None]] = [(fold.parts[0], fold) for fold in folds]
        sweeps += [(kernel.value, None)] * self.writes_row
        self.passes: list[_Pass] = []
        kept = None
        for number, (body, fold) in enumerate(sweeps):
            keep = self.worth_keeping(body, kept, [later for later, _ in sweeps[number + 1 :]])
            self.passes.append(_Pass(body, fold, kept, keep))
            kept = keep or kept

    def per_element(self, body: Expr, kept: Expr | None) -> Iterator[Expr]:
        exprs = walk(body, stop=lambda expr: expr is kept or self.kernel.inner not in expr.axes)
        return (expr for expr in exprs if expr is not kept and self.kernel.inner in expr.axes)

    def worth_keeping(self, body: Expr, kept: Expr | None, later: Sequence[Expr]) -> Expr | None:
        def remaining(known: Expr | None) -> int:
            return sum(cost(self.per_element(each, known)) for each in later)

        if not self.writes_row or not has_stride(self.kernel.store, self.kernel.inner, 1):
            return None
        dtype = self.kernel.value.dtype
        fitting = [x for x in self.per_element(body, kept) if x.dtype == dtype and not isinstance(x, Lookup)]
        best = min(fitting, key=remaining, default=None)
        return best if best is not None and remaining(best) + len(later) + 2 < remaining(kept) else None

    def emit(self) -> None:
        k, reader, length = self.k, self.reader, self.kernel.inner.extent
        wide, depth = reader.widest(self.kernel.inner), len(self.passes)
        # carried[p] holds the folds of the row that is about to enter pass p.
        self.carried = [{fold: Cell(k.constant(0, fold.dtype)) for fold in self.folds[:p]} for p in range(depth + 1)]
        with k.pipelined_tasks(product(extents(self.kernel.axes)), depth) as self.stages:
            totals = {fold: total_for(k, fold, wide) for fold in self.folds}
            whole = partial(self.sweep_whole, wide, totals)
            accumulate(k, list(totals.values()), length // wide, whole, may_stop=depth == 1)
            if not same(length % wide, 0):
                totals = {fold: x.narrowed(tail_lanes(length, wide, reader.lanes)) for fold, x in totals.items()}
                for strip in tail(k, length, wide, reader.lanes):
                    self.sweep(strip, totals)
            for number in reversed(range(len(self.folds))):
                for fold, cell in self.carried[number + 1].items():
                    new = fold is self.folds[number]
                    cell.value = totals[fold].narrowed(1).value if new else self.carried[number][fold].value
            if not self.writes_row:
                with self.row(depth - 1, depth) as point:
                    point(None, None).store()

    @contextmanager
    def row(self, stage: int, folded: int) -> Iterator[Callable[[Strip | None, Expr | None], Point]]:
        """The row in one stage of the pipeline, if there is one, with its first folds known."""
        kernel, reader = self.kernel, self.reader
        with self.stages(stage) as task:
            place = dict(zip(kernel.axes, unflatten(task, extents(kernel.axes)), strict=True))

            def point(strip: Strip | None, kept: Expr | None) -> Point:
                known: dict[Expr, Value] = {fold: cell.value for fold, cell in self.carried[folded].items()}
                if kept is not None:
                    known[kept] = reader.at(place, kernel.inner, strip).load(0, kernel.store)
                return reader.at(place, kernel.inner if strip else None, strip, known)

            yield point

    def sweep_whole(self, lanes: int, totals: dict[Fold, Total], number: Size) -> None:
        self.sweep(Strip(number * lanes, lanes), totals)

    def sweep(self, strip: Strip, totals: dict[Fold, Total]) -> None:
        for number, each in enumerate(self.passes):
            with self.row(number, number) as at:
                point = at(strip, each.kept)
                if each.fold is None:
                    point.store()
                    continue
                totals[each.fold].take(point.vector(each.body), strip)
                if each.keep is not None:
                    point.store(point.value(each.keep))
