"""Blocks of two operands in workgroup memory, and their product in registers: the core of products and attention."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from monotensor.codegen.kernels.formula import Element, Expr, Lookup, walk
from monotensor.codegen.kernels.views import Axis, has_stride
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import Strip
from monotensor.codegen.wgsl.workgroups import GroupBuilder, divides, is_narrow
from monotensor.tensors.dtypes import DType
from monotensor.tensors.symbolic import Size, minimum

Sums = list[list[Cell]]  # a thread's vectors of four columns, by row


def block_bytes(width: int, depth: int, dtype: DType) -> int:
    return depth * (width + 4) * max(dtype.itemsize, 4)


class Block:
    """`width` by `depth` elements, in vectors of four. Each line has one to spare, which spreads stores over banks.

    Squares of 4×4 lie as they were read: if that was `along_depth`, they are turned in registers, which is free.
    """

    def __init__(self, k: GroupBuilder, dtype: DType, width: int, depth: int, along_depth: bool) -> None:
        self.k, self.width, self.depth, self.along_depth = k, width, depth, along_depth
        self._memory = k.shared(dtype, depth * (width + 4))

    def _offset(self, line: Size, group: Size) -> Size:
        return line * (self.width + 4) + group * 4

    def own_vectors(self) -> Iterator[tuple[Size, Size]]:
        """Where the vectors that this thread brings start, across and in depth. Spare threads repeat the last."""
        k, count = self.k, self.width * self.depth // 4
        for first in range(0, count, k.threads):
            at = k.plain(minimum(first + k.thread, count - 1), count)
            if self.along_depth:
                across, quad = k.split(at, (self.width, self.depth // 4))
                yield across, 4 * quad
            else:
                deep, group = k.split(at, (self.depth, self.width // 4))
                yield 4 * group, deep

    def put(self, across: Size, deep: Size, vector: Value) -> None:
        line = deep + across % 4 if self.along_depth else deep
        self.k.store(self._memory, self._offset(line, across // 4), vector)

    def fill(self, vectors: list[Value]) -> None:
        for (across, deep), vector in zip(self.own_vectors(), vectors, strict=True):
            self.put(across, deep, vector)

    def square(self, group: Size, quad: Size) -> list[Value]:
        """For four steps of depth, a vector of the four elements across."""
        lines = [self.k.load(self._memory, self._offset(4 * quad + line, group), 4) for line in range(4)]
        return self.k.transposed(lines) if self.along_depth else lines


@dataclass(frozen=True, eq=False)
class Operand:
    """A matrix in a kernel's formulas, which runs along the axes `across` and `deep`."""

    reader: Reader
    expr: Expr
    across: Axis
    deep: Axis

    def block(self, k: GroupBuilder, width: int, depth: int) -> Block:
        loads = [x for x in walk(self.expr) if isinstance(x, Element)]
        return Block(k, self.expr.dtype, width, depth, not any(has_stride(x.offset, self.across, 1) for x in loads))

    def fetch(self, block: Block, place: Mapping[Axis, Size], across: Size, deep: Size, stop: Size) -> list[Value]:
        """This thread's vectors of the block with a corner there. From the depth `stop` on they are zeros.

        Whatever lies past the end across reaches only sums that are never stored.
        """
        k, vectors = block.k, []
        along, other = (self.deep, self.across) if block.along_depth else (self.across, self.deep)
        looks_up = any(isinstance(x, Lookup) for x in walk(self.expr))
        for at, down in block.own_vectors():
            corner = {**place, self.across: across + at, self.deep: deep + down}
            if looks_up:  # an index from past the end would fail its check
                corner[other] = minimum(corner[other], other.last)
            x = vector_at(self.reader, self.expr, corner, along, along.last if looks_up else None)
            if not divides(block.depth, stop):
                lanes = k.constant(range(4 if block.along_depth else 1), k.target.index_dtype)
                x = k.select(lanes < k.size(stop - deep - down), x, 0)
            vectors.append(x)
        return vectors


def vector_at(reader: Reader, expr: Expr, place: Mapping[Axis, Size], along: Axis, last: Size | None = None) -> Value:
    """Four elements of a formula from a place on. With `last`, none is taken from beyond that."""
    k = reader.k
    assert isinstance(k, GroupBuilder)
    if is_narrow(along, expr) and (last is None or divides(4, last + 1)):
        start = place[along] if last is None else 4 * minimum(place[along] // 4, (last + 1) // 4 - 1)
        return reader.at(place, along, Strip(start, 4)).vector(expr)
    places = [place[along] + lane if last is None else minimum(place[along] + lane, last) for lane in range(4)]
    return k.joined([reader.at({**place, along: at}).value(expr) for at in places])


def zeros(k: GroupBuilder, dtype: DType, rows: int, vectors: int) -> Sums:
    return [[Cell(k.constant(0, dtype, 4)) for _ in range(vectors)] for _ in range(rows)]


def multiply(sums: Sums, left: Callable[[Size], list[list[Value]]], right: Block, columns: list[Size]) -> None:
    """Add the product of two blocks. `left(quad)` has a square for each four rows, and `columns` count in fours."""
    k = right.k
    # A driver unrolls no loop that wgpu has guarded, but a software one compiles the short form four times as fast.
    for quad in k.steps(right.depth // 4, 1 if k.target.is_software else right.depth):
        downs, acrosses = left(quad), [right.square(group, quad) for group in columns]
        for step in range(4):
            for row, cells in enumerate(sums):
                x = downs[row // 4][step]
                factor = k.shuffle(x, x, [row % 4] * 4)
                for cell, square in zip(cells, acrosses, strict=True):
                    cell.value = k.mul_add(factor, square[step], cell.value)
