"""What a trace may have read besides its arguments and `State`: variables, attributes and the items of collections.

They are found by following names through the code of the function, and of whatever it can reach.
"""

import dis
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from operator import call, is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, final

import numpy as np

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import Handle
from monotensor.tensors.module import Module
from monotensor.tensors.state import Param, State

_ABSENT = object()
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype)
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"monotensor", "numba", "numpy"}  # whose globals stay
_LARGEST_ARRAY = 1 << 16  # bytes up to which a NumPy array is compared at each call; a larger one only by identity
_BY_NAME = frozenset(("getattr", "vars", "__dict__", "attrgetter", "asdict"))  # code with these may read any attribute


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code reads, and every name that it has."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    loaded = frozenset(
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    return loaded.union(*[pair[0] for pair in inner]), frozenset(code.co_names).union(*[pair[1] for pair in inner])


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not assigned
        return _ABSENT


def _alike(old: object, new: object) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_alike, old, new))
    return isinstance(old, _ATOMS) and (old == new if isinstance(old, str | bytes) else repr(old) == repr(new))


class Binding(NamedTuple):
    """One thing that may change. If it is `whole`, `read` is a live view of a collection, and else a function."""

    path: str
    read: Any
    value: Any
    whole: bool = False

    def holds(self) -> bool:
        return _alike(self.value, tuple(self.read) if self.whole else self.read())


class _Search:
    def __init__(self) -> None:
        self.found: dict[object, Binding] = {}
        self._seen: dict[int, object] = {}
        self._pending: list[tuple[str, object]] = []
        self._names: set[str] = {"forward", "__call__"}
        self._owners: list[tuple[str, Any, Mapping[str, Any]]] = []  # of which only the named attributes count

    def run(self, roots: Iterable[tuple[str, object]]) -> dict[object, Binding]:
        self._pending += roots
        while self._pending:
            while self._pending:
                path, value = self._pending.pop()
                if not isinstance(value, (*_ATOMS, Handle, Backend)) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(path, value)
            for path, owner, scope in self._owners:
                every = not isinstance(owner, type | ModuleType) and not self._names.isdisjoint(_BY_NAME)
                for name in [name for name in scope if every or name in self._names or self._is_hook(owner, name)]:
                    self._attribute(f"{path}.{name}", owner, scope, name)
        for path, owner, scope in self._owners:  # an instance may yet hide an attribute of its class
            for name in () if isinstance(owner, type) else self._names.difference(scope):
                if not name.startswith("__") and not _in_library(type(owner).__module__) and hasattr(type(owner), name):
                    self._attribute(f"{path}.{name}", owner, scope, name)
        return self.found

    @staticmethod
    def _is_hook(owner: object, name: str) -> bool:
        """Whether Python calls this method without the code naming it."""
        return isinstance(owner, type) and name.startswith("__") and isinstance(vars(owner)[name], FunctionType)

    def _bind(self, key: object, path: str, read: Callable[[], object]) -> None:
        if key not in self.found:
            self.found[key] = Binding(path, read, value := read())
            self._pending.append((path, value))

    def _attribute(self, path: str, owner: object, scope: Mapping[str, Any], name: str) -> None:
        slot = isinstance(scope.get(name), MemberDescriptorType) and not isinstance(owner, type)
        self._bind(
            (id(owner), name),
            path,
            partial(getattr, owner, name, _ABSENT) if slot else partial(scope.get, name, _ABSENT),
        )

    def _whole(self, key: object, path: str, view: Collection[object]) -> None:
        self.found[key] = Binding(path, view, tuple(view), whole=True)

    def _visit(self, path: str, value: Any) -> None:
        inside: Iterable[tuple[str, object]] = ()
        match value:
            case FunctionType():
                self._function(value)
            case MethodType():
                inside = [(path, value.__func__), (type(value.__self__).__name__, value.__self__)]
            case partial():
                inside = [(path, x) for x in (value.func, value.args, value.keywords)]
            case property() | staticmethod() | classmethod():
                inside = [(path, value.fget if isinstance(value, property) else value.__func__)]
            case State():
                if isinstance(value, Param):
                    self._bind(id(value), f"{path}.frozen", partial(getattr, value, "frozen"))
            case np.ndarray():
                if value.nbytes <= _LARGEST_ARRAY:
                    self._bind(id(value), f"an element of {path}", value.tobytes)
            case Mapping() if not isinstance(value, Module):
                self._whole((id(value), 0), f"a key of {path}", value.keys())
                self._whole((id(value), 1), f"an item of {path}", value.values())
                inside = [(f"{path}[{key!r}]", item) for key, item in value.items()]
            case list() | set() | tuple() | deque():
                if not isinstance(value, tuple):
                    self._whole(id(value), f"an item of {path}", value)
                inside = [(f"{path}[{at}]", item) for at, item in enumerate(value) if not isinstance(item, _ATOMS)]
            case type() | ModuleType():
                if not _in_library(value.__module__ if isinstance(value, type) else value.__name__):
                    self._owners.append((value.__name__, value, vars(value)))
                    inside = [(path, base) for base in getattr(value, "__bases__", ())]
            case _:
                inside = [(path, type(value)), *self._instance(path, value)]
        self._pending += inside

    def _instance(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
            yield path, value.__wrapped__  # the rest of a decorator is its own business, such as a cache
        elif isinstance(value, Module) or type(value).__module__.startswith("monotensor."):
            scope = getattr(value, "__dict__", {})
            self._whole(id(value), f"an attribute of {path}", scope.values())
            yield from ((f"{path}.{name}", item) for name, item in scope.items())
        else:
            slots = {
                k: x for kind in type(value).__mro__ for k, x in vars(kind).items() if type(x) is MemberDescriptorType
            }
            with suppress(TypeError):  # it has no attributes of its own
                self._owners += [(path, value, slots)] * hasattr(value, "__slots__")
                self._owners.append((path, value, vars(value)))

    def _function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._bind(id(cell), name, partial(_contents, cell))
        if not _in_library(scope.get("__name__")):
            loaded, names = _names(code)
            self._names |= names
            for name in loaded:
                self._bind((id(scope), name), name, partial(scope.get, name, _ABSENT))
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            self._pending += [(f"a default of {function.__name__}", value) for value in defaults]


def find_bindings(roots: Iterable[tuple[str, object]]) -> dict[object, Binding]:
    """Everything that can be reached from some named values, under keys that are the same in another search."""
    return _Search().run(roots)


@final
class Bindings:
    """Some bindings, laid out so that seeing that none has changed runs no Python code."""

    def __init__(self, bindings: Iterable[Binding]) -> None:
        self._all = list(bindings)
        self._take()

    def _take(self) -> None:
        views, reads = ([x.read for x in self._all if x.whole is whole] for whole in (True, False))
        self._now = views, list(map(len, views)), reads, [*chain(*views), *map(call, reads)]

    def changed(self) -> str | None:
        """The path of a binding that has another value now, if there is one."""
        views, lengths, reads, values = self._now
        if all(map(is_, chain(*views, map(call, reads)), values)) and list(map(len, views)) == lengths:
            return None
        path = next((binding.path for binding in self._all if not binding.holds()), None)
        if path is None:  # only equal values have taken the place of the old
            self._take()
        return path
