"""Finds the weights in a model's folder, and opens a checkpoint that is cut into shards as if it were one file."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from monotensor.io.container import Container, PathLike, open_container
from monotensor.runtime.errors import FormatError

_LARGEST_INDEX = 100 * 2**20  # bytes, which is also the limit of a safetensors header
_INDEX = ".index.json"


def _weights_in(folder: Path) -> Path:
    found = sorted(
        path.name for pattern in ("*.safetensors", f"*.safetensors{_INDEX}") for path in folder.glob(pattern)
    )
    indices = [name for name in found if name.endswith(_INDEX)]
    usual = [name for name in found if name.removesuffix(_INDEX) == "model.safetensors"]
    choices = usual or indices or found
    if len(choices) != 1:
        held = f"several checkpoints ({', '.join(choices)})" if choices else "no safetensors file"
        raise FormatError(f"the folder {folder} holds {held}; name the file to load")
    return folder / choices[0]


def _read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The name of the shard for each key, and the metadata."""
    if path.stat().st_size > _LARGEST_INDEX:
        raise FormatError(f"{path} is too large for an index of shards, which has at most {_LARGEST_INDEX:,} bytes")
    try:
        match json.loads(path.read_bytes()):
            case {"weight_map": dict(shards)} as index if all(isinstance(name, str) for name in shards.values()):
                return shards, dict(index.get("metadata") or {})
    except (ValueError, TypeError, RecursionError):
        pass
    raise FormatError(f"{path} is damaged, or is not an index of shards such as model.safetensors.index.json")


def _shard(index: Path, name: str) -> Path:
    # Links are not resolved, because every file of the Hugging Face cache is one that leads out of its folder.
    parts = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    if parts.anchor or ".." in parts.parts:
        raise FormatError(f"{index} names the shard {name!r}, which lies outside its folder")
    if not os.path.isfile(index.parent / name):  # noqa: PTH113 (it is false, too, for a name that no file can have)
        raise FormatError(f"{index} names the shard {name!r}, which is missing; fetch every shard into its folder")
    return index.parent / name


@contextmanager
def open_checkpoint(given: PathLike) -> Iterator[Container]:
    """A safetensors file, an index of shards, or a folder that holds one of those."""
    path = _weights_in(Path(given)) if Path(given).is_dir() else Path(given)
    with ExitStack() as stack:
        if not path.name.endswith(_INDEX):
            yield stack.enter_context(open_container(path))
            return
        names, meta = _read_index(path)
        paths = {name: _shard(path, name) for name in dict.fromkeys(names.values())}
        shards = {name: stack.enter_context(open_container(shard)) for name, shard in paths.items()}
        if lost := [f"{key} from {name}" for key, name in names.items() if key not in shards[name].entries]:
            raise FormatError(f"the shards do not match {path}; fetch them again. Missing are {', '.join(lost[:8])}")
        yield Container({key: shards[name].entries[key] for key, name in names.items()}, meta)
