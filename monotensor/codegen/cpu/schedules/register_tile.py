"""The inner loop of a product: a few rows by a few vectors of sums, held in registers along the whole depth."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product as combinations
from itertools import zip_longest

from monotensor.codegen.cpu.schedules.dots import Dot
from monotensor.codegen.kernels.formula import Apply, Element, Expr, Lookup, Write, offsets, walk
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.kernels.narrow import PER_WORD
from monotensor.codegen.kernels.views import LINE, PANEL, Axis, divisors, extents, nest
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.ir import Buffer
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import Strip
from monotensor.codegen.target import ALIGNMENT
from monotensor.tensors.layout import flatten
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div, maximum, minimum, product, same

_LONG_DEPTH, _DEPTH_BLOCK = 4096, 512  # a longer sum is added in blocks, which bounds its rounding error
_SUMS_IN_FLIGHT = 4  # the latency of a multiply-add, in cycles
_SHORT_LOOP = 4  # steps that are written out, since a loop would cost as much as they do
_SMALL_BYTES = 128 * 1024  # a right operand up to this size is in cache, or too short for prefetching to matter
_TALL = 4  # rows, from which a tile has loads to spare
_BYTES_AHEAD = 1024  # of a narrow weight that few rows stream
_NEAR_ELEMENTS = 5000  # of a panel, up to which it stays in the first-level cache
_STREAMS = 3  # places from which one row reads a large weight: a core takes them 30% faster than one
_BURST = 8  # lines for the epilogue that are fetched before the loop. More are spread over its steps, which slows them
_STEPS_AHEAD = 8  # enough to cover the latency of the second-level cache
_ROWS_AHEAD = 16  # of an operand that is not packed: enough to cover the latency of memory


@dataclass(frozen=True, eq=False)
class Operands:
    """How the inner loop walks a product's operands. One of its steps takes `unit` of the depth: a word a stream."""

    runs: list[Size]  # the depth as a nest: a convolution's left operand has a stride only along a row of its window
    unit: int
    dot: Dot | None
    right: Expr
    stored: Element | None  # what the right operand is read from
    scales: Expr | None  # which multiply the sums of each `group` of the depth
    group: int

    @staticmethod
    def of(k: Builder, kernel: Product) -> Operands:
        runs = list(nest(offsets(kernel.left)[-1], kernel.depth) or (kernel.depth.extent,))
        right, scales, group = kernel.right, None, 0
        if isinstance(right, Apply) and right.name == "multiply":
            group = int(divisors(offsets(right.parts[1]), kernel.depth)[0])
            right, scales = right.parts if len(runs) == 1 or same(runs[-1] % group, 0) else (right, None)
        units = divisors(offsets(right)[:1], kernel.depth) if _per_word(kernel) > 1 else []
        unit = max((n for n in map(int, units) if same(runs[-1] % n, 0) and group % n == 0), default=1)
        dot = Dot.of(k, kernel) if unit > 1 else None
        return Operands(runs, unit, dot, right, _stored(kernel), scales, group)


def _stored(kernel: Product) -> Element | None:
    return next((x for x in walk(kernel.right) if isinstance(x, Element)), None)


def _per_word(kernel: Product) -> int:
    names = [x.name.removesuffix("_of") for x in walk(kernel.right) if isinstance(x, Apply)]
    return max((PER_WORD.get(name, 1) for name in names), default=1)


def is_small(kernel: Product) -> bool:
    batches = [each.extent for each in kernel.axes if each in kernel.right.axes]
    elements = product(batches) * kernel.depth.extent * kernel.column.extent
    return at_most(elements * (_stored(kernel) or kernel.right).dtype.itemsize, _SMALL_BYTES * _per_word(kernel))


def in_turn(kernel: Product, step: Size, steps: Size) -> Size:
    """In a loop, weights a few times the size of the first-level cache are read forward and backward in turn.

    So each run starts with what the last one left there. Read the same way each time, none of it would be left.
    """
    if kernel.turn is None or not is_small(kernel):
        return step
    return step + kernel.turn % 2 * (steps - 1 - 2 * step)


@dataclass(frozen=True, eq=False)
class Progress:
    """This is register tile `number` of a task that has `down` times `across` of them."""

    number: Size
    down: Size
    across: int


@dataclass(frozen=True, eq=False)
class RegisterTile:
    """`rows` rows from `row`, by `vectors`, which count from `column`."""

    k: Builder
    reader: Reader
    kernel: Product
    place: dict[Axis, Size]
    row: Size
    rows: int
    column: Size
    vectors: list[Strip]
    progress: Progress | None
    operands: Operands
    staged: Buffer | None  # the tile's rows of the left operand, as a dot takes them

    @property
    def steps(self) -> Size:
        return ceil_div(self.kernel.depth.extent, self.operands.unit)

    def into(self, sums: Buffer, first: Size) -> None:
        """Leave the tile's sums in a buffer that has a panel's width for each row, from its column `first`."""
        k, (*runs, run), unit, scales = self.k, self.operands.runs, self.operands.unit, self.operands.scales
        outermost, *inner = (self.steps,) if self.staged or scales else (*runs, run // unit)
        starts = [first + vector.start - self.vectors[0].start for vector in self.vectors]
        places = [offset * PANEL + start for offset in range(self.rows) for start in starts]
        if scales is None and (at_most(self.kernel.depth.extent, _LONG_DEPTH) or sums.dtype.kind != "f"):
            for at, total in zip(places, self.accumulate(0, [outermost, *inner]), strict=True):
                k.store(sums, at, total)
            return
        for at in places:
            k.store(sums, at, k.constant(0, sums.dtype, self.vectors[0].lanes))
        size = max(
            (_DEPTH_BLOCK if scales is None else self.operands.group // unit) // max(bounds(product(inner))[1], 1), 1
        )
        with k.loop(ceil_div(outermost, size)) as block:
            steps = size if same(outermost % size, 0) else minimum(size, outermost - block * size)
            totals = self.accumulate(block * size * product(inner), [steps, *inner])
            factors = self.across(scales, block * size * unit) * self.rows if scales else []
            for at, total, factor in zip_longest(places, totals, factors):
                earlier = k.load(sums, at, total.lanes)
                k.store(sums, at, earlier + total if factor is None else k.mul_add(total, factor, earlier))

    def across(self, expr: Expr, depth: Size) -> list[Value]:
        """A formula of the right operand along the tile's columns. Panels are padded, so they need no mask."""
        kernel, place = self.kernel, self.place | {self.kernel.depth: depth}
        padded = kernel.packed and (not isinstance(kernel.right, Element) or self.vectors[0].lanes <= LINE)
        strips = [Strip(self.column + x.start, x.lanes, None if padded else x.mask) for x in self.vectors]
        return [self.reader.at(place, kernel.column, strip).value(expr) for strip in strips]

    def accumulate(self, first: Size, counts: list[Size]) -> list[Value]:
        """The sums over nested loops of the depth, from its step `first`."""
        k, dtype, size = self.k, self.kernel.left.dtype, self.rows * len(self.vectors)
        # Very few sums would each wait for their last step, so then several steps at once go into sums apart.
        ways = 1 if dtype.kind != "f" or at_most(self.kernel.depth.extent, 16) else max(_SUMS_IN_FLIGHT // size, 1)
        dot, turns = self.operands.dot, not counts[1:] and same(counts[0], self.steps)
        lanes = k.target.lanes(dtype) if dot else self.vectors[0].lanes
        sets = [[Cell(k.constant(0, dtype, lanes)) for _ in range(size)] for _ in range(ways)]
        cold = self.cold_lines()
        for number in range(cold if cold <= _BURST else 0):
            self.prefetch_epilogue(number)
        with ExitStack() as loops:
            start = first + flatten([*[loops.enter_context(k.loop(count)) for count in counts[:-1]], 0], counts)
            apart = self.rows == 1 and not counts[1:] and self.operands.unit == 1 and not is_small(self.kernel)
            apart = apart and not k.target.compact and self.operands.scales is None  # a group is too short to part
            at_once = max(ways, _STREAMS) if apart else ways
            for way, step in _unrolled(k, counts[-1], at_once, _SHORT_LOOP // self.operands.unit, apart):
                at = start + step
                self.multiply(in_turn(self.kernel, at, self.steps) if turns else at, sets[way % ways])
                self.prefetch_near(at)
                self.prefetch(at)
                if cold > _BURST:
                    self.prefetch_epilogue(k.bind(k.size(at * cold // self.steps), cold))
        totals = [sum((cell.value for cell in cells[1:]), cells[0].value) for cells in zip(*sets, strict=True)]
        return totals if dot is None else list(map(dot.by_column, totals))

    def multiply(self, step: Size, sums: list[Cell]) -> None:
        """One step of the depth, which loads each vector of the right operand once for all rows."""
        kernel, unit = self.kernel, self.operands.unit
        if self.operands.dot is not None:
            for word in range(0, unit, self.operands.dot.steps):
                self.multiply_words(self.operands.dot, step * unit + word, sums)
            return
        for depth in (step * unit + field for field in range(unit)):
            right, cells = self.across(self.operands.right, depth), iter(sums)
            for offset in range(self.rows):
                left = self.reader.at(self.place | {kernel.depth: depth, kernel.row: self.row + offset}).value(
                    kernel.left
                )
                for weights, cell in zip(right, cells, strict=False):
                    cell.value = self.k.mul_add(left, weights, cell.value)

    def multiply_words(self, dot: Dot, depth: Size, sums: list[Cell]) -> None:
        k, kernel, cells = self.k, self.kernel, iter(sums)
        right = list(map(dot.weights, self.across(self.operands.right.parts[0], depth)))
        for offset in range(self.rows):
            if self.staged is None:
                point = self.reader.at(self.place | {kernel.depth: depth, kernel.row: self.row + offset})
                steps = dot.prepared(
                    k.load(self.reader.buffers[dot.left.buffer], point.offset(dot.left.offset), dot.steps)
                )
            else:
                steps = k.load(self.staged, offset * kernel.depth.extent + depth, dot.steps)
            left = dot.spread(steps)
            for weights, cell in zip(right, cells, strict=False):
                cell.value = dot.added(cell.value, left, weights)

    def prefetch(self, step: Size) -> None:
        k, kernel, right, unit = self.k, self.kernel, self.operands.stored, self.operands.unit
        if right is None or is_small(kernel) or k.target.compact:
            return
        buffer, line = self.reader.buffers[right.buffer], ALIGNMENT // right.dtype.itemsize
        starts = [self.column + x.start for x in self.vectors[:: max(line // self.vectors[0].lanes, 1)]]
        streams, alone = range(0, unit, _per_word(kernel)), at_most(kernel.row.extent, k.target.tile_rows)

        def offset(depth: Size, column: Size) -> Size:
            return self.reader.at(self.place | {kernel.depth: depth, kernel.column: column}).offset(right.offset)

        part = self.progress is not None and self.progress.across > 1
        if not kernel.packed:  # short pieces of rows, which the processor does not take for a stream
            for column in starts:
                k.prefetch(buffer, offset((step + _ROWS_AHEAD) * unit, column))
        elif part and 1 < self.rows < _TALL and kernel.turn is not None and unit == 1:
            for column in starts:  # the next panel may be the one before, and these weights are in some cache
                k.prefetch(buffer, offset(step + _STEPS_AHEAD, column), True)
        elif self.progress is not None and (part and self.rows > 1 if alone else self.rows > 2):
            # The next panel, evenly over all steps of the task; after the last come the next kernel's weights. A tile
            # that is a whole task reads one plain stream, and one of very few rows is short of loads as it is.
            least = 1 if alone else 2
            pace = ceil_div(PANEL, maximum(self.progress.down, least) * self.progress.across)
            pace = pace if isinstance(pace, int) else k.bind(k.size(pace), PANEL + 1)
            done = self.progress.number * self.steps + step
            lines = min(bounds(ceil_div(pace, line))[1], max(PANEL // (least * self.progress.across * line), 1))
            for stream, number in combinations(streams, range(lines)):
                k.prefetch(
                    buffer, offset(self.steps * unit + stream, self.column) + done * pace + pace * number // lines
                )
        elif right is not kernel.right:  # decoding leaves too few loads in flight to keep the memory busy
            for stream, column in combinations(streams, starts):
                k.prefetch(buffer, offset(step * unit + stream, column) + _BYTES_AHEAD // right.dtype.itemsize)

    def prefetch_near(self, step: Size) -> None:
        """A tile that takes one line from each row of a panel outruns the processor's own prefetching."""
        k, kernel, right = self.k, self.kernel, self.operands.right
        if not isinstance(right, Element) or not kernel.packed or k.target.vector_bytes == 1 or self.rows < _TALL:
            return
        width, panel = len(self.vectors) * self.vectors[0].lanes, minimum(kernel.column.extent, PANEL)
        if width * right.dtype.itemsize <= ALIGNMENT and not at_most(panel * kernel.depth.extent, _NEAR_ELEMENTS):
            at = {kernel.depth: step + _STEPS_AHEAD, kernel.column: self.column + self.vectors[0].start}
            k.prefetch(self.reader.buffers[right.buffer], self.reader.at(self.place | at).offset(right.offset), True)

    @property
    def lines_across(self) -> int:
        return max(len(self.vectors) * self.vectors[0].lanes * self.kernel.left.dtype.itemsize // ALIGNMENT, 1)

    def cold_lines(self) -> int:
        """How many lines to fetch of each buffer that the epilogue will touch."""
        lines, depth = self.rows * self.lines_across, self.steps
        timely = isinstance(depth, int) and self.rows >= _TALL and lines <= depth <= _DEPTH_BLOCK
        return lines if timely and _cold_streams(self.kernel) else 0

    def prefetch_epilogue(self, number: Size) -> None:
        kernel, across = self.kernel, self.lines_across
        column = self.column + self.vectors[0].start + number % across * (ALIGNMENT // kernel.left.dtype.itemsize)
        point = self.reader.at(self.place | {kernel.row: self.row + number // across, kernel.column: column})
        for buffer, offset in _cold_streams(kernel).items():
            self.k.prefetch(self.reader.buffers[buffer], point.offset(offset))


def _cold_streams(kernel: Product) -> dict[int, Size]:
    """The offset in each buffer of which an epilogue takes as many elements as it makes, unless they are in cache."""
    touched = [x for x in walk(kernel.value) if isinstance(x, Element | Write)]
    direct = [x for x in touched if not any(isinstance(part, Lookup) for part in x.parts)]
    streams = {x.buffer: x.offset for x in direct if {kernel.row, kernel.column} <= x.axes}
    size = product(extents((*kernel.axes, kernel.row, kernel.column))) * kernel.left.dtype.itemsize
    return {} if kernel.turn is None and at_most(size * len(streams), 4 * _SMALL_BYTES) else streams


def _unrolled(k: Builder, count: Size, ways: int, short: int, apart: bool) -> Iterator[tuple[int, Size]]:
    """Each step of `range(count)`, with the set of sums that it adds to. The ways may lie far `apart`."""
    if isinstance(count, int) and count <= short:
        yield from ((step % ways, step) for step in range(count))
        return
    with k.loop(count // ways) as step:
        yield from ((way, step + count // ways * way if apart else step * ways + way) for way in range(ways))
    if not same(count % ways, 0):
        with k.loop(count % ways) as step:
            yield 0, count // ways * ways + step
