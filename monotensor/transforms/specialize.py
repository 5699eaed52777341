"""`specialize`: from generic model code to one native program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from monotensor.backends.ndarray import NdArray
from monotensor.backends.wgpu import Wgpu
from monotensor.backends.wgpu.build import GpuBuild
from monotensor.codegen.passes import optimise
from monotensor.codegen.target import best_here
from monotensor.runtime.errors import BackendError, DTypeError, TraceError
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.quantization import precision_named
from monotensor.tensors.selection import BackendLike, get_backend
from monotensor.transforms.precision import in_precision
from monotensor.transforms.specialized import Specialized
from monotensor.transforms.tracing import Training, trace

Entries = Mapping[str, Sequence[Any]]


def specialize(
    fn: Callable[..., Any] | Entries,
    *specs: Any,
    backend: BackendLike | None = None,
    target: str | None = None,
    precision: str | None = None,
    training: Training = None,
) -> Specialized:
    """Compile a function or a module, for inputs that are described by specs, by examples or by its annotations.

    A dict of `name: (function, *specs)` gives a program with several entry points, which share weights and state.
    `State` that is only read is frozen into the program; `State` that is written belongs to a session. Modules are
    traced in evaluation mode unless `training` is true or lists the entry point, and are left unchanged. A function
    that takes gradients through dropout or batch norm must say which mode it wants. `target` is this CPU by default.
    `precision` narrows frozen products and tables: "bfloat16", "float16", "int8", "int8-weights", "int4".
    """
    if TRANSFORM.get() is not None:
        raise TraceError("specialize was called inside a function that is being traced; call the inner function itself")
    lower = precision_named(precision)
    home = compiling_backend(backend)
    if isinstance(home, NdArray):
        best_here(target or "native")
    elif target not in (None, "native"):
        raise BackendError(f"target={target!r} names a CPU; a GPU program is compiled for the backend's own adapter")
    source = in_precision(trace(as_entries(fn, specs), home, training).source, lower)
    if isinstance(home, Wgpu):
        return Specialized(GpuBuild.optimised(source), home)
    return Specialized(replace(source, graph=optimise(source.graph, home)), home, target, source)


def compiling_backend(backend: BackendLike | None) -> NdArray | Wgpu:
    chosen = get_backend(backend)
    if not isinstance(chosen, NdArray | Wgpu):
        raise BackendError(f"{chosen} has no compiler; specialise with backend='ndarray' or 'wgpu'")
    return chosen


def as_entries(fn: Callable[..., Any] | Entries, specs: Sequence[Any]) -> Entries:
    if not isinstance(fn, Mapping):
        return {"run": (fn, *specs)}
    if specs or not fn or not all(isinstance(entry, tuple | list) and entry for entry in fn.values()):
        raise DTypeError("several entry points are given as {'name': (function, *specs), ...}, and nothing after it")
    for name in fn:
        if not isinstance(name, str) or not name.isidentifier() or name[0] == "_" or hasattr(Specialized, name):
            raise DTypeError(f"an entry point cannot be called {name!r}; use a plain name that Specialized does not")
    return fn
