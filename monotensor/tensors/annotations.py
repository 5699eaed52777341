"""Reads `Tensor[B, D, K]` annotations, and checks a call against them."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

from monotensor.runtime.errors import BackendError, DTypeError, Error, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import Kind, kind_of
from monotensor.tensors.tensor import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Annotation:
    """What an annotation says of a tensor. A part is a concrete value, a type variable, or `Any`."""

    backend: object
    rank: object
    kind: object


def tensor_annotation(hint: object) -> Annotation | None:
    """The parts of `Tensor[...]`, or of `Tensor[...] | None`."""
    if get_origin(hint) in (typing.Union, UnionType):
        options = [option for option in get_args(hint) if option is not NoneType]
        return tensor_annotation(options[0]) if len(options) == 1 else None
    if get_origin(hint) is not Tensor:
        return None
    backend, rank, kind = get_args(hint)
    return Annotation(backend, get_args(rank)[0] if get_origin(rank) is Literal else rank, kind)


def hints(function: Callable[..., Any]) -> dict[str, object]:
    """A function's annotations by parameter. Text that has no meaning at run time is left out."""
    signature = inspect.signature(function)
    written = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    body = inspect.unwrap(getattr(function, "func", function))
    scope = getattr(body if inspect.isroutine(body) else type(body).__call__, "__globals__", {})
    found = {}
    for name, hint in (written | {"return": signature.return_annotation}).items():
        try:
            found[name] = eval(hint, scope) if isinstance(hint, str) else hint
        except Error:
            raise
        except (NameError, AttributeError, SyntaxError, TypeError):
            continue
    return found


def _check(where: str, hint: object, value: object, backend: Backend, bound: dict[object, object]) -> None:
    arguments = get_args(hint)
    if get_origin(hint) in (tuple, list, dict) and isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        fixed = get_origin(hint) is tuple and ... not in arguments
        for place, (name, item) in enumerate(items):
            if place < len(arguments) or not fixed:
                inner = arguments[place if fixed else -1 if get_origin(hint) is dict else 0]
                _check(f"{where}[{name!r}]", inner, item, backend, bound)
    annotation = tensor_annotation(hint)
    if annotation is None or not isinstance(value, Tensor):
        return
    rank, kind = annotation.rank, annotation.kind
    rank = bound.setdefault(rank, value.ndim) if isinstance(rank, TypeVar) else rank
    kind = bound.setdefault(kind, kind_of(value.dtype)) if isinstance(kind, TypeVar) else kind
    if isinstance(rank, int) and rank != value.ndim:
        raise ShapeError(f"{where} is annotated with rank {rank}, but has shape {value.shape}; change one of them")
    if isinstance(kind, type) and issubclass(kind, Kind) and not issubclass(kind_of(value.dtype), kind):
        raise DTypeError(f"{where} is annotated as {kind.__name__}, but is {value.dtype}; change one of them")
    wanted = annotation.backend
    if isinstance(wanted, type) and issubclass(wanted, Backend) and not isinstance(backend, wanted):
        raise BackendError(f"{where} is annotated for {wanted.__name__}, but runs on {backend}; annotate it with B")


def call_checked(function: Callable[..., T], backend: Backend, /, *args: Any, **kwargs: Any) -> T:
    """Call a function, holding the tensors that it takes and returns to their annotations."""
    name, expected = getattr(function, "__qualname__", "the function"), hints(function)
    bound: dict[object, object] = {}
    for parameter, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
        _check(f"argument {parameter} of {name}", expected.get(parameter), value, backend, bound)
    result = function(*args, **kwargs)
    _check(f"the result of {name}", expected.get("return"), result, backend, bound)
    return result
