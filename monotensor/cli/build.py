"""The stages of `monotensor specialize`: trace a model, and build a package of it for each backend and target."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monotensor.artifacts.deployment import Deployment, default_target
from monotensor.artifacts.names import check_name
from monotensor.artifacts.project import PROJECT, listed_artifacts
from monotensor.artifacts.publish import publish_package, replaceable_files
from monotensor.artifacts.zig import require_linker
from monotensor.backends.ndarray import NdArray
from monotensor.backends.wgpu import Wgpu
from monotensor.cli.gpu import build_gpu
from monotensor.cli.inputs import parse_inputs, parse_sizes, specs_for
from monotensor.cli.locate import locate
from monotensor.cli.native import build_native
from monotensor.cli.onnx import load_model
from monotensor.cli.report import Report, UsageError
from monotensor.cli.request import Request, parse_bytes
from monotensor.cli.stamps import fingerprint, has_kernels, is_current, stamp
from monotensor.codegen.source import Source
from monotensor.codegen.target import runs_here
from monotensor.io import load
from monotensor.runtime.artifact import MANIFEST, read_manifest
from monotensor.runtime.errors import FormatError
from monotensor.tensors import random
from monotensor.tensors.backend import Backend
from monotensor.tensors.module import Module
from monotensor.tensors.quantization import precision_named
from monotensor.tensors.selection import get_backend, use_backend
from monotensor.transforms.precision import in_precision
from monotensor.transforms.specialize import as_entries, compiling_backend
from monotensor.transforms.tracing import trace

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Job:
    """One package. Only native code has a deployment."""

    backend: Backend
    deployment: Deployment | None
    package: Path


def jobs_for(request: Request) -> list[Job]:
    """Whatever can be refused without the model is refused here, as loading and compiling take a while."""
    precision_named(request.precision)
    jobs = list(_jobs(request))
    for job in jobs:
        if job.deployment is not None:
            _ = job.deployment.variants
            require_linker()
        if blocker := next((x for x in job.package.parents if x.exists() and not x.is_dir()), None):
            raise UsageError(f"{blocker} is not a folder; choose another with -o")
        replaceable_files(job.package)
    return jobs


def _jobs(request: Request) -> Iterator[Job]:
    """With several backends each adds its name to the package's. With several targets each has a folder."""
    backends = {backend.name: backend for backend in [*map(get_backend, request.backends)] or [get_backend()]}
    targets = list(dict.fromkeys(request.targets)) or [default_target()]
    chip = (request.cpu, request.features)
    limits = (parse_bytes(request.max_ram, "--max-ram"), parse_bytes(request.max_flash, "--max-flash"))
    if len(targets) > 1 and chip != (None, None):
        raise UsageError("--cpu and --features describe one chip, so they go with one --target")
    if "ndarray" not in backends and (request.targets or {*chip, *limits} != {None}):
        raise UsageError("--target, --cpu, --features, --max-ram and --max-flash are for the backend ndarray")
    tuning = NdArray(tune=True)
    for backend in backends.values():
        name = request.package_name + f"_{backend.name}" * (len(backends) > 1)
        try:
            check_name(name)  # before it is part of a path, where "" or "a/b" would name another folder
        except FormatError as error:
            raise UsageError(error.message + ". Give it one with --name" * (request.name is None)) from None
        if backend.name != "ndarray":
            yield Job(Wgpu(tune=True) if request.tune else backend, None, request.output / name)
            continue
        for target in targets:
            folder = request.output / target if len(targets) > 1 else request.output
            deployment = Deployment(target, *chip, *limits)
            if request.tune and not any(map(runs_here, deployment.variants)):
                raise UsageError(f"--tune times the program, but this CPU cannot run code for {request.cpu or target}")
            yield Job(tuning if request.tune else backend, deployment, folder / name)


def run_stages(request: Request, jobs: list[Job], report: Report, *, only_changed: bool = False) -> None:
    for backend, its_jobs in groupby(jobs, lambda job: job.backend):
        with use_backend(backend):
            source = _traced(request, backend, report)
            for job in its_jobs:
                origin = fingerprint(source, job.package.name, backend.name + " tuned" * request.tune, job.deployment)
                if only_changed and not has_kernels(source) and is_current(job.package, origin):
                    report.say(f"{job.package} is up to date")
                else:
                    _write(job, source, origin, report)


def build_one(job: Job, source: Source, scratch: Path, report: Report) -> tuple[Path, list[str]]:
    """Build and check one package under an empty folder. Gives its path, and lines that describe it."""
    backend = compiling_backend(job.backend)
    if isinstance(backend, Wgpu):
        return build_gpu(source, backend, scratch, job.package.name, report)
    assert job.deployment is not None
    return build_native(source, backend, job.deployment, scratch, job.package.name, report)


def _write(job: Job, source: Source, origin: str, report: Report) -> None:
    folder, name = job.package.parent, job.package.name
    with TemporaryDirectory(prefix="monotensor-") as scratch:
        built, lines = build_one(job, source, Path(scratch), report)
        if source.reduced is not None:
            lines.append(source.reduced.describe(read_manifest(built / MANIFEST)["weight_bytes"]))
        report.stage("Writing")
        stamp(built, origin)
        before = listed_artifacts(folder) or []
        publish_package(built, folder)
    listed = listed_artifacts(folder)
    if listed is None and (job.package / "__init__.py").exists():
        lines.append(f"{folder / PROJECT} is yours and was left alone; list {name} in it to install with pip")
    elif listed is not None and (dropped := [each for each in before if each not in (*listed, name)]):
        lines.append(f"a wheel is for one platform, so {folder / PROJECT} no longer lists {', '.join(dropped)}")
    report.say("\n  ".join([f"\nWrote {job.package}", *lines]))


def _traced(request: Request, backend: Backend, report: Report) -> Source:
    inputs, sizes = parse_inputs(() if request.is_onnx else request.inputs), parse_sizes(request.sizes)
    report.stage(f"Loading {request.model}")
    random.seed(0)  # so that random weights do not depend on what was built before
    if request.const and not request.is_onnx:
        raise UsageError("--const is for an ONNX file; in Python, bind the argument with functools.partial")
    model: Any = load_model(request) if request.is_onnx else locate(request.model, inputs)
    if request.weights is not None:
        owner = getattr(model, "__self__", model)
        if not isinstance(owner, Module):
            raise UsageError(f"--weights needs a Module, which {request.model} is not; call mt.load in its own code")
        load(request.weights, owner)

    report.stage("Tracing")
    if isinstance(model, Mapping) and (inputs or sizes):
        raise UsageError(f"{request.model} is a dict of entry points with their own specs; drop --input and --size")
    specs = [] if isinstance(model, Mapping) or request.is_onnx else specs_for(model, inputs, sizes, backend)
    if request.training and request.no_training:
        raise UsageError("--training and --no-training contradict each other; drop one")
    traced = trace(
        as_entries(model, specs), backend, list(request.training) or (False if request.no_training else None)
    )
    if traced.untrained and not request.random_weights:
        more = len(traced.untrained) - _NAMES_SHOWN
        shown = ", ".join(traced.untrained[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
        raise UsageError(
            f"these parameters were never loaded or trained: {shown}. "
            "Load them with --weights FILE, or keep their random values with --random-weights"
        )
    if (lower := precision_named(request.precision)) is not None:
        report.stage(f"Narrowing to {lower.name}")
    return in_precision(traced.source, lower)
