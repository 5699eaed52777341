"""The complex Fourier transform of rows in working memory, in passes that all run along whole vectors.

A row is a matrix. Its columns are transformed, one in each lane; it is transposed and turned by the twiddles; and
its columns are transformed again. Each of Stockham's passes goes from one copy to the other, so the result is in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from monotensor.codegen.cpu.schedules.butterflies import Complex, butterfly
from monotensor.codegen.loops.builder import Builder
from monotensor.codegen.loops.ir import Buffer
from monotensor.codegen.loops.strips import Strip
from monotensor.tensors.dtypes import DType
from monotensor.tensors.fourier import roots
from monotensor.tensors.symbolic import Size, minimum

Factors: TypeAlias = Callable[[Size, int, Strip], Complex]  # for a butterfly, and one of its terms

_LARGEST_RADIX = 10  # unless it is prime: larger ones save passes, but spill registers
LARGEST_TABLE = 4096  # twiddles: more are slow to compile and crowd the cache, so they are made as products


@dataclass(frozen=True, eq=False)
class Planes:
    """Complex numbers in memory: the real parts from `start`, and the imaginary ones `plane` further on."""

    k: Builder
    buffer: Buffer
    start: Size
    plane: int

    @staticmethod
    def table(k: Builder, dtype: DType, values: NDArray[np.complex128]) -> Planes:
        return Planes(k, k.table(dtype, np.stack([values.real, values.imag]).ravel().tolist()), 0, values.size)

    def after(self, offset: Size) -> Planes:
        return replace(self, start=self.start + offset)

    def load(self, at: Size, lanes: int = 1) -> Complex:
        return Complex(*(self.k.load(self.buffer, self.start + at + part, lanes) for part in (0, self.plane)))

    def store(self, at: Size, x: Complex) -> None:
        self.k.store(self.buffer, self.start + at, x.real)
        self.k.store(self.buffer, self.start + at + self.plane, x.imag)


def _lanes_within(extent: int, lanes: int) -> int:
    return min(lanes, 1 << extent.bit_length() - 1)


@contextmanager
def covering(k: Builder, extent: int, lanes: int) -> Iterator[Strip]:
    """A loop of strips without masks. The last one overlaps its neighbour, so the body must bear being repeated."""
    lanes = _lanes_within(extent, lanes)
    with k.loop(-(-extent // lanes)) as step:
        start = step * lanes
        yield Strip(
            k.bind(k.size(minimum(start, extent - lanes)), extent - lanes + 1) if extent % lanes else start, lanes
        )


def transform(k: Builder, x: Planes, spare: Planes, n: int, sign: int) -> Planes:
    """Transform one row of `x`. Give the copy that has the result."""
    height = _best_height(n, k.target.lanes(x.buffer.dtype))
    width = n // height
    x, spare = _columns(k, x, spare, height, width, sign, None)
    _transpose(k, x, spare, height, width, (width, height))
    return _columns(k, spare, x, width, height, sign, _twiddles(k, x.buffer.dtype, width, height, sign))[0]


def transform_rows(k: Builder, x: Planes, spare: Planes, n: int, sign: int, rows: int, pitch: int) -> Planes:
    """Transform several short rows, one in each lane."""
    _transpose(k, x, spare, rows, n, (pitch, rows))
    x, spare = _columns(k, spare, x, n, rows, sign, None)
    _transpose(k, x, spare, n, rows, (rows, pitch))
    return spare


def _twiddles(k: Builder, dtype: DType, height: int, width: int, sign: int) -> Factors:
    """exp(sign 2πi row column / n), where the row is `low + j rest` in the first pass."""
    n, rest = height * width, height // _radices(height)[0]

    def table(rows: range) -> Callable[[Size, Strip], Complex]:
        planes = Planes.table(k, dtype, roots(sign * np.outer(rows, np.arange(width)), n))
        return lambda row, strip: planes.load(row * width + strip.start, strip.lanes)

    if n <= LARGEST_TABLE:
        whole = table(range(height))
        return lambda low, j, strip: whole(low + j * rest, strip)
    period = math.isqrt(rest)
    fine, middle, coarse = table(range(period)), table(range(0, rest, period)), table(range(0, height, rest))

    def factor(low: Size, j: int, strip: Strip) -> Complex:
        shared = fine(low % period, strip) * middle(low // period, strip)
        return shared * coarse(j, strip) if j else shared

    return factor


def _columns(
    k: Builder, x: Planes, y: Planes, height: int, width: int, sign: int, factors: Factors | None
) -> tuple[Planes, Planes]:
    """Transform each column of `x * factors`. A pass leaves `radix` times as many columns, that much shorter."""
    dtype = x.buffer.dtype
    for radix in _radices(height):
        rest = height // radix
        angles = sign * np.outer(np.arange(rest), np.arange(radix))
        twiddles = Planes.table(k, dtype, roots(angles, height)) if rest > 1 else None
        with k.loop(rest) as row, covering(k, width, k.target.lanes(dtype)) as strip:
            terms = [x.load((row + j * rest) * width + strip.start, strip.lanes) for j in range(radix)]
            if factors is not None:
                terms = [term * factors(row, j, strip) for j, term in enumerate(terms)]
            for j, term in enumerate(butterfly(terms, sign)):
                turned = term * twiddles.load(row * radix + j) if j and twiddles is not None else term
                y.store((row * radix + j) * width + strip.start, turned)
        x, y, height, width, factors = y, x, rest, width * radix, None
    return x, y


def _transpose(k: Builder, x: Planes, y: Planes, height: int, width: int, pitches: tuple[int, int]) -> None:
    lanes = _lanes_within(min(height, width), k.target.lanes(x.buffer.dtype))
    with k.loop(2) as part, covering(k, width, lanes) as across, covering(k, height, lanes) as down:
        source = x.start + part * x.plane + down.start * pitches[0] + across.start
        target = y.start + part * y.plane + across.start * pitches[1] + down.start
        square = [k.load(x.buffer, source + row * pitches[0], lanes) for row in range(lanes)]
        for row, column in enumerate(k.transposed(square)):
            k.store(y.buffer, target + row * pitches[1], column)


@cache
def _radices(n: int) -> tuple[int, ...]:
    """The fewest and most even factors, largest first, because each pass widens the rows of the next."""
    factors = [factor for factor in range(2, n + 1) if n % factor == 0]
    usable = [factor for factor in factors if factor <= _LARGEST_RADIX] or factors[:1]
    ways = [tuple(sorted((factor, *_radices(n // factor)), reverse=True)) for factor in usable]
    return min(ways, key=lambda way: (len(way), sum(way)), default=())


def _best_height(n: int, lanes: int) -> int:
    """The shape of the matrix that takes the fewest vectors through its passes."""

    def vectors(width: int, lanes: int) -> float:
        lanes = _lanes_within(width, lanes)
        return -(-width // lanes) / width * (1.25 if width % lanes else 1)  # these straddle cache lines

    def passes(height: int, width: int) -> float:
        total = 0.0
        for radix in _radices(height):
            total, width = total + vectors(width, lanes) * (1 + radix / 8), width * radix
        return total

    def cost(height: int) -> float:
        width = n // height
        side = _lanes_within(min(height, width), lanes)
        return passes(height, width) + passes(width, height) + 1.5 * side * vectors(height, side) * vectors(width, side)

    # A long row is kept nearly square, for small tables. With primes under 6², that still leaves a divisor.
    heights = range(2, n) if n <= LARGEST_TABLE else range(math.isqrt(n) // 6, math.isqrt(n) + 1)
    return min((height for height in heights if n % height == 0), key=cost)
