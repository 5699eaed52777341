"""The buffer pool. Work runs in the order of its submission, so a buffer may be taken again as soon as it is given."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_SMALLEST = 256
_IDLE_BYTES = 256 << 20  # that are kept, or as many as are in use if that is more
_IDLE_BUFFERS = 4096


@dataclass(frozen=True, eq=False)
class Buffer:
    handle: Any
    size: int
    usage: str
    serial: int = field(default_factory=itertools.count().__next__)  # unlike an address, never used again


class Pool:
    """Sizes are rounded up by at most a quarter, so that buffers fit again. The longest idle are destroyed first."""

    def __init__(
        self, create: Callable[[int, str], Any], destroy: Callable[[Buffer], None], wait: Callable[[], None]
    ) -> None:
        self._create, self._destroy, self._wait = create, destroy, wait
        self.used_bytes = self.idle_bytes = 0
        self._stacks: dict[tuple[int, str], list[Buffer]] = {}
        self._idle: dict[Buffer, None] = {}
        self._used: set[Buffer] = set()  # or a collection could release one just as its owner gives it back
        self._given: deque[Buffer] = deque()
        self._lock = threading.Lock()

    def take(self, size: int, usage: str, largest: int) -> Buffer:
        unit = max(1 << max(size.bit_length() - 3, 0), _SMALLEST)
        size = min(max(-(-size // unit), 1) * unit, largest)
        with self._lock:
            self._tidy()
            if stack := self._stacks.get((size, usage)):
                del self._idle[buffer := stack.pop()]
                self.idle_bytes -= size
            else:
                try:
                    buffer = Buffer(self._create(size, usage), size, usage)
                except MemoryError:
                    self._trim(0)
                    self._wait()  # a destroyed buffer keeps its memory until the work that uses it is done
                    buffer = Buffer(self._create(size, usage), size, usage)
            self._used.add(buffer)
            self.used_bytes += size
            return buffer

    def give(self, buffer: Buffer) -> None:
        """This may run in a collection, on a thread that holds the lock; then the next call does the rest."""
        self._given.append(buffer)
        if self._lock.acquire(blocking=False):
            try:
                self._tidy()
            finally:
                self._lock.release()

    def _tidy(self) -> None:
        while self._given:
            buffer = self._given.popleft()
            self._stacks.setdefault((buffer.size, buffer.usage), []).append(buffer)
            self._used.remove(buffer)
            self._idle[buffer] = None
            self.used_bytes, self.idle_bytes = self.used_bytes - buffer.size, self.idle_bytes + buffer.size
        self._trim(max(_IDLE_BYTES, self.used_bytes))

    def _trim(self, most: int) -> None:
        while self.idle_bytes > most or len(self._idle) > _IDLE_BUFFERS:
            del self._idle[buffer := next(iter(self._idle))]
            self._stacks[buffer.size, buffer.usage].remove(buffer)
            self.idle_bytes -= buffer.size
            self._destroy(buffer)
