"""Runs functions on the targets that this machine can only emulate."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import monotensor as mt
from monotensor.artifacts.deployment import Deployment
from monotensor.artifacts.emulation import EmulatedSession, Emulator, emulator_for
from monotensor.artifacts.package import build_package
from monotensor.codegen.passes import optimise
from monotensor.codegen.plan import plan_program
from monotensor.transforms.specialize import as_entries
from monotensor.transforms.tracing import trace
from tests.needs import need

FOREIGN = ("aarch64-linux", "armv7-linux", "riscv64-linux", "wasm32", "cortex-m4")
_PACKAGES = {
    "node": "nodejs",
    "musl-gcc": "musl-tools",
    "qemu-system-arm": "qemu-system-arm",
    "c++": "g++",
    "nm": "binutils",
}


def need_programs(*programs):
    for program in programs:
        package = _PACKAGES.get(program, "qemu-user" if program.startswith("qemu") else program)
        need(shutil.which(program), f"needs {program}, from the package {package}")


def built(folder, name, deployment, function, *specs):
    """A package, without the compile for this CPU that `mt.specialize` would start with."""
    backend = mt.get_backend("ndarray")
    source = trace(as_entries(function, specs), backend, None).source
    graph = optimise(source.graph, backend, deployment.variants[0].compact)
    return build_package(plan_program(replace(source, graph=graph)), Path(folder), name, deployment)


@dataclass(frozen=True)
class EmulatedPath:
    """Like a `Path` of tests.paths."""

    deployment: Deployment
    symbolic: bool = False
    slack = 0

    def __str__(self):
        words = (self.deployment.target, self.deployment.cpu, self.deployment.features)
        return "-".join([*filter(None, words), "symbolic" if self.symbolic else "static"])

    def emulator(self, function, *specs):
        target = self.deployment.variants[0]
        need_programs(emulator_for(target))
        with TemporaryDirectory() as folder:
            return Emulator(built(folder, "model", self.deployment, function, *specs), target)

    def prepare(self, function, *specs):
        return EmulatedSession(self.emulator(function, *specs)).run
