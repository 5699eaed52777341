"""What the generator knows about a machine. Every schedule takes its numbers from here."""

from dataclasses import dataclass, replace
from functools import cache

from monotensor.runtime.errors import BackendError
from monotensor.tensors.dtypes import DType, int32, int64

ALIGNMENT = 64  # of every buffer that a program lays out itself: a cache line, and the widest vector


@dataclass(frozen=True)
class Target:
    """One instruction set."""

    name: str
    triple: str
    cpu: str
    features: str = ""
    needs: tuple[str, ...] = ()  # the CPU flags without which its code must not run
    vector_bytes: int = 16
    vector_registers: int = 16
    has_fma: bool = False
    has_scale: bool = False  # an instruction for x * 2**n
    quick_float64: bool = True  # whether float32's maths functions may take their hardest steps in float64
    is_gpu: bool = False  # its driver decides whether `fma` rounds once, and its division may be 2.5 ulp off
    index_bits: int = 64

    @property
    def index_dtype(self) -> DType:
        return int64 if self.index_bits == 64 else int32

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: DType) -> int:
        return max(self.vector_bytes // dtype.itemsize, 1)


_LINUX = "x86_64-unknown-linux-gnu"
SSE = Target("x86_64-sse", _LINUX, "x86-64-v2", needs=("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"))
AVX2 = Target(
    "x86_64-avx2",
    _LINUX,
    "x86-64-v3",
    needs=(*SSE.needs, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    vector_bytes=32,
    has_fma=True,
)
AVX512 = Target(
    "x86_64-avx512",
    _LINUX,
    "x86-64-v4",
    needs=(*AVX2.needs, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
    vector_bytes=64,
    vector_registers=32,
    has_fma=True,
    has_scale=True,
)

# A name stands for one or more instruction sets, best first.
_NAMED = {"x86_64-linux": (AVX512, AVX2, SSE)} | {target.name: (target,) for target in (AVX512, AVX2, SSE)}


@cache
def host_target() -> Target:
    """This CPU, with every feature that it has."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    triple = binding.get_process_triple()
    family = Target("generic", triple, "generic", vector_registers=32, has_fma=True)
    if family.is_x86:
        family = next((known for known in (AVX512, AVX2) if all(map(features.get, known.needs))), SSE)
    return replace(family, name="native", triple=triple, cpu=binding.get_host_cpu_name(), features=features.flatten())


def variants(name: str) -> tuple[Target, ...]:
    """The instruction sets that a target's name stands for, best first."""
    if name == "native":
        return (host_target(),)
    if name not in _NAMED:
        raise BackendError(f"there is no target called {name!r}; choose from native, {', '.join(_NAMED)}")
    return _NAMED[name]


def runs_here(target: Target) -> bool:
    host = host_target()
    return target is host or (host.is_x86 and "linux" in host.triple and set(target.needs) <= set(host.needs))


def best_here(name: str) -> Target:
    """The best of a target's instruction sets that this CPU runs."""
    for target in variants(name):
        if runs_here(target):
            return target
    raise BackendError(f"this CPU cannot run code for {name}; specialise for 'native', and save(target={name!r})")
