"""`save` and `load`: matches the `State` of a module and its optimisers with the arrays of a checkpoint."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from monotensor.io.container import Container, PathLike, in_memory, write_container
from monotensor.io.shards import open_checkpoint
from monotensor.optim import Optimizer
from monotensor.runtime.errors import DTypeError, FormatError
from monotensor.tensors import random
from monotensor.tensors.dtypes import INEXACT, Complex, kind_of
from monotensor.tensors.module import Module, members
from monotensor.tensors.state import State

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]

_RANDOM_KEY = "monotensor/random"  # no attribute has a slash in its name
_OPTIMIZER = re.compile(r"optimizer(_\d+)?\.")  # the prefix of an optimiser's keys


@runtime_checkable
class HasState(Protocol):
    """A session, a specialised program, or the package of an artifact."""

    def get_state(self) -> Mapping[str, Any]: ...


def save(path: PathLike, *objects: Module | State, meta: Mapping[str, Any] | None = None) -> None:
    """Write the persistent `State` of a module, of optimisers and of `mt.random.state` as safetensors, atomically.

    `meta` is any JSON data.
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"save takes the path first, and then what to save, but got a {type(path).__name__}")
    keys = _first_keys(_states("save", objects))
    write_container(path, {key: np.asarray(state.value) for state, key in keys.items()}, {} if meta is None else meta)


def load(
    path: PathLike | Mapping[str, Any] | HasState,
    *objects: Module | State,
    strict: bool = True,
    rename: Rename | None = None,
) -> dict[str, Any]:
    """Fill a module, optimisers and `mt.random.state`, and return the `meta` that was saved, or another tool's.

    `path` is a safetensors file, an index of shards, a folder with one of those, a dict of arrays, or a session.
    `rename` takes a key of the file to that of the module, or to `None` to drop it; a mapping keeps the keys that it
    does not list. `strict=False` allows missing and extra keys. Nothing changes unless everything fits.
    """
    with _opened(path) as file:
        if not objects:
            return file.meta
        names = {key: rename(key) if callable(rename) else (rename or {}).get(key, key) for key in file.entries}
        states = _states("load", objects, {name: file.entries[key].shape for key, name in names.items() if name})
        missing = _first_keys(states)
        if isinstance(path, HasState):  # which holds only what its program writes, and by a State's own name
            states, missing = {s.default_name: s for s in missing if s.default_name != State.default_name} | states, {}
        sources, extra = _sources(names, states)
        problems = []
        if strict:
            problems += [f"missing: {key}" for state, key in missing.items() if state not in sources]
            problems += [f"extra: {shown}" for name, shown in extra.items() if _concerns(name, objects, states)]
        hint = "\nmatch the keys with rename=, or skip missing and extra ones with strict=False" if problems else ""
        arrays = {}
        for state, keys in sources.items():
            try:
                arrays[state] = _read(file, keys, state)
            except FormatError as error:
                problems.append(error.message)
    if problems:
        what = path if isinstance(path, str | os.PathLike) else "the state"
        raise FormatError("\n  ".join([f"{what} does not fit the module, so nothing was loaded:", *problems]) + hint)
    tensors = {state: state.stored.backend.from_numpy(array) for state, array in arrays.items()}
    for state, tensor in tensors.items():
        state.value = tensor
    return file.meta


def _opened(source: object) -> AbstractContextManager[Container]:
    if isinstance(source, str | os.PathLike):
        return open_checkpoint(source)
    if isinstance(source, Mapping | HasState):
        return nullcontext(in_memory(source if isinstance(source, Mapping) else source.get_state()))
    raise DTypeError(f"load takes a path, a dict or a session, and then what to fill, not a {type(source).__name__}")


def _states(action: str, objects: Sequence[object], shapes: Mapping[str, object] | None = None) -> dict[str, State]:
    """Every `State` of the objects, under each key that it may have in a file whose arrays have these shapes."""
    for item in objects:
        if not isinstance(item, Module) and item is not random.state:
            raise DTypeError(f"{action} takes a Module, optimisers and mt.random.state, not a {type(item).__name__}")
    modules = [item for item in objects if _is_model(item)]
    if len(modules) > 1:
        raise DTypeError(f"{action} takes one Module, as its keys have no prefix; make them attributes of another")
    held = [member for module in modules for _, member in members(module)]
    optimizers = [item for item in objects if isinstance(item, Optimizer) and item not in held]
    states = {_RANDOM_KEY: random.state} if random.state in objects else {}
    owners = [("", module) for module in modules] + [*zip(_prefixes(optimizers, shapes or {}), optimizers, strict=True)]
    for prefix, owner in owners:
        for key, member in members(owner):
            if isinstance(member, State) and states.setdefault(prefix + key, member) is not member:
                raise FormatError(f"{action}: two States have the path {prefix + key}; rename one")
    return states


def _is_model(item: object) -> bool:
    return isinstance(item, Module) and not isinstance(item, Optimizer)


def _prefixes(optimizers: Sequence[Optimizer], shapes: Mapping[str, object]) -> list[str]:
    """Optimisers are told apart by their order. Where a file holds more of them, each takes the one that it fits."""
    saved: dict[str, dict[str, object]] = {}
    for key, shape in shapes.items():
        if prefix := _OPTIMIZER.match(key):
            saved.setdefault(prefix[0], {})[key[prefix.end() :]] = shape
    if len(saved) <= len(optimizers):
        return [f"optimizer_{number + 1}." if number else "optimizer." for number in range(len(optimizers))]
    wanted = [{key: state.stored.shape for key, state in each.states().items()} for each in optimizers]
    fits = [[prefix for prefix in saved if saved[prefix] == layout] for layout in wanted]
    if any(len(prefixes) != 1 for prefixes in fits):
        raise FormatError(f"the file holds {len(saved)} optimisers; pass them all, in the order that they were saved")
    return [prefix for (prefix,) in fits]


def _concerns(name: str, objects: Sequence[object], states: Mapping[str, State]) -> bool:
    """Whether a key belongs to one of the objects that are being loaded."""
    if prefix := _OPTIMIZER.match(name):
        return any(key.startswith(prefix[0]) for key in states)
    return name not in (_RANDOM_KEY, random.state.default_name) and any(map(_is_model, objects))


def _first_keys(states: dict[str, State]) -> dict[State, str]:
    """The one key that each persistent `State` is stored under."""
    keys: dict[State, str] = {}
    for key, state in states.items():
        if state.persistent:
            keys.setdefault(state, key)
    return keys


def _sources(names: dict[str, str | None], states: dict[str, State]) -> tuple[dict[State, list[str]], dict[str, str]]:
    """The file's keys for each persistent `State`, and in words, those whose new names are no `State`'s."""
    sources: dict[State, list[str]] = {}
    extra = {}
    for key, name in names.items():
        if name is None:
            continue
        if name not in states:
            extra[name] = key if name == key else f"{key} (renamed to {name})"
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
    if kind_of(dtype) is Complex:
        entry = entry.as_complex(shape)
    if entry.shape != shape:
        raise FormatError(f"misshapen: {key} is {entry.shape} in the file, but {shape} in the module")
    if entry.kind is not kind_of(dtype):
        raise FormatError(f"mistyped: {key} is {entry.element} in the file, but {dtype} in the module")
    array = entry.read()
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        kept = np.isinf(result) == np.isinf(array) if entry.kind in INEXACT else result == array
    if not np.all(kept):
        raise FormatError(f"out of range: {key} holds {entry.element} values that do not fit {dtype}")
    return result
