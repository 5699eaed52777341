"""`Module`: an object whose attributes hold `State` and other modules."""

from collections.abc import Callable, Iterator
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


def members(root: object) -> Iterator[tuple[str, "Module | State"]]:
    """Each module and `State` reached through attributes, lists, tuples and dicts, under each of its dotted paths."""

    def walk(path: tuple[str, ...], value: object, parents: tuple[int, ...]) -> Iterator[tuple[str, Module | State]]:
        if id(value) in parents:
            return
        if isinstance(value, Module | State):
            yield ".".join(path), value
        if isinstance(value, Module):
            children: Any = vars(value).items()
        elif isinstance(value, dict):
            children = value.items()
        else:
            children = enumerate(value) if isinstance(value, list | tuple) else ()
        for name, child in children:
            yield from walk((*path, str(name)), child, (*parents, id(value)))

    return walk((), root, ())


class Module:
    """The base of layers and models. Set attributes in `__init__`, and write `forward`."""

    _training = True

    if TYPE_CHECKING:
        __call__: _LikeForward
    else:

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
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
        return self.states(Param)

    def to(self, backend: BackendLike) -> Self:
        """Move every `State` to a backend."""
        for state in self.states().values():
            state.stored = state.stored.to(backend)
        return self

    def train(self, mode: bool = True) -> Self:
        for _, member in members(self):
            if isinstance(member, Module):
                member._training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)
