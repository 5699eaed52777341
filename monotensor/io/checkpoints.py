"""`save` and `load`: matches the `State` of a module with the arrays of a file."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monotensor.io.container import Container, PathLike, open_container, write_container
from monotensor.runtime.errors import DTypeError, FormatError
from monotensor.tensors import random
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.module import Module, members
from monotensor.tensors.state import State

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]

_RANDOM_KEY = "monotensor/random"  # no attribute has a slash in its name


def save(path: PathLike, *objects: Module | State, meta: Mapping[str, Any] | None = None) -> None:
    """Write a module's persistent `State`, and any JSON data in `meta`, as safetensors. The write is atomic.

    `mt.random.state` may be given beside the module, here and in `load`.
    """
    keys = _first_keys(_states("save", objects))
    write_container(path, {key: np.asarray(state.value) for state, key in keys.items()}, {} if meta is None else meta)


def load(path: PathLike, *objects: Module | State, strict: bool = True, rename: Rename | None = None) -> dict[str, Any]:
    """Fill a module from a safetensors file, and return its `meta`, or the text metadata that another tool wrote.

    `rename` takes a key of the file to that of the module, or to `None` to drop it; a mapping keeps the keys that it
    does not list. `strict=False` allows missing and extra keys. Nothing changes unless everything fits.
    """
    states = _states("load", objects)
    with open_container(path) as file:
        if not objects:
            return file.meta
        sources, extra = _sources(file, states, rename)
        problems = []
        if strict:
            problems += [f"missing: {key}" for state, key in _first_keys(states).items() if state not in sources]
            has_module = any(isinstance(item, Module) for item in objects)
            problems += [f"extra: {key}" for key in extra if has_module]
        hint = "\nmatch the keys with rename=, or skip missing and extra ones with strict=False" if problems else ""
        arrays = {}
        for state, keys in sources.items():
            try:
                arrays[state] = _read(file, keys, state)
            except FormatError as error:
                problems.append(error.message)
    if problems:
        raise FormatError("\n  ".join([f"{path} does not fit the module, so nothing was loaded:", *problems]) + hint)
    tensors = {state: state.stored.backend.from_numpy(array) for state, array in arrays.items()}
    for state, tensor in tensors.items():
        state.value = tensor
    return file.meta


def _states(action: str, objects: tuple[object, ...]) -> dict[str, State]:
    """Every `State` of the objects, under each key that it may have in a file."""
    states: dict[str, State] = {}
    if random.state in objects:
        states[_RANDOM_KEY] = random.state
    for position, item in enumerate(item for item in objects if item is not random.state):
        if not isinstance(item, Module):
            raise DTypeError(
                f"{action} takes a path and then a Module and mt.random.state, not a {type(item).__name__}"
            )
        if position:
            raise DTypeError(f"{action} takes one Module, as its keys have no prefix; make them attributes of another")
        for key, member in members(item):
            if isinstance(member, State) and states.setdefault(key, member) is not member:
                raise FormatError(f"{action}: two States have the path {key}; rename one")
    return states


def _first_keys(states: dict[str, State]) -> dict[State, str]:
    """The one key that each persistent `State` is stored under."""
    keys: dict[State, str] = {}
    for key, state in states.items():
        if state.persistent:
            keys.setdefault(state, key)
    return keys


def _sources(
    file: Container, states: dict[str, State], rename: Rename | None
) -> tuple[dict[State, list[str]], list[str]]:
    """The file's keys for each persistent `State`, and the keys that name no `State`."""
    sources: dict[State, list[str]] = {}
    extra = []
    for key in file.entries:
        name = rename(key) if callable(rename) else (rename or {}).get(key, key)
        if name is None or (name == _RANDOM_KEY and name not in states):
            continue
        if name not in states:
            extra.append(key if name == key else f"{key} (renamed to {name})")
        elif states[name].persistent:
            sources.setdefault(states[name], []).append(key)
    return sources, extra


def _read(file: Container, keys: list[str], state: State) -> NDArray[Any]:
    """The value for a `State`, on which all of its keys must agree."""
    first, *others = [_converted(file, key, state) for key in keys]
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise FormatError(f"conflicting: {' and '.join(keys)} differ, but are one State in the module")
    return first


def _converted(file: Container, key: str, state: State) -> NDArray[Any]:
    entry, shape, dtype = file.entries[key], state.stored.shape, state.stored.dtype
    if entry.shape != shape:
        raise FormatError(f"misshapen: {key} is {entry.shape} in the file, but {shape} in the module")
    if entry.kind is not kind_of(dtype):
        raise FormatError(f"mistyped: {key} is {entry.element} in the file, but {dtype} in the module")
    array = file.read(key)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        kept = np.isinf(result) == np.isinf(array) if entry.kind is Float else result == array
    if not np.all(kept):
        raise FormatError(f"out of range: {key} holds {entry.element} values that do not fit {dtype}")
    return result
