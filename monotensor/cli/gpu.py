"""Builds the package of the backend wgpu, and checks it on the adapter that is here."""

from pathlib import Path

from monotensor.artifacts.gpu import build_gpu_package
from monotensor.backends.wgpu import Wgpu
from monotensor.backends.wgpu.build import EVALUATOR, GpuBuild
from monotensor.cli.inspection import signature_line
from monotensor.cli.oracle import check_sessions
from monotensor.cli.report import Report
from monotensor.codegen.source import Source
from monotensor.runtime.gpu.artifact import load
from monotensor.runtime.session import Session
from monotensor.tensors.selection import use_backend


def build_gpu(source: Source, backend: Wgpu, scratch: Path, name: str, report: Report) -> tuple[Path, list[str]]:
    report.stage("Optimising")
    package = build_gpu_package(GpuBuild.optimised(source), scratch, name, backend, report.stage)
    report.stage(f"Checking against the float64 oracle, on {backend.device}")
    program = load(package, backend.gpu)
    with use_backend(EVALUATOR):
        error = check_sessions({backend.device: Session(program)}, source, EVALUATOR)
    lines = [f"{name}.{signature_line(entry)}" for entry in program.manifest["entries"]]
    count = len(program.code["shaders"])
    size = f"{count} shader{'s' * (count != 1)}, and {program.manifest['weight_bytes']:,} bytes of weights"
    return package, [*lines, size, f"checked on {backend.device}: largest relative error {error:.1e}"]
