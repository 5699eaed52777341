"""`debug_nans`: stop at the first operation whose result holds a NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from monotensor.runtime.errors import NaNError

T = TypeVar("T")

# None while the switch is off. Else the function of ours that is running, which is checked as a whole, or "".
WATCHED: ContextVar[str | None] = ContextVar("watched", default=None)


@contextmanager
def debug_nans(enabled: bool = True) -> Iterator[None]:
    """Within this block, the first operation or gradient that gives a NaN raises `NaNError`.

    Every result is read back, and a function under `jit` runs one operation at a time, so it is slow.
    """
    token = WATCHED.set("" if enabled else None)
    try:
        yield
    finally:
        WATCHED.reset(token)


def _arrays(values: Iterable[Any]) -> Iterator[Any]:
    """The values of the tensors and arrays, as far as they are known."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _arrays(value)
        elif isinstance(value, np.ndarray | float):
            yield value
        elif hasattr(value, "native") and (array := value.backend.peek(value)) is not None:
            yield array


def has_nan(*values: Any) -> bool:
    return any(np.isnan(array).any() for array in _arrays(values))


def checked(name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function of ours, which may well make a NaN on the way and drop it."""
    token = WATCHED.set(name)
    try:
        result = function(*args, **kwargs)
    finally:
        WATCHED.reset(token)
    if not has_nan(result):
        return result
    given = [*args, *kwargs.values()]
    if has_nan(given):
        raise NaNError(f"{name} was given a NaN that no operation made; look at the inputs and the weights")
    ranges = [f"{x.min():g} to {x.max():g}" for x in map(np.asarray, _arrays(given)) if x.size]
    raise NaNError(f"{name} produced NaN, from operands that range over {' and '.join(ranges) or 'no values'}")
