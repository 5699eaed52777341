"""The schedule of sorting: a merge sort in which each element has a thread, and finds its own new place.

That place is its place in its own run, plus the number of elements before it in the run beside, by binary search.
Blocks are sorted in workgroup memory. Each later dispatch doubles the runs, between two copies in scratch.
"""

from collections.abc import Callable

from monotensor.codegen.kernels.kinds import RowWise
from monotensor.codegen.kernels.views import extents
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.loops.ranks import rank_of
from monotensor.codegen.wgsl.formulas import formula
from monotensor.codegen.wgsl.schedules.teams import Team
from monotensor.codegen.wgsl.workgroups import THREADS, Dispatches, GroupBuilder, Workgroup, power_of_two
from monotensor.runtime.gpu.format import TURN
from monotensor.tensors.dtypes import int32, int64, limits
from monotensor.tensors.symbolic import Dim, Size, bounds, ceil_div, minimum, product, same


def _merged_place(
    k: GroupBuilder, rank: Value, at: Value, bits: Size, length: Size, rank_at: Callable[[Size], Value]
) -> Value:
    """Where the element at `at` goes when runs of 2**bits are merged in pairs. Of equals, the left run's come first."""
    run = 1 << k.size(bits)
    is_right, other = (at & run).differs(0), (at ^ run) & -run
    size, count = k.lesser(k.size(length) - other, run), Cell(k.constant(0, int32))
    with k.loop(bits + 1) as halvings:
        probe = count.value + (run >> k.size(halvings))
        theirs = rank_at(k.bind(k.lesser(other + probe, k.size(length)) - 1, length))
        first = (theirs < rank) | (is_right & theirs.equals(rank))
        count.value = k.select((probe <= size) & first, probe, count.value)
    return (at & ~run) + count.value


def _write(group: Workgroup, kernel: RowWise, row: Size, at: Size, position: Size) -> None:
    """Store the result for the element that came from `position`."""
    k, reader = group.k, group.reader
    place = dict(zip(kernel.axes, k.split(row, extents(kernel.axes)), strict=True))
    result = k.size(position).convert(int64)
    if kernel.name == "sort":
        result = reader.at(place | {kernel.inner: position}).value(kernel.source)
    reader.at(place | {kernel.place: at}, known=reader.with_result(result)).store()


def schedule_ordering(out: Dispatches, kernel: RowWise) -> None:
    rows, length, wanted = out.name(product(extents(kernel.axes))), kernel.inner.extent, kernel.place.extent
    block = min(power_of_two(bounds(length)[1]), THREADS)
    blocks = 1 if bounds(length)[1] <= block else out.name(ceil_div(length, block))
    word = int64 if kernel.source.dtype.itemsize == 8 else int32
    count = 0 if same(blocks, 1) else out.name(rows * length)
    any_at_all = minimum(length, 1)  # an empty row has no element to repeat
    ranks, positions = out.region(word, 2 * count), out.region(int32, 2 * count)

    with out.dispatch(kernel, (ceil_div(rows, THREADS // block), blocks), times=any_at_all) as (group, (some, piece)):
        k, team = group.k, Team(group.k, block)
        number, position = some * (THREADS // block) + team.number, piece * block + team.member
        row, inside = k.plain(minimum(number, rows - 1), rows), k.plain(minimum(position, length - 1), length)
        place = dict(zip(kernel.axes, k.split(row, extents(kernel.axes)), strict=True))
        x = group.reader.at(place | {kernel.inner: inside}).value(kernel.source)
        rank = rank_of(x, descending=kernel.option == "descending", one_zero=True).convert(word)
        rank, seat = k.select(k.size(position) < k.size(length), rank, limits(word)[1]), Cell(k.size(team.member))
        for bits in k.steps(block.bit_length() - 1, 0):
            with team.meeting((rank,), k.bind(seat.value, block)) as seats:
                seat.value = _merged_place(k, rank, seat.value, bits, block, lambda at: seats(at)[0])
        at = piece * block + k.bind(seat.value, block)
        with k.below((number, rows), (at, wanted if same(blocks, 1) else length)):
            if same(blocks, 1):
                _write(group, kernel, row, k.plain(at, wanted), inside)
            else:
                group.put(ranks, row * length + at, rank)
                group.put(positions, row * length + at, k.size(inside))
    if same(blocks, 1):
        return

    turn = Dim(*TURN)
    turns = (blocks - 1).bit_length() if isinstance(blocks, int) else out.name(["doublings", formula(blocks)])
    with out.dispatch(kernel, [ceil_div(count, THREADS)], times=turns) as (group, _):
        k, ((number, inside),) = group.k, group.spread(count)
        row, at = k.split(inside, (rows, length))
        old, new = (k.plain((turn + side) % 2 * count + row * length, 2 * count) for side in (0, 1))
        rank, bits = group.get(ranks, old + at), turn + block.bit_length() - 1
        to = k.bind(_merged_place(k, rank, k.size(at), bits, length, lambda at: group.get(ranks, old + at)), length)
        with k.below((number, count)):
            group.put(ranks, new + to, rank)
            group.put(positions, new + to, group.get(positions, old + at))

    with out.dispatch(kernel, [ceil_div(rows * wanted, THREADS)]) as (group, _):
        k, ((number, inside),) = group.k, group.spread(rows * wanted)
        row, at = k.split(inside, (rows, wanted))
        with k.below((number, rows * wanted)):
            _write(group, kernel, row, at, k.bind(group.get(positions, turns % 2 * count + row * length + at), length))
