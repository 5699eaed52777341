"""Cuts a function that Numba has compiled loose from Numba and Python, so that any 64-bit program can hold it."""

import re
from pathlib import Path

from monotensor.codegen.cpu.llvm.toolchain import isolated
from monotensor.runtime.errors import BackendError
from monotensor.runtime.status import KERNEL_FAILED

_MATHS = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign", "cos", "cosh", "erf"),
    *("erfc", "exp", "exp2", "expm1", "floor", "fma", "fmax", "fmin", "fmod", "log", "log10", "log1p", "log2"),
    *("nearbyint", "nextafter", "pow", "rint", "round", "sin", "sinh", "sqrt", "tan", "tanh", "trunc", "llrint"),
    *("lgamma", "tgamma"),
)
# What the C library of every target has. LLVM's own intrinsics become calls of these, too.
C_LIBRARY = (*_MATHS, *[f"{x}f" for x in _MATHS], "hypot", "ldexp", "malloc", "free", "memcpy", "memmove", "memset")
# Intrinsics of one processor, and those that call a compiler's own helpers.
_UNPORTABLE = re.compile(r"llvm\.(x86|aarch64|riscv|powi)\.")
_MANGLED = re.compile(r'(?:(?<=%)|(?<=!")|^)_ZN\w+', re.MULTILINE)

# These make a Python exception of arguments that were known only at run time. A program never asks for it.
_UNWRAPPERS = re.compile(r"^define linkonce_odr ptr (@__excinfo_unwrap_args\w*)", re.MULTILINE)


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
        *[f"define ptr {unwrapper}(ptr) {{ ret ptr null }}" for unwrapper in _UNWRAPPERS.findall(module)],
    ]
    runtime = Path(__file__).with_name("numba_runtime.ll").read_text()
    text, needed = isolated([module.replace("@numba_gamma", "@tgamma"), "\n".join(entry), runtime], "routine")
    if lacking := [x for x in needed if (_UNPORTABLE.match(x) if x.startswith("llvm.") else x not in C_LIBRARY)]:
        raise BackendError(
            f"the kernel {name} cannot be linked into a program, because it calls {', '.join(lacking[:4])}. A kernel "
            "may use numbers, arrays and the C library's maths, but not lists, strings, print, random numbers, "
            "sorting, BLAS or parallel=True"
        )
    labels: dict[str, str] = {}  # after a function that was inlined, whose name counts what Numba has compiled
    return _MANGLED.sub(lambda found: labels.setdefault(found[0], f"inlined{len(labels)}"), text)
