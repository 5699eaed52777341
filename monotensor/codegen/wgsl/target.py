"""What the generator knows about a WebGPU device."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from monotensor.codegen.target import Target
from monotensor.runtime.gpu.format import FLOAT64, INT64, SUBGROUPS

_OWN_BINDINGS = 2  # the status and the scratch
_MOST_BINDINGS = 28  # Metal has 31 for all kinds, of which the uniforms take one, and wgpu may take two


@dataclass(frozen=True)
class GpuTarget(Target):
    """The defaults are what every WebGPU device guarantees, and as many units as a large GPU has."""

    name: str = "webgpu"
    triple: str = "wgsl"
    cpu: str = "any adapter"
    index_bits: int = 32
    quick_float64: bool = False
    flushes: bool = False  # a device may or may not
    is_gpu: bool = True
    has_float16: bool = True  # from bits, which needs no feature
    storage_buffers: int = 8
    shared_bytes: int = 16384
    has_int64: bool = False  # without it, 64-bit integers are pairs of words
    has_float64: bool = False
    has_subgroups: bool = False
    may_cut_loops: bool = True  # Mesa's software driver ends them after 65535 steps in all, and says nothing
    is_software: bool = False  # where compiling takes longer than running, so loops stay loops
    units: int = 128  # how many workgroups really run at once

    @property
    def bindings(self) -> int:
        """The buffers that a kernel may have."""
        return self.storage_buffers - _OWN_BINDINGS


PORTABLE = GpuTarget()


def target_for(
    name: str, features: Collection[str], limits: Mapping[str, int], units: int, software: bool
) -> GpuTarget:
    return GpuTarget(
        cpu=name,
        storage_buffers=min(limits["max-storage-buffers-per-shader-stage"], _MOST_BINDINGS),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        has_int64=INT64 in features,
        has_float64=FLOAT64 in features and INT64 in features,  # its maths functions work on its bits
        has_subgroups=SUBGROUPS in features,
        may_cut_loops=software,
        is_software=software,
        units=units,
    )
