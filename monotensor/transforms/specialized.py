"""`Specialized`: a compiled program with its default session, and the means to look into it."""

import ctypes
import os
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, final

import numpy as np

from monotensor.backends.ndarray import NdArray, native
from monotensor.codegen.cpu.llvm.entry import TIMES
from monotensor.codegen.explain import Stage, explain, signature_of, summary
from monotensor.codegen.memory import byte_size
from monotensor.codegen.plan import Plan, plan_program
from monotensor.codegen.source import Source
from monotensor.codegen.target import best_here, runs_here, variants
from monotensor.runtime.errors import DTypeError, ShapeError, TraceError
from monotensor.runtime.session import Session
from monotensor.runtime.signature import Array
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.functions.operands import as_shape, is_tensor
from monotensor.tensors.symbolic import Size, Variable, substitute

_PROFILED_CALLS = 15


def _tensors_as_arrays(leaves: list[Any]) -> tuple[list[Any], Any]:
    """If any input is a tensor, the results are tensors on its backend."""
    wrap = None
    for number, leaf in enumerate(leaves):
        if is_tensor(leaf):
            if TRANSFORM.get() is not None:
                raise TraceError("a specialised program cannot be traced; call the function that it was made from")
            leaves[number], wrap = leaf.backend.to_numpy(leaf), wrap or leaf.backend.from_numpy
    return leaves, wrap


@dataclass(frozen=True)
class Profile:
    """Each launch in words, with its median time in microseconds."""

    launches: list[tuple[str, float]]

    @property
    def total(self) -> float:
        return sum(time for _, time in self.launches)

    def __repr__(self) -> str:
        lines = [f"{time:10.1f} µs {time / (self.total or 1):6.1%}  {name}" for name, time in self.launches]
        return "\n".join([*lines, f"{self.total:10.1f} µs in all"])


@final
class Specialized(Session):
    """What `mt.specialize` gives. Call it with NumPy arrays or with tensors, by position or by name, and `out=`."""

    def __init__(self, source: Source, backend: NdArray, target: str | None = None) -> None:
        self._backend, self._target_name, self._target = backend, target, best_here(target or "native")
        plan = plan_program(source)
        loaded = native.load(plan, native.lay_out_weights(plan), self._target, backend.threads)
        self._held: Plan | None = plan
        self._facts = {"code_bytes": loaded.code_bytes, "from_cache": loaded.from_cache}
        super().__init__(loaded.program, _tensors_as_arrays)

    @property
    def _plan(self) -> Plan:
        self._lanes.open()
        assert self._held is not None
        return self._held

    def _entry_number(self, entry: str | None) -> int:
        names = [each.name for each in self._plan.source.entries]
        if entry not in names and (entry is not None or len(names) > 1):
            raise DTypeError(f"say which entry point is meant, with entry= one of {names}")
        return 0 if entry is None else names.index(entry)

    def explain(self, stage: Stage = "plan") -> str:
        """The launches, what each one fuses and why it ends there; or the code at another stage.

        The stages are "graph", "plan", "kernels", "loops", "llvm" and "assembly".
        """
        return explain(self._plan, self._target, stage)

    def profile(self, *args: Any, entry: str | None = None, **named: Any) -> Profile:
        """Time each launch of a call, in a copy of the program that reads the clock. The state is left alone."""
        plan, program = self._plan.entries[self._entry_number(entry)], self._lanes.open()
        timed = native.load(self._plan, program.weights, self._target, int(program.pool[1]), timed=True)
        clock = (ctypes.c_int64 * len(plan.launches)).from_address(timed.code.address(TIMES))
        session, state, times = Session(timed.program, self._adapter), self.get_state(), []
        for _ in range(_PROFILED_CALLS):
            session.set_state(state)
            getattr(session, plan.entry.name)(*args, **named)
            times.append(np.array(clock) / 1000)
            ctypes.memset(clock, 0, ctypes.sizeof(clock))
        return Profile(list(zip(map(summary, plan.launches), np.median(times, axis=0).tolist(), strict=True)))

    def memory_ledger(self, entry: str | None = None, /, **sizes: int) -> dict[str, int]:
        """The bytes of each buffer that a call with these sizes uses. Together they are all that it uses."""
        number = self._entry_number(entry)
        plan, signature = self._plan.entries[number], self._lanes.open().manifest["entries"][number]
        if set(sizes) != set(signature["sizes"]):
            raise ShapeError(f"memory_ledger needs the sizes {signature['sizes']}, but got {list(sizes)}")
        for size in sizes.values():
            as_shape("memory_ledger", size)
        self._lanes.open().measure(number, sizes)
        ledger: dict[str, Size] = {"weights": self._plan.weight_bytes, "state": self._plan.state_bytes}
        ledger |= {f"workspace {i}": slot.size for i, slot in enumerate(plan.slots)}
        for role, infos, nodes in (
            ("input", signature["inputs"], plan.inputs),
            ("output", signature["outputs"], plan.outputs),
        ):
            ledger |= {f"{role} {info['name']}": byte_size(node) for info, node in zip(infos, nodes, strict=True)}
        values: dict[Variable, Size] = {size: int(sizes[size.name]) for size in plan.entry.sizes}
        return {name: int(substitute(size, values)) for name, size in ledger.items()}

    def metadata(self) -> dict[str, Any]:
        """The signature, the target and the sizes of the program, as JSON data."""
        program, launches = self._lanes.open(), [x for entry in self._plan.entries for x in entry.launches]
        counts = {"launches": len(launches), "kernels": len({launch.kernel.key for launch in launches})}
        place = {"backend": self._backend.name, "target": self._target.name, "cpu": self._target.cpu}
        return deepcopy(dict(program.manifest)) | place | counts | self._facts | {"threads": int(program.pool[1])}

    @cached_property
    def njit(self) -> Any:
        """This function for use inside `@numba.njit` code; with several entry points, an object that has each."""
        from monotensor.backends.ndarray.njit import as_njit

        entries = enumerate(self._plan.source.entries)
        functions = {entry.name: as_njit(self._lanes.open(), number, self._lanes.state) for number, entry in entries}
        return next(iter(functions.values())) if len(functions) == 1 else SimpleNamespace(**functions)

    def save(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        target: str | None = None,
        *,
        cpu: str | None = None,
        features: str | None = None,
        max_ram: int | None = None,
        max_flash: int | None = None,
    ) -> Path:
        """Write a package that runs without monotensor, and give its folder.

        Unless a target is named here or was named to `specialize`, it runs on any CPU of this platform. `cpu` and
        `features` name one chip of the target. Nothing is written if it needs more bytes than `max_ram` or `max_flash`.
        """
        from monotensor.artifacts import write_artifact
        from monotensor.artifacts.deployment import Deployment, default_target

        deployment = Deployment(target or self._target_name or default_target(), cpu, features, max_ram, max_flash)
        return write_artifact(self._plan, Path(folder), name, deployment, self._backend)

    def close(self) -> None:
        super().close()
        self._held = None

    def __copy__(self) -> "Specialized":
        return _unpickled(*self.__reduce__()[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._plan.source, self._backend, self._target_name, self.get_state())

    def __repr__(self) -> str:
        if self._held is None:
            return "Specialized(closed)"
        return f"Specialized({'; '.join(signature_of(entry) for entry in self._held.entries)})"


def _unpickled(source: Source, backend: NdArray, target: str | None, state: dict[str, Array]) -> Specialized:
    """The graph is compiled again, for whichever CPU this is."""
    fits = target is not None and any(map(runs_here, variants(target)))
    program = Specialized(source, backend, target if fits else None)
    program.set_state(state)
    return program
