"""`average`: the mean over processes, as one MPI call that a compiled program makes itself."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar, final

from numpy.typing import NDArray

from monotensor.distributed.job import Communicator, communicator, mpi
from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.runtime.status import KERNEL_FAILED
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, run
from monotensor.tensors.dtypes import DType, Float, kind_of, working
from monotensor.tensors.functions.creation import tensor
from monotensor.tensors.functions.operands import Operand, as_tensor
from monotensor.tensors.functions.shapes import concat
from monotensor.tensors.routines import Form, Layout, Routine
from monotensor.tensors.selection import get_backend
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor
from monotensor.transforms.batching import Batching
from monotensor.transforms.nested import Nested

T = TypeVar("T")

# Each sum reads this and writes it, so that no compiler drops, merges or reorders sums, which the processes would then
# pair wrongly. Its value means nothing.
_TURN = State(tensor(False, backend="ndarray"), persistent=False)
_SYMBOL = "monotensor_allreduce"
_PIECE = 1 << 30  # elements in one call, since MPI counts in 32 bits
# Handles are integers in MPICH and pointers in Open MPI. Either arrives in a register, so a word serves for both.
_MODULE = """
declare i32 @{symbol}(ptr, ptr, i32, i64, i64, i64) nonlazybind
define i32 @routine(ptr %result, ptr %x, ptr %turn, i64 %first, i64 %rows, i64 %n, i64 %m) noinline {{
entry:
  %count = mul i64 %rows, %n
  br label %piece
piece:
  %done = phi i64 [0, %entry], [%next, %sent]
  %left = sub i64 %count, %done
  %wide = call i64 @llvm.umin.i64(i64 %left, i64 {piece})
  %length = trunc i64 %wide to i32
  %from = getelementptr i{bits}, ptr %x, i64 %done
  %to = getelementptr i{bits}, ptr %result, i64 %done
  %code = call i32 @{symbol}(ptr %from, ptr %to, i32 %length, i64 {type}, i64 {sum}, i64 {comm})
  %failed = icmp ne i32 %code, 0
  br i1 %failed, label %end, label %sent
sent:
  %next = add i64 %done, %wide
  %more = icmp ult i64 %next, %count
  br i1 %more, label %piece, label %end
end:
  %status = select i1 %failed, i32 {failure}, i32 0
  ret i32 %status
}}
"""


@final
class _Sum(Routine):
    name, layout, parameters, is_collective = "average", Layout.parse("(n),()->(n)"), ("x", "turn", "result"), True

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm  # mpi4py pickles only the predefined ones, and so does a program that holds this

    def run(self, form: Form, arrays: Sequence[NDArray[Any]], numbers: Sequence[int]) -> None:
        self._comm.Allreduce(arrays[1], arrays[0])

    def llvm(self, form: Form) -> str:
        from llvmlite import binding

        api = mpi()
        binding.add_symbol(_SYMBOL, ctypes.cast(ctypes.CDLL(api.__file__).MPI_Allreduce, ctypes.c_void_p).value)
        element = api.Datatype.fromcode(form.result.char)
        handles = {"type": element.handle, "sum": api.SUM.handle, "comm": self._comm.handle}
        return _MODULE.format(
            symbol=_SYMBOL, piece=_PIECE, bits=8 * form.result.itemsize, failure=KERNEL_FAILED, **handles
        )


@cache
def _sum_over(handle: int) -> _Sum:
    return _Sum(mpi().Comm.fromhandle(handle))


def _summed(x: AnyTensor, routine: _Sum) -> AnyTensor:
    """A sum over processes is its own transpose. Eagerly it is made on the host, wherever the tensor lies."""

    def rule(grad: AnyTensor, *_: AnyTensor) -> list[AnyTensor]:
        return [_summed(grad, routine)]

    if (transform := TRANSFORM.get()) is None:
        host = get_backend("ndarray").lift(x)
        return x.backend.lift(run(Backend.invoke, host, _TURN.value, routine=routine, dtype=x.dtype, rule=None))
    in_turn = transform.base.name == "ndarray" and not any(isinstance(each, Batching) for each in transform.stack())
    total = run(Backend.invoke, x, _TURN.value if in_turn else as_tensor(0), routine=routine, dtype=x.dtype, rule=rule)
    if in_turn:
        _TURN.value = (total[:1] == 0).any()
    return total


def average(values: T, weight: "Operand | None" = None, *, comm: Communicator = None) -> T:
    """The mean over all processes of some float tensors, such as a dict of gradients. It works under `jit` too.

    Every process must call it, with the same structure and shapes, and gets the same result. If their batches differ in
    size, `weight` is this one's.
    """
    group, nested = communicator(comm), Nested("average's values")
    leaves = nested.flatten(values)
    if unfit := [x.dtype for x in leaves if kind_of(x.dtype) is not Float]:
        raise DTypeError(f"average takes float tensors, not {unfit[0]}; convert with .astype('float32')")
    if weight is not None and as_tensor(weight).ndim:
        raise ShapeError(f"average's weight is one number, not shape {as_tensor(weight).shape}")
    if group.size == 1 or not leaves:
        return nested.rebuild(leaves)  # type: ignore[no-any-return]
    dtype: DType = max((working(x.dtype) for x in leaves), key=lambda dtype: dtype.itemsize)
    parts = [x.astype(dtype).reshape(x.size) for x in leaves]
    if weight is not None:
        own = parts[0].backend.lift(as_tensor(weight, parts[0].backend)).astype(dtype).reshape(1)
        parts = [*[x * own for x in parts], own]
    total = _summed(concat(parts), _sum_over(group.handle))
    scale, means = 1 / (group.size if weight is None else total[-1]), list[AnyTensor]()
    start: Size = 0
    for x in leaves:
        means.append((total[start : start + x.size] * scale).reshape(x.shape).astype(x.dtype))
        start += x.size
    return nested.rebuild(means)  # type: ignore[no-any-return]
