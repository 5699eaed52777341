"""Finds small sizes that an entry point accepts, for its example and for checking it."""

import random
from collections.abc import Iterator
from typing import Any

from monotensor.codegen.plan import EntryPlan
from monotensor.codegen.source import EntryPoint
from monotensor.codegen.target import ALIGNMENT
from monotensor.tensors.symbolic import Condition, Size, Variable, key, linear, substitute, variables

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
