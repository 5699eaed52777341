"""The schedule of attention: a query in each lane, and the keys in blocks, so that no score matrix is ever held.

With queries across the lanes, the softmax needs no work between lanes, and keys and values are read where they lie,
one number at a time. Only the queries and the result are transposed.
"""

import math
from collections.abc import Iterator

from monotensor.codegen.kernels.formula import Expr
from monotensor.codegen.kernels.kinds import Attention
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.ir import Buffer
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
from monotensor.codegen.loops.strips import Strip, strips, task_grid, transpose
from monotensor.codegen.maths import exp_nonpositive
from monotensor.tensors.symbolic import Size, at_most, ceil_div, maximum, minimum, product, same

_NARROW_HEAD = 128  # wider heads take one vector of queries at a time, which halves the stack that they need


def schedule_attention(k: Builder, reader: Reader, kernel: Attention) -> Size:
    lanes, queries = k.target.lanes(kernel.q.dtype), kernel.query.extent
    widths = int(kernel.width.extent), int(kernel.channel.extent)
    vectors = 1 if at_most(queries, lanes) or max(widths) > _NARROW_HEAD else 2
    with task_grid(k, (*extents(kernel.axes), ceil_div(queries, vectors * lanes))) as (*batch, block):
        first = block * vectors * lanes
        count = vectors * lanes if same(queries % (vectors * lanes), 0) else minimum(vectors * lanes, queries - first)
        _Task(k, reader, kernel, dict(zip(kernel.axes, batch, strict=True)), first, count, vectors).emit()
    return product(extents(kernel.axes)) * ceil_div(queries, lanes) * (kernel.key_axis.extent + 8) * (sum(widths) + 16)


class _Task:
    """Some queries of one head. Each scratch buffer has a row of `pitch` lanes for each key or channel."""

    def __init__(
        self,
        k: Builder,
        reader: Reader,
        kernel: Attention,
        place: dict[Axis, Size],
        first: Size,
        count: Size,
        vectors: int,
    ) -> None:
        self.k, self.reader, self.kernel, self.place, self.first, self.count = k, reader, kernel, place, first, count
        self.dtype = kernel.q.dtype
        self.lanes = k.target.lanes(self.dtype)
        self.pitch = vectors * self.lanes
        self.tile = k.target.vector_registers // 4  # rows of sums that are held in registers
        self.queries, self.mixed = self.rows(int(kernel.width.extent)), self.rows(int(kernel.channel.extent))
        self.staged = kernel.query in kernel.bias.axes  # a bias for each query must be transposed like the queries
        self.scores, self.biases = self.rows(KEY_BLOCK), self.rows(KEY_BLOCK * self.staged)
        self.totals = k.scratch(self.dtype, self.pitch)

    def rows(self, count: int) -> Buffer:
        """Whole squares of rows, since that is how they are transposed."""
        return self.k.scratch(self.dtype, int(ceil_div(count, 16)) * 16 * self.pitch)

    def emit(self) -> None:
        k, kernel = self.k, self.kernel
        self.stage(kernel.q, kernel.width, 0, kernel.width.extent, self.queries)
        length = valid_keys(k, self.reader, kernel, self.place)
        # Query i sees key j if j <= i + shift.
        shift = length - kernel.query.extent
        keys = maximum(self.first + self.count + shift, 0) if kernel.causal else length
        if self.pitch > self.lanes and not at_most(self.lanes + 1, self.count):
            few = k.size(self.count) <= self.lanes
            with k.when(few):
                self.attend(self.lanes, keys, shift)
            with k.when(~few):
                self.attend(self.pitch, keys, shift)
        else:
            self.attend(self.pitch, keys, shift)
        self.finish()

    def query_vectors(self) -> Iterator[Size]:
        with self.k.loop(ceil_div(self.count, self.lanes)) as vector:
            yield vector * self.lanes

    def stage(self, expr: Expr, along: Axis, start: Size, count: Size, into: Buffer) -> None:
        """Transpose an operand that has a row for each query. Lanes past the last query repeat it."""
        k, lanes, query = self.k, self.lanes, self.kernel.query
        for lane in self.query_vectors():
            with k.loop(ceil_div(count, lanes)) as step:
                mask = None if same(count % lanes, 0) else k.first_lanes(count - step * lanes, lanes)
                strip = Strip(start + step * lanes, lanes, mask)

                def row(number: int, lane: Size = lane, strip: Strip = strip) -> Value:
                    at = self.first + lane + number
                    at = at if same(query.extent % lanes, 0) else minimum(at, query.last)
                    return self.reader.at(self.place | {query: at}, along, strip).value(expr)

                def store(number: int, column: Value, lane: Size = lane, step: Size = step) -> None:
                    k.store(into, (step * lanes + number) * self.pitch + lane, column)

                transpose(k, lanes, row, store)

    def attend(self, lanes: int, keys: Size, shift: Size) -> None:
        k, kernel = self.k, self.kernel
        zero = k.constant(0, self.dtype, lanes)
        peak, total = Cell(k.constant(-math.inf, self.dtype, lanes)), Cell(zero)
        with k.loop(kernel.channel.extent) as channel:
            k.store(self.mixed, channel * self.pitch, zero)
        for start, count in key_blocks(k, keys):
            before = peak.value
            self.score(lanes, start, count, shift, peak)
            level, fade = level_and_fade(k, before, peak.value)
            weight = Cell(zero)
            with k.loop(count) as key:
                weights = exp_nonpositive(k, k.load(self.scores, key * self.pitch, lanes) - level)
                k.store(self.scores, key * self.pitch, weights)
                weight.value += weights
            total.value = k.mul_add(total.value, fade, weight.value)
            self.mix(lanes, start, count, fade)
        k.store(self.totals, 0, total.value)

    def score(self, lanes: int, start: Size, count: Size, shift: Size, peak: Cell) -> None:
        """Fill a block of scores, and raise the peak. A last tile that is not whole repeats the last key."""
        k, kernel = self.k, self.kernel
        if self.staged:
            self.stage(kernel.bias, kernel.key_axis, start, count, self.biases)
        with k.loop(ceil_div(count, self.tile)) as tile:
            rows = [tile * self.tile + offset for offset in range(self.tile)]
            keys = rows if same(count % self.tile, 0) else [minimum(row, count - 1) for row in rows]
            sums = [Cell(k.constant(0, self.dtype, lanes)) for _ in keys]
            with k.loop(kernel.width.extent) as step:
                queries = k.load(self.queries, step * self.pitch, lanes)
                for key, cell in zip(keys, sums, strict=True):
                    at = self.reader.at(self.place | {kernel.key_axis: start + key, kernel.width: step})
                    cell.value = k.mul_add(at.value(kernel.k), queries, cell.value)
            scores = [self.masked(cell.value, start, key, shift) for key, cell in zip(keys, sums, strict=True)]
            for row, score in zip(rows, scores, strict=True):
                k.store(self.scores, row * self.pitch, score)
                peak.value = k.greater(score, peak.value)

    def masked(self, scores: Value, start: Size, key: Size, shift: Size) -> Value:
        """One key's scores with their bias, and -inf for the queries that must not see it."""
        k, kernel, lanes = self.k, self.kernel, scores.lanes
        if has_bias(kernel):
            at = self.reader.at(self.place | {kernel.key_axis: start + key})
            bias = k.load(self.biases, key * self.pitch, lanes) if self.staged else at.value(kernel.bias)
            scores = biased(k, scores, bias, kernel.masking)
        if not kernel.causal:
            return scores
        early = k.first_lanes(start + key - shift - self.first, lanes)
        return k.constant(-math.inf, self.dtype, lanes) if early is None else k.select(early, -math.inf, scores)

    def mix(self, lanes: int, start: Size, count: Size, fade: Value) -> None:
        k, kernel = self.k, self.kernel
        parts = math.ceil(int(kernel.channel.extent) / max(self.tile, k.target.tile_rows))
        least, taller = divmod(int(kernel.channel.extent), max(parts, 1))
        for tiles, first, height in ((taller, 0, least + 1), (parts - taller, taller * (least + 1), least)):
            if not tiles * height:
                continue
            with k.loop(tiles) as tile:
                channels = [first + tile * height + offset for offset in range(height)]
                sums = [Cell(k.constant(0, self.dtype, lanes)) for _ in channels]
                with k.loop(count) as key:
                    weights = k.load(self.scores, key * self.pitch, lanes)
                    for channel, cell in zip(channels, sums, strict=True):
                        at = self.reader.at(self.place | {kernel.key_axis: start + key, kernel.channel: channel})
                        cell.value = k.mul_add(at.value(kernel.v), weights, cell.value)
                for channel, cell in zip(channels, sums, strict=True):
                    earlier = k.load(self.mixed, channel * self.pitch, lanes)
                    k.store(self.mixed, channel * self.pitch, k.mul_add(earlier, fade, cell.value))

    def finish(self) -> None:
        """Normalise, turn the result back into rows, and run the epilogue along each."""
        k, reader, kernel, lanes = self.k, self.reader, self.kernel, self.lanes
        squares = int(ceil_div(kernel.channel.extent, lanes))
        room = squares * lanes
        turned = k.scratch(self.dtype, lanes * room)
        for lane in self.query_vectors():
            total = k.load(self.totals, lane, lanes)
            with k.loop(squares) as square:

                def row(number: int, lane: Size = lane, total: Value = total) -> Value:
                    mixed = k.load(self.mixed, (square * lanes + number) * self.pitch + lane, lanes)
                    return normalised(k, mixed, total, kernel.masking)

                transpose(k, lanes, row, lambda n, column: k.store(turned, n * room + square * lanes, column))
            with k.loop(minimum(lanes, self.count - lane)) as query:
                width = min(reader.widest(kernel.channel, 1), lanes)
                for strip in strips(k, kernel.channel.extent, width, width):
                    known = reader.with_result(k.load(turned, query * room + strip.start, strip.lanes))
                    reader.at(
                        self.place | {kernel.query: self.first + lane + query}, kernel.channel, strip, known
                    ).store()
