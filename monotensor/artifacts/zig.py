"""Runs the tools in the ziglang wheel: an assembler, linkers for every format, and an archiver."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from monotensor.runtime.errors import BackendError


def require_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise BackendError(
            "writing an artifact needs a linker; install the export extra: pip install 'monotensor[export]'"
        )


def zig(folder: Path | None, *arguments: str) -> str:
    """What a tool prints when it is run in a folder."""
    require_linker()
    command = [sys.executable, "-P", "-m", "ziglang", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BackendError(f"zig {arguments[0]} failed with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout
