"""An entry point as a Numba function: a direct native call, with the checks compiled into its caller."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from monotensor.runtime import abi, status
from monotensor.runtime.errors import BoundsError, DTypeError, ShapeError
from monotensor.runtime.program import Program
from monotensor.runtime.signature import Array, ArrayInfo, Signature
from monotensor.runtime.trees import LEAF

_WORD = ir.IntType(8 * np.dtype(np.intp).itemsize)
_BYTE_ORDER = 26  # its byte in a PyArray_Descr

# Numba compiles the addresses into callers that it never unloads, so what they point to must stay.
_pinned: list[object] = []


def _stacked(builder: Any, words: list[Any], length: int = 0) -> Any:
    array = cgutils.alloca_once(builder, _WORD, max(len(words), length, 1))
    for number, word in enumerate(words):
        builder.store(word, cgutils.gep(builder, array, number))
    return array


def _call(builder: Any, address: int, *words: Any) -> Any:
    given = [word if word.type == _WORD else builder.ptrtoint(word, _WORD) for word in words]
    function = builder.inttoptr(_WORD(address), ir.FunctionType(ir.IntType(32), [_WORD] * len(given)).as_pointer())
    return builder.call(function, given)


def _measure(address: int, count: int) -> Any:
    """`sizes -> (status, the measured numbers)`."""

    def typed(_: Any, sizes: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            numbers = _stacked(builder, [], count)
            code = _call(builder, address, _stacked(builder, cgutils.unpack_tuple(builder, arguments[0])), numbers)
            values = cgutils.pack_array(builder, [builder.load(cgutils.gep(builder, numbers, i)) for i in range(count)])
            return context.make_tuple(builder, signature.return_type, [code, values])

        return types.Tuple([types.int32, types.UniTuple(types.intp, count)])(sizes), emit

    return intrinsic(typed)


def _run(address: int, weights: int, state: int, pool: int) -> Any:
    """`(workspace, sizes, inputs, outputs) -> status`. It takes the arrays themselves, which keeps them alive."""

    def typed(_: Any, workspace: Any, sizes: Any, inputs: Any, outputs: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def data(kind: Any, array: Any) -> Any:
                return builder.ptrtoint(context.make_array(kind)(context, builder, array).data, _WORD)

            aligned = builder.and_(builder.add(data(workspace, arguments[0]), _WORD(63)), _WORD(-64))
            lists = [cgutils.unpack_tuple(builder, argument) for argument in arguments[1:]]
            lists[1:] = [list(map(data, kinds, each)) for kinds, each in zip((inputs, outputs), lists[1:], strict=True)]
            tables = [_stacked(builder, words) for words in lists]
            return _call(builder, address, _WORD(weights), _WORD(state), aligned, _WORD(pool), *tables)

        return types.int32(workspace, sizes, inputs, outputs), emit

    return intrinsic(typed)


def _is_swapped(_: Any, array: Any) -> Any:
    """Numba's dispatch lets a big-endian array through, so look at the Python object that this one came from."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parent = context.make_array(array)(context, builder, arguments[0]).parent
        swapped = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with builder.if_then(cgutils.is_not_null(builder, parent)):
            words = builder.bitcast(parent, cgutils.voidptr_t.as_pointer())
            order = builder.load(
                cgutils.gep(builder, builder.load(cgutils.gep(builder, words, abi.ARRAY_DTYPE)), _BYTE_ORDER)
            )
            builder.store(builder.icmp_unsigned("==", order, order.type(ord(">"))), swapped)
        return builder.load(swapped)

    return types.boolean(array), emit


def _exact(info: ArrayInfo) -> Callable[[Any], Any]:
    """A function that gives its argument as a contiguous array. It does not compile for another dtype or rank."""
    dtype, rank = np.dtype(info["dtype"]), len(info["shape"])
    element = numba.from_dtype(dtype)

    def exact(value: Any) -> Any: ...

    def choose(value: Any) -> Any:
        if isinstance(value, types.Array) and (value.dtype, value.ndim) == (element, rank):
            return (lambda value: value) if value.layout == "C" else lambda value: value.copy()
        if rank == 0 and (value == element or (dtype.kind == "f" and isinstance(value, types.Float))):
            return lambda value: np.full((), value, dtype)
        raise TypingError(f"{info['name']} must be an array of {dtype} with {rank} axes, not {value}")

    overload(exact, strict=False)(choose)
    return exact


def _source(signature: Signature) -> tuple[str, dict[str, Any]]:
    """The function's text, and the messages that it names. No name that a user chose is in the text."""
    lines, names, found = [], dict[str, Any](), dict[str, str]()
    for i, info in enumerate(signature["inputs"]):
        names[f"exact{i}"], names[f"swapped{i}"] = _exact(info), f"{info['name']} is big-endian; convert it with astype"
        names[f"shape{i}"] = f"{info['name']} must have shape ({', '.join(map(str, info['shape']))})"
        lines += [f"x{i} = exact{i}(a{i})", f"if is_swapped(x{i}): raise DTypeError(swapped{i})"]
        for axis, size in enumerate(info["shape"]):
            given = f"x{i}.shape[{axis}]"
            wanted = size if isinstance(size, int) else found.setdefault(size, given)
            lines += [f"if {given} != {wanted}: raise ShapeError(shape{i})"] * (wanted != given)
    lines += [f"sizes = ({''.join(found[name] + ', ' for name in signature['sizes'])})", "code, n = measure(sizes)"]
    for i, guard in enumerate(signature["guards"]):
        names[f"guard{i}"] = f"{signature['name']} needs {guard}"
        lines.append(f"if code == {status.FIRST_GUARD + i}: raise ShapeError(guard{i})")
    lines.append("if code: raise MemoryError('these sizes need more memory than can be addressed')")
    start = 1
    for i, info in enumerate(signature["outputs"]):
        names[f"dtype{i}"], rank = np.dtype(info["dtype"]), len(info["shape"])
        lines.append(f"y{i} = empty(({''.join(f'n[{start + axis}], ' for axis in range(rank))}), dtype{i})")
        start += rank
    inputs, outputs = (
        "".join(f"{x}{i}, " for i in range(len(each)))
        for x, each in zip("xy", (signature["inputs"], signature["outputs"]), strict=True)
    )
    lines.append(
        f"if run(empty(n[0] + 64, byte), sizes, ({inputs}), ({outputs})): raise BoundsError('an index is out of range')"
    )
    lines.append("return y0" if signature["returns"] == LEAF else f"return ({outputs})")
    return "\n    ".join([f"def call({inputs.replace('x', 'a')}):", *lines]), names


def as_njit(program: Program, entry: int, state: Array) -> Any:
    """It takes the inputs flat and in order, and gives one array or a flat tuple."""
    _pinned.append((program, state))
    signature = program.manifest["entries"][entry]
    text, names = _source(signature)
    names |= {
        "measure": _measure(program.address("measure", entry), 1 + sum(len(x["shape"]) for x in signature["outputs"])),
        "run": _run(
            program.address("run", entry), program.weights.ctypes.data, state.ctypes.data, program.pool_address
        ),
        "is_swapped": intrinsic(_is_swapped),
        "empty": np.empty,
        "byte": np.uint8,
        **{error.__name__: error for error in (BoundsError, DTypeError, ShapeError)},
    }
    exec(text, names)
    return numba.njit(names["call"])
