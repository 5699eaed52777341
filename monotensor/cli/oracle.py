"""Checks a linked library against the traced graph, replayed one operation at a time in float64."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

import numpy as np

from monotensor.codegen.kernels.views import is_constant
from monotensor.codegen.passes.rewrite import with_bodies
from monotensor.codegen.samples import draw_call, sample_sizes
from monotensor.codegen.source import EntryPoint, Source
from monotensor.runtime.errors import BackendError
from monotensor.runtime.signature import Array
from monotensor.runtime.trees import leaves_like, put_together
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import INEXACT, DType, complex64, complex128, float32, float64, is_half, kind_of
from monotensor.tensors.graph import Graph, replay

_SIZES = (2, 17)  # less than a vector, and whole vectors with a tail
_TOLERANCE = 1e-4  # of an array's largest value
_NARROW_TOLERANCE = 0.05  # where values are rounded to a few bits, and the last of float32's may tip any of them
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
                call = _Call(entry, graph, backend, sizes, [state, source.state], generator)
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


def _rounds_values(graph: Graph) -> bool:
    nodes = [node for each in with_bodies(graph) for node in each.nodes]
    on_a_grid = any(node.op is Backend.dequantize and not is_constant(node) for node in nodes)
    return on_a_grid or any(is_half(node.dtype) for node in nodes)


class _Call:
    def __init__(
        self,
        entry: EntryPoint,
        graph: Graph,
        backend: Backend,
        sizes: dict[str, int],
        states: list[dict[str, Array]],
        generator: np.random.Generator,
    ) -> None:
        self.entry, self.graph, self.backend, self._is_narrow = entry, graph, backend, _rounds_values(graph)
        widened = partial(self.replayed, {float32: float64, complex64: complex128})
        self.inputs, self.state, self.expected = draw_call(entry, graph, sizes, states, generator, widened)
        self._unwidened: list[Array] | None = None

    def replayed(self, wider: Mapping[DType, DType], arrays: list[Array]) -> list[Array]:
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
        inexact, distance = kind_of(expected.dtype) in INEXACT, _distance(got, expected)
        allowed = (_NARROW_TOLERANCE if self._is_narrow else _TOLERANCE) * scale * inexact
        if self._is_narrow and not inexact and np.count_nonzero(distance) <= _NARROW_TOLERANCE * distance.size:
            return 0.0
        if (distance > allowed).any():
            self._unwidened = self._unwidened or self.replayed({}, self.inputs)
            rounding = _distance(self._unwidened[number], expected)
            distance = np.minimum(distance, np.where(_distance(got, self._unwidened[number]) > 0, np.inf, 0))
            if (distance > allowed + _ROUNDING_MARGIN * rounding[np.isfinite(rounding)].max(initial=0)).any():
                return None
        return float(distance.max(initial=0)) / scale


def _distance(a: Array, b: Array) -> Array:
    """Zero where they are the same, and infinite where integers differ or only one is NaN or infinite."""
    with np.errstate(all="ignore"):
        apart = np.abs(a.astype(np.promote_types(a.dtype, float64)) - b) if kind_of(a.dtype) in INEXACT else np.inf
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(apart), np.inf, apart))
