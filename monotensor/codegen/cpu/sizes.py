"""The procedures that check an entry point's guards, and work out each number that depends on its sizes."""

from collections.abc import Sequence

from monotensor.codegen.loops.builder import Builder
from monotensor.codegen.loops.ir import Procedure
from monotensor.codegen.manifest import all_guards
from monotensor.codegen.memory import byte_size
from monotensor.codegen.plan import EntryPlan
from monotensor.codegen.target import Target
from monotensor.runtime import status
from monotensor.tensors.dtypes import float64
from monotensor.tensors.symbolic import Size


def schedule_sizes(wanted: Sequence[Size], target: Target) -> Procedure:
    """Writes the wanted sizes to its one buffer."""
    k = Builder(target)
    table = k.buffer(target.index_dtype)
    for number, size in enumerate(wanted):
        k.store(table, number, k.size(size))
    return k.finish()


def schedule_guards(plan: EntryPlan, target: Target) -> Procedure:
    k = Builder(target)
    total = plan.workspace_bytes + sum(map(byte_size, plan.outputs))
    with k.when(k.size(total, float64) >= 2.0 ** (target.index_bits - 2)):
        k.fail(status.TOO_LARGE)
    for number, guard in reversed(list(enumerate(all_guards(plan.entry)))):  # so that the first broken one is reported
        left, right = k.size(guard.condition.left), k.size(guard.condition.right)
        with k.when(left.differs(right) if guard.condition.relation == "==" else left > right):
            k.fail(status.FIRST_GUARD + number)
    return k.finish()
