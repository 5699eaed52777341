"""`fit`: epochs of compiled steps, which can stop after any step and go on from there."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from threading import Event
from typing import final

from monotensor.distributed.job import Communicator
from monotensor.io.container import PathLike
from monotensor.optim import Optimizer
from monotensor.optim.checks import check_count
from monotensor.runtime.errors import DTypeError, OptionError
from monotensor.tensors import random
from monotensor.tensors.dtypes import bool_
from monotensor.tensors.module import Module
from monotensor.training.batches import Batch, Batches, Data
from monotensor.training.metrics import Metric, Objective, Step, in_mode, tally_of
from monotensor.training.runs import Checkpoint, History, Run
from monotensor.training.teams import team_for
from monotensor.training.terminal import Display, deferred_interrupt, in_words


def fit(
    model: Module,
    optimizer: Optimizer,
    loss: Metric | None,
    data: Data,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    drop_last: bool = False,
    metrics: Mapping[str, Metric] | None = None,
    validation: Data | None = None,
    on_epoch: Callable[[History], object] | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = True,
    progress: bool = True,
    compile: bool = True,
    distributed: bool | Communicator = False,
) -> History:
    """Train a model to lower `loss(model(*inputs), target)`, or if `loss` is None, `model(*batch)`.

    `data` and `validation` are each a tuple of arrays `(*inputs, target)`, which is cut into batches, an iterable of
    such batches, or a function from the epoch's number to an iterable. `on_epoch` may return True to stop early.

    The file `checkpoint` is written after each epoch, every `checkpoint_every` batches within one, and on Ctrl-C. If it
    exists, the run goes on from it until there are `epochs` in all, unless `resume` is false.

    With `distributed`, the processes of an MPI job, or of one mpi4py communicator, share out each batch. All call `fit`
    with the same arguments, and process 0 reports and holds the checkpoint.
    """
    check_count(epochs=epochs, checkpoint_every=1 if checkpoint_every is None else checkpoint_every)
    team = team_for(distributed)
    part = team.rank, team.size
    batches, objective = Batches(data, model, batch_size, shuffle, drop_last, part), Objective(model, loss, metrics)
    held_out = None if validation is None else Batches(validation, model, batch_size, part=part)
    _check_optimizer(optimizer, model)
    if epochs > 1 and (batches.once or (held_out and held_out.once)):
        raise DTypeError("an iterator gives its batches only once; pass a list, or a function: lambda epoch: batches()")
    if checkpoint_every and checkpoint is None:
        raise OptionError("checkpoint_every needs a file to write; name one with checkpoint=")

    display = Display(progress and team.rank == 0)
    file = None if checkpoint is None else Checkpoint(Path(checkpoint), model, optimizer)

    def begin() -> Run:
        if not (file and file.prepare() and resume):
            return Run(random.bits().item(), batches.layout)
        run = file.read(batches.layout, len(objective.names))
        display.say(f"Resumed from {file.path}, after {run}")
        return run

    run = team.on_first(begin)
    team.start(objective, optimizer, batches, held_out)
    with deferred_interrupt() as asked, display.bar:
        step, score, interrupt = team.steps(objective, optimizer, compile, asked)
        own_file = None if team.rank else file
        loop = _Loop(run, objective, optimizer, step, score, display, interrupt, own_file, checkpoint_every)
        enough = False
        while run.epoch < epochs and not enough and not interrupt.is_set():
            title, started = f"Epoch {run.epoch + 1}/{epochs}", time.perf_counter()
            row = loop.train(title, batches)
            try:  # whatever fails from here on, the training is kept
                if held_out and not interrupt.is_set():
                    row |= loop.validate(held_out)
                if not interrupt.is_set():
                    run.next_epoch(row | {"lr": run.lr})
                    display.say(f"{title}  {in_words(row)}  ({time.perf_counter() - started:.1f} s)")
                    enough = team.any(on_epoch is not None and _is_true(on_epoch(run.history)))
            finally:
                loop.save()
    team.any(False)  # no process goes on before the checkpoint is written
    if interrupt.is_set():
        run.history.interrupted = True
        display.say(f"Stopped after {run}" + (f"; {file.path} has the run so far" if file else ""))
    return run.history


def _is_true(answer: object) -> bool:
    """A lambda may return anything by the way, so only a boolean counts."""
    return (isinstance(answer, bool) or getattr(answer, "dtype", None) == bool_) and bool(answer)


def _check_optimizer(optimizer: Optimizer, model: Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise DTypeError(f"fit needs an optimiser such as optim.Adam(model.parameters()), not {optimizer!r}")
    if all(param.frozen for param in optimizer.params.values()):
        raise OptionError("every parameter of the optimiser is frozen, so there is nothing to train")
    own = set(model.states().values())
    if strangers := [name for name, param in optimizer.params.items() if param not in own]:
        raise OptionError(f"the optimiser's {strangers[0]} is not this model's; make it from model.parameters()")


@final
@dataclass(frozen=True)
class _Loop:
    run: Run
    objective: Objective
    optimizer: Optimizer
    step: Step
    score: Step
    display: Display
    interrupt: Event
    file: Checkpoint | None
    save_every: int | None

    def save(self) -> None:
        if self.file:
            self.file.write(self.run)

    def train(self, title: str, batches: Batches) -> dict[str, float]:
        """The means of the epoch, after its remaining batches or until an interrupt."""
        self.display.start(title, self.run.batch, batches.count)
        with in_mode(self.objective.model, training=True):
            for batch in self._remaining(batches):
                self._learn(batch)
                if self.interrupt.is_set():
                    break
        return self.run.tally.means(self.objective.names)

    def validate(self, held_out: Batches) -> dict[str, float]:
        stream = random.state.value
        try:
            wanted = takewhile(lambda _: not self.interrupt.is_set(), held_out.epoch(self.run.epoch))
            tally = tally_of(self.objective.model, self.score, wanted)
        finally:
            random.state.value = stream  # so training draws the same however much was validated
        return {} if self.interrupt.is_set() else tally.means([f"val_{name}" for name in self.objective.names])

    def _remaining(self, batches: Batches) -> Iterator[Batch]:
        run, stream = self.run, random.state.value
        if not run.batch:
            run.lr, run.stream = self.optimizer.current_lr.item(), stream.tolist()
            return batches.epoch(run.epoch, run.seed)
        random.state.value = run.stream
        rest = batches.epoch(run.epoch, run.seed, skip=run.batch)
        random.state.value = stream
        return rest

    def _learn(self, batch: Batch) -> None:
        run, scores = self.run, self.step(batch).tolist()
        if not math.isfinite(scores[0]):
            raise FloatingPointError(
                f"the loss is {scores[0]} after {run}, and the weights may be spoilt; lower the rate, clip the "
                "gradients, or find the cause by running `with mt.debug_nans():`"
            )
        run.batch += 1
        run.tally.add(batch, scores)
        self.display.advance(run.tally.sums[0] / run.tally.examples)
        if self.save_every and run.batch % self.save_every == 0:
            self.save()
