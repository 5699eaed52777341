"""Builds the package of an artifact in a scratch folder."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from monotensor.artifacts import c_files
from monotensor.artifacts.deployment import Deployment
from monotensor.artifacts.interface import Interface
from monotensor.artifacts.javascript import javascript_files
from monotensor.artifacts.ledger import check_limits, deepest_stack, largest_workspace, make_ledger
from monotensor.artifacts.linker import Linker, library_file, write_weights
from monotensor.artifacts.names import check_entry_name
from monotensor.artifacts.python_files import python_files, write_files
from monotensor.artifacts.zig import require_linker
from monotensor.backends.ndarray.native import program_object
from monotensor.codegen.cpu.llvm.entry import render_program
from monotensor.codegen.cpu.llvm.toolchain import assembly, loaded_bytes
from monotensor.codegen.kernels.calls import Call
from monotensor.codegen.manifest import manifest
from monotensor.codegen.plan import Plan
from monotensor.codegen.samples import sample_call
from monotensor.runtime.artifact import LEDGER, MANIFEST, variant_prefix
from monotensor.runtime.errors import BackendError

_MODULE = '''\
"""{name}: a program specialised by monotensor. It needs only NumPy; manifest.json has its signature."""

from ._runtime import artifact as _artifact
from ._runtime.errors import BackendError, BoundsError, DTypeError, Error, FormatError, ShapeError
from ._runtime.session import Session

_program = _artifact.Artifact(__path__[0], "{name}").program()
{common}

def set_threads(threads: int) -> None:
    """How many threads a call may use. At first: MONOTENSOR_THREADS, or as many as the process may use."""
    _artifact.set_threads(_program, threads)
'''


def build_package(
    plan: Plan, scratch: Path, name: str, deployment: Deployment, stage: Callable[[str], object] = lambda _: None
) -> Path:
    """Build the package under an empty folder, and give its path. `stage` is told of each step as it starts."""
    targets, target = deployment.variants_for(plan), deployment.variants[-1]
    for entry in plan.source.entries:
        check_entry_name(entry.name, target)
    kernels = [launch.kernel for entry in plan.entries for launch in entry.launches]
    routines = [kernel.routine for kernel in kernels if isinstance(kernel, Call)]
    if collective := [routine for routine in routines if routine.is_collective]:
        raise BackendError(f"{collective[0]} needs the other processes of this job, so it cannot be saved in a program")
    require_linker()
    programs = []
    for variant in targets:
        stage(f"Compiling for {variant.name}")
        programs.append(program_object(plan, variant, variant_prefix(name, variant.name))[0])

    stage("Linking")
    package = scratch / name
    package.mkdir()
    with write_weights(plan, scratch).open("rb") as weights:
        build = hashlib.file_digest(weights, "sha256")
    build.update(b"".join(programs))
    facts: dict[str, Any] = _describe(plan, name, deployment) | {"build": build.hexdigest()}
    interface = Interface(facts, targets)
    linker = Linker(name, target, scratch, interface.exports, bool(routines))
    objects = linker.link(str(interface.module), programs, plan.weight_bytes)

    code_bytes, stack_bytes = (package / facts["library"]).stat().st_size - plan.weight_bytes, None
    if target.system == "bare":  # an archive is mostly names and relocations, which stay out of the firmware
        code_bytes = sum(loaded_bytes(file.read_bytes()) for file in objects)
        sources = (str(interface.module), render_program(plan, target, variant_prefix(name, target.name)))
        stack_bytes = deepest_stack("".join(assembly(source, target) for source in sources))
    facts[LEDGER] = make_ledger(plan, code_bytes, stack_bytes)
    check_limits(name, facts[LEDGER], deployment)

    files = {MANIFEST: json.dumps(facts, indent=2) + "\n", f"{name}.h": c_files.header(facts)}
    if target.system == "wasm":
        files |= javascript_files(facts)
    elif target.system == "bare":
        files["example.c"] = c_files.bare_example(facts)
    else:
        files |= python_files(facts, _MODULE) | {"example.c": c_files.example(facts)}
    write_files(package, files)
    return package


def _describe(plan: Plan, name: str, deployment: Deployment) -> dict[str, Any]:
    platform, least = deployment.platform, deployment.variants[-1]
    portable = deployment.variants == Deployment(platform).variants
    advice = "use a newer CPU" if portable else f"build it for the target {platform}"
    return dict(manifest(plan)) | {
        "name": name,
        "backend": "ndarray",
        "target": deployment.target,
        "platform": platform,
        "cpu": deployment.cpu,
        "features": deployment.features,
        "library": library_file(name, least),
        "variants": {variant.name: list(variant.needs) for variant in deployment.variants_for(plan)},
        "unsupported": f"this CPU lacks instructions that {name} needs ({', '.join(least.needs)}); {advice}",
        "workspace_bytes": [largest_workspace(entry) for entry in plan.entries],
        "samples": [sample_call(entry) for entry in plan.entries],
    }
