"""A program that is loaded into this process: its code, its weights, and the ways into them."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]
from numpy.typing import NDArray

from . import abi, status
from .errors import BackendError
from .memory import allocate
from .runnable import Builtin, Runnable, shown_sizes
from .signature import Array, Manifest, dtype_named, state_views

_METH_FASTCALL = 0x80
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object
_NAME = ctypes.create_string_buffer(b"call")


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


@cache
def _interpreter() -> dict[str, int]:
    """The words of a context that are the same for the whole process."""
    if object.__basicsize__ != 2 * ctypes.sizeof(_POINTER):
        raise BackendError("compiled programs need the standard build of CPython, not a free-threaded or tracing one")
    table = _python("PyCapsule_GetPointer", ctypes.POINTER(_POINTER), _OBJECT, _POINTER)(
        _multiarray_umath._ARRAY_API, None
    )
    words = {name: ctypes.cast(ctypes.pythonapi[name], _POINTER).value or 0 for name in abi.PYTHON_API}
    words |= {name: table[place] for name, place in abi.NUMPY_API.items()}
    return words | {"None": id(None), "ndarray": id(np.ndarray)}


class Program(Runnable):
    """Native code and its weights. `address` finds a symbol, and keeps the code loaded."""

    def __init__(
        self, manifest: Manifest, address: Callable[[str], int], weights: NDArray[np.uint8], pool_run: int, threads: int
    ) -> None:
        self.manifest, self.weights, self._address = manifest, weights, address
        self.pool = np.array([pool_run, threads], np.uintp)

    @property
    def pool_address(self) -> int:
        """What an entry point takes as its pool: null, if the program was loaded without one."""
        return self.pool.ctypes.data if self.pool[0] else 0

    def address(self, role: str, entry: int) -> int:
        return self._address(abi.symbol("", role, entry))

    def measure(self, entry: int, sizes: dict[str, int]) -> tuple[int, list[tuple[int, ...]]]:
        signature = self.manifest["entries"][entry]
        given = np.array([sizes[name] for name in signature["sizes"]], np.intp)
        result = np.zeros(1 + sum(len(output["shape"]) for output in signature["outputs"]), np.intp)
        measure = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER)(self.address("measure", entry))
        code = measure(given.ctypes.data, result.ctypes.data)
        if code == status.TOO_LARGE:
            raise MemoryError(f"{signature['name']} needs more memory than can be addressed, with {shown_sizes(sizes)}")
        if code != status.OK:
            raise self.broken_guard(entry, code - status.FIRST_GUARD, sizes)
        numbers = iter(result.tolist())
        return next(numbers), [tuple(next(numbers) for _ in output["shape"]) for output in signature["outputs"]]

    def new_state(self) -> NDArray[np.uint8]:
        state = allocate(self.manifest["state_bytes"], "a session's state")
        self.reset(state)
        return state

    def reset(self, state: NDArray[np.uint8]) -> None:
        start, size = self.manifest["initial_offset"], self.manifest["initial_bytes"]
        state[:size], state[size:] = self.weights[start : start + size], 0

    def read_state(self, state: NDArray[np.uint8]) -> dict[str, Array]:
        return {name: view.copy() for name, view in state_views(self.manifest, state).items()}

    def write_state(self, state: NDArray[np.uint8], arrays: dict[str, Array]) -> None:
        views = state_views(self.manifest, state)
        for name, array in arrays.items():
            views[name][...] = array

    def lane(self, state: NDArray[np.uint8]) -> "Lane":
        return Lane(self, state)


class Lane:
    """A workspace, and a builtin for each entry point that uses it."""

    def __init__(self, program: Program, state: NDArray[np.uint8]) -> None:
        self.program, self._state, self._workspace = program, state, allocate(0, "the workspace")
        words = {
            "weights": program.weights.ctypes.data,
            "state": state.ctypes.data,
            "pool": program.pool_address,
        } | _interpreter()
        for signature in program.manifest["entries"]:
            words |= {x["dtype"]: id(dtype_named(x["dtype"])) for x in (*signature["inputs"], *signature["outputs"])}
        words["uint8"] = id(np.dtype(np.uint8))  # of the block that a large result lies in
        entries = range(len(program.manifest["entries"]))
        # Each builtin keeps this array alive, and so its own PyMethodDef, which follows the context in it.
        methods = [(ctypes.addressof(_NAME), program.address("call", entry), _METH_FASTCALL, 0) for entry in entries]
        self._context = np.array([*(words.get(name, 0) for name in abi.CONTEXT), *np.ravel(methods)], np.uintp)
        new = _python("PyCFunction_NewEx", _OBJECT, _POINTER, _OBJECT, _POINTER)
        starts = [self._context[len(abi.CONTEXT) + 4 * entry :].ctypes.data for entry in entries]
        self.calls: Sequence[Builtin] = [new(start, self._context, None) for start in starts]

    def reserve(self, size: int) -> None:
        if size > self._workspace.size:
            at = abi.CONTEXT.index("workspace")
            # The old one goes first. Growing in steps keeps a sequence that gets longer from allocating at each call.
            size, self._context[at + 1] = max(size, self._workspace.size * 5 // 4), 0
            self._workspace = allocate(0, "the workspace")
            self._workspace = allocate(size, "the workspace")
            self._context[at : at + 2] = self._workspace.ctypes.data, size
