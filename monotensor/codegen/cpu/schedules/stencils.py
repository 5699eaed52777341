"""The schedules of depthwise convolution and of Winograd's transforms. Both have a channel in each lane."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product as combinations

from monotensor.codegen.kernels.formula import offsets
from monotensor.codegen.kernels.kinds import Depthwise, Tiles
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import strips, task_grid
from monotensor.tensors.symbolic import Size, at_most, ceil_div, key, minimum, product, same

_PLACES = 8  # in a row of a depthwise tile: neighbours share their loads, and hide each other's latency
_TASK_PLACES = 8 * _PLACES
_UNROLLED_TAPS = 32


def schedule_depthwise(k: Builder, reader: Reader, kernel: Depthwise) -> Size:
    rank = (len(kernel.axes) - 2) // 2
    (*outer, along, channel), taps = kernel.axes[: rank + 2], kernel.axes[rank + 2 :]
    lanes, length = min(reader.widest(channel, 1), k.target.lanes(kernel.x.dtype)), along.extent

    def tile(place: dict[Axis, Size], start: Size, count: int) -> None:
        for strip in strips(k, channel.extent, lanes, lanes):
            sums = [Cell(k.constant(0, kernel.x.dtype, strip.lanes)) for _ in range(count)]
            for row in _tap_rows(k, taps):
                # Each vector is loaded once and used at once, so only the sums and a row of weights stay in registers.
                uses: dict[object, list[tuple[dict[Axis, Size], Cell, Value]]] = defaultdict(list)
                for tap in row:
                    weight = reader.at(place | tap, channel, strip).value(kernel.weight)
                    for offset, cell in enumerate(sums):
                        at = place | tap | {along: start + offset}
                        where = map(reader.at(at | {channel: 0}).offset, offsets(kernel.x))
                        uses[tuple(map(key, where))].append((at, cell, weight))
                for same_x in uses.values():
                    x = reader.at(same_x[0][0], channel, strip).value(kernel.x)
                    for _, cell, weight in same_x:
                        cell.value = k.mul_add(x, weight, cell.value)
            for offset, cell in enumerate(sums):
                reader.at(place | {along: start + offset}, channel, strip, reader.with_result(cell.value)).store()

    with task_grid(k, (*extents(outer), ceil_div(length, _TASK_PLACES))) as (*index, part):
        place, first = dict(zip(outer, index, strict=True)), part * _TASK_PLACES
        count = length if at_most(length, _TASK_PLACES) else minimum(_TASK_PLACES, length - first)
        if not same(length // _PLACES, 0):
            with k.loop(count // _PLACES) as step:
                tile(place, first + step * _PLACES, _PLACES)
        rest = length % _PLACES  # as one tile if it is known, else a place at a time
        height = rest if isinstance(rest, int) else 1
        if height:
            with k.loop(count % _PLACES // height) as step:
                tile(place, length - rest + step * height, height)
    vectors = product(extents((*outer, along))) * ceil_div(channel.extent, lanes)
    return vectors * (product(extents(taps)) + reader.cost)


def _tap_rows(k: Builder, taps: Sequence[Axis]) -> Iterator[list[dict[Axis, Size]]]:
    """The taps, in runs along the last axis. As many of the last axes as is sensible are unrolled."""
    sizes = list(map(int, extents(taps)))
    split = next(at for at in range(len(taps) + 1) if math.prod(sizes[at:]) <= _UNROLLED_TAPS)
    with ExitStack() as loops:
        looped = [loops.enter_context(k.loop(size)) for size in sizes[:split]]
        unrolled = [dict(zip(taps, (*looped, *at), strict=True)) for at in combinations(*map(range, sizes[split:]))]
        run = min(sizes[-1], _PLACES)
        yield from (unrolled[first : first + run] for first in range(0, len(unrolled), run))


def schedule_tiles(k: Builder, reader: Reader, kernel: Tiles) -> Size:
    (_, y, x, channel), size, lanes = kernel.axes, len(kernel.matrix), k.target.lanes(kernel.source.dtype)
    lanes, points = min(reader.widest(channel, 1), lanes), range(len(kernel.matrix[0]))

    @contextmanager
    def inside(along: Axis, tile: Size, offset: int) -> Iterator[Size]:
        """A coordinate of the result. The last tiles of an image may reach past its edge."""
        at = tile * size + offset if kernel.assembled else offset
        if offset == 0 or same(along.extent % size, 0) or at_most(at + 1, along.extent):
            yield at
        else:
            with k.when(k.size(at) < k.size(along.extent)):
                yield at

    with task_grid(k, extents(kernel.axes[:3])) as index:
        place = dict(zip(kernel.axes, index, strict=False))
        for strip in strips(k, channel.extent, lanes, lanes):
            columns = []
            for across in points:
                column = [
                    reader.at(place | {kernel.down: down, kernel.across: across}, channel, strip) for down in points
                ]
                columns.append(_times(k, kernel.matrix, [point.vector(kernel.source) for point in column]))
            for i, half_done in enumerate(zip(*columns, strict=True)):
                with inside(kernel.row, place[y], i) as row:
                    for j, result in enumerate(_times(k, kernel.matrix, half_done)):
                        with inside(kernel.column, place[x], j) as at:
                            where = place | {kernel.row: row, kernel.column: at}
                            reader.at(where, channel, strip, reader.with_result(result)).store()
    return product(extents(kernel.axes[:3])) * ceil_div(channel.extent, lanes) * len(points) ** 2 * (6 + reader.cost)


def _times(k: Builder, matrix: Sequence[Sequence[float]], vector: Sequence[Value]) -> list[Value]:
    """A constant matrix times a vector.

    Points come in pairs ±p, so rows repeat each other's even terms and negate the odd ones, or neighbouring columns
    are equal or opposite. The builder computes each shared part once.
    """

    def combination(terms: list[tuple[float, Value]]) -> Value:
        (scale, total), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = total if scale == 1 else total * scale
        for scale, x in others:
            total = total + x if scale == 1 else total - x if scale == -1 else k.mul_add(x, scale, total)
        return total

    def dot(row: Sequence[float]) -> Value:
        if len(row) > len(matrix):
            pairs = [
                (row[i], vector[i] + vector[i + 1] if row[i] == row[i + 1] else vector[i] - vector[i + 1])
                for i in range(1, len(row) - 1, 2)
            ]
            return combination([term for term in [(row[0], vector[0]), *pairs, (row[-1], vector[-1])] if term[0]])
        even, odd = ([(row[i], vector[i]) for i in range(start, len(row), 2) if row[i]] for start in (0, 1))
        if not even or not odd:
            return combination(even or odd)
        lead = odd[-1][0]
        return combination([(1, combination(even)), (lead, combination([(scale / lead, x) for scale, x in odd]))])

    return [dot(row) for row in matrix]
