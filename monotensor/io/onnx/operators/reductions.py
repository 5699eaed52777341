"""Reductions, running totals, softmax and the losses."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import monotensor as mt
from monotensor import nn
from monotensor.io.onnx.registry import Int, Ints, operator
from monotensor.nn.spatial import along, on_axis
from monotensor.tensors.dtypes import limits
from monotensor.tensors.functions.operands import as_axes, as_axis
from monotensor.tensors.symbolic import same
from monotensor.tensors.tensor import AnyTensor

Reduce: TypeAlias = Callable[[AnyTensor, tuple[int, ...], bool], AnyTensor]
Loss: TypeAlias = Literal["none", "sum", "mean"]


def _or_if_empty(reduce: Reduce, identity: Callable[[AnyTensor], float]) -> Reduce:
    def total(x: AnyTensor, axes: tuple[int, ...], keep: bool) -> AnyTensor:
        if any(same(x.shape[axis], 0) for axis in axes):
            return mt.full(x.sum(axes, keep).shape, identity(x), x.dtype)
        return reduce(x, axes, keep)

    return total


def _mean(x: AnyTensor, axes: tuple[int, ...], keep: bool) -> AnyTensor:
    return (x if x.dtype.kind == "f" else x.astype("float64")).mean(axes, keep)


_REDUCTIONS: dict[str, Reduce] = {
    "Sum": mt.sum,
    "Prod": mt.prod,
    "Mean": _mean,
    "Max": _or_if_empty(mt.max, lambda x: limits(x.dtype)[0]),
    "Min": _or_if_empty(mt.min, lambda x: limits(x.dtype)[1]),
    "L1": lambda x, *how: x.abs().sum(*how),
    "L2": lambda x, *how: x.square().sum(*how).sqrt(),
    "SumSquare": lambda x, *how: x.square().sum(*how),
    "LogSum": lambda x, *how: x.sum(*how).log(),
    "LogSumExp": _or_if_empty(mt.logsumexp, lambda x: -math.inf),
}


def _declare_reduction(name: str, reduce: Reduce) -> None:
    @operator(f"Reduce{name}")
    def reduction(
        x: AnyTensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> AnyTensor:
        chosen = as_axes(name, axes or (() if noop_with_empty_axes else None), x.ndim)
        return reduce(x, chosen, bool(keepdims)).astype(x.dtype)


def _declare_search(name: str, search: Callable[..., AnyTensor]) -> None:
    @operator(name)
    def first_or_last(x: AnyTensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> AnyTensor:
        if select_last_index:
            return (x.shape[axis] - 1) - search(x.flip(axis), axis, bool(keepdims))
        return search(x, axis, bool(keepdims))


def _declare_running(name: str, total: Callable[..., AnyTensor]) -> None:
    @operator(name)
    def running(x: AnyTensor, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> AnyTensor:
        axis = as_axis(name, axis, x.ndim)
        totals = total(x.flip(axis) if reverse else x, axis, include_initial=bool(exclusive)).astype(x.dtype)
        totals = totals[on_axis(axis, slice(x.shape[axis]))]
        return totals.flip(axis) if reverse else totals


def _declare_softmax(name: str, function: Callable[[AnyTensor, int], AnyTensor]) -> None:
    @operator(name, since=13)
    def along_axis(x: AnyTensor, *, axis: int = -1) -> AnyTensor:
        return function(x, axis)

    @operator(name)
    def from_axis_on(x: AnyTensor, *, axis: int = 1) -> AnyTensor:
        return function(x.flatten(axis), -1).reshape(x.shape)


def _log_softmax(x: AnyTensor, axis: int) -> AnyTensor:
    """The standard wants a logarithm near 0 to be exact in relative terms. It is that of 1 less all the others."""
    logs = x.log_softmax(axis)
    likeliest = logs > -0.5  # which at most one can be
    others = mt.where(likeliest, 0, logs.exp()).sum(axis, keepdims=True)
    return mt.where(likeliest, mt.log1p(-mt.minimum(others, 0.5)), logs)


def _hardmax(x: AnyTensor, axis: int) -> AnyTensor:
    places = along(mt.arange(x.shape[axis]), as_axis("Hardmax", axis, x.ndim), x.ndim)
    return (places == x.argmax(axis, keepdims=True)).astype(x.dtype)


for _name, _reduce in _REDUCTIONS.items():
    _declare_reduction(_name, _reduce)
_declare_search("ArgMax", mt.argmax)
_declare_search("ArgMin", mt.argmin)
_declare_running("CumSum", mt.cumsum)
_declare_running("CumProd", mt.cumprod)
_declare_softmax("Softmax", mt.softmax)
_declare_softmax("LogSoftmax", _log_softmax)
_declare_softmax("Hardmax", _hardmax)


@operator("NegativeLogLikelihoodLoss")
def likelihood_loss(
    logs: AnyTensor,
    target: AnyTensor,
    weight: AnyTensor | None = None,
    *,
    ignore_index: int = -(2**31),
    reduction: Loss = "mean",
) -> AnyTensor:
    return nn.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)


@operator("SoftmaxCrossEntropyLoss", outputs=2)
def cross_entropy_loss(
    scores: AnyTensor, labels: AnyTensor, weight: AnyTensor | None = None, **options: Any
) -> tuple[AnyTensor, AnyTensor]:
    logs = _log_softmax(scores, 1)
    return likelihood_loss(logs, labels, weight, **options), logs
