"""Decides which backend takes an operation: the innermost active transform, or else that of the operands."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from monotensor.runtime.errors import BackendError, TraceError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType
from monotensor.tensors.nans import WATCHED, checked
from monotensor.tensors.ops import AnyOp, Control, Type
from monotensor.tensors.selection import BackendLike, chosen_backend, get_backend
from monotensor.tensors.symbolic import Shape

if TYPE_CHECKING:
    from monotensor.tensors.module import Module
    from monotensor.tensors.state import State
    from monotensor.tensors.tensor import AnyTensor

T = TypeVar("T")


class Handle:
    """What a tensor holds. `Tensor` adds the functions as methods, so the functions know it by this base."""

    __slots__ = ("__weakref__", "backend", "dtype", "native", "shape")

    def __init__(self, native: Any, backend: Backend, shape: Shape, dtype: DType) -> None:
        self.native, self.backend, self.shape, self.dtype = native, backend, shape, dtype


class Transform(Backend):
    """A backend that stands in front of another, `base`, and perhaps inside an `outer` transform.

    While it is active it takes every operation, every new tensor, every `State` access and every call of a module.
    """

    differentiates = False
    assumes_mode = False  # whether its `training` is only a default, which nobody asked for

    def __init__(self, base: Backend, outer: Transform | None = None) -> None:
        super().__init__(base.float_dtype)
        self.base, self.outer, self.widest_float = base, outer, base.widest_float
        self.records: bool = outer is not None and outer.records  # whether its operations end in a graph

    def stack(self) -> Iterator[Transform]:
        """This transform and those around it, innermost first."""
        yield self
        yield from self.outer.stack() if self.outer else ()

    @property
    def training(self) -> bool | None:
        """The mode that all modules are in, or None to leave each its own."""
        return self.outer.training if self.outer else None

    def knows(self, x: AnyTensor) -> bool:
        """Whether Python can read the values of one of its tensors."""
        return False

    def peek(self, x: AnyTensor) -> NDArray[Any] | None:
        return None

    def pickled(self, x: AnyTensor) -> tuple[Any, ...]:
        raise TraceError("a tensor inside jit, grad or vmap cannot be pickled; return it from the function first")

    def call_planned(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """Call a function that is marked `planned`."""
        return function(*args, **kwargs)

    @abstractmethod
    def control(self, op: Control, operands: list[AnyTensor], types: list[Type], **attributes: Any) -> list[AnyTensor]:
        """Carry out a control-flow node, whose results have these types."""

    @abstractmethod
    def adopt(self, state: State, value: AnyTensor) -> None:
        """Take note of a `State` that is being made."""

    @abstractmethod
    def read(self, state: State) -> AnyTensor: ...

    @abstractmethod
    def write(self, state: State, value: AnyTensor) -> None: ...

    @abstractmethod
    def call_module(self, module: Module, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...


TRANSFORM: ContextVar[Transform | None] = ContextVar("transform", default=None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_known(x: AnyTensor) -> bool:
    """Whether Python can read a tensor's values."""
    return not isinstance(x.backend, Transform) or x.backend.knows(x)


def is_differentiating() -> bool:
    transform = TRANSFORM.get()
    return transform is not None and any(each.differentiates for each in transform.stack())


def backend_for_new(backend: BackendLike | None) -> Backend:
    return TRANSFORM.get() or get_backend(backend)


def backend_for(operands: Iterable[object]) -> Backend:
    """The backend for an operation on these operands, of which only the tensors have a say."""
    found: Backend | None = TRANSFORM.get()
    if found is not None:
        return found
    for x in operands:
        if not isinstance(x, Handle) or x.backend is found:
            continue
        if isinstance(x.backend, Transform):
            return x.backend
        if found is None:
            found = x.backend
        elif (x.backend.name, x.backend.device) != (found.name, found.device):
            if chosen_backend() is None:
                raise BackendError(f"the operands are on {found} and {x.backend}; move one with .to(backend)")
            return get_backend()
    return found or get_backend()


def run(op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
    """Check an operation once, above all backends, and have the right one carry it out."""
    backend = backend_for(operands)
    lifted = [x if x.backend is backend else backend.lift(x) for x in operands]
    op.infer(*lifted, **attributes)
    method: Callable[..., AnyTensor] = getattr(backend, op.name)
    return checked(op.name, method, *lifted, **attributes) if WATCHED.get() == "" else method(*lifted, **attributes)
