"""The cost rule that picks a product's tile, and how far to split its depth. Times are in cycles of one unit."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias


class Tile(NamedTuple):
    """What a workgroup computes, the depth that it takes at a time, and what each of its threads holds."""

    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns)


Way: TypeAlias = tuple[Tile | None, int]  # no tile means a reduction; and the parts that the depth is split into

_LANES = 128  # multiply-adds in a cycle
_LOADED_LANES = 8  # the same, where each takes two loads from the cache
_LOAD_COST = 2.5  # of one number from workgroup memory, in multiply-adds: a thread of 8×8 then reaches 60% of the peak
_LATENCY = 600  # of a step of a tile that has nothing to hide its loads behind
_DISPATCH = 15000  # of one more, on the host and on the device
_WORDS_A_CYCLE = 4  # to or from memory
_DEEPEST = 4096  # terms that are added in a row, where there is room to split them
_MOST_SCRATCH = 1 << 24  # elements


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _cost(way: Way, batch: int, rows: int, columns: int, depth: int, units: int) -> float:
    (tile, splits), outputs = way, batch * rows * columns
    if tile is None:
        return _LATENCY * min(_ceil(depth, 256), 8) + outputs * depth / (_LOADED_LANES * units)
    groups = splits * batch * _ceil(rows, tile.rows) * _ceil(columns, tile.columns)
    own = tile.own_rows * tile.own_columns + _LOAD_COST * (tile.own_rows + tile.own_columns)
    own += 4 * _LOAD_COST * (tile.rows + tile.columns) / tile.threads  # for bringing them there
    step = _ceil(groups, units) * tile.threads * tile.depth * own / _LANES
    adding = _DISPATCH + 2 * splits * outputs / (_WORDS_A_CYCLE * units) if splits > 1 else 0
    return (_ceil(_ceil(depth, tile.depth), splits) + 1) * max(step, _LATENCY + step / 2) + adding


def ways(tiles: Sequence[Tile | None], batch: int, rows: int, columns: int, depth: int, *, units: int) -> list[Way]:
    """The ways to run a product, the most promising first. `units` is how many workgroups really run at once."""
    room = max(_MOST_SCRATCH // max(batch * rows * (columns + 3), 1), 1)
    least = max(min(_ceil(depth, _DEEPEST), room), 1)
    splits = [least, *[n for n in (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256) if least < n <= min(room, depth // 32)]]
    found = [(tile, n) for tile in tiles for n in ([1] if tile is None else splits)]
    return sorted(found, key=lambda way: _cost(way, batch, rows, columns, depth, units))


def best_way(tiles: Sequence[Tile | None], batch: int, rows: int, columns: int, depth: int, *, units: int) -> Way:
    return ways(tiles, batch, rows, columns, depth, units=units)[0]
