"""Cuts a function that Numba has compiled loose from Numba and Python, so that any 64-bit program can hold it."""

import re

from monotensor.codegen.cpu.llvm.toolchain import isolated
from monotensor.runtime.errors import BackendError
from monotensor.runtime.status import KERNEL_FAILED

_MATHS = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign", "cos", "cosh", "erf"),
    *("erfc", "exp", "exp2", "expm1", "floor", "fma", "fmax", "fmin", "fmod", "log", "log10", "log1p", "log2"),
    *("nearbyint", "nextafter", "pow", "rint", "round", "sin", "sinh", "sqrt", "tan", "tanh", "trunc", "llrint"),
)
# What the C library of every target has. LLVM's own intrinsics become calls of these, too.
C_LIBRARY = (*_MATHS, *[f"{x}f" for x in _MATHS], "hypot", "ldexp", "malloc", "free", "memcpy", "memmove", "memset")
# Intrinsics of one processor, and those that call a compiler's own helpers.
_UNPORTABLE = re.compile(r"llvm\.(x86|aarch64|riscv|powi)\.")
_MANGLED = re.compile(r'(?:(?<=%)|(?<=!")|^)_ZN\w+', re.MULTILINE)

# Numba's arrays, on malloc. A block starts with its NRT_MemInfo: references, destructor and its data, data, size.
# No array outlives a call or leaves its thread, so counting needs no atomics.
_ALLOCATOR = """
declare ptr @malloc(i64)
declare void @free(ptr)
define ptr @NRT_MemInfo_alloc_aligned(i64 %size, i32 %alignment) {
  %whole = call i64 @llvm.uadd.sat.i64(i64 %size, i64 128)
  %block = call ptr @malloc(i64 %whole)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %fill
fill:
  %past = getelementptr i8, ptr %block, i64 127
  %data = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
  %with_data = insertvalue {i64, ptr, ptr, ptr, i64} {i64 1, ptr null, ptr null, ptr null, i64 0}, ptr %data, 3
  %info = insertvalue {i64, ptr, ptr, ptr, i64} %with_data, i64 %size, 4
  store {i64, ptr, ptr, ptr, i64} %info, ptr %block
  br label %done
done:
  ret ptr %block
}
define void @NRT_incref(ptr %block) {
  call void @count(ptr %block, i64 1)
  ret void
}
define void @NRT_decref(ptr %block) {
  call void @count(ptr %block, i64 -1)
  ret void
}
define void @count(ptr %block, i64 %change) {
  %borrowed = icmp eq ptr %block, null
  br i1 %borrowed, label %done, label %owned
owned:
  %before = load i64, ptr %block
  %after = add i64 %before, %change
  store i64 %after, ptr %block
  %unused = icmp eq i64 %after, 0
  br i1 %unused, label %release, label %done
release:
  call void @free(ptr %block)
  br label %done
done:
  ret void
}
define float @hypotf(float %x, float %y) {
  %wide_x = fpext float %x to double
  %wide_y = fpext float %y to double
  %wide = call double @hypot(double %wide_x, double %wide_y) nobuiltin
  %result = fptrunc double %wide to float
  ret float %result
}
declare double @hypot(double, double)
"""


def detached(name: str, module: str, function: str, buffers: int, numbers: int) -> str:
    """A module that defines `routine`, from one whose `function` takes addresses and numbers in Numba's convention."""
    parameters = [f"ptr %p{at}" for at in range(buffers)] + [f"i64 %a{at + buffers}" for at in range(numbers)]
    words = [f"i64 %a{at}" for at in range(buffers + numbers)]
    entry = [
        f"define i32 @routine({', '.join(parameters)}) noinline {{",
        "%result = alloca i64\n%exception = alloca ptr",
        *[f"%a{at} = ptrtoint ptr %p{at} to i64" for at in range(buffers)],
        f'%code = call i32 @"{function}"(ptr %result, ptr %exception, {", ".join(words)})',
        f"%raised = icmp ne i32 %code, 0\n%status = select i1 %raised, i32 {KERNEL_FAILED}, i32 0",
        "ret i32 %status\n}",
        f'declare i32 @"{function}"(ptr, ptr, {", ".join(["i64"] * len(words))})',
        # Calls into the C library name their slots in the GOT. The JIT reserves no room for those that a PLT needs.
        '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}',
    ]
    text, needed = isolated([module, "\n".join(entry), _ALLOCATOR], "routine")
    if lacking := [x for x in needed if (_UNPORTABLE.match(x) if x.startswith("llvm.") else x not in C_LIBRARY)]:
        raise BackendError(
            f"the kernel {name} cannot be linked into a program, because it calls {', '.join(lacking[:4])}. A kernel "
            "may use numbers, arrays and the C library's maths, but not lists, strings, print, random numbers, BLAS, "
            "parallel=True, or an exception whose message is made at run time"
        )
    labels: dict[str, str] = {}  # after a function that was inlined, whose name counts what Numba has compiled
    return _MANGLED.sub(lambda found: labels.setdefault(found[0], f"inlined{len(labels)}"), text)
