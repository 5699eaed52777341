"""Writes a program as a folder that is both a Python package and a C library."""

from pathlib import Path
from tempfile import TemporaryDirectory

from monotensor.artifacts.names import check_name
from monotensor.artifacts.package import build_package
from monotensor.artifacts.publish import publish_package
from monotensor.codegen.plan import Plan


def write_artifact(plan: Plan, folder: Path, name: str, target: str | None) -> Path:
    """Write the package `folder/name`, and give its path. The default target runs on any CPU of this platform."""
    check_name(name)
    with TemporaryDirectory(prefix="monotensor-") as scratch:
        return publish_package(build_package(plan, Path(scratch), name, target), folder)
