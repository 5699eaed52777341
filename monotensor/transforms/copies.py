"""The programs that this process has lately unpickled, so that a worker compiles each once however often it arrives."""

import os
import threading
from collections.abc import Callable
from typing import TypeAlias, final

from monotensor.backends.ndarray.build import NativeBuild
from monotensor.backends.wgpu.build import GpuBuild

Build: TypeAlias = NativeBuild | GpuBuild

_KEPT = 8  # they hold their weights, so those that came least recently go


@final
class Arrivals:
    def __init__(self) -> None:
        self._builds: dict[str, Build] = {}
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):  # a thread that is compiling does not live on in the child
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def get(self, token: str, make: Callable[[], Build]) -> Build:
        with self._lock:
            known = self._builds.pop(token, None)
            build = self._builds[token] = known or make()
            for old in list(self._builds)[:-_KEPT]:
                self._builds.pop(old, None)
            return build

    def forget(self, token: str) -> None:
        self._builds.pop(token, None)


ARRIVED = Arrivals()
