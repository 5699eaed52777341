"""`checkpoint`: values that are computed again on the way back, instead of being kept until then."""

from collections.abc import Callable
from functools import wraps
from itertools import takewhile
from typing import ParamSpec, TypeVar, final

from monotensor.tensors import control
from monotensor.tensors.control import Body, Tensors
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.nans import WATCHED
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.tracer import Tracer
from monotensor.transforms.autodiff import Autodiff, linearised
from monotensor.transforms.nested import check_functions
from monotensor.transforms.tape import Cotangents, Slot, or_zeros

P = ParamSpec("P")
R = TypeVar("R")


@final
class _Stretch:
    """A run of a tape's steps, as a way to take them again. Of their values it keeps only those from outside.

    The user's function is not called again, so it draws and writes once.
    """

    def __init__(self, tape: Autodiff) -> None:
        self._tape = tape
        self._kept: dict[Slot, AnyTensor] = {}
        self._made: dict[Slot, None] = {}
        self._steps: list[tuple[Body, list[Slot | AnyTensor], list[Slot | None]]] = []

    def __call__(self, operands: Tensors, results: list[Slot | None], redo: Body) -> None:
        sources = list(zip(self._tape.slots(operands), self._tape.values(operands), strict=True))
        for (slot, _), x in zip(sources, operands, strict=True):
            if slot is not None and slot not in self._made:
                self._kept[slot] = x
        self._steps.append((redo, [slot or value for slot, value in sources], results))
        self._made.update((slot, None) for slot in results if slot is not None)

    def _redo(self, inputs: Tensors) -> Tensors:
        known = dict(zip(self._kept, inputs, strict=True))
        for redo, sources, results in self._steps:
            values = redo([known[x] if isinstance(x, Slot) else x for x in sources])
            known.update((slot, x) for slot, x in zip(results, values, strict=True) if slot is not None)
        return [known[slot] for slot in self._made]

    def close(self) -> None:
        """Put it on the tape as one step."""
        tape, operands = self._tape, list(self._kept.values())
        values = tape.values(operands)

        def backward(arrived: Cotangents) -> Tensors:
            def gradients(_: Tensors) -> Tensors:
                way_back = linearised(self._redo, values, [True] * len(values))[1]
                return or_zeros(way_back(arrived), values)

            if (transform := TRANSFORM.get()) is None or not transform.records:
                return gradients([])
            # In a loop of one step, the compiler can neither merge the values with the first ones nor make them early.
            return [x[0] for x in control.scan(gradients, [], [], 1, False)]

        tape.add_step("checkpoint", operands, list(self._made), backward, checkpoint(self._redo))


def checkpoint(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, whose gradient keeps only its inputs and computes the rest again. It draws and writes `State` once."""
    check_functions("checkpoint", fn)

    @wraps(fn, updated=())
    def forgetful(*args: P.args, **kwargs: P.kwargs) -> R:
        # The body of a traced scan or cond is computed again in any case.
        top = TRANSFORM.get()
        stack = takewhile(lambda each: not isinstance(each, Tracer), top.stack() if top else ())
        tape = next((each for each in stack if isinstance(each, Autodiff)), None)
        if tape is None or WATCHED.get() is not None:  # `debug_nans` needs each step on the tape
            return fn(*args, **kwargs)
        around, stretch = tape.diverted, _Stretch(tape)
        tape.diverted = stretch
        try:
            return fn(*args, **kwargs)
        finally:
            tape.diverted = around
            stretch.close()

    return forgetful
