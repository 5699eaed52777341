"""ONNX's element types, and its stored tensors: dense or sparse, in the file or beside it."""

import math
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from monotensor.runtime.errors import FormatError
from monotensor.tensors.dtypes import ELEMENTS, DType, float32, int8, uint8

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)  # computed in float32
_MOST_SPARSE_ELEMENTS = 2**31


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"type {code}"


def computed_as(code: int) -> DType | None:
    """The dtype that stands for an element type, if one does."""
    if code in HALVES:
        return float32
    dtype = helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None
    return dtype if dtype is not None and dtype in ELEMENTS else None


def dtype_of(code: int) -> DType:
    if (dtype := computed_as(code)) is None:
        raise FormatError(f"the element type {type_name(code)} is not supported")
    return dtype


def stored_as(code: int) -> DType | None:
    """The same for a constant, which may also be of a narrow type whose every value a wider one holds."""
    wider = {"int": int8, "uint": uint8, "float": float32}
    return computed_as(code) or next((x for kind, x in wider.items() if type_name(code).startswith(kind)), None)


def read_array(tensor: TensorProto | SparseTensorProto, model: Path | None) -> NDArray[Any]:
    """The values of a tensor whose type is supported. `model` is the file that it is in."""
    if isinstance(tensor, SparseTensorProto):
        return _dense(tensor, model)
    if tensor.data_location == TensorProto.EXTERNAL:
        try:
            data = _external_data(tensor, model)
        except FormatError:
            raise
        except (OSError, RuntimeError, ValueError) as error:  # a loop of links is a RuntimeError
            raise FormatError(f"the external data of {tensor.name!r} cannot be read: {error}") from None
        tensor = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return numpy_helper.to_array(tensor).astype(stored_as(tensor.data_type), copy=False)
    except (ValueError, TypeError) as error:
        raise FormatError(f"the tensor {tensor.name!r} of shape {tuple(tensor.dims)} is damaged: {error}") from None


def _dense(sparse: SparseTensorProto, model: Path | None) -> NDArray[Any]:
    values, indices, name = read_array(sparse.values, model), read_array(sparse.indices, model), sparse.values.name
    if math.prod(sparse.dims) > _MOST_SPARSE_ELEMENTS:
        raise FormatError(f"the sparse tensor {name!r} of shape {tuple(sparse.dims)} has more than 2**31 elements")
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise FormatError(f"the sparse tensor {name!r} is damaged: {error}") from None
    return dense


def _external_data(tensor: TensorProto, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the data of {tensor.name!r}, in {location!r},"
    if model is None:
        raise FormatError(f"{what} cannot be found without the model's folder; pass the model's path")
    relative = PurePosixPath(location.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or "\0" in location:
        raise FormatError(f"{what} lies outside the model's folder")
    # In a download cache the model and its data are both links, into one other folder.
    path, folders = (model.parent / relative).resolve(), (model.parent.resolve(), model.resolve().parent)
    if not path.is_relative_to(folders[0]) and not (path.parent == folders[1] and model.is_symlink()):
        raise FormatError(f"{what} is a link that leads outside the model's folder")
    if not path.is_file():
        raise FormatError(f"{what} is missing; keep that file beside {model.name}")
    if not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
        raise FormatError(f"{what} has an offset or a length that is not a whole number")
    offset, size = int(entries.get("offset", 0)), path.stat().st_size
    length = int(entries.get("length", 0)) or min(_bytes_of(tensor), max(size - offset, 0))
    if offset + length > size:
        raise FormatError(f"{what} ends at byte {offset + length}, but the file has only {size}; it may be truncated")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _bytes_of(tensor: TensorProto) -> int:
    return max(math.prod(tensor.dims), 0) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
