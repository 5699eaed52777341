"""The op cases of updates, scatters, padding and selection by data."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import monotensor as mt
from monotensor.testing.awkward import CUBES, FILLED_CUBES, FILLED_GRIDS, GRIDS, LENGTHS, LMN, MN, alike, at
from monotensor.testing.operands import (
    DTYPES,
    Array,
    Case,
    Function,
    Operand,
    Shape,
    Sizes,
    between,
    edges,
)

UFUNCS: dict[str, Any] = {"set": None, "add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
SMALL = at("m n", (7, 19), (0, 5), (5, 0), (1, 1), (17, 16), (3, 65))


def updated(x: Array, key: Any, values: Any, how: str = "set") -> Array:
    """`x.at[key]`, for tensors and for arrays."""
    if isinstance(x, mt.Tensor):
        return getattr(x.at[key], how)(values)
    result = x.copy()
    if how == "set":
        result[key] = values
    else:
        UFUNCS[how].at(result, key, values)
    return result


def indices(shape: Shape, size: int = 7) -> Operand:
    return Operand(shape, "int64", between(-size, size))


def whole(shape: Shape, dtype: str = "float32", high: int = 4) -> Operand:
    """Small whole numbers, which repeat, and on which float arithmetic is exact."""
    return Operand(shape, dtype, lambda rng, shape, dtype: rng.integers(0, high, shape))


def updates() -> Iterator[Case]:
    key: Any

    def case(name: str, function: Function, operands: Sequence[Operand], sizes: Sizes) -> Case:
        return Case(name, function, function, tuple(operands), sizes)

    def doubled(x: Array, key: Any) -> Array:
        return updated(x, key, x[key] * 2), updated(x, key, 3, "add")

    for key in (np.s_[...], np.s_[1:, :2], np.s_[:, ::-1, -3:], np.s_[::2, None, 1::3], np.s_[..., 5:1:-2], np.s_[9:]):
        yield case(f"slices {key}", partial(doubled, key=key), [LMN], CUBES)
    for key in (0, np.s_[:, -1], np.s_[0, ::2, -1], np.s_[[0, -1], :, [0]], np.s_[1:, [0], None], np.s_[0, :, [0, 0]]):
        yield case(f"places {key}", partial(doubled, key=key), [LMN], FILLED_CUBES)
    for dtype, how in zip(DTYPES, [*UFUNCS] * 3, strict=False):
        operands = [whole((7, "n"), dtype), indices(("m",)), whole(("m", "n"), dtype, 2)]
        yield case(f"{how} rows of {dtype}", partial(updated, how=how), operands, SMALL)
    for how in UFUNCS:
        operands = [whole(("m", 7)), indices(("n",)), whole(("m", "n"), high=2)]
        yield case(f"{how} columns", lambda x, i, v, how=how: updated(x, np.s_[:, i], v, how), operands, SMALL)
    operands = [whole((7, "l", 7)), indices(("m", 1)), indices(("n",))]
    yield case("apart", lambda x, i, j: updated(x, np.s_[i, 1:, j], 1, "add"), operands, CUBES)
    yield case(
        "mask", lambda x: (updated(x, x > 0, 0), updated(x, x[:, :, 0] > 0, x[0, 0], "max")), [LMN], FILLED_CUBES
    )
    operands = [LMN, Operand(("m",), "bool")]
    yield case("mask and slices", lambda x, mask: updated(x, np.s_[1:, mask, ::2], 2, "multiply"), operands, CUBES)
    mask = np.arange(7) % 3 == 0
    yield case(
        "known mask", lambda x: (x[1:, mask], *doubled(x, np.s_[:, mask])), [Operand(("m", 7))], at("m", 5, 0, 1)
    )


def scatters() -> Iterator[Case]:
    function: Function
    reference: Function

    def case(name: str, function: Function, reference: Function, *operands: Operand, sizes: Sizes = SMALL) -> Case:
        return Case(name, function, reference, operands, sizes)

    def along(x: Array, i: Array) -> Array:
        return np.arange(len(i))[:, None], i

    x, i, v = whole(("m", 7)), indices(("m", "n")), whole(("m", "n"), high=2)
    yield case("gather", lambda x, i: x.gather(1, i[1:]), lambda x, i: x[along(x, i[1:])], x, i)
    for how, function in {
        "set": lambda x, i, v: x.scatter(1, i, v),
        "add": lambda x, i, v: x.scatter_add(-1, i, v),
        "max": lambda x, i, v: x.scatter_reduce(1, i, v, "amax"),
    }.items():
        yield case(f"scatter {how}", function, lambda x, i, v, how=how: updated(x, along(x, i), v, how), x, i, v)
    yield case("put", lambda x, i: mt.put_along_axis(x, i, 9), lambda x, i: updated(x, along(x, i), 9), x, i)
    yield case("one_hot", lambda i: mt.one_hot(i, 7), lambda i: np.eye(7, dtype="float32")[i], i)
    function = lambda x, i, v: (x.index_select(1, i), x.index_add(1, i, v))  # noqa: E731
    reference = lambda x, i, v: (x[:, i], updated(x, np.s_[:, i], v, "add"))  # noqa: E731
    yield case("whole slices", function, reference, x, indices(("n",)), v)
    function = lambda x, i: (mt.gather_nd(x, i), mt.scatter_nd(x, i, 1, "sum"))  # noqa: E731
    reference = lambda x, i: (x[(*i.T,)], updated(x, (*i.T,), 1, "add"))  # noqa: E731
    yield case("coordinates", function, reference, whole((7, 7, "n")), indices(("m", 2)))
    function = lambda x, t: (mt.dynamic_slice(x, t, 3, 1), mt.dynamic_update_slice(x, -x[:, :2], t, -1))  # noqa: E731
    reference = lambda x, t: (x[:, t : t + 3], updated(x, np.s_[:, t : t + 2], -x[:, :2]))  # noqa: E731
    yield case("offsets", function, reference, x, Operand((), "int32", between(0, 5)), sizes=at("m", 5, 0, 1, 70))


def extensions() -> Iterator[Case]:
    roomy = at("m n", (7, 67), (4, 4), (17, 16), (5, 4097))
    for mode in ("edge", "reflect", "symmetric", "wrap"):
        yield alike(mode, lambda xp, x, mode=mode: xp.pad(x, ((1, 3), (2, 0)), mode), [MN], roomy)
        narrow = [Operand((3, 1, 2), "int16")]
        yield alike(f"{mode} beyond the axis", lambda xp, x, mode=mode: xp.pad(x, (7, 4), mode), narrow)
    for dtype in ("float32", "uint8", "bool"):
        function = lambda xp, x: (xp.pad(x, 1), xp.pad(x, ((0, 2), (17, 0)), constant_values=1))  # noqa: E731
        yield alike(f"constant {dtype}", function, [Operand(("m", "n"), dtype)], GRIDS)
    yield alike("padded by a tensor", lambda xp, x, v: xp.pad(x, 2, constant_values=v), [MN, Operand(())], SMALL)
    for name, function in {
        "tile": lambda xp, x: (xp.tile(x, 2), xp.tile(x, (2, 3, 1, 1))),
        "repeat": lambda xp, x: (xp.repeat(x, 2), x.repeat(3, axis=1), xp.repeat(x, 0, 0)),
        "roll": lambda xp, x: (xp.roll(x, 3), xp.roll(x, (-1, 40), (0, 2)), xp.roll(x, 1, (1, 1))),
        "diff": lambda xp, x: (xp.diff(x), xp.diff(x, 2, 1), xp.diff(x > 0, axis=0, prepend=True)),
        "triangles": lambda xp, x: (xp.tril(x), xp.triu(x, 2), xp.tril(x > 0, -1)),
        "diagonal": lambda xp, x: (xp.diagonal(x), xp.diagonal(x, 2, 2, 1), xp.diagonal(x, -1, 1, 2)),
        "eye": lambda xp, x: xp.eye(x.shape[1], x.shape[2], 1, x.dtype),
        "unstack": lambda xp, x: xp.unstack(xp.stack([x, -x], 1), axis=1),
    }.items():
        yield alike(name, function, [LMN], CUBES)
    vectors = [Operand(("m",)), Operand(("n",))]
    yield alike("meshgrid", lambda xp, a, b: (*xp.meshgrid(a, b, a), *xp.meshgrid(a, b, indexing="ij")), vectors, SMALL)
    yield alike("diag", lambda xp, a, b: (xp.diag(a), xp.diag(b, -2), xp.diag(a, 1)), vectors, SMALL)
    windows = lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 0)[::2]  # noqa: E731
    yield Case("unfold", lambda x: x.unfold(0, 3, 2), windows, (MN,), roomy)
    thirds = lambda x: tuple(np.split(x, np.array([1, 2]) * -(-x.shape[1] // 3), 1))  # noqa: E731
    yield Case("chunk", lambda x: tuple(x.chunk(3, 1)), thirds, (MN,), at("m n", (2, 8), (0, 3), (3, 48)))


def selections() -> Iterator[Case]:
    function: Function

    def filled(found: Array, size: int, value: Any = 0) -> Array:
        return np.concatenate([found, np.full((size - len(found), *found.shape[1:]), value, found.dtype)])

    def distinct(x: Array) -> Array:
        values, first, inverse, counts = np.unique(x, True, True, True)
        return filled(values, 400, 7), filled(first, 400), inverse, filled(counts, 400)

    def case(name: str, function: Function, reference: Function, *operands: Operand, sizes: Sizes = SMALL) -> Case:
        return Case(name, function, reference, operands, sizes)

    x, counts = whole(("m", "n")), whole(("n",), "int32")
    function = lambda x: mt.argwhere(x, size=x.size + 1, fill_value=-1)  # noqa: E731
    yield case("argwhere", function, lambda x: filled(np.argwhere(x), x.size + 1, -1), x)
    yield case("masked_select", lambda x: x.masked_select(x > 0, size=300), lambda x: filled(x[x > 0], 300), MN)
    function = lambda x: x.masked_scatter(x > 0, -x)  # noqa: E731
    yield case("masked_scatter", function, lambda x: updated(x, x > 0, -x.ravel()[: (x > 0).sum()]), MN)
    function = partial(mt.unique, return_index=True, return_inverse=True, return_counts=True, size=400, fill_value=7)
    yield case("unique", function, distinct, Operand(("m", "n"), "float32", edges))
    function = lambda x, n: mt.repeat(x, n, 0, size=200)  # noqa: E731
    yield case("counted repeat", function, lambda x, n: filled(x.repeat(n, 0), 200), Operand(("n", "m")), counts)
    yield case("bincount", partial(mt.bincount, size=5), partial(np.bincount, minlength=5), counts, sizes=LENGTHS)
    for dtype, side in product(("float32", "uint8"), ("left", "right")):
        operands = [Operand((size,), dtype, edges) for size in "mn"]
        function = lambda xp, a, b, side=side: xp.searchsorted(xp.sort(a), b, side)  # noqa: E731
        yield alike(f"searchsorted {dtype} {side}", function, operands, at("m n", (33, 70)) + GRIDS)
    yield alike("isin", lambda xp, a, b: xp.isin(a, b), [whole(("m", "n"), high=30), whole(("n",), high=30)], SMALL)
    yield alike("sort", lambda xp, x: (xp.sort(x, 0), xp.argsort(x, 1, stable=True)), [whole(("l", "m", "n"))], CUBES)
    function = lambda x: (x.sort(0, descending=True)[:1], *x.topk(1, 0))  # noqa: E731
    yield case("topk", function, lambda x: (*[x.max(0)[None]] * 2, x.argmax(0)[None]), x, sizes=FILLED_GRIDS)
    function = lambda xp, x: (xp.median(x, 1), xp.quantile(x, [0.1, 1], (0, 2), keepdims=True))  # noqa: E731
    yield alike("quantile", function, [LMN], FILLED_CUBES, 8, True)
