"""Writes loop IR with operators and `with` blocks, so that a schedule reads like the loops that it emits."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from monotensor.codegen.loops import ir
from monotensor.codegen.loops.ir import Buffer, Operation, Register
from monotensor.codegen.target import LARGEST_NARROW_SIZE, Target
from monotensor.tensors.dtypes import DType, Float, bool_, int32, int64, is_half, kind_of, uint16, uint64, unsigned_like
from monotensor.tensors.symbolic import Dim, Extreme, Floor, Polynomial, Size, Symbolic, Term, Variable, at_most, bounds


def _operators(operation: Operation) -> tuple[Callable[[Value, Number], Value], Callable[[Value, Number], Value]]:
    return lambda a, b: a.k.compute(operation, a, b), lambda a, b: a.k.compute(operation, b, a)


@dataclass(frozen=True, eq=False, repr=False)
class Value(Register):
    """A register with operators. Numbers take its dtype, and scalars are spread over the lanes of a vector."""

    k: Builder

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shift_left")
    __rshift__, __rrshift__ = _operators("shift_right")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    equals, _ = _operators("equal")
    differs, _ = _operators("not_equal")

    def __neg__(self) -> Value:
        return self.k.compute("negative", self)

    def __abs__(self) -> Value:
        return self.k.compute("abs", self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a loop IR value has no truth while it is being built; use `select` or `when`")

    def convert(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.k.compute("convert", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.k.compute("bitcast", self, dtype=dtype)


Number: TypeAlias = Value | float


class Cell:
    """A value that can be assigned again, such as an accumulator."""

    def __init__(self, first: Value) -> None:
        self._k, self._lanes = first.k, first.lanes
        self._buffer = first.k.scratch(first.dtype, first.lanes)
        self.value = first

    @property
    def value(self) -> Value:
        return self._k.load(self._buffer, 0, self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._k.store(self._buffer, 0, self._k.splat(value, self._lanes))


def _reach(size: Size) -> int:
    """A bound on the magnitude of a size, where indices have 32 bits."""
    match size:
        case Polynomial(terms):
            return sum(abs(coefficient) * math.prod(map(_reach, atoms)) for atoms, coefficient in terms)
        case Floor(left, right):
            return _reach(left) // max(bounds(right)[0], 1) + 1
        case Extreme(which, left, right):
            return (min if which == "min" and size.low >= 0 else max)(_reach(left), _reach(right))
        case Variable():
            return min(size.high, LARGEST_NARROW_SIZE * (1 if isinstance(size, Dim) else 2))
    return abs(int(size))


class Builder:
    """Builds one procedure. Offsets and counts are symbolic sizes, whose variables are loop counters and `Dim`s."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._numbers = itertools.count()
        self._body: list[ir.Statement] = []
        self._known: ChainMap[object, Value] = ChainMap()  # pure values in scope, by how they were made
        self._variables: dict[Variable, Value] = {}
        self._buffers: list[Buffer] = []
        self._locals: list[Buffer] = []
        self._first, self._stop = self._new(target.index_dtype), self._new(target.index_dtype)
        self._tasks: Size = 1

    def finish(self) -> ir.Procedure:
        sizes = tuple((size, value) for size, value in self._variables.items() if isinstance(size, Dim))
        buffers, own = tuple(self._buffers), tuple(self._locals)
        return ir.Procedure(buffers, sizes, self._first, self._stop, own, tuple(self._body), self._tasks)

    # Values

    def _new(self, dtype: DType, lanes: int = 1) -> Value:
        return Value(next(self._numbers), dtype, lanes, self)

    def _pure(self, key: object, dtype: DType, lanes: int, make: Callable[[Value], ir.Statement]) -> Value:
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = self._new(dtype, lanes)
            self._body.append(make(known))
        return known

    def constant(self, value: float | Sequence[float], dtype: DType, lanes: int = 1) -> Value:
        values = tuple(value) if isinstance(value, Sequence) else (value,)
        lanes = max(lanes, len(values))
        if is_half(dtype):  # which a register holds as bits
            with np.errstate(over="ignore"):
                return self.constant(np.array(values, dtype).view(uint16).tolist(), uint16, lanes).bitcast(dtype)
        return self._pure((repr(values), dtype, lanes), dtype, lanes, lambda result: ir.Constant(result, values))

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1
        return self._pure((x, lanes), x.dtype, lanes, lambda result: ir.Compute(result, "splat", (x,)))

    def compute(self, operation: Operation, *operands: Number, dtype: DType | None = None) -> Value:
        values = [x for x in operands if isinstance(x, Value)]
        lanes, like = max(x.lanes for x in values), values[-1].dtype
        given = tuple(self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, like, lanes) for x in operands)
        made = dtype if dtype is not None else bool_ if operation in ir.COMPARISONS else like
        return self._pure((operation, given, made), made, lanes, lambda result: ir.Compute(result, operation, given))

    def select(self, condition: Value, a: Number, b: Number) -> Value:
        """`a` where the condition holds, else `b`. One of the two must be a value."""
        assert isinstance(a, Value) or isinstance(b, Value)
        return self.compute("select", condition, a, b)

    def lesser(self, a: Number, b: Number) -> Value:
        """`a if a < b else b`: one instruction, which gives `b` if either is NaN."""
        return self.select(self.compute("less", a, b), a, b)

    def greater(self, a: Number, b: Number) -> Value:
        """`a if a > b else b`: one instruction, which gives `b` if either is NaN."""
        return self.select(self.compute("less", b, a), a, b)

    def mul_add(self, a: Value, b: Number, c: Number) -> Value:
        """`a * b + c`, rounded once where the target can."""
        if (self.target.fuses(a.dtype) or self.target.is_gpu) and kind_of(a.dtype) is Float:
            return self.compute("fma", a, b, c)
        return a * b + c

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return self._pure((sums, a, b), sums.dtype, sums.lanes, lambda result: ir.Compute(result, "dot", (sums, a, b)))

    def regrouped(self, x: Value, dtype: DType) -> Value:
        lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
        return self._pure(("regroup", x, dtype), dtype, lanes, lambda result: ir.Compute(result, "regroup", (x,)))

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        order = tuple(picks)
        return self._pure((a, b, order), a.dtype, len(order), lambda result: ir.Shuffle(result, (a, b), order))

    def fold(self, x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combine the halves of a vector until it has this many lanes."""
        while x.lanes > lanes:
            half = x.lanes // 2
            x = combine(self.shuffle(x, x, range(half)), self.shuffle(x, x, range(half, x.lanes)))
        return x

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self._pure(("any", mask), bool_, 1, lambda result: ir.Compute(result, "any", (mask,)))

    def bits(self, mask: Value) -> Value:
        return self._pure(("bits", mask), uint64, 1, lambda result: ir.Compute(result, "bits", (mask,)))

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square of vectors. Zipping row i with row i + n/2, log2(n) times over, transposes it."""
        n = len(rows)
        zips = [[start + lane // 2 + lane % 2 * n for lane in range(n)] for start in (0, n // 2)]
        for _ in range(n.bit_length() - 1):
            rows = [self.shuffle(rows[i], rows[i + n // 2], picks) for i in range(n // 2) for picks in zips]
        return list(rows)

    # Sizes

    def bind(self, value: Value, count: Size) -> Variable:
        """A variable that stands for an integer value, which the caller knows to lie in `range(count)`."""
        variable = Variable(f"i{next(self._numbers)}", 0, count - 1)
        self._variables[variable] = value.convert(self.target.index_dtype)
        return variable

    def size(self, size: Size, dtype: DType | None = None) -> Value:
        """The value of a size. In a float dtype it is an estimate that cannot overflow."""
        dtype = self.target.index_dtype if dtype is None else dtype
        if not isinstance(size, Symbolic):
            return self.constant(size, dtype)
        known = self._known.get((size.key, dtype))
        if known is None:
            known = self._known[size.key, dtype] = self._evaluate(size, dtype)
        return known

    def _needs_64_bits(self, size: Floor | Extreme, dtype: DType) -> bool:
        """Sums and products may wrap on their way to a result that fits, but what is divided or compared may not."""
        narrow = dtype == self.target.index_dtype == int32 and not self.target.is_gpu
        return narrow and max(_reach(size.left), _reach(size.right)) >= 2**31

    def _evaluate(self, size: Symbolic, dtype: DType) -> Value:
        match size:
            case Floor() | Extreme() if self._needs_64_bits(size, dtype):
                return self.size(size, int64).convert(dtype)
            case Polynomial(terms):
                return reduce(Value.__add__, [self._term(term, dtype) for term in sorted(terms, key=self._age)])
            case Extreme(which, left, right):
                return (self.lesser if which == "min" else self.greater)(*(self.size(x, dtype) for x in (left, right)))
            case Floor(left, right):
                a, b = self.size(left, dtype), self.size(right, dtype)
                b = b if bounds(right)[0] > 0 else self.greater(b, 1)
                if kind_of(dtype) is Float:
                    return a / b
                if not at_most(0, left):
                    return self.compute("quotient", self.select(a < 0, a - b + 1, a), b)
                unsigned = unsigned_like(dtype)
                return self.compute("quotient", a.bitcast(unsigned), b.bitcast(unsigned)).bitcast(dtype)
        assert isinstance(size, Variable)
        if isinstance(size, Dim) and size not in self._variables:
            self._variables[size] = self._new(self.target.index_dtype)
        return self._variables[size].convert(dtype)

    def _age(self, term: Term) -> float:
        """Outer loops' terms are added first, so that their sum can be hoisted; the constant last, into an address."""
        inside = [variable for atom in term[0] for variable in atom.variables if not isinstance(variable, Dim)]
        return max((self._variables[variable].number for variable in inside), default=0) if term[0] else float("inf")

    def _term(self, term: Term, dtype: DType) -> Value:
        factors: list[Size] = [term[1]] if term[1] != 1 or not term[0] else []
        factors += sorted(term[0], key=lambda atom: self._age(((atom,), 1)))
        return reduce(Value.__mul__, [self.size(factor, dtype) for factor in factors])

    def first_lanes(self, count: Size, lanes: int) -> Value | None:
        """The mask of the first `count` lanes, or None if that is all of them."""
        if at_most(lanes, count):
            return None
        if isinstance(count, int):
            return self.constant([lane < count for lane in range(lanes)], bool_)
        limit = self.greater(self.lesser(self.size(count), lanes), 0)
        return self.constant(range(lanes), int32) < limit.convert(int32)

    # Memory

    def buffer(self, dtype: DType) -> Buffer:
        """The procedure's next parameter."""
        self._buffers.append(Buffer(f"b{len(self._buffers)}", dtype))
        return self._buffers[-1]

    def scratch(self, dtype: DType, length: int) -> Buffer:
        """Memory on the stack of the thread that runs the task."""
        self._locals.append(Buffer(f"s{len(self._locals)}", dtype, length))
        return self._locals[-1]

    def table(self, dtype: DType, contents: Sequence[float]) -> Buffer:
        self._locals.append(Buffer(f"t{len(self._locals)}", dtype, len(contents), tuple(contents)))
        return self._locals[-1]

    def _offset(self, offset: Size | Value) -> Value:
        if not isinstance(offset, Value):
            return self.size(offset)
        return offset if offset.dtype == int32 and offset.lanes > 1 else offset.convert(self.target.index_dtype)

    def load(self, buffer: Buffer, offset: Size | Value, lanes: int = 1, mask: Value | None = None) -> Value:
        at = self._offset(offset)
        result = self._new(buffer.dtype, max(lanes, at.lanes))
        self._body.append(ir.Load(result, buffer, at, mask))
        return result

    def store(self, buffer: Buffer, offset: Size | Value, value: Value, mask: Value | None = None) -> None:
        self._body.append(ir.Store(buffer, self._offset(offset), value, mask))

    def prefetch(self, buffer: Buffer, offset: Size, near: bool = False) -> None:
        self._body.append(ir.Prefetch(buffer, self._offset(offset), near))

    def fail(self, status: int) -> None:
        self._body.append(ir.Fail(status))

    def call(self, name: str, code: str, buffers: Sequence[Buffer], numbers: Sequence[Size]) -> None:
        self._body.append(ir.Call(name, code, tuple(buffers), tuple(map(self.size, numbers))))

    # Control flow

    @contextmanager
    def _block(self, close: Callable[[tuple[ir.Statement, ...]], ir.Statement]) -> Iterator[None]:
        outer, self._body, self._known = self._body, [], self._known.new_child()
        yield
        outer.append(close(tuple(self._body)))
        self._body, self._known = outer, self._known.parents

    @contextmanager
    def _counted(self, start: Value, stop: Value, count: Size) -> Iterator[Variable]:
        counter = self._new(self.target.index_dtype)
        with self._block(lambda body: ir.Loop(counter, start, stop, body, bounds(count)[1])):
            yield self.bind(counter, count)

    @contextmanager
    def loop(self, count: Size) -> Iterator[Size]:
        """Run the block for each step in `range(count)`."""
        if isinstance(count, int) and count == 1:
            yield 0
            return
        with self._counted(self.size(0), self.size(count), count) as step:
            yield step

    @contextmanager
    def loop_while(self, test: Callable[[], Value]) -> Iterator[None]:
        """Run the block for as long as the value that `test` builds is true."""
        with self._block(lambda body: ir.While(body[:tested], condition, body[tested:])):
            condition = test()
            tested = len(self._body)
            yield

    @property
    def first_task(self) -> Value:
        """The first of the tasks that this thread is running in a row. No other thread has the same one."""
        return self._first

    @contextmanager
    def tasks(self, count: Size, backward: Size | None = None) -> Iterator[Size]:
        """The outermost loop, whose steps may run on any thread. If `backward` is 1, each takes its last first."""
        self._tasks = count
        with self._counted(self._first, self._stop, count) as task:
            if isinstance(count, int) and count == 1:
                yield 0
            elif backward is None:
                yield task
            else:
                mirrored = self._first + self._stop - 1 - self.size(task)
                yield self.bind(self.select(self.size(backward).equals(0), self.size(task), mirrored), count)

    @contextmanager
    def pipelined_tasks(self, count: Size, depth: int) -> Iterator[Callable[[int], AbstractContextManager[Size]]]:
        """Like `tasks`, but each task passes through `depth` stages, one a step. `with stage(n) as task` enters one."""
        self._tasks, step = count, self._new(self.target.index_dtype)

        @contextmanager
        def stage(number: int) -> Iterator[Size]:
            task = step - number
            with self.when((task >= self._first) & (task < self._stop)) if depth > 1 else nullcontext():
                yield self.bind(task, count)

        stop = self.select(self._first < self._stop, self._stop + (depth - 1), self._stop)
        with self._block(lambda body: ir.Loop(step, self._first, stop, body)):
            yield stage

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._block(lambda body: ir.If(condition, body)):
            yield
