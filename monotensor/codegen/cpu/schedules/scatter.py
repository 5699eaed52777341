"""The schedule of scatter. Elements that may meet are written by one task, in order; all others run side by side."""

from contextlib import ExitStack

from monotensor.codegen.kernels.formula import Lookup, walk
from monotensor.codegen.kernels.kinds import Scatter
from monotensor.codegen.kernels.views import Axis, extents, has_stride, stride
from monotensor.codegen.loops.builder import Builder
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import strips, task_grid
from monotensor.tensors.symbolic import Size, ceil_div, product, same

_COLUMNS = 256  # of a task, where whole rows are scattered: fewer shares narrower rows, and reads the indices again


def schedule_scatter(k: Builder, reader: Reader, kernel: Scatter) -> Size:
    # An axis that moves the store by itself indexes an axis of the result directly, so its elements cannot meet.
    apart = [each for each in kernel.axes if (step := stride(kernel.store, each)) is not None and not same(step, 0)]
    looked_up = frozenset().union(*[expr.axes for expr in walk(kernel.value) if isinstance(expr, Lookup)])
    last = kernel.axes[-1] if kernel.axes else None
    row = last if last is not None and last not in looked_up and has_stride(kernel.store, last, 1) else None
    shared = [each for each in apart if each is not row]
    ordered = [each for each in kernel.axes if each is not row and not any(each is x for x in shared)]
    parts = 1 if row is None else ceil_div(row.extent, _COLUMNS)
    with task_grid(k, (*extents(shared), parts)) as (*index, part), ExitStack() as loops:
        place: dict[Axis, Size] = dict(zip(shared, index, strict=True))
        place |= {each: loops.enter_context(k.loop(each.extent)) for each in ordered}
        if row is None:
            reader.at(place).store()
        else:
            for strip in strips(k, row.extent, reader.widest(row), reader.lanes, part, _COLUMNS):
                reader.at(place, row, strip).store()
    return product(extents(kernel.axes)) * reader.cost // (1 if row is None else reader.lanes)
