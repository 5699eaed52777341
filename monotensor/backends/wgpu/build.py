"""Compiles a graph for a device, and looks into the result."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, final

import numpy as np

from monotensor.backends.ndarray import NdArray
from monotensor.codegen.explain import Stage, explain
from monotensor.codegen.manifest import manifest
from monotensor.codegen.plan import Plan, plan_program
from monotensor.codegen.source import Source
from monotensor.codegen.wgsl.passes import optimise
from monotensor.codegen.wgsl.program import Lowering
from monotensor.codegen.wgsl.schedules.product import Tuner
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.runtime.errors import OptionError
from monotensor.runtime.gpu.arrays import DeviceArray, stored_bytes
from monotensor.runtime.gpu.device import Command, Device
from monotensor.runtime.gpu.program import GpuProgram
from monotensor.runtime.gpu.recording import Dispatch
from monotensor.runtime.runnable import Runnable
from monotensor.runtime.signature import Array, bind_sizes
from monotensor.tensors.graph import Graph

EVALUATOR = NdArray()  # for what is constant, which is worked out once, when a program is built


def load(
    device: Device, plan: Plan, target: GpuTarget, tuner: Tuner | None = None, *, lazy: bool = False
) -> tuple[GpuProgram, Lowering]:
    lowering, arrays = Lowering(plan, target, tuner), dict(plan.contents())
    return GpuProgram(device, manifest(plan), lowering.code, lambda offset, *_: arrays[offset], lazy), lowering


@final
class Compiled:
    """A graph as a function of device arrays, which overwrites the last `updated` of them."""

    def __init__(self, graph: Graph, updated: int, device: Device, target: GpuTarget, tuner: Tuner | None) -> None:
        plan = plan_program(Source.of(optimise(graph, EVALUATOR), updated), target.bindings)
        program = load(device, plan, target, tuner, lazy=True)[0]
        self._signature, self._lane, self._lock = program.manifest["entries"][0], program.lane({}), threading.Lock()
        self._signature["stateful"] = updated > 0

    def __call__(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        given = bind_sizes(self._signature, inputs)
        with self._lock:
            return self._lane.run(0, [given[name] for name in self._signature["sizes"]], inputs, stay=True)


@final
class GpuBuild:
    """A specialised program on a device. Its source has been through the GPU's passes."""

    def __init__(self, source: Source, device: Device, target: GpuTarget, tuner: Tuner | None) -> None:
        self.plan, self._target = plan_program(source, target.bindings), target
        self.program, self._lowering = load(device, self.plan, target, tuner)

    @staticmethod
    def optimised(source: Source) -> Source:
        return replace(source, graph=optimise(source.graph, EVALUATOR))

    def explain(self, stage: Stage) -> str:
        if stage == "loops":
            procedures = [each.procedure for out in self._lowering.scheduled.values() for each in out.written]
            return "\n\n".join(map(repr, procedures))
        if stage == "wgsl":
            return "\n".join(f"// shader {n}\n{x['code']}" for n, x in enumerate(self.program.code["shaders"]))
        if stage not in ("graph", "plan", "kernels"):
            raise OptionError(f"there is no stage called {stage!r}; choose from plan, graph, kernels, loops, wgsl")
        return explain(self.plan, self._target, stage)

    def dispatches(self, entry: int, sizes: dict[str, int]) -> list[Dispatch]:
        """Those of a call with some sizes, outside any branch or loop with a test."""
        sized = self.program.sized(entry, [sizes[name] for name in self.program.manifest["entries"][entry]["sizes"]])
        return [item for item in sized.items if isinstance(item, Dispatch)]

    def timed(self, entry: int) -> tuple[Runnable, Callable[[], list[tuple[str, float]]]]:
        """A copy that submits each dispatch alone and waits for it, less the time that an empty submit takes."""
        program, device, times = copy(self.program), self.program.device, defaultdict[Dispatch, float](float)

        def seconds(commands: Sequence[Command]) -> float:
            start = time.perf_counter()
            device.submit(commands)
            device.wait()
            return time.perf_counter() - start

        def submit(commands: Sequence[Command], *, clear: Any, read: Any) -> list[Array]:
            device.submit(clear=clear)
            idle = float(np.median([seconds([]) for _ in range(5)]))
            for command in commands:
                times[command.owner] += max(seconds([command]) - idle, 0)
            return device.submit(read=read)

        def taken() -> list[tuple[str, float]]:
            found = [(x.name + " (split)" * x.is_split, 1e6 * spent) for x, spent in times.items()]
            times.clear()
            return found

        program.submit = submit
        return program, taken

    def ledger(self, entry: int, sizes: dict[str, int]) -> dict[str, int]:
        described, signature = self.program.manifest, self.program.manifest["entries"][entry]
        sized = self.program.sized(entry, [sizes[name] for name in signature["sizes"]])
        ledger = {"weights": sum(stored_bytes(x.shape, x.dtype) for x in self.program.weights)}
        ledger["state"] = sum(stored_bytes(map(int, x["shape"]), np.dtype(x["dtype"])) for x in described["state"])
        ledger |= {f"{name} {number}": size for (name, number), size in sized.needs.items()}
        for x in signature["inputs"]:
            shape = [sizes[size] if isinstance(size, str) else size for size in x["shape"]]
            ledger[f"input {x['name']}"] = stored_bytes(shape, np.dtype(x["dtype"]))
        for x, dims in zip(signature["outputs"], sized.outputs, strict=True):
            ledger[f"output {x['name']}"] = stored_bytes(dims, np.dtype(x["dtype"]))
        return ledger

    def facts(self) -> dict[str, Any]:
        shaders = self.program.code["shaders"]
        code = {"shaders": len(shaders), "code_bytes": sum(len(shader["code"]) for shader in shaders)}
        return {"target": self._target.name, "adapter": self.program.device.name} | code
