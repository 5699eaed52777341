"""Plans under eager differentiation: a `planned` function that keeps coming becomes one step of the tape.

It is traced once with its way back. The graph is cut into a plan for each way, and the step keeps only the values that
cross the cut.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, final

from monotensor.runtime.errors import TraceError
from monotensor.tensors.backend import TableBackend
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.graph import INPUT, PROJECT, Graph, Node, in_order, run_body
from monotensor.tensors.ops import Gradients, Piece
from monotensor.tensors.planner import Planner, plan_of
from monotensor.tensors.plans import MOST_KEYS, PATIENCE, Key, describe
from monotensor.tensors.tensor import AnyTensor, Tensor
from monotensor.transforms.tape import Cotangents, Step, Totals, Tracked

if TYPE_CHECKING:
    from monotensor.transforms.autodiff import Autodiff

_MOST_KEYS = 4 * MOST_KEYS  # for all functions together


def _cut(forward: Graph, seeds: list[Node], gradients: list[Node]) -> tuple[list[Node], Graph]:
    """The nodes of the way forward that the gradients need, and the way back as a function of those and the seeds."""
    known = set(forward.nodes)
    needed = in_order(gradients)
    known.update(node for node in needed if node.op is PROJECT and node.operands[0] in known)  # a loop runs once
    later = [node for node in needed if node not in known and node.op is not INPUT]
    kept = list({x: None for x in [*[x for node in later for x in node.operands], *gradients] if x in known})
    new = {node: Node(INPUT, (), {}, node.shape, node.dtype) for node in (*kept, *seeds)}
    inputs = tuple(new.values())
    for node in later:
        new[node] = replace(node, operands=tuple(new[x] for x in node.operands))
    return kept, Graph(inputs, tuple(new[node] for node in gradients))


@final
class _Plan:
    """Making one raises `TraceError` if the call reads anything but its arguments."""

    def __init__(
        self, tape: Autodiff, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, natives: list[Any]
    ) -> None:
        assert isinstance(tape.below, TableBackend)
        self._backend = tape.below
        planner, wanted = Planner(self._backend), (type(x) is Tracked for x in natives)
        inner = type(tape)(planner)
        with planner.active():
            with inner.taping() as steps:
                args, values = planner.stand_in(
                    (args, [*kwargs.values()]), lambda x: inner.watch(x) if next(wanted) else x
                )
                result = function(*args, **dict(zip(kwargs, values, strict=True)))
                self._sequence = type(result) if type(result) in (tuple, list) else None
                results = result if self._sequence else [result]
                if not all(isinstance(x, Tensor) for x in results):
                    raise TraceError("this call cannot be planned")
                slots = inner.slots(results)
            forward = Graph(tuple(planner.arguments), tuple(planner.lift(x).native for x in results))
            self._tracked = [slot is not None for slot in slots]
            self._seeds = [planner.input(x.shape, x.dtype) for x, slot in zip(results, slots, strict=True) if slot]
            totals = Totals()
            totals.pull_back(steps, [slot for slot in slots if slot], [*self._seeds])
            found = [totals.take_as_is(slot) for slot in inner.inputs]
        self._corners = {at: g.corner if isinstance(g, Piece) else None for at, g in enumerate(found) if g is not None}
        gradients = [(g.values if isinstance(g, Piece) else g).native for g in found if g is not None]
        kept, self._way_back = _cut(forward, [x.native for x in self._seeds], gradients)
        self._forward = plan_of(self._backend, Graph(forward.inputs, (*forward.outputs, *kept)), list, tensors=False)
        self._backward = plan_of(self._backend, self._way_back, list, tensors=True)

    def __call__(self, tape: Autodiff, natives: list[Any]) -> Any:
        backend = self._backend
        values = backend.call(self._forward, *[x.value.native if type(x) is Tracked else x for x in natives])
        pairs = zip(map(backend.wrap, values), self._tracked, strict=False)
        results = [tape.track(x) if tracked else x for x, tracked in pairs]
        if self._seeds:
            kept, operands = values[len(results) :], [x.slot for x in natives if type(x) is Tracked]
            slots = [x.native.slot for x in results if x.backend is tape]
            tape.steps.append(Step([operands[at] for at in self._corners], slots, lambda g: self._back(kept, g)))
        return self._sequence(results) if self._sequence else results[0]

    def _back(self, kept: list[Any], arrived: Cotangents) -> Gradients:
        backend, pairs = self._backend, zip(arrived, self._seeds, strict=True)
        seeds = [backend.full(shape=x.shape, value=0.0, dtype=x.dtype) if g is None else g for g, x in pairs]
        if TRANSFORM.get() is None:
            found: list[AnyTensor] = backend.call(self._backward, *kept, *[backend.lift(g).native for g in seeds])
        else:  # the way back is itself being batched or differentiated
            found = run_body(self._way_back, [*map(backend.wrap, kept), *seeds])
        return [g if at is None else Piece(g, at) for g, at in zip(found, self._corners.values(), strict=True)]


_plans: dict[Key, _Plan] = {}
_sightings: dict[Key, int] = {}


def call(tape: Autodiff, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parts: list[Any] = [function, tape.below, *kwargs]
    natives: list[Any] = []
    if not describe((*args, *kwargs.values()) if kwargs else args, parts, natives):
        return function(*args, **kwargs)
    key = tuple([Tracked if part is tape else part for part in parts])
    if (plan := _plans.get(key)) is not None:
        return plan(tape, natives)
    result = function(*args, **kwargs)
    if len(_sightings) >= _MOST_KEYS:
        _sightings.clear()
        _plans.clear()
    if all(key[at + 2] in (Tracked, tape.below) for at, part in enumerate(key) if type(part) is tuple):
        _sightings[key] = _sightings.get(key, 0) + 1
        if _sightings[key] == PATIENCE:
            with suppress(TraceError):
                _plans[key] = _Plan(tape, function, args, kwargs, natives)
    return result
