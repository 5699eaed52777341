"""3×3 convolution by Winograd's method, F(m×m, 3×3), which needs (m + 2)² products for m² outputs instead of 9m².

    Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A        summed over channels, the ⊙ is a batch of (m + 2)² matrix products

The matrices come from evaluating polynomials at m + 1 points and at infinity (Toom and Cook).
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from monotensor.codegen.kernels.stencils import FROM_TILES, TO_TILES, Matrix
from monotensor.codegen.kernels.views import COPY
from monotensor.codegen.memory import typical
from monotensor.codegen.passes.quantized import stored_type
from monotensor.codegen.passes.rewrite import Rewriter
from monotensor.tensors.symbolic import Shape, bounds, ceil_div
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.windows import Widths, padded, unfolded

# Points near 1 in size lose a third as many bits as the usual 1 and 2, and these are still exact in binary.
_POINTS = {2: (0, 1, -1), 4: (0, Fraction(3, 4), Fraction(-3, 4), Fraction(3, 2), Fraction(-3, 2))}
_TRANSFORM_CYCLES = {2: (60, 50), 4: (300, 240)}  # for one vector of channels of one tile: in, and out
_TILES = {"float16": (2, 4), "bfloat16": (2,)}  # for narrow weights, which the transforms must leave enough bits
_CACHED_WEIGHTS = 2 << 20  # bytes of one layer, beyond which its weights are taken to come from memory
TYPICAL_IMAGE = 224  # stands for a height or width that is given at run time
_MARGIN = 1.15  # by which it must win, since its weights are larger and its rounding errors too


@cache
def matrices(m: int) -> tuple[Matrix, Matrix, Matrix]:
    """Aᵀ, G and Bᵀ."""
    points = _POINTS[m]
    others = [[q for q in points if q != p] for p in points]
    scales = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    a = [[*(p**i for p in points), i == m - 1] for i in range(m)]
    g: list[list[Any]] = [
        *([p**i / scale for i in range(3)] for p, scale in zip(points, scales, strict=True)),
        [0, 0, 1],
    ]
    vanishing = [np.polynomial.polynomial.polyfromroots([float(q) for q in roots]) for roots in (*others, points)]
    b = [[*row, *[0] * (m + 2 - len(row))] for row in vanishing]
    return _floats(a), _floats(g), _floats(b)


def _floats(rows: Sequence[Sequence[Any]]) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)


def best_tile(result: Shape, weight: AnyTensor) -> int | None:
    """The quickest m for a result of shape (batch, channels, height, width), or None if the direct way is."""
    batch, outputs, height, width = max(bounds(result[0])[0], 1), *[typical(n, TYPICAL_IMAGE) for n in result[1:]]
    inputs, narrow = int(weight.shape[1]), stored_type(weight.native)
    vectors_in, vectors_out = ceil_div(inputs, 16), ceil_div(outputs, 16)

    def products(count: int, rows: int) -> float:
        # With few rows, the time is that of streaming the weights: a vector in 9 cycles from memory, 2 from cache.
        streaming = 9 if 4 * count * inputs * outputs > _CACHED_WEIGHTS else 2
        return float(int(count * inputs * vectors_out) * max(rows, streaming))

    costs: dict[int | None, float] = {None: products(9, batch * height * width) / _MARGIN}
    for m in _TILES.get(narrow.name, ()) if narrow is not None else _POINTS:
        before, after = _TRANSFORM_CYCLES[m]
        tiles = int(batch * ceil_div(height, m) * ceil_div(width, m))
        sums = (m + 2) ** 2 * 3  # each product's sums are started and stored
        costs[m] = products((m + 2) ** 2, tiles) + tiles * int(vectors_in * before + vectors_out * (after + sums))
    return min(costs, key=costs.__getitem__)


def winograd(t: Rewriter, x: AnyTensor, weight: AnyTensor, padding: Widths, size: Shape, m: int) -> AnyTensor:
    """Convolve `x`, whose channels are last, with a constant weight. `size` is the result's height and width."""
    a, g, b = matrices(m)
    (outputs, inputs), points = weight.shape[:2], (m + 2) ** 2
    whole_tiles = tuple(
        (before, after + ceil_div(n, m) * m - n) for (before, after), n in zip(padding, size, strict=True)
    )
    windows = unfolded(t, padded(t, x, (1, 2), whole_tiles), (1, 2), (m + 2, m + 2), (m, m), (1, 1))
    tiles = t.apply(TO_TILES, windows, matrix=b)
    filters = t.from_numpy(np.kron(g, g).astype(x.dtype)) @ weight.permute(2, 3, 1, 0).reshape(9, inputs * outputs)
    if (narrow := stored_type(weight.native)) is not None and np.isfinite(
        t.values(filters.astype(narrow).native)
    ).all():
        filters = filters.astype(narrow).astype(x.dtype)
        tiles = tiles.astype(narrow).astype(x.dtype) if narrow.name == "bfloat16" and stored_type(x.native) else tiles
    # A row of tiles lies together, before the products and after, so each thread keeps to its own part of the memory.
    by_point = tiles.reshape(tiles.shape[0] * tiles.shape[1], points, *tiles.shape[4:]).swapaxes(0, 1)
    sums = t.apply(COPY, (by_point @ filters.reshape(points, 1, inputs, outputs)).swapaxes(0, 1))
    return t.apply(FROM_TILES, sums.reshape(*tiles.shape[:-1], outputs), matrix=a, size=size)
