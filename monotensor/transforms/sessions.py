"""The sessions of a program that was compiled in this process, which Numba code can take and call."""

from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import BackendError
from monotensor.runtime.program import Program
from monotensor.runtime.session import Session

if TYPE_CHECKING:
    from monotensor.backends.ndarray.njit.sessions import Handle


class LocalSession(Session):
    def session(self) -> "LocalSession":
        """A new session that shares this one's code and weights, with the state that they start with."""
        return LocalSession(self._lanes.open(), self._adapter)

    @cached_property
    def njit(self) -> Any:
        """This function for use inside `@numba.njit` code; with several entry points, an object that has each.

        It takes `out=`, and `session=` for another state than this one's.
        """
        from monotensor.backends.ndarray.njit import as_njit

        entries = enumerate(self._lanes.open().manifest["entries"])
        functions = {entry["name"]: as_njit(self._handle, number) for number, entry in entries}
        return next(iter(functions.values())) if len(functions) == 1 else SimpleNamespace(**functions)

    @cached_property
    def _handle(self) -> "Handle":
        from monotensor.backends.ndarray.njit.sessions import Handle

        if not isinstance(program := self._lanes.open(), Program):
            raise BackendError("Numba cannot call a GPU program; specialise with backend='ndarray'")
        return Handle(program, self._lanes.state)

    @property
    def _numba_type_(self) -> Any:
        """Numba asks an argument for this."""
        self._lanes.open()
        return self._handle.type

    def close(self) -> None:
        super().close()
        vars(self).pop("_handle", None)
