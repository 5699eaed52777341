"""A specialised program in this process, and the ways to look into it."""

from collections.abc import Callable
from typing import Any, final

from monotensor.backends.ndarray import native
from monotensor.backends.ndarray.tuning import tuned
from monotensor.codegen.explain import Stage, explain, summary
from monotensor.codegen.memory import byte_size
from monotensor.codegen.plan import plan_program
from monotensor.codegen.source import Source
from monotensor.codegen.target import Target
from monotensor.runtime.runnable import Runnable
from monotensor.tensors.symbolic import Size, Variable, substitute


@final
class NativeBuild:
    """Its source has been through the CPU's passes."""

    def __init__(self, source: Source, target: Target, threads: int, tune: bool) -> None:
        plan = plan_program(source)
        self.plan, self._target = tuned(plan, target, threads) if tune else plan, target
        self._loaded = native.load(self.plan, native.lay_out_weights(self.plan), target, threads)
        self.program = self._loaded.program

    def explain(self, stage: Stage) -> str:
        return explain(self.plan, self._target, stage)

    def timed(self, entry: int) -> tuple[Runnable, Callable[[], list[tuple[str, float]]]]:
        """A copy of the program that reads the clock round each launch."""
        launches = self.plan.entries[entry].launches
        timed = native.load(self.plan, self.program.weights, self._target, int(self.program.pool[1]), timed=True)
        names = list(map(summary, launches))
        return timed.program, lambda: list(zip(names, timed.times(len(names)).tolist(), strict=True))

    def ledger(self, entry: int, sizes: dict[str, int]) -> dict[str, int]:
        plan, signature = self.plan.entries[entry], self.program.manifest["entries"][entry]
        ledger: dict[str, Size] = {"weights": self.plan.weight_bytes, "state": self.plan.state_bytes}
        ledger |= {f"workspace {i}": slot.size for i, slot in enumerate(plan.slots)}
        for role, infos, nodes in (
            ("input", signature["inputs"], plan.inputs),
            ("output", signature["outputs"], plan.outputs),
        ):
            ledger |= {f"{role} {info['name']}": byte_size(node) for info, node in zip(infos, nodes, strict=True)}
        values: dict[Variable, Size] = {size: int(sizes[size.name]) for size in plan.entry.sizes}
        return {name: int(substitute(size, values)) for name, size in ledger.items()}

    def facts(self) -> dict[str, Any]:
        code = {"code_bytes": self._loaded.code_bytes, "from_cache": self._loaded.from_cache}
        return {"target": self._target.name, "cpu": self._target.cpu, "threads": int(self.program.pool[1])} | code
