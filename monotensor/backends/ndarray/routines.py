"""A user's Numba function as a routine: one loop over rows, which eager calls run and programs link."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, final

import numba
from numba import types
from numba.core.errors import NumbaError
from numba.extending import intrinsic, is_jitted
from numba.np.numpy_support import as_dtype
from numpy.typing import NDArray

from monotensor.codegen.cpu.llvm.linking import detached
from monotensor.runtime.errors import BackendError, DTypeError
from monotensor.tensors.dtypes import ELEMENTS, DType
from monotensor.tensors.routines import Form, Layout, Routine

_KEPT = 256  # compiled loops


def _at(_: Any, address: Any, dtype: Any, offset: Any) -> Any:
    """A pointer to an element. Unlike an array it has no count of references, which would keep a loop from vectors."""
    pointer = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(builder.inttoptr(arguments[0], context.get_value_type(pointer)), [arguments[2]])

    return pointer(types.intp, dtype, types.intp), emit


def _nothing(_: Any, returned: Any) -> Any:
    if returned != types.none:
        raise DTypeError("a kernel with a layout returns nothing; it writes its results, as in out[:] = ...")
    return types.none(returned), lambda context, *_: context.get_dummy_value()


@final
class NumbaRoutine(Routine):
    """Without a layout the function maps numbers to a number. With one, it fills the arrays after its inputs."""

    def __init__(self, function: Callable[..., Any], layout: Layout | None, wgsl: str | None, threads: str) -> None:
        # An index out of range must not reach memory, and x / 0 is what it is for tensors.
        safe = numba.njit(boundscheck=True, error_model="numpy")
        self.function: Any = function if is_jitted(function) else safe(function)
        self.name, self.wgsl, self.threads, self.returns = function.__name__, wgsl, threads, layout is None
        self.parameters = tuple(inspect.signature(inspect.unwrap(function)).parameters)
        self.layout = layout or Layout(((),) * len(self.parameters), ((),))

    def run(self, form: Form, arrays: Sequence[NDArray[Any]], numbers: Sequence[int]) -> None:
        _loop(self, form)(*[array.ctypes.data for array in arrays], *numbers)

    def llvm(self, form: Form) -> str:
        return _module(self, form)

    def refusal(self, dtypes: Sequence[DType], error: Exception) -> DTypeError:
        return DTypeError(f"Numba cannot compile the kernel {self} for {', '.join(map(str, dtypes))}: {error}")


@lru_cache(_KEPT)
def returned_kind(routine: NumbaRoutine, dtypes: tuple[DType, ...]) -> str:
    """NumPy's letter for the kind of number that an elementwise function gives."""
    typing = routine.function.typingctx
    try:
        given = tuple(map(numba.from_dtype, dtypes))
        typing.refresh()
        result = types.unliteral(typing.resolve_function_type(numba.typeof(routine.function), given, {}).return_type)
    except NumbaError as error:
        raise routine.refusal(dtypes, error) from None
    if not isinstance(result, types.Boolean | types.Integer | types.Float):
        raise DTypeError(
            f"the kernel {routine} must return one real number, not {result}; "
            "one that fills arrays needs a layout, as in @mt.kernel('(n)->(n)')"
        )
    return str(as_dtype(result).kind)


def _source(routine: NumbaRoutine, form: Form) -> tuple[str, list[str]]:
    """The loop's text and its parameters. No name that a user chose is in them."""
    layout, sizes = routine.layout, {name: f"n{at}" for at, name in enumerate(routine.layout.names)}
    results = [[f"m{at}_{axis}" for axis in range(len(core))] for at, core in enumerate(layout.outputs)]
    counts = ["*".join(shape) or "1" for shape in results]
    whole, body = "+".join(counts), []
    for at, (core, shared) in enumerate(zip(layout.inputs, form.shared, strict=True)):
        shape = [sizes.get(size) or str(int(size)) for size in core]
        offset = 0 if shared else "*".join(["row", *shape])
        array = f"carray(at(a{at}, type{at}, {offset}), ({','.join(shape)},))"
        body.append(f"x{at} = {array if core else f'type{at}.type(at(a{at}, stored{at}, {offset})[0])'}")
    for at, shape in enumerate(results):
        body.append(f"start = {'+'.join([f'row*({whole})', *counts[:at]])}")
        if not routine.returns:
            body.append(f"for place in range({counts[at]}): at(result, stored, start)[place] = 0")
            body.append(f"y{at} = carray(at(result, type, start), ({','.join(shape) or 1},))")
    inputs, outputs = ([f"{x}{at}" for at in range(len(each))] for x, each in (("x", form.inputs), ("y", results)))
    call = f"function({', '.join(inputs if routine.returns else inputs + outputs)})"
    body.append(f"at(result, stored, start)[0] = type.type({call})" if routine.returns else f"nothing({call})")
    parameters = ["result", *[f"a{at}" for at in range(len(inputs))], "first", "stop", *sizes.values()]
    parameters += [size for shape in results for size in shape]
    lines = [f"def loop({', '.join(parameters)}):", " for row in range(first, stop):", *[f"  {x}" for x in body]]
    return "\n".join([*lines, " return 0"]), parameters


@lru_cache(_KEPT)
def _loop(routine: NumbaRoutine, form: Form) -> Any:
    text, parameters = _source(routine, form)
    names: dict[str, Any] = {"function": routine.function, "carray": numba.carray, "at": intrinsic(_at)}
    names["nothing"] = intrinsic(_nothing)
    for at, dtype in (
        ("", form.result),
        *enumerate(form.inputs),
    ):  # Numba has no pointer to a bool, only to its byte
        names |= {f"type{at}": dtype, f"stored{at}": ELEMENTS[dtype].storage}
    exec(text, names)
    read_only = {
        f"x{at}": types.Array(numba.from_dtype(dtype), len(core), "C", readonly=True)
        for at, (dtype, core) in enumerate(zip(form.inputs, routine.layout.inputs, strict=True))
        if core
    }
    try:
        signature = types.intp(*[types.intp] * len(parameters))
        return numba.njit(signature, nogil=True, locals=read_only, no_cfunc_wrapper=True)(names["loop"])
    except NumbaError as error:
        raise routine.refusal(form.inputs, error) from None


@lru_cache(_KEPT)
def _module(routine: NumbaRoutine, form: Form) -> str:
    (compiled,) = _loop(routine, form).overloads.values()
    if compiled.library.has_dynamic_globals:
        raise BackendError(
            f"the kernel {routine} cannot be linked into a program: it holds an address in this process, such as that "
            "of a ctypes function or of a large global array. Pass the array as an input"
        )
    buffers = 1 + len(form.inputs)
    numbers = len(compiled.signature.args) - buffers
    return detached(routine.name, compiled.library.get_llvm_str(), compiled.fndesc.mangled_name, buffers, numbers)
