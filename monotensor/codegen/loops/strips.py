"""Cuts an axis into vectors. The generators here hold a loop open while their caller writes its body."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.tensors.layout import unflatten
from monotensor.tensors.symbolic import Shape, Size, ceil_div, minimum, product, same


@dataclass(frozen=True, eq=False)
class Strip:
    """Consecutive positions from `start`, one in each lane. Under a mask, at least the first lane is live."""

    start: Size
    lanes: int
    mask: Value | None = None


@contextmanager
def task_grid(k: Builder, shape: Sequence[Size], backward: Size | None = None) -> Iterator[Shape]:
    """One task for each index of a shape."""
    with k.tasks(product(shape), backward) as task:
        index = unflatten(task, shape)
        yield tuple(at if isinstance(at, int) else k.bind(k.size(at), n) for at, n in zip(index, shape, strict=True))


@contextmanager
def when_equal(k: Builder, a: Size, b: Size) -> Iterator[None]:
    if same(a, b):
        yield
    else:
        with k.when(k.size(a).equals(k.size(b))):
            yield


def tail_lanes(extent: Size, wide: int, narrow: int) -> int:
    """The lanes of the strips that `tail` gives."""
    return min(wide, 1 << max(extent % wide - 1, 0).bit_length()) if isinstance(extent, int) else min(wide, narrow)


def tail(k: Builder, extent: Size, wide: int, narrow: int) -> Iterator[Strip]:
    """What whole strips of `wide` lanes leave of an extent: one strip if that is known, else a loop of narrow ones."""
    left, done, lanes = extent % wide, extent // wide * wide, tail_lanes(extent, wide, narrow)
    if not same(left, 0):
        with k.loop(ceil_div(left, lanes)) as step:
            mask = None if same(extent % lanes, 0) else k.first_lanes(left - step * lanes, lanes)
            yield Strip(done + step * lanes, lanes, mask)


def strips(k: Builder, extent: Size, wide: int, narrow: int, part: Size = 0, part_size: int = 0) -> Iterator[Strip]:
    """Strips over `range(extent)`, or over one part of it. `part_size` is a multiple of `wide`."""
    parts = ceil_div(extent, part_size) if part_size else 1
    steps = extent // wide
    if not same(parts, 1):
        steps = (
            part_size // wide
            if same(extent % part_size, 0)
            else minimum(part_size // wide, steps - part * (part_size // wide))
        )
    if not same(extent // wide, 0):
        with k.loop(steps) as step:
            yield Strip(part * part_size + step * wide, wide)
    if not same(extent % wide, 0):
        with when_equal(k, part, parts - 1):
            yield from tail(k, extent, wide, narrow)


def transpose(k: Builder, lanes: int, row: Callable[[int], Value], store: Callable[[int, Value], None]) -> None:
    """Read the rows of a square of vectors, and store its columns."""
    for number, column in enumerate(k.transposed([k.splat(row(number), lanes) for number in range(lanes)])):
        store(number, column)
