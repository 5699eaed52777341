"""Teams: the threads of a workgroup that share a row, and how rows are shared among teams and workgroups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from monotensor.codegen.kernels.formula import Element, Expr, walk
from monotensor.codegen.kernels.kinds import Kernel
from monotensor.codegen.kernels.views import Axis, extents, has_stride
from monotensor.codegen.loops.builder import Cell, Value
from monotensor.codegen.memory import typical
from monotensor.codegen.wgsl.workgroups import (
    THREADS,
    Dispatches,
    GroupBuilder,
    Workgroup,
    as_word,
    from_word,
    power_of_two,
)
from monotensor.tensors.dtypes import bool_
from monotensor.tensors.symbolic import Shape, Size, bounds, ceil_div, maximum, minimum, product, same

Values: TypeAlias = tuple[Value, ...]
Merge: TypeAlias = Callable[[Values, Values], Values]

_RADIX = 16  # values that a thread merges after one barrier: more takes fewer barriers, and more loads
_LONGEST_RUN = 256  # terms that one thread adds in a row, which bounds its rounding errors and its loop
_SHORTEST_SHARE = 32  # steps of a thread, under which a second dispatch costs more than sharing a row gains
_THREADS_A_UNIT = 1024  # that hide the latency of memory
_TYPICAL_LENGTH = 256  # stands for the run-time length of a row


class Team:
    """`size` threads. Those of an `adjacent` team are neighbours; otherwise, neighbours are in neighbouring teams."""

    def __init__(self, k: GroupBuilder, size: int, adjacent: bool = True) -> None:
        self.k, self.size, teams = k, size, k.threads // size
        if adjacent:
            self.number, self.member = k.split(k.thread, (teams, size))
        else:
            self.member, self.number = k.split(k.thread, (size, teams))
        self._stride = 1 if adjacent else teams
        self._first = self.number * (size if adjacent else 1)

    @contextmanager
    def meeting(self, values: Values, seat: Size | None = None) -> Iterator[Callable[[Size], Values]]:
        """Each member shows its values, at its own seat or another. The block can read those at any seat."""
        k, words = self.k, list(map(as_word, values))
        places = [k.meeting_place(word, number) for number, word in enumerate(words)]

        def offset(member: Size, x: Value) -> Size:
            return (self._first + member * self._stride) * x.lanes

        def shown(at: Size) -> Values:
            pairs = zip(places, values, strict=True)
            return tuple(from_word(k.load(place, offset(at, x), x.lanes), x.dtype) for place, x in pairs)

        for place, word in zip(places, words, strict=True):
            k.store(place, offset(self.member if seat is None else seat, word), word)
        k.barrier()
        yield shown
        k.barrier()

    def merged(self, values: Values, merge: Merge) -> Values:
        """The values of all the members merged, for each of them. Every thread of the workgroup must come here."""
        plain = all(x.dtype.itemsize <= 4 and x.dtype != bool_ for x in values)
        if self.size > 1 and self.k.target.has_subgroups and self._stride == 1 and plain:
            return self._by_subgroups(values, merge)
        done = 1
        while done < self.size:
            count = min(_RADIX, self.size // done)
            first = self.member // (done * count) * done * count
            with self.meeting(values) as seat:
                values = reduce(merge, [seat(first + number * done) for number in range(count)])
            done *= count
        return values

    def _by_subgroups(self, values: Values, merge: Merge) -> Values:
        """A subgroup has 4 to 128 threads, and only the shader learns how many."""
        k, cells, width = self.k, list(map(Cell, values)), self.k.builtin("subgroup_size")

        def assign(new: Values) -> None:
            for cell, x in zip(cells, new, strict=True):
                cell.value = x

        def current() -> Values:
            return tuple(cell.value for cell in cells)

        for distance in (1 << bit for bit in range(min(self.size, 128).bit_length() - 1)):
            with k.when(width > distance):
                own = current()
                assign(merge(own, tuple(k.exchange(x, distance) for x in own)))
        if self.size > 4:
            with k.when(width < self.size), self.meeting(current()) as seat:
                step = k.bind(width, 129)
                assign(seat(0))
                with k.loop(k.plain(self.size // step - 1, self.size // 4)) as other:
                    assign(merge(current(), seat((other + 1) * step)))
        return current()


def contiguous_axis(inner: Axis, others: Sequence[Axis], *roots: Expr) -> Axis:
    """The axis along which the largest loads are contiguous, which is where neighbouring threads should go."""
    loads = [x for x in walk(*roots) if isinstance(x, Element) and inner in x.axes]

    def elements(x: Element) -> int:
        return typical(product(extents([each for each in (inner, *others) if each in x.axes])), _TYPICAL_LENGTH)

    return max(
        (inner, *others[::-1]), key=lambda along: sum(elements(x) for x in loads if has_stride(x.offset, along, 1))
    )


@dataclass(frozen=True, eq=False)
class Row:
    """What one thread does: some steps of one piece of one row. A team with no row of its own repeats the last."""

    group: Workgroup
    team: Team
    index: Shape
    number: Size
    piece: Size
    is_real: tuple[Size, Size]  # for `below`


class Rows:
    """Rows of `steps` steps, a team for each. Long ones are cut into `pieces`, in which a thread has `share` steps."""

    def __init__(self, out: Dispatches, shape: Sequence[Size], steps: Size, adjacent: bool) -> None:
        self.out, self.shape, self.adjacent, self.count = out, shape, adjacent, out.name(product(shape))
        rows, length = max(typical(product(shape)), 1), typical(steps, _TYPICAL_LENGTH)
        least, most = (32, THREADS) if adjacent else (1, max(32, THREADS // power_of_two(rows)))
        wanted = max(out.target.units * _THREADS_A_UNIT // rows, length // _LONGEST_RUN, least)
        self.size = min(power_of_two(wanted), most, power_of_two(length // (2 if adjacent else 16)))
        self.groups = out.name(ceil_div(self.count, THREADS // self.size))
        run = ceil_div(steps, self.size)
        self.pieces: Size = 1
        if bounds(run)[1] >= 2 * _SHORTEST_SHARE:
            run = out.name(run)
            to_fill = minimum(run // _SHORTEST_SHARE, 2 * out.target.units // maximum(self.groups, 1))
            self.pieces = out.name(maximum(maximum(to_fill, ceil_div(run, _LONGEST_RUN)), 1))
        self.share = out.name(ceil_div(run, self.pieces), high=_LONGEST_RUN)
        self.is_cut = out.name(minimum(self.pieces - 1, 1))  # 1 or 0

    @contextmanager
    def dispatch(self, kernel: Kernel, pieces: Size, times: Size = 1, *, is_split: bool = False) -> Iterator[Row]:
        with self.out.dispatch(kernel, (self.groups, pieces), THREADS, times, is_split=is_split) as (group, grid):
            k, team = group.k, Team(group.k, self.size, self.adjacent)
            at, whole = grid[0] * (THREADS // self.size) + team.number, same(self.count % (THREADS // self.size), 0)
            number = k.plain(at if whole else minimum(at, self.count - 1), self.count)
            yield Row(group, team, k.split(number, self.shape), number, grid[1], (0, 1) if whole else (at, self.count))
