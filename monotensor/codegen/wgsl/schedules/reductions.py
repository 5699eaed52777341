"""The schedule of reductions: a team for each row. Products of few rows and depthwise convolutions run as these."""

from collections.abc import Iterator

from monotensor.codegen.arithmetic import lower
from monotensor.codegen.kernels.formula import Apply, Expr, Fold, Result, rebuilt, substituted, walk
from monotensor.codegen.kernels.kinds import Depthwise, Kernel, Reduce
from monotensor.codegen.kernels.views import Axis, axis, extents
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.reading import Point
from monotensor.codegen.loops.strips import Strip
from monotensor.codegen.wgsl.schedules.teams import Row, Rows, Values, contiguous_axis
from monotensor.codegen.wgsl.workgroups import Dispatches, Region, divides, is_narrow
from monotensor.runtime.gpu.format import LARGEST_INDEX
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import int32, int64
from monotensor.tensors.layout import unflatten
from monotensor.tensors.ops import Search
from monotensor.tensors.symbolic import Size, Variable, ceil_div, product, same, substitute, variables

_TERM = "term"  # a product that is added with one rounding
_FEW_TAPS = 9  # that are written out, so that their offsets and their tests of the margins are worked out once


class _Total:
    """A fold so far. A search has the place of its best value too."""

    def __init__(self, k: Builder, fold: Fold, lanes: int) -> None:
        self.k, self.op, dtype = k, fold.op, fold.parts[0].dtype
        self._cells = [Cell(k.constant(fold.op.identity(dtype), dtype, lanes))]
        self._cells += [Cell(k.constant(LARGEST_INDEX, int32, lanes))] if isinstance(fold.op, Search) else []

    @property
    def values(self) -> Values:
        return tuple(cell.value for cell in self._cells)

    @values.setter
    def values(self, values: Values) -> None:
        for cell, x in zip(self._cells, values, strict=True):
            cell.value = x

    def merge(self, a: Values, b: Values) -> Values:
        if len(a) == 1:
            return (lower(self.k, self.op.combine, a[0].dtype, a[0], b[0]),)

        def beats(x: Value, best: Value) -> Value:
            return ~(x <= best if self.op.combine == "maximum" else x >= best) & best.equals(best)

        second = beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1]))
        return tuple(self.k.select(second, y, x) for x, y in zip(a, b, strict=True))

    def of_lanes(self) -> Values:
        k, values = self.k, self.values
        while (half := values[0].lanes // 2) > 0:
            sides = [tuple(k.shuffle(x, x, range(start, start + half)) for x in values) for start in (0, half)]
            values = self.merge(*sides)
        return values


class _Reduction:
    def __init__(self, out: Dispatches, kernel: Reduce) -> None:
        self.kernel, inner = kernel, kernel.inner
        self.folds = [x for x in walk(kernel.value) if isinstance(x, Fold)]
        self.writes_row = inner in variables(kernel.store)
        self.along = contiguous_axis(inner, kernel.axes, kernel.value)
        bodies = [fold.parts[0] for fold in self.folds] + [kernel.value] * (self.writes_row or self.along is not inner)
        self.lanes = 4 if divides(4, self.along.extent) and is_narrow(self.along, *bodies) else 1
        self.row_lanes, self.column_lanes = (self.lanes, 1) if self.along is inner else (1, self.lanes)
        shape = [each.extent // (self.lanes if each is self.along else 1) for each in self.order]
        self.steps = inner.extent // self.row_lanes
        self.rows = Rows(out, shape, self.steps, self.along is inner)

    @property
    def order(self) -> list[Axis]:
        return sorted(self.kernel.axes, key=lambda each: each is self.along)

    def point(self, row: Row, step: Size | None, known: dict[Expr, Value]) -> Point:
        """Some elements of a row, or with no step, the row's own result."""
        place = dict(zip(self.order, row.index, strict=True)) | ({} if step is None else {self.kernel.inner: step})
        if self.along not in place:
            return row.group.reader.at(place, known=known)
        return row.group.reader.at(place, self.along, Strip(place[self.along] * self.lanes, self.lanes), known)

    def own_steps(self, row: Row, share: Size) -> Iterator[Size]:
        k, size = row.group.k, row.team.size
        for number in k.steps(share, _FEW_TAPS if size == 1 else 4):
            step = (row.piece * share + number) * size + row.team.member
            with k.below((step, self.steps)):
                yield k.plain(step, self.steps)

    def folded(self, row: Row, fold: Fold, share: Size, known: dict[Expr, Value]) -> Values:
        """One piece of a row."""
        k, (body,) = row.group.k, fold.parts
        total = _Total(k, fold, self.lanes)
        for step in self.own_steps(row, share):
            point = self.point(row, step, known)
            if isinstance(body, Apply) and body.name == _TERM:
                total.values = (k.mul_add(point.vector(body.parts[0]), point.vector(body.parts[1]), *total.values),)
                continue
            new: Values = (point.vector(body),)
            if isinstance(fold.op, Search):
                new += (k.splat(k.size(step * self.row_lanes) + k.constant(range(self.row_lanes), int32), self.lanes),)
            total.values = total.merge(total.values, new)
        return row.team.merged(total.of_lanes() if self.row_lanes > 1 else total.values, total.merge)

    def gathered(self, row: Row, fold: Fold, regions: list[Region]) -> Values:
        """All the pieces of a row, from an earlier dispatch."""
        k, pieces, total = row.group.k, self.rows.pieces, _Total(row.group.k, fold, self.column_lanes)
        for number in k.steps(ceil_div(pieces, row.team.size)):
            piece = number * row.team.size + row.team.member
            with k.below((piece, pieces)):
                found = [row.group.get(x, self.slot(row, piece), self.column_lanes) for x in regions]
                total.values = total.merge(total.values, tuple(found))
        return row.team.merged(total.values, total.merge)

    def slot(self, row: Row, piece: Size) -> Size:
        return (piece * self.rows.count + row.number) * self.column_lanes

    def finish(self, row: Row, share: Size, known: dict[Expr, Value]) -> None:
        k = row.group.k
        if self.writes_row:
            with k.below(row.is_real):
                for step in self.own_steps(row, share):
                    self.point(row, step, known).store()
        else:
            with k.below(row.is_real, (row.team.member, 1)):
                self.point(row, None, known).store()


def _result(values: Values) -> Value:
    return values[0] if len(values) == 1 else values[1].convert(int64)


def schedule_reduce(out: Dispatches, kernel: Reduce) -> None:
    plan = _Reduction(out, kernel)
    rows, known = plan.rows, dict[Expr, Value]()
    if not same(rows.is_cut, 1):
        with rows.dispatch(kernel, 1, 1 - rows.is_cut) as row:
            for fold in plan.folds:
                known[fold] = _result(plan.folded(row, fold, rows.share, known))
            plan.finish(row, rows.share, known)
    if same(rows.is_cut, 0):
        return
    # A dispatch for each fold, in which every piece gathers the folds before it, and one for the result.
    count, regions = rows.is_cut * rows.pieces * rows.count * plan.column_lanes, dict[Fold, list[Region]]()
    for next_fold in (*plan.folds, None):
        pieces = rows.pieces if next_fold is not None or plan.writes_row else 1
        with rows.dispatch(kernel, pieces, rows.is_cut, is_split=bool(regions)) as row:
            needed = walk(next_fold or kernel.value, stop=regions.__contains__)
            known = {x: _result(plan.gathered(row, x, found)) for x, found in regions.items() if x in needed}
            if next_fold is None:
                plan.finish(row, rows.share, known)
                continue
            values = plan.folded(row, next_fold, rows.share, known)
            regions[next_fold] = [out.region(x.dtype, count) for x in values]
            with row.group.k.below(row.is_real, (row.team.member, 1)):
                for region, x in zip(regions[next_fold], values, strict=True):
                    row.group.put(region, plan.slot(row, row.piece), x)


def as_reduction(kernel: Kernel, axes: list[Axis], inner: Axis, left: Expr, right: Expr) -> Reduce:
    """A kernel whose epilogue takes a sum of products, with that sum written into its formula."""
    total = Fold(left.dtype, Backend.sum, inner, parts=(Apply(left.dtype, _TERM, parts=(left, right)),))
    ones: dict[Variable, Size] = {each: 0 for each in axes if same(each.extent, 1)}
    value = substituted(rebuilt(kernel.value, lambda x: total if isinstance(x, Result) else x), ones)
    return Reduce(kernel.buffers, value, substitute(kernel.store, ones), tuple(x for x in axes if x not in ones), inner)


def schedule_depthwise(out: Dispatches, kernel: Depthwise) -> None:
    rank = len(kernel.axes) // 2 + 1
    axes, taps = kernel.axes[:rank], kernel.axes[rank:]
    inner = axis("r", product(extents(taps)))
    within = dict(zip(taps, unflatten(inner, extents(taps)), strict=True))
    x, weight = (substituted(each, dict(within.items())) for each in (kernel.x, kernel.weight))
    schedule_reduce(out, as_reduction(kernel, list(axes), inner, x, weight))
