"""The schedule of matrix products: register tiles that stream one panel of the right operand.

A task is a block of rows against one panel. The panel stays in the second-level cache while the tiles go down the
rows, and the next one is fetched meanwhile.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from monotensor.codegen.cpu.schedules.register_tile import Operands, Progress, RegisterTile, is_small
from monotensor.codegen.kernels.formula import Element
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.kernels.views import PANEL, Axis, extents, stride
from monotensor.codegen.loops.builder import Builder, Cell
from monotensor.codegen.loops.ir import Buffer
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import Strip, strips, task_grid, when_equal
from monotensor.codegen.memory import typical
from monotensor.codegen.target import Target
from monotensor.tensors.symbolic import Shape, Size, at_most, bounds, ceil_div, maximum, minimum, product, same, terms

_ENOUGH_TASKS = 8  # with few panels, blocks shrink until there are this many tasks to share
_STAGED_BYTES = 112 << 10  # of the stack: no more than attention takes
_LIGHT_EPILOGUE = 8  # cycles a vector, up to which the epilogue is unrolled over a tile that stays in registers


def fitted(target: Target, kernel: Product) -> Target:
    """The target, with the height of tile that suits a product."""
    columns, dtype = kernel.column.extent, kernel.left.dtype
    if kernel.tiling is not None and kernel.tiling.registers == target.registers:
        return replace(target, tile_rows=kernel.tiling.tile_rows, task_tiles=kernel.tiling.task_tiles)
    if target.vector_bytes == 1 and dtype.kind != "f":  # the sums share their registers with the addresses
        return replace(target, tile_rows=2, vector_registers=8) if target.compact else replace(target, tile_rows=4)
    if not (target.is_x86 and isinstance(columns, int) and isinstance(kernel.right, Element)):
        return target
    # One vector needs more rows to hide its latency. Three fit in sixteen registers with four rows.
    rows = {1: 8, 3: 4 if target.vector_registers == 16 and target.has_fma and kernel.packed else 0}
    return replace(target, tile_rows=rows.get(int(ceil_div(columns, target.lanes(dtype)))) or target.tile_rows)


def _is_interleaved(kernel: Product) -> bool:
    """Whether the results of a batch lie between each other's rows, as those of Winograd's points do."""
    step = stride(kernel.store, kernel.axes[-1]) if kernel.axes else None
    return step is not None and 0 < typical(step) < typical(kernel.row.extent * kernel.column.extent)


@contextmanager
def _tasks(k: Builder, kernel: Product, tiles: Size, panels: Size) -> Iterator[tuple[Shape, Size, Size, Size]]:
    """The batch, the panel, and the first and last tile of each task.

    Threads take runs of tasks. Each should have its own rows, which the kernel before has left in its cache, unless the
    weights are the larger part: then its own panels.
    """
    rows, depth, columns, batch = kernel.row.extent, kernel.depth.extent, kernel.column.extent, extents(kernel.axes)
    wanted: Size = ceil_div(_ENOUGH_TASKS, max(bounds(product(batch) * panels)[0], 1))
    order = "bnp"  # the batch, the blocks of rows and the panels, from outermost to innermost
    if kernel.packed and _is_interleaved(kernel) and isinstance(depth, int) and isinstance(columns, int):
        # A block of rows goes through the whole batch, if it is at least half as large as the weights are.
        wanted, order = minimum(rows // max(depth * columns // (2 * (depth + columns) + 1), 1), _ENOUGH_TASKS), "nbp"
    elif kernel.packed and at_most(tiles, k.target.task_tiles) and at_most(rows, columns):
        order = "bpn" if kernel.turn is None or not is_small(kernel) else order
    blocks = maximum(ceil_div(tiles, k.target.task_tiles), minimum(wanted, tiles // 2))
    counts = {"b": batch, "n": (blocks,), "p": (panels,)}
    backward = None if kernel.turn is None else kernel.turn % 2
    with task_grid(k, [count for name in order for count in counts[name]], backward) as index:
        taken = iter(index)
        at = {name: tuple(islice(taken, len(counts[name]))) for name in order}
        yield at["b"], at["p"][0], tiles * at["n"][0] // blocks, tiles * (at["n"][0] + 1) // blocks


def schedule_product(k: Builder, reader: Reader, kernel: Product) -> Size:
    rows, columns, lanes = kernel.row.extent, kernel.column.extent, k.target.lanes(kernel.left.dtype)
    batches, panels, tiles = product(extents(kernel.axes)), ceil_div(columns, PANEL), ceil_div(rows, k.target.tile_rows)
    operands = Operands.of(k, kernel)
    with _tasks(k, kernel, tiles, panels) as (batch, panel, first, stop):
        place = dict(zip(kernel.axes, batch, strict=True))
        for width in _panel_widths(k, columns, panel):
            _Task(k, reader, kernel, place, operands, panel * PANEL, width, first, stop - first).emit()
    vectors = batches * ceil_div(columns, lanes)
    at_once = 2 if k.target.vector_bytes == 32 else 1  # multiply-adds a cycle: AVX2 has two, Zen 4's AVX-512 one
    return vectors * (rows * (kernel.depth.extent // at_once + reader.cost) + kernel.depth.extent)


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
                    for vectors, progress in self.register_tiles(tile, rows):
                        where = self.place, row, rows, self.column, vectors
                        inner = RegisterTile(k, self.reader, self.kernel, *where, progress, self.operands, staged)
                        if rows not in unrolled:
                            inner.into(shared, vectors[0].start)
                            continue
                        inner.into(sums := k.scratch(dtype, rows * PANEL), 0)
                        first, room = vectors[0].start, len(vectors) * vectors[0].lanes
                        width = room if vectors[-1].mask is None else minimum(room, self.width - first)
                        for offset in range(rows):
                            self.finish(row, offset, sums, regained, first, width)
            if unrolled != heights:
                with k.when(k.size(height) < min(unrolled, default=tallest + 1)), k.loop(height) as line:
                    self.finish(row, line, shared, regained, 0, self.width)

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

    def register_tiles(self, tile: Size, rows: int) -> Iterator[tuple[list[Strip], Progress | None]]:
        """The vectors of each register tile across the panel."""
        k, dot = self.k, self.operands.dot
        lanes = k.target.lanes(self.kernel.left.dtype) if dot is None else dot.columns
        # A tile of few rows is wider, so that it still has enough sums in flight to hide the latency of each.
        room = (k.target.vector_registers - 2) // (rows + 1) if rows > 1 else k.target.vector_registers // 2
        if rows == 1 and dot is not None and k.target.vector_bytes > 16:
            room = PANEL // lanes  # a few sums on the stack cost less than going through the panel twice
        elif dot is None and self.operands.unit > 4:
            room = min(room, k.target.vector_registers // 4)  # each word of nibbles stays in a register too
        span = min(lanes * min(1 << max(room, 1).bit_length() - 1, k.target.tile_vectors), PANEL)
        plain = k.target.is_x86 and k.target.has_fma and self.kernel.packed and isinstance(self.kernel.right, Element)
        if plain and at_most(self.width, (k.target.vector_registers - 1) // (rows + 1) * lanes):
            span = PANEL  # one tile takes it all, with every register
        if not isinstance(self.width, int):
            with k.loop(ceil_div(self.width, lanes)) as step:
                yield [Strip(step * lanes, lanes, k.first_lanes(self.width - step * lanes, lanes))], None
            return
        (whole, rest), across = divmod(self.width, span), PANEL // span
        if whole:
            with k.loop(whole) as group:
                vectors = [Strip(group * span + start, lanes) for start in range(0, span, lanes)]
                yield vectors, Progress(tile * across + group, self.tiles, across)
        if rest:
            vectors = [Strip(whole * span + at, lanes, k.first_lanes(rest - at, lanes)) for at in range(0, rest, lanes)]
            yield vectors, Progress(tile, self.tiles, 1)

    def finish(self, row: Size, offset: Size, sums: Buffer, regained: Buffer | None, first: Size, width: Size) -> None:
        """Run the epilogue along one row of sums, which are those of some of the panel's columns."""
        k, reader, kernel = self.k, self.reader, self.kernel
        for strip in strips(k, width, min(reader.widest(kernel.column), PANEL), reader.lanes):
            total = k.load(sums, offset * PANEL + strip.start, strip.lanes)
            known = reader.with_result(
                total if regained is None else total + k.load(regained, first + strip.start, strip.lanes)
            )
            shifted = Strip(self.column + first + strip.start, strip.lanes, strip.mask)
            reader.at(self.place | {kernel.row: row + offset}, kernel.column, shifted, known).store()
