"""Writes the header of an artifact, and an example that calls each entry point."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from monotensor.artifacts.interface import STATUSES
from monotensor.artifacts.names import commented, entry_stem, identifiers
from monotensor.codegen.target import ALIGNMENT
from monotensor.runtime.signature import ArrayInfo, Signature, StateInfo
from monotensor.runtime.status import FIRST_GUARD

_TYPES = {"bool": "bool", "float32": "float", "float64": "double", "complex64": "float", "complex128": "double"}
_HALVES = {"float16": "0x3C00", "bfloat16": "0x3F80"}  # which C has as their bits; these are the bits of 1
_BUILD = {
    "linux": "cc example.c -L. -l{name} -pthread -lm -Wl,-rpath,'$ORIGIN' -o example && ./example",
    "macos": "cc example.c -L. -l{name} -Wl,-rpath,@loader_path -o example && ./example",
    "windows": "cl example.c {name}.lib && example",
}
_WINDOWS_HEAP = """
#include <malloc.h>
#define aligned_alloc(alignment, bytes) _aligned_malloc(bytes, alignment)
#define free _aligned_free
"""


def _element(info: ArrayInfo) -> str:
    return "uint16_t" if info["dtype"] in _HALVES else _TYPES.get(info["dtype"], f"{info['dtype']}_t")


def _parts(info: ArrayInfo) -> int:
    """The C values for each element."""
    return 2 if info["dtype"].startswith("complex") else 1


def _listed(start: str, items: Sequence[str], end: str) -> str:
    """A call or a prototype, with an item a line if it is long."""
    line, indent = f"{start}({', '.join(items)}){end}", "\n" + " " * (len(start) - len(start.lstrip()) + 4)
    return line if len(line) <= 110 else f"{start}({indent}{f',{indent}'.join(items)}){end}"


class _Entry:
    """An entry point, with a C name for each of its sizes and arrays."""

    def __init__(self, name: str, signature: Signature) -> None:
        self.name, self.signature, self.stem = name, signature, entry_stem(name, signature["name"])
        self.sizes = dict(zip(signature["sizes"], identifiers("n", signature["sizes"]), strict=True))
        self.inputs, self.outputs = (
            dict(zip(identifiers(prefix, [info["name"] for info in infos]), infos, strict=True))
            for prefix, infos in (("in", signature["inputs"]), ("out", signature["outputs"]))
        )

    def declarations(self, workspace: int | None) -> str:
        notes = [f"{variable}: the size {size}" for size, variable in self.sizes.items()]
        notes += [
            f"{variable}: {info['name']}, {info['dtype']}[{', '.join(map(str, info['shape']))}]"
            for variable, info in (self.inputs | self.outputs).items()
        ]
        notes += [f"needs {guard}" for guard in self.signature["guards"]]
        notes += [] if self.signature["stateful"] else ["uses no state, so state may be NULL"]
        sizes = [f"int64_t {variable}" for variable in self.sizes.values()]
        arrays = [f"const {_element(info)} *{variable}" for variable, info in self.inputs.items()]
        arrays += [f"{_element(info)} *{variable}" for variable, info in self.outputs.items()]
        shapes = [f"int64_t *{variable}" for variable in self.outputs]
        lines = [
            f"/* The entry point {self.signature['name']}. Gives a status.",
            *[f" *   {commented(note)}" for note in notes],
            " */",
            _listed(f"int {self.stem}_run", ["void *state", "void *workspace", *sizes, *arrays], ";"),
            "/* The bytes of workspace for these sizes, at any alignment. 0 if the sizes or the CPU do not fit. */",
            _listed(f"size_t {self.stem}_workspace_bytes", sizes or ["void"], ";"),
            "/* Writes the shape of each output, one number an axis, and skips NULL pointers. Gives a status. */",
            _listed(f"int {self.stem}_output_shapes", [*sizes, *shapes] or ["void"], ";"),
        ]
        if workspace is not None:
            lines += ["/* Enough workspace for any sizes. */", f"#define {self.stem}_WORKSPACE_BYTES {workspace}"]
        return "\n".join(lines)

    def bare_example(self, sample: dict[str, Any]) -> tuple[str, str]:
        """Static buffers, and the statements that make a call with them."""
        arrays = {f"{self.stem}_{variable}": info for variable, info in (self.inputs | self.outputs).items()}
        buffers = [f"static unsigned char {self.stem}_workspace[{sample['workspace']}];"]
        for (variable, info), shape in zip(arrays.items(), sample["shapes"], strict=True):
            buffers.append(f"{_element(info)} {variable}[{max(math.prod(shape) * _parts(info), 1)}];")
        sizes = [str(sample["sizes"][size]) for size in self.sizes]
        call = _listed(f"        status = {self.stem}_run", ["state", f"{self.stem}_workspace", *sizes, *arrays], ";")
        return "\n".join(buffers), f"    if (status == {self.name}_OK)\n{call}"

    def example(self, values: dict[str, int]) -> str:
        sizes, arrays = list(self.sizes.values()), [*self.inputs, *self.outputs]
        shapes = {variable: f"shape_{variable}" for variable in self.outputs}
        lines = [f"const int64_t {variable} = {values[size]};" for size, variable in self.sizes.items()]
        lines += [f"int64_t {shapes[x]}[{max(len(info['shape']), 1)}];" for x, info in self.outputs.items()]
        lines += [_listed(f"check({self.stem}_output_shapes", [*sizes, *shapes.values()], ");"), ""]
        for variable, info in (self.inputs | self.outputs).items():
            axes = [
                f"{shapes[variable]}[{axis}]" if variable in shapes else self.sizes[n] if isinstance(n, str) else str(n)
                for axis, n in enumerate(info["shape"])
            ]
            axes += ["2"] * (_parts(info) - 1)
            lines.append(f"const size_t count_{variable} = (size_t){' * '.join(axes) or 1};")
            lines.append(f"{_element(info)} *{variable} = allocate(count_{variable} * sizeof *{variable});")
            if variable in self.inputs:
                value = {"b": "true", "f": "(i % 7 + 1) / 8.0f"}.get(info["dtype"][0], "0")
                value = _HALVES.get(info["dtype"], value)
                lines.append(f"for (size_t i = 0; i < count_{variable}; i++) {variable}[i] = {value};")
        lines.append(f"void *workspace = allocate({self.stem}_workspace_bytes({', '.join(sizes)}));")
        lines += ["", _listed(f"check({self.stem}_run", ["state", "workspace", *sizes, *arrays], ");"), ""]
        for variable, info in self.outputs.items():
            shown = '" 0x%04X", (unsigned)' if info["dtype"] in _HALVES else '" %.9g", (double)'
            lines += [
                f'printf("{self.signature["name"]} {variable}:");',
                f"for (size_t i = 0; i < count_{variable} && i < 8; i++) printf({shown}{variable}[i]);",
                'printf("\\n");',
            ]
        lines += [f"free({variable});" for variable in ("workspace", *arrays)]
        body = textwrap.indent("\n".join(lines), "    ")
        return f"static void {self.stem}_example(void *state) {{\n{body}\n}}"


def _state_parts(name: str, infos: Sequence[StateInfo]) -> str:
    """Macros that find each named array in the state, as `get_state` does in Python."""
    lines = ["", "/* The arrays in the state, dense and row-major, which may be read and written between calls. */"]
    _, _, *parts = identifiers(f"{name}_STATE", ["BYTES", "ALIGNMENT", *[info["name"] for info in infos]])
    for part, info in zip(parts, infos, strict=True):
        count, shape = part.replace(f"{name}_STATE", f"{name}_COUNT", 1), ", ".join(map(str, info["shape"]))
        lines += [
            f"/* {commented(info['name'])}, {info['dtype']}[{shape}] */",
            f"#define {part}(state) (({_element(info)} *)(void *)((char *)(state) + {info['offset']}))",
            f"#define {count} {math.prod(map(int, info['shape'])) * _parts(info)}",
        ]
    return "\n".join([*lines, ""]) if infos else ""


def header(manifest: dict[str, Any]) -> str:
    name = manifest["name"]
    statuses = "\n".join(f"    {name}_{label} = {code}, /* {message} */" for code, (label, message) in STATUSES.items())
    entries = "\n\n".join(
        _Entry(name, signature).declarations(workspace)
        for signature, workspace in zip(manifest["entries"], manifest["workspace_bytes"], strict=True)
    )
    return f"""\
/* The C interface of {name}, generated by monotensor for {manifest["target"]}.
 *
 * The caller owns every buffer. Arrays are dense and row-major, and an output overlaps no other array.
 * A complex element is its real part and then its imaginary part.
 * A float16 or bfloat16 element is its bits, as a uint16_t.
 * Calls may run at the same time if each has its own workspace and state.
 */
#ifndef MONOTENSOR_{name}_H
#define MONOTENSOR_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

enum {{
{statuses}
    {name}_BAD_SIZES = {FIRST_GUARD} /* this or more: the sizes break a condition, which the message names */
}};

/* A status in words. The text is static. */
const char *{name}_status_message(int status);

/* How many threads a call may use: one until this is called, and always without an operating system. Gives a status. */
int {name}_set_threads(int threads);

/* State is plain bytes that may be copied. Allocate it with aligned_alloc({ALIGNMENT}, {name}_state_bytes()). */
size_t {name}_state_bytes(void);
#define {name}_STATE_BYTES {manifest["state_bytes"]}
#define {name}_STATE_ALIGNMENT {ALIGNMENT}
/* Fills the state with its first values, as it must be before the first call. Gives a status. */
int {name}_reset(void *state);
{_state_parts(name, manifest["state"])}
{entries}

#ifdef __cplusplus
}}
#endif

#endif
"""


def bare_example(manifest: dict[str, Any]) -> str:
    """A function that calls each entry point, and needs neither a heap nor a C library."""
    name, calls = manifest["name"], zip(manifest["entries"], manifest["samples"], strict=True)
    parts = [_Entry(name, signature).bare_example(sample) for signature, sample in calls]
    buffers, statements = ("\n".join(column) for column in zip(*parts, strict=True))
    return f"""\
/* Calls {name} from firmware: fill the inputs, call {name}_example, and read the outputs.
 * Compile this with your other sources, and link lib{name}.a.
 */
#include "{name}.h"

/* C has no empty arrays, and the state may be empty. */
static _Alignas({name}_STATE_ALIGNMENT) unsigned char state[{name}_STATE_BYTES + 1];
{buffers}

int {name}_example(void) {{
    int status = {name}_reset(state);
{statements}
    return status;
}}
"""


def example(manifest: dict[str, Any]) -> str:
    """A program that calls each entry point."""
    name = manifest["name"]
    entries = [_Entry(name, signature) for signature in manifest["entries"]]
    functions = "\n\n".join(entry.example(x["sizes"]) for entry, x in zip(entries, manifest["samples"], strict=True))
    calls = "\n".join(f"    {entry.stem}_example(state);" for entry in entries)
    system = manifest["platform"].partition("-")[2]
    return f"""\
/* Calls {name} on made-up inputs, and prints the first values of each output.
 *
 *   {_BUILD[system].format(name=name)}
 */
#include <stdio.h>
#include <stdlib.h>

#include "{name}.h"
{_WINDOWS_HEAP * (system == "windows")}
static void check(int status) {{
    if (status != {name}_OK) {{
        fprintf(stderr, "%s\\n", {name}_status_message(status));
        exit(1);
    }}
}}

/* Only the state has to be aligned, but aligned arrays are quicker. */
static void *allocate(size_t bytes) {{
    void *memory = aligned_alloc({ALIGNMENT}, (bytes / {ALIGNMENT} + 1) * {ALIGNMENT});
    if (!memory) {{
        perror("aligned_alloc");
        exit(1);
    }}
    return memory;
}}

{functions}

int main(void) {{
    void *state = allocate({name}_state_bytes());
    check({name}_reset(state));
{calls}
    free(state);
    return 0;
}}
"""
