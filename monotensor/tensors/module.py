"""`Module`: an object whose attributes hold `State` and other modules."""

import reprlib
from collections.abc import Callable, Iterator
from itertools import groupby
from textwrap import indent
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, overload

from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.selection import BackendLike
from monotensor.tensors.state import Param, State

S = TypeVar("S", bound=State)
F = TypeVar("F", bound=Callable[..., Any], covariant=True)

if TYPE_CHECKING:

    class _HasForward(Protocol[F]):
        @property
        def forward(self) -> F: ...

    class _LikeForward(Protocol):
        """Gives `__call__` the type of `forward` whole: a `ParamSpec` would lose its type variables and overloads."""

        @overload
        def __get__(self, module: _HasForward[F], owner: object, /) -> F: ...
        @overload
        def __get__(self, module: object, owner: object, /) -> Callable[..., Any]: ...


def _children(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Module | dict):
        children: Any = (vars(value) if isinstance(value, Module) else value).items()
    else:
        children = enumerate(value) if isinstance(value, list | tuple) else ()
    return ((str(name), child) for name, child in children)


def members(root: object) -> Iterator[tuple[str, "Module | State"]]:
    """Each module and `State` reached through attributes, lists, tuples and dicts, under each of its dotted paths."""

    def walk(path: tuple[str, ...], value: object, parents: tuple[int, ...]) -> Iterator[tuple[str, Module | State]]:
        if id(value) in parents:
            return
        if isinstance(value, Module | State):
            yield ".".join(path), value
        for name, child in _children(value):
            yield from walk((*path, name), child, (*parents, id(value)))

    return walk((), root, ())


def _describe(value: object, parents: tuple[int, ...]) -> str:
    """A module or a collection of modules as a tree: plain values on its first line, and then a line for each part."""
    if id(value) in parents:
        return "..."
    if parents and type(value).__repr__ is not Module.__repr__ and not isinstance(value, list | tuple | dict):
        return repr(value)
    plain: list[str] = []
    parts: list[tuple[str, str]] = []
    for name, child in _children(value):
        if child is None or (isinstance(value, Module) and name.startswith("_") and not any(members(child))):
            continue
        if any(members(child)):
            parts.append((name, _describe(child, (*parents, id(value)))))
        elif name.isdigit():
            parts.append((name, _brief(child)))
        else:
            plain.append(f"{name}={_brief(child)}")
    parameters = {member for _, member in members(value) if isinstance(member, Param)}
    count = sum(int(parameter.stored.size) for parameter in parameters)
    head = type(value).__name__ + f"({', '.join(plain)})" * (isinstance(value, Module) or bool(plain))
    lines = [head + f"  # {count:,} parameter{'s' * (count != 1)}" * bool(parameters)]
    # Numbered neighbours that read the same, as the layers of a stack do, are shown once.
    for _, group in groupby(parts, lambda part: part[1] if part[0].isdigit() else part):
        (first, text), *rest = group
        if not text.startswith("Param(") or not _is_layer(value):
            lines.append(indent(f"{first}-{rest[-1][0]}, each: {text}" if rest else f"{first}: {text}", "  "))
    return "\n".join(lines)


def _is_layer(value: object) -> bool:
    """Whether it is one of our own layers, whose options tell the shapes of its parameters."""
    return type(value).__module__.startswith("monotensor.nn.")


def _brief(value: Any) -> str:
    if hasattr(value, "shape") and getattr(value, "ndim", 0) > 0:
        return f"{value.dtype}{list(value.shape)}"
    return value.__name__ if callable(value) and hasattr(value, "__name__") else reprlib.repr(value)


class Module:
    """The base of layers and models. Set attributes in `__init__`, and write `forward`."""

    _training = True

    if TYPE_CHECKING:
        __call__: _LikeForward
    else:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            forward = getattr(self, "forward", None)
            if forward is None:
                raise NotImplementedError(f"{type(self).__name__} has no forward method")
            transform = TRANSFORM.get()
            if transform is None:
                return forward(*args, **kwargs)
            return transform.call_module(self, forward, *args, **kwargs)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode, as it is at first."""
        transform = TRANSFORM.get()
        return self._training if transform is None or transform.training is None else transform.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    @overload
    def states(self) -> dict[str, State]: ...
    @overload
    def states(self, kind: type[S]) -> dict[str, S]: ...
    def states(self, kind: type[State] = State) -> dict[str, Any]:
        """Every `State` of this kind by dotted path. One that is tied appears once, under its first path."""
        paths: dict[State, str] = {}
        for path, member in members(self):
            if isinstance(member, kind):
                paths.setdefault(member, path)
        return {path: state for state, path in paths.items()}

    def parameters(self) -> dict[str, Param]:
        """The parameters that are not frozen. `states(Param)` gives all."""
        return {path: param for path, param in self.states(Param).items() if not param.frozen}

    def freeze(self, frozen: bool = True) -> Self:
        """Keep every parameter out of training. Running statistics go on changing unless the module is in `eval`."""
        for param in self.states(Param).values():
            param.frozen = frozen
        return self

    def unfreeze(self) -> Self:
        """Let every parameter be trained again."""
        return self.freeze(False)

    def to(self, backend: BackendLike, **options: Any) -> Self:
        """Move every `State` to a backend. Inside a transform, which has its own, nothing moves."""
        if TRANSFORM.get() is None:
            for state in self.states().values():
                state.stored = state.stored.to(backend, **options)
        return self

    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it in training mode, or with `False` in evaluation mode."""
        for _, member in members(self):
            if isinstance(member, Module):
                member._training = mode
        return self

    def eval(self) -> Self:
        """Put this module and all inside it in evaluation mode."""
        return self.train(False)

    def __repr__(self) -> str:
        return _describe(self, ())
