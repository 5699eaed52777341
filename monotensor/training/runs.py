"""How far a run of `fit` has come, which is kept in a checkpoint beside the weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, final

import numpy as np

from monotensor.io import load, save
from monotensor.optim import Optimizer
from monotensor.runtime.errors import FormatError, OptionError
from monotensor.tensors import random
from monotensor.tensors.module import Module
from monotensor.training.metrics import Tally

_KEY = "fit"  # in the checkpoint's meta


@final
class History(dict[str, list[float]]):
    """One value for each epoch, of "loss", each metric, those with "val_" in front, and "lr" at the epoch's start."""

    interrupted = False  # whether Ctrl-C ended the run

    def append(self, row: Mapping[str, float]) -> None:
        """A column that only some epochs have is NaN in the others."""
        epochs = len(self.get("loss", ()))
        for name in {**self, **row}:
            self.setdefault(name, [np.nan] * epochs).append(row.get(name, np.nan))


@final
@dataclass
class Run:
    seed: int  # of the order of the examples
    layout: dict[str, Any]
    epoch: int = 0
    batch: int = 0  # how many of this epoch are done
    tally: Tally = field(default_factory=Tally)
    history: History = field(default_factory=History)
    # As this epoch began. An iterable may draw from the random stream, and must then draw the same again.
    lr: float = 0.0
    stream: list[int] = field(default_factory=list)

    def next_epoch(self, row: Mapping[str, float]) -> None:
        self.history.append(row)
        self.epoch, self.batch, self.tally = self.epoch + 1, 0, Tally()

    def __str__(self) -> str:
        epochs = f"{self.epoch} epoch{'s' * (self.epoch != 1)}"
        return epochs + f" and {self.batch} batch{'es' * (self.batch != 1)}" * bool(self.batch)


@final
@dataclass(frozen=True)
class Checkpoint:
    path: Path
    model: Module
    optimizer: Optimizer

    def prepare(self) -> bool:
        """Make the file's folder, so that no epoch is trained in vain. True if the file is there already."""
        if self.path.is_dir():
            raise OptionError(f"{self.path} is a folder; name a file, such as {self.path / 'run.safetensors'}")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return self.path.exists()

    def write(self, run: Run) -> None:
        for name, param in self.optimizer.params.items():
            if not np.isfinite(np.asarray(param.value)).all():
                raise FloatingPointError(
                    f"{name} is no longer finite, so {self.path} was left as it is; lower the rate"
                )
        progress = vars(run) | {"tally": asdict(run.tally)}
        save(self.path, self.model, self.optimizer, random.state, meta={_KEY: progress})

    def read(self, layout: dict[str, Any], scores: int) -> Run:
        """Restore everything, or nothing if the file is not that of a run like this one."""
        try:
            saved = load(self.path)[_KEY]
            run = Run(**saved | {"tally": Tally(**saved["tally"]), "history": History(saved["history"])})
        except (KeyError, TypeError, ValueError) as error:
            why = error.message if isinstance(error, FormatError) else f"{self.path} was not written by fit"
            raise FormatError(f"there is no run to resume: {why}. Name another file, or pass resume=False") from None
        if run.batch and (run.layout != layout or len(run.tally.sums) != scores):
            raise OptionError(
                f"{self.path} is partway through an epoch, so it needs the same metrics and the same data, "
                f"{run.layout or 'an iterable'}, not {layout or 'an iterable'}; or start again with resume=False"
            )
        load(self.path, self.model, self.optimizer, random.state)
        run.layout = layout
        return run
