"""The schedule of attention with one query, as in decoding: a workgroup for each head, and the keys in blocks.

Each thread scores one key of a block. Then it mixes four channels over a quarter of the block's keys.
"""

import math

from monotensor.codegen.kernels.kinds import Attention
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.loops.softmax import biased, has_bias, level_and_fade, normalised, valid_keys
from monotensor.codegen.maths import exp_nonpositive
from monotensor.codegen.wgsl.schedules.blocks import vector_at
from monotensor.codegen.wgsl.schedules.teams import Team
from monotensor.codegen.wgsl.workgroups import Dispatches, Workgroup
from monotensor.tensors.symbolic import Size, ceil_div, minimum

_THREADS = 64  # and so the keys of a block, and the channels of a task


def schedule_decoding(out: Dispatches, kernel: Attention) -> None:
    grid, dtype = (*extents(kernel.axes), ceil_div(kernel.channel.extent, _THREADS)), kernel.q.dtype
    with out.dispatch(kernel, grid, _THREADS) as (group, (*batch, across)):
        k, reader, place = group.k, group.reader, dict(zip(kernel.axes, batch, strict=True)) | {kernel.query: 0}
        everyone, mixers = Team(k, _THREADS), Team(k, 4, adjacent=False)
        length, first = valid_keys(k, reader, kernel, place), across * _THREADS + 4 * mixers.number
        peak, total = Cell(k.constant(-math.inf, dtype)), Cell(k.constant(0, dtype))
        mixed = Cell(k.constant(0, dtype, 4))
        with k.loop(ceil_div(length, _THREADS)) as block:
            start = block * _THREADS
            key = k.plain(minimum(start + k.thread, length - 1), kernel.key_axis.extent)
            live = k.size(start + k.thread) < k.size(length)
            score = k.select(live, _score(group, kernel, place | {kernel.key_axis: key}), -math.inf)
            (highest,), before = everyone.merged((score,), lambda a, b: (k.greater(a[0], b[0]),)), peak.value
            peak.value = k.greater(highest, before)
            level, fade = level_and_fade(k, before, peak.value)
            weight, sums = exp_nonpositive(k, score - level), Cell(k.constant(0, dtype, 4))
            total.value = k.mul_add(total.value, fade, weight)
            with everyone.meeting((weight,)) as weight_of, k.loop(_THREADS // 4) as step:
                seat = 4 * step + mixers.member
                with k.below((start + seat, length)):
                    at = place | {kernel.key_axis: start + seat, kernel.channel: first}
                    values = vector_at(reader, kernel.v, at, kernel.channel, kernel.channel.last)
                    sums.value = k.mul_add(weight_of(seat)[0], values, sums.value)
            mixed.value = k.mul_add(mixed.value, fade, sums.value)
        (whole,) = everyone.merged((total.value,), lambda a, b: (a[0] + b[0],))
        (quad,) = mixers.merged((mixed.value,), lambda a, b: (a[0] + b[0],))
        own = k.shuffle(quad, quad, [0])
        for lane in range(1, 4):
            own = k.select(k.size(mixers.member).equals(lane), k.shuffle(quad, quad, [lane]), own)
        with k.below((first + mixers.member, kernel.channel.extent)):
            known = reader.with_result(normalised(k, own, whole, kernel.masking))
            reader.at(place | {kernel.channel: first + mixers.member}, known=known).store()


def _score(group: Workgroup, kernel: Attention, place: dict[Axis, Size]) -> Value:
    k, reader, (quads, rest) = group.k, group.reader, divmod(int(kernel.width.extent), 4)
    sums = Cell(k.constant(0, kernel.q.dtype, 4))
    for quad in k.steps(quads):
        q, key = (vector_at(reader, x, place | {kernel.width: 4 * quad}, kernel.width) for x in (kernel.q, kernel.k))
        sums.value = k.mul_add(q, key, sums.value)
    score = k.fold(sums.value, Value.__add__)
    for step in range(4 * quads, 4 * quads + rest):
        point = reader.at(place | {kernel.width: step})
        score = k.mul_add(point.value(kernel.q), point.value(kernel.k), score)
    return biased(k, score, reader.at(place).value(kernel.bias), kernel.masking) if has_bias(kernel) else score
