"""The GPU schedules: each turns one kind of kernel into one or more dispatches of loop IR."""

from collections.abc import Sequence

from monotensor.codegen.kernels.calls import Call
from monotensor.codegen.kernels.kinds import Attention, Depthwise, Kernel, Map, Product, Reduce, RowWise, Scatter
from monotensor.codegen.wgsl.schedules.attention import schedule_attention
from monotensor.codegen.wgsl.schedules.calls import schedule_call
from monotensor.codegen.wgsl.schedules.decoding import schedule_decoding
from monotensor.codegen.wgsl.schedules.maps import schedule_map
from monotensor.codegen.wgsl.schedules.product import Tuner, schedule_product
from monotensor.codegen.wgsl.schedules.reductions import schedule_depthwise, schedule_reduce
from monotensor.codegen.wgsl.schedules.scans import schedule_scan
from monotensor.codegen.wgsl.schedules.sorting import schedule_ordering
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.codegen.wgsl.workgroups import Dispatches
from monotensor.tensors.symbolic import Size, same


def schedule(kernel: Kernel, target: GpuTarget, bases: Sequence[Size], tuner: Tuner | None = None) -> Dispatches:
    out = Dispatches(target, bases)
    match kernel:
        case Product():
            schedule_product(out, kernel, tuner)
        case Attention() if same(kernel.query.extent, 1):
            schedule_decoding(out, kernel)
        case Attention():
            schedule_attention(out, kernel)
        case Reduce():
            schedule_reduce(out, kernel)
        case Depthwise():
            schedule_depthwise(out, kernel)
        case RowWise(name="cumulative"):
            schedule_scan(out, kernel)
        case RowWise():
            schedule_ordering(out, kernel)
        case Call():
            schedule_call(out, kernel)
        case Map() | Scatter():
            schedule_map(out, kernel)
        case _:
            raise AssertionError(f"the GPU's passes left a {type(kernel).__name__} kernel")
    return out
