"""`Autodiff`: a backend that carries operations out on the one below, and notes on a tape how to take them back."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, final

from numpy.typing import NDArray

from monotensor.runtime.errors import TraceError, user_line
from monotensor.tensors.backend import Backend, TableBackend
from monotensor.tensors.control import Body, Tensors
from monotensor.tensors.dispatch import backend_for, is_known, run
from monotensor.tensors.dtypes import INEXACT, kind_of
from monotensor.tensors.nans import WATCHED
from monotensor.tensors.ops import AnyOp, Control, Gradients, Type, constant
from monotensor.tensors.state import State
from monotensor.tensors.tensor import AnyTensor, Tensor
from monotensor.transforms import planned_gradients
from monotensor.transforms.tape import Backward, Cotangents, Slot, Step, Tracked, pull_back
from monotensor.transforms.wrapper import Wrapper

T = TypeVar("T")


def is_float(x: AnyTensor | Type) -> bool:
    """Whether it can have a gradient, as real and complex floats can."""
    return kind_of(x.dtype) in INEXACT


@final
class Autodiff(Wrapper):
    """Its own tensors are the floats that depend on what it was told to `watch`."""

    name = "autodiff"
    differentiates = True

    def __init__(self, below: Backend, opaque: bool = False) -> None:
        """If it is `opaque`, its values are stand-ins, which Python must not read."""
        super().__init__(below)
        self._opaque = opaque
        self._plans = isinstance(below, TableBackend) and below.follows_table
        # While it is set, this is given each step's operands, results and way to be taken again, instead of the tape.
        self.diverted: Callable[[Tensors, list[Slot | None], Body], None] | None = None
        self.steps: list[Step] = []
        self.inputs: list[Slot] = []
        self.read_state = self.read_out = False  # whether the function read any `State`, or the values of its tensors
        self._held: dict[State, AnyTensor] = {}
        self._issued: list[weakref.ref[AnyTensor]] = []

    @property
    def training(self) -> bool | None:
        if any(each.assumes_mode for each in self.stack()):
            raise TraceError(
                "this function takes gradients through a layer that acts differently in training, such as dropout or "
                "batch norm; say which mode it is to have, with specialize(..., training=True) or training=False"
            )
        return super().training

    @contextmanager
    def taping(self) -> Iterator[list[Step]]:
        """Give the tape. Afterwards its tensors turn into their plain values, wherever the function has left them."""
        try:
            with self.active():
                yield self.steps
        finally:
            for x in (x for issued in self._issued if (x := issued()) is not None):
                value = x.native.value
                x.native, x.backend = value.native, value.backend
                if isinstance(value.backend, Autodiff):
                    value.backend._issued.append(weakref.ref(x))
            # A backend refers to itself, so it would hold the values until a collection.
            self.steps, self._issued, self._held = [], [], {}

    def track(self, value: AnyTensor) -> AnyTensor:
        x: AnyTensor = Tensor(Tracked(Slot(value.shape), value), self, value.shape, value.dtype)
        self._issued.append(weakref.ref(x))
        return x

    def watch(self, value: AnyTensor, state: State | None = None) -> AnyTensor:
        """Make a value the next input, and what a `State` holds if one is given."""
        x = self.track(self.below.lift(value))
        self.inputs.append(x.native.slot)
        if state is not None:
            self._held[state] = x
        return x

    def slots(self, tensors: Sequence[AnyTensor]) -> list[Slot | None]:
        return [x.native.slot if x.backend is self else None for x in tensors]

    def values(self, tensors: Sequence[AnyTensor]) -> Tensors:
        return [x.native.value if x.backend is self else self.below.lift(x) for x in tensors]

    def add_step(
        self, name: str, operands: Tensors, results: list[Slot | None], backward: Backward, redo: Body
    ) -> None:
        if self.diverted is not None:
            return self.diverted(operands, results, redo)
        running = WATCHED.get()
        origin = None if running is None else (running or name, user_line())
        return self.steps.append(Step(self.slots(operands), results, backward, origin))

    def note(self, name: str, operands: Tensors, values: Tensors, backward: Backward, redo: Body) -> Tensors:
        """Add a step that has computed these values, and give its results. `redo` takes it again, for `checkpoint`."""
        results = [self.track(value) if is_float(value) else value for value in values]
        self.add_step(name, operands, self.slots(results), backward, redo)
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

        return self.note(op.name, [*operands], [y], backward, lambda again: [run(op, *again, **attributes)])[0]

    def control(self, op: Control, operands: Tensors, types: list[Type], **attributes: Any) -> Tensors:
        from monotensor.transforms.control_gradients import differentiated  # whose rules differentiate their bodies

        return differentiated(self, op, operands, **attributes)

    def knows(self, x: AnyTensor) -> bool:
        return is_known(x.native.value)

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        if self._opaque:
            raise TraceError("jvp differentiates backward rules, so they cannot read a gradient's values; use mt.vjp")
        self.read_out = True
        value: AnyTensor = x.native.value
        return value.backend.to_numpy(value)

    def peek(self, x: AnyTensor) -> NDArray[Any] | None:
        value: AnyTensor = x.native.value
        return value.backend.peek(value)

    def call_planned(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        if self._plans and self.diverted is None:
            return planned_gradients.call(self, function, args, kwargs)  # type: ignore[no-any-return]
        return function(*args, **kwargs)

    def adopt(self, state: State, value: AnyTensor) -> None:
        self._held[state] = value
        self.adopt_below(state, *self.values([value]))

    def read(self, state: State) -> AnyTensor:
        self.read_state = True
        return self._held[state] if state in self._held else self.read_below(state)

    def write(self, state: State, value: AnyTensor) -> None:
        self.write_below(state, *self.values([value]))
        self._held[state] = value


def linearised(
    body: Body, values: Tensors, wanted: Sequence[bool], opaque: bool = False
) -> tuple[Tensors, Callable[[Cotangents], Cotangents]]:
    """A function's results, and its way back, to be taken once: from their gradients to the `wanted` arguments'."""
    tape = Autodiff(backend_for(values), opaque)
    with tape.taping() as steps:
        results = body([tape.watch(x) if watched else x for x, watched in zip(values, wanted, strict=True)])
        slots = tape.slots(results)
    return results, lambda seeds: pull_back(steps, slots, seeds, tape.inputs)
