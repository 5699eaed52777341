"""First values for parameters. They come from one stream, which starts the same in every process."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monotensor.tensors.functions.creation import tensor
from monotensor.tensors.selection import get_backend
from monotensor.tensors.state import Param


@cache
def _stream() -> "np.random.Generator":
    return np.random.default_rng(0)


def _untrained(values: NDArray[Any]) -> Param:
    parameter = Param(tensor(values, get_backend().float_dtype))
    parameter.untrained = True
    return parameter


def uniform(shape: tuple[int, ...], bound: float) -> Param:
    """A parameter drawn evenly from `-bound` to `bound`."""
    return _untrained((_stream().random(shape, np.float32) - 0.5) * (2 * bound))


def normal(shape: tuple[int, ...]) -> Param:
    """A parameter drawn from the standard normal distribution."""
    return _untrained(_stream().standard_normal(shape, np.float32))
