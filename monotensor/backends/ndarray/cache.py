"""The compile cache: object files and tuned choices on disk, by a hash of what they came from. Losing it costs time."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs

from monotensor.codegen.cpu.llvm.toolchain import object_code
from monotensor.codegen.target import Target
from monotensor.runtime.files import write_atomically

_LARGEST = 512 << 20  # bytes, beyond which the entries that were used least recently go
_SUFFIX = ".object"


def folder() -> Path:
    return Path(os.environ.get("MONOTENSOR_CACHE") or platformdirs.user_cache_dir("monotensor"))


@cache
def _generator() -> bytes:
    """A hash of the code that generates code."""
    package = Path(__file__).parents[2]
    sources = sorted(path for part in ("codegen", "runtime", "tensors") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *[path.read_bytes() for path in sources]])).digest()


def cached_object(key: str, target: Target, render: Callable[[], str]) -> tuple[bytes, bool]:
    """The object file for the LLVM IR that `render` gives, and whether it came from the cache."""
    return cached(f"{target!r}\n{key}", lambda: object_code(render(), target))


def cached(key: str, make: Callable[[], bytes]) -> tuple[bytes, bool]:
    name = hashlib.sha256(_generator() + key.encode(errors="backslashreplace")).hexdigest()
    path = folder() / (name + _SUFFIX)

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()  # with the name, so that another entry's file fails too

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == checksum(stored[32:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[32:], True
    code = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, checksum(code) + code)
        if name.startswith("00"):  # listing the folder is slow, so one write in 256 does it
            trim(path.parent)
    return code, False


def trim(cache_folder: Path, largest: int = _LARGEST) -> None:
    entries = [(path.stat(), path) for path in cache_folder.glob("[0-9a-f]" * 64 + _SUFFIX)]
    kept = 0
    for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += stat.st_size
        if kept > largest:
            path.unlink(missing_ok=True)
