"""The schedule of attention with very few queries, as in decoding: one at a time, with vectors along each row."""

import math

from monotensor.codegen.kernels.kinds import Attention
from monotensor.codegen.kernels.views import Axis, extents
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
from monotensor.tensors.symbolic import Size, ceil_div, maximum, minimum, product


def schedule_decoding(k: Builder, reader: Reader, kernel: Attention) -> Size:
    dtype, axes, channels = kernel.q.dtype, (*kernel.axes, kernel.query), int(kernel.channel.extent)
    lanes = k.target.lanes(dtype)
    wide = lanes * k.target.vector_registers // 4
    scores, mixed = k.scratch(dtype, KEY_BLOCK), k.scratch(dtype, channels + wide)
    with task_grid(k, extents(axes)) as index:
        place = dict(zip(axes, index, strict=True))
        length = valid_keys(k, reader, kernel, place)
        keys = maximum(length - kernel.query.last + place[kernel.query], 0) if kernel.causal else length
        peak, total = Cell(k.constant(-math.inf, dtype)), Cell(k.constant(0, dtype))
        for strip in strips(k, channels, wide, lanes):
            k.store(mixed, strip.start, k.constant(0, dtype, strip.lanes))
        for start, count in key_blocks(k, keys):
            peaks = Cell(k.splat(peak.value, lanes))
            with k.loop(ceil_div(count, lanes)) as step:
                some = _scores(k, reader, kernel, place, start + step * lanes, count - step * lanes)
                k.store(scores, step * lanes, some)
                peaks.value = k.greater(some, peaks.value)
            before, peak.value = peak.value, k.fold(peaks.value, k.greater)
            (level, fade), weight = level_and_fade(k, before, peak.value), Cell(k.constant(0, dtype, lanes))
            with k.loop(ceil_div(count, lanes)) as step:
                weights = exp_nonpositive(k, k.load(scores, step * lanes, lanes) - level)
                k.store(scores, step * lanes, weights)
                weight.value += weights
            total.value = k.mul_add(total.value, fade, k.fold(weight.value, Value.__add__))
            for strip in strips(k, channels, wide, lanes):
                sums = Cell(k.constant(0, dtype, strip.lanes))
                with k.loop(count) as key:
                    values = reader.at(place | {kernel.key_axis: start + key}, kernel.channel, strip).value(kernel.v)
                    sums.value = k.mul_add(k.load(scores, key), values, sums.value)
                k.store(mixed, strip.start, k.mul_add(k.load(mixed, strip.start, strip.lanes), fade, sums.value))
        width = min(reader.widest(kernel.channel, 1), lanes)
        for strip in strips(k, channels, width, width):
            result = normalised(k, k.load(mixed, strip.start, strip.lanes), total.value, kernel.masking)
            reader.at(place, kernel.channel, strip, reader.with_result(result)).store()
    return product(extents(axes)) * kernel.key_axis.extent * (2 * ceil_div(kernel.width.extent + channels, lanes) + 4)


def _scores(k: Builder, reader: Reader, kernel: Attention, place: dict[Axis, Size], first: Size, count: Size) -> Value:
    """A score in each lane, for the keys from `first` on. Lanes past `count` are -inf."""
    dtype, width = kernel.q.dtype, kernel.width.extent
    lanes = k.target.lanes(dtype)
    keys = [first + minimum(lane, count - 1) for lane in range(lanes)]
    sums = [Cell(k.constant(0, dtype, lanes)) for _ in keys]
    with k.loop(ceil_div(width, lanes)) as step:
        strip = Strip(step * lanes, lanes, k.first_lanes(width - step * lanes, lanes) if width % lanes else None)
        q = reader.at(place, kernel.width, strip).value(kernel.q)
        for key, cell in zip(keys, sums, strict=True):
            added = k.mul_add(
                q, reader.at(place | {kernel.key_axis: key}, kernel.width, strip).value(kernel.k), cell.value
            )
            cell.value = added if strip.mask is None else k.select(strip.mask, added, cell.value)
    # Adding the neighbouring lanes of two vectors at a time leaves the sum of vector i in lane i.
    parts = [cell.value for cell in sums]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [k.shuffle(a, b, range(0, 2 * lanes, 2)) + k.shuffle(a, b, range(1, 2 * lanes, 2)) for a, b in pairs]
    scores, live = parts[0], k.first_lanes(count, lanes)
    if has_bias(kernel):
        scores = biased(
            k, scores, reader.at(place, kernel.key_axis, Strip(first, lanes, live)).value(kernel.bias), kernel.masking
        )
    return scores if live is None else k.select(live, scores, -math.inf)
