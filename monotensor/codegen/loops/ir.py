"""Loop IR: structured statements over scalar and vector values. It addresses a buffer and an index, never a pointer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Literal, TypeAlias

from monotensor.tensors.dtypes import DType
from monotensor.tensors.symbolic import Size, Variable

# Integer `add`, `subtract` and `multiply` wrap. `quotient` and `modulo` round toward zero, and trap where C would.
# Shifts by the width or more, and `convert` of a float that does not fit, give any value. `scale(x, n)` is x * 2**n.
# `lookup(index, table)` picks, by the low bits of each index, a lane of the same machine register of a float32 table.
# Those two need `Target.has_scale`, and a vector of 1, 2, 4, ... whole registers.
# `dot(sums, a, b)` adds to each lane the products of as many neighbours as its bytes hold, as `Target` says it can.
# `regroup` reads a vector's bytes as lanes of another width.
# `bits` packs a mask into a uint64, the first lane lowest. `trailing_zeros` of 0 is the width.
# On a GPU, `thread` is the number of a thread in its workgroup, and `exchange(x, n)` is the `x` of the thread whose
# number differs in the bits of n, which is less than `subgroup_size`. `rough_exp2` is the device's own.
Operation: TypeAlias = Literal[
    "add", "subtract", "multiply", "divide", "quotient", "modulo", "fma", "negative", "abs", "sqrt", "scale",
    "floor", "ceil", "trunc", "round", "and", "or", "xor", "shift_left", "shift_right",
    "equal", "not_equal", "less", "less_equal", "select", "convert", "bitcast", "splat", "any", "lookup",
    "dot", "regroup", "bits", "trailing_zeros", "thread", "subgroup_size", "exchange", "rough_exp2",
]  # fmt: skip
_ACROSS_LANES = ("splat", "any", "bits", "exchange", "dot", "regroup")
COMPARISONS = ("equal", "not_equal", "less", "less_equal")


@dataclass(frozen=True, eq=False, repr=False)
class Register:
    """A value that is assigned once: a scalar, or a vector if it has more than one lane."""

    number: int
    dtype: DType
    lanes: int

    def __repr__(self) -> str:
        return f"v{self.number}"

    @property
    def type(self) -> str:
        return f"{self.dtype}x{self.lanes}" if self.lanes > 1 else f"{self.dtype}"


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """Elements in memory. One with a `length` is the procedure's own: scratch, or a table if it has `contents`."""

    name: str
    dtype: DType
    length: int | None = None
    contents: tuple[float, ...] | None = None
    shared: bool = False  # by the threads of a workgroup

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Constant:
    result: Register
    values: tuple[float, ...]  # one for each lane, or one for all


@dataclass(frozen=True, slots=True)
class Compute:
    result: Register
    operation: Operation
    operands: tuple[Register, ...]


@dataclass(frozen=True, slots=True)
class Shuffle:
    """Picks lanes from two vectors laid end to end."""

    result: Register
    operands: tuple[Register, Register]
    picks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Load:
    """Reads consecutive elements, or one for each lane of a vector offset. Masked lanes touch nothing and give 0."""

    result: Register
    buffer: Buffer
    offset: Register
    mask: Register | None
    aligned: bool = False  # on a GPU: whether the offset counts whole vectors, not elements


@dataclass(frozen=True, slots=True)
class Store:
    buffer: Buffer
    offset: Register
    value: Register
    mask: Register | None
    aligned: bool = False


@dataclass(frozen=True, slots=True)
class Prefetch:
    """A hint that an element will be needed. The offset may lie outside the buffer."""

    buffer: Buffer
    offset: Register
    near: bool = False  # into the first-level cache, not the second


@dataclass(frozen=True, slots=True)
class Fail:
    """Makes the procedure return a status when it ends."""

    status: int


@dataclass(frozen=True, slots=True)
class Call:
    """Runs the function `name`, which `code` defines in the renderer's language. It writes buffer 0, and may fail."""

    name: str
    code: str = field(repr=False)
    buffers: tuple[Buffer, ...]
    numbers: tuple[Register, ...]


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for every thread of the workgroup, and makes what each has written to shared memory visible."""


@dataclass(frozen=True, slots=True)
class Loop:
    result: Register  # the counter
    start: Register
    stop: Register
    body: tuple[Statement, ...]
    most: int | None = None  # steps, if that is known


@dataclass(frozen=True, slots=True)
class If:
    condition: Register
    body: tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class While:
    """Runs `test`, which assigns `condition`, and then `body`, for as long as the condition holds."""

    test: tuple[Statement, ...]
    condition: Register
    body: tuple[Statement, ...]


Statement: TypeAlias = (
    Constant | Compute | Shuffle | Load | Store | Prefetch | Fail | Call | Barrier | Loop | If | While
)


@dataclass(frozen=True, eq=False, repr=False)
class Procedure:
    """A kernel. It is cut into `tasks` that are independent of each other, and runs those from `first` to `stop`."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[tuple[Variable, Register], ...]
    first: Register
    stop: Register
    locals: tuple[Buffer, ...]
    body: tuple[Statement, ...]
    tasks: Size

    def __repr__(self) -> str:
        buffers = [f"{buffer}: {buffer.dtype}[]" for buffer in self.buffers]
        sizes = [f"{register}={size!r}" for size, register in self.sizes]
        head = f"procedure({', '.join(buffers + sizes)}), tasks {self.first}..{self.stop} of {self.tasks}:"
        scratch = [f"  {buffer}: {buffer.dtype}[{buffer.length}]" for buffer in self.locals]
        return "\n".join([head, *scratch, *_lines(self.body, "  ")])


def _lines(body: tuple[Statement, ...], indent: str) -> Iterator[str]:
    for statement in body:
        match statement:
            case Loop(counter, start, stop, inner):
                yield f"{indent}for {counter} in {start}..{stop}:"
                yield from _lines(inner, indent + "  ")
            case If(condition, inner):
                yield f"{indent}if {condition}:"
                yield from _lines(inner, indent + "  ")
            case While(test, condition, inner):
                yield f"{indent}repeat:"
                yield from _lines(test, indent + "  ")
                yield f"{indent}  stop unless {condition}"
                yield from _lines(inner, indent + "  ")
            case Compute(result, operation, operands):
                yield f"{indent}{result}: {result.type} = {operation}({', '.join(map(str, operands))})"
            case _:
                parts = {x.name: getattr(statement, x.name) for x in fields(statement) if x.repr}
                value = parts.pop("result", None)
                assigned = "" if value is None else f"{value}: {value.type} = "
                shown = ", ".join(str(part) for part in parts.values() if part is not None and part is not False)
                yield f"{indent}{assigned}{type(statement).__name__.lower()}({shown})"


def verify(procedure: Procedure) -> None:
    """Assert that every register is assigned before its use and in scope, and that the types of operands agree."""

    def check(body: tuple[Statement, ...], visible: set[object]) -> None:
        for statement in body:
            if isinstance(statement, While):
                check((*statement.test, If(statement.condition, statement.body)), set(visible))
                continue
            for name in (x.name for x in fields(statement) if x.name not in ("result", "body")):
                part = getattr(statement, name)
                for used in part if isinstance(part, tuple) else (part,):
                    assert not isinstance(used, Register | Buffer) or used in visible, f"{used} is not in scope"
            match statement:
                case Compute(result, operation, operands) if operation not in _ACROSS_LANES:
                    assert all(x.lanes == result.lanes for x in operands), f"lanes differ in {statement}"
                    alike = operands[1:] if operation in ("select", "lookup") else operands
                    alike += () if operation in (*COMPARISONS, "convert", "bitcast") else (result,)
                    assert len({x.dtype for x in alike}) == 1, f"dtypes differ in {statement}"
                case Load(value, buffer, offset, mask) | Store(buffer, offset, value, mask):
                    assert value.dtype == buffer.dtype, f"dtypes differ in {statement}"
                    assert offset.lanes in (1, value.lanes) and (mask is None or mask.lanes == value.lanes)
                case Loop(counter, _, _, inner):
                    check(inner, {*visible, counter})
                case If(_, inner):
                    check(inner, set(visible))
            if isinstance(statement, Constant | Compute | Shuffle | Load):
                visible.add(statement.result)

    given = (*procedure.buffers, *procedure.locals, procedure.first, procedure.stop, *dict(procedure.sizes).values())
    check(procedure.body, set(given))
