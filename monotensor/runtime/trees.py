"""Nested tuples, lists and dicts of tensors, as a structure in JSON and a flat list of leaves."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from .errors import DTypeError

# LEAF, None, or {"tuple" | "list" | "dict": [[key, tree], ...]}, where a sequence's keys are its positions.
Tree: TypeAlias = Any
LEAF = "tensor"


class Named(dict[str, Any]):
    """The tree of a named tuple. It knows its class, which JSON leaves out."""

    kind: Any


def _path(parent: str, key: object) -> str:
    return f"{parent}[{key!r}]"


def take_apart(value: Any, path: str, leaves: list[tuple[str, Any]]) -> Tree:
    """The structure of a value. Its leaves are appended to `leaves`, each with its path."""
    if isinstance(value, dict):
        if not all(isinstance(key, str | int) for key in value):
            raise DTypeError(f"the keys of {path} must be strings or integers, not {list(value)}")
        return {"dict": [[key, take_apart(item, _path(path, key), leaves)] for key, item in value.items()]}
    if isinstance(value, tuple | list):
        children = [[key, take_apart(item, _path(path, key), leaves)] for key, item in enumerate(value)]
        if hasattr(value, "_make"):
            tree = Named(tuple=children)
            tree.kind = type(value)
            return tree
        return {"list" if isinstance(value, list) else "tuple": children}
    if value is None:
        return None
    leaves.append((path, value))
    return LEAF


def put_together(tree: Tree, leaves: Iterator[Any]) -> Any:
    if not isinstance(tree, dict):
        return None if tree is None else next(leaves)
    ((kind, children),) = tree.items()
    items = {key: put_together(child, leaves) for key, child in children}
    if isinstance(tree, Named):
        return tree.kind._make(items.values())
    return items if kind == "dict" else list(items.values()) if kind == "list" else tuple(items.values())


def leaves_like(tree: Tree, value: Any, path: str) -> list[Any]:
    """The leaves of a value that must have a known structure."""
    if tree == LEAF:
        return [value]
    if tree is None:
        if value is not None:
            raise DTypeError(f"{path} was None when the function was specialised, so it must be None now")
        return []
    ((kind, children),) = tree.items()
    keys = [key for key, _ in children]
    if kind == "dict" and not (isinstance(value, dict) and set(value) == set(keys)):
        raise DTypeError(f"{path} must be a dict with the keys {keys}")
    if kind != "dict" and not (isinstance(value, tuple | list) and len(value) == len(keys)):
        raise DTypeError(f"{path} must be a {kind} of {len(keys)} items")
    return [leaf for key, child in children for leaf in leaves_like(child, value[key], _path(path, key))]
