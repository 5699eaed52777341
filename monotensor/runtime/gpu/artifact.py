"""Loads a GPU artifact: its manifest, its code and its weights."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..artifact import MANIFEST, read_manifest
from ..errors import FormatError
from .device import Device
from .program import GpuProgram

CODE, WEIGHTS = "code.json", "weights.bin"


def checksum(manifest: dict[str, Any], code: bytes, weights: Any) -> str:
    """Of all three files. The weights' part is a CRC, which takes less time than sending them to the device."""
    described = json.dumps(manifest | {"checksum": zlib.crc32(weights)})
    return hashlib.sha256(described.encode() + code).hexdigest()


def mapped(path: Path) -> Any:
    return np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)


def load(folder: Path, device: Device | None = None) -> GpuProgram:
    """The program, on a device of its own unless one is given."""
    manifest = read_manifest(folder / MANIFEST)
    try:
        code, weights = (folder / CODE).read_bytes(), mapped(folder / WEIGHTS)
    except OSError as error:
        raise FormatError(f"{folder} is not whole ({error}); copy or build the artifact again") from None
    if manifest.get("checksum") != checksum(manifest, code, weights):
        files = f"{MANIFEST}, {CODE} or {WEIGHTS}"
        raise FormatError(f"{files} in {folder} is damaged, or from another build; copy or build the artifact again")
    return GpuProgram(
        device or Device(), manifest, json.loads(code), lambda at, shape, dtype: np.ndarray(shape, dtype, weights, at)
    )
