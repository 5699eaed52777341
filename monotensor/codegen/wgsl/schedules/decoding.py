"""The schedule of attention with one query, as in decoding: a workgroup for each head, and the keys in blocks.

Each thread scores one key of a block. Then it mixes four channels over a quarter of the block's keys. The blocks of a
long cache are dealt out to several workgroups, and a second dispatch merges their running softmaxes.
"""

import math

from monotensor.codegen.kernels.kinds import Attention
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.loops.softmax import biased, has_bias, level_and_fade, normalised, valid_keys
from monotensor.codegen.maths import exp_nonpositive
from monotensor.codegen.memory import typical
from monotensor.codegen.wgsl.schedules.blocks import vector_at
from monotensor.codegen.wgsl.schedules.teams import Team
from monotensor.codegen.wgsl.workgroups import Dispatches, Region, Workgroup
from monotensor.tensors.symbolic import Shape, Size, ceil_div, minimum, product

_THREADS = 64  # and so the keys of a block, and the channels of a task
_PART_KEYS, _MOST_PARTS = 256, 32  # fewer keys for a workgroup would not repay the second dispatch


def schedule_decoding(out: Dispatches, kernel: Attention) -> None:
    grid, dtype = (*extents(kernel.axes), ceil_div(kernel.channel.extent, _THREADS)), kernel.q.dtype
    parts = min(max(typical(kernel.key_axis.extent) // _PART_KEYS, 1), _MOST_PARTS)
    regions = [out.region(dtype, product(grid) * parts * _THREADS) for _ in range(3 * (parts > 1))]
    with out.dispatch(kernel, (*grid, parts), _THREADS) as (group, (*batch, across, part)):
        k, reader, place = group.k, group.reader, dict(zip(kernel.axes, batch, strict=True)) | {kernel.query: 0}
        everyone, mixers = Team(k, _THREADS), Team(k, 4, adjacent=False)
        length, first = valid_keys(k, reader, kernel, place), across * _THREADS + 4 * mixers.number
        peak, total = Cell(k.constant(-math.inf, dtype)), Cell(k.constant(0, dtype))
        mixed = Cell(k.constant(0, dtype, 4))
        with k.loop((ceil_div(length, _THREADS) + parts - 1 - part) // parts) as turn:
            start = (turn * parts + part) * _THREADS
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
        if parts == 1:
            _finish(group, kernel, place, first + mixers.member, own, whole)
        for region, value in zip(regions, (peak.value, whole, own), strict=False):
            group.put(region, group.task * _THREADS + 4 * mixers.number + mixers.member, value)
    if parts > 1:
        _merge(out, kernel, grid, parts, regions)


def _merge(out: Dispatches, kernel: Attention, grid: Shape, parts: int, regions: list[Region]) -> None:
    """The regions hold each part's peak, total and mixed value, for each channel."""
    with out.dispatch(kernel, grid, _THREADS, is_split=True) as (group, (*batch, across)):
        k, dtype = group.k, kernel.q.dtype
        peak, total, mixed = (Cell(k.constant(first, dtype)) for first in (-math.inf, 0, 0))
        with k.loop(parts) as part:
            at, before = (group.task * parts + part) * _THREADS + k.thread, peak.value
            highest, *sums = (group.get(region, at) for region in regions)
            peak.value = k.greater(highest, before)
            level, fade = level_and_fade(k, before, peak.value)
            for cell, value in zip((total, mixed), sums, strict=True):
                cell.value = k.mul_add(cell.value, fade, value * exp_nonpositive(k, highest - level))
        place = dict(zip(kernel.axes, batch, strict=True)) | {kernel.query: 0}
        _finish(group, kernel, place, across * _THREADS + k.thread, mixed.value, total.value)


def _finish(
    group: Workgroup, kernel: Attention, place: dict[Axis, Size], channel: Size, mixed: Value, total: Value
) -> None:
    with group.k.below((channel, kernel.channel.extent)):
        known = group.reader.with_result(normalised(group.k, mixed, total, kernel.masking))
        group.reader.at(place | {kernel.channel: channel}, known=known).store()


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
