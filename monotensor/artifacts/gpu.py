"""Builds the package of a GPU program: shaders for any WebGPU device, the weights, and the runtime."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from monotensor.artifacts.linker import write_weights
from monotensor.artifacts.names import check_entry_name
from monotensor.artifacts.python_files import python_files, write_files
from monotensor.backends.wgpu import Wgpu
from monotensor.codegen.manifest import manifest
from monotensor.codegen.passes.rewrite import with_bodies
from monotensor.codegen.plan import plan_program
from monotensor.codegen.samples import sample_call
from monotensor.codegen.source import Source
from monotensor.codegen.wgsl.program import Lowering
from monotensor.codegen.wgsl.target import PORTABLE
from monotensor.runtime.artifact import MANIFEST
from monotensor.runtime.errors import FormatError
from monotensor.runtime.gpu.artifact import CODE, WEIGHTS, checksum, mapped
from monotensor.tensors.dtypes import float64

_MODULE = '''\
"""{name}: a GPU program specialised by monotensor. It needs NumPy and wgpu; manifest.json has its signature.

It opens the best adapter, or the one whose number or part of whose name is in MONOTENSOR_ADAPTER.
"""

from pathlib import Path as _Path

from ._runtime.errors import BackendError, BoundsError, DTypeError, Error, FormatError, ShapeError
from ._runtime.gpu import artifact as _artifact
from ._runtime.session import Session

_program = _artifact.load(_Path(__file__).parent)
adapter = _program.device.name
{common}'''


def build_gpu_package(
    source: Source, scratch: Path, name: str, backend: Wgpu, stage: Callable[[str], object] = lambda _: None
) -> Path:
    """Build the package under an empty folder, from a source that has been through the GPU's passes."""
    for entry in source.entries:
        check_entry_name(entry.name)
    if any(entry.name == "adapter" for entry in source.entries):
        raise FormatError("a GPU package has an `adapter` of its own; give that entry point another name")
    stage("Tuning and writing shaders" if backend.tunes else "Writing shaders")
    wide = any(node.dtype == float64 for graph in with_bodies(source.graph) for node in graph.nodes)
    target = replace(PORTABLE, has_float64=wide, has_int64=wide)
    plan = plan_program(source, target.bindings)
    code = json.dumps(Lowering(plan, target, backend.tuner(target)).code).encode()
    package = scratch / name
    package.mkdir()
    write_weights(plan, scratch).rename(package / WEIGHTS)
    (package / CODE).write_bytes(code)
    facts: dict[str, Any] = dict(manifest(plan)) | {"name": name, "backend": backend.name, "target": target.name}
    facts["samples"] = [sample_call(entry) for entry in plan.entries]
    facts["checksum"] = checksum(facts, code, mapped(package / WEIGHTS))
    write_files(package, python_files(facts, _MODULE, "gpu") | {MANIFEST: json.dumps(facts, indent=2) + "\n"})
    return package
