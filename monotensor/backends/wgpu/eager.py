"""An eager operation is a graph of one node, compiled as any other is, with its sizes left to run time."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from monotensor.backends.wgpu.build import EVALUATOR, load
from monotensor.codegen.plan import plan_program
from monotensor.codegen.source import Source
from monotensor.codegen.wgsl.passes import optimise
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.runtime.errors import TraceError
from monotensor.runtime.gpu.arrays import DeviceArray, Memory, inherited
from monotensor.runtime.gpu.device import Device
from monotensor.runtime.gpu.program import GpuProgram
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType
from monotensor.tensors.graph import Graph
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.symbolic import LARGEST_SIZE, Dim, Size
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.tracer import Tracer

_KEPT = 2048  # programs: those that were used least recently go
_RANGES = ((0, 0), (1, 1), (2, 256), (257, 16384), (16385, LARGEST_SIZE))  # each is scheduled for its own sizes
_WORTH_VECTORS = 32  # elements of a last axis, from which a multiple of four gets a program of its own
_SIZED = ("shape", "k")  # the attributes that are sizes of tensors; `starts` and `widths` are sizes of their own


class Resident(NamedTuple):
    """What a tensor holds: an array, and the order of its axes if that is not their own."""

    array: DeviceArray
    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class _Open:
    """A size that is left to run time: `unit` times the call's size with this number."""

    number: int
    low: int
    high: int
    unit: int = 1

    @property
    def dim(self) -> Dim:
        return Dim(f"n{self.number}", -(-self.low // self.unit), self.high // self.unit)


class _Pattern:
    """A call with its sizes taken out. Equal sizes share a variable, so whatever held of them holds for the pattern."""

    def __init__(self, op: AnyOp, operands: Sequence[AnyTensor], attributes: Mapping[str, Any], fixed: bool) -> None:
        self.sizes: list[int] = []
        self.open: list[_Open] = []
        self._known: dict[int, _Open | int] = {int(size): int(size) for size in _fixed_sizes(op, operands)}
        self._fixed = fixed
        shapes = [x.native.array.shape for x in operands]
        self._last = {shape[-1] for shape in (*shapes, *[x.shape for x in operands], attributes.get("shape")) if shape}
        self.operands = tuple(
            (self._size(shape), x.dtype, x.native.axes) for shape, x in zip(shapes, operands, strict=True)
        )
        self.attributes = tuple((name, self._attribute(op, name, value)) for name, value in attributes.items())
        self.key = op, self.operands, self.attributes, repr(attributes.get("value"))  # in which 0.0 is not -0.0

    def _new(self, size: int, low: int, high: int, unit: int = 1) -> _Open:
        self.sizes.append(size // unit)
        self.open.append(_Open(len(self.open), low, high, unit))
        return self.open[-1]

    def _size(self, size: Any) -> Any:
        if isinstance(size, tuple):
            return tuple(map(self._size, size))
        if size not in self._known and size > 1 and not self._fixed:
            low, high = next(pair for pair in _RANGES if size <= pair[1])
            wide = size in self._last and size >= _WORTH_VECTORS and size % 4 == 0
            self._known[size] = self._new(size, low, high, 4 if wide else 1)
        return self._known.get(size, size)

    def _offset(self, size: Any) -> Any:
        if isinstance(size, tuple):
            return tuple(map(self._offset, size))
        return size if size <= 0 or self._fixed else self._new(size, 1, LARGEST_SIZE)

    def _attribute(self, op: AnyOp, name: str, value: Any) -> Any:
        if name in _SIZED or op is Backend.iota:
            return self._size(value)
        return self._offset(value) if name in ("starts", "widths") else value


def _fixed_sizes(op: AnyOp, operands: Sequence[AnyTensor]) -> list[Size]:
    """The sizes that an operation's kernel is written for."""
    if op in (Backend.conv, Backend.conv_transpose):
        return list(operands[1].shape)
    if op in (Backend.attention, Backend.fourier, Backend.lstm):
        return [x.shape[-1] for x in operands[:3]]
    return []


def _symbolic(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_symbolic, value))
    return value.dim * value.unit if isinstance(value, _Open) else value


class Operations:
    """The programs of one device, by pattern. None marks a pattern whose operation needs to know its sizes."""

    def __init__(self, device: Device, target: GpuTarget) -> None:
        self._device, self._target = device, target
        self._programs: OrderedDict[object, GpuProgram | None] = OrderedDict()
        self._lock = threading.RLock()

    def run(self, op: AnyOp, operands: Sequence[AnyTensor], attributes: Mapping[str, Any]) -> DeviceArray:
        arrays = [x.native.array for x in operands]
        shape, dtype = op.infer(*operands, **attributes)
        if 0 in shape:
            memory = Memory(self._device, 0, "an empty tensor")
            return DeviceArray(memory, tuple(map(int, shape)), dtype, inherited(self._device, arrays))
        pattern = _Pattern(op, operands, attributes, fixed=False)
        if (program := self._program(op, pattern)) is None:
            program = self._program(op, pattern := _Pattern(op, operands, attributes, fixed=True))
        assert program is not None
        result: DeviceArray = program.lane({}).run(0, pattern.sizes, arrays, stay=True)[0]
        return result

    def _program(self, op: AnyOp, pattern: _Pattern) -> GpuProgram | None:
        with self._lock:
            if pattern.key not in self._programs:
                try:
                    self._programs[pattern.key] = self._compiled(op, pattern)
                except TraceError:
                    if not pattern.open:
                        raise
                    self._programs[pattern.key] = None
                if len(self._programs) > _KEPT:
                    self._programs.popitem(last=False)
            self._programs.move_to_end(pattern.key)
            return self._programs[pattern.key]

    def _compiled(self, op: AnyOp, pattern: _Pattern) -> GpuProgram:
        tracer = Tracer(EVALUATOR)

        def operand(shape: Any, dtype: DType, axes: tuple[int, ...] | None) -> tuple[AnyTensor, AnyTensor]:
            x = tracer.input(_symbolic(shape), dtype)
            return x, x if axes is None else tracer.permute(x, axes=axes)

        with tracer.active():
            pairs = [operand(*each) for each in pattern.operands]
            result = tracer.apply(op, *[x for _, x in pairs], **{name: _symbolic(x) for name, x in pattern.attributes})
        graph = Graph(tuple(x.native for x, _ in pairs), (result.native,)).resized(tracer.assumptions.solved)
        source = Source.of(optimise(graph, EVALUATOR))
        entry = replace(source.entries[0], name=op.name, sizes=tuple(size.dim for size in pattern.open))
        plan = plan_program(replace(source, entries=(entry,)), self._target.bindings)
        return load(self._device, plan, self._target, lazy=True)[0]
