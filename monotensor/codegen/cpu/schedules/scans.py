"""The schedules of cumulative operations: vectors along each row, or one column in each lane, whichever is contiguous.

A long axis is cut into pieces. One launch finds their totals, and the next starts each piece from those before it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from monotensor.codegen.arithmetic import astype, lower
from monotensor.codegen.cpu.schedules.maps import row_tasks, vector_axis
from monotensor.codegen.kernels.formula import cost, walk
from monotensor.codegen.kernels.kinds import RowWise
from monotensor.codegen.kernels.scratch import Scan
from monotensor.codegen.kernels.views import Axis, extents, has_stride
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.reading import Point, Reader
from monotensor.codegen.loops.strips import Strip, strips, tail, task_grid
from monotensor.tensors.dtypes import bool_, limits
from monotensor.tensors.layout import flatten
from monotensor.tensors.symbolic import Size, at_most, ceil_div, minimum, product, same

_BLOCK = 32  # float terms that are added one after another; the sums of blocks are added without error
_WIDEST_ROW = 16  # lanes: shuffles of more, and so narrower, elements are slow on most processors
_TASK_BYTES = 2048  # of each row that a task takes across columns: longer runs stream better, shorter share better


def schedule_scan(k: Builder, reader: Reader, kernel: RowWise) -> Size:
    scan = _Scanner(k, reader, kernel)
    outer, last = vector_axis(kernel.axes)
    length, work = kernel.inner.extent, cost(walk(kernel.source)) + 2
    if kernel.axes and not has_stride(kernel.store, kernel.place, 1) and has_stride(kernel.store, last, 1):
        _columns(k, scan)
        return product(extents(outer)) * ceil_div(last.extent, scan.lanes) * length * work
    _rows(k, scan)
    return product(extents(kernel.axes)) * ceil_div(length, min(scan.lanes, _WIDEST_ROW)) * (work + 4)


class _Scanner:
    """What both schedules need to know of a kernel."""

    def __init__(self, k: Builder, reader: Reader, kernel: RowWise) -> None:
        self.k, self.reader, self.kernel = k, reader, kernel
        self.plan = Scan(kernel.source.dtype, kernel.inner.extent)
        self.dtype, self.lanes = self.plan.carried, k.target.lanes(self.plan.carried)
        self.totals_only = kernel.stage == "totals"
        self.pieces = self.plan.pieces - self.totals_only  # nothing needs the total of the last
        self.name = kernel.option
        if kernel.source.dtype == bool_:
            self.name = {"add": "maximum", "multiply": "minimum"}.get(self.name, self.name)
        self.drifts = self.name == "add" and self.dtype.kind == "f"

    def identity(self, lanes: int) -> Value:
        lowest, highest = limits(self.dtype)
        value = {"add": -0.0 if self.drifts else 0, "multiply": 1, "maximum": lowest, "minimum": highest}[self.name]
        return self.k.constant(value, self.dtype, lanes)

    def combine(self, so_far: Value, x: Value) -> Value:
        return lower(self.k, self.name, self.dtype, so_far, x)

    def absorb(self, total: Value, error: Value, x: Value) -> tuple[Value, Value]:
        """Add to a total, and to the sum of what rounding has taken from it (Knuth's two-sum)."""
        new = self.combine(total, x)
        if not self.drifts:
            return new, error
        added = new - total
        lost = (total - (new - added)) + (x - added)
        return new, self.k.select(abs(lost) > 0, error + lost, error)  # an infinite total loses NaN, which is no error

    def corrected(self, total: Value, error: Value) -> Value:
        return total + error if self.drifts else total

    def span(self, piece: Size) -> tuple[Size, Size]:
        """The start and the length of a piece."""
        plan = self.plan
        if same(plan.pieces, 1):
            return 0, plan.length
        return piece * plan.piece, plan.piece if self.totals_only else minimum(
            plan.piece, plan.length - piece * plan.piece
        )

    @contextmanager
    def blocks(self, steps: Size) -> Iterator[tuple[Size, Size]]:
        """A loop that gives the first step and the number of steps in each block."""
        if not self.drifts or at_most(steps, _BLOCK):
            yield 0, steps
            return
        with self.k.loop(ceil_div(steps, _BLOCK)) as block:
            yield block * _BLOCK, minimum(_BLOCK, steps - block * _BLOCK)

    def total_at(self, place: dict[Axis, Size], piece: Size) -> Size:
        axes = self.kernel.axes
        return flatten((piece, *[place[each] for each in axes]), (self.plan.pieces, *extents(axes)))

    def read(self, point: Point) -> Value:
        return point.vector(self.kernel.source).convert(self.dtype)

    def write(self, point: Point, value: Value) -> None:
        point.store(astype(self.k, value, self.plan.dtype))


def _rows(k: Builder, scan: _Scanner) -> None:
    kernel, reader, lanes = scan.kernel, scan.reader, min(scan.lanes, _WIDEST_ROW)
    with row_tasks(k, kernel.axes, kernel.inner.extent, scan.pieces) as (place, piece):
        start, count = scan.span(piece)
        total, error = Cell(scan.identity(lanes)), Cell(scan.identity(lanes))
        if not scan.totals_only and not same(piece, 0):
            with k.loop(piece) as earlier:
                before = k.load(reader.buffers[-1], scan.total_at(place, earlier))
                total.value, error.value = scan.absorb(total.value, error.value, k.splat(before, lanes))

        def prefixes(strip: Strip) -> Value:
            x, shift = scan.read(reader.at(place, kernel.inner, strip)), 1
            while shift < strip.lanes and not scan.totals_only:
                picks = range(strip.lanes - shift, 2 * strip.lanes - shift)
                x, shift = scan.combine(k.shuffle(scan.identity(strip.lanes), x, picks), x), 2 * shift
            return x

        with scan.blocks(count // lanes) as (first, steps):
            base = scan.corrected(total.value, error.value)
            recent = Cell(scan.identity(lanes) if scan.drifts else base)
            with k.loop(steps) as step:
                strip = Strip(start + (first + step) * lanes, lanes)
                x = prefixes(strip)
                if not scan.totals_only:
                    result = scan.combine(recent.value, x)
                    scan.write(reader.at(place, kernel.place, strip), base + result if scan.drifts else result)
                    x = k.shuffle(x, x, [lanes - 1] * lanes)
                recent.value = scan.combine(recent.value, x)
            if scan.drifts:
                total.value, error.value = scan.absorb(total.value, error.value, recent.value)
            else:
                total.value = recent.value
        base = scan.corrected(total.value, error.value)
        if scan.totals_only:
            k.store(reader.buffers[-1], scan.total_at(place, piece), k.fold(base, scan.combine))
            return
        for rest in tail(k, count, lanes, lanes):
            strip = Strip(start + rest.start, rest.lanes, rest.mask)
            result = scan.combine(k.shuffle(base, base, range(strip.lanes)), prefixes(strip))
            scan.write(reader.at(place, kernel.place, strip), result)


def _columns(k: Builder, scan: _Scanner) -> None:
    """Go down some columns a row at a time, with their running values on the stack."""
    kernel, reader, lanes, width = scan.kernel, scan.reader, scan.lanes, _TASK_BYTES // scan.dtype.itemsize
    outer, last = vector_axis(kernel.axes)
    recents, bases, totals, errors = (k.scratch(scan.dtype, width) for _ in range(4))
    with task_grid(k, (*extents(outer), scan.pieces, ceil_div(last.extent, width))) as (*index, piece, part):
        place, (start, count) = dict(zip(outer, index, strict=True)), scan.span(piece)

        def across() -> Iterator[tuple[Strip, Size]]:
            for strip in strips(k, last.extent, lanes, lanes, part, width):
                yield strip, strip.start - part * width

        def absorb(at: Size, x: Value) -> None:
            total, error = scan.absorb(k.load(totals, at, x.lanes), k.load(errors, at, x.lanes), x)
            for buffer, value in ((totals, total), (errors, error), (bases, scan.corrected(total, error))):
                k.store(buffer, at, value)

        # Only a sum that drifts keeps its recent terms apart from its base.
        running = recents if scan.drifts else bases
        for strip, at in across():
            for buffer in (recents, bases, totals, errors):
                k.store(buffer, at, scan.identity(strip.lanes))
            if not scan.totals_only and not same(piece, 0):
                with k.loop(piece) as earlier:
                    before = scan.total_at(place | {last: strip.start}, earlier)
                    absorb(at, k.load(reader.buffers[-1], before, strip.lanes, strip.mask))
        with scan.blocks(count) as (first, steps):
            with k.loop(steps) as step:
                here = place | dict.fromkeys((kernel.inner, kernel.place), start + first + step)
                for strip, at in across():
                    point = reader.at(here, last, strip)
                    value = scan.combine(k.load(running, at, strip.lanes), scan.read(point))
                    k.store(running, at, value)
                    if not scan.totals_only:
                        scan.write(point, k.load(bases, at, strip.lanes) + value if scan.drifts else value)
            for strip, at in across() if scan.drifts else ():
                absorb(at, k.load(recents, at, strip.lanes))
                k.store(recents, at, scan.identity(strip.lanes))
        for strip, at in across() if scan.totals_only else ():
            to = scan.total_at(place | {last: strip.start}, piece)
            k.store(reader.buffers[-1], to, k.load(bases, at, strip.lanes), strip.mask)
