"""The backends that have a name: ours, and those that other packages offer through an entry point."""

import os
import pkgutil
from functools import cache

from monotensor.runtime.errors import BackendError, FormatError
from monotensor.tensors.backend import Backend

ENTRY_POINTS = "monotensor.backends"
LIBRARIES = ("torch", "jax", "cupy", "dask", "ndonnx")  # each has a backend and an extra of its own name
ALIASES = {"cpu": "ndarray", "numpy": "ndarray", "gpu": "wgpu"}

_OURS = {
    "ndarray": "monotensor.backends.ndarray:NdArray",
    "wgpu": "monotensor.backends.wgpu:Wgpu",
    **{name: f"monotensor.backends.array_api.{name}:{name.title()}" for name in LIBRARIES},
}


def _offered() -> dict[str, str]:
    from importlib.metadata import entry_points  # which is slow, both to import and to call

    return {point.name.lower(): f"{point.module}:{point.attr or ''}" for point in entry_points(group=ENTRY_POINTS)}


def backend_names() -> list[str]:
    return [*_OURS, *sorted(_offered().keys() - {*_OURS, *ALIASES})]


@cache
def class_named(given: str) -> type[Backend]:
    name = ALIASES.get(given.lower(), given.lower())
    path = _OURS.get(name) or _offered().get(name)
    if path is None:
        choices = ", ".join([*backend_names(), *ALIASES])
        raise BackendError(f"there is no backend called {given!r}; choose from {choices}")
    try:
        kind = pkgutil.resolve_name(path)
    except Exception as error:
        raise BackendError(f"the backend {name!r} could not be loaded from {path}: {error!r}") from error
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise BackendError(f"the entry point of the backend {name!r} names {path}, which is not a subclass of Backend")
    return kind


def available_backends() -> list[str]:
    """The names of the backends that can be used here."""

    def is_available(name: str) -> bool:
        try:
            return class_named(name).is_available()
        except Exception:  # another package's fault is reported when its backend is asked for
            return False

    return [name for name in backend_names() if is_available(name)]


@cache
def configured_backend() -> str | None:
    """The `backend` of `[tool.monotensor]` in the nearest pyproject.toml that has one, from the working folder up."""
    folder, below = os.path.abspath(""), None
    while folder != below:
        if name := _backend_in(os.path.join(folder, "pyproject.toml")):
            return name
        folder, below = os.path.dirname(folder), folder
    return None


def _backend_in(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
    except OSError:
        return None
    if "tool.monotensor" not in text and "[tool]" not in text:  # another project's file need not even be valid
        return None
    import tomllib

    try:
        name = tomllib.loads(text).get("tool", {}).get("monotensor", {}).get("backend")
    except (ValueError, AttributeError) as error:
        raise FormatError(f"cannot read [tool.monotensor] in {path}: {error}") from None
    if not isinstance(name, str | None):
        raise FormatError(f'backend in [tool.monotensor] of {path} must be a name such as "ndarray", not {name!r}')
    return name
