"""An entry point as a Numba function: a direct native call, with the checks compiled into its caller."""

from typing import Any

import numba

from monotensor.backends.ndarray.njit import arrays, calls
from monotensor.backends.ndarray.njit.sessions import Handle, words_of
from monotensor.runtime import status
from monotensor.runtime.errors import BackendError, BoundsError, DTypeError, ShapeError
from monotensor.runtime.signature import Signature, dtype_named
from monotensor.runtime.trees import LEAF
from monotensor.tensors.dtypes import is_half

_FAILURES = {
    status.INDEX_OUT_OF_RANGE: "BoundsError('an index is out of range')",
    status.KERNEL_FAILED: "BackendError('a kernel raised an exception; an eager call shows which')",
    calls.BUSY: "BackendError('this session is in use by another call; give each thread its own .session()')",
    calls.NO_MEMORY: "MemoryError('cannot allocate the workspace')",
}


def _tuple(items: Any) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _source(signature: Signature) -> tuple[str, dict[str, Any]]:
    """The function's text, and the messages that it names. No name that a user chose is in the text."""
    lines, names, found = [], dict[str, Any](), dict[str, str]()
    for i, info in enumerate(signature["inputs"]):
        names[f"exact{i}"] = arrays.exact(info)
        names[f"swapped{i}"] = f"{info['name']} is big-endian; convert it with astype"
        names[f"shape{i}"] = f"{info['name']} must have shape ({', '.join(map(str, info['shape']))})"
        lines += [f"if is_swapped(a{i}): raise DTypeError(swapped{i})", f"x{i} = exact{i}(a{i})"]
        for axis, size in enumerate(info["shape"]):
            given = f"x{i}.shape[{axis}]"
            wanted = size if isinstance(size, int) else found.setdefault(size, given)
            lines += [f"if {given} != {wanted}: raise ShapeError(shape{i})"] * (wanted != given)
    lines += [f"sizes = {_tuple(found[name] for name in signature['sizes'])}", "code, n = measure(sizes)"]
    for i, guard in enumerate(signature["guards"]):
        names[f"guard{i}"] = f"{signature['name']} needs {guard}"
        lines.append(f"if code == {status.FIRST_GUARD + i}: raise ShapeError(guard{i})")
    lines.append("if code: raise MemoryError('these sizes need more memory than can be addressed')")

    inputs, count, start = [f"x{i}" for i in range(len(signature["inputs"]))], len(signature["outputs"]), 1
    outputs, alone = [f"y{i}" for i in range(count)], signature["returns"] == LEAF
    for i, info in enumerate(signature["outputs"]):
        shape = _tuple(f"n[{start + axis}]" for axis in range(len(info["shape"])))
        start += len(info["shape"])
        names[f"result{i}"] = arrays.result(info, None if alone else (i, count))
        names[f"unfit{i}"] = f"out= for {info['name']} must have shape ({', '.join(map(str, info['shape']))})"
        lines += [
            f"r{i} = result{i}(out, {shape})",
            f"if r{i}.shape != {shape}: raise ShapeError(unfit{i})",
            f"if is_swapped(r{i}): raise DTypeError('out= is big-endian; make it with a native dtype')",
            f"y{i} = writable(out, r{i}, {_tuple(inputs + outputs[:i])})",
        ]
    lines.append(f"code = run(words(session), n[0], sizes, {_tuple(inputs)}, {_tuple(outputs)})")
    lines += [f"if code == {code}: raise {error}" for code, error in _FAILURES.items()]
    lines += [f"deliver(out, r{i}, y{i})" for i in range(count)]
    lines.append("return r0" if alone else f"return {_tuple(f'r{i}' for i in range(count))}")
    parameters = ", ".join([*[f"a{i}" for i in range(len(inputs))], "out=None", "session=None"])
    return "\n    ".join([f"def call({parameters}):", *lines]), names


def as_njit(default: Handle, entry: int) -> Any:
    """It takes the inputs flat and in order, `out=` and `session=`, and gives one array or a flat tuple."""
    program = default.program
    signature = program.manifest["entries"][entry]
    for info in (*signature["inputs"], *signature["outputs"]):
        if is_half(dtype_named(info["dtype"])):
            hint = "take and give float32, or uint16 with .bitcast()"
            raise DTypeError(f"{info['name']} is {info['dtype']}, which Numba does not have; {hint}")
    default.pin()
    text, names = _source(signature)
    measured = 1 + sum(len(x["shape"]) for x in signature["outputs"])
    names |= {
        "measure": calls.measure(program.address("measure", entry), measured),
        "run": calls.run(program, entry, default.spare.ctypes.data),
        "words": words_of(default),
        "is_swapped": arrays.is_swapped,
        "writable": arrays.writable,
        "deliver": arrays.deliver,
        **{error.__name__: error for error in (BackendError, BoundsError, DTypeError, ShapeError)},
    }
    exec(text, names)
    return numba.njit(names["call"], nogil=True)
