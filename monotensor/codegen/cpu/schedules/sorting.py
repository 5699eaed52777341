"""The schedules of `sort`, `argsort` and `top_k`: a task orders a piece of a row, and later launches join those."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from monotensor.codegen.cpu.schedules.keys import Coder
from monotensor.codegen.cpu.schedules.merging import Sorter, stepping
from monotensor.codegen.kernels.formula import cost, walk
from monotensor.codegen.kernels.kinds import RowWise
from monotensor.codegen.kernels.scratch import Ordering
from monotensor.codegen.kernels.views import Axis, extents
from monotensor.codegen.loops.builder import Builder, Cell, Value
from monotensor.codegen.loops.reading import Reader
from monotensor.codegen.loops.strips import Strip, strips, task_grid, when_equal
from monotensor.runtime.status import TOO_LARGE
from monotensor.tensors.dtypes import int64
from monotensor.tensors.layout import unflatten
from monotensor.tensors.symbolic import Size, at_most, bounds, ceil_div, maximum, minimum, same

_FILTERED_VECTORS = 4  # that share one branch: more save branches, but leave less room for candidates
_SHORT_ROWS = (16, 64)  # networks for rows of run-time length that would leave most of a block empty

Place = dict[Axis, Size]


def schedule_ordering(k: Builder, reader: Reader, kernel: RowWise) -> Size:
    rows = _Rows(k, reader, kernel)
    plan, sorter = rows.plan, rows.sorter
    reading = ceil_div(plan.length, sorter.lanes) * (cost(walk(kernel.source)) + 2)
    if kernel.stage == "merge":
        _merge_pieces(k, rows)
        return plan.rows * ceil_div(plan.length, sorter.lanes) * 10 * len(plan.words)
    if kernel.stage == "finalists":
        _sort_finalists(k, rows)
        return plan.rows * sorter.cycles(plan.pieces * plan.wanted, 2)
    if plan.filters:
        _filter_pieces(k, rows)
        return plan.rows * (reading + plan.pieces * sorter.cycles(4 * plan.wanted + sorter.block, 2))
    _sort_pieces(k, rows)
    return plan.rows * (reading + sorter.cycles(plan.length, sorter.passes(min(bounds(plan.length)[1], plan.piece))))


class _Rows:
    """The ways from a kernel's rows to keys, and back."""

    def __init__(self, k: Builder, reader: Reader, kernel: RowWise) -> None:
        self.k, self.reader, self.kernel, self.plan = k, reader, kernel, Ordering.of(kernel)
        self.coder = Coder(k, self.plan, kernel.option == "descending")
        self.sorter = Sorter(k, reader.buffers[-len(self.plan.words) :])

    @contextmanager
    def tasks(self, pieces: Size) -> Iterator[tuple[Place, Size, Size]]:
        """A loop over each piece of each row. It gives the row, the number of its group of rows, and the piece."""
        k, plan, axes = self.k, self.plan, self.kernel.axes
        longest = min(bounds(plan.length)[1], 2**63 - 1)  # the bound of a product of sizes may be beyond any word
        if self.coder.positional and longest > 1 << self.coder.position_bits:
            with k.when(k.size(plan.length, int64) > 1 << self.coder.position_bits):
                k.fail(TOO_LARGE)
        with task_grid(k, (plan.groups, pieces)) as (group, piece):
            first = group * plan.together
            with k.loop(minimum(plan.together, plan.rows - first)) as number:
                row = first + number if isinstance(first + number, int) else k.bind(k.size(first + number), plan.rows)
                yield dict(zip(axes, unflatten(row, extents(axes)), strict=True)), group, piece

    def ranks(self, place: Place, strip: Strip) -> Value:
        return self.coder.rank(self.reader.at(place, self.kernel.inner, strip).vector(self.kernel.source))

    def read(self, place: Place, start: Size, count: Size, to: Value, room: Size) -> None:
        """Write the keys of some elements, and padding up to `room`."""
        k, sorter = self.k, self.sorter
        lanes = min(sorter.lanes, room // 2) if isinstance(room, int) else sorter.lanes

        def write(at: Size, mask: Value | None) -> None:
            keys = self.coder.keys(self.ranks(place, Strip(start + at, lanes, mask)), k.size(start + at))
            if mask is not None:
                keys = tuple(k.select(mask, *words) for words in zip(keys, sorter.padding(lanes), strict=True))
            sorter.store(to + k.size(at), keys)

        with k.loop(count // lanes) as step:
            write(step * lanes, None)
        if not same(count % lanes, 0):
            with k.when(k.size(count % lanes) > 0):
                write(count // lanes * lanes, k.first_lanes(count % lanes, lanes))
        with stepping(k, k.size(ceil_div(count, lanes) * lanes), k.size(room), lanes) as at:
            sorter.store(to + at, sorter.padding(lanes))

    def write(self, place: Place, start: Size, count: Size, source: Value, lanes: int | None = None) -> None:
        """Store the results that some sorted keys stand for."""
        lanes = min(lanes or self.sorter.lanes, self.sorter.lanes)
        for strip in strips(self.k, count, lanes, lanes):
            result = self.coder.result(self.sorter.load(source + self.k.size(strip.start), strip.lanes))
            self.reader.at(place, self.kernel.place, Strip(start + strip.start, strip.lanes, strip.mask)).store(result)


def _when_between(k: Builder, size: Size, above: int, up_to: int) -> AbstractContextManager[None]:
    if at_most(above + 1, size) and at_most(size, up_to):
        return nullcontext()
    if at_most(size, up_to):  # that may be the bound of a product of sizes, which no index type holds
        return k.when(k.size(size) > above)
    return k.when((k.size(size) > above) & (k.size(size) <= up_to))


def _sort_pieces(k: Builder, rows: _Rows) -> None:
    plan, sorter, (shortest, longest) = rows.plan, rows.sorter, bounds(rows.plan.length)
    fitting = max(4, 1 << (longest - 1).bit_length())
    networks = [n for n in _SHORT_ROWS if shortest <= n < min(fitting, sorter.block)]
    networks += [fitting] * (fitting <= sorter.block)
    with rows.tasks(plan.pieces) as (place, group, piece):
        # A row of one piece leaves nothing for later, so all that a thread takes at once use the same, cached, memory.
        home = k.select(k.size(plan.pieces).equals(1), k.first_task, k.size(group)) * k.size(2 * plan.half)
        for above, size in zip([0, *networks], networks, strict=False):
            with _when_between(k, plan.length, above, size):
                rows.read(place, 0, plan.length, home, size)
                sorter.sort_few(home, size)
                rows.write(place, 0, plan.wanted, home, size // 2)
        if fitting > sorter.block:
            with _when_between(k, plan.length, max(networks, default=0), longest):
                start = piece * plan.piece
                count = plan.length if same(plan.pieces, 1) else minimum(plan.piece, plan.length - start)
                rows.read(place, start, count, home + k.size(start), sorter.padded(count))
                copies, span = (home, home + k.size(plan.half)), minimum(plan.length, plan.piece)
                ordered = sorter.sort(copies, start, start + sorter.padded(count), span)
                if shortest <= plan.piece:
                    with when_equal(k, plan.pieces, 1):
                        rows.write(place, 0, plan.wanted, ordered)


def _merge_pieces(k: Builder, rows: _Rows) -> None:
    """One pass, which doubles the runs. Each task searches for the keys that make up one piece of a merged run."""
    plan, sorter, turn = rows.plan, rows.sorter, 0 if rows.kernel.turn is None else rows.kernel.turn
    with rows.tasks(plan.pieces) as (place, group, piece):
        done = sorter.passes(plan.piece) + turn
        source, target = (k.size((2 * group + passes % 2) * plan.half) for passes in (done, done + 1))
        start, total, run = piece * plan.piece, k.size(sorter.padded(plan.length)), plan.piece << k.size(turn)
        low = k.size(start) & -(run * 2)
        middle, high = k.lesser(low + run, total), k.lesser(low + run * 2, total)
        before = k.size(start) - low
        count, descending = k.lesser(total - k.size(start), plan.piece), (low & run * 2).differs(0)
        left = sorter.split(source + low, source + middle, source + high, before)
        to = target + k.select(descending, high - before - count, low + before)
        sorter.merge(source + low + left, source + high - (before - left), to, count, descending)
        with k.when(run * 2 >= total):
            rows.write(place, start, maximum(minimum(plan.piece, plan.wanted - start), 0), to)


def _filter_pieces(k: Builder, rows: _Rows) -> None:
    """Collect the elements that beat the worst of the best so far, and sort the collection whenever it is full."""
    plan, sorter, coder = rows.plan, rows.sorter, rows.coder
    most = bounds(plan.wanted)[1]
    wide = min(_FILTERED_VECTORS * k.target.lanes(plan.dtype), 32)
    room = int(sorter.padded(2 * most + wide))
    room = min(room, 1 << (2 * most + wide - 1).bit_length())
    with rows.tasks(plan.pieces) as (place, group, piece):
        home = k.first_task * k.size(2 * plan.half)
        start = piece * plan.piece
        count = plan.length if same(plan.pieces, 1) else minimum(plan.piece, plan.length - start)
        rows.read(place, start, minimum(count, room), home, room)
        at, stop, held = Cell(k.size(start + room)), k.size(start + count), Cell(k.size(room))

        def collect(limit: Value, mask: Value | None) -> None:
            # An element that ties with the limit comes after it, and so loses.
            better = rows.ranks(place, Strip(k.bind(at.value, plan.length), wide, mask)) < limit
            marks = Cell(k.bits(better if mask is None else better & mask))
            with k.loop_while(lambda: marks.value.differs(0)):
                position = at.value + k.compute("trailing_zeros", marks.value).convert(k.target.index_dtype)
                rank = rows.ranks(place, Strip(k.bind(position, plan.length), 1))
                sorter.store(home + held.value, coder.keys(rank, position))
                held.value, marks.value = held.value + 1, marks.value & (marks.value - 1)
            at.value += wide

        with k.loop_while(lambda: held.value > k.size(plan.wanted)):
            sorter.pad(home + held.value, home + room)
            _sort_in_place(k, sorter, home, k.size(plan.half), room, plan.wanted)
            held.value = k.size(plan.wanted)
            limit = coder.rank_in(sorter.load(home + k.size(maximum(plan.wanted - 1, 0))))
            with k.loop_while(lambda: (at.value + wide <= stop) & (held.value <= room - wide)):
                collect(limit, None)
            with k.when((at.value < stop) & (held.value <= room - wide)):
                collect(limit, k.first_lanes(k.bind(stop - at.value, wide), wide))
        if bounds(plan.length)[0] <= plan.piece:
            with when_equal(k, plan.pieces, 1):
                rows.write(place, 0, plan.wanted, home)
        if not same(plan.pieces, 1):
            with k.when(k.size(plan.pieces) > 1), k.loop(plan.wanted) as number:
                to = _finalists(plan, group) + piece * plan.wanted + number
                sorter.store(k.size(to), sorter.load(home + k.size(number)))


def _sort_in_place(k: Builder, sorter: Sorter, home: Value, half: Value, count: int, wanted: Size) -> None:
    """Leave the least `wanted` keys where all of them were."""
    if count <= sorter.block:
        sorter.sort_few(home, count)
        return
    ordered = sorter.sort((home, home + half), 0, count, count)
    if sorter.passes(count) % 2:
        with stepping(k, k.size(0), k.size(wanted), sorter.lanes) as at:
            sorter.store(home + at, sorter.load(ordered + at, sorter.lanes))


def _finalists(plan: Ordering, group: Size) -> Size:
    return 2 * (plan.groups * plan.pieces * plan.half + group * plan.finalists_half)


def _sort_finalists(k: Builder, rows: _Rows) -> None:
    plan, sorter = rows.plan, rows.sorter
    count = plan.pieces * plan.wanted
    with rows.tasks(1) as (place, group, _):
        home = k.size(_finalists(plan, group))
        sorter.pad(home + k.size(count), home + k.size(sorter.padded(count)))
        ordered = sorter.sort((home, home + k.size(plan.finalists_half)), 0, sorter.padded(count), count)
        rows.write(place, 0, plan.wanted, ordered)
