"""What GPU schedules write with: a builder for the code of one thread, and the list of a kernel's dispatches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from monotensor.codegen.kernels.formula import Expr, Result, walk
from monotensor.codegen.kernels.kinds import Kernel
from monotensor.codegen.kernels.views import Axis
from monotensor.codegen.loops import ir
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.wgsl.formulas import formula
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.runtime.gpu.format import LARGEST_INDEX, Choice, Formula
from monotensor.tensors.dtypes import DType, bool_, int32, uint32, uint64, unsigned_like
from monotensor.tensors.symbolic import (
    Dim,
    Shape,
    Size,
    at_most,
    bounds,
    ceil_div,
    maximum,
    minimum,
    product,
    same,
    terms,
)

THREADS = 256  # the most that WebGPU guarantees
_UNROLLED = 4  # steps of a loop: more saves few branches, and takes longer to compile


def divides(unit: int, size: Size) -> bool:
    return all(coefficient % unit == 0 for _, coefficient in terms(size))


def power_of_two(count: int) -> int:
    """The least one that is not under a count."""
    return 1 << max(count - 1, 0).bit_length()


def is_narrow(along: Axis, *roots: Expr) -> bool:
    """Whether formulas can be computed on vectors along an axis. 64-bit values go one at a time."""
    vectors = set(roots)
    for x in walk(*roots):
        if along in x.axes or isinstance(x, Result) or not vectors.isdisjoint(x.parts):
            vectors.add(x)
    return all(x.dtype.itemsize <= 4 for x in vectors)


def as_word(x: Value) -> Value:
    """A value as an unsigned integer of 32 or 64 bits, so that one array can hold values of any type."""
    return x.bitcast(unsigned_like(x.dtype)) if x.dtype.itemsize >= 4 else x.convert(uint32)


def from_word(word: Value, dtype: DType) -> Value:
    return word.differs(0) if dtype == bool_ else word.bitcast(dtype) if dtype.itemsize >= 4 else word.convert(dtype)


class GroupBuilder(Builder):
    """Builds the code of one thread of a workgroup."""

    target: GpuTarget

    def __init__(self, target: GpuTarget, threads: int) -> None:
        super().__init__(target)
        self.threads = threads
        self.bases: dict[ir.Buffer, Size] = {}  # where in its binding a buffer starts
        self._meeting_places: dict[object, ir.Buffer] = {}
        self.thread = self.bind(self.builtin("thread"), threads)

    def builtin(self, name: ir.Operation) -> Value:
        return self._pure(name, int32, 1, lambda result: ir.Compute(result, name, ()))

    def exchange(self, x: Value, distance: int) -> Value:
        result = self._new(x.dtype, x.lanes)
        self._body.append(ir.Compute(result, "exchange", (x, self.constant(distance, int32))))
        return result

    def joined(self, lanes: Sequence[Value]) -> Value:
        a, b, c, d = lanes
        return self.shuffle(self.shuffle(a, b, (0, 1)), self.shuffle(c, d, (0, 1)), range(4))

    def barrier(self) -> None:
        self._body.append(ir.Barrier())

    def shared(self, dtype: DType, length: int) -> ir.Buffer:
        self._locals.append(ir.Buffer(f"w{len(self._locals)}", dtype, length, shared=True))
        return self._locals[-1]

    def meeting_place(self, like: Value, number: int = 0) -> ir.Buffer:
        """Shared room for such a word from each thread. Every user leaves it after a barrier, so all can have one."""
        key = like.dtype, like.lanes, number
        if key not in self._meeting_places:
            self._meeting_places[key] = self.shared(like.dtype, self.threads * like.lanes)
        return self._meeting_places[key]

    def plain(self, size: Size, count: Size) -> Size:
        """A variable for a size in `range(count)`. Formulas that are made from it stay short."""
        return size if isinstance(size, int) else self.bind(self.size(size), count)

    def split(self, position: Size, shape: Sequence[Size]) -> Shape:
        """The index at a position, written so that a driver can tell each part's range."""
        if same(position, 0):
            return (0,) * len(shape)
        rest, index = self.size(position).bitcast(uint32), list[Size]()
        for size in reversed(shape[1:]):
            if same(size, 1):
                index.append(0)
                continue
            divisor = self.size(size if at_most(1, size) else maximum(size, 1)).bitcast(uint32)
            index.append(self.bind(self.compute("modulo", rest, divisor).bitcast(int32), size))
            rest = self.compute("quotient", rest, divisor)
        index += [0 if same(size, 1) else self.bind(rest.bitcast(int32), size) for size in shape[:1]]
        return tuple(reversed(index))

    @contextmanager
    def below(self, *pairs: tuple[Size, Size]) -> Iterator[None]:
        """Run the block only if the first of each pair is less than the second."""
        tests = [self.size(at) < self.size(limit) for at, limit in pairs if not at_most(at + 1, limit)]
        if not tests:
            yield
            return
        with self.when(tests[0] if len(tests) == 1 else tests[0] & tests[1]):
            yield

    def steps(self, count: Size, unrolled: int = _UNROLLED) -> Iterator[Size]:
        """A loop, written out if it is short."""
        if isinstance(count, int) and count <= unrolled:
            yield from range(count)
        else:
            with self.loop(count) as step:
                yield step

    def _placed(self, buffer: ir.Buffer, offset: Size | Value, lanes: int) -> tuple[Size | Value, bool]:
        base = self.bases.get(buffer, 0)
        if isinstance(offset, Value):
            return self._offset(offset) + self.size(base), False
        aligned = lanes == 4 and divides(4, offset + base)
        return (offset + base) // (4 if aligned else 1), aligned

    def load(self, buffer: ir.Buffer, offset: Size | Value, lanes: int = 1, mask: Value | None = None) -> Value:
        offset, aligned = self._placed(buffer, offset, lanes)
        result = super().load(buffer, offset, lanes, mask)
        self._mark(aligned)
        return result

    def store(self, buffer: ir.Buffer, offset: Size | Value, value: Value, mask: Value | None = None) -> None:
        offset, aligned = self._placed(buffer, offset, value.lanes)
        super().store(buffer, offset, value, mask)
        self._mark(aligned)

    def _mark(self, aligned: bool) -> None:
        access = self._body[-1]
        if aligned and isinstance(access, ir.Load | ir.Store):
            self._body[-1] = replace(access, aligned=True)


@dataclass(frozen=True, eq=False)
class Region:
    """Elements in the scratch buffer, through which one dispatch hands values to the next. It holds only words."""

    dtype: DType
    start: Size


@dataclass(frozen=True, eq=False)
class Workgroup:
    """One dispatch while it is being written."""

    k: GroupBuilder
    reader: Reader
    task: Size
    scratch: ir.Buffer

    def spread(self, count: Size, each: int = 1) -> list[tuple[Size, Size]]:
        """This thread's elements of `range(count)`: as they come, and held within the range."""
        k = self.k
        places = [(self.task * each + number) * k.threads + k.thread for number in range(each)]
        return [(at, k.plain(minimum(at, count - 1), count)) for at in places]

    def put(self, region: Region, at: Size, x: Value) -> None:
        bits = as_word(x)
        if x.dtype.itemsize == 8:
            for half, word in enumerate((bits, bits >> 32)):
                self.k.store(self.scratch, region.start + 2 * at + half, word.convert(uint32))
        else:
            self.k.store(self.scratch, region.start + at, bits)

    def get(self, region: Region, at: Size, lanes: int = 1) -> Value:
        if region.dtype.itemsize == 8:
            low, high = (self.k.load(self.scratch, region.start + 2 * at + half).convert(uint64) for half in (0, 1))
            return from_word(high << 32 | low, region.dtype)
        return from_word(self.k.load(self.scratch, region.start + at, lanes), region.dtype)


@dataclass(frozen=True, eq=False)
class Written:
    """A finished dispatch. It runs `times` times, if its `variant` is the chosen one."""

    group: Workgroup
    procedure: ir.Procedure
    tasks: Size
    times: Size
    variant: int | None
    is_split: bool


@dataclass(eq=False)
class Dispatches:
    """The dispatches of one kernel. `bases` are where its buffers start, in elements."""

    target: GpuTarget
    bases: Sequence[Size]
    written: list[Written] = field(default_factory=list)
    named: list[tuple[str, Formula]] = field(default_factory=list)
    scratch: dict[int | None, Size] = field(default_factory=dict)  # words, for each variant
    choice: Choice | None = None
    variant: int | None = None  # the one that is being written

    def name(self, value: Size | list[Formula], low: int = 0, high: int = LARGEST_INDEX) -> Size:
        """A size that the host works out once for each shape, so that the shader need not."""
        if isinstance(value, int):
            return value
        if not isinstance(value, list):
            low, high = max(low, bounds(value)[0]), min(high, bounds(value)[1])
        if low >= high:
            return low
        size = Dim(f"#named{len(self.named)}", low, high)
        self.named.append((size.key, value if isinstance(value, list) else formula(value)))
        return size

    def region(self, dtype: DType, count: Size) -> Region:
        start = self.scratch.get(self.variant, 0)
        self.scratch[self.variant] = start + 4 * self.name(ceil_div(count * max(dtype.itemsize // 4, 1), 4))
        return Region(dtype, start)

    @contextmanager
    def dispatch(
        self, kernel: Kernel, grid: Sequence[Size], threads: int = THREADS, times: Size = 1, *, is_split: bool = False
    ) -> Iterator[tuple[Workgroup, Shape]]:
        """A workgroup for each index of a grid. `is_split` marks the further dispatches of work that was split."""
        k, tasks = GroupBuilder(self.target, threads), product(grid)
        reader = Reader(k, kernel)
        k.bases = dict(zip(reader.buffers, self.bases, strict=True))
        group = Workgroup(k, reader, 0 if at_most(tasks, 1) else k.bind(k.first_task, tasks), k.buffer(uint32))
        yield group, k.split(group.task, grid)
        self.written.append(Written(group, k.finish(), tasks, times, self.variant, is_split))
