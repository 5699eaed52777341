"""What a session needs of a program, whether that runs on this CPU or on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from .errors import ShapeError
from .signature import Array, Manifest

# From the inputs, and the outputs if the caller has any, to the results; or to a status, or a reason in `abi`.
Builtin: TypeAlias = Callable[[tuple[Any, ...], tuple[Any, ...] | None], Any]


class AnyLane(Protocol):
    """What one call at a time needs for itself, with a way into each entry point."""

    @property
    def program(self) -> "Runnable": ...
    @property
    def calls(self) -> Sequence[Builtin]: ...
    def reserve(self, size: int) -> None: ...


class Runnable(ABC):
    """Code and weights, which every session shares. Only the program knows the form of a session's state."""

    manifest: Manifest

    @abstractmethod
    def measure(self, entry: int, sizes: dict[str, int]) -> tuple[int, list[tuple[int, ...]]]:
        """The workspace's bytes and the outputs' shapes for some sizes, which must meet the guards."""

    @abstractmethod
    def new_state(self) -> Any: ...

    @abstractmethod
    def reset(self, state: Any) -> None: ...

    @abstractmethod
    def read_state(self, state: Any) -> dict[str, Array]: ...

    @abstractmethod
    def write_state(self, state: Any, arrays: dict[str, Array]) -> None: ...

    @abstractmethod
    def lane(self, state: Any) -> AnyLane: ...

    def broken_guard(self, entry: int, guard: int, sizes: dict[str, int]) -> ShapeError:
        signature = self.manifest["entries"][entry]
        return ShapeError(f"{signature['name']} needs {signature['guards'][guard]}, but {shown_sizes(sizes)}")


def shown_sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items()) or "its shapes"
