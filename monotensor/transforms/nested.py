"""What the transforms take: functions, `State`, and nested tuples, named tuples, lists and dicts of tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import update_wrapper
from inspect import Signature, signature
from typing import Any, TypeAlias, TypeVar

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.control import Tensors
from monotensor.tensors.functions.operands import as_tensor, cast
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.state import State

F = TypeVar("F", bound=Callable[..., Any])
States: TypeAlias = Mapping[str, State] | Sequence[State] | State | Module


class _Leaf:
    def __repr__(self) -> str:
        return "tensor"


_LEAF = _Leaf()


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same structure with each leaf changed. A named tuple keeps its type."""
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return None if value is None else change(value)
    items = [mapped(item, change) for item in value]
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)


def _gather(outline: Any, value: Any, leaves: Tensors) -> bool:
    """Append a value's leaves in the outline's order. False if it has another structure; a list may be a tuple."""
    if isinstance(outline, dict):
        alike = isinstance(value, dict) and value.keys() == outline.keys()
        return alike and all(_gather(item, value[key], leaves) for key, item in outline.items())
    if isinstance(outline, tuple | list):
        alike = isinstance(value, tuple | list) and len(value) == len(outline)
        return alike and all(_gather(*pair, leaves) for pair in zip(outline, value, strict=True))
    if outline is None or value is None or isinstance(value, dict | tuple | list):
        return outline is value
    leaves.append(as_tensor(value))
    return True


class Nested:
    """A structure, which the first value that it meets sets, and every later one must have."""

    def __init__(self, name: str) -> None:
        self._name, self._outlines = name, list[Any]()

    def flatten(self, value: Any) -> Tensors:
        self._outlines = self._outlines or [mapped(value, lambda _: _LEAF)]
        leaves: Tensors = []
        if not _gather(self._outlines[0], value, leaves):
            found = mapped(value, lambda _: _LEAF)
            raise DTypeError(f"{self._name} must have one structure, not {self._outlines[0]} and {found}")
        return leaves

    def flatten_like(self, value: Any, models: Tensors) -> Tensors:
        """The leaves of a value, which must have the shapes of some others, and are given their dtypes."""
        leaves = self.flatten(value)
        for x, model in zip(leaves, models, strict=True):
            fits = (require(a == b, self._name) for a, b in zip(x.shape, model.shape, strict=True))
            if x.ndim != model.ndim or not all(fits):
                raise ShapeError(f"{self._name} must have one shape, not {model.shape} and {x.shape}")
        return [cast(x, model.dtype) for x, model in zip(leaves, models, strict=True)]

    def rebuild(self, leaves: Tensors) -> Any:
        supply = iter(leaves)
        return mapped(self._outlines[0], lambda _: next(supply))


def check_functions(name: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise DTypeError(f"{name} needs functions, not a {type(function).__name__}; wrap it in a lambda")


def in_place_of(fn: Callable[..., Any], same_arguments: bool = True) -> Callable[[F], F]:
    """Give a transformed function the name and the parameters of `fn`, but no annotation that is no longer true."""

    def decorate(transformed: F) -> F:
        update_wrapper(transformed, fn, assigned=("__name__", "__qualname__"), updated=())
        if transformed.__name__ != "<lambda>":  # which has no annotations, and is often made anew for each step
            with suppress(ValueError):  # a builtin may have no signature
                own = signature(getattr(fn, "forward", fn) if isinstance(fn, Module) else fn)
                parameters = [x if same_arguments else x.replace(annotation=x.empty) for x in own.parameters.values()]
                vars(transformed)["__signature__"] = Signature(parameters)
        return transformed

    return decorate


def list_states(name: str, states: Any) -> list[State]:
    found = list(states.values()) if isinstance(states, Mapping) else states
    found = list(found) if isinstance(found, list | tuple) else [found]
    for state in found:
        if not isinstance(state, State):
            raise DTypeError(
                f"{name} takes a dict of State, such as model.parameters(), but found a {type(state).__name__}"
            )
    return found
