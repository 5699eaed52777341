"""What the command prints: each stage with its time, and errors without our own frames."""

import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.status import Status
from rich.text import Text

from monotensor.runtime.errors import Error

_NOT_THE_USERS = {"monotensor", "llvmlite", "numpy", "rich", "safetensors", *sys.stdlib_module_names}


class UsageError(Error):
    """The command was asked for something that it cannot do."""


class Report:
    """On a terminal, the running stage has a spinner. Elsewhere there is only a line for each that has ended."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._running: tuple[str, float, Status] | None = None

    def stage(self, title: str) -> None:
        self.end_stage()
        spinner = self._console.status(Text(title))
        self._running = title, time.perf_counter(), spinner
        if self._console.is_terminal:
            spinner.start()

    def end_stage(self, succeeded: bool = True) -> None:
        if self._running is not None:
            (title, start, spinner), self._running = self._running, None
            spinner.stop()
            if succeeded:
                self._console.print(Text.assemble(f"{title:<44}", (f"{time.perf_counter() - start:6.2f} s", "dim")))

    def say(self, text: str) -> None:
        self.end_stage()
        self._console.print(text)

    def fail(self, text: str) -> None:
        self.end_stage(succeeded=False)
        self._console.print(Text.assemble(("error: ", "bold red"), text))


def _explain(error: Exception) -> str | None:
    """The message for a user's error, or None for a fault of ours, which deserves its traceback."""
    frames = traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
    )
    if isinstance(error, Error):
        return error.message + "".join(f"\n  at {frame.filename}:{frame.lineno}" for frame in frames[-1:])
    summary = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg}\n  at {error.filename}:{error.lineno}"
    if frames and not isinstance(error, OSError):
        return "\n".join([summary, "".join(traceback.format_list(frames)).rstrip()])
    return summary if isinstance(error, OSError | MemoryError | NotImplementedError) else None


@contextmanager
def reporting() -> Iterator[Report]:
    report = Report()
    try:
        yield report
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        report.fail(message)
        raise typer.Exit(1) from None
    finally:
        report.end_stage(succeeded=False)
