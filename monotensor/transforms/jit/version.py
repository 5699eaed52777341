"""One compiled version of a jitted function, and the conditions under which it stands for the function."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter, is_
from sys import getrefcount
from typing import Any

import numpy as np

from monotensor.runtime.errors import BoundsError, DTypeError
from monotensor.runtime.trees import LEAF, put_together, take_apart
from monotensor.tensors import random
from monotensor.tensors.annotations import call_checked
from monotensor.tensors.backend import Backend
from monotensor.tensors.claims import claim, release
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import as_dtype
from monotensor.tensors.functions.operands import as_tensor, filled, is_tensor
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.module import Module
from monotensor.tensors.numbers import Number, Tape, plain
from monotensor.tensors.selection import get_backend
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Shape, Size, Symbolic, Variable, substitute
from monotensor.tensors.tensor import AnyTensor, Tensor
from monotensor.tensors.tracer import Tracer
from monotensor.transforms.jit.bindings import Bindings, find_bindings
from monotensor.transforms.jit.calls import Call
from monotensor.transforms.tracing import check_nothing_escaped, frozen_node, settled


class Version:
    """A trace of `function` for arguments like those of `call`, with these `shapes`.

    With `live_numbers` the Python numbers stay run-time values where they can. `freezes` says of a `State` that is
    only read whether it becomes a constant.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        shapes: Sequence[Shape],
        backend: Backend,
        live_numbers: bool,
        freezes: Callable[[State], bool],
    ) -> None:
        self.backend, self.shapes = backend, shapes
        tracer = Tracer(backend)
        self.tape = Tape(call.numbers, lambda dtype: tracer.input((), dtype))
        roots = [(getattr(x, "__name__", type(x).__name__), x) for x in (function, *call.others)]
        before = find_bindings(roots)
        try:
            inputs = [tracer.input(shape, as_dtype(x.dtype)) for shape, x in zip(shapes, call.arrays, strict=True)]
            numbers = self.tape.numbers if live_numbers else plain(tuple(self.tape.numbers))
            outputs = self._trace(tracer, function, roots, *call.rebuilt(inputs, numbers))
            read = [state for state in tracer.initial if state not in tracer.written]
            self.frozen = {state: state.value for state in read if freezes(state)}
            self.read, self.written = [state for state in read if state not in self.frozen], list(tracer.written)
            self.homes = {state: state.stored.backend for state in (*self.read, *self.written)}
            self._numbers = list(self.tape.inputs)
            given = [x.native for x in (*inputs, *self.tape.inputs.values())]
            graph = Graph((*given, *[tracer.initial[state] for state in self.homes]), outputs)
            constants = {tracer.initial[state]: frozen_node(state) for state in self.frozen}
            self._graph, guards = settled(graph, tracer.assumptions, constants)
            self._conditions = [guard.condition for guard in guards]
            self._traced_shapes = [node.shape for node in self._graph.inputs[: len(inputs)]]
            # What the function itself changes, such as a list that it logs to, is no reason to trace it again.
            own = {key for key, binding in before.items() if not binding.holds()}
            after = find_bindings(
                [*[(type(x).__name__, x) for x in (*tracer.initial, *tracer.modules.values())], *roots]
            )
            self.bindings = Bindings(binding for key, binding in after.items() if key not in own)
        finally:
            self.tape.close()
            tracer.release()

    def _trace(
        self,
        tracer: Tracer,
        function: Callable[..., Any],
        roots: list[tuple[str, Any]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Node, ...]:
        """Run the function, and give its tensors and then the new values of the `State` that it wrote."""
        for name, root in roots:
            if isinstance(owner := getattr(root, "__self__", root), Module):
                tracer.attributes.watch(owner, name)
        leaves: list[tuple[str, Any]] = []
        with tracer.attributes.kept(), tracer.active():
            self._returns = take_apart(call_checked(function, self.backend, *args, **kwargs), "result", leaves)
            self._leaves = [_as_result(path, leaf) for path, leaf in leaves]
            tensors = [
                as_tensor(leaf, tracer) for (_, leaf), kept in zip(leaves, self._leaves, strict=True) if kept is _TENSOR
            ]
            outputs = [tracer.lift(x).native for x in (*tensors, *map(tracer.read, tracer.written))]
        check_nothing_escaped(function, tracer)
        self._only_tensors, self._results = len(tensors) == len(leaves), len(tensors)
        return tuple(outputs)

    def home(self, call: Call) -> Backend:
        """The backend on which eager code would have run."""
        held = [state.stored for state in (*self.frozen, *self.homes) if state is not random.state]
        return backend_for([*call.arrays, *held])

    def compile(self) -> None:
        self._program = self.backend.compile(self._graph, len(self.written))
        self._claimed = frozenset(self.written)
        self._abroad = any(self.homes[state] is not self.backend for state in self.written)
        self._leaders = {state: home for state, home in self.homes.items() if "stored" in vars(state)}  # others follow
        del self._graph

    def sizes(self, shapes: Sequence[Shape]) -> dict[Variable, Size] | None:
        """The values of the run-time sizes, or None if these shapes do not fit."""
        sizes: dict[Variable, Size] = {}
        for size, given in zip(_flat(self.shapes), _flat(shapes), strict=True):
            if isinstance(size, Variable) and size.low <= given <= size.high:
                size = sizes.setdefault(size, given)
            if not isinstance(size, int) or size != given:
                return None
        agree = [substitute(size, sizes) for size in _flat(self._traced_shapes)] == _flat(shapes)
        holds = agree and all(x.under(lambda size: substitute(size, sizes)) is True for x in self._conditions)
        return sizes if holds else None

    def thawed(self) -> list[State]:
        """The frozen `State` that has another value now."""
        return [state for state, value in self.frozen.items() if state.stored is not value]

    def moved(self) -> bool:
        return not all(map(is_, map(_home, self._leaders), self._leaders.values()))

    def run(self, call: Call, numbers: list[Any]) -> Any:
        backend, lift = self.backend, self.backend.lift
        inputs = [lift(x) if type(x) is Tensor else _borrowed(x, backend) for x in call.arrays]
        if self._numbers:
            host = get_backend("ndarray")
            inputs += [lift(filled(host, (), numbers[place], dtype)) for place, dtype in self._numbers]
        inputs += [lift(state.value) for state in self.read]
        try:
            results = self._update(inputs) if self.written else self._program(inputs)
        except BoundsError as error:
            error.add_note("No State has changed. Called without jit, the function names the index and its line.")
            raise
        if self._only_tensors:
            return results[0] if self._returns is LEAF else put_together(self._returns, iter(results))
        supply, sizes = iter(results), self.sizes(call.shapes) or {}
        leaves = [next(supply) if leaf is _TENSOR else _value_of(leaf, numbers, sizes) for leaf in self._leaves]
        return put_together(self._returns, iter(leaves))

    def _update(self, inputs: list[AnyTensor]) -> list[AnyTensor]:
        try:
            claim(self._claimed)
            held = list(map(_stored, self.written))
            counts = list(map(getrefcount, held))
            shared = {at for at, count in enumerate(counts) if count > _ALONE} if max(counts) > _ALONE else set()
            if self._abroad:  # lifting may share memory
                shared = {*shared, *[at for at, x in enumerate(held) if x.backend is not self.backend]}
                held = list(map(self.backend.lift, held))
            given = self.backend.reserve(held, shared)
            if given is not held:  # now, so that an interrupt just after the call finds all updated or none
                self._keep(given)
            results = self._program(inputs + given)
            if self._abroad or not all(map(is_, given, results[self._results :])):
                self._keep(results[self._results :])
            for state in self.written:
                state.untrained = False
        finally:
            release()
        return results[: self._results]

    def _keep(self, values: list[AnyTensor]) -> None:
        for state, value in zip(self.written, values, strict=True):
            state.stored = self.homes[state].lift(value)


_stored, _home = attrgetter("stored"), attrgetter("stored.backend")
_ALONE = next(map(getrefcount, [object()])) + 1  # as counted above, when only its State holds a tensor
_TENSOR = object()
_supported = cache(as_dtype)


def _flat(shapes: Sequence[Shape]) -> list[Any]:
    return [size for shape in shapes for size in shape]


def _as_result(path: str, leaf: Any) -> Any:
    if is_tensor(leaf) or isinstance(leaf, np.ndarray):
        return _TENSOR
    if isinstance(leaf, int | float | complex | str | np.generic | Symbolic | Module | State):
        return leaf
    raise DTypeError(f"{path} is a {type(leaf).__name__}; return tensors and numbers, in tuples, lists or dicts")


def _value_of(leaf: Any, numbers: list[Any], sizes: dict[Variable, Size]) -> Any:
    if isinstance(leaf, Number):
        return numbers[leaf.place]
    return substitute(leaf, sizes) if isinstance(leaf, Symbolic) else leaf


def _borrowed(array: Any, backend: Backend) -> AnyTensor:
    return backend.borrow(np.asarray(array, _supported(array.dtype)))
