"""The schedule of independent elements: vectors along the last axis, with tiles where an operand is transposed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from monotensor.codegen.kernels.formula import Element, Expr, Lookup, walk
from monotensor.codegen.kernels.kinds import Kernel
from monotensor.codegen.kernels.views import Axis, axis, extents, has_stride
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import Strip, strips, task_grid, transpose
from monotensor.codegen.target import ALIGNMENT
from monotensor.tensors.symbolic import Size, at_most, ceil_div, maximum, minimum, product, same

TASK_ELEMENTS = 4096  # enough to hide the cost of finding a task's place, and few enough to share evenly
_NARROW = 4  # elements of a last axis, up to which vectors go along the axis before it
_TILE_COLUMNS = 256  # of a transposing task: the lines that it half reads are still in cache for the next one


def vector_axis(axes: Sequence[Axis]) -> tuple[Sequence[Axis], Axis]:
    return (axes[:-1], axes[-1]) if axes else ((), axis("i0", 1))


@contextmanager
def row_tasks(
    k: Builder, axes: Sequence[Axis], length: Size, parts: Size = 1
) -> Iterator[tuple[dict[Axis, Size], Size]]:
    """A loop over every point of the axes and every part of its row, in which short rows share a task."""
    whole: list[Axis] = []  # the last axes, if they are so short that a task takes them whole
    while axes[1:] and at_most(2 * length * axes[-1].extent, TASK_ELEMENTS):
        axes, whole, length = axes[:-1], [axes[-1], *whole], length * axes[-1].extent
    outer, rows = vector_axis(axes)
    together = maximum(TASK_ELEMENTS // maximum(length, 1), 1)
    together = rows.extent if isinstance(rows.extent, int) and at_most(rows.extent, together) else together
    with task_grid(k, (*extents(outer), ceil_div(rows.extent, together), parts)) as (*index, block, part):
        count = together if same(rows.extent % together, 0) else minimum(together, rows.extent - block * together)
        with k.loop(count) as row, ExitStack() as loops:
            at = block * together + row
            at = at if isinstance(at, int) else k.bind(k.size(at), rows.extent)
            inside = {each: loops.enter_context(k.loop(each.extent)) for each in whole}
            yield dict(zip(outer, index, strict=True)) | {rows: at} | inside, part


def schedule_map(k: Builder, reader: Reader, kernel: Kernel) -> Size:
    outer, last = vector_axis(kernel.axes)
    if outer and not kernel.writes and _is_narrow(kernel, reader.lanes):
        _interleaved(k, reader, outer[:-1], outer[-1], last)
        return product(extents(kernel.axes)) * (reader.cost + 2) // reader.lanes
    across, transposed = _transposed_operands(kernel, reader.lanes)
    if across is not None:
        _tiled(k, reader, [each for each in outer if each is not across], across, last, transposed)
    else:
        with row_tasks(k, outer, last.extent, ceil_div(last.extent, TASK_ELEMENTS)) as (place, part):
            for strip in strips(k, last.extent, reader.widest(last), reader.lanes, part, TASK_ELEMENTS):
                reader.at(place, last, strip).store()
    return product(extents(outer)) * ceil_div(last.extent, reader.lanes) * (reader.cost + 4 * len(transposed))


def _is_narrow(kernel: Kernel, lanes: int) -> bool:
    """Whether the last axis would leave most lanes empty, while the one before it is long, with small strides."""
    *_, along, last = kernel.axes
    width = last.extent
    if not isinstance(width, int) or width > min(_NARROW, lanes // 2) or at_most(along.extent, 2 * lanes):
        return False
    dense = has_stride(kernel.store, last, 1) and has_stride(kernel.store, along, width)
    if not dense or any(isinstance(expr, Lookup) for expr in walk(kernel.value)):
        return False
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Element)]
    return all(has_stride(load.offset, along, *range(_NARROW + 1)) for load in loads)


def _interleaved(k: Builder, reader: Reader, outer: Sequence[Axis], along: Axis, last: Axis) -> None:
    """Compute a vector for each place of the last axis, and zip them into rows as they are stored."""
    lanes, width, kernel = reader.lanes, int(last.extent), reader.kernel
    with row_tasks(k, outer, along.extent, ceil_div(along.extent, TASK_ELEMENTS)) as (place, part):
        for strip in strips(k, along.extent, lanes, lanes, part, TASK_ELEMENTS):
            points = [reader.at(place | {last: column}, along, strip) for column in range(width)]
            if strip.mask is not None or strip.lanes < lanes:
                for point in points:
                    point.store()
                continue
            columns = [point.vector(kernel.value) for point in points]
            first = reader.at(place | {last: 0, along: strip.start}).offset(kernel.store)
            for start in range(0, width * lanes, lanes):
                zipped = columns[0]
                rows, wanted = zip(*[divmod(start + lane, width) for lane in range(lanes)], strict=True)
                for number, column in enumerate(columns):
                    picks = [lanes + rows[lane] if wanted[lane] == number else lane for lane in range(lanes)]
                    zipped = k.shuffle(zipped, column, picks)
                k.store(reader.buffers[0], first + start, zipped)


def _transposed_operands(kernel: Kernel, lanes: int) -> tuple[Axis | None, list[Expr]]:
    """The operands that jump along the last axis but are contiguous along another one, and that axis."""
    outer, last = vector_axis(kernel.axes)
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Element) and not expr.parts]
    jumping = [load for load in loads if not has_stride(load.offset, last, 0, 1)]
    for across in reversed(outer):
        found: list[Expr] = [load for load in jumping if has_stride(load.offset, across, 1)]
        if found and 1 < lanes <= 16 and not any(at_most(each.extent, lanes // 4) for each in (across, last)):
            return across, found
    return None, []


def _tiled(k: Builder, reader: Reader, outer: list[Axis], across: Axis, last: Axis, operands: list[Expr]) -> None:
    """Turn squares of those operands in registers, then go along their rows as usual."""
    lanes = reader.lanes
    squares = {operand: k.scratch(operand.dtype, lanes * lanes) for operand in operands}
    grid = (*extents(outer), ceil_div(last.extent, _TILE_COLUMNS), ceil_div(across.extent, lanes))
    with task_grid(k, grid) as (*index, part, block):
        place = dict(zip(outer, index, strict=True))
        rows = lanes if same(across.extent % lanes, 0) else minimum(lanes, across.extent - block * lanes)
        down = Strip(block * lanes, lanes, k.first_lanes(rows, lanes))
        for strip in strips(k, last.extent, lanes, lanes, part, _TILE_COLUMNS):

            def column(operand: Expr, number: int, strip: Strip = strip) -> Value:
                inside = strip.mask is None and number < strip.lanes
                at = strip.start + number if inside else minimum(strip.start + number, last.last)
                if isinstance(operand, Element):  # the next task's line, since these jumps are no stream
                    here = reader.at(place | {last: at, across: down.start}).offset(operand.offset)
                    k.prefetch(reader.buffers[operand.buffer], here + 2 * ALIGNMENT // operand.dtype.itemsize - 1)
                return reader.at(place | {last: at}, across, down).value(operand)

            for operand, square in squares.items():
                transpose(k, lanes, partial(column, operand), lambda n, row, to=square: k.store(to, n * lanes, row))  # type: ignore[misc]
            with k.loop(rows) as row:
                known = {operand: k.load(square, row * lanes, strip.lanes) for operand, square in squares.items()}
                reader.at(place | {across: down.start + row}, last, strip, known).store()
