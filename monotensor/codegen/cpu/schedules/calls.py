"""The schedule of a routine: each task hands it a run of rows."""

from monotensor.codegen.kernels.calls import Call
from monotensor.codegen.loops.builder import Builder
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.target import platform_of
from monotensor.runtime.errors import BackendError
from monotensor.tensors.routines import size_of
from monotensor.tensors.symbolic import Size, ceil_div, maximum, minimum, product

_TASK_ELEMENTS = 4096  # enough to hide the call, and few enough to share evenly
_CYCLES = 4  # a guess, for each element that it reads or writes


def schedule_call(k: Builder, reader: Reader, kernel: Call) -> Size:
    routine, rows = kernel.routine, kernel.rows
    if k.target.index_bits != 64:
        raise BackendError(
            f"the kernel {routine} cannot be linked for {platform_of(k.target)}: Numba's code is for 64-bit targets. "
            "Write it with tensor operations, or choose another target"
        )
    cores = [[size_of(size, kernel.fit.sizes) for size in core] for core in routine.layout.inputs]
    elements = sum(map(product, [*cores, *kernel.fit.results]))
    together = maximum(rows if routine.is_collective else 2 * _TASK_ELEMENTS // maximum(elements, 1), 1)
    with k.tasks(ceil_div(rows, together)) as task:
        span = task * together, minimum((task + 1) * together, rows)
        k.call(kernel.symbol, kernel.code, reader.buffers, [*span, *kernel.fit.numbers])
    return 0 if routine.is_collective else rows * elements * _CYCLES
