"""Links a program's objects and weights into the files that its system loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monotensor.artifacts.zig import zig
from monotensor.codegen.cpu.llvm.linking import C_LIBRARY
from monotensor.codegen.cpu.llvm.system import KERNEL32
from monotensor.codegen.plan import Plan
from monotensor.codegen.target import ALIGNMENT, System, Target
from monotensor.runtime.artifact import ON_LOAD, WEIGHTS, library_symbol

_WEIGHTS_FILE = "weights.bin"
_WASM_STACK = 1 << 20  # bytes, where kernels keep their scratch. It comes first in memory, so an overflow traps
_ELF_DATA = '.section .note.GNU-stack, "", %progbits\n.section .rodata.weights, "a"\n.type {symbol}, %object'
_SECTIONS: dict[System, str] = {
    "linux": _ELF_DATA,
    "bare": _ELF_DATA,
    "wasm": '.section .rodata.weights, "", @\n.type {symbol}, @object',
    "windows": '.section .rdata, "dr"',
    "macos": ".const",
}
_ELF_OPTIONS = (
    "-shared",
    "-Bsymbolic",  # two artifacts in one process each use their own kernels, weights and pool
    *("-z", "nodelete"),  # the pool's threads never end, so dlclose must leave their code in place
    *("-z", "now"),
    *("-z", "noexecstack"),
)
_LIBRARIES: dict[System, str] = {
    "linux": "lib{}.so",
    "windows": "{}.dll",
    "macos": "lib{}.dylib",
    "wasm": "{}.wasm",
    "bare": "lib{}.a",
}


def library_file(name: str, target: Target) -> str:
    return _LIBRARIES[target.system].format(name)


def write_weights(plan: Plan, scratch: Path) -> Path:
    """The weights as a file, where `Linker` finds it. One array is in memory at a time."""
    with (scratch / _WEIGHTS_FILE).open("wb") as file:
        for offset, array in plan.contents():
            file.seek(offset)
            file.write(array.tobytes())
        file.truncate(plan.weight_bytes)
    return scratch / _WEIGHTS_FILE


def compile_options(target: Target) -> list[str]:
    """What clang needs to know to make an object that links with the target's."""
    options = [f"--target={target.triple}", *["-fPIC"] * (target.system == "linux")]
    if target.system == "windows":
        options.append("-mno-incremental-linker-compatible")  # or else each object holds the time
    if target.triple.startswith("riscv64"):
        options += ["-march=rv64gc", "-mabi=lp64d"]
    return options


def helper_library(target: Target, scratch: Path) -> list[str]:
    """The archive, if one is needed, of routines for what 32-bit Arm has no instruction for, such as long division."""
    if not target.triple.startswith(("armv7", "thumb")):
        return []
    abi = target.triple.rpartition("-")[2]
    system, cpu = f"thumb-freestanding-{abi}", target.cpu.replace("-", "_") + "+vfp4d16sp" * abi.endswith("hf")
    if target.hosted:
        system, cpu = "arm-freestanding-eabihf", "generic+has_v7+aclass+thumb2+vfp3d16"
    (scratch / "helpers.zig").write_bytes(b"")
    options = ("-OReleaseSmall", "-fstrip", "-fno-unwind-tables", "-fPIC" if target.hosted else "-fno-PIC")
    zig(scratch, "build-lib", "helpers.zig", "-fcompiler-rt", "-target", system, "-mcpu", cpu, *options)
    return ["libhelpers.a"]


@dataclass(frozen=True)
class Linker:
    """Every tool runs in `scratch` and is given relative paths, so that no file holds the name of a folder."""

    name: str
    target: Target
    scratch: Path
    exports: Sequence[str]
    has_routines: bool = False  # which, unlike generated code, may call the C library's maths

    def link(self, interface: str, programs: Sequence[bytes], weight_bytes: int) -> list[Path]:
        """Make `name/` hold the libraries. `interface` is LLVM IR. Gives the object files that hold the code."""
        code = ["interface.o", *[f"program{number}.o" for number in range(len(programs))]]
        for file, program in zip(code[1:], programs, strict=True):
            (self.scratch / file).write_bytes(program)
        (self.scratch / "interface.ll").write_text(interface, "utf-8")
        (self.scratch / "weights.s").write_text(self._weights_source(weight_bytes))
        # llvmlite can assemble only for its host, and the check of the CPU has inline assembly. Not `zig cc`, which
        # would keep a copy of the weights in its cache.
        options = [*compile_options(self.target), "-Os" if self.target.compact else "-O1", "-fno-addrsig"]
        self._zig("clang", *options, "-c", "interface.ll", "weights.s")
        if helpers := helper_library(self.target, self.scratch):
            roots = [f"--undefined={symbol}" for symbol in self.exports]
            self._zig("ld.lld", "-r", "--gc-sections", "--discard-locals", *roots, *code, *helpers, "-o", "code.o")
            code = ["code.o"]
        objects, library = [*code, "weights.o"], f"{self.name}/{library_file(self.name, self.target)}"
        if self.target.system != "wasm":
            self._zig("ar", "rcsD", f"{self.name}/lib{self.name}.a", *objects)
        match self.target.system:
            case "linux":
                objects += [self._maths_stub()] if self.has_routines else []
                self._zig("ld.lld", *_ELF_OPTIONS, f"--soname={Path(library).name}", *objects, "-o", library)
            case "wasm":
                exports = [f"--export={symbol}" for symbol in (*self.exports, "__heap_base")]
                layout = ("--no-entry", "--strip-all", "--stack-first", "-z", f"stack-size={_WASM_STACK}")
                self._zig("wasm-ld", *layout, *exports, *objects, "-o", library)
            case "windows":
                self._link_dll(objects, library)
            case "macos":
                options = ["-dynamic", "-target", "aarch64-macos.11.0", "-fno-compiler-rt", "-fstrip", "-lc"]
                names = ["-install_name", f"@rpath/{Path(library).name}", "--name", self.name, f"-femit-bin={library}"]
                self._zig("build-lib", *options, *names, *objects)
        return [self.scratch / file for file in code]

    def _zig(self, *arguments: str) -> None:
        zig(self.scratch, *arguments)

    def _maths_stub(self) -> str:
        """An empty library that makes ours load the system's libm. musl takes that name for its own."""
        (self.scratch / "stub.s").write_text("")
        self._zig("clang", *compile_options(self.target), "-c", "stub.s")
        self._zig("ld.lld", "-shared", "--soname=libm.so.6", "stub.o", "-o", "stub.so")
        return "stub.so"

    def _weights_source(self, weight_bytes: int) -> str:
        system = self.target.system
        symbol = "_" * (system == "macos") + library_symbol(self.name, WEIGHTS)
        lines = [
            _SECTIONS[system].format(symbol=symbol),
            f".balign {4096 if self.target.hosted else ALIGNMENT}",
            f".globl {symbol}\n{symbol}:",
            f'.incbin "{_WEIGHTS_FILE}"\n.byte 0',
            f".size {symbol}, {weight_bytes + 1}" * (system not in ("windows", "macos")),
        ]
        return "\n".join(lines) + "\n"

    def _link_dll(self, objects: Sequence[str], library: str) -> None:
        """Without a C runtime, so the function that picks the variant is the DLL's own entry point."""
        imports = {"kernel32": (*KERNEL32, "__chkstk")} | ({"ucrtbase": C_LIBRARY} if self.has_routines else {})
        for dll, symbols in imports.items():
            (self.scratch / f"{dll}.def").write_text("\n".join([f"LIBRARY {dll}.dll", "EXPORTS", *symbols]))
            self._zig("dlltool", "-m", "i386:x86-64", "-d", f"{dll}.def", "-l", f"{dll}.lib")
        options = ["/dll", "/nodefaultlib", "/Brepro", f"/entry:{library_symbol(self.name, ON_LOAD)}"]
        exports = [f"/export:{symbol}" for symbol in self.exports]
        self._zig("lld-link", *options, *exports, *objects, *[f"{dll}.lib" for dll in imports], f"/out:{library}")
