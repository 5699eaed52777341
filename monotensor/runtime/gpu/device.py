"""One WebGPU device: its buffers, pipelines and queue. This is the only file that calls wgpu for work.

A dispatch through wgpu's classes costs several times what its C functions do, and reading a buffer there takes a
submit of its own. So passes are encoded, and buffers mapped, through its cffi layer.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ..errors import BackendError
from . import adapters
from .format import FLOAT64, INT64, SUBGROUPS, Shader
from .pool import Buffer, Pool

STORAGE, UNIFORM, READABLE = "STORAGE|COPY_SRC|COPY_DST", "UNIFORM|COPY_DST", "MAP_READ|COPY_DST"
UNIFORM_BYTES = 256  # of one dispatch: every device can bind at multiples of this
GUARANTEED = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroups-per-dimension": 65535,
}
_MOST_OWED = 512 << 20  # bytes that queued work may keep alive before the host waits for it

Span: TypeAlias = tuple[Buffer, int, int]  # an offset and a size, in bytes


class Command(NamedTuple):
    """A dispatch, in the terms of wgpu's C functions."""

    pipeline: Any
    group: Any
    offsets: Any  # of the uniforms
    across: int
    down: int
    owner: Any  # what it is a part of
    kept: object  # what the handles belong to


@dataclass(frozen=True, eq=False)
class Pipeline:
    handle: Any
    layout: Any


class Device:
    """A `portable` one has only what WebGPU guarantees. `counts` says how many things of each sort it has done."""

    def __init__(self, adapter: adapters.AdapterLike = None, portable: bool = False) -> None:
        chosen, native = adapters.choose(adapter), adapters.native()
        self._lib, self._ffi, self._checked = native.lib, native.ffi, native._api.libf
        self._error: type[Exception] = native._api.classes.GPUError
        self.name, self.info = adapters.describe(chosen), dict(chosen.info)
        self.is_software, self.units = adapters.kind_of(chosen) == "CPU", adapters.KINDS[adapters.kind_of(chosen)][1]
        self.features = [] if portable else [x for x in (INT64, FLOAT64, SUBGROUPS) if x in chosen.features]
        try:
            limits = GUARANTEED if portable else {}  # none means all that the adapter has
            self._device = chosen.request_device_sync(required_features=self.features, required_limits=limits)
        except RuntimeError as error:
            raise BackendError(f"{self.name} cannot be opened: {error}") from None
        self.limits: dict[str, int] = {name: self._device.limits[name] for name in GUARANTEED}
        self.largest = min(self.limits["max-storage-buffer-binding-size"], self.limits["max-buffer-size"], 2**31) & -16
        self.pool, self.counts = Pool(self._create, self._destroy, self.wait), Counter[str]()
        self._pipelines: WeakValueDictionary[str, Pipeline] = WeakValueDictionary()
        self._process, self._gone, self._owed = os.getpid(), "", 0
        self._waiting = threading.Lock()  # whoever waits runs the callbacks of all
        self._trouble: list[BaseException] = []
        signature = "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)"
        self._on_mapped = self._ffi.callback(
            signature, self._mapped, onerror=lambda _, error, __: self._trouble.append(error)
        )
        mode = self._lib.WGPUCallbackMode_AllowProcessEvents
        self._mapping = self._ffi.new("WGPUBufferMapCallbackInfo *", {"mode": mode, "callback": self._on_mapped})

    def _mapped(self, status: int, *_: object) -> None:
        if status != self._lib.WGPUMapAsyncStatus_Success:
            self._trouble.append(BackendError(f"{self.name} was lost while a result was being read"))

    @contextmanager
    def _working(self) -> Iterator[Any]:
        if self._gone or os.getpid() != self._process:
            raise BackendError(self._gone or "a GPU device does not survive a fork; start processes with 'spawn'")
        try:
            yield self._device
        except self._error as error:
            if "device is lost" in str(error):
                self._gone = f"{self.name} was lost, with all that it held; open the device again, and reload"
                raise BackendError(self._gone) from None
            if "Not enough memory" in str(error) or "OutOfMemory" in type(error).__name__:
                raise MemoryError(f"{self.name} is out of memory, with {self.pool.used_bytes:,} bytes in use") from None
            raise BackendError(f"{self.name} refused some work: {error}") from None

    def _create(self, size: int, usage: str) -> Any:
        with self._working() as device:
            if self._owed > _MOST_OWED:
                self.wait()
            self.counts["buffers"] += 1
            return device.create_buffer(size=size, usage=usage)

    def _destroy(self, buffer: Buffer) -> None:
        if not self._gone and os.getpid() == self._process:
            self._owed += buffer.size
            buffer.handle.destroy()

    def take(self, size: int, purpose: str, usage: str = STORAGE) -> Buffer:
        """A buffer of at least so many bytes, with any contents."""
        largest = self.largest if usage == STORAGE else self.limits["max-buffer-size"] & -16
        if size > largest:
            raise MemoryError(f"{purpose} needs {size:,} bytes, but the binding limit of {self.name} is {largest:,}")
        try:
            return self.pool.take(size, usage, largest)
        except MemoryError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes for {purpose}: {error}") from None

    def write(self, buffer: Buffer, data: NDArray[Any]) -> None:
        """Copy a contiguous array, now. It arrives after the work that has been submitted, and before any more."""
        with self._working() as device:
            if self._owed > _MOST_OWED:
                self.wait()
            self._owed += data.nbytes
            if data.nbytes:
                address = self._ffi.from_buffer(data.reshape(-1))
                self._checked.wgpuQueueWriteBuffer(
                    device.queue._internal, buffer.handle._internal, 0, address, data.nbytes
                )

    def pipeline(self, shader: Shader) -> Pipeline:
        if (known := self._pipelines.get(shader["code"])) is not None:
            return known
        if missing := [name for name in shader["features"] if name not in self.features]:
            raise BackendError(f"this program computes in float64, for which {self.name} lacks {' and '.join(missing)}")
        kinds: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += [{"type": "storage" if writes else "read-only-storage"} for _, writes in shader["bindings"]]
        with self._working() as device:
            entries = [{"binding": number, "visibility": "COMPUTE", "buffer": x} for number, x in enumerate(kinds)]
            layout = device.create_bind_group_layout(entries=entries)
            stage = {"module": device.create_shader_module(code=shader["code"]), "entry_point": "main"}
            whole = device.create_pipeline_layout(bind_group_layouts=[layout])
            made = self._pipelines[shader["code"]] = Pipeline(
                device.create_compute_pipeline(layout=whole, compute=stage), layout
            )
        self.counts["pipelines"] += 1
        return made

    def bind_group(self, pipeline: Pipeline, uniforms: Buffer, buffers: Sequence[Buffer]) -> Any:
        spans = [(uniforms, UNIFORM_BYTES), *[(x, x.size) for x in buffers]]
        entries = [
            {"binding": at, "resource": {"buffer": x.handle, "size": size}} for at, (x, size) in enumerate(spans)
        ]
        self.counts["bind groups"] += 1
        with self._working() as device:
            return device.create_bind_group(layout=pipeline.layout, entries=entries)

    def command(self, pipeline: Pipeline, group: Any, offset: int, tasks: int, owner: object) -> Command:
        across = min(tasks, GUARANTEED["max-compute-workgroups-per-dimension"])
        offsets = self._ffi.new("uint32_t[]", [offset])
        handles = pipeline.handle._internal, group._internal
        return Command(*handles, offsets, across, -(-tasks // across), owner, (pipeline, group))

    def submit(
        self, commands: Sequence[Command] = (), *, clear: Buffer | None = None, read: Sequence[Span] = ()
    ) -> list[NDArray[np.uint8]]:
        """One submit: clear a buffer, dispatch, and copy out some spans. It waits only if there are any."""
        starts = np.cumsum([0, *[-(-size // 8) * 8 for _, _, size in read]]).tolist() if read else [0]
        staging = self.take(starts[-1], "reading results", READABLE) if starts[-1] else None
        try:
            with self._working() as device:
                encoder = self._checked.wgpuDeviceCreateCommandEncoder(device._internal, self._ffi.NULL)
                try:
                    self._encode(encoder, commands, clear)
                    for (buffer, offset, size), start in zip(read, starts, strict=False):
                        if size and staging is not None:
                            copy = buffer.handle._internal, offset, staging.handle._internal, start, size
                            self._lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *copy)
                    # Errors, and a lost device, are reported here. In a submit, wgpu would abort the process.
                    finished = self._checked.wgpuCommandEncoderFinish(encoder, self._ffi.NULL)
                finally:
                    self._lib.wgpuCommandEncoderRelease(encoder)
                self._lib.wgpuQueueSubmit(device.queue._internal, 1, [finished])
                self._lib.wgpuCommandBufferRelease(finished)
                self.counts["submits"] += 1
                self.counts["dispatches"] += len(commands)
                if staging is None:
                    return [np.empty(0, np.uint8) for _ in read]
                return self._read(
                    staging, [(start, size) for (_, _, size), start in zip(read, starts, strict=False)], starts[-1]
                )
        finally:
            if staging is not None:
                self.pool.give(staging)

    def _encode(self, encoder: Any, commands: Sequence[Command], clear: Buffer | None) -> None:
        lib = self._lib
        if clear is not None:
            lib.wgpuCommandEncoderClearBuffer(encoder, clear.handle._internal, 0, clear.size)
        if commands:
            set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
            dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
            compute = lib.wgpuCommandEncoderBeginComputePass(encoder, self._ffi.NULL)
            for pipeline, group, offsets, across, down, _, _ in commands:
                set_pipeline(compute, pipeline)
                set_group(compute, 0, group, 1, offsets)
                dispatch(compute, across, down, 1)
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)

    def _read(self, staging: Buffer, spans: list[tuple[int, int]], total: int) -> list[NDArray[np.uint8]]:
        handle = staging.handle._internal
        with self._waiting:
            self._checked.wgpuBufferMapAsync(handle, self._lib.WGPUMapMode_Read, 0, total, self._mapping[0])
            try:
                self._poll()
                memory = np.frombuffer(
                    self._ffi.buffer(self._lib.wgpuBufferGetConstMappedRange(handle, 0, total), total), np.uint8
                )
                return [memory[start : start + size].copy() for start, size in spans]
            finally:
                self._lib.wgpuBufferUnmap(handle)

    def _poll(self) -> None:
        self._lib.wgpuDevicePoll(self._device._internal, True, self._ffi.NULL)
        self._owed = 0
        if self._trouble:  # which may be an interrupt that came while the callback ran
            raise self._trouble.pop()

    def wait(self) -> None:
        """Until all that has been asked for is done."""
        self.submit()  # which carries any writes
        with self._waiting:
            self._poll()

    def close(self) -> None:
        if not self._gone and os.getpid() == self._process:
            self.wait()
            self._gone = f"{self.name} is closed; make a new backend"
            self._device.destroy()
