"""What `fit` has to do with the terminal: the progress bar, and Ctrl-C."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import final

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event, so that a step is never left half done. A second one raises as usual."""
    asked = threading.Event()
    ours = threading.current_thread() is threading.main_thread()
    if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield asked
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        asked.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def in_words(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in scores.items())


@final
class Display:
    """A line for each epoch on standard error, and on a terminal a bar below them."""

    def __init__(self, shown: bool) -> None:
        self._console = console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        title, loss = TextColumn("{task.description}"), TextColumn("{task.fields[loss]}")
        columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), loss
        hidden = not (shown and (console.is_terminal or console.is_jupyter))
        self.bar = Progress(
            *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False, disable=hidden
        )
        self._task = self.bar.add_task("", visible=False)

    def say(self, text: str) -> None:
        self._console.print(text)

    def start(self, title: str, done: int, total: int | None) -> None:
        self.bar.remove_task(self._task)
        self._task = self.bar.add_task(title, completed=done, total=total, loss="")

    def advance(self, loss: float) -> None:
        self.bar.update(self._task, advance=1, loss=in_words({"loss": loss}))
