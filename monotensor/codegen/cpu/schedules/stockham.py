"""The complex Fourier transform of one row in working memory, in passes that all run along whole vectors.

The row is a matrix. Its columns are transformed, one in each lane; it is transposed and turned by the twiddles; and
its columns are transformed again. Each of Stockham's passes goes from one copy to the other, so the result is in order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from monotensor.codegen.cpu.schedules.butterflies import Complex, butterfly
from monotensor.codegen.cpu.schedules.strips import Strip
from monotensor.codegen.loops.builder import Builder
from monotensor.codegen.loops.ir import Buffer
from monotensor.tensors.dtypes import DType
from monotensor.tensors.fourier import roots
from monotensor.tensors.symbolic import Size, minimum

_LARGEST_RADIX = 10  # unless it is prime: larger ones save passes, but spill registers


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


def transform(k: Builder, x: Planes, spare: Planes, n: int, sign: int) -> tuple[Planes, Planes]:
    """Transform `x`. Give the copy that has the result, and the other one."""
    height = _best_height(n, k.target.lanes(x.buffer.dtype))
    width = n // height
    x, spare = _columns(k, x, spare, height, width, sign, None)
    _transpose(k, x, spare, height, width)
    twiddles = Planes.table(k, x.buffer.dtype, roots(sign * np.outer(np.arange(width), np.arange(height)), n))
    return _columns(k, spare, x, width, height, sign, twiddles)


def _columns(
    k: Builder, x: Planes, y: Planes, height: int, width: int, sign: int, factors: Planes | None
) -> tuple[Planes, Planes]:
    """Transform each column of `x * factors`. A pass leaves `radix` times as many columns, that much shorter."""
    dtype = x.buffer.dtype
    for radix in _radices(height):
        rest = height // radix
        angles = sign * np.outer(np.arange(rest), np.arange(radix))
        twiddles = Planes.table(k, dtype, roots(angles, height)) if rest > 1 else None
        with k.loop(rest) as row, covering(k, width, k.target.lanes(dtype)) as strip:
            places = [(row + j * rest) * width + strip.start for j in range(radix)]
            terms = [x.load(at, strip.lanes) for at in places]
            if factors is not None:
                terms = [term * factors.load(at, strip.lanes) for term, at in zip(terms, places, strict=True)]
            for j, term in enumerate(butterfly(terms, sign)):
                turned = term * twiddles.load(row * radix + j) if j and twiddles is not None else term
                y.store((row * radix + j) * width + strip.start, turned)
        x, y, height, width, factors = y, x, rest, width * radix, None
    return x, y


def _transpose(k: Builder, x: Planes, y: Planes, height: int, width: int) -> None:
    lanes = _lanes_within(min(height, width), k.target.lanes(x.buffer.dtype))
    with k.loop(2) as part, covering(k, width, lanes) as across, covering(k, height, lanes) as down:
        source = x.start + part * x.plane + down.start * width + across.start
        target = y.start + part * y.plane + across.start * height + down.start
        square = [k.load(x.buffer, source + row * width, lanes) for row in range(lanes)]
        for row, column in enumerate(k.transposed(square)):
            k.store(y.buffer, target + row * height, column)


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

    return min((height for height in range(2, n) if n % height == 0), key=cost)
