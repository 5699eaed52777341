"""The pyproject.toml that lets pip install every artifact in an output folder."""

import hashlib
import json
import os
import tomllib
from pathlib import Path

from monotensor.runtime.artifact import MANIFEST
from monotensor.runtime.files import write_atomically

PROJECT = "pyproject.toml"
WGPU = "wgpu>=0.33,<0.34"  # the runtime calls its cffi layer, which may change with any minor version

_BODY = """\
[build-system]
requires = ["setuptools>=70.1"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "0.1.0"
description = "Specialised by monotensor."
requires-python = ">=3.11"
dependencies = {dependencies}

[tool.setuptools]
packages = {packages}

[tool.setuptools.package-data]
"*" = ["*.so", "*.dll", "*.lib", "*.dylib", "*.h", "*.c", "*.json", "*.bin"]

[tool.distutils.bdist_wheel]
plat-name = "{tag}"
"""
# A Linux library needs no particular C library, so one plain tag serves for both glibc and musl.
_WHEEL_TAGS = {
    "x86_64-linux": "linux_x86_64",
    "aarch64-linux": "linux_aarch64",
    "armv7-linux": "linux_armv7l",
    "riscv64-linux": "linux_riscv64",
    "x86_64-windows": "win_amd64",
    "aarch64-macos": "macosx_11_0_arm64",
}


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


def _wheel_tag(package: Path) -> str | None:
    """None for an artifact that is no Python package."""
    try:
        manifest = json.loads((package / MANIFEST).read_bytes())
    except ValueError:
        return None
    if manifest.get("backend", "ndarray") != "ndarray":
        return "any"
    return _WHEEL_TAGS.get(manifest.get("platform", "x86_64-linux"))  # the only one before manifests named it


def _has_bfloat16(package: Path) -> bool:
    manifest = json.loads((package / MANIFEST).read_bytes())
    arrays = [x for entry in manifest["entries"] for x in (*entry["inputs"], *entry["outputs"])]
    return any(x["dtype"] == "bfloat16" for x in (*arrays, *manifest["state"]))


def update_project(folder: Path, name: str) -> None:
    """Add an artifact. The distribution keeps the name of the first, so that pip sees an update of the same one.

    A wheel is for one platform, so the artifacts for any other than the newest one's are left out.
    """
    if (listed := listed_artifacts(folder)) is None:
        return
    tags = {each: _wheel_tag(folder / each) for each in dict.fromkeys([*listed, name])}
    tag = next((tag for tag in (tags[name], *tags.values()) if tag not in (None, "any")), "any")
    if names := [each for each in tags if tags[each] in (tag, "any")]:
        packages = [package for each in names for package in (each, f"{each}._runtime")]
        on_gpu = [f"{each}._runtime.gpu" for each in names if tags[each] == "any"]
        extras = [WGPU] * bool(on_gpu) + ["ml_dtypes>=0.5"] * any(_has_bfloat16(folder / each) for each in names)
        lists = {"packages": packages + on_gpu, "dependencies": ["numpy>=2.0", *extras]}
        body = _BODY.format(name=names[0], tag=tag, **{key: json.dumps(x) for key, x in lists.items()}).encode()
        write_atomically(folder / PROJECT, _stamp(body) + b"\n" + body)
    else:
        (folder / PROJECT).unlink(missing_ok=True)
