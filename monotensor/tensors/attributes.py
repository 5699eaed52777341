"""Keeps a trace from changing a module's attributes, since a program could not repeat such a change."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeAlias, final

from monotensor.runtime.errors import TraceError
from monotensor.tensors.module import Module

_Holder: TypeAlias = dict[Any, Any] | list[Any]
_BRANCHES = (Module, dict, list, tuple)
_ABSENT = object()


def _items(holder: _Holder | tuple[Any, ...]) -> dict[Any, Any]:
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _is_harmless(owner: object, name: object) -> bool:
    """A trace has its own mode, and a cached property is the same at every call."""
    return isinstance(owner, Module) and (
        name == "_training" or isinstance(getattr(type(owner), str(name), None), cached_property)
    )


@final
class Attributes:
    """What some modules held when they were first met, through their lists, tuples and dicts."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[str, object, dict[Any, Any]]] = {}

    def watch(self, value: Any, path: str) -> None:
        if id(value) not in self._held:
            items = _items(vars(value) if isinstance(value, Module) else value)
            self._held[id(value)] = path, value, items
            for name, child in items.items():
                if isinstance(child, _BRANCHES):
                    self.watch(child, f"{path}.{name}")

    def _restore(self) -> list[str]:
        """Undo every change, and give the paths of those that matter."""
        changed = []
        for path, owner, old in self._held.values():
            holder = vars(owner) if isinstance(owner, Module) else owner
            if not isinstance(holder, dict | list):
                continue
            new = _items(holder)
            names = [name for name in old | new if not _same(old.get(name, _ABSENT), new.get(name, _ABSENT))]
            changed += [f"{path}.{name}" for name in names if not _is_harmless(owner, name)]
            if names and isinstance(holder, list):
                holder[:] = old.values()
            elif names and isinstance(holder, dict):
                holder.clear()
                holder.update(old)
        return changed

    @contextmanager
    def kept(self) -> Iterator[None]:
        try:
            yield
        finally:
            changed = self._restore()
        if changed:
            raise TraceError(
                f"the function changed {', '.join(changed[:8])}, which a program would not do at each call. Keep what "
                "changes in an mt.State and assign its .value, make what does not in __init__, and return the rest"
            )
