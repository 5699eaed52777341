"""The Python numbers that a jitted function is given, followed through Python's arithmetic until they meet a tensor.

A `Number` acts as the number that it stands for, and notes on a tape what was done with it. A later call plays the tape
with its own numbers. Wherever Python took the value itself, as for a size or a branch, the tape must give the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, final

import numpy as np

from monotensor.tensors.dispatch import Handle
from monotensor.tensors.dtypes import DType

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

_NUMBERS = frozenset((int, float, *[np.dtype(code).type for code in np.typecodes["AllInteger"] + "fd"]))


class _Entry(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]  # places on the tape
    expected: str | None  # the repr of its result, if the trace depends on that


@final
class Tape:
    """`new_input` makes a traced tensor of rank 0."""

    def __init__(self, given: Sequence[float], new_input: Callable[[DType], AnyTensor]) -> None:
        self.new_input: Callable[[DType], AnyTensor] | None = new_input
        self.inputs: dict[tuple[int, DType], AnyTensor] = {}
        self._values, self._entries = list[Any](given), list[_Entry]()
        self.numbers = [Number(self, place, value) for place, value in enumerate(given)]

    def note(self, function: Callable[..., Any], *operands: Any, fixed: bool = False) -> Any:
        """Apply a function. If the result is `fixed`, it is a plain value, and every call must get the same."""
        value = function(*[x.value if isinstance(x, Number) else x for x in operands])
        if self.new_input is None:
            return value
        places = tuple([self._place(x) for x in operands])
        self._entries.append(_Entry(function, places, repr(value) if fixed else None))
        self._values.append(value)
        return value if fixed else Number(self, len(self._values) - 1, value)

    def _place(self, x: Any) -> int:
        if isinstance(x, Number) and x.tape is self:
            return x.place
        value = plain(x)
        return int(self.note(lambda: value).place)

    def close(self) -> None:
        """End the trace. A number that outlives it is just its value."""
        self.new_input, self.inputs = None, {}

    def play(self, given: Sequence[float]) -> list[Any] | None:
        """The value at each place for other numbers, or None if Python would have gone another way with them."""
        values = list(given)
        for function, operands, expected in self._entries:
            values.append(value := function(*[values[place] for place in operands]))
            if expected is not None and repr(value) != expected:
                return None
        return values


def is_number(value: object) -> bool:
    """Whether a `Number` can stand for it. NumPy's scalars promote as Python's do."""
    return type(value) in _NUMBERS


def _same(value: Any) -> Any:
    return value


def plain(value: Any) -> Any:
    """The value with each `Number` in it as an ordinary number, on which the trace then depends."""
    if isinstance(value, Number):
        return value.tape.note(_same, value, fixed=True)
    return tuple(map(plain, value)) if type(value) is tuple else value


def _operators(function: Callable[[Any, Any], Any], *, fixed: bool = False) -> tuple[Any, Any]:
    def apply(self: Number, other: Any, *operands: Any) -> Any:
        if isinstance(other, Handle):
            return NotImplemented
        if not isinstance(other, Number) and not is_number(other) and type(other) is not bool:
            return function(*map(plain, operands))
        if function is operator.pow:  # the one operator whose result has a type that depends on values
            self.tape.note(lambda a, b: type(a**b), *operands, fixed=True)
        return self.tape.note(function, *operands, fixed=fixed)

    return lambda self, other: apply(self, other, self, other), lambda self, other: apply(self, other, other, self)


def _method(function: Any, *, fixed: bool = False) -> Any:
    return lambda self, *others: self.tape.note(function, self, *others, fixed=fixed)


@final
class Number:
    """It passes for an int or a float, but is no subclass, whose value C code would read unnoticed."""

    __slots__ = ("place", "tape", "value")

    def __init__(self, tape: Tape, place: int, value: Any) -> None:
        self.tape, self.place, self.value = tape, place, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def as_input(self, dtype: DType) -> AnyTensor | None:
        """A tensor of rank 0 that each call fills with this number, unless the trace is over."""
        if self.tape.new_input is None:
            return None
        if (self.place, dtype) not in self.tape.inputs:
            self.tape.inputs[self.place, dtype] = self.tape.new_input(dtype)
        return self.tape.inputs[self.place, dtype]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.value, name)  # neither what a number lacks nor its type depends on its value
        return found if name in ("dtype", "ndim", "shape") else getattr(plain(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(plain(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*plain(operands), **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (plain(self),)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __divmod__, __rdivmod__ = _operators(divmod, fixed=True)
    __lt__, __gt__ = _operators(operator.lt, fixed=True)
    __le__, __ge__ = _operators(operator.le, fixed=True)
    __eq__, __ne__ = _operators(operator.eq, fixed=True)[0], _operators(operator.ne, fixed=True)[0]
    __neg__, __pos__, __invert__ = map(_method, (operator.neg, operator.pos, operator.invert))
    __abs__, __round__, __floor__, __ceil__, __trunc__ = map(_method, (abs, round, math.floor, math.ceil, math.trunc))
    __bool__, __int__, __float__, __index__ = (_method(f, fixed=True) for f in (bool, int, float, operator.index))
    __repr__, __format__ = _method(repr, fixed=True), _method(format, fixed=True)

    def __hash__(self) -> int:
        return hash(plain(self))
