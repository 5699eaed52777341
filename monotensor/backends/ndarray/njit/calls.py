"""The native calls of an entry point, as intrinsics of Numba."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from monotensor.backends.ndarray.njit.sessions import IN_USE, STATE
from monotensor.codegen.target import ALIGNMENT
from monotensor.runtime.program import Program

BUSY, NO_MEMORY = -1, -2  # what `run` may give besides a program's own status
_ON_STACK = 16 << 10  # bytes of workspace. A larger one is kept from call to call, which costs two atomic steps
_WORD, _STATUS = cgutils.intp_t, ir.IntType(32)


def _stacked(builder: Any, words: list[Any], length: int = 0) -> Any:
    array = cgutils.alloca_once(builder, _WORD, max(len(words), length, 1))
    for number, word in enumerate(words):
        builder.store(word, cgutils.gep(builder, array, number))
    return array


def _call(builder: Any, address: int, *words: Any) -> Any:
    given = [word if word.type == _WORD else builder.ptrtoint(word, _WORD) for word in words]
    function = builder.inttoptr(_WORD(address), ir.FunctionType(_STATUS, [_WORD] * len(given)).as_pointer())
    return builder.call(function, given)


def _word_at(builder: Any, address: Any, number: int = 0) -> Any:
    return cgutils.gep(builder, builder.inttoptr(address, _WORD.as_pointer()), number)


def measure(address: int, count: int) -> Any:
    """`sizes -> (status, the measured numbers)`."""

    def typed(_: Any, sizes: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            numbers = _stacked(builder, [], count)
            code = _call(builder, address, _stacked(builder, cgutils.unpack_tuple(builder, arguments[0])), numbers)
            values = cgutils.pack_array(builder, [builder.load(cgutils.gep(builder, numbers, i)) for i in range(count)])
            return context.make_tuple(builder, signature.return_type, [code, values])

        return types.Tuple([types.int32, types.UniTuple(types.intp, count)])(sizes), emit

    return intrinsic(typed)


def _free(builder: Any, block: Any) -> None:
    free = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), "free")
    builder.call(free, [builder.inttoptr(block, cgutils.voidptr_t)])


def _take_block(builder: Any, spare: Any, size: Any) -> Any:
    """The spare workspace if it is there and large enough, or else a new one, or null. Its first word is its size."""
    taken = builder.atomic_rmw("xchg", spare, _WORD(0), "acquire")
    block, room = cgutils.alloca_once_value(builder, taken), cgutils.alloca_once_value(builder, _WORD(0))
    with builder.if_then(cgutils.is_not_null(builder, taken)):
        builder.store(builder.load(_word_at(builder, taken)), room)
    with builder.if_then(builder.icmp_unsigned("<", builder.load(room), size), likely=False):
        _free(builder, taken)
        malloc = cgutils.get_or_insert_function(builder.module, ir.FunctionType(cgutils.voidptr_t, [_WORD]), "malloc")
        ample = builder.add(size, builder.lshr(size, _WORD(2)))  # so that a growing sequence seldom allocates
        new = builder.ptrtoint(builder.call(malloc, [builder.add(ample, _WORD(2 * ALIGNMENT))]), _WORD)
        builder.store(new, block)
        with builder.if_then(cgutils.is_not_null(builder, new)):
            builder.store(ample, _word_at(builder, new))
    return builder.load(block)


def run(program: Program, entry: int, spare_address: int) -> Any:
    """`(a session's words, the workspace's bytes, sizes, inputs, outputs) -> status`. An input may be a number."""
    address, stateful = program.address("run", entry), program.manifest["entries"][entry]["stateful"]

    def typed(_: Any, words: Any, size: Any, sizes: Any, inputs: Any, outputs: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def data(kind: Any, value: Any) -> Any:
                if isinstance(kind, types.Array):
                    return builder.ptrtoint(context.make_array(kind)(context, builder, value).data, _WORD)
                stored = context.get_value_as_data(builder, kind, value)
                return builder.ptrtoint(cgutils.alloca_once_value(builder, stored), _WORD)

            session, needed, *tuples = arguments
            lists = [cgutils.unpack_tuple(builder, each) for each in tuples]
            lists[1:] = [list(map(data, kinds, each)) for kinds, each in zip((inputs, outputs), lists[1:], strict=True)]
            tables = [_stacked(builder, each) for each in lists]
            code = cgutils.alloca_once_value(builder, _STATUS(BUSY))

            def call(block: Any) -> None:
                workspace = builder.and_(builder.add(block, _WORD(ALIGNMENT)), _WORD(-ALIGNMENT))
                weights, pool = _WORD(program.weights.ctypes.data), _WORD(program.pool_address)
                state = builder.load(_word_at(builder, session, STATE))
                builder.store(_call(builder, address, weights, state, workspace, pool, *tables), code)

            in_use = _word_at(builder, session, IN_USE)
            was = builder.atomic_rmw("xchg", in_use, _WORD(1), "acquire") if stateful else _WORD(0)
            with builder.if_then(cgutils.is_null(builder, was), likely=True):
                with builder.if_else(builder.icmp_unsigned("<=", needed, _WORD(_ON_STACK))) as (small, large):
                    with small:
                        call(builder.ptrtoint(_stacked(builder, [], (_ON_STACK + ALIGNMENT) * 8 // _WORD.width), _WORD))
                    with large:
                        spare = _word_at(builder, _WORD(spare_address))
                        block = _take_block(builder, spare, needed)
                        builder.store(_STATUS(NO_MEMORY), code)
                        with builder.if_then(cgutils.is_not_null(builder, block)):
                            call(block)
                            _free(builder, builder.atomic_rmw("xchg", spare, block, "acq_rel"))
                if stateful:
                    builder.atomic_rmw("xchg", in_use, _WORD(0), "release")
            return builder.load(code)

        return types.int32(types.intp, types.intp, sizes, inputs, outputs), emit

    return intrinsic(typed)
