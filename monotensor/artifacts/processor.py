"""The code that finds which of an artifact's instruction sets a CPU runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from monotensor.codegen.cpu.llvm.writer import Function, Operand
from monotensor.codegen.target import NAMED, Target, platform_of, with_dots

# The optional features that code may use besides x86's, with the bit of each in Linux's AT_HWCAP.
CAPABILITIES = {
    "aarch64-linux": {"lse": 8, "fullfp16": 9, "rdm": 12, "rcpc": 15, "dotprod": 20, "sve": 22},
    "armv7-linux": {"neon": 12, "vfp4d16": 16, "hwdiv-arm": 17},
    "riscv64-linux": {"v": 21},
}
_AT_HWCAP = 16

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000
# LLVM's name for each feature that its code may use, by CPUID leaf, subleaf and register, with its bit.
_BITS = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "crc32": 20}
    | {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12}
    | {"avx512vpopcntdq": 14},
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (_EXTENDED + 1, 0, _ECX): {"sahf": 0, "lzcnt": 5, "prfchw": 8},
}
_PLACE = {flag: (place, bit) for place, bits in _BITS.items() for flag, bit in bits.items()}
_ALWAYS = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
_OS_SAVES_REGISTERS = 1 << 27  # in leaf 1's ECX; without it, XGETBV is itself an illegal instruction
_SAVED = {"avx": 0x06, "avx512f": 0xE6}  # the bits of XCR0 for the registers that each needs the system to save


def baseline(target: Target) -> Target:
    """What every CPU of the target's family runs: for the code that comes before the check."""
    if target.is_x86:
        return replace(target, cpu="x86-64", features="", tune="", vector_bytes=16)
    if platform_of(target) == "armv7-linux":
        return replace(target, features="-neon,-d32,+vfp3d16")
    return NAMED[platform_of(target)][0] if target.hosted else target


def checkable(target: Target) -> Target:
    """This CPU's target with only the features that the check knows, all of which it then needs."""
    if not target.is_x86:
        plain = replace(NAMED[platform_of(target)][0], name=target.name, tune=target.cpu)
        return with_dots(plain, target.needs.__contains__)
    present = {feature[1:]: feature[0] == "+" for feature in target.features.split(",")}
    kept = [flag for flag, on in present.items() if on and (flag in _PLACE or flag in _ALWAYS)]
    features = ",".join(f"{'+' if flag in kept else '-'}{flag}" for flag in present)
    return replace(target, features=features, needs=tuple(flag for flag in kept if flag in _PLACE))


def _assembly(f: Function, instruction: str, results: int, constraints: str, *given: int) -> list[Operand]:
    kind, arguments = f"{{{', '.join(['i32'] * results)}}}", ", ".join(f"i32 {number}" for number in given)
    registers = f.let(kind, f'call {kind} asm sideeffect "{instruction}", "{constraints}"({arguments})')
    return [f.let("i32", f"extractvalue {registers}, {number}") for number in range(results)]


def _cpuid(f: Function, leaf: int, subleaf: int = 0) -> list[Operand]:
    return _assembly(f, "cpuid", 4, "={ax},={bx},={cx},={dx},{ax},{cx}", leaf, subleaf)


def render_choice(f: Function, targets: Sequence[Target]) -> None:
    """The body of `i32 ()`, which gives the number of the first target that this CPU runs, or -1."""
    if targets[0].is_x86:
        _choose_by_cpuid(f, targets)
        return
    present = f.call(f.module.word, "getauxval", f.number(_AT_HWCAP))
    for number, target in enumerate(targets):
        mask = sum(1 << CAPABILITIES[platform_of(target)][feature] for feature in target.needs)
        with f.when((present & mask).equals(mask)):
            f.ret(f.number(number, "i32"))
    f.ret(f.number(-1, "i32"))


def _choose_by_cpuid(f: Function, targets: Sequence[Target]) -> None:
    zero = f.number(0, "i32")
    words = {}
    for leaf, subleaf, register in _BITS:
        # Past its last leaf, a CPU answers with the bits of another.
        exists = f.let("i1", f"icmp uge {_cpuid(f, leaf & _EXTENDED)[_EAX]}, {leaf}")
        words[leaf, subleaf, register] = f.select(exists, _cpuid(f, leaf, subleaf)[register], zero)
    saved = f.array([zero])
    with f.when((words[1, 0, _ECX] & _OS_SAVES_REGISTERS).differs(0)):
        f.store(_assembly(f, "xgetbv", 2, "={ax},={dx},{cx}", 0)[0], saved)

    for number, target in enumerate(targets):
        masks: dict[tuple[int, int, int], int] = defaultdict(int)
        for place, bit in map(_PLACE.__getitem__, target.needs):
            masks[place] |= 1 << bit
        wanted = [(words[place], mask) for place, mask in masks.items()]
        wanted += [(f.load("i32", saved), mask) for flag, mask in _SAVED.items() if flag in target.needs]
        lacking = f.label()
        for word, mask in wanted:
            f.leave_unless((word & mask).equals(mask), lacking)
        f.ret(f.number(number, "i32"))
        f.begin(lacking)
    f.ret(f.number(-1, "i32"))
