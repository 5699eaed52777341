"""The GPU backend, on WebGPU."""

from monotensor.backends.wgpu.backend import Wgpu

__all__ = ["Wgpu"]
