"""The CPU schedules: each turns one kind of kernel into loop IR, with numbers from the target."""

from dataclasses import dataclass

from monotensor.codegen.cpu.schedules.attention import schedule_attention
from monotensor.codegen.cpu.schedules.calls import schedule_call
from monotensor.codegen.cpu.schedules.decoding import schedule_decoding
from monotensor.codegen.cpu.schedules.fourier import schedule_fourier
from monotensor.codegen.cpu.schedules.maps import schedule_map
from monotensor.codegen.cpu.schedules.product import fitted, schedule_product
from monotensor.codegen.cpu.schedules.reductions import schedule_reduce
from monotensor.codegen.cpu.schedules.scans import schedule_scan
from monotensor.codegen.cpu.schedules.scatter import schedule_scatter
from monotensor.codegen.cpu.schedules.sorting import schedule_ordering
from monotensor.codegen.cpu.schedules.stencils import schedule_depthwise, schedule_tiles
from monotensor.codegen.kernels.calls import Call
from monotensor.codegen.kernels.kinds import (
    Attention,
    Depthwise,
    Fourier,
    Kernel,
    Product,
    Reduce,
    RowWise,
    Scatter,
    Tiles,
)
from monotensor.codegen.loops.builder import Builder
from monotensor.codegen.loops.ir import Procedure
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.target import Target
from monotensor.tensors.symbolic import Size, at_most


@dataclass(frozen=True, eq=False)
class Scheduled:
    procedure: Procedure
    cycles: Size  # a rough count for all tasks, which decides how many threads are worth waking


def schedule(kernel: Kernel, target: Target) -> Scheduled:
    k = Builder(fitted(target, kernel) if isinstance(kernel, Product) else target)
    reader = Reader(k, kernel)
    match kernel:
        case Product():
            cycles = schedule_product(k, reader, kernel)
        case Attention() if at_most(kernel.query.extent, max(target.lanes(kernel.q.dtype) // 4, 1)):
            cycles = schedule_decoding(k, reader, kernel)
        case Attention():
            cycles = schedule_attention(k, reader, kernel)
        case Reduce():
            cycles = schedule_reduce(k, reader, kernel)
        case Depthwise():
            cycles = schedule_depthwise(k, reader, kernel)
        case Tiles():
            cycles = schedule_tiles(k, reader, kernel)
        case Fourier():
            cycles = schedule_fourier(k, reader, kernel)
        case Call():
            cycles = schedule_call(k, reader, kernel)
        case Scatter():
            cycles = schedule_scatter(k, reader, kernel)
        case RowWise(name="cumulative"):
            cycles = schedule_scan(k, reader, kernel)
        case RowWise():
            cycles = schedule_ordering(k, reader, kernel)
        case _:
            cycles = schedule_map(k, reader, kernel)
    return Scheduled(k.finish(), cycles)
