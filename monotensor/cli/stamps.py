"""Tells whether a package is what building it again would give.

That depends on the traced graph and its weights, the options, and monotensor itself. So a change to any file that a
model reads or imports counts, and a change to a comment or a file's date does not.
"""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

from monotensor.artifacts.deployment import Deployment
from monotensor.codegen.passes.rewrite import with_bodies
from monotensor.codegen.source import Source
from monotensor.tensors.symbolic import key

_STAMP = ".monotensor-stamp"


@cache
def _toolchain() -> bytes:
    package = Path(__file__).parents[1]
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".js"))
    tools = ("llvmlite", "ziglang")
    versions = [found.version.encode() for tool in tools for found in metadata.distributions(name=tool)]
    return hashlib.sha256(b"".join([*versions, *[path.read_bytes() for path in sources]])).digest()


def fingerprint(source: Source, name: str, backend: str, deployment: Deployment | None) -> str:
    """A hash of all that a package is made from."""
    digest = hashlib.sha256(_toolchain())
    # A size prints without its bounds, and a node without its values.
    entries = [vars(x) | {"sizes": list(map(key, x.sizes)), "guards": list(map(str, x.guards))} for x in source.entries]
    state = [(label, array.dtype, array.shape) for label, array in source.state.items()]
    variants = deployment and deployment.variants
    digest.update(ascii((name, backend, deployment, variants, entries, state, source.graph)).encode())
    weights = [node.data for graph in with_bodies(source.graph) for node in graph.nodes if node.data is not None]
    for array in (*weights, *source.state.values()):
        digest.update(array.tobytes())
    return digest.hexdigest()


def has_kernels(source: Source) -> bool:
    """The graph holds only the name of an `mt.kernel`, so the fingerprint misses a change to its code."""
    return any("routine" in node.attributes for graph in with_bodies(source.graph) for node in graph.nodes)


def _lines(package: Path, origin: str, files: list[str]) -> list[str]:
    lines = [origin]
    for file in files:
        with (package / file).open("rb") as contents:
            lines.append(f"{hashlib.file_digest(contents, 'sha256').hexdigest()} {file}")
    return lines


def stamp(package: Path, origin: str) -> None:
    files = sorted(path.relative_to(package).as_posix() for path in package.rglob("*") if path.is_file())
    (package / _STAMP).write_text("\n".join(_lines(package, origin, files)) + "\n")


def is_current(package: Path, origin: str) -> bool:
    """Whether the package was made from this, and its files are as they were written."""
    try:
        lines = (package / _STAMP).read_text().splitlines()
        return lines[:1] == [origin] and lines == _lines(package, origin, [x.partition(" ")[2] for x in lines[1:]])
    except (OSError, ValueError):
        return False
