"""The stages of `monotensor specialize`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from monotensor.artifacts.linker import require_linker
from monotensor.artifacts.names import check_name
from monotensor.artifacts.package import build_package
from monotensor.artifacts.processor import instruction_sets
from monotensor.artifacts.project import PROJECT, listed_artifacts
from monotensor.artifacts.publish import publish_package, replaceable_files
from monotensor.cli.inputs import parse_inputs, parse_sizes, specs_for
from monotensor.cli.locate import locate, split_reference
from monotensor.cli.oracle import check_artifact
from monotensor.cli.report import Report, UsageError
from monotensor.codegen.explain import signature_of
from monotensor.codegen.passes import optimise
from monotensor.codegen.plan import plan_program
from monotensor.codegen.source import Source
from monotensor.io import load
from monotensor.runtime.artifact import Artifact, library_file
from monotensor.tensors.backend import Backend
from monotensor.tensors.module import Module
from monotensor.tensors.selection import use_backend
from monotensor.transforms.specialize import as_entries, cpu_backend
from monotensor.transforms.tracing import trace

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Request:
    model: str
    inputs: list[str]
    sizes: list[str]
    backend: str | None
    name: str | None
    output: Path
    weights: Path | None
    random_weights: bool
    target: str


def run_stages(request: Request, report: Report) -> None:
    name = split_reference(request.model)[1].rpartition(".")[2].lower() if request.name is None else request.name
    # Whatever can be refused without the model is refused first, as loading and compiling take a while.
    check_name(name)
    instruction_sets(request.target)
    require_linker()
    if request.output.exists() and not request.output.is_dir():
        raise UsageError(f"{request.output} is not a folder; choose another with -o")
    replaceable_files(request.output / name)
    backend = cpu_backend(request.backend)

    with use_backend(backend), TemporaryDirectory(prefix="monotensor-") as scratch:
        source = _traced(request, backend, report)
        report.stage("Optimising")
        plan = plan_program(replace(source, graph=optimise(source.graph, backend)))
        built = build_package(plan, Path(scratch), name, request.target, report.stage)
        artifact = Artifact(built, name)
        if artifact.variants:
            report.stage("Checking against the float64 oracle")
            error = check_artifact(artifact, source, backend)
            verdict = f"checked {', '.join(artifact.variants)}: largest relative error {error:.1e}"
        else:
            verdict = f"NOT CHECKED: this CPU cannot run code for {request.target}"
        report.stage("Writing")
        package = publish_package(built, request.output)

    lines = [f"\nWrote {package} ({(package / library_file(name)).stat().st_size / 1e6:.2f} MB)"]
    lines += [f"{name}.{signature_of(entry)}" for entry in plan.entries] + [verdict]
    if listed_artifacts(request.output) is None:
        lines.append(f"{request.output / PROJECT} is yours and was left alone; list {name} in it to install with pip")
    report.say("\n  ".join(lines))


def _traced(request: Request, backend: Backend, report: Report) -> Source:
    inputs, sizes = parse_inputs(request.inputs), parse_sizes(request.sizes)
    report.stage(f"Loading {request.model}")
    model = locate(request.model, inputs)
    if request.weights is not None:
        owner = getattr(model, "__self__", model)
        if not isinstance(owner, Module):
            raise UsageError(f"--weights needs a Module, which {request.model} is not; call mt.load in its own code")
        load(request.weights, owner)

    report.stage("Tracing")
    if isinstance(model, Mapping) and (inputs or sizes):
        raise UsageError(f"{request.model} is a dict of entry points with their own specs; drop --input and --size")
    specs = [] if isinstance(model, Mapping) else specs_for(model, inputs, sizes, backend)
    traced = trace(as_entries(model, specs), backend, training=False)
    if traced.untrained and not request.random_weights:
        more = len(traced.untrained) - _NAMES_SHOWN
        shown = ", ".join(traced.untrained[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
        raise UsageError(
            f"these parameters were never loaded or trained: {shown}. "
            "Load them with --weights FILE, or keep their random values with --random-weights"
        )
    return traced.source
