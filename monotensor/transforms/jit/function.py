"""`Jitted`: finds the version of a function that fits a call, or makes one."""

import functools
import inspect
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, final, overload

from numpy.typing import NDArray

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.runtime.session import Session
from monotensor.runtime.signature import as_array
from monotensor.runtime.trees import leaves_like, put_together
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, backend_for
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.functions.operands import as_tensor, is_tensor
from monotensor.tensors.module import Module
from monotensor.tensors.nans import WATCHED
from monotensor.tensors.selection import get_backend
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Dim, Shape
from monotensor.transforms.arguments import find_arguments
from monotensor.transforms.jit.calls import Call
from monotensor.transforms.jit.version import Version

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

MOST_VERSIONS = 32  # of one function; the one that was used least recently goes
_MOST_SHAPES = 4096  # that are remembered to fit a version
_SIZES_BEFORE_SYMBOLIC = 3  # so that a last, shorter batch gets a program of its own, which is a little quicker
_THAWS = 2  # after which nothing is frozen any more


class CacheInfo(NamedTuple):
    compiles: int
    versions: int
    reasons: tuple[str, ...]  # for the latest compiles


@dataclass
class _Family:
    """The versions for calls with one key, and what was learnt from tracing them."""

    versions: list[Version] = field(default_factory=list)
    seen: dict[tuple[int, int], set[Any]] = field(default_factory=dict)  # the sizes of each axis of each argument
    symbolic: bool = True

    def widened(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes with a run-time size for each axis that keeps changing. 0 and 1 broadcast, so they stay."""

        def size_for(place: tuple[int, int], size: Any) -> Any:
            seen = self.seen.setdefault(place, set())
            seen |= {size} if len(seen) < _SIZES_BEFORE_SYMBOLIC else set()
            varies = self.symbolic and len(seen) >= _SIZES_BEFORE_SYMBOLIC and size > 1
            return Dim("argument{}.{}".format(*place), min=2) if varies else size

        return [tuple(size_for((at, axis), n) for axis, n in enumerate(shape)) for at, shape in enumerate(shapes)]


@final
class Jitted(Generic[P, R]):
    """What `mt.jit` gives. `cache_info()` says how often it was compiled, and why."""

    def __init__(self, function: Callable[P, R], specs: Sequence[Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise DTypeError(f"jit needs a function or an instance of a Module, not {function!r}")
        if isinstance(function, Session):
            raise DTypeError("this function is already specialised; call it, or give jit the one that it was made from")
        self.__wrapped__, self._specs = function, specs
        functools.update_wrapper(self, function, updated=())
        self._lock = threading.RLock()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Let go of every compiled version."""
        with self._lock:
            self._families: dict[object, _Family] = {}
            self._fitting: dict[object, list[Version]] = {}  # by key and shapes, the latest first
            self._used: dict[Version, object] = {}  # with its key, from the least recently used
            self._live: set[State] = set()
            self._compiles = self._thaws = 0
            self._reasons: deque[str] = deque(maxlen=MOST_VERSIONS)

    def cache_info(self) -> CacheInfo:
        """How often it has compiled, how many versions it keeps, and the reasons for the latest compiles."""
        return CacheInfo(self._compiles, len(self._used), tuple(self._reasons))

    @overload
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, first: NDArray[Any], /, *args: NDArray[Any] | float, **kwargs: NDArray[Any] | float) -> R: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        call = self._checked(args, kwargs) if self._specs and TRANSFORM.get() is None else Call(args, kwargs)
        if TRANSFORM.get() is not None or WATCHED.get() is not None:
            given, named = call.rebuilt(map(as_tensor, call.arrays), call.numbers)
            return self.__wrapped__(*given, **named)
        key = call.key if any(map(is_tensor, call.arrays)) else (get_backend(), *call.key)
        with self._lock:
            version, numbers = self._find(key, call)
        result: R = version.run(call, numbers)
        return result

    def _find(self, key: object, call: Call) -> tuple[Version, list[Any]]:
        fitting = self._fitting.get((key, call.shapes))
        if fitting is None:
            if len(self._fitting) >= _MOST_SHAPES:
                self._fitting.clear()
            versions = self._families[key].versions if key in self._families else []
            fitting = self._fitting[key, call.shapes] = [x for x in versions if x.sizes(call.shapes) is not None]
        reason = None
        for version in fitting:
            if (path := version.bindings.changed()) is not None:
                reason = reason or f"{path} changed"
            elif version.frozen and (thawed := version.thawed()):
                self._live.update(thawed)
                self._thaws += 1
                self._drop(version)
                reason = "a State that was only read, and so was frozen, changed; from now on it is read at each call"
                break
            elif version.moved():
                reason = reason or "a State moved to another backend"
            elif (numbers := version.tape.play(call.numbers)) is None:
                reason = reason or f"a number that is used as a size or in a branch changed, among {call.numbers}"
            else:
                self._used[version] = self._used.pop(version)
                if version is not fitting[0]:
                    fitting.remove(version)
                    fitting.insert(0, version)
                return version, numbers
        if reason is None and key in self._families:
            reason = f"the shapes {', '.join(map(str, call.shapes))} are new"
        new = (
            "an argument has a new dtype, rank, backend or structure, or is another object" if self._compiles else None
        )
        version = self._add(key, call, reason or new or "the first call")
        return version, version.tape.play(call.numbers) or []

    def _add(self, key: object, call: Call, reason: str) -> Version:
        family = self._families.get(key) or _Family()
        version = self._trace(family, call, backend_for(call.arrays))
        if (home := version.home(call)) is not version.backend:
            version = self._trace(family, call, home)
        version.compile()
        self._families[key] = family
        family.versions.insert(0, version)
        self._used[version] = key
        self._fitting.clear()
        if len(self._used) > MOST_VERSIONS:
            self._drop(next(iter(self._used)))
        self._compiles += 1
        self._reasons.append(reason)
        if self._compiles == MOST_VERSIONS + 1:
            advice = "Pass what changes as a tensor argument, or keep it in an mt.State"
            warnings.warn(f"{self} was compiled {self._compiles} times, last because {reason}. {advice}", stacklevel=4)
        return version

    def _drop(self, version: Version) -> None:
        key = self._used.pop(version)
        self._families[key].versions.remove(version)
        if not self._families[key].versions:
            del self._families[key]
        self._fitting.clear()

    def _trace(self, family: _Family, call: Call, backend: Backend) -> Version:
        """The most general trace that succeeds. The last is the one that eager code would have made, errors and all."""

        def attempt(shapes: Sequence[Shape], live_numbers: bool) -> Version:
            return Version(self.__wrapped__, call, shapes, backend, live_numbers, self._freezes)

        stated = self._stated_shapes()
        exact = [*stated, *call.shapes[len(stated) :]]
        wide = [*stated, *family.widened(call.shapes)[len(stated) :]]
        if repr(wide) != repr(exact):
            with suppress(Exception):
                if (general := attempt(wide, True)).sizes(call.shapes) is not None:
                    return general
            family.symbolic = False
        version = None
        if call.numbers:
            with suppress(Exception):
                version = attempt(exact, True)
        version = version or attempt(exact, False)
        if version.sizes(call.shapes) is None:
            raise ShapeError(f"the shapes {call.shapes} do not fit the specs {tuple(stated)}, or the function")
        return version

    def _freezes(self, state: State) -> bool:
        """Weights are worth packing once. A scalar, such as a learning rate, is there to be changed."""
        weight = state.stored.ndim > 0 and kind_of(state.stored.dtype) is Float
        return weight and state.stored.backend.compiles and state not in self._live and self._thaws < _THAWS

    @functools.cached_property
    def _stated(self) -> Any:
        function = self.__wrapped__
        body = getattr(function, "forward", function) if isinstance(function, Module) else function
        return inspect.signature(body), find_arguments(body, self._specs, get_backend(), annotations=False)

    def _stated_shapes(self) -> list[Shape]:
        return [spec.shape for spec in self._stated[1].specs.values()] if self._specs else []

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call with the arguments that have specs first, as arrays or tensors of their dtypes and ranks."""
        signature, stated = self._stated
        if len(args) < len(stated.parameters):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        trees = stated.parameters.items()
        leaves = [
            leaf for (name, tree), value in zip(trees, args, strict=False) for leaf in leaves_like(tree, value, name)
        ]
        for at, (name, spec) in enumerate(stated.specs.items()):
            if not is_tensor(leaves[at]):
                leaves[at] = as_array(leaves[at], {"name": name, "dtype": spec.dtype.name, "shape": []})
            if leaves[at].dtype != spec.dtype:
                raise DTypeError(f"{name} must be {spec.dtype}, not {leaves[at].dtype}; convert it with .astype()")
            if leaves[at].ndim != len(spec.shape):
                raise ShapeError(f"{name} must have shape {spec.shape}, not {leaves[at].shape}")
        supply = iter(leaves)
        return Call((*[put_together(tree, supply) for _, tree in trees], *args[len(trees) :]), kwargs)

    @overload
    def __get__(self, owner: None, kind: type) -> Self: ...
    @overload
    def __get__(self: "Jitted[Concatenate[Any, Q], R]", owner: object, kind: type) -> Callable[Q, R]: ...
    def __get__(self, owner: object, kind: type) -> Any:
        """As a method, it has the instance as an argument."""
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> Any:
        decorated = getattr(sys.modules.get(self.__module__), getattr(self, "__qualname__", ""), None) is self
        return self.__qualname__ if decorated else (Jitted, (self.__wrapped__, self._specs))  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"jit({getattr(self, '__qualname__', type(self.__wrapped__).__name__)})"


def jit(fn: Callable[P, R], *specs: Any) -> Jitted[P, R]:
    """Compile a function or a module at its first call. It reads and writes `State` as eager code does.

    Specs describe the leading arguments. Without them, an axis that keeps changing size becomes symbolic where it can.
    """
    return Jitted(fn, specs)
