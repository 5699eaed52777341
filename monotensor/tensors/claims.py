"""Which `State` the calls that are under way are overwriting. Other threads wait, so that they see all or nothing."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")

CLAIMS: dict[int, frozenset[Hashable]] = {}  # by thread
_changed = threading.Condition()


def _is_free(states: frozenset[Hashable]) -> bool:
    return all(thread == threading.get_ident() or states.isdisjoint(held) for thread, held in CLAIMS.items())


def claim(states: frozenset[Hashable]) -> None:
    with _changed:
        while CLAIMS and not _is_free(states):
            _changed.wait()
        CLAIMS[threading.get_ident()] = states


def release() -> None:
    with _changed:
        CLAIMS.pop(threading.get_ident(), None)
        _changed.notify_all()


def wait_for(read: Callable[[], T], state: Hashable) -> T:
    """Read a `State` while no other thread is writing it."""
    with _changed:
        _changed.wait_for(lambda: _is_free(frozenset((state,))))
        return read()


def _forget() -> None:
    """After a fork, the other threads are gone."""
    global _changed
    _changed = threading.Condition()
    CLAIMS.clear()


os.register_at_fork(after_in_child=_forget)
