"""The GPU backends that tests run on: the best adapter, with all that it has or only what WebGPU guarantees."""

from dataclasses import replace
from functools import cache

import monotensor as mt
from monotensor.backends.wgpu import Wgpu
from tests.needs import need

WHOLE, PORTABLE, UNROLLED = "wgpu", "portable", "unrolled"


@cache
def _opened(name):
    try:
        backend = Wgpu(portable=name == PORTABLE)
    except mt.BackendError as error:
        return error
    if name == UNROLLED:  # a software adapter then runs the shaders that a large GPU gets, and compiles them slowly
        backend.target = replace(backend.target, is_software=False, units=128)
    return backend


def gpu(name=WHOLE):
    backend = _opened(name)
    need(isinstance(backend, Wgpu), f"needs a WebGPU adapter: {backend}")
    return backend
