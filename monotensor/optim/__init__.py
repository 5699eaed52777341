"""Optimisers, schedules of the learning rate, and gradient clipping: plain generic model code over `State`."""

from monotensor.optim.clipping import clip_by_norm, clip_by_value, global_norm
from monotensor.optim.optimizer import Optimizer, Update
from monotensor.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop
from monotensor.optim.schedules import Schedule, cosine_decay, exponential_decay, step_decay, warm_up

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "Schedule",
    "Update",
    "clip_by_norm",
    "clip_by_value",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "step_decay",
    "warm_up",
]
