"""The errors that users see, each ending with the line of their code that caused it."""

import os
import traceback

_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GO_BETWEENS = ("contextlib.py", "_ufunc_config.py", "<frozen ")  # such frames come between our own


def user_line() -> str:
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if not path.startswith(_OWN_CODE) and not os.path.basename(path).startswith(_GO_BETWEENS):
            return f"\n  at {path}:{line}"
    return ""


class Error(Exception):
    """The base of every error that this package raises on purpose."""

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = user_line() if location is None else location

    def __str__(self) -> str:
        return self.message + self.location


class ShapeError(Error, ValueError):
    """Ranks or sizes do not fit."""


class DTypeError(Error, TypeError):
    """An element type or kind does not fit."""


class BoundsError(Error, IndexError):
    """An index lies outside its axis."""


class BackendError(Error, RuntimeError):
    """A backend, target or session cannot do what was asked."""


class TraceError(Error, TypeError):
    """A function did something that cannot be recorded ahead of time."""


class FormatError(Error, ValueError):
    """A file is damaged, or is not what it should be."""


class OptionError(Error, ValueError):
    """An option has a value that it cannot take."""


class NaNError(Error, FloatingPointError):
    """An operation gave a NaN while `debug_nans` was on."""
