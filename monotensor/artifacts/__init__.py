"""Writes a program as a folder that runs without the engine: a C library with its wrappers, or a GPU package."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from monotensor.artifacts.deployment import Deployment
from monotensor.artifacts.gpu import build_gpu_package
from monotensor.artifacts.names import check_name
from monotensor.artifacts.package import build_package
from monotensor.artifacts.publish import publish_package
from monotensor.backends.wgpu import Wgpu
from monotensor.codegen.passes import optimise
from monotensor.codegen.passes.products import unpad_weights
from monotensor.codegen.plan import Plan, plan_program
from monotensor.codegen.source import Source
from monotensor.tensors.backend import Backend


def write_artifact(
    plan: Plan, folder: Path, name: str, deployment: Deployment, evaluator: Backend, traced: Source | None
) -> Path:
    """Write the package `folder/name`, and give its path.

    A plan's weights may have been enlarged for speed, so one for a microcontroller starts again from what was `traced`.
    """
    check_name(name)
    if deployment.variants[0].compact:
        graph = (
            unpad_weights(plan.source.graph, evaluator) if traced is None else optimise(traced.graph, evaluator, True)
        )
        plan = plan_program(replace(plan.source, graph=graph))
    with TemporaryDirectory(prefix="monotensor-") as scratch:
        return publish_package(build_package(plan, Path(scratch), name, deployment), folder)


def write_gpu_artifact(source: Source, folder: Path, name: str, backend: Wgpu) -> Path:
    check_name(name)
    with TemporaryDirectory(prefix="monotensor-") as scratch:
        return publish_package(build_gpu_package(source, Path(scratch), name, backend), folder)
