"""`Autodiff`: a backend that carries operations out on the one below, and notes on a tape how to take them back."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, final

from numpy.typing import NDArray

from monotensor.runtime.errors import TraceError
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import Body, Tensors
from monotensor.tensors.dispatch import TRANSFORM, backend_for, is_known
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.ops import AnyOp, Control, Gradients, Type, constant
from monotensor.tensors.state import State
from monotensor.tensors.tensor import AnyTensor, Tensor
from monotensor.transforms.tape import Backward, Cotangents, Slot, Step, pull_back
from monotensor.transforms.wrapper import Wrapper


@final
@dataclass(eq=False, slots=True)
class _Tracked:
    """What a tensor of `Autodiff` holds."""

    slot: Slot
    value: AnyTensor


def is_float(x: AnyTensor | Type) -> bool:
    return kind_of(x.dtype) is Float


@final
class Autodiff(Wrapper):
    """Its own tensors are the floats that depend on what it was told to `watch`."""

    name = "autodiff"

    def __init__(self, below: Backend) -> None:
        super().__init__(below)
        self.steps: list[Step] = []
        self.inputs: list[Slot] = []
        self._held: dict[State, AnyTensor] = {}
        self._issued: list[weakref.ref[AnyTensor]] = []

    @contextmanager
    def taping(self) -> Iterator[None]:
        """Afterwards its tensors turn into their plain values, wherever the function has left them."""
        try:
            with self.active():
                yield
        finally:
            for x in (x for issued in self._issued if (x := issued()) is not None):
                value = x.native.value
                x.native, x.backend = value.native, value.backend
                if isinstance(value.backend, Autodiff):
                    value.backend._issued.append(weakref.ref(x))
            self._issued.clear()
            self._held.clear()

    def _track(self, value: AnyTensor) -> AnyTensor:
        x: AnyTensor = Tensor(_Tracked(Slot(value.shape), value), self, value.shape, value.dtype)
        self._issued.append(weakref.ref(x))
        return x

    def watch(self, value: AnyTensor, state: State | None = None) -> AnyTensor:
        """Make a value the next input, and what a `State` holds if one is given."""
        x = self._track(self.below.lift(value))
        self.inputs.append(x.native.slot)
        if state is not None:
            self._held[state] = x
        return x

    def slots(self, tensors: Sequence[AnyTensor]) -> list[Slot | None]:
        return [x.native.slot if x.backend is self else None for x in tensors]

    def values(self, tensors: Sequence[AnyTensor]) -> Tensors:
        return [x.native.value if x.backend is self else self.below.lift(x) for x in tensors]

    def note(self, operands: Sequence[AnyTensor], values: Tensors, backward: Backward) -> Tensors:
        """Add a step that has computed these values, and give its results."""
        results = [self._track(value) if is_float(value) else value for value in values]
        self.steps.append(Step(self.slots(operands), self.slots(results), backward))
        return results

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        rule, tracked = op.gradient, any(x.backend is self for x in operands)
        if tracked and rule is None and op.definition is not None:
            return op.definition(self, *operands, **attributes)
        values = self.values(operands)
        with self.suspended():
            y: AnyTensor = getattr(self.below, op.name)(*values, **attributes)
        if not tracked or rule is constant or not is_float(y):
            return y

        def backward(arrived: Cotangents) -> Gradients:
            if rule is None:
                raise TraceError(f"{op} has no gradient; give it one with mt.custom_vjp, or use mt.stop_gradient")
            return rule(backend_for(arrived), *arrived, y, *values, **attributes)

        return self.note(operands, [y], backward)[0]

    def control(self, op: Control, operands: Tensors, types: list[Type], **attributes: Any) -> Tensors:
        from monotensor.transforms.control_gradients import differentiated  # whose rules differentiate their bodies

        tracked = [x.backend is self for x in operands]
        with self.suspended():
            values, live, backward = differentiated(op, self.values(operands), tracked, **attributes)
        results = self.note(operands, values, backward)
        return [result if depends else value for result, value, depends in zip(results, values, live, strict=True)]

    def knows(self, x: AnyTensor) -> bool:
        return is_known(x.native.value)

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        value: AnyTensor = x.native.value
        return value.backend.to_numpy(value)

    def adopt(self, state: State, value: AnyTensor) -> None:
        self._held[state] = value
        self.adopt_below(state, *self.values([value]))

    def read(self, state: State) -> AnyTensor:
        return self._held[state] if state in self._held else self.read_below(state)

    def write(self, state: State, value: AnyTensor) -> None:
        self.write_below(state, *self.values([value]))
        self._held[state] = value


def linearised(
    body: Body, values: Tensors, wanted: Sequence[bool]
) -> tuple[Tensors, Callable[[Cotangents], Cotangents]]:
    """A function's results, and the map from their gradients to those of its `wanted` arguments."""
    tape = Autodiff(TRANSFORM.get() or backend_for(values))
    with tape.taping():
        results = body([tape.watch(x) if watched else x for x, watched in zip(values, wanted, strict=True)])
        slots = tape.slots(results)
    return results, lambda seeds: pull_back(list(tape.steps), slots, seeds, tape.inputs)
