"""`Wgpu`: tensors in the memory of a WebGPU device."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from sys import getrefcount
from types import SimpleNamespace
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from monotensor.backends.wgpu.build import Compiled
from monotensor.backends.wgpu.eager import Operations, Resident
from monotensor.backends.wgpu.tuning import tuned
from monotensor.codegen.wgsl.schedules.product import Tuner
from monotensor.codegen.wgsl.target import GpuTarget, target_for
from monotensor.runtime.errors import BackendError
from monotensor.runtime.gpu.adapters import AdapterLike, adapters
from monotensor.runtime.gpu.arrays import DeviceArray
from monotensor.runtime.gpu.device import Device
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType, complex128, float32, float64
from monotensor.tensors.graph import Graph
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.selection import forget, get_backend, is_shared
from monotensor.tensors.symbolic import Shape
from monotensor.tensors.tensor import AnyTensor, Tensor

_KEPT_NUMBERS = 256  # on the device, so that `x * 2` sends nothing
_MOST_JOINED = 4  # tensors at once, each of which takes a shader. More are joined as a tree, which copies them again


def _holders(x: Any) -> tuple[int, ...]:
    """How many references there are to each of the things through which a tensor holds its buffer."""
    return getrefcount(x.native), getrefcount(x.native.array), getrefcount(x.native.array.memory)


_ALONE = _holders(SimpleNamespace(native=SimpleNamespace(array=SimpleNamespace(memory=object()))))


@final
class Wgpu(Backend):
    """The GPU backend. Operations are queued, and only reading a value waits for them.

    `adapter` is a number, or a part of a name; by default it is MONOTENSOR_ADAPTER, or the best. With `tune`,
    compiling tries several tiles for each product. A `portable` backend uses only what WebGPU guarantees everywhere.
    """

    name = "wgpu"

    def __init__(
        self, adapter: AdapterLike = None, float: DTypeLike = "float32", *, tune: bool = False, portable: bool = False
    ) -> None:
        super().__init__(float)
        self._options = {"adapter": adapter, "float": self.float_dtype.name, "tune": tune, "portable": portable}
        self.gpu = gpu = Device(adapter, portable)
        self.device = gpu.name
        self.target = target_for(gpu.name, gpu.features, gpu.limits, gpu.units, gpu.is_software)
        self.widest_float = float64 if self.target.has_float64 else float32
        self._check(self.float_dtype)
        self.tunes = tune
        self._operations = Operations(gpu, self.target)
        self._number = lru_cache(_KEPT_NUMBERS)(lambda data, dtype: DeviceArray.of(gpu, np.ndarray((), dtype, data)))

    @classmethod
    def is_available(cls) -> bool:
        try:
            return bool(adapters())
        except BackendError:
            return False

    def tuner(self, target: GpuTarget) -> Tuner | None:
        return partial(tuned, self.gpu, target) if self.tunes else None

    def _check(self, dtype: DType) -> None:
        if dtype in (float64, complex128) and not self.target.has_float64:
            raise BackendError(f"{self.device} has no float64; convert to float32 or complex64 before moving there")

    def wrap(self, array: DeviceArray) -> AnyTensor:
        return Tensor(Resident(array), self, array.shape, array.dtype)

    def unwrap(self, x: AnyTensor) -> DeviceArray:
        """The elements of one of this backend's tensors, in row-major order."""
        resident: Resident = x.native
        return resident.array if resident.axes is None else self.unwrap(self._copy(x))

    def _copy(self, x: AnyTensor) -> AnyTensor:
        if x.dtype.kind == "c":
            return self.view_as_complex(self._copy(self.view_as_real(x)))
        return self.wrap(self._operations.run(Backend.reshape, [x], {"shape": x.shape}))

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        self._check(array.dtype)
        return self.wrap(DeviceArray.of(self.gpu, array))

    borrow = from_numpy

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        resident: Resident = x.native
        return np.asarray(resident.array).transpose(resident.axes or range(x.ndim))

    def full(self, *, shape: Shape, value: Any, dtype: DType) -> AnyTensor:
        self._check(dtype)
        with np.errstate(over="ignore"):
            number = self.wrap(self._number(np.array(value, dtype).tobytes(), dtype))
        return self.broadcast_to(number, shape=shape)

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        if op is Backend.stop_gradient or (op is Backend.broadcast_to and attributes["shape"] == operands[0].shape):
            return operands[0]
        if op is Backend.permute:  # which the next operation reads through
            (x,), order = operands, attributes["axes"]
            axes = tuple((x.native.axes or range(x.ndim))[axis] for axis in order)
            resident = Resident(x.native.array, None if axes == tuple(range(x.ndim)) else axes)
            return Tensor(resident, self, tuple(x.shape[axis] for axis in order), x.dtype)
        if op in (Backend.reshape, Backend.view_as_real, Backend.view_as_complex):
            array, (shape, dtype) = self.unwrap(operands[0]), op.infer(*operands, **attributes)
            return self.wrap(DeviceArray(array.memory, tuple(map(int, shape)), dtype, array.checks))
        if op is Backend.concat and len(operands) > _MOST_JOINED:
            step = -(-len(operands) // _MOST_JOINED)
            groups = [operands[start : start + step] for start in range(0, len(operands), step)]
            operands = tuple(self.apply(op, *some, **attributes) if len(some) > 1 else some[0] for some in groups)
        return self.wrap(self._operations.run(op, operands, attributes))

    def reserve(self, values: list[AnyTensor], shared: Collection[int]) -> list[AnyTensor]:
        return [
            x if at not in shared and x.native.axes is None and _holders(x) == _ALONE else self._copy(x)
            for at, x in enumerate(values)
        ]

    def compile(self, graph: Graph, updated: int = 0) -> Callable[[Sequence[AnyTensor]], list[AnyTensor]]:
        run, fixed = (
            Compiled(graph, updated, self.gpu, self.target, self.tuner(self.target)),
            len(graph.inputs) - updated,
        )
        return lambda inputs: [*map(self.wrap, run(list(map(self.unwrap, inputs)))), *inputs[fixed:]]

    def metadata(self) -> dict[str, Any]:
        gpu = self.gpu
        facts = {"driver": gpu.info["description"], "api": gpu.info["backend_type"], "software": gpu.is_software}
        memory = {"used_bytes": gpu.pool.used_bytes, "idle_bytes": gpu.pool.idle_bytes}
        return super().metadata() | facts | {"features": list(gpu.features), "limits": dict(gpu.limits)} | memory

    def available_memory(self) -> int:
        """The bytes of the largest tensor. WebGPU does not say how much memory is free."""
        return self.gpu.largest

    def synchronize(self) -> None:
        self.gpu.wait()

    def close(self) -> None:
        """Release the device, with every tensor and program on it. The name "wgpu" then opens it anew."""
        forget(self)
        self.gpu.close()

    def __repr__(self) -> str:
        return f"Wgpu({self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        return (get_backend, (Wgpu,)) if is_shared(self) else (partial(Wgpu, **self._options), ())  # type: ignore[arg-type]
