"""`Specialized`: a compiled program with its default session, and the means to look into it."""

import os
import uuid
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, final

import numpy as np

from monotensor.backends.ndarray import NdArray
from monotensor.backends.ndarray.build import NativeBuild
from monotensor.backends.wgpu import Wgpu
from monotensor.backends.wgpu.build import GpuBuild
from monotensor.codegen.explain import Stage, signature_of
from monotensor.codegen.plan import Plan
from monotensor.codegen.source import Source
from monotensor.codegen.target import best_here, runs_here, variants
from monotensor.runtime.errors import DTypeError, OptionError, ShapeError, TraceError
from monotensor.runtime.gpu.arrays import DeviceArray
from monotensor.runtime.session import Session
from monotensor.runtime.signature import Array
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, Transform
from monotensor.tensors.functions.operands import as_shape, is_tensor
from monotensor.tensors.tensor import AnyTensor
from monotensor.transforms.copies import ARRIVED, Build
from monotensor.transforms.sessions import LocalSession

_MICROCONTROLLER_BYTES = 16 << 20  # of weights, up to which the traced graph is kept for saving to one
_PROFILED_CALLS = 15


def _as_tensor(gpu: Wgpu, like: Backend, result: Array | DeviceArray) -> AnyTensor:
    return like.lift(gpu.wrap(result)) if isinstance(result, DeviceArray) else like.from_numpy(result)


def _tensors_as_arrays(gpu: Wgpu | None, leaves: list[Any]) -> tuple[list[Any], Any]:
    """If any input is a tensor, the results are tensors on its backend. Those on the program's GPU stay there."""
    wrap = None
    for number, leaf in enumerate(leaves):
        if is_tensor(leaf):
            if (transform := TRANSFORM.get()) and (transform.records or isinstance(leaf.backend, Transform)):
                raise TraceError("a specialised program cannot be traced; call the function that it was made from")
            leaves[number] = gpu.unwrap(leaf) if gpu and leaf.backend is gpu else leaf.backend.to_numpy(leaf)
            wrap = wrap or (leaf.backend.from_numpy if gpu is None else partial(_as_tensor, gpu, leaf.backend))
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
class Specialized(LocalSession):
    """What `mt.specialize` gives. Call it with NumPy arrays or with tensors, by position or by name, and `out=`."""

    def __init__(
        self, source: Source | Build, backend: NdArray | Wgpu, target: str | None = None, traced: Source | None = None
    ) -> None:
        self._backend, self._target_name = backend, target
        self._token = uuid.uuid4().hex  # which its copies have too, in any process
        self._held: Build | None
        self._held = _compiled(source, backend, target) if isinstance(source, Source) else source
        self._traced = traced if traced and self._held.plan.weight_bytes <= _MICROCONTROLLER_BYTES else None
        super().__init__(
            self._held.program, partial(_tensors_as_arrays, backend if isinstance(backend, Wgpu) else None)
        )

    @property
    def _build(self) -> Build:
        self._lanes.open()
        assert self._held is not None
        return self._held

    @property
    def _plan(self) -> Plan:
        return self._build.plan

    def _entry_number(self, entry: str | None) -> int:
        names = [each.name for each in self._plan.source.entries]
        if entry not in names and (entry is not None or len(names) > 1):
            raise DTypeError(f"say which entry point is meant, with entry= one of {names}")
        return 0 if entry is None else names.index(entry)

    def explain(self, stage: Stage = "plan") -> str:
        """The launches, what each one fuses and why it ends there; or the code at another stage.

        The stages are "graph", "plan", "kernels", "loops", and then "llvm" and "assembly", or "wgsl".
        """
        return self._build.explain(stage)

    def profile(self, *args: Any, entry: str | None = None, **named: Any) -> Profile:
        """Time each launch of a call, in a copy of the program. The state is left alone."""
        number = self._entry_number(entry)
        program, taken = self._build.timed(number)
        session, state, calls = Session(program, self._adapter), self.get_state(), []
        for _ in range(_PROFILED_CALLS):
            session.set_state(state)
            getattr(session, self._plan.source.entries[number].name)(*args, **named)
            calls.append(taken())
        medians = np.median([[time for _, time in call] for call in calls], axis=0).tolist()
        return Profile([(name, median) for (name, _), median in zip(calls[0], medians, strict=True)])

    def memory_ledger(self, entry: str | None = None, /, **sizes: int) -> dict[str, int]:
        """The bytes of each buffer that a call with these sizes uses. Together they are all that it uses."""
        number = self._entry_number(entry)
        signature = self._lanes.open().manifest["entries"][number]
        if set(sizes) != set(signature["sizes"]):
            raise ShapeError(f"memory_ledger needs the sizes {signature['sizes']}, but got {list(sizes)}")
        for size in sizes.values():
            as_shape("memory_ledger", size)
        self._lanes.open().measure(number, sizes)
        return self._build.ledger(number, {name: int(size) for name, size in sizes.items()})

    def metadata(self) -> dict[str, Any]:
        """The signature, the target and the sizes of the program, as JSON data."""
        program, launches = self._lanes.open(), [x for entry in self._plan.entries for x in entry.launches]
        counts: dict[str, Any] = {"launches": len(launches), "kernels": len({launch.kernel.key for launch in launches})}
        if (reduced := self._plan.source.reduced) is not None:
            counts |= {"float32_weight_bytes": reduced.float32_bytes, "error": reduced.error}
        return deepcopy(dict(program.manifest)) | {"backend": self._backend.name} | counts | self._build.facts()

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
        from monotensor.artifacts import write_artifact, write_gpu_artifact
        from monotensor.artifacts.deployment import Deployment, default_target

        if isinstance(self._backend, Wgpu):
            if {target, cpu, features, max_ram, max_flash} != {None}:
                raise OptionError(
                    "a GPU package runs on any WebGPU adapter; targets and limits are for backend='ndarray'"
                )
            return write_gpu_artifact(self._plan.source, Path(folder), name, self._backend)
        deployment = Deployment(target or self._target_name or default_target(), cpu, features, max_ram, max_flash)
        return write_artifact(self._plan, Path(folder), name, deployment, self._backend, self._traced)

    def close(self) -> None:
        super().close()
        self._held = self._traced = None
        ARRIVED.forget(self._token)

    def __copy__(self) -> "Specialized":
        twin = Specialized(self._build, self._backend, self._target_name, self._traced)
        twin.set_state(self.get_state())
        return twin

    def __dask_tokenize__(self) -> object:
        """Dask names tasks by this, and would otherwise hash the weights."""
        return self._token, {name: array.tobytes() for name, array in self.get_state().items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._plan.source, self._backend, self._target_name, self.get_state(), self._token)

    def __repr__(self) -> str:
        if self._held is None:
            return "Specialized(closed)"
        return f"Specialized({'; '.join(signature_of(entry) for entry in self._held.plan.entries)})"


def _compiled(source: Source, backend: NdArray | Wgpu, target: str | None) -> Build:
    if isinstance(backend, Wgpu):
        return GpuBuild(source, backend.gpu, backend.target, backend.tuner(backend.target))
    return NativeBuild(source, best_here(target or "native"), backend.threads, backend.tunes)


def _unpickled(
    source: Source, backend: NdArray | Wgpu, target: str | None, state: dict[str, Array], token: str | None = None
) -> Specialized:
    """The graph is compiled again, for whichever CPU or GPU this is. Copies for the CPU share one compile."""
    target = target if target is not None and any(map(runs_here, variants(target))) else None
    make = partial(_compiled, source, backend, target)
    program = Specialized(
        ARRIVED.get(token, make) if token and isinstance(backend, NdArray) else source, backend, target
    )
    program._token = token or program._token
    program.set_state(state)
    return program
