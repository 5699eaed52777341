"""The schedule of matrix products: register tiles that stream one panel of the right operand.

A task is a block of rows against one panel. The panel stays in the second-level cache while the tiles go down the
rows, and the next one is fetched meanwhile.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from monotensor.codegen.cpu.schedules.reading import Reader
from monotensor.codegen.cpu.schedules.strips import Strip, strips, task_grid, when_equal
from monotensor.codegen.kernels.formula import Element, offsets
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.kernels.views import PANEL, Axis, extents, nest
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.ir import Buffer
from monotensor.tensors.layout import flatten
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div, maximum, minimum, product, same, terms

_TILE_ROWS = 6  # with 4 vectors of 32 registers or 2 of 16, the most multiplications for each load
_BLOCK_TILES = 24  # tiles in a task: more reuses a panel longer, fewer keeps the rows in cache for the next panel
_ENOUGH_TASKS = 8  # with few panels, blocks shrink until there are this many tasks to share
_LONG_DEPTH, _DEPTH_BLOCK = 4096, 512  # a longer sum is added in blocks, which bounds its rounding error
_LIGHT_EPILOGUE = 8  # cycles a vector, up to which the epilogue is unrolled over a tile that stays in registers
_SUMS_IN_FLIGHT = 4  # the latency of a multiply-add, in cycles
_SHORT_LOOP = 4
_ROWS_AHEAD = 16  # of an operand that is not packed: enough to cover the latency of memory
_STREAMED_BYTES = 128 * 1024  # smaller operands are probably in cache, or too short for prefetching to matter


def schedule_product(k: Builder, reader: Reader, kernel: Product) -> Size:
    rows, columns, lanes = kernel.row.extent, kernel.column.extent, k.target.lanes(kernel.left.dtype)
    batches, panels, tiles = product(extents(kernel.axes)), ceil_div(columns, PANEL), ceil_div(rows, _TILE_ROWS)
    wanted = ceil_div(_ENOUGH_TASKS, max(bounds(batches * panels)[0], 1))
    blocks = maximum(ceil_div(tiles, _BLOCK_TILES), minimum(wanted, tiles // 2))
    with task_grid(k, (*extents(kernel.axes), blocks, panels)) as (*batch, block, panel):
        first, stop = tiles * block // blocks, tiles * (block + 1) // blocks
        place, panel = dict(zip(kernel.axes, batch, strict=True)), _in_turn(kernel, panel, panels)
        panel = panel if isinstance(panel, int) else k.bind(k.size(panel), panels)
        for width in _panel_widths(k, columns, panel):
            _Task(k, reader, kernel, place, panel * PANEL, width, first, stop - first).emit()
    vectors = batches * rows * ceil_div(columns, lanes)
    return vectors * (kernel.depth.extent + reader.cost) + batches * kernel.depth.extent * ceil_div(columns, lanes)


def _panel_widths(k: Builder, columns: Size, panel: Size) -> Iterator[Size]:
    """A branch for the whole panels, and one for the last."""
    whole, rest = columns // PANEL, columns % PANEL
    if same(rest, 0) or same(whole, 0):
        yield PANEL if same(rest, 0) else rest
        return
    with k.when(k.size(panel) < k.size(whole)):
        yield PANEL
    with when_equal(k, panel, whole):
        yield rest if isinstance(rest, int) else k.bind(k.size(rest), PANEL)


def _unrolled(k: Builder, count: Size, ways: int) -> Iterator[tuple[int, Size]]:
    """Each step of `range(count)`, with the set of sums that it adds to. A very short loop is written out."""
    if isinstance(count, int) and count <= _SHORT_LOOP:
        yield from ((step % ways, step) for step in range(count))
        return
    with k.loop(count // ways) as step:
        yield from ((way, step * ways + way) for way in range(ways))
    if not same(count % ways, 0):
        with k.loop(count % ways) as step:
            yield 0, count // ways * ways + step


def _right_bytes(kernel: Product) -> Size:
    batches = [each.extent for each in kernel.axes if each in kernel.right.axes]
    return product(batches) * kernel.depth.extent * kernel.column.extent * kernel.right.dtype.itemsize


def _in_turn(kernel: Product, step: Size, steps: Size) -> Size:
    """In a loop, weights a few times the size of the first-level cache are read forward and backward in turn.

    So each run starts with what the last one left there. Read the same way each time, none of it would be left.
    """
    if kernel.turn is None or not at_most(_right_bytes(kernel), _STREAMED_BYTES):
        return step
    return step + kernel.turn % 2 * (steps - 1 - 2 * step)


@dataclass(frozen=True, eq=False)
class _Task:
    k: Builder
    reader: Reader
    kernel: Product
    place: dict[Axis, Size]
    column: Size
    width: Size
    first_tile: Size
    tiles: Size

    def emit(self) -> None:
        k, total, dtype = self.k, self.kernel.row.extent, self.kernel.left.dtype
        if isinstance(total, int):
            heights = sorted({min(total, _TILE_ROWS), total % _TILE_ROWS} - {0}, reverse=True)
        else:
            step = math.gcd(_TILE_ROWS, *[coefficient for _, coefficient in terms(total)])
            heights = [n for n in range(_TILE_ROWS, 0, -step) if not at_most(total, n - 1)]
        # The other heights share one loop for their epilogue, which reads the sums back from the stack.
        unrolled = [
            n for n in heights if self.reader.cost <= _LIGHT_EPILOGUE and (n == _TILE_ROWS or isinstance(total, int))
        ]
        with k.loop(self.tiles) as tile:
            row = (self.first_tile + tile) * _TILE_ROWS
            height = heights[0] if isinstance(total, int) and len(heights) == 1 else minimum(_TILE_ROWS, total - row)
            shared = k.scratch(dtype, _TILE_ROWS * PANEL)
            for rows in heights:
                with when_equal(k, height, rows):
                    sums = k.scratch(dtype, rows * PANEL) if rows in unrolled else shared
                    self.multiply(tile, row, rows, sums)
                    for offset in range(rows) if rows in unrolled else ():
                        self.finish(row, offset, sums)
            if unrolled != heights:
                with k.loop(height % _TILE_ROWS if unrolled else height) as line:
                    self.finish(row, line, shared)

    def multiply(self, tile: Size, row: Size, rows: int, sums: Buffer) -> None:
        """Fill `sums` with some rows of the product, a register tile at a time."""
        k, lanes = self.k, self.k.target.lanes(sums.dtype)
        # A tile of few rows is wider, so that it still has enough sums in flight to hide the latency of each.
        room = (k.target.vector_registers - 2) // (rows + 1) if rows > 1 else k.target.vector_registers // 2
        span = min(lanes << room.bit_length() - 1, PANEL)
        whole, rest = (self.width // span, self.width % span) if isinstance(self.width, int) else (0, self.width)
        if not same(whole, 0):
            with k.loop(whole) as group:
                vectors = [Strip(group * span + start, lanes) for start in range(0, span, lanes)]
                self.accumulate(row, rows, vectors, sums, tile * (PANEL // span) + group, PANEL // span)
        if isinstance(rest, int) and rest:
            starts = range(0, rest, lanes)
            vectors = [Strip(whole * span + start, lanes, k.first_lanes(rest - start, lanes)) for start in starts]
            self.accumulate(row, rows, vectors, sums, tile, 1)
        elif not isinstance(rest, int):
            with k.loop(ceil_div(rest, lanes)) as step:
                vector = Strip(step * lanes, lanes, k.first_lanes(rest - step * lanes, lanes))
                self.accumulate(row, rows, [vector], sums, None, 1)

    def accumulate(
        self, row: Size, rows: int, vectors: list[Strip], sums: Buffer, turn: Size | None, turns: int
    ) -> None:
        """Multiply one register tile, loading each vector of the right operand once for all rows."""
        k, kernel, depth = self.k, self.kernel, self.kernel.depth.extent
        zero = k.constant(0, sums.dtype, vectors[0].lanes)
        cells = [(offset, vector) for offset in range(rows) for vector in vectors]

        outermost, *inner = nest(offsets(kernel.left)[-1], kernel.depth) or (depth,)
        # A tile of very few sums would wait for each to finish, so it takes several steps at once, into sums apart.
        ways = max(_SUMS_IN_FLIGHT // len(cells), 1) if sums.dtype.kind == "f" and not at_most(depth, 16) else 1

        def multiply(at: Size, totals: dict[tuple[int, Strip], Cell]) -> None:
            place = self.place | {kernel.depth: at if inner else _in_turn(kernel, at, depth)}
            shifted = [Strip(self.column + vector.start, vector.lanes, vector.mask) for vector in vectors]
            right = [self.reader.at(place, kernel.column, strip).value(kernel.right) for strip in shifted]
            for offset in range(rows):
                left = self.reader.at(place | {kernel.row: row + offset}).value(kernel.left)
                for vector, weights in zip(vectors, right, strict=True):
                    totals[offset, vector].value = k.mul_add(left, weights, totals[offset, vector].value)
            if (
                not kernel.packed
                and not at_most(_right_bytes(kernel), _STREAMED_BYTES)
                and isinstance(kernel.right, Element)
            ):
                for strip in shifted[:: max(64 // k.target.vector_bytes, 1)]:  # short pieces of rows are no stream
                    ahead = self.reader.at(place | {kernel.depth: at + _ROWS_AHEAD, kernel.column: strip.start})
                    k.prefetch(self.reader.buffers[kernel.right.buffer], ahead.offset(kernel.right.offset))
            if turn is not None and rows > 2:  # fewer rows are short of loads as it is
                self.prefetch(turn * depth + at, turns)

        def run(first: Size, steps: Size) -> list[Value]:
            """The sums over some steps of the outermost loop of the depth."""
            sets = [{cell: Cell(zero) for cell in cells} for _ in range(ways)]
            *counts, count = steps, *inner
            with ExitStack() as loops:
                index = [loops.enter_context(k.loop(n)) for n in counts]
                start = (first * product(inner) + flatten([*index, 0], [*counts, count])) if inner else first
                for way, step in _unrolled(k, count, ways):
                    multiply(start + step, sets[way])
            return [sum((each[cell].value for each in sets[1:]), sets[0][cell].value) for cell in cells]

        places = [offset * PANEL + vector.start for offset, vector in cells]
        if at_most(depth, _LONG_DEPTH) or sums.dtype.kind != "f":
            for at, total in zip(places, run(0, outermost), strict=True):
                k.store(sums, at, total)
            return
        for at in places:
            k.store(sums, at, zero)
        size = max(_DEPTH_BLOCK // max(bounds(product(inner))[1], 1), 1)
        with k.loop(ceil_div(outermost, size)) as block:
            totals = run(block * size, 1 if size == 1 else minimum(size, outermost - block * size))
            for at, total in zip(places, totals, strict=True):
                k.store(sums, at, k.load(sums, at, total.lanes) + total)

    def prefetch(self, step: Size, turns: int) -> None:
        """Fetch the next panel evenly over all steps of this task. After the last come the next kernel's weights."""
        kernel, right = self.kernel, self.kernel.right
        if (
            not kernel.packed
            or at_most(_right_bytes(kernel), _STREAMED_BYTES)
            or at_most(kernel.row.extent, _TILE_ROWS)
        ):
            return
        assert isinstance(right, Element)
        line = 64 // right.dtype.itemsize
        pace = ceil_div(PANEL, maximum(self.tiles, 2) * turns)
        pace = pace if isinstance(pace, int) else self.k.bind(self.k.size(pace), PANEL + 1)
        start = self.reader.at(self.place | {kernel.depth: kernel.depth.extent, kernel.column: self.column})
        lines = min(bounds(ceil_div(pace, line))[1], max(PANEL // (2 * turns * line), 1))
        for number in range(lines):
            self.k.prefetch(
                self.reader.buffers[right.buffer], start.offset(right.offset) + step * pace + pace * number // lines
            )

    def finish(self, row: Size, offset: Size, sums: Buffer) -> None:
        """Run the epilogue along one row of sums."""
        k, reader, kernel = self.k, self.reader, self.kernel
        for strip in strips(k, self.width, min(reader.widest(kernel.column), PANEL), reader.lanes):
            known = reader.with_result(k.load(sums, offset * PANEL + strip.start, strip.lanes))
            shifted = Strip(self.column + strip.start, strip.lanes, strip.mask)
            reader.at(self.place | {kernel.row: row + offset}, kernel.column, shifted, known).store()
