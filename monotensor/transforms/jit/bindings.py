"""What a trace may have read besides its arguments and `State`: variables, attributes and the items of collections.

They are found by following names through the code of the function, and of whatever it can reach.
"""

import dis
import site
import sys
import sysconfig
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from operator import call, is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple, final

import numpy as np

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import Handle
from monotensor.tensors.module import Module
from monotensor.tensors.state import Param, State

_ABSENT = object()
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype)
_FIXED = sys.stdlib_module_names - {"__main__"} | {"monotensor", "numpy"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages())
_LARGEST_ARRAY = 1 << 16  # bytes up to which a NumPy array is compared at each call; a larger one only by identity
_BY_NAME = frozenset(("getattr", "vars", "__dict__", "attrgetter", "asdict"))  # code with these may read any attribute


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code reads, and every name that it has."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    loaded = frozenset(x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return loaded.union(*[pair[0] for pair in inner]), frozenset(code.co_names).union(*[pair[1] for pair in inner])


def _package(value: object) -> str:
    """That of a module, a class or a function."""
    name = vars(value).get("__name__") if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _own_attributes(value: object) -> dict[str, Any]:
    """Without running any of its code."""
    with suppress(AttributeError, TypeError):
        if type(scope := object.__getattribute__(value, "__dict__")) is dict:
            return scope
    return {}


@cache
def _is_library(module: str) -> bool:
    """Whether code is ours, Python's, or an installed package's that makes no use of ours. It is taken to stay."""
    if module.partition(".")[0] in _FIXED:
        return True
    scope = _own_attributes(sys.modules.get(module))
    named = [x for x in scope.values() if issubclass(type(x), ModuleType | type | FunctionType)]
    return str(scope.get("__file__")).startswith(_INSTALLED) and "monotensor" not in map(_package, named)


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
    """One thing that may change. `read` is a function that gives it or a copy of it, or a live view of items."""

    path: str
    how: Literal["value", "copy", "items"]
    read: Any
    value: Any

    def holds(self) -> bool:
        return _alike(self.value, tuple(self.read) if self.how == "items" else self.read())


class _Search:
    def __init__(self) -> None:
        self.found: dict[object, Binding] = {}
        self._seen: dict[int, object] = {}
        self._pending: list[tuple[str, object]] = []
        self._homes: set[str] = set()  # the packages of the functions that it starts from
        self._names: set[str] = {"forward", "__call__"}
        self._owners: list[tuple[str, Any, Mapping[str, Any]]] = []  # of which only the named attributes count

    def run(self, roots: Iterable[tuple[str, object]]) -> dict[object, Binding]:
        self._pending += roots
        self._homes = {_package(x) for _, x in self._pending if isinstance(x, FunctionType | MethodType)} - _FIXED
        while self._pending:
            while self._pending:
                path, value = self._pending.pop()
                if not isinstance(value, (*_ATOMS, Handle, Backend)) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(path, value)
            for path, owner, scope in self._owners:
                every = self._is_users(owner) and not self._names.isdisjoint(_BY_NAME)
                for name in [name for name in scope if every or name in self._names or self._is_hook(owner, name)]:
                    self._attribute(f"{path}.{name}", owner, scope, name)
        for path, owner, scope in self._owners:  # an instance may yet hide an attribute of its class
            for name in self._names.intersection(dir(type(owner))) if self._is_users(owner) else ():
                self._attribute(f"{path}.{name}", owner, scope, name)
        return self.found

    @staticmethod
    def _is_users(owner: object) -> bool:
        """Whether it is an instance of a class of the user's."""
        return not isinstance(owner, type) and not _is_library(type(owner).__module__)

    @staticmethod
    def _is_hook(owner: object, name: str) -> bool:
        """Whether Python calls this method without the code naming it."""
        return isinstance(owner, type) and name.startswith("__") and isinstance(vars(owner)[name], FunctionType)

    def _bind(self, key: object, path: str, read: Callable[[], object]) -> None:
        if key not in self.found:
            self.found[key] = Binding(path, "value", read, value := read())
            self._pending.append((path, value))

    def _attribute(self, path: str, owner: object, scope: Mapping[str, Any], name: str) -> None:
        slot = isinstance(scope.get(name), MemberDescriptorType) and not isinstance(owner, type)
        read = partial(getattr, owner) if slot else scope.get
        self._bind((id(owner), name), path, partial(read, name, _ABSENT))

    def _items(self, key: object, path: str, view: Collection[object]) -> None:
        self.found[key] = Binding(path, "items", view, tuple(view))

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
                    self.found[id(value)] = Binding(f"an element of {path}", "copy", value.tobytes, value.tobytes())
            case UserDict() | UserList():
                inside = [(path, value.data)]
            case dict():
                self._items((id(value), 0), f"a key of {path}", value.keys())
                self._items((id(value), 1), f"an item of {path}", value.values())
                inside = [(f"{path}[{key!r}]", item) for key, item in value.items()]
            case list() | set() | tuple() | deque():
                if not isinstance(value, tuple):
                    self._items(id(value), f"an item of {path}", value)
                inside = [(f"{path}[{at}]", item) for at, item in enumerate(value) if not isinstance(item, _ATOMS)]
            case ModuleType():
                if _package(value) not in _FIXED:
                    self._owners.append((path, value, _own_attributes(value)))
            case type():
                if not _is_library(str(value.__module__)):
                    self._owners.append((value.__name__, value, vars(value)))
                    inside = [(path, base) for base in value.__bases__]
            case _:
                inside = [(path, type(value)), *self._instance(path, value)]
        self._pending += inside

    def _instance(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        scope, ours = _own_attributes(value), _package(type(value)) == "monotensor"
        if "__wrapped__" in scope:  # the rest of a decorator of ours is its own business, such as a cache
            yield path, scope["__wrapped__"]
        if isinstance(value, Module) or (ours and "__wrapped__" not in scope):
            self._items(id(value), f"an attribute of {path}", scope.values())
            yield from ((f"{path}.{name}", item) for name, item in scope.items())
        elif not ours:
            classes = [vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind)]
            slots = {name: x for own in classes for name, x in own.items() if type(x) is MemberDescriptorType}
            self._owners += [(path, value, scope), (path, value, slots)]

    def _function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._bind(id(cell), name, partial(_contents, cell))
        module = str(scope.get("__name__"))
        if module.partition(".")[0] in self._homes or not _is_library(module):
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
        views, reads, copies = ([x.read for x in self._all if x.how == how] for how in ("items", "value", "copy"))
        values = [*chain(*views), *map(call, reads)]
        self._now = views, reads, values, copies, [*map(len, views), *map(call, copies)]

    def changed(self) -> str | None:
        """The path of a binding that has another value now, if there is one."""
        views, reads, values, copies, rest = self._now
        if [*map(len, views), *map(call, copies)] == rest and all(map(is_, chain(*views, map(call, reads)), values)):
            return None
        path = next((binding.path for binding in self._all if not binding.holds()), None)
        if path is None:  # only equal values have taken the place of the old
            self._take()
        return path
