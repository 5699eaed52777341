"""The schedule of attention: a tile of queries for each workgroup, and the keys in blocks, with a running softmax.

A thread has four queries. A team of eight shares them, and each member has four keys of a block, and then four of
every 32 channels. The weights pass from the one product to the other through workgroup memory.
"""

import math

from monotensor.codegen.kernels.kinds import Attention
from monotensor.codegen.kernels.views import extents
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.loops.softmax import biased, has_bias, normalised, valid_keys
from monotensor.codegen.maths import exp_nonpositive
from monotensor.codegen.memory import typical
from monotensor.codegen.wgsl.schedules.blocks import Block, Operand, Sums, block_bytes, multiply, vector_at, zeros
from monotensor.codegen.wgsl.schedules.product import store_sums
from monotensor.codegen.wgsl.schedules.teams import Team
from monotensor.codegen.wgsl.workgroups import Dispatches, Workgroup
from monotensor.tensors.dtypes import DType, float32
from monotensor.tensors.symbolic import Size, ceil_div, maximum, minimum, product

_MEMBERS = 8
_KEYS = 4 * _MEMBERS
_DEPTH_BYTES = 64  # of a block of queries and keys
_MOST_CHANNELS = 128  # of a task, whose sums fill half of a thread's registers; wider heads repeat the scores


def _shared_bytes(queries: int, dtype: DType) -> int:
    depth = _DEPTH_BYTES // dtype.itemsize
    blocks = [(queries, depth), (_KEYS, depth), (queries, _KEYS), (_KEYS, _KEYS), (queries, _MEMBERS)]
    return sum(block_bytes(*block, dtype) for block in blocks)


def schedule_attention(out: Dispatches, kernel: Attention) -> None:
    heads, count, channels = product(extents(kernel.axes)), kernel.query.extent, int(kernel.channel.extent)
    fitting = [n for n in (64, 32, 16) if _shared_bytes(n, kernel.q.dtype) <= out.target.shared_bytes] or [8]
    enough = [n for n in fitting if n <= typical(count) and typical(heads * ceil_div(count, n)) >= out.target.units]
    queries, span = (enough or fitting[-1:])[0], min(int(ceil_div(channels, _KEYS)) * _KEYS, _MOST_CHANNELS)
    grid = (*extents(kernel.axes), out.name(ceil_div(count, queries)), ceil_div(channels, span))
    with out.dispatch(kernel, grid, queries // 4 * _MEMBERS) as (group, (*batch, down, across)):
        _Task(group, kernel, batch, down * queries, queries).emit(across * span, span // _KEYS)


class _Task:
    def __init__(self, group: Workgroup, kernel: Attention, batch: list[Size], top: Size, queries: int) -> None:
        k, reader = group.k, group.reader
        self.k, self.group, self.kernel = k, group, kernel
        self.top, self.queries, self.dtype = top, queries, kernel.q.dtype
        self.place, self.team = dict(zip(kernel.axes, batch, strict=True)), Team(k, _MEMBERS)
        self.first_query = top + 4 * self.team.number
        self.q = Operand(reader, kernel.q, kernel.query, kernel.width)
        self.keys = Operand(reader, kernel.k, kernel.key_axis, kernel.width)
        self.v = Operand(reader, kernel.v, kernel.channel, kernel.key_axis)
        self.length = valid_keys(k, reader, kernel, self.place)

    def exp(self, x: Value) -> Value:
        """The device's own, in float32. Its error grows with the size of `x`, and so only where the weight is small."""
        return self.k.compute("rough_exp2", x * math.log2(math.e)) if x.dtype == float32 else exp_nonpositive(self.k, x)

    def emit(self, side: Size, vectors: int) -> None:
        k, kernel, team = self.k, self.kernel, self.team
        peak, total = Cell(k.constant(-math.inf, self.dtype, 4)), Cell(k.constant(0, self.dtype, 4))  # a query a lane
        mixed, stop = zeros(k, self.dtype, 4, vectors), self.length
        if kernel.causal:  # query i sees key j if j <= i + length - queries
            stop = minimum(stop, maximum(self.top + self.queries + stop - kernel.query.extent, 0))
        weights, values = Block(k, self.dtype, self.queries, _KEYS, False), self.v.block(k, _KEYS, _KEYS)
        with k.loop(ceil_div(k.plain(stop, kernel.key_axis.extent + 1), _KEYS)) as block:
            start = block * _KEYS
            by_key = k.transposed(self.scores(start))
            before = peak.value
            own = k.greater(k.greater(by_key[0], by_key[1]), k.greater(by_key[2], by_key[3]))
            peak.value = after = k.greater(team.merged((own,), lambda a, b: (k.greater(a[0], b[0]),))[0], before)
            level = k.select(after.equals(-math.inf), 0, after)
            fade, shares = self.exp(before - level), [self.exp(x - level) for x in by_key]
            total.value = k.mul_add(total.value, fade, (shares[0] + shares[1]) + (shares[2] + shares[3]))
            for number, share in enumerate(shares):
                weights.put(4 * team.number, 4 * team.member + number, share)
            for vector in range(vectors):
                values.fill(self.v.fetch(values, self.place, side + vector * _KEYS, start, self.length))
                k.barrier()
                column = [[cells[vector]] for cells in mixed]
                for row, (cell,) in enumerate(column):
                    cell.value *= k.shuffle(fade, fade, [row] * 4)
                multiply(column, lambda quad: [weights.square(team.number, quad)], values, [team.member])
                k.barrier()
        (totals,) = team.merged((total.value,), lambda a, b: (a[0] + b[0],))
        for row, cells in enumerate(mixed):
            for cell in cells:
                cell.value = normalised(k, cell.value, k.shuffle(totals, totals, [row] * 4), kernel.masking)

        def corner(row: Size, vector: Size) -> tuple[Size, Size]:
            return self.first_query + row, side + vector * _KEYS + 4 * team.member

        store_sums(self.group, kernel, self.place, (kernel.query, kernel.channel), mixed, corner)

    def products(self, start: Size) -> Sums:
        k, team, width, depth = self.k, self.team, self.kernel.width.extent, _DEPTH_BYTES // self.dtype.itemsize
        left, right = self.q.block(k, self.queries, depth), self.keys.block(k, _KEYS, depth)
        sums = zeros(k, self.dtype, 4, 1)
        for step in k.steps(ceil_div(width, depth), 1 if k.target.is_software else 4):
            left.fill(self.q.fetch(left, self.place, self.top, step * depth, width))
            right.fill(self.keys.fetch(right, self.place, start, step * depth, width))
            k.barrier()
            multiply(sums, lambda quad: [left.square(team.number, quad)], right, [team.member])
            k.barrier()
        return sums

    def scores(self, start: Size) -> list[Value]:
        """For each of this thread's queries, a vector of its four keys. Those that it must not see are -inf."""
        k, kernel, first = self.k, self.kernel, start + 4 * self.team.member
        rows, keys = [], k.size(first) + k.constant(range(4), k.target.index_dtype)
        for row, (cell,) in enumerate(self.products(start)):
            scores, query = cell.value, self.first_query + row
            if has_bias(kernel):
                place = self.place | {kernel.query: minimum(query, kernel.query.last), kernel.key_axis: first}
                bias = vector_at(self.group.reader, kernel.bias, place, kernel.key_axis, kernel.key_axis.last)
                scores = biased(k, scores, bias, kernel.masking)
            stop = minimum(self.length, query + 1 + self.length - kernel.query.extent) if kernel.causal else self.length
            rows.append(k.select(keys < k.size(stop), scores, -math.inf))
        return rows
