"""Checks a linked library against the traced graph, replayed one operation at a time in float64."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from monotensor.artifacts.samples import sample_sizes
from monotensor.codegen.source import EntryPoint, Source
from monotensor.runtime.errors import BackendError, BoundsError
from monotensor.runtime.signature import Array
from monotensor.runtime.trees import leaves_like, put_together
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType, complex64, complex128, float32, float64
from monotensor.tensors.graph import Graph, Node, replay

_SIZES = (2, 17)  # less than a vector, and whole vectors with a tail
_INTEGER_LIMITS = (1000, 100, 10, 2, 1)  # integers may be indices, so smaller ones are tried until they are in range
_TOLERANCE = 1e-4  # of an array's largest value
_ROUNDING_MARGIN = 10  # times the error of a replay in float32, where a model is that sensitive
_ATTEMPTS = 3  # rounding may tip a comparison or a floor on one draw, but a fault shows on all


class Runner(Protocol):
    """A session, which also has each entry point as an attribute."""

    def get_state(self) -> dict[str, Array]: ...
    def set_state(self, state: Mapping[str, Array]) -> None: ...


def check_sessions(sessions: Mapping[str, Runner], source: Source, backend: Backend) -> float:
    """Check the results and the new state of each session, named by its variant. Gives the largest relative error."""
    generator, state, worst = np.random.default_rng(0), dict(source.state), 0.0
    for entry, graph in source:
        for near in _SIZES:
            if (sizes := sample_sizes(entry, near)) is None:
                guards = "; ".join(map(str, entry.guards))
                raise BackendError(
                    f"found no sizes to check {entry.name} at, which needs {guards}; fix them with --size"
                )
            for attempts_left in reversed(range(_ATTEMPTS)):
                # State is carried from call to call, unless that puts an index out of range, as a full cache does.
                call = _draw(entry, graph, backend, sizes, [state, source.state], generator)
                errors = {variant: call.errors(session) for variant, session in sessions.items()}
                wrong = [(variant, x) for variant, found in errors.items() for x, e in found.items() if e is None]
                if not wrong:
                    break
                if not attempts_left:
                    raise BackendError(
                        f"{wrong[0][1]} of {entry.name}, compiled for {wrong[0][0]}, disagrees with the float64 oracle "
                        f"at the sizes {sizes}, so nothing was written. This is a fault in monotensor; please report it"
                    )
            worst = max([worst, *[error or 0.0 for found in errors.values() for error in found.values()]])
            written = zip(entry.writes, call.expected[entry.outputs :], strict=True)
            state = call.state | dict(written)
    return worst


@dataclass
class _Call:
    entry: EntryPoint
    graph: Graph
    backend: Backend
    inputs: list[Array]
    state: dict[str, Array]

    def __post_init__(self) -> None:
        self.expected = self.replayed({float32: float64, complex64: complex128})
        self._unwidened: list[Array] | None = None

    def replayed(self, wider: Mapping[DType, DType]) -> list[Array]:
        arrays = [*self.inputs, *[self.state[name] for name in self.entry.reads]]
        results = replay(self.graph, *map(self.backend.from_numpy, arrays), wider=wider)
        with np.errstate(over="ignore"):
            return [x.numpy().astype(node.dtype) for x, node in zip(results, self.graph.outputs, strict=True)]

    def errors(self, session: Runner) -> dict[str, float | None]:
        """The relative error of each result and new state, or None for one that is wrong."""
        entry, supply = self.entry, iter(self.inputs)
        session.set_state(self.state)
        returned = getattr(session, entry.name)(*[put_together(tree, supply) for tree in entry.parameters.values()])
        results, state = leaves_like(entry.returns, returned, "result"), session.get_state()
        got = {f"result {i}": x for i, x in enumerate(results)} | {f"state {x}": state[x] for x in entry.writes}
        return {name: self._error(array, number) for number, (name, array) in enumerate(got.items())}

    def _error(self, got: Array, number: int) -> float | None:
        expected = self.expected[number]
        if got.shape != expected.shape:
            return None
        scale = float(np.abs(expected[np.isfinite(expected)] * 1.0).max(initial=0)) or 1.0
        allowed = _TOLERANCE * scale * (expected.dtype.kind in "fc")
        distance = _distance(got, expected)
        if (distance > allowed).any():
            self._unwidened = self._unwidened or self.replayed({})
            rounding = _distance(self._unwidened[number], expected)
            distance = np.minimum(distance, np.where(_distance(got, self._unwidened[number]) > 0, np.inf, 0))
            if (distance > allowed + _ROUNDING_MARGIN * rounding[np.isfinite(rounding)].max(initial=0)).any():
                return None
        return float(distance.max(initial=0)) / scale


def _distance(a: Array, b: Array) -> Array:
    """Zero where they are the same, and infinite where integers differ or only one is NaN or infinite."""
    with np.errstate(all="ignore"):
        apart = np.abs(a.astype(np.promote_types(a.dtype, float64)) - b) if a.dtype.kind in "fc" else np.inf
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(apart), np.inf, apart))


def _draw(
    entry: EntryPoint,
    graph: Graph,
    backend: Backend,
    sizes: dict[str, int],
    states: list[dict[str, Array]],
    generator: np.random.Generator,
) -> _Call:
    """A call on random inputs, from the first of the states in which its indices can be in range."""
    for state in states:
        for limit in _INTEGER_LIMITS:
            inputs = [_random(node, sizes, limit, generator) for node in graph.inputs[: len(entry.inputs)]]
            try:
                call = _Call(entry, graph, backend, inputs, state)
                if any(np.isnan(x).any() for x in call.expected):
                    # Agreeing on NaN proves little, and logarithms and roots give none between 0 and 1.
                    inputs = [np.asarray(np.abs(x) % 1) if x.dtype.kind == "f" else x for x in inputs]
                    call = _Call(entry, graph, backend, inputs, state)
                return call
            except BoundsError as error:
                reason = error.message
    raise BackendError(f"{entry.name} cannot be checked at the sizes {sizes}, even with integer inputs of 0: {reason}")


def _random(node: Node, sizes: dict[str, int], limit: int, generator: np.random.Generator) -> Array:
    shape = [size if isinstance(size, int) else sizes[str(size)] for size in node.shape]
    if node.dtype.kind == "f":
        return generator.standard_normal(shape).astype(node.dtype)
    if node.dtype.kind == "c":
        return np.asarray(generator.standard_normal((*shape, 2)) @ [1, 1j], node.dtype)
    if node.dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.75)  # mostly true, as a mask is
    return generator.integers(min(limit, np.iinfo(node.dtype).max), size=shape).astype(node.dtype)
