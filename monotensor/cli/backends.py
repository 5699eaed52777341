"""The table that `monotensor backends` prints."""

from collections.abc import Iterator
from typing import Any

from monotensor.runtime.errors import Error
from monotensor.tensors.registry import ALIASES, backend_names
from monotensor.tensors.selection import chosen_backend, get_backend


def _describe(name: str) -> dict[str, Any]:
    try:
        backend = get_backend(name)
        return backend.metadata() | {"available": True}
    except Exception as error:  # one broken package must not hide the others
        return {"available": False, "reason": error.message if isinstance(error, Error) else repr(error)}


def describe_backends() -> dict[str, dict[str, Any]]:
    """Each backend's metadata, or why it cannot be used. Each one is opened, since only that shows a broken one."""
    default = str(chosen_backend() or "ndarray").lower()
    return {name: _describe(name) | {"default": name == ALIASES.get(default, default)} for name in backend_names()}


def backend_lines(backends: dict[str, dict[str, Any]]) -> Iterator[str]:
    titles = [name + " (default)" * facts["default"] for name, facts in backends.items()]
    for title, facts in zip(titles, backends.values(), strict=True):
        details = [facts[key] for key in ("device", "cpu", "driver", "reason") if facts.get(key)]
        state = "available" if facts["available"] else "missing"
        yield f"{title:<{max(map(len, titles))}}  {state:<9}  {', '.join(details)}"
