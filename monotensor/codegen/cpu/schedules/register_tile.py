"""The inner loop of a product: a few rows by a few vectors of sums, held in registers along the whole depth."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from monotensor.codegen.kernels.formula import Element, Lookup, Write, offsets, walk
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.kernels.views import PANEL, Axis, extents, nest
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
_ROWS_AHEAD = 16  # of an operand that is not packed: enough to cover the latency of memory


def _is_small(kernel: Product) -> bool:
    batches = [each.extent for each in kernel.axes if each in kernel.right.axes]
    elements = product(batches) * kernel.depth.extent * kernel.column.extent
    return at_most(elements * kernel.right.dtype.itemsize, _SMALL_BYTES)


def in_turn(kernel: Product, step: Size, steps: Size) -> Size:
    """In a loop, weights a few times the size of the first-level cache are read forward and backward in turn.

    So each run starts with what the last one left there. Read the same way each time, none of it would be left.
    """
    if kernel.turn is None or not _is_small(kernel):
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

    def into(self, sums: Buffer) -> None:
        """Leave the tile's sums in a buffer that has a panel's width for each row."""
        k, depth = self.k, self.kernel.depth.extent
        # A convolution's left operand has a stride only within each row of its window, so the depth is a nest.
        outermost, *inner = nest(offsets(self.kernel.left)[-1], self.kernel.depth) or (depth,)
        places = [offset * PANEL + vector.start for offset in range(self.rows) for vector in self.vectors]
        if at_most(depth, _LONG_DEPTH) or sums.dtype.kind != "f":
            for at, total in zip(places, self.accumulate(0, [outermost, *inner]), strict=True):
                k.store(sums, at, total)
            return
        for at in places:
            k.store(sums, at, k.constant(0, sums.dtype, self.vectors[0].lanes))
        size = max(_DEPTH_BLOCK // max(bounds(product(inner))[1], 1), 1)
        with k.loop(ceil_div(outermost, size)) as block:
            steps = 1 if size == 1 else minimum(size, outermost - block * size)
            for at, total in zip(places, self.accumulate(block * size * product(inner), [steps, *inner]), strict=True):
                k.store(sums, at, k.load(sums, at, total.lanes) + total)

    def accumulate(self, first: Size, counts: list[Size]) -> list[Value]:
        """The sums over nested loops of the depth, from its step `first`."""
        k, dtype, size = self.k, self.kernel.left.dtype, self.rows * len(self.vectors)
        # Very few sums would each wait for their last step, so then several steps at once go into sums apart.
        ways = 1 if dtype.kind != "f" or at_most(self.kernel.depth.extent, 16) else max(_SUMS_IN_FLIGHT // size, 1)
        sets = [[Cell(k.constant(0, dtype, self.vectors[0].lanes)) for _ in range(size)] for _ in range(ways)]
        with ExitStack() as loops:
            start = first + flatten([*[loops.enter_context(k.loop(count)) for count in counts[:-1]], 0], counts)
            for way, step in _unrolled(k, counts[-1], ways):
                at = start + step
                self.multiply(at if counts[1:] else in_turn(self.kernel, at, self.kernel.depth.extent), sets[way])
                self.prefetch(at)
                self.prefetch_epilogue(at)
        return [sum((cell.value for cell in cells[1:]), cells[0].value) for cells in zip(*sets, strict=True)]

    def multiply(self, step: Size, sums: list[Cell]) -> None:
        """One step of the depth, which loads each vector of the right operand once for all rows."""
        kernel, place, cells = self.kernel, self.place | {self.kernel.depth: step}, iter(sums)
        strips = [Strip(self.column + vector.start, vector.lanes, vector.mask) for vector in self.vectors]
        right = [self.reader.at(place, kernel.column, strip).value(kernel.right) for strip in strips]
        for offset in range(self.rows):
            left = self.reader.at(place | {kernel.row: self.row + offset}).value(kernel.left)
            for weights, cell in zip(right, cells, strict=False):
                cell.value = self.k.mul_add(left, weights, cell.value)

    def prefetch(self, step: Size) -> None:
        k, kernel, right = self.k, self.kernel, self.kernel.right
        if not isinstance(right, Element) or _is_small(kernel):
            return
        buffer, line = self.reader.buffers[right.buffer], ALIGNMENT // right.dtype.itemsize

        def offset(depth: Size, column: Size) -> Size:
            return self.reader.at(self.place | {kernel.depth: depth, kernel.column: column}).offset(right.offset)

        if not kernel.packed:  # short pieces of rows, which the processor does not take for a stream
            for vector in self.vectors[:: max(line // self.vectors[0].lanes, 1)]:
                k.prefetch(buffer, offset(step + _ROWS_AHEAD, self.column + vector.start))
        elif self.progress is not None and self.rows > 2 and not at_most(kernel.row.extent, k.target.tile_rows):
            # The next panel, evenly over all steps of the task; after the last come the next kernel's weights.
            # A tile of fewer rows is short of loads as it is.
            pace = ceil_div(PANEL, maximum(self.progress.down, 2) * self.progress.across)
            pace = pace if isinstance(pace, int) else k.bind(k.size(pace), PANEL + 1)
            done = self.progress.number * kernel.depth.extent + step
            ahead = offset(kernel.depth.extent, self.column) + done * pace
            lines = min(bounds(ceil_div(pace, line))[1], max(PANEL // (2 * self.progress.across * line), 1))
            for number in range(lines):
                k.prefetch(buffer, ahead + pace * number // lines)

    def prefetch_epilogue(self, step: Size) -> None:
        """The lines that the epilogue will touch, evenly over the steps."""
        k, kernel, depth = self.k, self.kernel, self.kernel.depth.extent
        line = ALIGNMENT // kernel.left.dtype.itemsize
        across = max(len(self.vectors) * self.vectors[0].lanes // line, 1)
        spread = isinstance(depth, int) and self.rows >= _TALL and self.rows * across <= depth <= _DEPTH_BLOCK
        if not spread or not (streams := _cold_streams(kernel)):
            return
        number = k.bind(k.size(step * self.rows * across // depth), self.rows * across)
        column = self.column + self.vectors[0].start + number % across * line
        point = self.reader.at(self.place | {kernel.row: self.row + number // across, kernel.column: column})
        for buffer, offset in streams.items():
            k.prefetch(self.reader.buffers[buffer], point.offset(offset))


def _cold_streams(kernel: Product) -> dict[int, Size]:
    """The offset in each buffer of which an epilogue takes as many elements as it makes, unless they are in cache."""
    touched = [x for x in walk(kernel.value) if isinstance(x, Element | Write)]
    direct = [x for x in touched if not any(isinstance(part, Lookup) for part in x.parts)]
    streams = {x.buffer: x.offset for x in direct if {kernel.row, kernel.column} <= x.axes}
    size = product(extents((*kernel.axes, kernel.row, kernel.column))) * kernel.left.dtype.itemsize
    return {} if kernel.turn is None and at_most(size * len(streams), 4 * _SMALL_BYTES) else streams


def _unrolled(k: Builder, count: Size, ways: int) -> Iterator[tuple[int, Size]]:
    """Each step of `range(count)`, with the set of sums that it adds to."""
    if isinstance(count, int) and count <= _SHORT_LOOP:
        yield from ((step % ways, step) for step in range(count))
        return
    with k.loop(count // ways) as step:
        yield from ((way, step * ways + way) for way in range(ways))
    if not same(count % ways, 0):
        with k.loop(count % ways) as step:
            yield 0, count // ways * ways + step
