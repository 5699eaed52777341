"""A session as a value in Numba code, where it is the address of two words: its state's, and whether it is in use."""

import ctypes
from collections.abc import Callable
from typing import Any, final

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, intrinsic, models, overload, register_model, unbox

from monotensor.runtime.program import Program
from monotensor.runtime.signature import Array

STATE, IN_USE = range(2)
_WORDS = types.Array(types.intp, 1, "C")

# Numba compiles addresses into callers that it never unloads, so what they point to must stay.
_pinned: set["Handle"] = set()


@final
class SessionType(types.Type):  # type: ignore[misc]
    """Each program's sessions have a type of their own, since their states differ in size."""

    def __init__(self, program: Program) -> None:
        super().__init__(f"Session({id(program):#x})")


@final
class Handle:
    def __init__(self, program: Program, state: Array) -> None:
        self.program, self.type = program, SessionType(program)
        block = (ctypes.c_ssize_t * 2)(state.ctypes.data, 0)
        vars(block)["state"] = state  # which so lives for as long as Numba code holds the words
        self.words = np.frombuffer(memoryview(block), np.intp)
        self.spare = np.zeros(1, np.intp)  # the address of a workspace that no call is using

    def pin(self) -> None:
        _pinned.add(self)


@register_model(SessionType)
class _Model(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: SessionType) -> None:
        super().__init__(manager, kind, [("words", _WORDS)])


def _unboxed(kind: SessionType, session: Any, c: Any) -> Any:
    handle = c.pyapi.object_getattr_string(session, "_handle")  # which finding its type has made
    array = c.pyapi.object_getattr_string(handle, "words")
    words = c.unbox(_WORDS, array)
    c.pyapi.decref(array)
    c.pyapi.decref(handle)
    return NativeValue(cgutils.make_anonymous_struct(c.builder, [words.value]), is_error=words.is_error)


def _constant(context: Any, builder: Any, kind: SessionType, session: Any) -> Any:
    session._handle.pin()
    words = context.make_array(_WORDS)(context, builder)
    address = context.add_dynamic_addr(builder, session._handle.words.ctypes.data, "a session")
    words.data = builder.bitcast(address, words.data.type)
    return cgutils.make_anonymous_struct(builder, [words._getvalue()])


def _address(_: Any, session: SessionType) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = context.make_array(_WORDS)(context, builder, builder.extract_value(arguments[0], 0))
        return builder.ptrtoint(words.data, cgutils.intp_t)

    return types.intp(session), emit


unbox(SessionType)(_unboxed)
lower_constant(SessionType)(_constant)
_address_of = intrinsic(_address)


def is_absent(kind: Any) -> bool:
    return isinstance(kind, types.Omitted | types.NoneType)


def words_of(default: Handle) -> Callable[[Any], Any]:
    """A function from `session=` to the address of its words. It does not compile for another program's session."""
    address = default.words.ctypes.data

    def words(session: Any) -> Any: ...

    def choose(session: Any) -> Any:
        if is_absent(session):
            return lambda session: address
        if session != default.type:
            raise TypingError(f"session= must come from this program's .session(), not be a {session}")
        return lambda session: _address_of(session)

    overload(words, strict=False)(choose)
    return words
