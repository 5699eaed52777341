"""The schedule of attention with very few queries, as in decoding: vectors run along each row.

Its time goes into reading keys and values, which are seldom in cache. So a task takes several queries that share them,
such as grouped heads, and fetches the values while it scores the keys.
"""

import math
from collections.abc import Iterator

from monotensor.codegen.kernels.formula import Element, walk
from monotensor.codegen.kernels.kinds import Attention
from monotensor.codegen.kernels.views import Axis, has_stride
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.softmax import (
    KEY_BLOCK,
    biased,
    has_bias,
    key_blocks,
    level_and_fade,
    normalised,
    valid_keys,
)
from monotensor.codegen.loops.strips import Strip, strips, task_grid
from monotensor.codegen.maths import exp_nonpositive
from monotensor.codegen.target import ALIGNMENT, Target
from monotensor.tensors.symbolic import Size, ceil_div, maximum, minimum, product

Place = dict[Axis, Size]

_LARGEST_GROUP = 4  # more queries would leave too few registers for the rows that they share
_MOST_SUMS = 8  # of one query: enough to hide the latency of a multiply-add on two ports
_SEGMENT = 16  # bytes of a vector, within which a shuffle is cheapest


def schedule_decoding(k: Builder, reader: Reader, kernel: Attention) -> Size:
    axes, (sharing, group) = (*kernel.axes, kernel.query), _group(kernel, k.target)
    counts = [axis.extent // group if axis is sharing else axis.extent for axis in axes]
    with task_grid(k, counts) as index:
        place = dict(zip(axes, index, strict=True))
        _Task(k, reader, kernel, [place | {sharing: place[sharing] * group + at} for at in range(group)]).emit()
    vectors = ceil_div(kernel.width.extent + kernel.channel.extent, k.target.lanes(kernel.q.dtype))
    return product(counts) * kernel.key_axis.extent * (vectors * (group + 1) + 4 * group)


def _group(kernel: Attention, target: Target) -> tuple[Axis, int]:
    """An axis along which queries see the same keys and values, and how many of them a task takes."""
    varying = kernel.k.axes | kernel.v.axes | kernel.length.axes | ({kernel.query} if kernel.causal else set())
    groups = [
        (axis, size)
        for axis in (*kernel.axes, kernel.query)
        if axis not in varying and isinstance(axis.extent, int) and not target.compact
        for size in range(2, _LARGEST_GROUP + 1)
        if axis.extent % size == 0
    ]
    return max(groups, key=lambda group: group[1], default=(kernel.query, 1))


class _Task:
    """The queries at some places. Each scratch buffer has a row for each of them."""

    def __init__(self, k: Builder, reader: Reader, kernel: Attention, places: list[Place]) -> None:
        self.k, self.reader, self.kernel, self.places = k, reader, kernel, places
        self.dtype, group = kernel.q.dtype, len(places)
        self.lanes = k.target.lanes(self.dtype)
        room = (k.target.vector_registers - group - 1) // group
        self.sums = min(1 << room.bit_length() - 1, _MOST_SUMS)  # that each query has in registers
        self.width, self.channels = int(kernel.width.extent), int(kernel.channel.extent)
        self.queries = [k.scratch(self.dtype, self.width + self.lanes) for _ in places]
        self.scores = [k.scratch(self.dtype, KEY_BLOCK) for _ in places]
        self.mixed = [k.scratch(self.dtype, self.channels + self.sums * self.lanes) for _ in places]

    def emit(self) -> None:
        k, reader, kernel, lanes, first = self.k, self.reader, self.kernel, self.lanes, self.places[0]
        length = valid_keys(k, reader, kernel, first)
        keys = maximum(length - kernel.query.last + first[kernel.query], 0) if kernel.causal else length
        for strip in self.along_keys():
            for place, query in zip(self.places, self.queries, strict=True):
                k.store(query, strip.start, reader.at(place, kernel.width, strip).vector(kernel.q))
        for strip in self.along_values():
            for mixed in self.mixed:
                k.store(mixed, strip.start, self.zeros(strip.lanes))
        peaks = [Cell(k.constant(-math.inf, self.dtype)) for _ in self.places]
        totals = [Cell(self.zeros(1)) for _ in self.places]
        for start, count in key_blocks(k, keys):
            highest = [Cell(k.splat(peak.value, lanes)) for peak in peaks]
            with k.loop(ceil_div(count, lanes)) as step:
                some = self.score(start + step * lanes, count - step * lanes)
                for scores, new, high in zip(self.scores, some, highest, strict=True):
                    k.store(scores, step * lanes, new)
                    high.value = k.greater(new, high.value)
            self.mix(start, count, self.weigh(count, highest, peaks, totals))
        width = min(reader.widest(kernel.channel, 1), lanes)
        for strip in strips(k, self.channels, width, width):
            for place, mixed, total in zip(self.places, self.mixed, totals, strict=True):
                result = normalised(k, k.load(mixed, strip.start, strip.lanes), total.value, kernel.masking)
                reader.at(place, kernel.channel, strip, reader.with_result(result)).store()

    def zeros(self, lanes: int) -> Value:
        return self.k.constant(0, self.dtype, lanes)

    def along_keys(self) -> Iterator[Strip]:
        k, width, lanes = self.k, self.width, self.lanes
        with k.loop(ceil_div(width, lanes)) as step:
            yield Strip(step * lanes, lanes, k.first_lanes(width - step * lanes, lanes) if width % lanes else None)

    def along_values(self) -> Iterator[Strip]:
        return strips(self.k, self.channels, self.sums * self.lanes, self.lanes)

    def score(self, first: Size, count: Size) -> list[Value]:
        """For each query, a score in each lane, for the keys from `first` on. Lanes past `count` are -inf."""
        k, kernel, lanes = self.k, self.kernel, self.lanes
        tile, live = min(self.sums, lanes), k.first_lanes(count, lanes)
        parts = [self.dots(first, range(at, at + tile), count) for at in range(0, lanes, tile)]
        result = []
        for place, own in zip(self.places, zip(*parts, strict=True), strict=True):
            scores = self.joined(list(own), tile)
            if has_bias(kernel):
                bias = self.reader.at(place, kernel.key_axis, Strip(first, lanes, live)).value(kernel.bias)
                scores = biased(k, scores, bias, kernel.masking)
            result.append(scores if live is None else k.select(live, scores, -math.inf))
        return result

    def dots(self, first: Size, tile: range, count: Size) -> list[Value]:
        """For each query, the partial sums of its products with a tile of keys. Those past `count` repeat the last."""
        k, kernel, place = self.k, self.kernel, self.places[0]
        sums = [[Cell(self.zeros(self.lanes)) for _ in tile] for _ in self.places]
        for strip in self.along_keys():
            self.prefetch_values(first + tile.start, len(tile), strip.start // self.lanes)
            queries = [k.load(query, strip.start, self.lanes) for query in self.queries]
            for key, cells in zip(tile, zip(*sums, strict=True), strict=True):
                at = place | {kernel.key_axis: first + minimum(key, count - 1)}
                row = self.reader.at(at, kernel.width, strip).value(kernel.k)
                for query, cell in zip(queries, cells, strict=True):
                    added = k.mul_add(query, row, cell.value)
                    cell.value = added if strip.mask is None else k.select(strip.mask, added, cell.value)
        return [self.joined([cell.value for cell in cells], 1) for cells in sums]

    def prefetch_values(self, key: Size, rows: int, step: Size) -> None:
        """One step's share of some rows, if they lie end to end. The processor fetches the keys ahead by itself."""
        k, kernel = self.k, self.kernel
        share = int(ceil_div(rows * self.channels, max(int(ceil_div(self.width, self.lanes)), 1)))
        for source in (x for x in walk(kernel.v) if isinstance(x, Element) and not x.parts and not k.target.compact):
            if all(has_stride(source.offset, *x) for x in ((kernel.channel, 1), (kernel.key_axis, self.channels))):
                start = self.reader.at(self.places[0] | {kernel.key_axis: key, kernel.channel: 0}).offset(source.offset)
                for line in range(0, share, ALIGNMENT // source.dtype.itemsize):
                    k.prefetch(self.reader.buffers[source.buffer], start + step * share + line)

    def joined(self, parts: list[Value], keys: int) -> Value:
        """Add up vectors that each hold the partial sums of `keys` keys, two at a time, into one that holds them all.

        Neighbours are added within each segment until it has a key in each lane, and then neighbouring segments.
        """
        k, lanes = self.k, self.lanes
        segment = min(_SEGMENT // self.dtype.itemsize, lanes)
        while len(parts) > 1:
            unit, span = (1, segment) if keys < segment else (segment, lanes)
            starts = [at + side for at in range(0, lanes, span) for side in (0, lanes)]
            even = [start + at for start in starts for at in range(span) if at // unit % 2 == 0]
            odd, pairs = [at + unit for at in even], zip(parts[::2], parts[1::2], strict=True)
            parts, keys = [k.shuffle(a, b, even) + k.shuffle(a, b, odd) for a, b in pairs], 2 * keys
        return parts[0]

    def weigh(self, count: Size, highest: list[Cell], peaks: list[Cell], totals: list[Cell]) -> list[Value]:
        """Turn a block of scores into weights, and give the factor for each query's earlier sums."""
        k, lanes, changes = self.k, self.lanes, []
        for peak, high in zip(peaks, highest, strict=True):
            before, peak.value = peak.value, k.fold(high.value, k.greater)
            changes.append(level_and_fade(k, before, peak.value))
        sums = [Cell(self.zeros(lanes)) for _ in self.places]
        with k.loop(ceil_div(count, lanes)) as step:
            for scores, (level, _), weight in zip(self.scores, changes, sums, strict=True):
                weights = exp_nonpositive(k, k.load(scores, step * lanes, lanes) - level)
                k.store(scores, step * lanes, weights)
                weight.value += weights
        for total, (_, fade), weight in zip(totals, changes, sums, strict=True):
            total.value = k.mul_add(total.value, fade, k.fold(weight.value, Value.__add__))
        return [fade for _, fade in changes]

    def mix(self, start: Size, count: Size, fades: list[Value]) -> None:
        k, kernel = self.k, self.kernel
        for strip in self.along_values():
            lanes = min(strip.lanes, self.lanes) if strip.mask is None else strip.lanes
            vectors = [Strip(strip.start + at, lanes, strip.mask) for at in range(0, strip.lanes, lanes)]
            sums = [[Cell(self.zeros(lanes)) for _ in self.places] for _ in vectors]
            with k.loop(count) as key:
                place = self.places[0] | {kernel.key_axis: start + key}
                weights = [k.splat(k.load(scores, key), lanes) for scores in self.scores]
                for vector, cells in zip(vectors, sums, strict=True):
                    values = self.reader.at(place, kernel.channel, vector).value(kernel.v)
                    for weight, cell in zip(weights, cells, strict=True):
                        cell.value = k.mul_add(weight, values, cell.value)
            for vector, cells in zip(vectors, sums, strict=True):
                for mixed, fade, cell in zip(self.mixed, fades, cells, strict=True):
                    k.store(mixed, vector.start, k.mul_add(k.load(mixed, vector.start, lanes), fade, cell.value))
