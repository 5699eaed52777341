"""The connectionist temporal classification loss, by its forward recursion."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

from monotensor.nn.checks import as_integers, check_shape, checked_below
from monotensor.nn.losses import Reduction, reduced
from monotensor.runtime.errors import BoundsError, ShapeError
from monotensor.tensors.dtypes import Int
from monotensor.tensors.functions.creation import arange, full_like
from monotensor.tensors.functions.elementwise import maximum, where
from monotensor.tensors.functions.indexing import take_along_axis
from monotensor.tensors.functions.operands import as_float, as_tensor
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.functions.running import cumsum
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.functions.statistics import logsumexp
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.tensor import AnyTensor, B, Tensor
from monotensor.transforms.control_flow import scan

Lengths: TypeAlias = Tensor[B, Any, Int] | Sequence[int] | int


def _shifted(x: AnyTensor, steps: int, fill: float) -> AnyTensor:
    return pad_axis(x, 1, steps, 0, fill)[:, : x.shape[1]]


def _log_of_sum(*logs: AnyTensor) -> AnyTensor:
    peak = reduce(maximum, logs)
    shift = peak.masked_fill(peak == -math.inf, 0)
    first, *rest = [(x - shift).exp() for x in logs]
    return maximum(sum(rest, first), 0.5).log() + peak  # the sum is 1 or more, unless every term is -inf


def _labels(targets: AnyTensor, lengths: AnyTensor, blank: int) -> tuple[AnyTensor, AnyTensor]:
    """A row of labels for each example, with blanks for its padding; and the lengths, once they are checked."""
    lengths = checked_below("ctc_loss's target_lengths", lengths, targets.shape[-1] + 1)
    place = arange(targets.shape[-1], backend=targets.backend)
    used = place < lengths[:, None]
    if targets.ndim == 1:  # one after another
        targets = targets[where(used, (cumsum(lengths) - lengths)[:, None] + place, 0)]
    check_shape("ctc_loss's targets", targets, used.shape)
    return where(used, targets, blank), lengths


@in_float32
def ctc_loss(
    log_probs: Tensor[B, Any],
    targets: Tensor[B, Any, Int],
    input_lengths: Lengths[B],
    target_lengths: Lengths[B],
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor[B, Any]:
    """Minus the log-probability of all the ways to align each target with `log_probs`, of `(time, batch, classes)`.

    `targets` has a padded row for each example or, which is slower, all of them end to end. The mean first divides
    each loss by its target's length. A target that cannot be aligned costs infinity, or 0 with `zero_infinity`.
    """
    given = as_float(log_probs)
    targets = as_integers("ctc_loss's targets", as_tensor(targets, given.backend))
    if given.ndim not in (2, 3) or targets.ndim not in (1, 2):
        shapes = f"{given.shape} and {targets.shape}"
        raise ShapeError(f"ctc_loss needs log_probs (time, batch, classes) and targets (batch, length), not {shapes}")
    logs = given if given.ndim == 3 else given[:, None]
    time, batch, classes = logs.shape
    if blank < 0 or not require(blank < classes, "ctc_loss"):
        raise BoundsError(f"ctc_loss's blank must be one of the {classes} classes, not {blank}")
    frames, lengths = (as_tensor(x, logs.backend).flatten() for x in (input_lengths, target_lengths))
    check_shape("ctc_loss's input_lengths", frames, (batch,))
    check_shape("ctc_loss's target_lengths", lengths, (batch,))
    frames = checked_below("ctc_loss's input_lengths", frames, time + 1)
    labels, lengths = _labels(targets, lengths, blank)
    labels = checked_below("ctc_loss's targets", labels, classes)

    # An alignment walks along blank, label, blank, ..., blank. It may jump over a blank between different labels.
    path = pad_axis(stack([full_like(labels, blank), labels], -1).flatten(1), 1, 0, 1, blank)
    place = arange(path.shape[1], backend=logs.backend)
    may_jump = (place % 2 == 1) & (path != _shifted(path, 2, blank))

    def step(reached: AnyTensor, now: tuple[AnyTensor, AnyTensor]) -> tuple[AnyTensor, None]:
        emitted, live = now
        jumped = where(may_jump, _shifted(reached, 2, -math.inf), -math.inf)
        return where(live, _log_of_sum(reached, _shifted(reached, 1, -math.inf), jumped) + emitted, reached), None

    start = full_like(path, 0, logs.dtype).masked_fill(place > 0, -math.inf)
    live = arange(time, backend=logs.backend)[:, None, None] < frames[:, None]
    reached, _ = scan(step, start, (take_along_axis(logs, path[None], 2), live))
    ends = (place + 1) // 2 == lengths[:, None]  # the last label, and the blank after it
    losses = -logsumexp(where(ends, reached, -math.inf), 1)
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    losses = losses / maximum(lengths, 1) if reduction == "mean" else losses
    return reduced(losses if given.ndim == 3 else losses[0], reduction)
