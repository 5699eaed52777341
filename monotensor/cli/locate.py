"""Finds the model that `module:attribute` names."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from monotensor.cli.report import UsageError
from monotensor.tensors.module import Module


def split_reference(reference: str) -> tuple[str, str]:
    place, _, attribute = reference.rpartition(":")
    if not place or not attribute:
        raise UsageError(
            f"name the model as module:attribute or file.py:attribute, or give an .onnx file, not {reference!r}"
        )
    return place, attribute


def locate(reference: str, inputs: Collection[str]) -> Any:
    """A function, a module or a dict of entry points. What can be called without arguments is called to build one."""
    place, attribute = split_reference(reference)
    found: Any = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{place} has no attribute {attribute!r}")
        found = getattr(found, part)
    if callable(found) and not isinstance(found, Module):
        parameters = inspect.signature(found).parameters
        needed = [p.name for p in parameters.values() if p.default is p.empty and "VAR_" not in p.kind.name]
        if isinstance(found, type) and needed:
            raise UsageError(f"{attribute} needs the arguments {', '.join(needed)}; name a function that builds it")
        if isinstance(found, type) or not (needed or parameters.keys() & inputs):
            found = found()
    if isinstance(found, type) or not (callable(found) or isinstance(found, Mapping)):
        raise UsageError(f"{reference} must be a function or a Module, or build one, but gives {type(found).__name__}")
    return found


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    name = path.stem if path.stem not in sys.modules else f"_model_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec is not None and spec.loader is not None
    sys.path[:0] = [str(path.absolute().parent), str(Path.cwd())]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither the name of a module nor a .py file")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {name}, either installed or in the current folder") from None
        raise
