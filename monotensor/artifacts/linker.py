"""Links object files and weights into a shared library, with the tools in the ziglang wheel."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from monotensor.artifacts.interface import ON_LOAD
from monotensor.artifacts.processor import BASELINE
from monotensor.codegen.plan import Plan
from monotensor.runtime.artifact import WEIGHTS
from monotensor.runtime.errors import BackendError

_WEIGHTS_FILE = "weights.bin"
_WEIGHTS_SOURCE = f"""\
.section .rodata.weights, "a"
.balign 4096
.globl {WEIGHTS}
.type {WEIGHTS}, @object
{WEIGHTS}:
.incbin "{_WEIGHTS_FILE}"
.byte 0
"""
_OPTIONS = (
    "-shared",
    "-Bsymbolic",  # two artifacts in one process each use their own kernels, weights and pool
    *("-z", "nodelete"),  # the pool's threads never end, so dlclose must leave their code in place
    *("-z", "now"),
    *("-z", "noexecstack"),
    f"--init={ON_LOAD}",
)


def require_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise BackendError(
            "writing an artifact needs a linker; install the export extra: pip install 'monotensor[export]'"
        )


def _zig(scratch: Path, *arguments: str) -> None:
    command = [sys.executable, "-P", "-m", "ziglang", *arguments]
    done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BackendError(f"zig {arguments[0]} failed with status {done.returncode}:\n{done.stderr.strip()}")


def write_weights(plan: Plan, scratch: Path) -> Path:
    """The weights as a file, where `link` finds it. One array is in memory at a time."""
    with (scratch / _WEIGHTS_FILE).open("wb") as file:
        for offset, array in plan.contents():
            file.seek(offset)
            file.write(array.tobytes())
        file.truncate(plan.weight_bytes)
    return scratch / _WEIGHTS_FILE


def link(objects: Sequence[bytes], scratch: Path, library: Path) -> None:
    files = {f"code{number}.o": code for number, code in enumerate(objects)}
    for file, data in (files | {"weights.s": _WEIGHTS_SOURCE.encode()}).items():
        (scratch / file).write_bytes(data)
    # Not `zig cc`, which would keep a copy of the weights in its cache.
    _zig(scratch, "clang", f"--target={BASELINE.triple}", "-c", "weights.s", "-o", "weights.o")
    _zig(scratch, "ld.lld", *_OPTIONS, f"--soname={library.name}", *files, "weights.o", "-o", str(library.absolute()))
