"""The op cases of whole rows: cumulative operations, sorting and `top_k`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from monotensor.tensors import dispatch
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType
from monotensor.tensors.symbolic import Size
from monotensor.testing import peers
from monotensor.testing.operands import (
    FLOATS,
    Array,
    Case,
    Draw,
    Function,
    Namespace,
    Operand,
    Sizes,
    between,
    edges,
    ordinary,
)
from monotensor.testing.references import wide

UFUNCS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
_DTYPES = (*FLOATS, "int32", "uint8", "bool")
_DRIFT = 512  # of a sum that is taken term by term, as NumPy's is


def cumulative(x: Array, axis: Any, combine: str) -> Array:
    return dispatch.run(Backend.cumulative, x, axis=axis, combine=combine)


def sort(x: Array) -> Array:
    return dispatch.run(Backend.sort, x)


def argsort(x: Array, descending: bool = False) -> Array:
    return dispatch.run(Backend.argsort, x, descending=descending)


def top_k(x: Array, k: Size, largest: bool = True) -> Array:
    return dispatch.run(Backend.top_k, x, k=k, largest=largest)


def accumulated(x: Array, axis: Any, combine: str) -> Array:
    return UFUNCS[combine].accumulate(x, axis, x.dtype)


def order(x: Array, descending: bool = False, k: int | None = None) -> Array:
    """Stable in both directions. Elements are replaced by their ranks, among which every NaN is one."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, kind="stable")[..., :k]


def plain_scan(axis: Any, combine: str) -> Function:
    name = {"add": "cumsum", "multiply": "cumprod", "maximum": "cummax", "minimum": "cummin"}[combine]

    def torch(xp: Namespace, x: Array) -> Array:
        return (
            getattr(xp, name)(x, axis, dtype=x.dtype)
            if name in ("cumsum", "cumprod")
            else getattr(xp, name)(x, axis)[0]
        )

    return peers.either(partial(accumulated, axis=axis, combine=combine), torch)


def plain_argsort(descending: bool) -> Function:
    def numpy(x: Array) -> Array:
        return np.argsort(_reversed(x) if descending else x, kind="stable")

    return peers.either(numpy, lambda xp, x: xp.argsort(x, descending=descending, stable=True))


def plain_top_k(k: int, largest: bool = True) -> Function:
    """Neither library says which of equal elements it takes, so these agree with us only where there are no ties."""

    def numpy(x: Array) -> Array:
        x = _reversed(x) if largest else x
        best = np.argpartition(x, k - 1)[..., :k]
        return np.take_along_axis(best, np.argsort(np.take_along_axis(x, best, -1)), -1)

    return peers.either(numpy, lambda xp, x: xp.topk(x, k, largest=largest)[1])


def _reversed(x: Array) -> Array:
    return -x if x.dtype.kind == "f" else ~x


def distinct(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Rows without ties, where the dtype has enough values."""
    return rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1).astype(dtype)


def rare(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """About one edge value in a row."""
    return np.where(rng.random(shape) * max(shape) < 1, edges(rng, shape, dtype), ordinary(rng, shape, dtype))


def odd(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Integers whose product never wraps to 0."""
    return ordinary(rng, shape, dtype) | dtype.type(1)


def patterns(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Rows that in turn ascend, descend, are constant, rise and fall, and have three values."""
    rising = np.sort(ordinary(rng, shape, dtype))
    peaked = np.concatenate([rising[:, ::2], rising[:, 1::2][:, ::-1]], axis=1)
    kinds = [rising, rising[:, ::-1], np.ones(shape), peaked, rng.integers(0, 3, shape)]
    return np.choose(np.arange(shape[0])[:, None] % len(kinds), kinds)


def _grids(*shapes: tuple[int, int]) -> Sizes:
    return tuple({"m": m, "n": n} for m, n in shapes)


_SHORT = [(3, n) for n in (1, 2, 3, 16, 17, 64, 65, 128, 257)]
ROWS = _grids((5, 1031), (0, 5), (5, 0), (900, 7), *_SHORT, (1, 32769), (1, 70001))
WIDE_ROWS = _grids((5, 1031), (0, 40), (300, 40), (3, 65), (3, 129), (2, 65537))
SCANS = _grids((37, 531), (0, 5), (5, 0), (1, 1), (3, 16), (900, 3), (2, 65537), (70001, 2), (3, 2100))


def _scans() -> Iterator[Case]:
    def case(
        combine: str, dtype: str, axis: int, values: Draw = ordinary, tolerance: float = 0, sizes: Sizes = SCANS
    ) -> Case:
        function, reference = (partial(f, axis=axis, combine=combine) for f in (cumulative, accumulated))
        name, x = (
            f"cumulative {combine} {dtype} {axis}",
            Operand(("m", "n"), dtype, values, typical=ordinary if values is rare else None),
        )
        return Case(
            name,
            function,
            wide(reference) if tolerance else reference,
            (x,),
            sizes,
            tolerance,
            combine == "add" and tolerance > 0,
            plain_scan(axis, combine),
        )

    for dtype, axis in product(_DTYPES, (0, 1)):
        floats = dtype in FLOATS
        yield case("add", dtype, axis, rare, _DRIFT * floats)
        if floats:
            yield case("multiply", dtype, axis, between(0.95, 1.05), 256, SCANS[:6])
        elif dtype in ("int32", "bool"):
            yield case("multiply", dtype, axis, odd)
        if floats or dtype in ("int32",):
            yield from (case(combine, dtype, axis, rare) for combine in ("maximum", "minimum"))
    cubes = tuple(dict(zip("lmn", shape, strict=True)) for shape in [(3, 5, 19), (2, 0, 3), (1, 1, 1), (40, 33, 2)])
    for axis in range(3):

        def fused(scan: Function, x: Array, axis: Any = axis) -> Array:
            return scan(x[::-1] * 3, axis, "add") + 1, scan(x.T, axis, "maximum")

        x = Operand(("l", "m", "n"), "int32")
        yield Case(f"cumulative of views {axis}", partial(fused, cumulative), partial(fused, accumulated), (x,), cubes)


def _sorts() -> Iterator[Case]:
    inputs = [(dtype, edges) for dtype in _DTYPES[:-1]] + [("float32", patterns)]
    for number, (dtype, values) in enumerate(inputs):
        x, label = (Operand(("m", "n"), dtype, values),), f"{dtype} {values.__name__}"
        yield Case(f"sort {label}", sort, np.sort, x, ROWS, peer=peers.named("sort"))
        for down in (False, True) if number == 0 else (number % 2 == 1,):
            function, reference = partial(argsort, descending=down), partial(order, descending=down)
            yield Case(f"argsort {label} {down}", function, reference, x, ROWS, peer=plain_argsort(down))
            function, reference = partial(top_k, k=5, largest=not down), partial(order, descending=not down, k=5)
            untied, peer = (replace(x[0], typical=distinct),), plain_top_k(5, not down)
            yield Case(f"top_k {label} {not down}", function, reference, untied, WIDE_ROWS, peer=peer)
    x = (Operand(("m", "n"), values=rare),)
    for k, sizes in ((1, WIDE_ROWS), (300, _grids((2, 9001), (3, 300), (1, 65537)))):
        yield Case(
            f"top_k {k}",
            partial(top_k, k=k),
            partial(order, descending=True, k=k),
            x,
            sizes,
            peer=plain_top_k(k),
        )
    yield Case("top_k half", lambda x: top_k(x, x.shape[1] // 2), lambda x: order(x, True, x.shape[1] // 2), x, ROWS)
    yield Case("sort of columns", lambda x: sort(-x.T).T, lambda x: np.sort(-x, 0), x, ROWS[:5])
    yield Case("argsort of a view", lambda x: argsort(x[:, ::-2]), lambda x: order(x[:, ::-2]), x, ROWS[:5])


def _whole_vectors() -> Iterator[Case]:
    """One row, which the benchmark makes a million long."""
    function: Function
    reference: Function
    x, sizes = (Operand(("n",)),), ({"n": 70001}, {"n": 20})
    function, reference = (partial(f, axis=0, combine="add") for f in (cumulative, accumulated))
    yield Case("cumulative of a vector", function, wide(reference), x, sizes, _DRIFT, True, plain_scan(0, "add"))
    yield Case("sort of a vector", sort, np.sort, x, sizes, peer=peers.named("sort"))
    yield Case("argsort of a vector", argsort, order, x, sizes, peer=plain_argsort(False))
    function, reference = partial(top_k, k=10), partial(order, descending=True, k=10)
    yield Case("top_k of a vector", function, reference, x, sizes, peer=plain_top_k(10))
    function, reference = (lambda x: top_k(x, x.size // 50 + 1)), lambda x: order(x, True, x.size // 50 + 1)
    peer = lambda xp, x: plain_top_k(len(x) // 50 + 1)(xp, x)  # noqa: E731
    yield Case("top_k of a fiftieth", function, reference, (replace(x[0], typical=distinct),), sizes, peer=peer)


def orderings() -> Iterator[Case]:
    yield from _scans()
    yield from _sorts()
    yield from _whole_vectors()
