"""The schedule of running sums, products and extremes: a team for each row, and four elements for each thread.

A row that is cut into pieces is read twice: once for the total of each piece, and once with those before it.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

from monotensor.codegen.arithmetic import lower
from monotensor.codegen.kernels.kinds import RowWise
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.wgsl.schedules.teams import Row, Rows, contiguous_axis
from monotensor.codegen.wgsl.workgroups import Dispatches
from monotensor.tensors.backend import Backend
from monotensor.tensors.symbolic import Size, ceil_div, maximum, minimum, same

_OWN = 4  # neighbouring elements of a thread: more takes fewer barriers, and spreads a subgroup's loads
_FOLDS = {op.combine: op for op in (Backend.sum, Backend.prod, Backend.max, Backend.min)}


class _Scan:
    """One thread's part of a piece."""

    def __init__(self, kernel: RowWise, row: Row, order: list[Axis], share: Size) -> None:
        self.k, self.kernel, self.row, self.share, dtype = row.group.k, kernel, row, share, kernel.source.dtype
        self.place = dict(zip(order, row.index, strict=True))
        self.identity = self.k.constant(_FOLDS[kernel.option].identity(dtype), dtype)

    def combine(self, a: Value, b: Value) -> Value:
        return lower(self.k, self.kernel.option, a.dtype, a, b)

    def merged(self, x: Value) -> Value:
        return self.row.team.merged((x,), lambda a, b: (self.combine(a[0], b[0]),))[0]

    def tiles(self) -> Iterator[tuple[Size, list[Value]]]:
        """For each step of the team: where this thread's elements start, and their own running values."""
        k, kernel, row = self.k, self.kernel, self.row
        with k.loop(self.share) as step:
            first, elements = _OWN * ((row.piece * self.share + step) * row.team.size + row.team.member), []
            for at in (first + number for number in range(_OWN)):
                inside = k.plain(minimum(at, kernel.inner.last), kernel.inner.extent)
                x = row.group.reader.at(self.place | {kernel.inner: inside}).value(kernel.source)
                elements.append(k.select(k.size(at) < k.size(kernel.inner.extent), x, self.identity))
            yield first, list(accumulate(elements, self.combine))

    def before(self, x: Value) -> tuple[Value, Value]:
        """The values of the members before this one combined, and those of all of them."""
        k, team = self.k, self.row.team

        def back(seat: Callable[[Size], tuple[Value, ...]], distance: int) -> Value:
            return k.select(k.size(team.member) < distance, self.identity, *seat(maximum(team.member - distance, 0)))

        if team.size == 1:
            return self.identity, x
        for distance in (1 << bit for bit in range(team.size.bit_length() - 1)):
            with team.meeting((x,)) as seat:
                x = self.combine(back(seat, distance), x)
        with team.meeting((x,)) as seat:
            return back(seat, 1), seat(team.size - 1)[0]


def schedule_scan(out: Dispatches, kernel: RowWise) -> None:
    along = contiguous_axis(kernel.inner, kernel.axes, kernel.source)
    order, length = sorted(kernel.axes, key=lambda each: each is along), kernel.inner.extent
    rows = Rows(out, extents(order), ceil_div(length, _OWN), along is kernel.inner)
    totals = out.region(kernel.source.dtype, rows.is_cut * rows.pieces * rows.count)
    if not same(rows.is_cut, 0):
        with rows.dispatch(kernel, rows.pieces, rows.is_cut, is_split=True) as row:
            scan = _Scan(kernel, row, order, rows.share)
            total = Cell(scan.identity)
            for _, running in scan.tiles():
                total.value = scan.combine(total.value, running[-1])
            whole = scan.merged(total.value)
            with scan.k.below(row.is_real, (row.team.member, 1)):
                row.group.put(totals, row.piece * rows.count + row.number, whole)
    with rows.dispatch(kernel, rows.pieces) as row:
        scan, k, reader = _Scan(kernel, row, order, rows.share), row.group.k, row.group.reader
        earlier, carry = Cell(scan.identity), Cell(scan.identity)  # apart, so that small terms are not lost in a large
        if not same(rows.is_cut, 0):
            with (
                k.loop(ceil_div(row.piece, rows.size)) as step,
                k.below((piece := step * rows.size + row.team.member, row.piece)),
            ):
                earlier.value = scan.combine(earlier.value, row.group.get(totals, piece * rows.count + row.number))
            earlier.value = scan.merged(earlier.value)
        for first, running in scan.tiles():
            before, everything = scan.before(running[-1])
            before = scan.combine(carry.value, before)
            carry.value = scan.combine(carry.value, everything)
            for number, x in enumerate(running):
                with k.below(row.is_real, (first + number, length)):
                    result = reader.with_result(scan.combine(earlier.value, scan.combine(before, x)))
                    reader.at(scan.place | {kernel.place: k.plain(first + number, length)}, known=result).store()
