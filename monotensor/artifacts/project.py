"""The pyproject.toml that lets pip install every artifact in an output folder."""

import hashlib
import json
import os
import tomllib
from pathlib import Path

from monotensor.runtime.artifact import MANIFEST
from monotensor.runtime.files import write_atomically

PROJECT = "pyproject.toml"

_BODY = """\
[build-system]
requires = ["setuptools>=70.1"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "0.1.0"
description = "Specialised by monotensor."
requires-python = ">=3.11"
dependencies = ["numpy>=2.0"]

[tool.setuptools]
packages = {packages}

[tool.setuptools.package-data]
"*" = ["*.so", "*.h", "*.c", "*.json"]

[tool.distutils.bdist_wheel]
plat-name = "linux_x86_64"
"""


def _stamp(body: bytes) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:16]
    return f"# Written by monotensor, which leaves it alone once it is edited. Checksum: {checksum}".encode()


def listed_artifacts(folder: Path) -> list[str] | None:
    """The artifacts in the folder's pyproject.toml, or None if somebody else wrote or edited that file."""
    path = folder / PROJECT
    if not os.path.lexists(path):
        return []
    if path.is_symlink() or not path.is_file():
        return None
    first, _, body = path.read_bytes().partition(b"\n")
    if first != _stamp(body):
        return None
    packages = tomllib.loads(body.decode())["tool"]["setuptools"]["packages"]
    return [name for name in packages if (folder / name / MANIFEST).exists()]


def update_project(folder: Path, name: str) -> None:
    """Add an artifact. The distribution keeps the name of the first, so that pip sees an update of the same one."""
    if (names := listed_artifacts(folder)) is not None:
        names = list(dict.fromkeys([*names, name]))
        packages = [package for each in names for package in (each, f"{each}._runtime")]
        body = _BODY.format(name=names[0], packages=json.dumps(packages)).encode()
        write_atomically(folder / PROJECT, _stamp(body) + b"\n" + body)
