"""Works out the inputs of a function to be traced, from specs, examples or its annotations."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monotensor.runtime.errors import DTypeError, ShapeError, TraceError
from monotensor.runtime.trees import Tree, take_apart
from monotensor.tensors.annotations import hints, tensor_annotation
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import Bool, Complex, DType, Int, bool_, complex_like, float64
from monotensor.tensors.functions.operands import SCALARS, is_tensor, scalar_dtype
from monotensor.tensors.symbolic import Dim
from monotensor.transforms.spec import Spec

_Kind = inspect.Parameter


@dataclass(frozen=True)
class Arguments:
    """The structure of each parameter, and a spec for each tensor in them, by path."""

    parameters: dict[str, Tree]
    specs: dict[str, Spec]
    keyword_only: frozenset[str]


def _as_spec(path: str, value: Any, backend: Backend, float_dtype: DType) -> Spec:
    if isinstance(value, Spec):
        return value
    if is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        return Spec(value.shape, value.dtype)
    if isinstance(value, SCALARS) and not isinstance(value, Dim):
        return Spec((), float_dtype if isinstance(value, float) else scalar_dtype(value, backend))
    raise DTypeError(
        f"{path} must be an mt.Spec or an example array, not {value!r}. A shape goes inside mt.Spec(...); "
        "to fix any other argument, bind it with a lambda or functools.partial"
    )


def annotated_spec(function: Callable[..., Any], name: str, backend: Backend) -> Spec:
    annotation = tensor_annotation(hints(function).get(name))
    if annotation is None or not isinstance(annotation.rank, int):
        raise TraceError(f"the rank of {name} is unknown; pass a Spec for it, or annotate it, as in Tensor[B, 2]")
    dtypes: dict[object, Any] = {Int: backend.int_dtype, Bool: bool_, Complex: complex_like(backend.float_dtype)}
    return Spec([f"{name}.{axis}" for axis in range(annotation.rank)], dtypes.get(annotation.kind, backend.float_dtype))


def declared_specs(function: Callable[..., Any]) -> Mapping[str, Spec | None]:
    """The inputs of a module that is read from a file, whose `forward` takes `*args`. Their names may be any text."""
    owner = getattr(function, "__self__", None)
    open_ended = any(p.kind is _Kind.VAR_POSITIONAL for p in inspect.signature(function).parameters.values())
    return getattr(owner, "input_specs", {}) if open_ended else {}


def _one_size_a_name(specs: dict[str, Spec]) -> dict[str, Spec]:
    """Give every use of a name the tightest bounds that any use has."""
    dims: dict[str, Dim] = {}
    for size in (size for spec in specs.values() for size in spec.shape if isinstance(size, Dim)):
        known = dims.setdefault(size.name, size)
        if max(known.low, size.low) > min(known.high, size.high):
            raise ShapeError(f"the size {size} is given bounds that exclude each other; use another name for one")
        dims[size.name] = Dim(size.name, max(known.low, size.low), min(known.high, size.high))
    return {
        path: Spec([size if isinstance(size, int) else dims[str(size)] for size in spec.shape], spec.dtype)
        for path, spec in specs.items()
    }


def find_arguments(
    function: Callable[..., Any], specs: Sequence[Any], backend: Backend, *, annotations: bool = True
) -> Arguments:
    """Specs go to the leading parameters. Any other parameter without a default may be read from its annotation."""
    parameters = inspect.signature(function).parameters.values()
    declared = declared_specs(function)
    names = [*declared, *[p.name for p in parameters if p.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)]]
    further = 0 if declared else len(specs) - len(names)
    names += [f"{p.name}{i}" for p in parameters if p.kind is _Kind.VAR_POSITIONAL for i in range(further)]
    if len(specs) > len(names):
        raise DTypeError(f"got {len(specs)} specs for a function that takes ({', '.join(names)})")
    given = dict(zip(names, specs, strict=False))
    for name in list(declared)[len(specs) :] if annotations else ():
        if declared[name] is None:
            raise TraceError(f"the model does not say what shape its input {name} has; pass a Spec for it")
        given[name] = declared[name]
    for p in parameters if annotations else ():
        if p.name not in given and p.default is p.empty and p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD):
            given[p.name] = annotated_spec(function, p.name, backend)
    leaves: list[tuple[str, Any]] = []
    trees = {name: take_apart(value, name, leaves) for name, value in given.items()}
    for name, value in given.items():
        if isinstance(value, tuple) and value and all(isinstance(item, int) for item in value):
            raise DTypeError(f"the spec of {name} is the tuple {value}; write a shape as mt.Spec({value})")
    # A Python float keeps its digits beside a float64 input, as it does in eager code.
    wide = any(getattr(value, "dtype", bool_) == float64 for _, value in leaves)
    float_dtype = float64 if wide else backend.float_dtype
    found = _one_size_a_name({path: _as_spec(path, value, backend, float_dtype) for path, value in leaves})
    return Arguments(trees, found, frozenset(p.name for p in parameters if p.kind is _Kind.KEYWORD_ONLY))
