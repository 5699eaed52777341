"""Arrays on a device, and the checks that they are still waiting for."""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import status
from ..errors import BackendError, BoundsError
from .device import STORAGE, Device, Span
from .format import LOOP_CUT

_MOST_PENDING = 32  # checks that an array may wait for, before the host waits for them


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """WGSL has no bytes, halves or stored bools, so those take a word each."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.int32 if dtype.kind == "i" else np.uint32)


def _as_bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The integer type that holds a 16-bit float. Any other type stands for itself."""
    return np.dtype(np.uint16) if dtype.itemsize == 2 and dtype.kind != "i" else dtype


def stored_bytes(shape: Iterable[int], dtype: np.dtype[Any]) -> int:
    return math.prod(shape) * max(dtype.itemsize, 4)


def from_stored(data: NDArray[np.uint8], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return data.view(stored_dtype(dtype)).astype(_as_bits(dtype), copy=False).view(dtype).reshape(shape)


@final
class Memory:
    """A buffer that goes back to the pool when nothing refers to it."""

    __slots__ = ("buffer", "device")

    def __init__(self, device: Device, size: int, purpose: str, usage: str = STORAGE) -> None:
        self.device, self.buffer = device, device.take(size, purpose, usage)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and hasattr(self, "buffer"):  # at exit, the globals of this package may be gone
            self.device.pool.give(self.buffer)

    def write(self, array: NDArray[Any]) -> Self:
        self.device.write(self.buffer, np.asarray(array.view(_as_bits(array.dtype)), stored_dtype(array.dtype), "C"))
        return self


def raise_for(code: int, name: str) -> None:
    if code == LOOP_CUT:
        raise BackendError(
            f"{name} is too much work for one thread of Mesa's software driver, which ends loops after 65535 steps; "
            "use a real GPU, or backend='ndarray'"
        )
    if code != status.OK:
        raise BoundsError(f"an index, or attention's kv_length, is out of range in {name}")


@final
class Check:
    """The status of work that was submitted without waiting. Whatever is computed from its results carries it."""

    def __init__(self, memory: Memory, name: str) -> None:
        self.memory: Memory | None = memory
        self.name, self.code = name, status.OK


def read(device: Device, spans: list[Span], checks: Iterable[Check]) -> list[NDArray[np.uint8]]:
    """Some bytes, unless one of the checks has failed."""
    checks = list(checks)
    pending = [(check, memory) for check in checks if (memory := check.memory) is not None]
    found = device.submit(read=[*spans, *[(memory.buffer, 0, 4) for _, memory in pending]]) if spans or pending else []
    for (check, _), data in zip(pending, found[len(spans) :], strict=True):
        check.code, check.memory = int(data.view(np.uint32)[0]), None
    for check in checks:
        raise_for(check.code, check.name)
    return found[: len(spans)]


@final
class DeviceArray:
    """Elements in row-major order. They are never written again."""

    __slots__ = ("checks", "dtype", "memory", "shape")

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any], checks: tuple[Check, ...] = ()):
        self.memory, self.shape, self.dtype, self.checks = memory, shape, dtype, checks

    @staticmethod
    def of(device: Device, array: NDArray[Any]) -> "DeviceArray":
        memory = Memory(device, stored_bytes(array.shape, array.dtype), f"a tensor of shape {array.shape}")
        return DeviceArray(memory.write(array), array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        (data,) = read(self.memory.device, [(self.memory.buffer, 0, stored_bytes(self.shape, self.dtype))], self.checks)
        return np.asarray(from_stored(data, self.shape, self.dtype), dtype)


def inherited(device: Device, arrays: Iterable[object]) -> tuple[Check, ...]:
    """The checks of some inputs that are not known to have passed."""
    carried = (check for x in arrays if isinstance(x, DeviceArray) for check in x.checks)
    checks = tuple({check: None for check in carried if check.memory is not None or check.code})
    if len(checks) > _MOST_PENDING:
        read(device, [], checks)
        return ()
    return checks
