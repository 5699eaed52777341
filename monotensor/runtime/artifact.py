"""Loads an artifact: its manifest, and the library that holds its code and weights."""

import binascii
import ctypes
import json
import os
import struct
from typing import Any

import numpy as np

from . import abi
from .errors import BackendError, FormatError
from .program import Program
from .threads import check_threads, default_threads

MANIFEST = "manifest.json"
LEDGER = "ledger"  # the manifest's count of bytes, which is known only after the digest has gone into the library

# The symbols that a library exports besides its C functions.
WEIGHTS = "weights"
DIGEST = "digest"  # of the manifest, as text
CHOSEN = "chosen"  # int32: the number of the best variant that this CPU runs, or -1
ON_LOAD = "on_load"  # sets it

# By an ELF file's magic and class: the offset, entry size and length of its section table.
_ELF = {b"\x7fELF\1": "<32xI10xHH", b"\x7fELF\2": "<40xQ10xHH"}
_REBUILD = "copy or build the artifact again"


def library_symbol(name: str, symbol: str) -> str:
    """With the dots it cannot clash with a C function, and with the name not with another static library's."""
    return f"monotensor.{name}.{symbol}"


def variant_prefix(name: str, variant: str) -> str:
    return library_symbol(name, f"{variant}.")


def digest(manifest: dict[str, Any]) -> str:
    """Ties a manifest to its library: the build's hash tells another build, and the checksum tells damage."""
    return f"{manifest.get('build')} {binascii.crc32(json.dumps(manifest | {LEDGER: None}).encode()):08x}"


def read_manifest(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            manifest = json.load(file)
        newer = manifest["format"] > abi.FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is missing or damaged ({type(error).__name__}: {error}); {_REBUILD}") from None
    if newer:
        raise FormatError(f"{path} has format {manifest['format']}, newer than {abi.FORMAT_VERSION}; {_REBUILD}")
    return manifest


def _is_whole(path: str) -> bool:
    """Linux would map a short file, and crash on reading past its end. The section table comes last."""
    with open(path, "rb") as file:
        head = file.read(64).ljust(64, b"\0")
    if head[:5] not in _ELF:
        return False
    table, entry, entries = struct.unpack_from(_ELF[head[:5]], head)
    return bool(os.path.getsize(path) >= table + entry * entries)


def _open_library(path: str, platform: object) -> ctypes.CDLL:
    try:
        if path.endswith(".so") and not _is_whole(path):
            raise FormatError(f"{path} is truncated or damaged; {_REBUILD}")
        return ctypes.CDLL(os.path.realpath(path))
    except OSError as error:
        raise FormatError(f"{path} cannot be loaded ({error}); it must be whole, and on {platform}") from None


class Artifact:
    """The files in a package's folder, checked against each other. This CPU is known to run `variants`."""

    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        described = os.path.join(folder, MANIFEST)
        self._name, self._manifest = name, read_manifest(described)
        # The manifest has not been checked yet, so it may say which of the package's libraries to load, but no more.
        files = (f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll")
        self._file = next((file for file in files if file == self._manifest.get("library")), files[0])
        self._library = _open_library(os.path.join(folder, self._file), self._manifest.get("platform"))
        if ctypes.string_at(self._address(DIGEST)).decode(errors="replace") != digest(self._manifest):
            raise FormatError(
                f"{described} is damaged, or belongs to another build of {self._file}; {_REBUILD}. "
                "If this process has loaded an earlier build from the same path, restart it"
            )
        chosen = ctypes.c_int32.from_address(self._address(CHOSEN)).value
        needs: dict[str, list[str]] = self._manifest["variants"]
        known = set(list(needs.values())[chosen]) if chosen >= 0 else None
        self.variants = [name for name in needs if known is not None and known.issuperset(needs[name])]

    def _address(self, symbol: str) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(self._library, library_symbol(self._name, symbol)))
        except ValueError:
            raise FormatError(f"{self._file} is not this artifact's library; {_REBUILD}") from None

    def program(self, variant: str | None = None) -> Program:
        """The program for one instruction set, by default the best."""
        if not self.variants:
            raise BackendError(self._manifest["unsupported"])
        prefix = f"{variant or self.variants[0]}."
        mapped = (ctypes.c_uint8 * self._manifest["weight_bytes"]).from_address(self._address(WEIGHTS))
        weights = np.frombuffer(memoryview(mapped).toreadonly(), np.uint8)
        pool = self._address(abi.POOL_RUN)
        return Program(self._manifest, lambda symbol: self._address(prefix + symbol), weights, pool, default_threads())


def set_threads(program: Program, threads: int) -> None:
    program.pool[1] = check_threads(threads)
