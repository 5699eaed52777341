"""Turns `cpu` and `features` into the instruction set of one chip.

Names are LLVM's. The code is ordered for the chip, but it uses only features that the library can check for when it is
loaded, so that on another chip it refuses to run and never meets an illegal instruction.
"""

import difflib
import re
from collections.abc import Callable
from dataclasses import replace

from monotensor.artifacts.processor import CAPABILITIES
from monotensor.artifacts.zig import require_linker, zig
from monotensor.codegen.target import NAMED, Target, platform_of, with_dots
from monotensor.runtime.errors import BackendError, OptionError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_SINGLE_FLOATS = "vfp4d16sp"
# The architectures of Cortex-M, newest first, and whether their chips have a floating-point unit as a rule.
_PROFILES = {"v8.1m.main": True, "v8m.main": True, "v7em": True, "v8m": False, "v7m": False, "v6m": False}


def _zig_name(name: str) -> str:
    return re.sub("[-.]", "_", name.lower())


class _Chip:
    """The features of a CPU, with those that were added and without those that were taken away."""

    def __init__(self, family: str, cpu: str, features: str) -> None:
        words = [word.strip() for word in features.split(",") if word.strip()]
        added, removed = ([word.lstrip("+-") for word in words if (word[0] == "-") == minus] for minus in (False, True))
        for name in (cpu, *added, *removed):
            if not _NAME.fullmatch(name):
                raise OptionError(
                    f"{name!r} names no CPU or feature; write cortex-a76 for one, and +sve,-lse for the other"
                )
        self._describe(family, cpu, removed)  # which checks their names
        self.name, self._present = self._describe(family, cpu, added)
        self.removed = set(map(_zig_name, removed))
        self._present -= self.removed

    @staticmethod
    def _describe(family: str, cpu: str, added: list[str]) -> tuple[str, set[str]]:
        """Zig has LLVM's tables of CPUs, which llvmlite does not show."""
        require_linker()
        choice = "+".join(map(_zig_name, [cpu, *added]))
        try:
            text = zig(None, "build-obj", "--show-builtin", "-target", f"{family}-freestanding", "-mcpu", choice)
        except BackendError as error:
            if not (unknown := re.search(r"unknown (CPU|CPU feature): '(.*)'", error.message)):
                raise
            known = [name.replace("_", "-") for name in re.findall(r"^ (\w+)", error.message, re.MULTILINE)]
            name = next(name for name in (cpu, *added) if _zig_name(name) == unknown[2])
            close = difflib.get_close_matches(name, known, 4) or known[:8]
            raise OptionError(
                f"{family} has no {unknown[1]} called {name!r}; it has {', '.join(close)} and more"
            ) from None
        model, features = re.findall(r"\.model = &[\w.]*\.(\S+),.*?featureSet\(&\.\{(.*?)\}\)", text, re.DOTALL)[0]
        return model.strip('@"').replace("_", "-"), set(re.findall(r"\w+", features))

    def has(self, *features: str) -> bool:
        return self._present.issuperset(map(_zig_name, features))

    def require(self, target: Target, *features: str) -> None:
        if lacking := [feature for feature in features if not self.has(feature)]:
            raise OptionError(f"{platform_of(target)} needs {', '.join(lacking)}, which this {self.name} lacks")


def _with_extras(base: Target, chip: _Chip, features: str) -> Target:
    extras = tuple(filter(chip.has, CAPABILITIES.get(platform_of(base), ())))
    return replace(base, features=",".join([features, *[f"+{extra}" for extra in extras]]), needs=extras)


def _x86(chip: _Chip, levels: tuple[Target, ...]) -> Target:
    chip.require(levels[-1], *levels[-1].needs)
    return next(level for level in levels if chip.has(*level.needs))


def _aarch64(chip: _Chip, levels: tuple[Target, ...]) -> Target:
    chip.require(levels[0], "neon")
    return _with_extras(levels[0], chip, levels[0].features)


def _armv7(chip: _Chip, levels: tuple[Target, ...]) -> Target:
    chip.require(levels[0], "has-v7", "aclass")
    target = replace(_with_extras(levels[0], chip, "-neon,-d32,+vfp3d16"), has_fma=chip.has("vfp4d16"))
    return target if chip.has("neon") else replace(target, name="armv7-vfp", vector_bytes=1, vector_registers=32)


def _riscv64(chip: _Chip, levels: tuple[Target, ...]) -> Target:
    chip.require(levels[0], "64bit", *"mafdc")
    target = _with_extras(levels[0], chip, levels[0].features)
    return replace(target, name="riscv64-gcv", vector_bytes=16) if chip.has("v") else target


def _wasm32(chip: _Chip, levels: tuple[Target, ...]) -> Target:
    if chip.has("simd128"):
        return levels[0]
    return replace(levels[0], name="wasm32-scalar", features="-simd128", vector_bytes=1, short_dot=False)


def _cortex_m(chip: _Chip, levels: tuple[Target, ...]) -> Target:
    """Units that are optional on a core are used only if they are asked for, except that for single floats."""
    chip.require(levels[0], "mclass")
    profile = next(profile for profile in _PROFILES if chip.has(profile))
    floats = (_PROFILES[profile] or chip.has(_SINGLE_FLOATS)) and _SINGLE_FLOATS not in chip.removed
    doubles, helium = floats and chip.has("fp64"), floats and chip.has("mve.fp")
    units = ["dsp"] * chip.has("dsp") + [_SINGLE_FLOATS] * floats + ["fp-armv8d16"] * doubles + ["mve.fp"] * helium
    return replace(
        levels[0],
        name=chip.name,
        triple=f"thumb{profile}{'.base' * (profile == 'v8m')}-unknown-none-eabi{'hf' * floats}",
        cpu=chip.name,
        features=",".join(["-fpregs", *[f"+{unit}" for unit in units]]),
        vector_bytes=16 if helium else 1,
        vector_registers=8 if helium or not floats else 32,
        has_fma=floats,
        byte_dot="uint8" if chip.has("dsp") and not helium else "",
        flushes=floats,
        quick_float64=doubles or not floats,
    )


# Zig's name for each family, the CPU and the features that `features` alone start from, and the chip's instruction set.
_FAMILIES: dict[str, tuple[str, str, str, Callable[[_Chip, tuple[Target, ...]], Target]]] = {
    "x86_64": ("x86_64", "x86-64-v2", "", _x86),
    "aarch64": ("aarch64", "generic", "", _aarch64),
    "armv7": ("arm", "generic", "v7a,neon,", _armv7),
    "riscv64": ("riscv64", "baseline-rv64", "", _riscv64),
    "wasm32": ("wasm32", "generic", "simd128,", _wasm32),
    "cortex": ("thumb", "cortex-m4", "", _cortex_m),
}


def for_chip(target: str, cpu: str | None, features: str | None) -> Target:
    """`features` is a list such as "+sve,-lse"."""
    if target not in NAMED or platform_of(NAMED[target][0]) != target:
        raise OptionError(f"{target} already names an instruction set; a CPU or features go with a whole platform")
    family, plain_cpu, plain_features, choose = _FAMILIES[target.partition("-")[0]]
    chip = _Chip(family, plain_cpu if cpu is None else cpu, plain_features * (cpu is None) + (features or ""))
    tuned = cpu is not None and family in ("x86_64", "aarch64", "riscv64")  # LLVM has `tune-cpu` only for these
    return replace(with_dots(choose(chip, NAMED[target]), chip.has), tune=chip.name if tuned else "")
