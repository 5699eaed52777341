"""Compiles a plan, and loads it into this process."""

import ctypes
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from monotensor.backends.ndarray.cache import cached_object
from monotensor.codegen.cpu.llvm.entry import TIMES, render_program
from monotensor.codegen.cpu.llvm.pool import render_pool
from monotensor.codegen.cpu.llvm.toolchain import LoadedCode
from monotensor.codegen.cpu.llvm.writer import Module
from monotensor.codegen.manifest import manifest
from monotensor.codegen.plan import Plan
from monotensor.codegen.target import Target, host_target
from monotensor.runtime.abi import POOL_RUN
from monotensor.runtime.memory import allocate
from monotensor.runtime.program import Program


def program_object(plan: Plan, target: Target, prefix: str = "", *, timed: bool = False) -> tuple[bytes, bool]:
    """A plan's object file, and whether it came from the cache."""
    key = f"program {prefix!r} {timed}\n{plan.key()}"
    return cached_object(key, target, lambda: render_program(plan, target, prefix, timed=timed))


@cache
def _pool() -> LoadedCode:
    """The one pool of this process. Its threads never end, so its code is never unloaded."""
    module = Module(host_target())
    render_pool(module)
    return LoadedCode(cached_object("pool", module.target, module.__str__)[0])


def lay_out_weights(plan: Plan) -> NDArray[np.uint8]:
    weights = allocate(plan.weight_bytes, "the weights")
    for offset, array in plan.contents():
        np.ndarray(array.shape, array.dtype, weights, offset)[...] = array
    weights.flags.writeable = False
    for node, offset in plan.weights.items():  # the same values, so that the graph does not hold a second copy
        object.__setattr__(node, "data", np.ndarray(node.shape, node.dtype, weights, offset))
    return weights


@dataclass(frozen=True)
class Loaded:
    program: Program
    code: LoadedCode
    code_bytes: int
    from_cache: bool

    def times(self, launches: int) -> NDArray[np.float64]:
        """The microseconds that each launch of a timed program has taken since this was last asked."""
        clock = (ctypes.c_int64 * launches).from_address(self.code.address(TIMES))
        times: NDArray[np.float64] = np.array(clock) / 1000
        ctypes.memset(clock, 0, ctypes.sizeof(clock))
        return times


def load(plan: Plan, weights: NDArray[np.uint8], target: Target, threads: int, *, timed: bool = False) -> Loaded:
    code, from_cache = program_object(plan, target, timed=timed)
    loaded = LoadedCode(code)
    pool = _pool().address(POOL_RUN) if threads > 1 else 0
    return Loaded(Program(manifest(plan), loaded.address, weights, pool, threads), loaded, len(code), from_cache)
