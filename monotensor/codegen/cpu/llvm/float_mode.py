"""The floating-point mode that programs run in: rounding to nearest, no traps, and subnormals flushed to zero.

Subnormals cost some cores a hundred cycles each. RISC-V and WebAssembly have no such mode, and keep them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from monotensor.codegen.cpu.llvm.writer import Function

_MXCSR = 0x9FC0  # flush to zero, every exception masked, denormals are zero
_ARM_FLUSH = 1 << 24  # in FPCR and FPSCR alike, where zeros in the other fields mean the rest


@contextmanager
def float_mode(f: Function) -> Iterator[None]:
    target = f.module.target
    if target.is_x86:
        callers = f.stack("i32")
        f.call("void", "llvm.x86.sse.stmxcsr", callers)
        f.call("void", "llvm.x86.sse.ldmxcsr", f.array([f.number(_MXCSR, "i32")]))
        yield
        f.call("void", "llvm.x86.sse.ldmxcsr", callers)
    elif target.flushes:
        register = "llvm.aarch64.{}.fpcr" if target.index_bits == 64 else "llvm.arm.{}.fpscr"
        callers = f.call(f.module.word, register.format("get"))
        f.call("void", register.format("set"), f.number(_ARM_FLUSH))
        yield
        f.call("void", register.format("set"), callers)
    else:
        yield
