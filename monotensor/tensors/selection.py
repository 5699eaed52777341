"""Keeps the default backend, and the instance that each name stands for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from monotensor.runtime.errors import BackendError
from monotensor.tensors.backend import Backend
from monotensor.tensors.registry import class_named, configured_backend

BackendLike: TypeAlias = str | Backend | type[Backend]

_in_context: ContextVar[BackendLike | None] = ContextVar("backend", default=None)
_for_process: BackendLike | None = None
_shared: dict[type[Backend], Backend] = {}
default_uses = 0  # tells a caller whether what it just ran depended on the default


def _instance(kind: type[Backend]) -> Backend:
    if kind not in _shared:
        _shared.setdefault(kind, kind())  # of two threads that come here at once, both get the first's
    return _shared[kind]


def is_shared(backend: Backend) -> bool:
    """Whether it is the instance that its name and its class stand for."""
    return _shared.get(type(backend)) is backend


def forget(backend: Backend) -> None:
    """Let a closed backend's name stand for a new instance."""
    if is_shared(backend):
        del _shared[type(backend)]


def chosen_backend() -> BackendLike | None:
    """The default that the user set, if any."""
    return _in_context.get() or _for_process or os.environ.get("MONOTENSOR_BACKEND") or configured_backend()


def get_backend(backend: BackendLike | None = None) -> Backend:
    """The backend that a name, class or instance stands for, or the default."""
    global default_uses
    default_uses += backend is None
    backend = backend if backend is not None else chosen_backend() or "ndarray"
    match backend:
        case Backend() as instance:
            return instance
        case str(name):
            return _instance(class_named(name))
        case type() as kind if issubclass(kind, Backend):
            return _instance(kind)
    raise BackendError(f"{backend!r} is not a backend; give a name such as 'ndarray', a Backend class or an instance")


def set_backend(backend: BackendLike | None) -> None:
    """Set the default backend of the process. `None` resets it, and has pyproject.toml read again."""
    global _for_process
    configured_backend.cache_clear()
    _for_process = backend


@contextmanager
def use_backend(backend: BackendLike) -> Iterator[None]:
    """Set the default backend within a block, for this thread or task alone."""
    token = _in_context.set(backend)
    try:
        yield
    finally:
        _in_context.reset(token)
