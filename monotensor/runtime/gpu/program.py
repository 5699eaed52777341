"""A program on a GPU: its weights and pipelines, and the lanes that replay it."""

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ..abi import DECLINED
from ..runnable import Builtin, Runnable
from ..signature import Array, Manifest, as_array, bind_sizes, check_output, dtype_named
from ..trees import LEAF
from .arrays import Check, DeviceArray, Memory, from_stored, inherited, raise_for, read, stored_bytes
from .device import Command, Device, Pipeline, Span
from .format import STATUS, Code, Place, Role, evaluate
from .pool import Buffer
from .recording import Recording, Sized

# Gives the array at an offset into the program's weights, which has a shape and a dtype.
Weights: TypeAlias = Callable[[int, Sequence[int], str], Array]
Operand: TypeAlias = Array | DeviceArray

_KEPT_SHAPES = 256  # for each program: those that were used least recently go
_RELATIONS = {"==": operator.eq, "<=": operator.le}


class GpuProgram(Runnable):
    """With `lazy`, a shader is compiled when it first runs. Otherwise no new size ever waits for one."""

    def __init__(self, device: Device, manifest: Manifest, code: Code, weights: Weights, lazy: bool = False) -> None:
        self.device, self.manifest, self.code, self._initial = device, manifest, code, weights
        self.submit: Callable[..., list[Array]] = device.submit
        self._pipelines: dict[int, Pipeline] = {}
        self.pipeline = partial(_pipeline, device, code, self._pipelines)  # no method, which would make a cycle
        for number in () if lazy else range(len(code["shaders"])):
            self.pipeline(number)
        # As bits, bfloat16 weights need no ml_dtypes.
        held = [(at, shape, dtype.replace("bfloat16", "uint16")) for at, dtype, shape in code["weights"]]
        self.weights = [DeviceArray.of(device, weights(*each)) for each in held]
        self._recordings: OrderedDict[tuple[int, ...], Recording] = OrderedDict()
        self._lock = threading.Lock()

    def sized(self, entry: int, sizes: Sequence[int]) -> Sized:
        own = self.code["entries"][entry]
        values = dict(zip(own["sizes"], sizes, strict=True))
        for number, (left, relation, right) in enumerate(own["guards"]):
            if not _RELATIONS[relation](evaluate(left, values), evaluate(right, values)):
                names = self.manifest["entries"][entry]["sizes"]
                raise self.broken_guard(entry, number, dict(zip(names, sizes, strict=True)))
        return Sized(self.device, self.code, entry, values, self.pipeline)

    def recording(self, entry: int, sizes: Sequence[int]) -> Recording:
        key = entry, *sizes
        with self._lock:
            if key not in self._recordings:
                sized = self.sized(entry, sizes)
                self._recordings[key] = Recording(sized, sized.items)
                if len(self._recordings) > _KEPT_SHAPES:
                    self._recordings.popitem(last=False)
            self._recordings.move_to_end(key)
            return self._recordings[key]

    def measure(self, entry: int, sizes: dict[str, int]) -> tuple[int, list[tuple[int, ...]]]:
        sized = self.sized(entry, [sizes[name] for name in self.manifest["entries"][entry]["sizes"]])
        return sum(sized.needs.values()), sized.outputs

    def _state_types(self) -> list[tuple[str, tuple[int, ...], np.dtype[Any]]]:
        return [(x["name"], tuple(map(int, x["shape"])), dtype_named(x["dtype"])) for x in self.manifest["state"]]

    def new_state(self) -> dict[str, Memory]:
        sizes = {name: stored_bytes(shape, dtype) for name, shape, dtype in self._state_types()}
        state = {name: Memory(self.device, size, f"the state {name}") for name, size in sizes.items()}
        self.reset(state)
        return state

    def reset(self, state: dict[str, Memory]) -> None:
        for info, (name, shape, dtype) in zip(self.manifest["state"], self._state_types(), strict=True):
            if info["offset"] < self.manifest["initial_bytes"]:
                state[name].write(self._initial(self.manifest["initial_offset"] + info["offset"], shape, dtype.name))
            else:
                self.device.submit(clear=state[name].buffer)

    def read_state(self, state: dict[str, Memory]) -> dict[str, Array]:
        return {name: np.asarray(DeviceArray(state[name], shape, dtype)) for name, shape, dtype in self._state_types()}

    def write_state(self, state: dict[str, Memory], arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            state[name].write(array)

    def lane(self, state: dict[str, Memory]) -> "GpuLane":
        return GpuLane(self, state)


def _pipeline(device: Device, code: Code, made: dict[int, Pipeline], shader: int) -> Pipeline:
    if shader not in made:
        made[shader] = device.pipeline(code["shaders"][shader])
    return made[shader]


class GpuLane:
    """The buffers of one call at a time. They only grow, and only then must the shapes before be bound again."""

    def __init__(self, program: GpuProgram, state: dict[str, Memory]) -> None:
        self.program, self._state = program, state
        self._held: dict[Role, Memory] = {}
        self._buffers = {("weights", number): x.memory.buffer for number, x in enumerate(program.weights)}
        self._buffers |= {("state", number): memory.buffer for number, memory in enumerate(state.values())}

    @property
    def calls(self) -> Sequence[Builtin]:
        return [partial(self._call, entry) for entry in range(len(self.program.code["entries"]))]

    def reserve(self, size: int) -> None:
        """A call finds its own room."""

    def _call(self, entry: int, inputs: tuple[Any, ...], outputs: tuple[Any, ...] | None) -> Any:
        signature = self.program.manifest["entries"][entry]
        resident = any(type(x) is DeviceArray for x in inputs)
        if len(inputs) != len(signature["inputs"]) or not (resident or all(type(x) is np.ndarray for x in inputs)):
            return DECLINED  # the session sees to names, structures and tensors
        inputs = tuple(
            x if type(x) in (np.ndarray, DeviceArray) and x.dtype == dtype_named(info["dtype"]) else as_array(x, info)
            for x, info in zip(inputs, signature["inputs"], strict=True)
        )
        given = bind_sizes(signature, inputs)
        sizes = [given[name] for name in signature["sizes"]]
        shapes = self.program.recording(entry, sizes).sized.outputs if outputs else []
        for array, info, shape in zip(outputs or (), signature["outputs"], shapes, strict=False):
            check_output(array, info, shape)
        results = self.run(entry, sizes, inputs, stay=outputs is None and resident)
        for array, result in zip(outputs or (), results, strict=False):
            array[...] = result
        return results[0] if signature["returns"] == LEAF else tuple(results)

    def _room(self, role: Role, size: int, purpose: str) -> Memory:
        held = self._held.get(role)
        if held is None or held.buffer.size < size:
            self._held.pop(role, None)
            held = self._held[role] = Memory(self.program.device, size, purpose)
        self._buffers[role] = held.buffer
        return held

    def prepare(
        self, entry: int, sizes: Sequence[int], inputs: Sequence[Operand]
    ) -> tuple[Recording, dict[Role, Buffer]]:
        """Find room for everything, and send the inputs."""
        signature, recording = self.program.manifest["entries"][entry], self.program.recording(entry, sizes)
        sized, purpose = recording.sized, f"a value inside {signature['name']}"
        for number, (shape, info) in enumerate(zip(sized.outputs, signature["outputs"], strict=True)):
            self._room(
                ("outputs", number), stored_bytes(shape, dtype_named(info["dtype"])), f"a result of shape {shape}"
            )
        for role, size in sized.needs.items():
            self._room(role, size, purpose)
        for number, x in enumerate(inputs):
            if isinstance(x, DeviceArray):
                self._buffers["inputs", number] = x.memory.buffer
            else:
                self._room(("inputs", number), stored_bytes(x.shape, x.dtype), f"an input of shape {x.shape}").write(x)
        return recording, self._buffers

    def run(self, entry: int, sizes: Sequence[int], inputs: Sequence[Operand], stay: bool) -> list[Any]:
        """The results as NumPy arrays; or, if they `stay`, as device arrays, without waiting for them."""
        device, signature = self.program.device, self.program.manifest["entries"][entry]
        checks, fails = inherited(device, inputs), self.program.code["entries"][entry]["fails"]
        if checks and (signature["stateful"] or not stay):
            read(device, [], checks)
        recording, buffers = self.prepare(entry, sizes, inputs)
        call = _Call(self.program, buffers, signature["name"], fails, checks)
        call.follow(recording)
        types = [
            (shape, dtype_named(x["dtype"]))
            for shape, x in zip(recording.sized.outputs, signature["outputs"], strict=True)
        ]
        if not stay:
            found = call.submit(
                [(buffers["outputs", at], 0, stored_bytes(*each)) for at, each in enumerate(types)], True
            )
            return [from_stored(data, *each) for data, each in zip(found, types, strict=True)]
        # A session whose call has failed must say so before its next, which would go on from the old state.
        call.submit([], signature["stateful"])
        if fails and not signature["stateful"]:
            checks += (Check(self._held.pop((STATUS, 0)), signature["name"]),)
        return [DeviceArray(self._held.pop(("outputs", at)), *each, checks) for at, each in enumerate(types)]


class _Call:
    """Gathers commands, and submits them only when the host needs a value."""

    def __init__(
        self, program: GpuProgram, buffers: dict[Role, Buffer], name: str, fails: bool, checks: Sequence[Check]
    ):
        self._program, self._buffers, self._name, self._checks = program, buffers, name, checks
        self._status = self._to_clear = buffers[STATUS, 0] if fails else None
        self._commands: list[Command] = []

    def submit(self, spans: list[Span], checked: bool) -> list[Array]:
        """It waits if there are spans to read, or a status that is to be `checked`."""
        status = [(self._status, 0, 4)] if checked and self._status is not None else []
        found = self._program.submit(self._commands, clear=self._to_clear, read=[*spans, *status])
        self._commands, self._to_clear = [], None
        if status:
            raise_for(int(found.pop().view(np.uint32)[0]), self._name)
        return found

    def _holds(self, place: Place, sizes: dict[str, int], checked: bool) -> bool:
        read(self._program.device, [], self._checks)
        (region, number), offset = place
        return bool(self.submit([(self._buffers[region, number], 4 * evaluate(offset, sizes), 4)], checked)[0].any())

    def follow(self, recording: Recording) -> None:
        for item in recording.bound(self._buffers):
            if isinstance(item, list):
                self._commands += item
            elif "if" in (step := item.step):
                taken = self._holds(step["if"], item.sizes, checked=False)  # a failed call may still have to undo
                self.follow(recording.path(item, taken, step["branches"][taken]))
            else:
                turn = 0  # what a failed kernel leaves behind could keep a loop going for ever
                while self._holds(step["while"], item.sizes | {step["counter"]: turn}, checked=True):
                    self.follow(recording.path(item, "body", step["body"], turn))
                    turn ^= 1
                self.follow(recording.path(item, "after", step["after"], turn))
