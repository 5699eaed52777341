"""Evaluates a kernel's formulas at a point of its axes, as loop IR. These are every schedule's loads and epilogue."""

from __future__ import annotations

import math
from collections.abc import Mapping

from monotensor.codegen.arithmetic import lower
from monotensor.codegen.kernels.formula import (
    Apply,
    Element,
    Expr,
    Literal,
    Lookup,
    Position,
    Result,
    Write,
    cost,
    offsets,
    walk,
)
from monotensor.codegen.kernels.kinds import Kernel, Reduce
from monotensor.codegen.kernels.views import Axis, divisors
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.loops.ir import Buffer
from monotensor.codegen.loops.strips import Strip
from monotensor.codegen.maths.floats import has_wide_instructions
from monotensor.runtime.status import INDEX_OUT_OF_RANGE
from monotensor.tensors.dtypes import bool_, float32, int32, int64, unsigned_like
from monotensor.tensors.symbolic import Extreme, Floor, Size, Variable, bounds, linear, substitute, terms, variables

_HEAVY = 60  # cycles a vector, from which a formula keeps the processor busy without several vectors in flight
_LONGEST_SKIP = 4  # up to this stride, whole vectors and shuffles beat a gather or a scatter


def _fits(size: Size, limit: int) -> bool:
    """Whether a size, and all that is computed on the way to it, is less than the limit in magnitude."""
    atoms = [atom for monomial, _ in terms(size) for atom in monomial]
    inside = [part for atom in atoms if isinstance(atom, Floor | Extreme) for part in (atom.left, atom.right)]
    return all(max(map(abs, bounds(x))) < limit // 2 for x in (size, *atoms)) and all(_fits(x, limit) for x in inside)


class Reader:
    """A kernel's buffers inside a procedure."""

    def __init__(self, k: Builder, kernel: Kernel) -> None:
        self.k, self.kernel = k, kernel
        self.buffers = [k.buffer(dtype) for dtype in kernel.buffers]
        exprs = [expr for expr in walk(kernel.value) if expr.axes or expr is kernel.value]
        self.cost = cost(exprs) + 1  # of one stored vector
        vectors = [expr for expr in exprs if isinstance(expr, Element | Apply) or expr is kernel.value]
        if isinstance(kernel, Reduce):  # its lanes are those of what it folds, however wide its results
            vectors = [expr for expr in vectors if kernel.inner in expr.axes] or vectors
        self.lanes = min(k.target.lanes(expr.dtype) for expr in vectors)

    def with_result(self, result: Value) -> dict[Expr, Value]:
        """What an epilogue must be told."""
        return {expr: result for expr in walk(self.kernel.value) if isinstance(expr, Result)}

    def widest(self, along: Axis, vectors: int = 4) -> int:
        """The lanes of a strip along an axis: several vectors to hide latency, but few enough to stay contiguous."""
        target = self.k.target
        fewest = 2 if target.is_x86 and target.vector_bytes < 64 else 1  # which are as wide as one of AVX-512
        lanes = self.lanes * (min(fewest, vectors) if self.cost > _HEAVY or target.compact else vectors)
        for divisor in divisors([self.kernel.store, *offsets(self.kernel.value)], along):
            if isinstance(divisor, int) and divisor % 4 == 0:
                lanes = math.gcd(lanes, divisor)
        return lanes

    def at(
        self,
        place: Mapping[Axis, Size],
        along: Axis | None = None,
        strip: Strip | None = None,
        known: Mapping[Expr, Value] | None = None,
    ) -> Point:
        """One point, or a strip of them along an axis. `known` holds what the schedule has computed itself."""
        return Point(self, place, along, strip or Strip(0, 1), known or {})


class Point:
    def __init__(
        self, reader: Reader, place: Mapping[Axis, Size], along: Axis | None, strip: Strip, known: Mapping[Expr, Value]
    ) -> None:
        self._reader, self._k, self._strip = reader, reader.k, strip
        self._values = dict(known)
        self._place: dict[Variable, Size] = dict(place.items())
        self._lane: Variable | None = None
        self._scattered: set[Variable] = set()  # the looked-up indices that differ from lane to lane
        if strip.lanes > 1:
            self._lane = self._k.bind(self._k.constant(range(strip.lanes), self._k.target.index_dtype), strip.lanes)
        if along is not None:
            self._place[along] = strip.start + (0 if self._lane is None else self._lane)

    def value(self, expr: Expr) -> Value:
        """A vector, or a scalar if the value is the same in every lane."""
        if expr not in self._values:
            self._values[expr] = self._evaluate(expr, [self.value(part) for part in expr.parts])
        return self._values[expr]

    def vector(self, expr: Expr) -> Value:
        return self._k.splat(self.value(expr), self._strip.lanes)

    def _evaluate(self, expr: Expr, parts: list[Value]) -> Value:
        match expr:
            case Literal(dtype, value):
                return self._k.constant(value, dtype)
            case Position(dtype, offset):
                at = self.offset(offset)  # it is a value, so it may be larger than any index
                return self._k.size(at, int64 if dtype.itemsize == 8 and not _fits(at, 2**31) else None).convert(dtype)
            case Element(_, offset, buffer):
                return self.load(buffer, offset)
            case Lookup(_, variable, wraps):
                index = self._checked(parts[0], variable.extent, wraps)
                self._place[variable] = bound = self._k.bind(index, variable.extent)
                self._scattered |= {bound} if index.lanes > 1 else set()
                return index
            case Write():
                return parts[0]
            case Apply(dtype, name):
                return lower(self._k, name, dtype, *parts)
        raise AssertionError(f"the schedule has not provided {expr}")

    def _checked(self, index: Value, count: Size, wraps: bool) -> Value:
        """An index in range. One that is not fails the call, and reads element 0 in the meantime."""
        k, word = self._k, int64 if index.dtype.itemsize == 8 else self._k.target.index_dtype
        size, wide = k.size(count).convert(word), index.convert(word)
        wide = k.select(wide < 0, wide + size, wide) if wraps and index.dtype.kind == "i" else wide
        outside = wide.bitcast(unsigned_like(word)) >= size.bitcast(unsigned_like(word))
        with k.when(k.any(outside if self._strip.mask is None or index.lanes == 1 else outside & self._strip.mask)):
            k.fail(INDEX_OUT_OF_RANGE)
        return k.select(outside, 0, wide)

    def offset(self, offset: Size) -> Size:
        return substitute(offset, self._place)

    def _strided(self, offset: Size) -> tuple[int | None, Size]:
        """The step from lane to lane and the first lane's offset, or None and every lane's."""
        if not self._scattered.isdisjoint(variables(offset)):
            return None, offset
        match (0, offset) if self._lane is None else linear(offset, self._lane):
            case (int(step), first):
                return step, first
        return None, offset

    def _each_lane(self, offset: Size) -> Value:
        """A vector of offsets. Where they fit 32 bits, one gather takes twice as many."""
        return self._k.splat(self._k.size(offset, int32 if _fits(offset, 2**31) else None), self._strip.lanes)

    def load(self, number: int, at: Size) -> Value:
        k, buffer, offset = self._k, self._reader.buffers[number], self.offset(at)
        lanes, mask = self._strip.lanes, self._strip.mask
        step, first = self._strided(offset)
        if step in (0, 1):
            return k.load(buffer, first, lanes, mask) if step else k.load(buffer, first)
        if step is not None and abs(step) <= _LONGEST_SKIP and mask is None and not k.target.is_gpu:
            # Whole vectors from the first lane's element to the last one's; the final one overlaps, to end there.
            span = abs(step) * (lanes - 1) + 1
            lowest = first if step > 0 else first - span + 1
            wanted = [abs(step) * (lane if step > 0 else lanes - 1 - lane) for lane in range(lanes)]
            result = None
            for start in [*range(0, span - lanes, lanes), span - lanes]:
                piece = k.load(buffer, lowest + start, lanes)
                picks = [lanes + at - start if 0 <= at - start < lanes else lane for lane, at in enumerate(wanted)]
                result = k.shuffle(piece if result is None else result, piece, picks)
            assert result is not None
            return result
        picked = self._from_register(buffer, offset)
        return k.load(buffer, self._each_lane(offset), lanes, mask) if picked is None else picked

    def _from_register(self, buffer: Buffer, offset: Size) -> Value | None:
        """A lookup in a row so short that one register holds it, where the target can permute by a vector."""
        k, lanes, indices = self._k, self._strip.lanes, self._scattered & variables(offset)
        if len(indices) != 1 or buffer.dtype.itemsize != 4 or not has_wide_instructions(k, float32, lanes):
            return None
        (index,), width = indices, k.target.lanes(float32)
        match linear(offset, index):
            case (int(1), first) if index.high < width and self._lane not in variables(first):
                row = k.load(buffer, first, width, k.first_lanes(index.last + 1, width)).bitcast(float32)
                table = k.shuffle(row, row, [lane % width for lane in range(lanes)])
                return k.compute("lookup", k.size(index, int32), table).bitcast(buffer.dtype)
        return None

    def store(self, value: Value | None = None) -> None:
        """Write the kernel's results, or else another value in place of its first. All are computed before any is."""
        kernel = self._reader.kernel
        self._write(0, kernel.store, self.value(kernel.value) if value is None else value)
        for write in kernel.writes if value is None else ():
            self._write(write.buffer, write.offset, self.value(write))

    def _write(self, number: int, at: Size, value: Value) -> None:
        k, buffer, lanes, offset = self._k, self._reader.buffers[number], self._strip.lanes, self.offset(at)
        step, first = self._strided(offset)
        if step == 0 and value.lanes < lanes:
            k.store(buffer, first, value)
            return
        value = k.splat(value, lanes)
        if step is not None and 1 < step <= _LONGEST_SKIP and self._strip.mask is None and not k.target.is_gpu:
            for start in range(0, step * lanes, lanes):  # whole vectors, with the gaps masked
                spread = k.shuffle(value, value, [(start + lane) // step for lane in range(lanes)])
                mask = k.constant([(start + lane) % step == 0 for lane in range(lanes)], bool_)
                k.store(buffer, first + start, spread, mask)
            return
        k.store(buffer, first if step == 1 or lanes == 1 else self._each_lane(offset), value, self._strip.mask)
