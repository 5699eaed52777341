"""Named arrays and JSON metadata in a safetensors file that carries a format version."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.errors import DTypeError, FormatError
from monotensor.runtime.files import write_atomically
from monotensor.tensors.dtypes import Bool, Float, Int, Kind

PathLike: TypeAlias = str | os.PathLike[str]

VERSION = 1
_VERSION_KEY, _META_KEY = "monotensor.version", "monotensor.meta"
_KINDS: dict[str, type[Kind]] = {
    "BOOL": Bool,
    **dict.fromkeys(["I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"], Int),
    **dict.fromkeys(["BF16", "F16", "F32", "F64"], Float),
}


@dataclass(frozen=True)
class Entry:
    """What the header says of one array. `element` is the format's name for its type, such as `BF16`."""

    shape: tuple[int, ...]
    element: str

    @property
    def kind(self) -> type[Kind] | None:
        """None for a type that cannot be read."""
        return _KINDS.get(self.element)


class Container:
    """An open file. An array is read only when it is asked for."""

    def __init__(self, path: PathLike, file: Any) -> None:
        self._file = file
        self.meta = _meta(path, file.metadata() or {})
        headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is not a dict)
        self.entries = {key: Entry(tuple(header.get_shape()), header.get_dtype()) for key, header in headers.items()}

    def read(self, key: str) -> NDArray[Any]:
        """A new array, which does not depend on the file."""
        array: NDArray[Any] = self._file.get_tensor(key)
        # Generated code relies on a bool being 0 or 1, and a file may hold any byte.
        return array.view(np.uint8).astype(bool) if array.dtype == bool else array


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
    import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16, which safetensors looks up)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy") as file:
            yield Container(path, file)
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
    write_atomically(path, save(dense, {_VERSION_KEY: str(VERSION), _META_KEY: text}))
