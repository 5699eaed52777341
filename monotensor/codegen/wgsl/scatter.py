"""Makes scatter deterministic without atomics: the updates are sorted by place, and each run is combined first.

The kernel then lets only the last of each run write. The sort is stable, so for "set" that is the last update.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from monotensor.codegen.kernels.views import axes_over, coordinates, offset_behind, viewed
from monotensor.codegen.passes.rewrite import Plan, Rewriter, rewrite, with_bodies
from monotensor.codegen.passes.simplify import tidy
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import scan
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import int32
from monotensor.tensors.functions.creation import arange
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.layout import unbroadcast
from monotensor.tensors.symbolic import Shape, Size, bounds, maximum, minimum, product, same
from monotensor.tensors.tensor import AnyTensor

_RADIX = 6  # updates that one dispatch combines: more takes fewer dispatches, and more loads in all
_DISTANCES = _RADIX ** np.arange(12, dtype=int32)  # the last, times the radix, is beyond any number of updates


def order_scatters(graph: Graph, evaluator: Backend) -> Graph:
    nodes = [node for each in with_bodies(graph) for node in each.nodes if node.op is Backend.scatter]
    planned: dict[Node, Plan] = {node: partial(_ordered, node) for node in nodes if _may_meet(node)}
    return rewrite(graph, evaluator, tidy, planned=planned) if planned else graph


def _updates(node: Node) -> Shape:
    """The shape to which the indices are broadcast."""
    _, values, *indices = node.operands
    return values.shape[: len(values.shape) - (len(node.shape) - len(indices))]


def _may_meet(node: Node) -> bool:
    """They cannot if, for each axis of the updates, some index simply counts along it."""
    index = coordinates(axes_over(_updates(node)))
    ranges = [x for x in node.operands[2:] if viewed(x).op is Backend.iota]
    offsets = [offset_behind(x, unbroadcast(index, x.shape)) for x in ranges]
    return not all(same(at, 0) or any(x is not None and same(x, at) for x in offsets) for at in index)


def _ordered(node: Node, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    x, values, *indices = map(new, node.operands)
    table, count, combine = x.shape[: len(indices)], product(_updates(node)), node.attributes["combine"]
    places = t.gather(t.iota(size=product(table)).reshape(table), *indices).astype(int32).reshape(count)
    order = t.argsort(places, descending=False)
    places, values = t.gather(places, order), t.gather(values.reshape(count, *x.shape[len(indices) :]), order)
    rest, coordinates = places, list[AnyTensor]()
    for size in reversed(table[1:]):
        coordinates, rest = [rest % maximum(size, 1), *coordinates], rest // maximum(size, 1)
    if combine != "set":  # the old value goes in first, so that a short run has the bits that it has on a CPU
        joined = run(getattr(Backend, combine), t.gather(x, rest, *coordinates), values)
        values = _running(t, places, where(_behind(places, 1, values)[1], values, joined), combine)
    return t.scatter(x, values, rest, *coordinates, combine="set")


def _behind(places: AnyTensor, distance: AnyTensor | int, like: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    """For each update: the one so far before it, and whether that has the same place."""
    earlier = arange(places.shape[0], dtype=int32) - distance
    at = earlier.maximum(0)
    return at, ((earlier >= 0) & (places[at] == places)).reshape(places.shape[0], *[1] * (like.ndim - 1))


def _running(t: Rewriter, places: AnyTensor, values: AnyTensor, combine: str) -> AnyTensor:
    """Each value combined with those before it that have the same place, by Hillis and Steele's method."""
    count = places.shape[0]

    def widened(values: AnyTensor, distance: AnyTensor | int) -> AnyTensor:
        earlier = [_behind(places, step * distance, values) for step in range(min(_RADIX, bounds(count)[1]) - 1, 0, -1)]
        total, *terms = *[values[at] for at, _ in earlier], values
        for (_, joins), term in zip(earlier, terms, strict=True):
            total = where(joins, run(getattr(Backend, combine), total, term), term)
        return total

    steps: Size = sum(
        minimum(count // (int(d) + 1), 1) if not isinstance(count, int) else int(count > d) for d in _DISTANCES
    )
    if isinstance(steps, int):
        for distance in _DISTANCES[:steps].tolist():
            values = widened(values, distance)
        return values
    distances = t.strided_slice(t.from_numpy(_DISTANCES), starts=(0,), steps=(1,), shape=(steps,))
    return scan(lambda given: [widened(*given)], [values], [distances], steps, False)[0]
