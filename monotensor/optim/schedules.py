"""Schedules: the factor on the learning rate, as a function of the number of updates so far.

That number is a float tensor of rank 0, so a schedule is computed inside the program and never compiles it again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from monotensor.optim.checks import check_count, check_range
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.tensor import AnyTensor

Schedule: TypeAlias = Callable[[AnyTensor], AnyTensor]

# Each is a partial of a plain function, since a closure would keep an optimiser from being pickled.


def _power(gamma: float, every: int, step: AnyTensor) -> AnyTensor:
    # In float32, a gamma such as 0.99999 keeps few digits of its distance from 1, and its logarithm keeps them all.
    return ((step // every) * math.log(gamma)).exp() if gamma else (step < every).astype(step.dtype)


def _cosine(steps: int, floor: float, step: AnyTensor) -> AnyTensor:
    return floor + (1 - floor) * (step.minimum(steps) * (math.pi / 2 / steps)).cos().square()


def _ramp(steps: int, then: Schedule | None, step: AnyTensor) -> AnyTensor:
    return where(step < steps, (step + 1) / steps, 1 if then is None else then((step - steps).maximum(0)))


def step_decay(step_size: int, gamma: float = 0.1) -> Schedule:
    """Multiply the rate by `gamma` after every `step_size` updates."""
    check_count(step_size=step_size)
    check_range(gamma=gamma)
    return partial(_power, gamma, step_size)


def exponential_decay(gamma: float) -> Schedule:
    """Multiply the rate by `gamma` after each update."""
    return step_decay(1, gamma)


def cosine_decay(steps: int, floor: float = 0.0) -> Schedule:
    """Fall along half a cosine to `floor` times the rate, in `steps` updates, and stay there."""
    check_count(steps=steps)
    check_range(floor=floor)
    return partial(_cosine, steps, floor)


def warm_up(steps: int, then: Schedule | None = None) -> Schedule:
    """Rise evenly from `1 / steps` of the rate to all of it. The schedule `then` starts where this one ends."""
    check_count(steps=steps)
    return partial(_ramp, steps, then)
