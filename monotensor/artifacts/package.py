"""Builds the package of an artifact in a scratch folder."""

import hashlib
import json
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from monotensor.artifacts import c_files
from monotensor.artifacts.interface import render_interface
from monotensor.artifacts.linker import link, require_linker, write_weights
from monotensor.artifacts.names import check_entry_name
from monotensor.artifacts.processor import BASELINE, PORTABLE, instruction_sets
from monotensor.artifacts.samples import sample_sizes
from monotensor.backends.ndarray.native import program_object
from monotensor.codegen.cpu.llvm.toolchain import object_code
from monotensor.codegen.manifest import manifest
from monotensor.codegen.plan import Plan
from monotensor.codegen.target import Target
from monotensor.runtime.artifact import MANIFEST, library_file, variant_prefix

_MODULE = '''\
"""{name}: a program specialised by monotensor. It needs only NumPy; manifest.json has its signature."""

from pathlib import Path as _Path

from ._runtime import artifact as _artifact
from ._runtime.errors import BackendError, BoundsError, DTypeError, Error, FormatError, ShapeError
from ._runtime.session import Session

_program = _artifact.Artifact(_Path(__file__).parent, "{name}").program()
_default = Session(_program)

{entries}
reset, get_state, set_state = _default.reset, _default.get_state, _default.set_state


def session() -> Session:
    """A new session, which shares the code and the weights and has state of its own."""
    return _default.session()


def set_threads(threads: int) -> None:
    """How many threads a call may use. At first: MONOTENSOR_THREADS, or as many as the process may use."""
    _artifact.set_threads(_program, threads)
'''


def build_package(
    plan: Plan, scratch: Path, name: str, target: str | None, stage: Callable[[str], object] = lambda _: None
) -> Path:
    """Build the package under an empty folder, and give its path. `stage` is told of each step as it starts."""
    target = target or PORTABLE
    targets, entries = instruction_sets(target), plan.source.entries
    for entry in entries:
        check_entry_name(entry.name)
    require_linker()
    objects = []
    for variant in targets:
        stage(f"Compiling for {variant.name}")
        objects.append(program_object(plan, variant, variant_prefix(variant.name))[0])

    stage("Linking")
    package = scratch / name
    (package / "_runtime").mkdir(parents=True)
    with write_weights(plan, scratch).open("rb") as weights:
        build = hashlib.file_digest(weights, "sha256")
    build.update(b"".join(objects))
    facts = _describe(plan, name, target, targets) | {"build": build.hexdigest()}
    link([object_code(render_interface(facts, targets), BASELINE), *objects], scratch, package / library_file(name))

    sizes = [sample_sizes(entry, 2) or {size.name: size.low for size in entry.sizes} for entry in entries]
    bound = "\n".join(f"{entry.name} = _default.{entry.name}" for entry in entries)
    files = {
        "__init__.py": _MODULE.format(name=name, entries=bound),
        MANIFEST: json.dumps(facts, indent=2) + "\n",
        f"{name}.h": c_files.header(facts),
        "example.c": c_files.example(facts, sizes),
    }
    for source in resources.files("monotensor.runtime").iterdir():
        if source.name.endswith(".py"):
            files[f"_runtime/{source.name}"] = source.read_text("utf-8")
    for file, text in files.items():
        (package / file).write_text(text, "utf-8")
    return package


def _describe(plan: Plan, name: str, target: str, targets: Sequence[Target]) -> dict[str, Any]:
    advice = "use a newer CPU" if target == PORTABLE else f"build it for the target {PORTABLE}"
    return dict(manifest(plan)) | {
        "name": name,
        "target": target,
        "variants": {variant.name: list(variant.needs) for variant in targets},
        "unsupported": f"this CPU lacks instructions that {name} needs ({', '.join(targets[-1].needs)}); {advice}",
    }
