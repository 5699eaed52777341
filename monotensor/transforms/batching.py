"""`Batching`: a backend whose tensors each stand for many examples, which lie along a first axis on the one below."""

from collections.abc import Sequence
from typing import Any, NoReturn, final

from numpy.typing import NDArray

from monotensor.runtime.errors import TraceError
from monotensor.tensors import random
from monotensor.tensors.backend import Backend
from monotensor.tensors.batching import Examples
from monotensor.tensors.control import Body, Tensors
from monotensor.tensors.dispatch import TRANSFORM, backend_for
from monotensor.tensors.ops import AnyOp, Control, Type
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor, Tensor
from monotensor.transforms.wrapper import Wrapper


@final
class Batching(Wrapper):
    """Its own tensors are those that differ from example to example."""

    name = "vmap"

    def __init__(self, below: Backend, size: Size) -> None:
        super().__init__(below)
        self.size = size
        self.held: dict[State, AnyTensor] = {}  # the State of which each example has its own
        self.written: set[State] = set()

    def mapped(self, stacked: AnyTensor) -> AnyTensor:
        """The tensor whose examples lie along the first axis of this one."""
        return Tensor(self.below.lift(stacked), self, stacked.shape[1:], stacked.dtype)

    def examples(self, x: AnyTensor) -> Examples:
        own = x.backend is self
        return Examples(x.native if own else self.below.lift(x), own, self.size)

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        self._check_active()
        given, run = [self.examples(x) for x in operands], getattr(self.below, op.name)
        with self.suspended():
            if not any(x.mapped for x in given):
                shared: AnyTensor = run(*[x.value for x in given], **attributes)
                return shared
            stacked = op.batching(self.below, run, *given, **attributes) if op.batching else None
        if stacked is not None:
            return self.mapped(stacked)
        if op.definition is None:
            raise TraceError(f"{op} has no batching rule; call it for one example at a time, with mt.scan")
        return op.definition(self, *operands, **attributes)

    def control(self, op: Control, operands: Tensors, types: list[Type], **attributes: Any) -> Tensors:
        from monotensor.transforms.control_batching import batched  # whose rules batch their bodies

        with self.suspended():
            results = batched(op, [self.examples(x) for x in operands], types, self.size, **attributes)
        return [self.mapped(x.value) if x.mapped else x.value for x in results]

    def _check_active(self) -> None:
        if (active := TRANSFORM.get()) is None or self not in active.stack():
            raise TraceError(
                "a tensor of one example was used outside the function that vmap maps; "
                "return it, or keep it in one of the out_states"
            )

    def peek(self, x: AnyTensor) -> NDArray[Any] | None:
        stacked: AnyTensor = x.native
        return stacked.backend.peek(stacked)

    def to_numpy(self, x: AnyTensor) -> NoReturn:
        self._check_active()
        raise TraceError(
            f"under vmap {x} differs from example to example, so Python cannot read it or branch on it; "
            "use mt.where, mt.cond or mt.while_loop, or return the tensor"
        )

    def adopt(self, state: State, value: AnyTensor) -> None:
        with self.suspended():
            state.stored = self.held[state] = self.mapped(self.examples(value).stacked())

    def read(self, state: State) -> AnyTensor:
        if state not in self.held:
            if state is random.state:  # one draw outside gives each example a stream of its own
                with self.suspended():
                    self.held[state] = self.mapped(random.bits((self.size, *state.stored.shape), self.below))
            elif state.stored.backend is self:  # a copy of one that was made here
                self.held[state] = state.stored
        return self.held[state] if state in self.held else self.read_below(state)

    def write(self, state: State, value: AnyTensor) -> None:
        if state in self.held:
            self.held[state] = value
            self.written.add(state)
        elif value.backend is self:
            raise TraceError(
                f"under vmap each example wrote its own value to one {state}; give it a first axis for the examples "
                "and name it in out_states, or return the value. For batch norm, use evaluation mode or a GroupNorm"
            )
        else:
            self.write_below(state, value)


def for_each(body: Body, given: Sequence[Examples], size: Size) -> list[Examples]:
    """Run a function that touches no `State` for every example."""
    batching = Batching(backend_for([x.value for x in given]), size)
    with batching.active():
        results = body([batching.mapped(x.value) if x.mapped else x.value for x in given])
    return list(map(batching.examples, results))
