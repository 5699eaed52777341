"""Puts a built package into the output folder in one step, replacing only what an earlier save wrote."""

import contextlib
import ctypes
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from monotensor.artifacts.project import update_project
from monotensor.runtime.artifact import MANIFEST
from monotensor.runtime.errors import FormatError

# Each file that was written, with its hash. Libraries and the manifest have none: a change to them is damage,
# which saving again repairs, and never somebody's work.
_RECORD = ".monotensor-files.json"
_UNHASHED = (MANIFEST, ".so", ".a", ".dll", ".lib", ".dylib", ".wasm", ".bin", "code.json")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def publish_package(built: Path, folder: Path) -> Path:
    """Copy a package to `folder`, and list it in the pyproject.toml there. Gives its new path."""
    package = folder / built.name
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder), TemporaryDirectory(prefix=".monotensor-", dir=folder) as scratch:
        ours, draft = replaceable_files(package), Path(scratch, built.name)
        shutil.copytree(built, draft)
        record = {file: None if file.endswith(_UNHASHED) else _hash(draft / file) for file in _files(draft)}
        (draft / _RECORD).write_text(json.dumps(record | {_RECORD: None}, indent=2) + "\n")
        for file in _files(draft):
            with (draft / file).open("rb") as written:
                os.fsync(written.fileno())
        if package.exists():
            _carry_over(package, draft, ours)
            _exchange(draft, package)
        else:
            draft.rename(package)
        update_project(folder, built.name)
    return package


def replaceable_files(package: Path) -> set[str]:
    """The files that an earlier save wrote at this path. An error if anything else is in the way."""
    advice = "move it, or choose another name or folder"
    if package.is_symlink():
        raise FormatError(f"{package} is a symbolic link, so it is left alone; {advice}")
    if not package.exists() or (package.is_dir() and not any(package.iterdir())):
        return set()
    try:
        record = dict(json.loads((package / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise FormatError(f"{package} exists and is not an artifact, so it is left alone; {advice}") from None
    ours = {file for file in _files(package) if file in record}
    for file in sorted(ours):
        if (package / file).is_symlink() or (record[file] and record[file] != _hash(package / file)):
            raise FormatError(f"{package / file} was changed after it was written, so it is left alone; {advice}")
    return ours


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _files(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if not path.is_dir()]


def _carry_over(package: Path, draft: Path, ours: set[str]) -> None:
    """Give the new package whatever others have put in the old one."""

    def skipped(parent: str, names: list[str]) -> Iterator[str]:
        inner = Path(parent).relative_to(package)
        for name in names:
            source = inner.parent / f"{name.partition('.')[0]}.py" if inner.name == "__pycache__" else inner / name
            path, new = package / inner / name, draft / inner / name
            if str(source) in ours:
                yield name
            elif new.exists() and (path.is_symlink() or not (path.is_dir() and new.is_dir())):
                raise FormatError(f"{path} is in the way, and is not part of the earlier artifact; move it")

    shutil.copytree(package, draft, True, lambda *place: list(skipped(*place)), _link_or_copy, dirs_exist_ok=True)
    for folder in sorted({Path(file).parent for file in ours}, reverse=True):  # those that another target has not
        for emptied in (draft / folder / "__pycache__", draft / folder):
            with contextlib.suppress(OSError):
                emptied.rmdir()


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _exchange(draft: Path, package: Path) -> None:
    """Swap two folders. Where the file system cannot do so in one step, the package is missing for a moment."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None or rename(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(package), _RENAME_EXCHANGE):
        old = package.rename(draft.with_suffix(".old"))
        try:
            draft.rename(package)
        except BaseException:
            old.rename(package)
            raise


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves to one folder take turns, as they share its pyproject.toml."""
    import fcntl  # not on Windows, which must get as far as being told that it is not supported

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
