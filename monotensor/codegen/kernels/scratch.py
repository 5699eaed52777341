"""How the kernels of whole rows cut a long row into pieces, and the launches and working memory that this takes.

Pieces depend on the sizes alone, so neither the target nor the number of threads changes them.
"""

from dataclasses import dataclass
from functools import cached_property

from monotensor.codegen.kernels.kinds import RowWise
from monotensor.codegen.kernels.spectra import fourier_scratch
from monotensor.codegen.kernels.views import extents
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType, bool_, int16, int32, int64, uint8
from monotensor.tensors.graph import Node
from monotensor.tensors.ops import Type
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div, maximum, minimum, product, same

LARGEST_BLOCK = 512  # keys that any target sorts in its registers; every other block divides it
_SHARED_TASK = 4096  # elements up to which rows share a task: enough to hide its start, few enough to share evenly
_SORTED_PIECE = 1 << 15  # both copies of one stay in the second-level cache while it is sorted
_STREAMED_PIECE = 1 << 16  # a row is read twice, or filtered afresh, only if it is long enough to repay a thread
_MOST_PIECES = 64  # of a scan, each of which combines the totals of all those before it
_LARGEST_FILTER = 1 << 15  # the `k` beyond which the last step of a filter, on one thread, is too much of the work
_STAGGER = 160  # keys between the two copies, so that a load and a store do not meet in one cache set


@dataclass(frozen=True, eq=False)
class Scan:
    """The pieces of a cumulative operation."""

    dtype: DType
    length: Size

    @property
    def carried(self) -> DType:
        return uint8 if self.dtype == bool_ else self.dtype

    @property
    def piece(self) -> Size:
        return _STREAMED_PIECE * maximum(ceil_div(self.length, _STREAMED_PIECE * _MOST_PIECES), 1)

    @property
    def pieces(self) -> Size:
        return 1 if at_most(self.length, _STREAMED_PIECE) else maximum(ceil_div(self.length, self.piece), 1)


@dataclass(frozen=True, eq=False)
class Ordering:
    """The keys and pieces of `rows` rows, of which the first `wanted` elements in order are asked for."""

    name: str
    dtype: DType
    rows: Size
    length: Size
    wanted: Size

    @staticmethod
    def of(kernel: RowWise) -> "Ordering":
        rows = product(extents(kernel.axes))
        return Ordering(kernel.name, kernel.source.dtype, rows, kernel.inner.extent, kernel.place.extent)

    @cached_property
    def words(self) -> tuple[DType, ...]:
        """The integers of one key. A position shares a word with its element if there is room."""
        bits = 8 * self.dtype.itemsize
        if self.name == "sort":
            return ({64: int64, 32: int32}.get(bits, int16),)
        longest = bounds(self.length)[1]
        if bits < 32 and longest <= 1 << 32 - bits:
            return (int32,)
        # The kernel refuses a row of run-time length whose positions do not fit.
        return (int64,) if bits < 64 and (longest <= 1 << 64 - bits or not same(self.length, longest)) else (int64,) * 2

    @cached_property
    def filters(self) -> bool:
        """Whether so few are wanted that most elements need only be compared with the worst of the best so far."""
        most = bounds(self.wanted)[1]
        return self.name == "top_k" and most <= _LARGEST_FILTER and not at_most(self.length, max(4 * most, 64))

    @property
    def piece(self) -> int:
        return max(_STREAMED_PIECE, 64 * bounds(self.wanted)[1]) if self.filters else _SORTED_PIECE

    @property
    def pieces(self) -> Size:
        return 1 if at_most(self.length, self.piece) else ceil_div(self.length, self.piece)

    @property
    def together(self) -> Size:
        """The rows in a task."""
        return maximum(minimum(_SHARED_TASK // maximum(self.length, 1), self.rows), 1)

    @property
    def groups(self) -> Size:
        return ceil_div(self.rows, self.together)

    @property
    def half(self) -> Size:
        """The room for one copy of the keys that a task sorts: a row's, or those that pass a filter."""
        return _room(2 * bounds(self.wanted)[1] + 64 if self.filters else self.length)

    @property
    def finalists_half(self) -> Size:
        """The room for one copy of the best keys of all the pieces of a filtered row."""
        return 0 if same(self.pieces, 1) else _room(self.pieces * self.wanted)

    @property
    def keys(self) -> Size:
        """The room for all of them."""
        return 2 * self.groups * (self.pieces * self.half + self.finalists_half if self.filters else self.half)


def _room(keys: Size) -> Size:
    return ceil_div(keys, LARGEST_BLOCK) * LARGEST_BLOCK + _STAGGER


def _exceeds(length: Size, limit: int) -> Size:
    """1 if it does, or else 0."""
    return 0 if at_most(length, limit) else minimum(length // (limit + 1), 1)


def stages(kernel: RowWise) -> list[tuple[str, Size]]:
    """The launches of a kernel, and how many times each is made."""
    length = kernel.inner.extent
    if kernel.name == "cumulative":
        return [("totals", _exceeds(length, _STREAMED_PIECE)), ("pieces", 1)]
    plan = Ordering.of(kernel)
    if plan.filters:
        return [("pieces", 1), ("finalists", _exceeds(length, plan.piece))]
    doublings = range(44 - plan.piece.bit_length())  # no memory holds a longer row
    return [("pieces", 1), ("merge", sum(_exceeds(length, plan.piece << n) for n in doublings))]


def scratch_for(node: Node) -> tuple[Type, ...]:
    """The buffers that follow those which the kernel reads."""
    if node.op is Backend.fourier:
        return fourier_scratch(node)
    (x,), along = node.operands, node.attributes.get("axis", len(node.shape) - 1)
    rows = product(size for at, size in enumerate(x.shape) if at != along)
    if node.op is Backend.cumulative:
        scan = Scan(x.dtype, x.shape[along])
        return () if same(scan.pieces, 1) else (Type((scan.pieces - 1, rows), scan.carried),)
    plan = Ordering(node.op.name, x.dtype, rows, x.shape[along], node.shape[along])
    return tuple(Type((plan.keys,), word) for word in plan.words)
