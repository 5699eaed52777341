"""Loads an artifact: its manifest, and the library that holds its code and weights."""

import ctypes
import hashlib
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from . import abi
from .errors import BackendError, FormatError
from .program import Program
from .threads import check_threads, default_threads

MANIFEST = "manifest.json"

# The symbols that a library exports for this loader. With the dot, none can clash with a C function.
PREFIX = "monotensor."
WEIGHTS = PREFIX + "weights"
DIGEST = PREFIX + "digest"  # of the manifest, as text
CHOSEN = PREFIX + "chosen"  # int32: the number of the best variant that this CPU runs, or -1

_ELF = struct.Struct("<4s36xQ10xHH2x")  # the magic, and the offset, entry size and length of the section table
_REBUILD = "copy or build the artifact again"


def variant_prefix(variant: str) -> str:
    return f"{PREFIX}{variant}."


def library_file(name: str) -> str:
    return f"lib{name}.so"


def digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _read_manifest(path: Path) -> Any:
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format"] > abi.FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is missing or damaged ({type(error).__name__}: {error}); {_REBUILD}") from None
    if newer:
        raise FormatError(f"{path} has format {manifest['format']}, newer than {abi.FORMAT_VERSION}; {_REBUILD}")
    return manifest


def _open_library(path: Path) -> ctypes.CDLL:
    try:
        with path.open("rb") as file:
            magic, table, entry, entries = _ELF.unpack(file.read(_ELF.size).ljust(_ELF.size, b"\0"))
        # The section table comes last. The system would map a short file, and crash on reading past its end.
        if magic != b"\x7fELF" or path.stat().st_size < table + entry * entries:
            raise FormatError(f"{path} is truncated or damaged; {_REBUILD}")
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        raise FormatError(f"{path} cannot be loaded ({error}); it must be whole, and on x86-64 Linux") from None


class Artifact:
    """The files in a package's folder, checked against each other. `variants` are those that this CPU runs."""

    def __init__(self, folder: Path, name: str) -> None:
        self._name, self._manifest = name, _read_manifest(folder / MANIFEST)
        self._library = _open_library(folder / library_file(name))
        if ctypes.string_at(self._address(DIGEST)).decode(errors="replace") != digest(self._manifest):
            raise FormatError(
                f"{folder / MANIFEST} is damaged, or belongs to another build of {library_file(name)}; {_REBUILD}. "
                "If this process has loaded an earlier build from the same path, restart it"
            )
        chosen = ctypes.c_int32.from_address(self._address(CHOSEN)).value
        self.variants: list[str] = list(self._manifest["variants"])[chosen:] if chosen >= 0 else []

    def _address(self, symbol: str) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))
        except ValueError:
            raise FormatError(f"{library_file(self._name)} is not this artifact's library; {_REBUILD}") from None

    def program(self, variant: str | None = None) -> Program:
        """The program for one instruction set, by default the best."""
        if not self.variants:
            raise BackendError(self._manifest["unsupported"])
        prefix = variant_prefix(variant or self.variants[0])
        mapped = (ctypes.c_uint8 * self._manifest["weight_bytes"]).from_address(self._address(WEIGHTS))
        weights = np.frombuffer(memoryview(mapped).toreadonly(), np.uint8)
        pool = self._address(PREFIX + abi.POOL_RUN)
        return Program(self._manifest, lambda symbol: self._address(prefix + symbol), weights, pool, default_threads())


def set_threads(program: Program, threads: int) -> None:
    program.pool[1] = check_threads(threads)
