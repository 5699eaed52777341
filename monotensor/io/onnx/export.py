"""ONNX export: a function is traced, and its graph is replayed on ndonnx."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any

from monotensor.backends.array_api.ndonnx import Ndonnx
from monotensor.codegen.pairs import in_pairs
from monotensor.io.onnx.emitting import emit
from monotensor.runtime.errors import TraceError
from monotensor.runtime.files import write_atomically
from monotensor.runtime.trees import put_together, take_apart
from monotensor.tensors.dispatch import TRANSFORM, setting
from monotensor.tensors.guards import Assumptions
from monotensor.tensors.selection import get_backend, use_backend
from monotensor.tensors.symbolic import KNOWLEDGE, Shape, Variable
from monotensor.tensors.tensor import Tensor
from monotensor.transforms.tracing import trace

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto


def _state_shape(value: ValueInfoProto, shape: Shape) -> None:
    for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
        if isinstance(size, int):
            dim.dim_value = size
        else:
            dim.dim_param = str(size)


def export_onnx(
    fn: Callable[..., Any], *specs: Any, path: str | PathLike[str] | None = None, training: bool | None = None
) -> ModelProto:
    """A function or a module as an ONNX model, which is also saved if there is a `path`. Specs are as for `specialize`.

    `State` that is only read becomes weights. `State` that is written becomes an input `state.NAME`, and an output
    `next.NAME`. A complex input or output is real, with its two parts along a last axis.
    """
    if TRANSFORM.get() is not None:
        raise TraceError("export_onnx was called inside a function that is being traced; call it outside")
    backend = Ndonnx()
    ((entry, graph),) = trace({"run": (fn, *specs)}, get_backend("ndarray"), training).source
    graph = in_pairs(graph)
    results: list[tuple[str, Any]] = []
    take_apart(put_together(entry.returns, iter(range(entry.outputs))), "result", results)
    inputs = dict(zip([*entry.inputs, *[f"state.{name}" for name in entry.reads]], graph.inputs, strict=True))
    names = [*[name for name, _ in results], *[f"next.{name}" for name in entry.writes]]
    outputs = dict(zip([name + "_" * (name in inputs) for name in names], graph.outputs, strict=True))
    arguments = {}
    for name, node in inputs.items():
        shape = tuple(size if isinstance(size, int) else str(size) for size in node.shape)
        backend.check_held(node.dtype)
        arguments[name] = backend.xp.argument(shape=shape, dtype=node.dtype.name)
        for axis, size in enumerate(node.shape):
            if isinstance(size, Variable) and size not in backend.sizes:
                backend.sizes[size] = arguments[name].dynamic_shape[axis : axis + 1]
    with setting(KNOWLEDGE, Assumptions()), use_backend(backend):
        values = emit(
            backend, graph, [Tensor(arguments[name], backend, x.shape, x.dtype) for name, x in inputs.items()]
        )
    model: ModelProto = backend.xp.build(arguments, {name: x.native for name, x in zip(outputs, values, strict=True)})
    for value in model.graph.output:
        _state_shape(value, outputs[value.name].shape)
    if path is not None:
        write_atomically(path, model.SerializeToString())
    return model
