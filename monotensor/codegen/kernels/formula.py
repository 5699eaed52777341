"""What a kernel computes for one element: an expression whose leaves read buffers at offsets in the kernel's axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from monotensor.codegen.kernels.views import Axis
from monotensor.tensors.dtypes import DType
from monotensor.tensors.ops import Reduction
from monotensor.tensors.symbolic import Size, Variable, substitute, variables


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: DType
    parts: tuple[Expr, ...] = field(default=(), kw_only=True)

    @cached_property
    def axes(self) -> frozenset[Variable]:
        """The variables that the value depends on."""
        own = variables(self.offset) if isinstance(self, Located) else frozenset()
        found = own.union(*[part.axes for part in self.parts])
        return found - {self.along} if isinstance(self, Fold) else found


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    value: float


@dataclass(frozen=True, eq=False)
class Located(Expr):
    """A leaf with an integer expression. Its parts are the lookups whose variables occur in that."""

    offset: Size


@dataclass(frozen=True, eq=False)
class Position(Located):
    """The offset itself."""


@dataclass(frozen=True, eq=False)
class Element(Located):
    """The element at the offset in the kernel's buffer number `buffer`."""

    buffer: int


@dataclass(frozen=True, eq=False)
class Write(Located):
    """Its one part, which is a further result of the kernel: it goes to the offset in buffer number `buffer`."""

    buffer: int


@dataclass(frozen=True, eq=False)
class Lookup(Expr):
    """An index from data, its one part. It is checked, and becomes `variable`."""

    variable: Axis
    wraps: bool  # whether a negative one counts from the end


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """An elementwise operation on the parts."""

    name: str


@dataclass(frozen=True, eq=False)
class Fold(Expr):
    """A reduction of the one part along an axis."""

    op: Reduction[...]
    along: Axis


@dataclass(frozen=True, eq=False)
class Result(Expr):
    """What the kernel's product or attention has computed: the start of its epilogue."""


def walk(*roots: Expr, stop: Callable[[Expr], bool] = lambda expr: False) -> list[Expr]:
    """Every subexpression once, each after its parts. Those inside an expression for which `stop` holds are skipped."""
    seen: dict[Expr, None] = {}
    for root in roots:
        _visit(root, stop, seen)
    return list(seen)


def _visit(expr: Expr, stop: Callable[[Expr], bool], seen: dict[Expr, None]) -> None:
    # As a closure it would refer to itself, and hold the weights behind `seen` until a collection.
    if expr not in seen:
        for part in () if stop(expr) else expr.parts:
            _visit(part, stop, seen)
        seen[expr] = None


def offsets(*roots: Expr) -> list[Size]:
    return [expr.offset for expr in walk(*roots) if isinstance(expr, Located)]


def bundled(exprs: Sequence[Expr]) -> Expr:
    """One expression that has the value of the first, and computes them all."""
    return Apply(exprs[0].dtype, "first", parts=tuple(exprs))


def rebuilt(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The formula with each subexpression changed, after its parts."""
    new: dict[Expr, Expr] = {}
    for expr in walk(root):
        parts = tuple([new[part] for part in expr.parts])
        new[expr] = change(expr if parts == expr.parts else replace(expr, parts=parts))
    return new[root]


def substituted(root: Expr, values: Mapping[Variable, Size]) -> Expr:
    return rebuilt(root, lambda x: replace(x, offset=substitute(x.offset, values)) if isinstance(x, Located) else x)


_CYCLES = dict.fromkeys(("divide", "sqrt"), 6) | dict.fromkeys(("floor_divide", "remainder", "pow", "threefry"), 40)
_SIMPLE = {
    "astype", "bitcast", "where", "add", "subtract", "multiply", "negative", "abs", "sign", "maximum", "minimum",
    "equal", "not_equal", "less", "less_equal", "floor", "ceil", "trunc", "round", "first",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift",
    "int4_of", "int8_of", "float16_of", "bfloat16_of",
}  # fmt: skip


def cycles(name: str) -> int:
    """Roughly what one vector of an elementwise operation costs."""
    return 1 if name in _SIMPLE else _CYCLES.get(name, 14)


def cost(exprs: Iterable[Expr]) -> int:
    """Roughly the cycles that these expressions take for one vector, without their parts."""
    return sum(cycles(expr.name) if isinstance(expr, Apply) else isinstance(expr, Element | Write) for expr in exprs)


def describe(named: Mapping[str, Expr], show: Callable[[Size], str]) -> list[str]:
    """One line for each subexpression, and one for each name."""
    names: dict[Expr, str] = {}
    lines = []
    for expr in walk(*named.values()):
        parts = ", ".join(names[part] for part in expr.parts)
        match expr:
            case Literal(_, value):
                text = repr(value)
            case Element(_, offset, buffer):
                text = f"b{buffer}[{show(offset)}]"
            case Write(_, offset, buffer):
                text = f"b{buffer}[{show(offset)}] = {parts}"
            case Position(_, offset):
                text = show(offset)
            case Lookup(_, variable, wraps):
                text = f"{variable} = {'wrapped' if wraps else 'checked'}({parts}, {show(variable.extent)})"
            case Apply(_, name):
                text = f"{name}({parts})"
            case Fold(_, op, along):
                text = f"{op}({parts} for {along})"
            case _:
                text = "result"
        names[expr] = f"e{len(names)}"
        lines.append(f"{names[expr]}: {expr.dtype} = {text}")
    return lines + [f"{name} = {names[expr]}" for name, expr in named.items()]
