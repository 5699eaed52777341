"""Named arrays and JSON metadata in a safetensors file that carries a format version."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.errors import DTypeError, FormatError
from monotensor.runtime.files import write_atomically
from monotensor.tensors.dtypes import Bool, Complex, Float, Int, Kind, bfloat16, complex128, float64, is_half

PathLike: TypeAlias = str | os.PathLike[str]

VERSION = 1
_VERSION_KEY, _META_KEY = "monotensor.version", "monotensor.meta"
_KINDS: dict[str, type[Kind]] = {
    "BOOL": Bool,
    **dict.fromkeys(["I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"], Int),
    **dict.fromkeys(["BF16", "F16", "F32", "F64"], Float),
    "C64": Complex,
}
_NUMPY_KINDS: dict[str, type[Kind]] = {"b": Bool, "i": Int, "u": Int, "f": Float, "c": Complex}


@dataclass(frozen=True)
class Entry:
    """One array, which is read only when it is asked for.

    `element` is the format's name for its type, such as `BF16`, and `kind` is None for a type that cannot be read.
    """

    shape: tuple[int, ...]
    element: str
    kind: type[Kind] | None
    source: Callable[[], NDArray[Any]]

    def read(self) -> NDArray[Any]:
        """A new array, which does not depend on its source."""
        array = self.source()
        # Generated code relies on a bool being 0 or 1, and a file may hold any byte.
        return array.view(np.uint8).astype(bool) if array.dtype == bool else array

    def as_complex(self, shape: object) -> "Entry":
        """The format has no complex128, which is stored as pairs of float64 along a last axis."""
        if (self.element, self.shape[:-1], self.shape[-1:]) != ("F64", shape, (2,)):
            return self
        return Entry(self.shape[:-1], self.element, Complex, lambda: self.read().view(complex128)[..., 0])


@dataclass(frozen=True)
class Container:
    entries: dict[str, Entry]
    meta: dict[str, Any]


def _stored(file: Any, key: str) -> Entry:
    header = file.get_slice(key)
    element = header.get_dtype()
    if element == "BF16":
        bfloat16()  # which gives NumPy the name that safetensors looks up
    return Entry(tuple(header.get_shape()), element, _KINDS.get(element), partial(file.get_tensor, key))


def _held(value: Any) -> Entry:
    array = np.asarray(value)
    kind = Float if is_half(array.dtype) else _NUMPY_KINDS.get(array.dtype.kind)
    return Entry(array.shape, array.dtype.name, kind, array.copy)


def in_memory(arrays: Mapping[str, Any]) -> Container:
    return Container({key: _held(value) for key, value in arrays.items()}, {})


def _meta(path: PathLike, metadata: dict[str, str]) -> dict[str, Any]:
    version = metadata.get(_VERSION_KEY)
    if version is None:
        return metadata
    if version not in [str(known) for known in range(1, VERSION + 1)]:
        raise FormatError(
            f"{path} has format version {version}, but this monotensor reads versions up to {VERSION}; "
            "upgrade it with `pip install --upgrade monotensor`"
        )
    try:
        meta = json.loads(metadata[_META_KEY])
    except (KeyError, ValueError, RecursionError):
        meta = None
    if not isinstance(meta, dict):
        raise FormatError(f"the metadata of {path} is damaged; save the file again")
    return meta


@contextmanager
def open_container(path: PathLike) -> Iterator[Container]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy") as file:
            entries = {key: _stored(file, key) for key in file.keys()}  # noqa: SIM118 (it is not a dict)
            yield Container(entries, _meta(path, file.metadata() or {}))
    except SafetensorError as error:
        raise FormatError(
            f"{path} is truncated, or is not a safetensors file ({error}); fetch it again, or convert it to safetensors"
        ) from None


def write_container(path: PathLike, arrays: Mapping[str, NDArray[Any]], meta: Mapping[str, Any]) -> None:
    from safetensors.numpy import save

    try:
        text = json.dumps({**meta})
    except (TypeError, ValueError) as error:
        raise DTypeError(f"meta must be a dict of JSON data: {error}; convert a tensor with .tolist()") from None
    # safetensors writes an array's memory as it lies, whatever its strides.
    dense = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    dense |= {key: array[..., None].view(float64) for key, array in dense.items() if array.dtype == complex128}
    write_atomically(path, save(dense, {_VERSION_KEY: str(VERSION), _META_KEY: text}))
