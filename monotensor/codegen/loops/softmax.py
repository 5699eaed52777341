"""What the attention schedules share: the valid keys, the bias, and a softmax that runs over blocks of keys.

Each block rescales what came before it:

    peak' = max(peak, scores)    weights = exp(scores - peak')    fade = exp(peak - peak')
    total' = total * fade + sum(weights)    mixed' = mixed * fade + weights @ v
"""

import math
from collections.abc import Iterator

from monotensor.codegen.kernels.formula import Literal, Position
from monotensor.codegen.kernels.kinds import Attention
from monotensor.codegen.kernels.views import Axis
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.maths import exp_nonpositive
from monotensor.runtime.status import INDEX_OUT_OF_RANGE
from monotensor.tensors.attention import Masking
from monotensor.tensors.dtypes import int64
from monotensor.tensors.symbolic import Size, ceil_div, minimum, same

KEY_BLOCK = 128  # its scores stay in the first-level cache


def valid_keys(k: Builder, reader: Reader, kernel: Attention, place: dict[Axis, Size]) -> Size:
    """How many keys count, which is checked if it comes from data."""
    expr, keys = kernel.length, kernel.key_axis.extent
    known = expr.offset if isinstance(expr, Position) else int(expr.value) if isinstance(expr, Literal) else -1
    if same(known, keys):
        return keys
    length = reader.at(place).value(expr)
    outside = (length < 0) | (length > k.size(keys).convert(int64))
    with k.when(outside):
        k.fail(INDEX_OUT_OF_RANGE)
    return k.bind(k.select(outside, 0, length), keys + 1)


def key_blocks(k: Builder, keys: Size) -> Iterator[tuple[Size, Size]]:
    """The first key of each block, and how many it has."""
    with k.loop(ceil_div(keys, KEY_BLOCK)) as block:
        start = block * KEY_BLOCK
        yield start, KEY_BLOCK if same(keys % KEY_BLOCK, 0) else minimum(KEY_BLOCK, keys - start)


def has_bias(kernel: Attention) -> bool:
    return not (isinstance(kernel.bias, Literal) and kernel.bias.value == 0)


def biased(k: Builder, scores: Value, bias: Value, masking: Masking) -> Value:
    """A bias that marks its key hides it, even if the score is NaN."""
    if masking.marker is None:
        return scores + bias
    return k.select(k.splat(bias, scores.lanes).equals(masking.marker), masking.fill, scores + bias)


def level_and_fade(k: Builder, before: Value, peak: Value) -> tuple[Value, Value]:
    """What to subtract from the scores, and the factor for earlier sums. Until a key is seen, the peak is -inf."""
    level = k.select(peak.equals(-math.inf), 0, peak)
    return level, exp_nonpositive(k, before - level)


def normalised(k: Builder, mixed: Value, total: Value, masking: Masking) -> Value:
    if masking.blind == "guarded":
        return k.select(total > 0, mixed * (1 / total), 0)
    return k.select(total.equals(0), math.nan if masking.blind == "nan" else 0, mixed * (1 / total))
