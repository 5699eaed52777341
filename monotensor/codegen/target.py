"""What the generator knows about a machine. Every schedule takes its numbers from here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypeAlias

from monotensor.runtime.errors import BackendError
from monotensor.tensors.dtypes import DType, int32, int64

ALIGNMENT = 64  # of every buffer that a program lays out itself: a cache line, and the widest vector
LARGEST_NARROW_SIZE = 2**29  # of a run-time size where indices have 32 bits: a few of them can be added up

System: TypeAlias = Literal["linux", "windows", "macos", "wasm", "bare"]
_SYSTEMS: dict[str, System] = {"linux": "linux", "windows": "windows", "apple": "macos", "wasm": "wasm"}


@dataclass(frozen=True)
class Target:
    """One instruction set."""

    name: str
    triple: str
    cpu: str
    features: str = ""
    needs: tuple[str, ...] = ()  # the CPU flags without which its code must not run
    tune: str = ""  # a CPU to order the instructions for, without using any that `cpu` lacks
    vector_bytes: int = 16  # 1 if there are no vectors
    vector_registers: int = 16
    tile_rows: int = 6  # of a product: by 4 vectors of 32 registers or 2 of 16, the most multiplications a load
    task_tiles: int = 24  # more reuses a panel longer, fewer keeps the rows in cache for the next panel
    tile_vectors: int = 16  # the most in each row of a tile, however few its rows
    has_fma: bool = False
    has_float16: bool = False  # instructions that convert it
    byte_dot: str = ""  # the type of the bytes that an instruction multiplies by four signed ones, if it has one
    short_dot: bool = False  # an instruction for the products of two int16
    bfloat16_dot: bool = False
    has_scale: bool = False  # an instruction for x * 2**n
    has_rounding: bool = True  # instructions for floor, ceil, trunc and round
    flushes: bool = True  # whether subnormals count as zero while a program runs
    compact: bool = False  # whether small code and a small stack matter more than the last of the speed
    quick_float64: bool = True  # whether float32's maths functions may take their hardest steps in float64
    is_gpu: bool = False  # its driver decides whether `fma` rounds once, and its division may be 2.5 ulp off
    index_bits: int = 64

    @property
    def index_dtype(self) -> DType:
        return int64 if self.index_bits == 64 else int32

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def registers(self) -> str:
        return f"{platform_of(self).partition('-')[0]} {self.vector_registers}×{self.vector_bytes}"

    @property
    def system(self) -> System:
        return next((system for word, system in _SYSTEMS.items() if word in self.triple), "bare")

    @property
    def hosted(self) -> bool:
        """Whether there is an operating system, and so threads, shared libraries and Python."""
        return self.system not in ("wasm", "bare")

    def fuses(self, dtype: DType) -> bool:
        """Whether `fma` is an instruction for these floats."""
        return self.has_fma and (dtype.itemsize < 8 or self.quick_float64)

    def flushes_all(self, dtype: DType) -> bool:
        """Whether subnormals of these floats count as zero. Doubles in software have no such mode."""
        return self.flushes and (dtype.itemsize < 8 or self.quick_float64)

    def lanes(self, dtype: DType) -> int:
        return max(self.vector_bytes // dtype.itemsize, 1)


_LINUX = "x86_64-unknown-linux-gnu"
SSE = Target(
    "x86_64-sse",
    _LINUX,
    "x86-64-v2",
    needs=("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"),
    short_dot=True,
)
AVX2 = Target(
    "x86_64-avx2",
    _LINUX,
    "x86-64-v3",
    needs=(*SSE.needs, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    vector_bytes=32,
    has_fma=True,
    has_float16=True,
    short_dot=True,
)
AVX512 = Target(
    "x86_64-avx512",
    _LINUX,
    "x86-64-v4",
    needs=(*AVX2.needs, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
    vector_bytes=64,
    vector_registers=32,
    has_fma=True,
    has_float16=True,
    short_dot=True,
    has_scale=True,
)

AARCH64 = Target(
    "aarch64-neon", "aarch64-unknown-linux-gnu", "generic", "+neon", vector_registers=32, has_fma=True, has_float16=True
)
ARMV7 = Target(
    "armv7-neon",
    "armv7-unknown-linux-gnueabihf",
    "generic",
    "+vfp3,+neon",
    needs=("neon",),
    tile_rows=4,  # with 6, LLVM spills sums at every step
    has_rounding=False,
    index_bits=32,
)
RISCV64 = Target(
    "riscv64-gc",
    "riscv64-unknown-linux-gnu",
    "generic-rv64",
    "+m,+a,+f,+d,+c",
    vector_bytes=1,
    vector_registers=32,
    has_fma=True,
    flushes=False,
)
WASM32 = Target(
    "wasm32-simd",
    "wasm32-unknown-unknown",
    "generic",
    "+simd128",
    tile_rows=4,  # engines keep all of a step's loads in registers at once, and on x86 have only 15
    tile_vectors=6,
    short_dot=True,
    flushes=False,
    index_bits=32,
)
CORTEX_M4 = Target(
    "cortex-m4",
    "thumbv7em-unknown-none-eabihf",
    "cortex-m4",
    vector_bytes=1,
    vector_registers=32,
    has_fma=True,
    byte_dot="uint8",
    has_rounding=False,
    compact=True,
    quick_float64=False,
    index_bits=32,
)

_X86 = (AVX512, AVX2, SSE)
# A name stands for one or more instruction sets, best first.
NAMED: dict[str, tuple[Target, ...]] = {
    "x86_64-linux": _X86,
    **{target.name: (target,) for target in _X86},
    "aarch64-linux": (AARCH64,),
    "armv7-linux": (ARMV7,),
    "riscv64-linux": (RISCV64,),
    "x86_64-windows": tuple(replace(target, triple="x86_64-pc-windows-msvc") for target in _X86),
    "aarch64-macos": (replace(AARCH64, triple="arm64-apple-macosx11.0.0", cpu="apple-m1", byte_dot="int8"),),
    "wasm32": (WASM32,),
    "cortex-m4": (CORTEX_M4,),
}


# The features that only narrow products use, with what each gives a target.
_DOTS: dict[str, dict[str, Any]] = {
    "avxvnni": {"byte_dot": "uint8"},
    "avx512vnni": {"byte_dot": "uint8"},
    "avx512bf16": {"bfloat16_dot": True},
    "dotprod": {"byte_dot": "int8"},
}


def with_dots(target: Target, has: Callable[[str], object]) -> Target:
    """The target, using and needing those of the features that suit its registers and that a CPU `has`."""
    x86 = {64: ("avx512vnni", "avx512bf16"), 32: ("avxvnni",)}.get(target.vector_bytes, ())
    for flag in filter(has, x86 if target.is_x86 else ("dotprod",) * target.triple.startswith("aarch64")):
        known: dict[str, Any] = {} if flag in target.needs else {"needs": (*target.needs, flag)}
        listed = ",".join(filter(None, [target.features, f"+{flag}" * (f"+{flag}" not in target.features.split(","))]))
        target = replace(target, features=listed, **known, **_DOTS[flag])
    return target


@cache
def host_target() -> Target:
    """This CPU, with every feature that it has."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    triple = binding.get_process_triple()
    family = Target("generic", triple, "generic", vector_registers=32, has_fma=True)
    if family.is_x86:
        family = next((known for known in (AVX512, AVX2) if all(map(features.get, known.needs))), SSE)
    host = replace(family, name="native", triple=triple, cpu=binding.get_host_cpu_name(), features=features.flatten())
    return with_dots(host, features.get)


def for_products(targets: tuple[Target, ...], elements: Collection[str]) -> tuple[Target, ...]:
    """Portable instruction sets, each after its form for CPUs that multiply these narrow elements, if it has one."""
    wanted = {"avxvnni", "avx512vnni", "dotprod"} if "uint8" in elements else set()
    wanted |= {"avx512bf16"} if "bfloat16" in elements else set()
    found: list[Target] = []
    for target in targets:
        for flags in (wanted, wanted - {"avx512bf16"}):  # every CPU with that has VNNI, but not the reverse
            better = with_dots(target, flags.__contains__)
            name = "-".join([target.name, *better.needs[len(target.needs) :]])
            found += [replace(better, name=name)] if name not in (target.name, *[x.name for x in found]) else []
        found.append(target)
    return tuple(found)


def variants(name: str) -> tuple[Target, ...]:
    """The instruction sets that a target's name stands for, best first."""
    if name == "native":
        return (host_target(),)
    if name not in NAMED:
        raise BackendError(f"there is no target called {name!r}; choose from native, {', '.join(NAMED)}")
    return NAMED[name]


def platform_of(target: Target) -> str:
    """The name of the target that runs on every CPU of the same family, under the same system."""
    family = target.triple.partition("-")[0].replace("arm64", "aarch64").removesuffix("l")
    return f"{family}-{target.system}" if target.hosted else "wasm32" if target.system == "wasm" else "cortex-m4"


def runs_here(target: Target) -> bool:
    host = host_target()
    present = {*host.needs, *[feature[1:] for feature in host.features.split(",") if feature.startswith("+")]}
    return platform_of(target) == platform_of(host) and set(target.needs) <= present


def best_here(name: str) -> Target:
    """The best of a target's instruction sets that this CPU runs."""
    for target in variants(name):
        if runs_here(target):
            return target
    raise BackendError(f"this CPU cannot run code for {name}; specialise for 'native', and save(target={name!r})")
