"""`fit` and `evaluate`: the usual loops over a data set, around one compiled step."""

from monotensor.training.loop import fit
from monotensor.training.metrics import accuracy, evaluate
from monotensor.training.runs import History

__all__ = ["History", "accuracy", "evaluate", "fit"]
