"""Builds the package of the backend ndarray for one target, and checks it wherever it can be run."""

import shutil
import threading
from dataclasses import replace
from pathlib import Path

from monotensor.artifacts.deployment import Deployment, default_target
from monotensor.artifacts.emulation import EmulatedSession, Emulator, emulator_for
from monotensor.artifacts.ledger import ledger_lines
from monotensor.artifacts.package import build_package
from monotensor.backends.ndarray import NdArray
from monotensor.backends.ndarray.tuning import tuned
from monotensor.cli.oracle import check_sessions
from monotensor.cli.report import Report
from monotensor.codegen.explain import signature_of
from monotensor.codegen.passes import optimise
from monotensor.codegen.plan import plan_program
from monotensor.codegen.source import Source
from monotensor.codegen.target import Target, runs_here
from monotensor.runtime.artifact import LEDGER, MANIFEST, Artifact, read_manifest
from monotensor.runtime.errors import BackendError
from monotensor.runtime.session import Session
from monotensor.tensors.backend import Backend

_PATIENCE = 60  # seconds for a check under an emulator, which can be a thousand times slower than the chip


def build_native(
    source: Source, backend: NdArray, deployment: Deployment, scratch: Path, name: str, report: Report
) -> tuple[Path, list[str]]:
    report.stage("Optimising")
    plan = plan_program(replace(source, graph=optimise(source.graph, backend, deployment.variants[0].compact)))
    if backend.tunes:
        report.stage("Tuning")
        plan = tuned(plan, next(filter(runs_here, deployment.variants_for(plan))), backend.threads)
    package = build_package(plan, scratch, name, deployment, report.stage)
    manifest, given = read_manifest(package / MANIFEST), (package, deployment, source, backend, report)
    if deployment.platform == default_target():
        verdicts = [_check_here(*given)]
    else:
        verdicts = list(dict.fromkeys(_check_emulated(target, *given) for target in deployment.variants_for(plan)))
    lines = [f"{name}.{signature_of(entry)}" for entry in plan.entries]
    if deployment.variants[0].system == "bare" or (deployment.max_ram, deployment.max_flash) != (None, None):
        lines += ledger_lines(manifest[LEDGER])
    else:
        lines.append(f"{manifest['library']} has {(package / manifest['library']).stat().st_size:,} bytes")
    return package, [*lines, *verdicts]


def _check_here(package: Path, deployment: Deployment, source: Source, backend: Backend, report: Report) -> str:
    artifact = Artifact(package, package.name)
    if not artifact.variants:
        return f"NOT CHECKED: this CPU cannot run code for {deployment.cpu or deployment.target}"
    report.stage("Checking against the float64 oracle")
    error = check_sessions({name: Session(artifact.program(name)) for name in artifact.variants}, source, backend)
    return f"checked {', '.join(artifact.variants)}: largest relative error {error:.1e}"


def _check_emulated(
    target: Target, package: Path, deployment: Deployment, source: Source, backend: Backend, report: Report
) -> str:
    if (emulator := emulator_for(target)) is None:
        return f"NOT CHECKED: this machine cannot run code for {deployment.cpu or deployment.target}"
    if shutil.which(emulator) is None:
        return f"NOT CHECKED: code for {deployment.target} needs {emulator} to run here, which is not installed"
    report.stage(f"Checking under {emulator}")
    try:
        process = Emulator(package, target)
    except BackendError as error:
        return f"NOT CHECKED: {emulator} cannot start it: {error.message}"
    late = threading.Event()

    def give_up() -> None:
        late.set()
        process.interrupt()

    timer = threading.Timer(_PATIENCE, give_up)
    timer.start()
    try:
        worst = check_sessions({target.name: EmulatedSession(process)}, source, backend)
    except MemoryError as error:
        return f"NOT CHECKED: {error}"
    except BackendError:
        if not late.is_set():
            raise
        return f"NOT CHECKED: {emulator} had not finished after {_PATIENCE} s"
    finally:
        timer.cancel()
        process.close()
    return f"checked {target.name} under {emulator}: largest relative error {worst:.1e}"
