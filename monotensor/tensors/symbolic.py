"""Symbolic integers: canonical polynomials over bounded variables, with floor division, min and max.

They are tensor sizes while tracing, and offsets into buffers in the compiler. `==` on them asks a question that may
have no answer yet, so code that means "the same expression" calls `same`.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final

import numpy as np

from monotensor.runtime.errors import ShapeError, TraceError

LARGEST_SIZE = 2**48
_PROOF_DEPTH = 10  # how many atoms a proof may eliminate: more proves more, in exponential time

T = TypeVar("T")


def _is_traced_user(frame: FrameType) -> bool:
    """Whether a frame is that of a user's function that is being traced, and not one of the package itself."""
    return KNOWLEDGE.get() is not None and not frame.f_globals.get("__name__", "").startswith("monotensor.")


def _operators(
    exact: Callable[[Size, Size], T], inexact: Callable[[Any, Any], Any], *, divides: bool = False
) -> tuple[Callable[[Symbolic, Size], T], Callable[[Symbolic, Size], T]]:
    """An operator and its reflection. With a float they need the size's value; a tensor handles them itself."""

    def apply(self: Symbolic, other: object, reflected: bool) -> Any:
        if isinstance(other, int | np.integer):
            other = int(other)  # NumPy's integers would wrap
        elif isinstance(other, float | np.floating):
            return inexact(other, int(self)) if reflected else inexact(int(self), other)
        elif not isinstance(other, Symbolic):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if divides and isinstance(b, Symbolic) and _is_traced_user(sys._getframe(2)) and (known := KNOWLEDGE.get()):
            known.assume(Condition(1, "<=", b), "a division")
        return exact(a, b)

    return lambda self, other: apply(self, other, False), lambda self, other: apply(self, other, True)


class Symbolic:
    """An integer known only at run time, between `low` and `high`."""

    __slots__ = ("depth", "high", "key", "low", "variables")
    key: str  # equal exactly for equal expressions, and the same in every process
    low: int
    high: int
    depth: int  # greater than that of everything this is defined by
    variables: frozenset[Variable]

    def __hash__(self) -> int:
        if _is_traced_user(sys._getframe(1)):  # it would not find the integer that it turns out to be
            raise TraceError(f"the run-time size {self} cannot be looked up in a set or a dict; compare it with ==")
        return hash(self.key)

    __add__, __radd__ = _operators(lambda a, b: _add(a, b), operator.add)
    __sub__, __rsub__ = _operators(lambda a, b: a + -b, operator.sub)
    __mul__, __rmul__ = _operators(lambda a, b: _multiply(a, b), operator.mul)
    __floordiv__, __rfloordiv__ = _operators(lambda a, b: _divide(a, b), operator.floordiv, divides=True)
    __mod__, __rmod__ = _operators(lambda a, b: a - a // b * b, operator.mod, divides=True)
    __truediv__, __rtruediv__ = _operators(lambda a, b: int(a) / int(b), operator.truediv)
    __pow__, __rpow__ = _operators(lambda a, b: _power(a, b), operator.pow)
    __le__, __ge__ = _operators(lambda a, b: _compare(a, "<=", b), operator.le)
    __lt__, __gt__ = _operators(lambda a, b: _compare(a + 1, "<=", b), operator.lt)
    __eq__ = _operators(lambda a, b: _compare(a, "==", b), operator.eq)[0]  # type: ignore[assignment]
    __ne__ = _operators(lambda a, b: _compare(a, "!=", b), operator.ne)[0]  # type: ignore[assignment]

    def __neg__(self) -> Size:
        return self * -1

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        if isinstance(value := resolve(self), int):
            return value
        raise TraceError(
            f"the size {self} is known only at run time, but a Python number is needed here; "
            "fix the size in its Spec, or compute with mt.tensor(size)"
        )


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple[Symbolic, ...]
Term: TypeAlias = tuple[Monomial, int]


class Variable(Symbolic):
    """A named integer from `low` to `last`, inclusive."""

    __slots__ = ("last", "name")

    def __init__(self, name: str, low: int, last: Size) -> None:
        self.name, self.last = name, last
        self.key = f"{type(self).__name__}{name!r}[{low}:{key(last)}]"
        self.low, self.high, self.depth = low, max(low, bounds(last)[1]), _depth(last) + 1
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.low, self.last)


@final
class Dim(Variable):
    """A size that is given at run time. One name is one size."""

    __slots__ = ()

    def __init__(self, name: str, min: int = 0, max: int = LARGEST_SIZE) -> None:
        if not 0 <= min <= max <= LARGEST_SIZE:
            raise ShapeError(f"Dim {name!r} needs 0 <= min <= max <= 2**48, but min is {min} and max is {max}")
        super().__init__(name, int(min), int(max))


@final
class Floor(Symbolic):
    """`left // right`, where `right` is not negative. A `right` of 0 counts as 1."""

    __slots__ = ("left", "right")
    __match_args__ = ("left", "right")

    def __init__(self, left: Size, right: Size) -> None:
        self.left, self.right, self.key = left, right, f"({key(left)})//({key(right)})"
        corners = [a // max(b, 1) for a in bounds(left) for b in bounds(right)]
        self.low, self.high = min(corners), max(corners)
        self.depth, self.variables = max(_depth(left), _depth(right)) + 1, variables(left, right)

    def __repr__(self) -> str:
        left, right = (f"({x})" if isinstance(x, Polynomial) else f"{x}" for x in (self.left, self.right))
        return f"({left} // {right})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Floor, (self.left, self.right)


@final
class Extreme(Symbolic):
    """The least or the greatest of two sizes."""

    __slots__ = ("left", "right", "which")
    __match_args__ = ("which", "left", "right")

    def __init__(self, which: Literal["min", "max"], left: Size, right: Size) -> None:
        self.which, self.left, self.right, self.key = which, left, right, f"{which}({key(left)},{key(right)})"
        self.low, self.high = map(min if which == "min" else max, bounds(left), bounds(right))
        self.depth, self.variables = max(_depth(left), _depth(right)) + 1, variables(left, right)

    def __repr__(self) -> str:
        return f"{self.which}({self.left}, {self.right})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Extreme, (self.which, self.left, self.right)


@final
class Polynomial(Symbolic):
    """A sum of products of the other kinds, its atoms. The leading term comes first."""

    __slots__ = ("terms",)
    __match_args__ = ("terms",)

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self.key = "+".join(["*".join([str(c), *[atom.key for atom in m]]) for m, c in terms])
        self.low = self.high = 0
        for monomial, coefficient in terms:
            low = high = coefficient
            for atom in monomial:
                corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
                low, high = min(corners), max(corners)
            self.low, self.high = self.low + low, self.high + high
        atoms = [atom for monomial, _ in terms for atom in monomial]
        self.depth, self.variables = max(atom.depth for atom in atoms), variables(*atoms)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            factors = [abs(coefficient)] * (abs(coefficient) != 1 or not monomial) + list(monomial)
            text += (" - " if coefficient < 0 else " + ") + "*".join(map(str, factors))
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __reduce__(self) -> tuple[Any, ...]:
        return Polynomial, (self.terms,)


def _depth(size: Size) -> int:
    return size.depth if isinstance(size, Symbolic) else 0


def key(size: Size) -> str:
    return size.key if isinstance(size, Symbolic) else str(size)


def bounds(size: Size) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Symbolic) else (size, size)


def variables(*sizes: Size) -> frozenset[Variable]:
    return frozenset[Variable]().union(*[size.variables for size in sizes if isinstance(size, Symbolic)])


def terms(size: Size) -> tuple[Term, ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((size,), 1),) if isinstance(size, Symbolic) else (((), int(size)),)


def same(a: Size | Shape, b: Size | Shape) -> bool:
    """Whether two sizes or shapes are one expression."""
    if isinstance(a, tuple) or isinstance(b, tuple):
        return isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b) and all(map(same, a, b))
    return key(a) == key(b)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def _monomial(atoms: Iterable[Symbolic]) -> Monomial:
    return tuple(sorted(atoms, key=key))


def _sum(*groups: Iterable[Term]) -> Size:
    total: dict[tuple[str, ...], Term] = {}
    for group in groups:
        for monomial, coefficient in group:
            name = tuple([atom.key for atom in monomial])
            total[name] = (monomial, coefficient + total[name][1] if name in total else coefficient)
    kept = [total[name] for name in sorted(total, key=lambda name: (-len(name), name)) if total[name][1]]
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Polynomial(tuple(kept))


@lru_cache(maxsize=1 << 14)
def _plus(a: Size, b: Size) -> Size:
    return _sum(terms(a), terms(b))


@lru_cache(maxsize=1 << 14)
def _times(a: Size, b: Size) -> Size:
    return _sum((_monomial(m + n), c * d) for m, c in terms(a) for n, d in terms(b))


def _add(a: Size, b: Size) -> Size:
    return a if type(b) is int and b == 0 else b if type(a) is int and a == 0 else _plus(a, b)


def _multiply(a: Size, b: Size) -> Size:
    return a if type(b) is int and b == 1 else b if type(a) is int and a == 1 else _times(a, b)


def _divide(a: Size, b: Size) -> Size:
    if same(b, 0):
        raise ZeroDivisionError(f"cannot divide the size {a} by 0")
    return _floor(-a, -b) if isinstance(b, int) and b < 0 else _floor(a, b)


def _power(base: Size, exponent: Size) -> Any:
    return product([base] * int(exponent)) if int(exponent) >= 0 else int(base) ** int(exponent)


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    """`monomial / factor`, if that is a monomial."""
    left = list(monomial)
    for atom in factor:
        names = [other.key for other in left]
        if atom.key not in names:
            return None
        del left[names.index(atom.key)]
    return tuple(left)


def _long_division(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `size == q * divisor + r`, where the divisor's leading term divides no term of `r`."""
    lead, scale = terms(divisor)[0]
    quotient: Size = 0
    while True:
        parts = [(_without(m, lead), c // scale) for m, c in terms(size) if c and c % scale == 0]
        step = _sum((m, c) for m, c in parts if m is not None)
        if same(step, 0):
            return quotient, size
        quotient, size = quotient + step, size - step * divisor


def linear(size: Size, atom: Symbolic) -> tuple[Size, Size] | None:
    """`(slope, rest)` with `size == slope * atom + rest`, if neither of them depends on the atom."""
    slope, rest = _long_division(size, atom)
    return None if atom in variables(slope, rest) else (slope, rest)


@lru_cache(maxsize=1 << 14)
def _floor(size: Size, divisor: Size) -> Size:
    if not at_most(0, divisor):
        raise TraceError(f"cannot divide by the size {divisor}, which may be negative; bound it with mt.Dim(min=...)")
    whole, rest = _long_division(size, divisor)
    if at_most(0, rest) and (same(rest, 0) or at_most(rest + 1, divisor)):
        return whole
    if isinstance(divisor, int) and bounds(rest)[0] // divisor == bounds(rest)[1] // divisor:
        return whole + bounds(rest)[0] // divisor
    if isinstance(rest, Floor):  # (a // b) // c == a // (b * c)
        return whole + rest.left // (rest.right * divisor)
    monomials, coefficients = zip(*terms(divisor), strict=True)
    for monomial, coefficient in terms(rest):  # (g*a + b) // (g*c) == a // c  where 0 <= b < g
        common = math.gcd(coefficient, *coefficients) * product(_monomial(set(monomial).intersection(*monomials)))
        if monomial and not same(common, 1):
            high, low = _long_division(rest, common)
            if at_most(0, low) and (same(low, 0) or at_most(low + 1, common)):
                return whole + high // _long_division(divisor, common)[0]
    return whole + Floor(rest, divisor)


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else Extreme("min", *sorted((a, b), key=key))


def maximum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return b
    match terms(a):  # max(max(x, y) + c, b) == max(x + c, b)  where y + c <= b, so slices of slices do not nest
        case (((Extreme("max", x, y),), 1), ((), c)):
            for kept, dropped in ((x, y), (y, x)):
                if at_most(dropped + c, b):
                    return maximum(kept + c, b)
    return a if at_most(b, a) else unproved_maximum(a, b)


def unproved_maximum(a: Size, b: Size) -> Size:
    """As `maximum`, for sizes of which the caller knows that neither can be proved the larger."""
    return Extreme("max", *sorted((a, b), key=key))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved for every value of the variables."""
    return bounds(a)[1] <= bounds(b)[0] or _never_negative(b - a, _PROOF_DEPTH)


@lru_cache(maxsize=1 << 14)
def _never_negative(size: Size, depth: int) -> bool:
    """Replace the outermost atom by the bound that makes the size least, until intervals decide."""
    low, high = bounds(size)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0

    def holds(smaller: Size) -> bool:
        return _never_negative(smaller, depth - 1)

    atom = max((atom for monomial, _ in terms(size) for atom in monomial), key=lambda atom: (atom.depth, atom.key))
    slope, rest = _long_division(size, atom)
    rising = holds(slope)
    if not rising and not holds(-slope):
        return False
    match atom:
        case Variable() if not rising:
            return holds(slope * atom.last + rest)
        case Extreme(which, left, right):
            needed = all if (which == "min") == rising else any
            if needed(holds(slope * side + rest) for side in (left, right)):
                return True
        case Floor(left, right) if bounds(right)[0] > 0:  # left - right < right * atom <= left
            if holds(slope * (left - right + 1 if rising else left) + right * rest + right - 1):
                return True
    return holds(slope * (atom.low if rising else atom.high) + rest)


def substitute(size: Size, values: Mapping[Variable, Size]) -> Size:
    """The size with some variables replaced, simplified."""
    if not isinstance(size, Symbolic) or size.variables.isdisjoint(values):
        return size
    match size:
        case Floor(left, right):
            divisor = substitute(right, values)  # a solved size may be negative where its guard fails
            usable = at_most(0, divisor) and not same(divisor, 0)
            return substitute(left, values) // (divisor if usable else maximum(divisor, 1))
        case Extreme(which, left, right):
            return (minimum if which == "min" else maximum)(substitute(left, values), substitute(right, values))
        case Polynomial(parts):
            return _sum(*[terms(product([c, *[substitute(atom, values) for atom in m]])) for m, c in parts])
    assert isinstance(size, Variable)
    return values[size]


@dataclass(frozen=True, eq=False)
class Condition:
    """A comparison of sizes that their bounds do not decide."""

    left: Size
    relation: Literal["==", "!=", "<="]
    right: Size

    def __repr__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    def under(self, change: Callable[[Size], Size]) -> bool | Condition:
        return _compare(change(self.left), self.relation, change(self.right))

    def __bool__(self) -> bool:
        known = KNOWLEDGE.get()
        if known is not None and isinstance(answer := known.decide(self), bool):
            return answer
        raise TraceError(
            f"cannot branch on {self}: that is known only at run time; "
            "fix the size in its Spec, or bound it with mt.Dim(name, min=..., max=...)"
        )


def _compare(left: Size, relation: Literal["==", "!=", "<="], right: Size) -> bool | Condition:
    if same(left, right):
        return relation != "!="
    if relation == "<=":
        return at_most(left, right) or (not at_most(right + 1, left) and Condition(left, relation, right))
    if at_most(left + 1, right) or at_most(right + 1, left):
        return relation == "!="
    return relation == "==" if at_most(left, right) and at_most(right, left) else Condition(left, relation, right)


class Knowledge(Protocol):
    """What the trace in progress has learnt about its sizes."""

    def resolve(self, size: Size) -> Size: ...
    def decide(self, condition: Condition) -> bool | Condition: ...
    def assume(self, condition: Condition, reason: str) -> bool: ...


KNOWLEDGE: ContextVar[Knowledge | None] = ContextVar("knowledge", default=None)


def resolve(size: Size) -> Size:
    known = KNOWLEDGE.get() if isinstance(size, Symbolic) else None
    return size if known is None else known.resolve(size)
