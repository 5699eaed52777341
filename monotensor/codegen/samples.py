"""Finds small sizes and inputs that an entry point accepts, for its example and for checking it."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from monotensor.codegen.plan import EntryPlan
from monotensor.codegen.source import EntryPoint
from monotensor.codegen.target import ALIGNMENT
from monotensor.runtime.errors import BackendError, BoundsError
from monotensor.runtime.signature import Array
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.symbolic import Condition, Size, Variable, key, linear, substitute, variables

_INTEGER_LIMITS = (1000, 100, 10, 2, 1)  # integers may be indices, so smaller ones are tried until they are in range
_REPAIRS = 200
_REACH = 1024  # how far to look for a value that meets a guard, such as the next multiple of something


def sample_sizes(entry: EntryPoint, near: int) -> dict[str, int] | None:
    """Sizes that meet the guards, each different and close to `near` where it may be. None if none were found."""
    values: dict[Variable, Size] = {
        size: min(max(near + number, size.low), size.high) for number, size in enumerate(entry.sizes)
    }
    choice = random.Random(near)
    for _ in range(_REPAIRS):
        broken = [guard.condition for guard in entry.guards if not _holds(guard.condition, values)]
        if not broken:
            return {size.name: int(value) for size, value in values.items()}
        # Mend one guard by changing one size. Where no value will do, move that size and try again.
        condition = choice.choice(broken)
        size = choice.choice(sorted(variables(condition.left, condition.right), key=key))
        options = [value for value in _candidates(condition, size, values) if size.low <= value <= size.high]
        fitting = (value for value in options if _holds(condition, values | {size: value}))
        values[size] = next(fitting, choice.choice(options[:16]))
    return None


def sample_call(plan: EntryPlan) -> dict[str, Any]:
    """The sizes of a small call, with its workspace and the shapes of its inputs and outputs."""
    sizes = sample_sizes(plan.entry, 2) or {size.name: size.low for size in plan.entry.sizes}
    values: dict[Variable, Size] = {size: sizes[size.name] for size in plan.entry.sizes}
    shapes = [[int(substitute(size, values)) for size in node.shape] for node in (*plan.inputs, *plan.outputs)]
    return {"sizes": sizes, "workspace": int(substitute(plan.workspace_bytes, values)) + ALIGNMENT, "shapes": shapes}


def draw_call(
    entry: EntryPoint,
    graph: Graph,
    sizes: dict[str, int],
    states: list[dict[str, Array]],
    generator: np.random.Generator,
    run: Callable[[list[Array]], list[Array]],
) -> tuple[list[Array], dict[str, Array], list[Array]]:
    """Random inputs of the graph, the first of the states with which its indices are in range, and what `run` gave."""
    for state in states:
        for limit in _INTEGER_LIMITS:
            inputs = [_random(node, sizes, limit, generator) for node in graph.inputs[: len(entry.inputs)]]
            held = [state[name] for name in entry.reads]
            try:
                results = run(inputs + held)
                if any(np.isnan(x).any() for x in results):
                    # Agreeing on NaN proves little, and logarithms and roots give none between 0 and 1.
                    inputs = [np.asarray(np.abs(x) % 1, x.dtype) if kind_of(x.dtype) is Float else x for x in inputs]
                    results = run(inputs + held)
                return inputs + held, state, results
            except BoundsError as error:
                reason = error.message
    raise BackendError(f"{entry.name} cannot be checked at the sizes {sizes}, even with integer inputs of 0: {reason}")


def _random(node: Node, sizes: dict[str, int], limit: int, generator: np.random.Generator) -> Array:
    shape = [size if isinstance(size, int) else sizes[str(size)] for size in node.shape]
    if kind_of(node.dtype) is Float:
        return generator.standard_normal(shape).astype(node.dtype)
    if node.dtype.kind == "c":
        return np.asarray(generator.standard_normal((*shape, 2)) @ [1, 1j], node.dtype)
    if node.dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.75)  # mostly true, as a mask is
    return generator.integers(min(limit, np.iinfo(node.dtype).max), size=shape).astype(node.dtype)


def _holds(condition: Condition, values: dict[Variable, Size]) -> bool:
    return condition.under(lambda size: substitute(size, values)) is True


def _candidates(condition: Condition, size: Variable, values: dict[Variable, Size]) -> Iterator[int]:
    """Values near the present one, with 0 last because it tests little, and those at which the two sides meet."""
    now, others = int(values[size]), {other: value for other, value in values.items() if other.key != size.key}
    yield from sorted(range(max(now - _REACH, 1), now + _REACH), key=lambda value: abs(value - now))
    match linear(substitute(condition.left - condition.right, others), size):
        case (int(slope), int(rest)) if slope:
            yield from (-rest // slope, -rest // slope + 1)
    yield 0
