"""The loss and the metrics of a batch, and their means over a data set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, final

from monotensor.runtime.errors import BoundsError, DTypeError, OptionError, ShapeError
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.functions.operands import as_float, as_tensor
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.module import Module, members
from monotensor.tensors.tensor import AnyTensor
from monotensor.training.batches import Batch, Batches, Data, Shard
from monotensor.transforms.jit import jit

Metric: TypeAlias = Callable[[Any, Any], AnyTensor]  # of the model's output and the target
Step: TypeAlias = Callable[[Batch], AnyTensor]  # gives the loss and the metrics as a vector


def accuracy(logits: AnyTensor, target: AnyTensor) -> AnyTensor:
    """The share of examples whose highest logit is the target's. Both are as `nn.cross_entropy` takes them."""
    logits, target = as_tensor(logits), as_tensor(target)
    if logits.ndim < 2 or (isinstance(logits.shape[1], int) and logits.shape[1] < 2):
        raise ShapeError(f"accuracy needs a logit for each of two or more classes on axis 1, not shape {logits.shape}")
    if target.ndim == logits.ndim and kind_of(target.dtype) is Float:
        target = target.argmax(1)
    if target.ndim != logits.ndim - 1:
        raise ShapeError(f"accuracy needs one class for each row of logits {logits.shape}, not shape {target.shape}")
    counted = target >= 0  # a negative class, such as -100, marks padding
    return ((logits.argmax(1) == target) & counted).sum() / counted.sum().maximum(1)


@final
class Objective:
    """A model with its loss and metrics. A batch is its inputs and then the target, or without a loss, inputs alone."""

    def __init__(self, model: Module, loss: Metric | None, metrics: Mapping[str, Metric] | None) -> None:
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise DTypeError(f"the loss must be a function such as nn.cross_entropy, or None, not {loss!r}")
        if metrics is not None and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
            raise DTypeError(f"metrics must be functions by name, as in {{'accuracy': mt.accuracy}}, not {metrics!r}")
        if metrics and loss is None:
            raise OptionError("metrics compare the output with a target, so they need a loss that does too")
        self.model, self.loss, self.metrics = model, loss, dict(metrics or {})
        if taken := [name for name in self.metrics if name in ("loss", "lr") or str(name).startswith("val_")]:
            raise OptionError(f"a metric cannot be called {taken[0]!r}, which has another meaning in the history")
        self.names = ["loss", *self.metrics]

    def __call__(self, batch: Batch) -> tuple[AnyTensor, AnyTensor]:
        """The loss, and a vector of it and the metrics."""
        if self.loss is None:
            scores = [self.model(*batch)]
        elif len(batch) < 2:
            raise DTypeError("a loss needs data of the form (inputs, targets); loss=None takes the model's own result")
        else:
            output = self.model(*batch[:-1])
            scores = [score(output, batch[-1]) for score in (self.loss, *self.metrics.values())]
        if as_tensor(scores[0]).ndim:
            raise ShapeError(f"the loss must be one number, not shape {scores[0].shape}; reduce it with .mean()")
        return scores[0], stack([widened(as_float(score)).mean() for score in scores])

    def scores(self, batch: Batch) -> AnyTensor:
        return self(batch)[1]

    def prepared(self, step: Step, compile: bool) -> Step:
        """A step as it is run. A program knows only that an index is out of range, so eager code is asked which."""
        fast = jit(step)

        def explained(batch: Batch) -> AnyTensor:
            try:
                return fast(batch)
            except BoundsError as error:
                failure = error
            with in_mode(self.model, training=False):
                self(batch)
            raise failure

        return explained if compile else step


@final
@dataclass
class Tally:
    """Sums over the examples so far."""

    examples: int = 0
    sums: list[float] = field(default_factory=list)

    def add(self, batch: Batch, scores: Sequence[float]) -> None:
        count = batch.examples if isinstance(batch, Shard) else len(batch[0])
        self.sums = [total + count * x for total, x in zip(self.sums or [0.0] * len(scores), scores, strict=True)]
        self.examples += count

    def means(self, names: Sequence[str]) -> dict[str, float]:
        if not self.examples:
            raise ShapeError("the data gave no batch; is it empty, or with drop_last, smaller than one batch?")
        return {name: total / self.examples for name, total in zip(names, self.sums, strict=True)}


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """A model that is in training mode already keeps any part that was put in evaluation mode."""
    modes = [(module, module.training) for _, module in members(model) if isinstance(module, Module)]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def tally_of(model: Module, score: Step, batches: Iterable[Batch]) -> Tally:
    tally = Tally()
    with in_mode(model, training=False):
        for batch in batches:
            tally.add(batch, score(batch).tolist())
    return tally


def evaluate(
    model: Module,
    loss: Metric | None,
    data: Data,
    *,
    metrics: Mapping[str, Metric] | None = None,
    batch_size: int = 256,
    compile: bool = True,
) -> dict[str, float]:
    """The mean of the loss and of each metric over the data, in evaluation mode. The arguments are as for `fit`."""
    batches, objective = Batches(data, model, batch_size), Objective(model, loss, metrics)
    return tally_of(model, objective.prepared(objective.scores, compile), batches.epoch(0)).means(objective.names)
