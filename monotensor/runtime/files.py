"""Writes a file so that readers see all of it or none of it."""

import os
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` in one step. After a failure or a crash, the old file is as it was."""
    # The name is short because the target's may already be as long as the file system allows.
    draft = Path(path).parent / f".monotensor-{os.urandom(8).hex()}.tmp"
    file = draft.open("xb")  # exclusive, so that the file removed below is always ours
    try:
        with file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
