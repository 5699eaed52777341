"""Measures the machine's limits: the peak rate of multiply-adds, and how fast data of a given size can be read."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from benchmarks.timing import wait_until_quiet

CHAINS = 12  # independent sums: enough to hide FMA latency on two ports, few enough for sixteen registers
BEYOND_CACHE = 2**29  # bytes
STREAMS = (1, 3, 6)  # places that a thread reads from at once: one core may need several to keep the memory busy
TRIES = 10
I32, I64 = ir.IntType(32), ir.IntType(64)


def _define(module: ir.Module, name: str, lanes: int, streams: int) -> None:
    """Define `name(data, steps, passes)`. Each step adds to every chain a vector from a stream, or else a product."""
    vector = ir.VectorType(ir.FloatType(), lanes)
    function = ir.Function(module, ir.FunctionType(vector.element, [vector.as_pointer(), I64, I64]), name)
    data, steps, passes = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    factor, *firsts = [builder.load(builder.gep(data, [I64(at)])) for at in (0, *range(CHAINS))]
    count = builder.mul(steps, passes)
    builder.branch(loop)

    builder.position_at_end(loop)
    counter, step, sums = builder.phi(I64), builder.phi(I64), [builder.phi(vector) for _ in range(CHAINS)]
    if streams:
        each = CHAINS // streams
        starts = [builder.mul(builder.add(builder.mul(steps, I64(n)), step), I64(each)) for n in range(streams)]
        places = [builder.gep(data, [builder.add(start, I64(at))]) for start in starts for at in range(each)]
        updated = [builder.fadd(old, builder.load(place)) for old, place in zip(sums, places, strict=True)]
    else:
        fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
        updated = [builder.call(fma, [old, factor, factor]) for old in sums]
    next_counter, next_step = builder.add(counter, I64(1)), builder.add(step, I64(1))
    next_step = builder.select(builder.icmp_signed("<", next_step, steps), next_step, I64(0))
    carried = zip([counter, step, *sums], [I64(0), I64(0), *firsts], [next_counter, next_step, *updated], strict=True)
    for variable, first, following in carried:
        variable.add_incoming(first, entry)
        variable.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", next_counter, count), loop, done)

    # The result depends on every lane of every chain, so none of the work can be dropped.
    builder.position_at_end(done)
    total = vector.element(0)
    for chain in updated:
        for lane in range(lanes):
            total = builder.fadd(total, builder.extract_element(chain, I32(lane)))
    builder.ret(total)


class Machine:
    """The limits for a number of threads. Each is the best of several tries, since noise only ever slows one."""

    def __init__(self, threads: int) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        self.threads, self.cpu = threads, llvm.get_host_cpu_name()
        self._lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4

        module = ir.Module()
        _define(module, "multiply", self._lanes, streams=0)
        for streams in STREAMS:
            _define(module, f"read{streams}", self._lanes, streams)
        target = llvm.Target.from_default_triple().create_target_machine(self.cpu, features.flatten(), opt=2)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), target)
        self._engine.finalize_object()

        steps = 2**22
        seconds = self._best("multiply", [self._buffer(1) for _ in range(threads)], 1, steps)
        self.peak = 2 * self._lanes * CHAINS * steps * threads / seconds  # FLOP/s

    def bandwidth(self, size: int = BEYOND_CACHE, tries: int = TRIES) -> float:
        """Bytes a second, when the threads between them read `size` bytes over and over, from wherever those fit."""
        step_bytes = 4 * self._lanes * CHAINS * self.threads
        steps = max(size // step_bytes, 1)
        passes = max(BEYOND_CACHE // (steps * step_bytes), 1)
        buffers = [self._buffer(steps) for _ in range(self.threads)]
        seconds = min(self._best(f"read{streams}", buffers, steps, passes, tries) for streams in STREAMS)
        return steps * step_bytes * passes / seconds

    def _buffer(self, steps: int) -> np.ndarray:
        array = np.full(steps * CHAINS * self._lanes + 16, 0.5, np.float32)
        return array[-array.ctypes.data % 64 // 4 :]

    def _best(self, name: str, buffers: list[np.ndarray], steps: int, passes: int, tries: int = TRIES) -> float:
        signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        kernel: Callable[[int, int, int], float] = signature(self._engine.get_function_address(name))
        wait_until_quiet()
        together = threading.Barrier(self.threads)

        def run(number: int) -> list[tuple[float, float]]:
            """On cores of its own: threads that have just woken may share one for longer than a try lasts."""
            if hasattr(os, "sched_setaffinity") and len(cores := sorted(os.sched_getaffinity(0))) >= self.threads:
                os.sched_setaffinity(0, cores[number :: self.threads])
            spans = []
            for _ in range(tries):
                together.wait()
                start = time.perf_counter()
                kernel(buffers[number].ctypes.data, steps, passes)
                spans.append((start, time.perf_counter()))
            return spans

        with ThreadPoolExecutor(self.threads) as pool:
            spans = np.array(list(pool.map(run, range(self.threads))))
        return float((spans[..., 1].max(axis=0) - spans[..., 0].min(axis=0)).min())
