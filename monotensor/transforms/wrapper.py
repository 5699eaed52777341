"""What differentiation and batching share: each rewrites operations into others, for the backend below it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from numpy.typing import NDArray

from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, Transform, setting
from monotensor.tensors.module import Module
from monotensor.tensors.state import State
from monotensor.tensors.tensor import AnyTensor

T = TypeVar("T")


class Wrapper(Transform):
    """Only the tensors that it has something to add to are its own. The others stay those of `below`."""

    def __init__(self, below: Backend) -> None:
        outer = below if isinstance(below, Transform) else None
        super().__init__(outer.base if outer else below, outer)
        self.below = below

    def active(self) -> AbstractContextManager[None]:
        return setting(TRANSFORM, self)

    def suspended(self) -> AbstractContextManager[None]:
        return setting(TRANSFORM, self.outer)

    def lift(self, x: AnyTensor) -> AnyTensor:
        return x if x.backend is self else self.below.lift(x)

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        return self.below.from_numpy(array)

    def read_below(self, state: State) -> AnyTensor:
        return self.outer.read(state) if self.outer else state.stored

    def write_below(self, state: State, value: AnyTensor) -> None:
        with self.suspended():
            state.value = value

    def adopt_below(self, state: State, value: AnyTensor) -> None:
        state.stored = value
        if self.outer:
            self.outer.adopt(state, value)

    def call_module(self, module: Module, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.outer.call_module(module, forward, *args, **kwargs) if self.outer else forward(*args, **kwargs)
