"""monotensor behind the `onnx.backend` interface, through which the standard's own tests run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper
from onnx.backend.base import Backend, BackendRep

import monotensor as mt
from monotensor.io.onnx.arrays import HALVES
from monotensor.io.onnx.model import OnnxModel
from monotensor.io.onnx.values import UnknownValueError
from monotensor.transforms.tracing import trace


class Prepared(BackendRep):
    """A model that runs eagerly, or as a program that is specialised for the inputs of each run."""

    def __init__(self, proto: ModelProto, specialise: bool) -> None:
        self.proto, self.specialise = proto, specialise
        self.module = mt.load_onnx(proto)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not self.specialise:
            return self.as_declared(self.module(**self.named(inputs)))
        module, arguments = self.traceable(inputs)
        return self.as_declared(mt.specialize(module, *arguments)(*arguments))

    def named(self, inputs: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
        named = inputs if isinstance(inputs, Mapping) else dict(zip(self.module.input_specs, inputs, strict=True))
        return {name: _mapped(_widened, value) for name, value in named.items()}

    def traceable(self, inputs: Mapping[str, Any] | Sequence[Any]) -> tuple[OnnxModel, list[Any]]:
        """The module with those inputs fixed that decide shapes, and the others."""
        named, module = self.named(inputs), self.module
        const: dict[str, Any] = {}
        while True:
            arguments = [named[name] for name in module.input_specs]
            try:
                trace({"run": (module, *arguments)}, mt.get_backend(), training=False)
            except UnknownValueError as error:
                if not error.sources or any(isinstance(named[str(name)], list) for name in error.sources):
                    raise
                const |= {str(name): named[str(name)] for name in error.sources}
                module = mt.load_onnx(self.proto, const=const)
            else:
                return module, arguments

    def as_declared(self, returned: Any) -> tuple[Any, ...]:
        """Arrays of the types that the file declares."""
        results = []
        for value, declared in zip(
            returned if isinstance(returned, tuple) else [returned], self.proto.graph.output, strict=True
        ):
            code = declared.type.tensor_type.elem_type
            with np.errstate(over="ignore"):
                half = helper.tensor_dtype_to_np_dtype(code) if code in HALVES else None
                results.append(_mapped(np.asarray, value) if half is None else np.asarray(value).astype(half))
        return tuple(results)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return [change(each) for each in value] if isinstance(value, list) else None if value is None else change(value)


def _widened(value: Any) -> Any:
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


class OnnxBackend(Backend):
    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", specialise: bool = False, **kwargs: Any) -> Prepared:
        return Prepared(model, specialise)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"
