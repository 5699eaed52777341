"""Runs an artifact for another machine, through its C interface: under qemu-user, or for WebAssembly under Node.

A small server in the other process answers calls. A request is some int64 (the function's number, the length of an
image of memory, and the arguments, with pointers as offsets into the image) and then the image. The answer is the
function's result as an int64, and the image as the call left it.
"""

import json
import shutil
import subprocess
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from monotensor.artifacts.linker import compile_options
from monotensor.artifacts.names import entry_stem
from monotensor.artifacts.processor import CAPABILITIES
from monotensor.artifacts.zig import zig
from monotensor.codegen.cpu.llvm.system import POSIX
from monotensor.codegen.memory import aligned
from monotensor.codegen.target import Target, platform_of
from monotensor.runtime import status
from monotensor.runtime.artifact import MANIFEST, read_manifest
from monotensor.runtime.errors import BackendError, BoundsError, ShapeError
from monotensor.runtime.signature import (
    Array,
    Signature,
    as_array,
    bind_arguments,
    bind_sizes,
    dtype_named,
    state_views,
)
from monotensor.runtime.trees import put_together

_PROGRAMS = {
    "aarch64-linux": "qemu-aarch64",
    "armv7-linux": "qemu-arm",
    "riscv64-linux": "qemu-riscv64",
    "cortex-m4": "qemu-arm",
    "wasm32": "node",
}
# The least CPU of each platform, and one with every optional feature.
_CPUS = {
    "aarch64-linux": ("cortex-a53", "max"),
    "armv7-linux": ("cortex-a9", "max"),
    "riscv64-linux": ("rv64", "rv64,v=true,vext_spec=v1.0"),
    "cortex-m4": ("max", "max"),  # which has the same Thumb instructions; qemu-user cannot start a Cortex-M itself
}
_LARGEST_IMAGE = 1 << 29

_CALLS = """\
typedef long long int64;
{prototypes}
static _Alignas(64) char image[{largest}];
static int64 request[{words}];

static int64 call(void) {{
    switch (request[0]) {{
{cases}
    }}
    return -1;
}}
"""


def emulator_for(target: Target) -> str | None:
    """The name of the program that can run the target's code, whether or not it is installed."""
    return None if target.triple.startswith("thumbv8.1m") else _PROGRAMS.get(platform_of(target))


def _calls(functions: Mapping[str, str], words: int) -> str:
    prototypes, cases = [], []
    for number, (name, kinds) in enumerate(functions.items()):
        types = ", ".join("int64" if kind == "n" else "void *" for kind in kinds) or "void"
        given = ", ".join(f"{'image + ' * (kind == 'p')}request[{at}]" for at, kind in enumerate(kinds, 2))
        prototypes.append(f"{'long' if name.endswith('_bytes') else 'int'} {name}({types});")
        cases.append(f"    case {number}: return {name}({given});")
    return _CALLS.format(prototypes="\n".join(prototypes), cases="\n".join(cases), words=words, largest=_LARGEST_IMAGE)


class Emulator:
    """An artifact's C functions, in another process."""

    def __init__(self, package: Path, target: Target) -> None:
        self.manifest = manifest = read_manifest(package / MANIFEST)
        self._name = manifest["name"]
        # The arguments of each function: a number or a pointer.
        self._functions = {f"{self._name}_state_bytes": "", f"{self._name}_reset": "p"}
        for entry in manifest["entries"]:
            stem, sizes, outputs = entry_stem(self._name, entry["name"]), "n" * len(entry["sizes"]), entry["outputs"]
            self._functions[f"{stem}_workspace_bytes"] = sizes
            self._functions[f"{stem}_output_shapes"] = sizes + "p" * len(outputs)
            self._functions[f"{stem}_run"] = "pp" + sizes + "p" * len([*entry["inputs"], *outputs])
        self._words = 2 + max(map(len, self._functions.values()))
        with TemporaryDirectory(prefix="monotensor-") as scratch:
            command, pipe = self._command(package.absolute(), target, Path(scratch)), subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=scratch)
            self.close = weakref.finalize(self, _stop, self._process)
            self.call(f"{self._name}_state_bytes")  # so that it has started before its folder goes

    def _command(self, package: Path, target: Target, scratch: Path) -> list[str]:
        if (program := shutil.which(emulator_for(target) or "")) is None:
            raise BackendError(f"{emulator_for(target) or 'an emulator'} is needed to run code for {target.name}")
        if target.system == "wasm":
            given = (str(package / self.manifest["library"]), json.dumps(self._functions), str(self._words))
            return [program, str(Path(__file__).with_name("server.mjs")), *given]
        bits = sum(1 << CAPABILITIES[platform_of(target)][feature] for feature in target.needs)
        head = f"#define CAPABILITIES {bits}\n{_calls(self._functions, self._words)}"
        (scratch / "server.c").write_text(head + Path(__file__).with_name("server.c").read_text())
        zig(scratch, "clang", *compile_options(target), "-ffreestanding", "-O1", "-c", "server.c")
        forbidden = [f"--defsym={name}=forbidden" for name in POSIX]
        zig(scratch, "ld.lld", *forbidden, "server.o", str(package / f"lib{self._name}.a"), "-o", "server")
        return [program, "-cpu", _CPUS[platform_of(target)][bool(set(target.needs) - {"neon"})], "server"]

    def call(self, function: str, *arguments: int | Array) -> int:
        """Call a C function. An array stands for a pointer to it, and is updated if it can be written."""
        arrays, words, end = {}, [], 0
        for argument in arguments:
            words.append(argument if isinstance(argument, int) else end)
            if not isinstance(argument, int) and argument.size:
                arrays[end] = argument
                end += int(aligned(argument.nbytes))
        if end > _LARGEST_IMAGE:
            raise MemoryError(f"a call under an emulator may use {_LARGEST_IMAGE:,} bytes, not {end:,}")
        request, image = np.zeros(self._words, np.int64), bytearray(end)
        request[: 2 + len(words)] = [list(self._functions).index(function), end, *words]
        for at, array in arrays.items():
            image[at : at + array.nbytes] = array.tobytes()
        answer = self._exchange(request.tobytes() + image, 8 + end)
        for at, array in arrays.items():
            if array.flags.writeable:
                array[...] = np.ndarray(array.shape, array.dtype, answer, 8 + at)
        return int.from_bytes(answer[:8], "little", signed=True)

    def _exchange(self, request: bytes, length: int) -> bytes:
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        with suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        if len(answer := process.stdout.read(length)) < length:
            said = process.stderr.read().decode(errors="replace").strip()
            raise BackendError(f"the emulator ended with status {process.wait()}: {said}")
        return bytes(answer)

    def interrupt(self) -> None:
        """End the process from another thread, and with it the call that is under way."""
        self._process.kill()


class EmulatedSession:
    """The calls and the state of a `Session`."""

    def __init__(self, emulator: Emulator) -> None:
        self._call, self._manifest, self._name = emulator.call, emulator.manifest, emulator.manifest["name"]
        self._state = np.zeros(self._manifest["state_bytes"], np.uint8)
        self._call(f"{self._name}_reset", self._state)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        for signature in self._manifest["entries"]:
            if signature["name"] == name:
                return partial(self._run, signature)
        raise AttributeError(f"this program has no entry point {name!r}")

    def _run(self, signature: Signature, *args: Any) -> Any:
        leaves, stem = bind_arguments(signature, args, {}), entry_stem(self._name, signature["name"])
        inputs = [as_array(leaf, info).view() for leaf, info in zip(leaves, signature["inputs"], strict=True)]
        for array in inputs:
            array.flags.writeable = False
        sizes = list(map(bind_sizes(signature, inputs).__getitem__, signature["sizes"]))
        shapes = [np.zeros(len(info["shape"]), np.int64) for info in signature["outputs"]]
        if code := self._call(f"{stem}_output_shapes", *sizes, *shapes):
            raise ShapeError(f"{signature['name']} refuses the sizes {sizes} with status {code}")
        outputs = [
            np.zeros(shape, dtype_named(x["dtype"])) for shape, x in zip(shapes, signature["outputs"], strict=True)
        ]
        workspace = np.full(self._call(f"{stem}_workspace_bytes", *sizes), 0xFF, np.uint8)
        code = self._call(f"{stem}_run", self._state, workspace, *sizes, *inputs, *outputs)
        if code != status.OK:
            error = BoundsError if code == status.INDEX_OUT_OF_RANGE else BackendError
            raise error(f"{signature['name']} failed with status {code}")
        return put_together(signature["returns"], iter(outputs))

    def get_state(self) -> dict[str, Array]:
        return {name: view.copy() for name, view in state_views(self._manifest, self._state).items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        views = state_views(self._manifest, self._state)
        for name, value in state.items():
            views[name][...] = value


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
