"""ONNX import. A file is read into a graph of operators, and each operator is ordinary tensor code."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import BackendError

if TYPE_CHECKING:
    from onnx import ModelProto

    from monotensor.io.onnx.model import OnnxModel
    from monotensor.tensors.symbolic import Dim
    from monotensor.transforms.spec import Spec


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise BackendError("reading ONNX files needs the onnx package; install it with pip install 'monotensor[onnx]'")


def load_onnx(
    path: str | PathLike[str] | bytes | ModelProto,
    *,
    dims: Mapping[str, int | Dim] | None = None,
    inputs: Mapping[str, Spec] | None = None,
    const: Mapping[str, Any] | None = None,
) -> OnnxModel:
    """The model in an ONNX file, or in its bytes, as a module that takes the graph's inputs in order or by name.

    `dims` fixes or bounds sizes by name, `inputs` replaces the file's description of some inputs, and `const` gives
    some inputs a value for good. All that the file needs and monotensor lacks is listed in one `FormatError`.
    """
    require_onnx()
    from monotensor.io.onnx.model import OnnxModel
    from monotensor.io.onnx.reading import read_model

    return OnnxModel(read_model(path), dims or {}, inputs or {}, const or {})
