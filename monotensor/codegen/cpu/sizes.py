"""The procedures that check an entry point's guards, and work out each number that depends on its sizes."""

from collections.abc import Iterator, Sequence

from monotensor.codegen.loops.builder import Builder
from monotensor.codegen.loops.ir import Procedure
from monotensor.codegen.manifest import all_guards
from monotensor.codegen.memory import byte_size
from monotensor.codegen.plan import EntryPlan
from monotensor.codegen.steps import Launch, Loop, Place, Step, blocks
from monotensor.codegen.target import LARGEST_NARROW_SIZE, Target
from monotensor.runtime import status
from monotensor.tensors.dtypes import float32, float64, int64
from monotensor.tensors.symbolic import Size, at_most, key, product, substitute


def schedule_sizes(wanted: Sequence[Size], target: Target) -> Procedure:
    """Writes the wanted sizes to its one buffer."""
    k = Builder(target)
    table = k.buffer(target.index_dtype)
    for number, size in enumerate(wanted):
        k.store(table, number, k.size(size))
    return k.finish()


def _element_counts(steps: Sequence[Step]) -> Iterator[Size]:
    """Those of every value that a kernel computes. Of a batch in uneven parts, the last part is the largest."""
    for step in steps:
        counts = [product(node.shape) for node in step.fused] if isinstance(step, Launch) else []
        counts += [count for block in blocks(step) for count in _element_counts(block)]
        if isinstance(step, Loop) and step.rows is not None and not isinstance(step.limit, Place):
            most = substitute(step.rows[1], {step.counter: step.limit - 1})
            counts = [substitute(count, {step.rows[0]: most}) for count in counts]
        yield from counts


def schedule_guards(plan: EntryPlan, target: Target) -> Procedure:
    k = Builder(target)
    total = plan.workspace_bytes + sum(map(byte_size, plan.outputs))
    if target.index_bits == 64:
        limits = [(total, 2**62)]
    else:  # here even a tensor that is never stored can have more elements than a loop can count
        counts = {key(count): count for count in _element_counts(plan.steps)}
        limits = [(size, 2 * LARGEST_NARROW_SIZE) for size in (total, *counts.values())]
        limits += [(size, LARGEST_NARROW_SIZE) for size in plan.entry.sizes]
    for size, limit in limits:
        if not at_most(size, limit - 1):
            with k.when(k.size(size, float64 if target.quick_float64 else float32) >= float(limit)):
                k.fail(status.TOO_LARGE)
    for number, guard in reversed(list(enumerate(all_guards(plan.entry)))):  # so that the first broken one is reported
        left, right = k.size(guard.condition.left, int64), k.size(guard.condition.right, int64)
        with k.when(left.differs(right) if guard.condition.relation == "==" else left > right):
            k.fail(status.FIRST_GUARD + number)
    return k.finish()
