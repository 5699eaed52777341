"""The schedule of matrix products, and so of convolutions: a tile for each workgroup, with its sums in registers.

While a block of each operand is multiplied from workgroup memory, the next is on its way into registers. Where the
tiles are too few to fill the device the depth is split, and a second dispatch adds the parts and runs the epilogue.
"""

from collections.abc import Callable, Iterator
from itertools import product as combinations
from typing import TypeAlias

from monotensor.codegen.kernels.formula import cost, walk
from monotensor.codegen.kernels.kinds import Kernel, Product
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.loops.strips import Strip
from monotensor.codegen.wgsl.formulas import formula
from monotensor.codegen.wgsl.schedules.blocks import Operand, Sums, block_bytes, multiply, zeros
from monotensor.codegen.wgsl.schedules.reductions import as_reduction, schedule_reduce
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.codegen.wgsl.workgroups import THREADS, Dispatches, Region, Workgroup, divides, is_narrow
from monotensor.runtime.gpu.format import LARGEST_INDEX
from monotensor.runtime.gpu.tiling import Tile, Way, best_way, ways
from monotensor.tensors.dtypes import DType
from monotensor.tensors.layout import flatten
from monotensor.tensors.symbolic import (
    Dim,
    Shape,
    Size,
    ceil_div,
    key,
    minimum,
    product,
    same,
    substitute,
    variables,
)

# Picks the quickest of some ways to run a product of fixed sizes, by trying them.
Tuner: TypeAlias = Callable[[Product, list[Way]], Way]

_TILES = (Tile(32, 32, 16, 4, 4), Tile(64, 64, 16, 4, 4), Tile(128, 64, 16, 8, 4), Tile(128, 128, 16, 8, 8))
_SAMPLES = (1, 4, 16, 64, 256, 1024, 8192)  # of each run-time size: a tile that wins at none of them gets no shader
_TUNED = 8  # ways that are tried, of those that the cost rule likes best
_LIGHT_EPILOGUE = 8  # cycles a vector, up to which it is written out for each of a thread's sums


def _tiles(target: GpuTarget, dtype: DType) -> Iterator[Tile | None]:
    """None stands for a reduction, which suits a few rows, and anything tiny."""
    yield None
    for tile in _TILES if dtype.itemsize <= 4 else _TILES[:2] if dtype.kind == "f" else ():
        for depth in (tile.depth, tile.depth // 2):
            if sum(block_bytes(side, depth, dtype) for side in (tile.rows, tile.columns)) <= target.shared_bytes:
                yield tile._replace(depth=depth)
                break


def schedule_product(out: Dispatches, kernel: Product, tuner: Tuner | None) -> None:
    sizes = (product(extents(kernel.axes)), *extents((kernel.row, kernel.column, kernel.depth)))
    tiles, units = list(_tiles(out.target, kernel.left.dtype)), out.target.units
    if not (dims := sorted(variables(*sizes), key=key)):
        ranked = ways(tiles, *map(int, sizes), units=units)
        schedule_way(out, kernel, *(ranked[0] if tuner is None else tuner(kernel, ranked[:_TUNED])))
        return
    winners: set[Tile | None] = set()
    for some in combinations(_SAMPLES, repeat=min(len(dims), 2)):
        values = {dim: min(max(some[number % 2], dim.low), dim.high) for number, dim in enumerate(dims)}
        winners.add(best_way(tiles, *[max(int(substitute(x, values)), 1) for x in sizes], units=units)[0])
    tiles, splits = [tile for tile in tiles if tile in winners], Dim("#splits", 1, LARGEST_INDEX)
    out.choice = {"tiles": tiles, "sizes": list(map(formula, sizes)), "splits": splits.key}
    for out.variant, tile in enumerate(tiles):
        schedule_way(out, kernel, tile, splits)


def schedule_way(out: Dispatches, kernel: Product, tile: Tile | None, splits: Size) -> None:
    if tile is None:
        axes = [*kernel.axes, kernel.row, kernel.column]
        schedule_reduce(out, as_reduction(kernel, axes, kernel.depth, kernel.left, kernel.right))
        return
    rows, columns, blocks = kernel.row.extent, kernel.column.extent, ceil_div(kernel.depth.extent, tile.depth)
    is_split, share = out.name(minimum(splits - 1, 1)), out.name(ceil_div(blocks, splits))
    shape = (*extents(kernel.axes), rows, out.name(ceil_div(columns, 4)))  # of one part of the sums, in vectors
    count = out.name(is_split * product(shape))
    parts = out.region(kernel.left.dtype, 4 * splits * count)
    grid = (
        splits,
        *extents(kernel.axes),
        out.name(ceil_div(rows, tile.rows)),
        out.name(ceil_div(columns, tile.columns)),
    )
    with out.dispatch(kernel, grid, tile.threads) as (group, (split, *batch, down, across)):
        k, task = group.k, _Task(group, kernel, tile, batch, down, across)
        first = split * share
        sums = task.multiply(
            first, share if same(splits, 1) or same(share * splits, blocks) else minimum(share, blocks - first)
        )
        if not same(is_split, 1):
            with k.below((is_split, 1)):
                store_sums(group, kernel, task.place, (kernel.row, kernel.column), sums, task.corner)
        if not same(is_split, 0):
            with k.below((0, is_split)):
                for (row, column), cell in _cells(sums, task.corner):
                    with k.below((row, rows), (column, columns)):
                        _put(group, parts, split * count + flatten((*batch, row, column // 4), shape), cell.value)
    if not same(is_split, 0):
        _add_parts(out, kernel, parts, shape, splits, count)


class _Task:
    """One thread of a tile. Its rows and columns come in fours, which interleave with those of its neighbours."""

    def __init__(self, group: Workgroup, kernel: Product, tile: Tile, batch: list[Size], down: Size, across: Size):
        self.group, self.kernel, self.tile = group, kernel, tile
        self.place = dict(zip(kernel.axes, batch, strict=True))
        self.top, self.side = down * tile.rows, across * tile.columns
        self.height, self.width = tile.rows // tile.own_rows, tile.columns // tile.own_columns  # in threads
        self.y, self.x = group.k.split(group.k.thread, (self.height, self.width))

    def corner(self, row: Size, vector: Size) -> tuple[Size, Size]:
        """The row and the first column of one of this thread's vectors."""
        down, across = row // 4 * self.height + self.y, vector * self.width + self.x
        return self.top + 4 * down + row % 4, self.side + 4 * across

    def multiply(self, first: Size, blocks: Size) -> Sums:
        k, reader, kernel, tile = self.group.k, self.group.reader, self.kernel, self.tile
        a = Operand(reader, kernel.left, kernel.row, kernel.depth)
        b = Operand(reader, kernel.right, kernel.column, kernel.depth)
        left, right = a.block(k, tile.rows, tile.depth), b.block(k, tile.columns, tile.depth)
        depth = kernel.depth.extent

        def fetch(number: Size) -> list[list[Value]]:
            start = k.plain(first + number, depth + 1) * tile.depth
            return [
                a.fetch(left, self.place, self.top, start, depth),
                b.fetch(right, self.place, self.side, start, depth),
            ]

        sums = zeros(k, kernel.left.dtype, tile.own_rows, tile.own_columns // 4)
        coming = [list(map(Cell, x)) for x in fetch(0)]
        downs = [self.y + number * self.height for number in range(tile.own_rows // 4)]
        acrosses = [self.x + number * self.width for number in range(tile.own_columns // 4)]
        with k.loop(blocks) as step:
            for block, cells in zip((left, right), coming, strict=True):
                block.fill([cell.value for cell in cells])
            k.barrier()
            for cells, vectors in zip(coming, fetch(step + 1), strict=True):
                for cell, vector in zip(cells, vectors, strict=True):
                    cell.value = vector
            multiply(sums, lambda quad: [left.square(group, quad) for group in downs], right, acrosses)
            k.barrier()
        return sums


Corner: TypeAlias = Callable[[Size, Size], tuple[Size, Size]]


def _cells(sums: Sums, corner: Corner) -> list[tuple[tuple[Size, Size], Cell]]:
    return [(corner(row, vector), cell) for row, cells in enumerate(sums) for vector, cell in enumerate(cells)]


def store_sums(
    group: Workgroup, kernel: Kernel, place: dict[Axis, Size], axes: tuple[Axis, Axis], sums: Sums, corner: Corner
) -> None:
    """Run the epilogue on a thread's sums. A heavy one is a loop, so that its code stands once."""
    k, cells = group.k, _cells(sums, corner)
    if cost(walk(kernel.value)) <= _LIGHT_EPILOGUE and _has_vectors(kernel, axes[1]) and not k.target.is_software:
        for at, cell in cells:
            _finish(group, kernel, place, axes, at, cell.value)
        return
    held = k.scratch(cells[0][1].value.dtype, 4 * len(cells))
    for number, (_, cell) in enumerate(cells):
        k.store(held, 4 * number, cell.value)
    with k.loop(len(cells)) as step:
        _finish(
            group, kernel, place, axes, corner(*k.split(step, (len(sums), len(sums[0])))), k.load(held, 4 * step, 4)
        )


def _has_vectors(kernel: Kernel, column: Axis) -> bool:
    return divides(4, column.extent) and is_narrow(column, kernel.value)


def _finish(
    group: Workgroup, kernel: Kernel, place: dict[Axis, Size], axes: tuple[Axis, Axis], at: Shape, sums: Value
) -> None:
    k, reader, (rows, columns) = group.k, group.reader, extents(axes)
    with k.below((at[0], rows), (at[1], columns)):
        place = place | {axes[0]: k.plain(at[0], rows)}
        if _has_vectors(kernel, axes[1]):
            strip = Strip(4 * k.plain(at[1] // 4, columns // 4), 4)
            reader.at(place, axes[1], strip, reader.with_result(sums)).store()
            return
        held = k.scratch(sums.dtype, 4)
        k.store(held, 0, sums)
        with k.loop(minimum(4, columns - at[1])) as lane:
            known = reader.with_result(k.load(held, lane))
            reader.at(place | {axes[1]: k.plain(at[1] + lane, columns)}, known=known).store()


def _put(group: Workgroup, parts: Region, vector: Size, x: Value) -> None:
    if x.dtype.itemsize <= 4:
        group.put(parts, 4 * vector, x)
    else:
        for lane in range(4):
            group.put(parts, 4 * vector + lane, group.k.shuffle(x, x, [lane]))


def _add_parts(out: Dispatches, kernel: Product, parts: Region, shape: Shape, splits: Size, count: Size) -> None:
    with out.dispatch(kernel, [ceil_div(count, THREADS)], is_split=True) as (group, _):
        k, ((at, inside),) = group.k, group.spread(count)
        total = Cell(k.constant(0, parts.dtype, 4))
        for split in k.steps(splits, 1 if k.target.is_software else 16):
            first = 4 * (split * count + inside)
            if parts.dtype.itemsize <= 4:
                total.value += group.get(parts, first, 4)
            else:
                total.value += k.joined([group.get(parts, first + lane) for lane in range(4)])
        *batch, row, vector = k.split(inside, shape)
        with k.below((at, count)):
            place = dict(zip(kernel.axes, batch, strict=True))
            _finish(group, kernel, place, (kernel.row, kernel.column), (row, 4 * vector), total.value)
