"""The floating-point mode that programs run in: rounding to nearest, no traps, and subnormals flushed to zero.

Only x86 needs it set: subnormals cost some of its cores a hundred cycles each.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from monotensor.codegen.cpu.llvm.writer import Function

_MXCSR = 0x9FC0  # flush to zero, every exception masked, denormals are zero


@contextmanager
def float_mode(f: Function) -> Iterator[None]:
    if not f.module.target.is_x86:
        yield
        return
    callers = f.stack("i32")
    f.call("void", "llvm.x86.sse.stmxcsr", callers)
    f.call("void", "llvm.x86.sse.ldmxcsr", f.array([f.number(_MXCSR, "i32")]))
    yield
    f.call("void", "llvm.x86.sse.ldmxcsr", callers)
