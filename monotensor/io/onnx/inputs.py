"""The inputs of an imported model: as the file declares them, as the user changes them, and checked at each call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

import monotensor as mt
from monotensor.io.onnx.arrays import HALVES, computed_as
from monotensor.io.onnx.values import Known, Value
from monotensor.runtime.errors import DTypeError, OptionError, ShapeError
from monotensor.runtime.signature import as_array
from monotensor.tensors.dtypes import DType
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Dim, Shape

_NO_NAMES = ("", "?", "None", "-1", "*")  # what exporters write for a size that has no name


@dataclass(frozen=True)
class Input:
    """The dtype and the shape are None where the file does not say, or the input is not a tensor."""

    name: str
    dtype: DType | None
    shape: Shape | None
    half: bool = False  # in the file
    optional: bool = False

    @property
    def spec(self) -> mt.Spec | None:
        return None if self.dtype is None or self.shape is None else mt.Spec(self.shape, self.dtype)

    def checked(self, value: Any) -> Value:
        if self.dtype is None:  # a sequence or an optional
            if isinstance(value, list | tuple):
                return [mt.tensor(each) for each in value]
            return None if value is None else mt.tensor(value)
        if not isinstance(value, mt.Tensor):
            value = mt.tensor(self._array(value))
        if value.dtype != self.dtype and not (value.dtype.kind in "iu" and np.can_cast(value.dtype, self.dtype)):
            raise DTypeError(f"{self.name} must be {self.dtype}, not {value.dtype}; convert it with .astype()")
        self._check_shape(value.shape)
        x: Value = value.astype(self.dtype)
        return x

    def constant(self, value: Any) -> Known:
        array = np.array(value) if self.dtype is None else self._array(value).copy()
        if array.size == 1 and self.shape is not None:  # one number stands for an array of one element
            array = array.reshape([1] * len(self.shape))
        self._check_shape(array.shape)
        return Known.of(array)

    def _array(self, value: Any) -> Any:
        if self.half and getattr(value, "itemsize", 0) == 2 and value.dtype.kind not in "iu":
            value = value.astype(self.dtype)
        return as_array(value, {"name": self.name, "dtype": str(self.dtype), "shape": []})

    def _check_shape(self, shape: Shape) -> None:
        if self.shape is not None:
            fixed = [(a, b) for a, b in zip(self.shape, shape, strict=False) if isinstance(a, int)]
            if len(shape) != len(self.shape) or not all(require(a == b, f"the input {self.name}") for a, b in fixed):
                raise ShapeError(
                    f"{self.name} must have shape {self.shape}, not {shape}; "
                    "to allow another, pass inputs= to load_onnx, or --input to the command"
                )


def declared_input(info: onnx.ValueInfoProto) -> Input:
    tensor = info.type.tensor_type

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return Dim(f"{info.name}.{axis}" if dim.dim_param in _NO_NAMES else dim.dim_param)

    shape = tuple(size(*each) for each in enumerate(tensor.shape.dim)) if tensor.HasField("shape") else None
    optional = info.type.HasField("optional_type")
    return Input(info.name, computed_as(tensor.elem_type), shape, tensor.elem_type in HALVES, optional)


def changed(
    declared: Mapping[str, Input], dims: Mapping[str, int | Dim], specs: Mapping[str, mt.Spec], const: Mapping[str, Any]
) -> dict[str, Input]:
    """The inputs with the user's specs and sizes in the place of the file's."""
    if unknown := [name for name in (*specs, *const) if name not in declared]:
        raise OptionError(f"the model has no input called {', '.join(unknown)}; it takes ({', '.join(declared)})")
    inputs = dict(declared)
    for name, spec in specs.items():
        if not isinstance(spec, mt.Spec):
            raise DTypeError(f"inputs[{name!r}] must be an mt.Spec, not {spec!r}")
        if inputs[name].dtype is not None and spec.dtype != inputs[name].dtype:
            raise DTypeError(f"the input {name} is {inputs[name].dtype} in the file, so it cannot be {spec.dtype}")
        inputs[name] = replace(inputs[name], dtype=spec.dtype, shape=spec.shape)
    named = dict.fromkeys(str(size) for x in inputs.values() for size in x.shape or () if isinstance(size, Dim))
    if unknown := [name for name in dims if name not in named]:
        raise OptionError(f"no input has a size called {', '.join(unknown)}; the sizes are ({', '.join(named)})")
    sizes = {name: mt.Spec([size]).shape[0] for name, size in dims.items()}
    return {
        name: x if x.shape is None else replace(x, shape=tuple(sizes.get(str(size), size) for size in x.shape))
        for name, x in inputs.items()
    }
