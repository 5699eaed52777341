"""`planned`: an eager call that keeps coming with the same shapes and options skips its checks.

All that a function of tensors decides, it decides from their shapes and dtypes and from its other arguments. So once
it has passed its checks a few times, it is traced, and later calls like that one run only the backend's own functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from types import EllipsisType, NoneType
from typing import Any, TypeVar, cast

import numpy as np

from monotensor.tensors import selection
from monotensor.tensors.backend import TableBackend
from monotensor.tensors.dispatch import TRANSFORM, Handle
from monotensor.tensors.nans import WATCHED, checked
from monotensor.tensors.routines import Routine

F = TypeVar("F", bound=Callable[..., Any])
Key = tuple[Any, ...]

PATIENCE = 4  # calls before a plan is made, which costs about as much as they did
MOST_KEYS = 4096  # for each function; more would hold more memory in a process whose shapes never repeat
_LONGEST_SEQUENCE = 256
_PLAIN = frozenset((int, bool, str, type, NoneType, EllipsisType))


def describe(values: Iterable[Any], key: list[Any], natives: list[Any]) -> bool:
    """Add the values to a key, in which 1, 1.0 and True differ, as do 0.0 and -0.0. False if one has no place in it."""
    for value in values:
        if isinstance(value, Handle):
            key += value.shape, value.dtype, value.backend
            natives.append(value.native)
        elif (kind := type(value)) in _PLAIN:
            key += kind, value
        elif kind is float:
            key += kind, value.hex()
        elif kind is complex:
            key += kind, repr(value)
        elif kind is tuple or kind is list:
            key += kind, len(value)
            if len(value) > _LONGEST_SEQUENCE or not describe(value, key, natives):
                return False
        elif kind is slice:
            key.append(kind)
            if not describe((value.start, value.stop, value.step), key, natives):
                return False
        elif isinstance(value, np.dtype | Routine):
            key += kind, value
        elif isinstance(value, np.number):
            key += kind, value.tobytes()
        else:
            return False
    return True


def _only_backend(key: Key) -> TableBackend | None:
    """The backend of the tensors in a key, if they all have one, and its table tells all that it does."""
    homes = [key[at + 2] for at, part in enumerate(key) if type(part) is tuple]
    if homes and isinstance(homes[0], TableBackend) and homes[0].follows_table:
        return homes[0] if homes.count(homes[0]) == len(homes) else None
    return None


def planned(function: F) -> F:
    """Mark a function whose result depends on nothing but its arguments. It gives a tensor, or a sequence of them."""
    plans: dict[Key, Callable[..., Any]] = {}
    sightings: dict[Key, int] = {}

    def note(key: Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(sightings) >= MOST_KEYS:
            sightings.clear()
            plans.clear()
        count = sightings.get(key, 0) + 1
        backend = _only_backend(key) if count <= PATIENCE else None
        if backend is not None:
            sightings[key] = count
            if count == PATIENCE:
                from monotensor.tensors.planner import make_plan  # which needs the functions that are marked

                if (plan := make_plan(backend, function, args, kwargs)) is not None:
                    plans[key] = plan

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (running := WATCHED.get()) is not None:
            return function(*args, **kwargs) if running else checked(function.__name__, function, *args, **kwargs)
        if (transform := TRANSFORM.get()) is not None:
            return transform.call_planned(function, args, kwargs)
        parts: list[Any] = [*kwargs]
        natives: list[Any] = []
        if not describe((*args, *kwargs.values()) if kwargs else args, parts, natives):
            return function(*args, **kwargs)
        plan = plans.get(key := tuple(parts))
        if plan is not None:
            return plan(*natives)
        default_uses = selection.default_uses
        result = function(*args, **kwargs)
        if selection.default_uses == default_uses:  # the default backend is no part of the key
            note(key, args, kwargs)
        return result

    return cast(F, call)
