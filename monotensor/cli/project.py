"""Builds the entries of `[tool.monotensor.specialize]` in the nearest pyproject.toml."""

import contextlib
import difflib
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from monotensor.artifacts.project import PROJECT, listed_artifacts
from monotensor.cli.build import jobs_for, run_stages
from monotensor.cli.report import Report, UsageError
from monotensor.cli.request import Request

_SECTION = "tool.monotensor.specialize"
_KINDS = {field.name.replace("_", "-"): str(field.type) for field in fields(Request)}


def _find() -> Path:
    """The one that monotensor writes in an output folder does not count."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / PROJECT).is_file() and listed_artifacts(folder) is None:
            return folder / PROJECT
    raise UsageError(f"name a model, as in model.py:classifier, or list some under [{_SECTION}] in a {PROJECT}")


def _value(key: str, value: Any, where: str) -> Any:
    if key not in _KINDS:
        options = difflib.get_close_matches(key, _KINDS, 1) or _KINDS
        raise UsageError(f"{where} has the unknown key {key!r}; use {', '.join(options)}")
    kind = _KINDS[key]
    if key.startswith("max-") and type(value) is int:
        return str(value)
    if "Sequence" in kind:
        listed = value if isinstance(value, list) else [value]
        if all(isinstance(item, str) for item in listed):
            return listed
    elif isinstance(value, bool if "bool" in kind else str):
        return Path(str(value)) if "Path" in kind else value
    wanted = "a list of strings" if "Sequence" in kind else "true or false" if "bool" in kind else "a string"
    raise UsageError(f"{key} in {where} must be {wanted}, not {value!r}")


def read_requests(path: Path) -> list[Request]:
    """Each table of the section is a model, named by its key. The section's other keys are defaults for all."""
    try:
        section: Any = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    for part in _SECTION.split("."):
        section = section.get(part) if isinstance(section, dict) else None
    models = {name: x for name, x in section.items() if isinstance(x, dict)} if isinstance(section, dict) else {}
    if not models:
        raise UsageError(
            f"{path} lists no model; name one, as in model.py:classifier, or add a table "
            f'[{_SECTION}.NAME] with model = "model.py:classifier"'
        )
    shared = {key: _value(key, x, f"[{_SECTION}]") for key, x in section.items() if key not in models}
    requests = []
    for name, table in models.items():
        where = f"[{_SECTION}.{name}]"
        values = {"name": name} | shared | {key: _value(key, value, where) for key, value in table.items()}
        if "model" not in values:
            raise UsageError(f'{where} needs a model, as in model = "model.py:classifier"')
        requests.append(Request(**{key.replace("-", "_"): value for key, value in values.items()}))
    return requests


@contextlib.contextmanager
def _own_imports(root: Path) -> Iterator[None]:
    """Two models may each have a `layers.py` beside them, and neither may see what the other did to its objects."""
    path, before = sys.path.copy(), set(sys.modules)
    try:
        yield
    finally:
        sys.path[:] = path
        for name in set(sys.modules) - before:
            file = Path(getattr(sys.modules[name], "__file__", None) or "/")
            if file.suffix == ".py" and file.is_relative_to(root) and not _is_library(name, file):
                del sys.modules[name]


def _is_library(name: str, file: Path) -> bool:
    return name.partition(".")[0] in ("monotensor", *sys.stdlib_module_names) or "site-packages" in file.parts


def build_project(report: Report, *, force: bool) -> None:
    """Paths count from the folder of the pyproject.toml."""
    path = _find()
    with contextlib.chdir(path.parent):
        planned = [(request, jobs_for(request)) for request in read_requests(path)]
        packages = [job.package.resolve() for _, jobs in planned for job in jobs]
        if shared := next((package for package in packages if packages.count(package) > 1), None):
            raise UsageError(f"two entries of {path} would both write {shared}; change the name or the output of one")
        for request, jobs in planned:
            with _own_imports(path.parent):
                run_stages(request, jobs, report, only_changed=not force)
