"""The schedule of matrix products: register tiles that stream one panel of the right operand.

A task is a block of rows against one panel. The panel stays in the second-level cache while the tiles go down the
rows, and the next one is fetched meanwhile.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from monotensor.codegen.cpu.schedules.register_tile import Operands, Progress, RegisterTile, in_turn
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.kernels.views import PANEL, Axis, extents
from monotensor.codegen.loops.builder import Builder, Cell
from monotensor.codegen.loops.ir import Buffer
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import Strip, strips, task_grid, when_equal
from monotensor.codegen.target import Target
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div, maximum, minimum, product, same, terms

_BLOCK_TILES = 24  # tiles in a task: more reuses a panel longer, fewer keeps the rows in cache for the next panel
_ENOUGH_TASKS = 8  # with few panels, blocks shrink until there are this many tasks to share
_STAGED_BYTES = 112 << 10  # of the stack: no more than attention takes
_LIGHT_EPILOGUE = 8  # cycles a vector, up to which the epilogue is unrolled over a tile that stays in registers


def fitted(target: Target, kernel: Product) -> Target:
    """Without vectors, integer sums share their registers with the addresses, so tiles are smaller."""
    if target.vector_bytes > 1 or kernel.left.dtype.kind == "f":
        return target
    return replace(target, tile_rows=2, vector_registers=8) if target.compact else replace(target, tile_rows=4)


def schedule_product(k: Builder, reader: Reader, kernel: Product) -> Size:
    rows, columns, lanes = kernel.row.extent, kernel.column.extent, k.target.lanes(kernel.left.dtype)
    batches, panels, tiles = product(extents(kernel.axes)), ceil_div(columns, PANEL), ceil_div(rows, k.target.tile_rows)
    operands = Operands.of(k, kernel)
    wanted = ceil_div(_ENOUGH_TASKS, max(bounds(batches * panels)[0], 1))
    blocks = maximum(ceil_div(tiles, _BLOCK_TILES), minimum(wanted, tiles // 2))
    # Threads take runs of tasks. Each has its own rows, unless the weights are the larger part: then its own panels.
    by_panel = kernel.packed and at_most(tiles, _BLOCK_TILES) and at_most(rows, columns) and kernel.turn is None
    with task_grid(k, (*extents(kernel.axes), *(blocks, panels)[:: -1 if by_panel else 1])) as (*batch, block, panel):
        block, panel = (panel, block) if by_panel else (block, panel)
        first, stop = tiles * block // blocks, tiles * (block + 1) // blocks
        place, panel = dict(zip(kernel.axes, batch, strict=True)), in_turn(kernel, panel, panels)
        panel = panel if isinstance(panel, int) else k.bind(k.size(panel), panels)
        for width in _panel_widths(k, columns, panel):
            _Task(k, reader, kernel, place, operands, panel * PANEL, width, first, stop - first).emit()
    vectors = batches * ceil_div(columns, lanes)
    return vectors * (rows * (kernel.depth.extent + reader.cost) + kernel.depth.extent)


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


def _heights(rows: Size, tallest: int) -> list[int]:
    """The heights that tiles can have. The rows are shared evenly, since a tile of few rows is short of loads."""
    if isinstance(rows, int):
        counts = [rows]
    else:
        unit = math.gcd(*[coefficient for _, coefficient in terms(rows)])  # the rows are a multiple of this
        first = max(math.ceil(rows.low / unit), 1) * unit
        counts = [n for n in range(first, first + unit * tallest**2, unit) if n <= rows.high]
    tiles = [max(math.ceil(n / tallest), 1) for n in counts]
    found = {way(n / count) for n, count in zip(counts, tiles, strict=True) for way in (math.floor, math.ceil)}
    return sorted(found - {0}, reverse=True)


@dataclass(frozen=True, eq=False)
class _Task:
    k: Builder
    reader: Reader
    kernel: Product
    place: dict[Axis, Size]
    operands: Operands
    column: Size
    width: Size
    first_tile: Size
    tiles: Size

    def emit(self) -> None:
        k, dtype, tallest = self.k, self.kernel.left.dtype, self.k.target.tile_rows
        heights, light = _heights(self.kernel.row.extent, tallest), self.reader.cost <= _LIGHT_EPILOGUE
        # The other heights share one loop for their epilogue, which reads the sums back from the stack.
        unrolled = [n for n in heights if light and (n >= tallest - 1 or len(heights) <= 2)]
        regained = self.regained()
        with k.loop(self.tiles) as tile:
            row, height = self.rows_of(self.first_tile + tile, heights)
            staged = self.staged(row, height)
            shared = k.scratch(dtype, tallest * PANEL)
            for rows in heights:
                with when_equal(k, height, rows):
                    sums = k.scratch(dtype, rows * PANEL) if rows in unrolled else shared
                    self.multiply(tile, row, rows, sums, staged)
                    for offset in range(rows) if rows in unrolled else ():
                        self.finish(row, offset, sums, regained)
            if unrolled != heights:
                with k.when(k.size(height) < min(unrolled, default=tallest + 1)), k.loop(height) as line:
                    self.finish(row, line, shared, regained)

    def rows_of(self, tile: Size, heights: list[int]) -> tuple[Size, Size]:
        """A tile's first row and its height. The taller tiles come first."""
        k, total = self.k, self.kernel.row.extent
        if len(heights) == 1:
            return tile * heights[0], heights[0]
        tiles = ceil_div(total, k.target.tile_rows)
        least, taller = total // tiles, total % tiles
        row, height = tile * least + minimum(tile, taller), least + minimum(maximum(taller - tile, 0), 1)
        return k.bind(k.size(row), total), k.bind(k.size(height), k.target.tile_rows + 1)

    def staged(self, row: Size, rows: Size) -> Buffer | None:
        """Rows of the left operand that a dot must convert, converted once for the whole width of the panel."""
        k, kernel, dot, (*outer, run) = self.k, self.kernel, self.operands.dot, self.operands.runs
        if dot is None or dot.takes == dot.left.dtype or at_most(self.width, 2 * dot.columns) or k.target.compact:
            return None
        length = bounds(rows)[1] * int(kernel.depth.extent)
        if length * dot.takes.itemsize > _STAGED_BYTES:
            return None
        staged, lanes = k.scratch(dot.takes, length), k.target.lanes(dot.takes)
        with k.loop(rows) as line, k.loop(product(outer)) as number:
            point = self.reader.at(self.place | {kernel.row: row + line, kernel.depth: number * run})
            source, first = self.reader.buffers[dot.left.buffer], line * kernel.depth.extent + number * run
            for strip in strips(k, run, lanes, lanes):
                some = k.load(source, point.offset(dot.left.offset) + strip.start, strip.lanes, strip.mask)
                k.store(staged, first + strip.start, dot.prepared(some), strip.mask)
        return staged

    def regained(self) -> Buffer | None:
        """What the sums of each column lack, where a dot takes 128 off every byte of the left operand."""
        k, kernel, dot = self.k, self.kernel, self.operands.dot
        if dot is None or not dot.lowers_left:
            return None
        lacking, ones = k.scratch(kernel.left.dtype, PANEL), k.constant(1, dot.takes, dot.steps * dot.columns)
        for strip in strips(k, self.width, 4 * dot.columns, dot.columns):
            starts = range(0, strip.lanes, dot.columns)
            totals = [Cell(k.constant(0, lacking.dtype, dot.columns)) for _ in starts]
            with k.loop(kernel.depth.extent // dot.steps) as step:
                for start, total in zip(starts, totals, strict=True):
                    columns = Strip(self.column + strip.start + start, dot.columns)
                    point = self.reader.at(self.place | {kernel.depth: step * dot.steps}, kernel.column, columns)
                    total.value = dot.added(total.value, ones, dot.weights(point.value(kernel.right.parts[0])))
            for start, total in zip(starts, totals, strict=True):
                k.store(lacking, strip.start + start, total.value * 128)
        return lacking

    def multiply(self, tile: Size, row: Size, rows: int, sums: Buffer, staged: Buffer | None) -> None:
        """Fill `sums` with some rows of the product, a register tile at a time."""
        k, dot = self.k, self.operands.dot
        lanes = k.target.lanes(sums.dtype) if dot is None else dot.columns

        def fill(vectors: list[Strip], progress: Progress | None) -> None:
            where = self.place, row, rows, self.column, vectors
            RegisterTile(k, self.reader, self.kernel, *where, progress, self.operands, staged).into(sums)

        # A tile of few rows is wider, so that it still has enough sums in flight to hide the latency of each.
        room = (k.target.vector_registers - 2) // (rows + 1) if rows > 1 else k.target.vector_registers // 2
        if rows == 1 and dot is not None and k.target.vector_bytes > 16:
            room = PANEL // lanes  # a few sums on the stack cost less than going through the panel twice
        elif dot is None and self.operands.unit > 4:
            room = min(room, k.target.vector_registers // 4)  # each word of nibbles stays in a register too
        span = min(lanes * min(1 << max(room, 1).bit_length() - 1, k.target.tile_vectors), PANEL)
        if not isinstance(self.width, int):
            with k.loop(ceil_div(self.width, lanes)) as step:
                fill([Strip(step * lanes, lanes, k.first_lanes(self.width - step * lanes, lanes))], None)
            return
        (whole, rest), across = divmod(self.width, span), PANEL // span
        if whole:
            with k.loop(whole) as group:
                vectors = [Strip(group * span + start, lanes) for start in range(0, span, lanes)]
                fill(vectors, Progress(tile * across + group, self.tiles, across))
        if rest:
            vectors = [Strip(whole * span + at, lanes, k.first_lanes(rest - at, lanes)) for at in range(0, rest, lanes)]
            fill(vectors, Progress(tile, self.tiles, 1))

    def finish(self, row: Size, offset: Size, sums: Buffer, regained: Buffer | None) -> None:
        """Run the epilogue along one row of sums."""
        k, reader, kernel = self.k, self.reader, self.kernel
        for strip in strips(k, self.width, min(reader.widest(kernel.column), PANEL), reader.lanes):
            total = k.load(sums, offset * PANEL + strip.start, strip.lanes)
            known = reader.with_result(
                total if regained is None else total + k.load(regained, strip.start, strip.lanes)
            )
            shifted = Strip(self.column + strip.start, strip.lanes, strip.mask)
            reader.at(self.place | {kernel.row: row + offset}, kernel.column, shifted, known).store()
