"""Loss functions, with PyTorch's arguments. `reduction` is "mean", "sum", or "none" for a loss at each position."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from monotensor.nn.activations import relu, softplus_excess
from monotensor.nn.checks import as_integers, check_choice, check_fraction, check_shape, checked_below
from monotensor.nn.distances import cosine_similarity, pairwise_distance
from monotensor.runtime.errors import OptionError, ShapeError
from monotensor.tensors.dtypes import Float, Int, kind_of
from monotensor.tensors.functions.elementwise import log, log1p, maximum, minimum, where
from monotensor.tensors.functions.indexing import take_along_axis
from monotensor.tensors.functions.operands import as_float, as_tensor, promoted
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.rules import check_stretches
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def reduced(losses: AnyTensor, reduction: str) -> AnyTensor:
    check_choice("a loss's reduction", reduction, ("mean", "sum", "none"))
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _paired(name: str, input: AnyTensor, target: AnyTensor) -> list[AnyTensor]:
    """Both as floats. They do not broadcast, since `(n, 1)` against `(n,)` would silently compare every pair."""
    x, y = promoted((input, target), floats=True)
    check_shape(f"the target of {name}", y, x.shape)
    return [x, y]


def _weighted(name: str, losses: AnyTensor, weight: Tensor[B, Any] | None) -> AnyTensor:
    check_stretches(f"a weight of {name}", getattr(weight, "shape", ()), losses.shape)
    return losses if weight is None else losses * weight


def _class_axis(name: str, x: AnyTensor) -> int:
    if not x.ndim:
        raise ShapeError(f"{name} needs an input of shape (classes,) or (batch, classes, ...), not one value")
    return min(x.ndim - 1, 1)


def _by_class(name: str, x: AnyTensor, weight: AnyTensor | None) -> AnyTensor:
    """`x` with each class scaled by its weight."""
    if weight is None:
        return x
    axis, weight = _class_axis(name, x), as_tensor(weight, x.backend)
    check_shape(f"the weight of {name}", weight, (x.shape[axis],))
    return x * weight.astype(x.dtype).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def _against_labels(
    name: str, logs: AnyTensor, target: AnyTensor, weight: Any, ignore_index: int, reduction: str, smoothing: float = 0
) -> AnyTensor:
    axis, what = _class_axis(name, logs), f"the class indices of {name}"
    labels, logs = as_integers(what, as_tensor(target, logs.backend)), _by_class(name, logs, weight)
    check_shape(
        f"for classes along axis {axis} of {logs.shape}, {what}", labels, logs.shape[:axis] + logs.shape[axis + 1 :]
    )
    counted = labels != ignore_index
    labels = checked_below(what, where(counted, labels, 0), logs.shape[axis])
    gains = take_along_axis(logs, labels.unsqueeze(axis), axis).squeeze(axis)
    if smoothing:
        gains = gains * (1 - smoothing) + logs.mean(axis) * smoothing
    losses = where(counted, -gains, 0)
    if reduction != "mean":
        return reduced(losses, reduction)
    shares = counted if weight is None else where(counted, as_tensor(weight, logs.backend)[labels], 0)
    return losses.sum() / shares.sum().astype(losses.dtype)


@in_float32
def nll_loss(
    input: Tensor[B, Any],
    target: Tensor[B, Any, Int],
    weight: Tensor[B, Any] | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor[B, Any]:
    """Minus the log-probability of each target's class. The mean divides by the weights of the targets that count."""
    return _against_labels("nll_loss", as_float(input), target, weight, ignore_index, reduction)


@in_float32
def cross_entropy(
    input: Tensor[B, Any],
    target: Tensor[B, Any, Any],
    weight: Tensor[B, Any] | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor[B, Any]:
    """`nll_loss` of the log-softmax of logits `(batch, classes, ...)`. Float targets are class probabilities."""
    check_fraction("label_smoothing", label_smoothing)
    x = as_float(input)
    axis, target = _class_axis("cross_entropy", x), as_tensor(target, x.backend)
    logs = x.log_softmax(axis)
    if kind_of(target.dtype) is not Float or target.ndim < x.ndim:
        return _against_labels("cross_entropy", logs, target, weight, ignore_index, reduction, label_smoothing)
    logs, shares = _paired("cross_entropy", logs, target)
    if label_smoothing:
        shares = (
            shares * (1 - label_smoothing) + as_tensor(x.shape[axis], x.backend).astype(x.dtype) ** -1 * label_smoothing
        )
    logs = logs.masked_fill((shares == 0) & (logs == -math.inf), 0)  # a class that both rule out costs nothing
    return reduced(-(_by_class("cross_entropy", logs, weight) * shares).sum(axis), reduction)


@in_float32
def mse_loss(input: Tensor[B, D], target: Tensor[B, D], *, reduction: Reduction = "mean") -> Tensor[B, Any]:
    """The squared difference."""
    x, y = _paired("mse_loss", input, target)
    return reduced((x - y).square(), reduction)


@in_float32
def l1_loss(input: Tensor[B, D], target: Tensor[B, D], *, reduction: Reduction = "mean") -> Tensor[B, Any]:
    """The absolute difference."""
    x, y = _paired("l1_loss", input, target)
    return reduced((x - y).abs(), reduction)


@in_float32
def huber_loss(
    input: Tensor[B, D], target: Tensor[B, D], reduction: Reduction = "mean", delta: float = 1.0
) -> Tensor[B, Any]:
    """Half the squared difference up to a difference of `delta`, and a straight line from there."""
    if delta <= 0:
        raise OptionError(f"the difference at which the loss turns straight must be above 0, not {delta}")
    x, y = _paired("huber_loss", input, target)
    difference = x - y
    near = difference.clip(-delta, delta)
    return reduced(near * (difference - near * 0.5), reduction)


@in_float32
def smooth_l1_loss(
    input: Tensor[B, D], target: Tensor[B, D], *, reduction: Reduction = "mean", beta: float = 1.0
) -> Tensor[B, Any]:
    """`huber_loss` divided by its `delta`, here `beta`. At 0 it is `l1_loss`."""
    x, y = _paired("smooth_l1_loss", input, target)
    return l1_loss(x, y, reduction=reduction) if beta == 0 else huber_loss(x, y, reduction, beta) / beta


def _floored(logarithm: Callable[[AnyTensor], AnyTensor], x: AnyTensor, pole: float) -> AnyTensor:
    """A logarithm that stops at -100. At its pole it has the slope 1e12, as in PyTorch."""
    return maximum(logarithm(x.masked_fill(x == pole, 1)), -100).masked_fill(x == pole, (x - pole) * 1e12 - 100)


@in_float32
def binary_cross_entropy(
    input: Tensor[B, D],
    target: Tensor[B, D, Any],
    weight: Tensor[B, Any] | None = None,
    *,
    reduction: Reduction = "mean",
) -> Tensor[B, Any]:
    """Cross entropy of probabilities, whose logarithms stop at -100. One outside 0 to 1 gives NaN."""
    x, y = _paired("binary_cross_entropy", input, target)
    losses = (y - 1) * _floored(log1p, -x, -1) - y * _floored(log, x, 0)
    return reduced(_weighted("binary_cross_entropy", losses, weight), reduction)


@in_float32
def binary_cross_entropy_with_logits(
    input: Tensor[B, D],
    target: Tensor[B, D, Any],
    weight: Tensor[B, Any] | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Tensor[B, Any] | None = None,
) -> Tensor[B, Any]:
    """`binary_cross_entropy` of `sigmoid(input)`, without its rounding. `pos_weight` scales the positive term."""
    name = "binary_cross_entropy_with_logits"
    x, y = _paired(name, input, target)
    excess = softplus_excess(x)
    losses = _weighted(name, y, pos_weight) * (relu(-x) + excess) + (1 - y) * (x.clip(0) + excess)
    return reduced(_weighted(name, losses, weight), reduction)


@in_float32
def kl_div(
    input: Tensor[B, D],
    target: Tensor[B, D],
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor[B, Any]:
    """`target * (log(target) - input)`, for log-probabilities as input. "batchmean" gives the true divergence."""
    check_choice("kl_div's reduction", reduction, ("mean", "batchmean", "sum", "none"))
    x, y = _paired("kl_div", input, target)
    shares = y.exp() if log_target else y
    absent = shares == 0
    logs = y if log_target else y.masked_fill(absent, 1).log()
    losses = shares * (logs - x).masked_fill(absent & ~x.isnan(), 0)
    return losses.sum() / (x.shape[0] if x.ndim else 1) if reduction == "batchmean" else reduced(losses, reduction)


@in_float32
def poisson_nll_loss(
    input: Tensor[B, D],
    target: Tensor[B, D, Any],
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
) -> Tensor[B, Any]:
    """`rate - target * log(rate)`. `full` adds Stirling's approximation of `log(target!)`."""
    x, y = _paired("poisson_nll_loss", input, target)
    losses = x.exp() - y * x if log_input else x - y * (x + eps).log()
    if full:
        n = maximum(y, 1)
        losses = losses + where(y > 1, n * n.log() - n + (n * math.tau).log() * 0.5, 0)
    return reduced(losses, reduction)


@in_float32
def cosine_embedding_loss(
    input1: Tensor[B, D],
    input2: Tensor[B, D],
    target: Tensor[B, Any, Any],
    margin: float = 0.0,
    *,
    reduction: Reduction = "mean",
) -> Tensor[B, Any]:
    """`1 - cos` for pairs whose target is 1, and `max(cos - margin, 0)` for those whose target is -1."""
    cosine = cosine_similarity(input1, input2, -1, eps=1e-6)
    signs = as_tensor(target, cosine.backend)
    check_stretches("the target of cosine_embedding_loss", signs.shape, cosine.shape)
    return reduced(where(signs == 1, 1 - cosine, where(signs == -1, (cosine - margin).clip(0), 0)), reduction)


@in_float32
def margin_ranking_loss(
    input1: Tensor[B, D],
    input2: Tensor[B, D],
    target: Tensor[B, D, Any],
    margin: float = 0.0,
    *,
    reduction: Reduction = "mean",
) -> Tensor[B, Any]:
    """`max(margin - target * (input1 - input2), 0)`, for targets of 1 or -1."""
    first, second = _paired("margin_ranking_loss", input1, input2)
    return reduced((margin - _weighted("margin_ranking_loss", first - second, target)).clip(0), reduction)


@in_float32
def triplet_margin_loss(
    anchor: Tensor[B, D],
    positive: Tensor[B, D],
    negative: Tensor[B, D],
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: Reduction = "mean",
) -> Tensor[B, Any]:
    """By how much the negative fails to be `margin` farther from the anchor than the positive is."""
    far = pairwise_distance(anchor, negative, p, eps)
    far = minimum(far, pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduced((margin + pairwise_distance(anchor, positive, p, eps) - far).clip(0), reduction)
