"""The op cases of elementwise functions, views, gathers, reductions, products and attention."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

import monotensor as mt
from monotensor import nn
from monotensor.tensors.dtypes import DType
from monotensor.testing import peers
from monotensor.testing import references as ref
from monotensor.testing.awkward import CUBES, FILLED_CUBES, FILLED_GRIDS, GRIDS, LENGTHS, LMN, MN, alike, at
from monotensor.testing.operands import (
    DTYPES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Array,
    Case,
    Draw,
    Function,
    Namespace,
    Operand,
    Shape,
    Sizes,
    between,
    edges,
    ordinary,
)
from monotensor.testing.references import wide


def elementwise() -> Iterator[Case]:
    def case(
        name: str,
        dtype: str,
        count: int,
        reference: Function | None = None,
        tolerance: float = 0,
        values: Draw = edges,
        function: Function | None = None,
    ) -> Case:
        inside = between(1, 8) if dtype in INTEGERS or name == "acosh" else between(0.1, 0.9)  # of every domain
        operands = (Operand(("n",), dtype, values, typical=None if dtype == "bool" else inside),) * count
        peer = peers.named(name) if function is None else peers.functional(name)
        function, reference = function or getattr(mt, name), reference or getattr(np, name)
        return Case(f"{name} {dtype}", function, reference, operands, LENGTHS, tolerance, peer=peer)

    for names, count, dtypes in (
        ("add multiply maximum minimum equal not_equal less less_equal greater greater_equal", 2, DTYPES),
        ("logical_and logical_or logical_xor", 2, ("bool", "float32", "int16")),
        ("logical_not isnan isinf isfinite", 1, ("bool", *FLOATS, "uint8")),
        ("subtract", 2, NUMBERS),
        ("negative abs sign square", 1, NUMBERS),
        ("bitwise_and bitwise_or bitwise_xor", 2, (*INTEGERS, "bool")),
        ("bitwise_invert", 1, (*INTEGERS, "bool")),
        ("floor ceil trunc round", 1, (*FLOATS, "int32")),
        ("sqrt reciprocal", 1, FLOATS),
        ("divide remainder floor_divide", 2, FLOATS),
        ("where clip", 3, DTYPES),
    ):
        yield from (case(name, dtype, count) for name, dtype in product(names.split(), dtypes))
    for (name, reference), dtype in product(ref.INTEGER_BINARY.items(), INTEGERS):
        yield case(name, dtype, 2, reference)
    for dtype in FLOATS:
        for name in ("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
            yield case(name, dtype, 1, wide(getattr(np, name)), 5)
        for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "hypot", "pow"):
            yield case(name, dtype, getattr(np, name).nin, wide(getattr(np, name)), 5)
        yield case("erf", dtype, 1, wide(ref.erf), 5)
        yield case("sigmoid", dtype, 1, wide(ref.sigmoid), 5)
        yield case("rsqrt", dtype, 1, wide(lambda x: 1 / np.sqrt(x)), 2)
        yield case("relu", dtype, 1, lambda x: np.maximum(x, 0), function=nn.relu)
        yield case("gelu", dtype, 1, wide(ref.gelu), 16, between(-2, 6), nn.gelu)
        yield case("silu", dtype, 1, wide(lambda x: x * ref.sigmoid(x)), 6, between(-20, 20), nn.silu)
        yield case("softplus", dtype, 1, wide(lambda x: np.logaddexp(x, 0)), 6, between(-20, 20), nn.softplus)


def casts() -> Iterator[Case]:
    for source, dtype in product(DTYPES, DTYPES):
        x, kinds = (Operand(("n",), source, edges, typical=between(0, 100)),), f"{source} {dtype}"
        function, reference = partial(mt.astype, dtype=dtype), partial(ref.astype, dtype=dtype)
        yield Case(f"astype {kinds}", function, reference, x, LENGTHS, peer=peers.cast(dtype))
        if source != dtype and "bool" not in kinds and np.dtype(source).itemsize == np.dtype(dtype).itemsize:
            view = partial(np.ndarray.view, dtype=dtype)
            peer = lambda xp, x, dtype=dtype: x.view(getattr(xp, dtype))  # noqa: E731
            yield Case(f"bitcast {kinds}", partial(mt.bitcast, dtype=dtype), view, x, LENGTHS, peer=peer)


def views() -> Iterator[Case]:
    for dtype in DTYPES:
        x, scalar = Operand(("m", "n"), dtype), Operand((), dtype)
        yield alike(f"transpose {dtype}", lambda xp, x: x.T, [x], GRIDS)
        yield alike(f"steps {dtype}", lambda xp, x: (x[::-1, 1::2], x[1:, ::-3], x[::2, ::7]), [x], GRIDS)
        yield alike(f"rank 0 {dtype}", lambda xp, a, b: (a * b, a[None], a.max(), a.reshape(())), [scalar, scalar])
        yield alike(f"concat {dtype}", lambda xp, a, b: xp.concat([a, b[:, 1:], a], axis=1), [x, x], GRIDS)
    for name, function in {
        "itself": lambda xp, x: (x, x),
        "permute": lambda xp, x: (xp.permute_dims(x, (2, 0, 1)), xp.moveaxis(x, 0, 1), x.mT),
        "reshape of permute": lambda xp, x: x.T.reshape(x.shape),
        "twice": lambda xp, x: x.T.reshape(x.shape).mT.reshape(x.shape[0] * x.shape[1], x.shape[2]),
        "flat steps": lambda xp, x: x.mT.reshape(x.size)[1::3],
        "flip": lambda xp, x: (xp.flip(x), xp.flip(x, 1)),
        "clamped slices": lambda xp, x: (x[:2, -3:, 5:40], x[5:1:-1, :-1, -70:70:3], x[..., 3:2], x[:, -2::-2]),
        "differences": lambda xp, x: x[..., 1:] - x[..., :-1],
        "new axes": lambda xp, x: xp.squeeze(xp.expand_dims(x, 1)[..., None], 1),
        "broadcast_to": lambda xp, x: xp.broadcast_to(x[:, None], (2, x.shape[0], 3, *x.shape[1:])),
        "stack": lambda xp, x: (xp.stack([x, -x], -1), xp.stack([x, x * x, x], 1)),
        "split": lambda xp, x: (*xp.split(x, [1, 4], 2), *xp.split(xp.concat([x, -x], axis=1), 2, 1)),
        "concat of concat": lambda xp, x: xp.concat([xp.concat([x, x[:0]]), x[::2]]) + 1,
        "ranges": lambda xp, x: xp.where(xp.arange(x.shape[1])[:, None] < xp.arange(x.shape[2]), x, 0),
    }.items():
        yield alike(name, function, [LMN], CUBES)
    yield alike("integer indices", lambda xp, x: (x[0], x[:, -1], x[..., 0], x[-1, 0, -1]), [LMN], FILLED_CUBES)
    for shape in [(), ("n",), ("m", 1), ("l", 1, "n"), ("l", 1, 1), (1, "m", "n")]:
        yield alike(f"broadcast {shape}", lambda xp, a, b: a - b, [LMN, Operand(shape)], CUBES)
    yield alike("outer", lambda xp, a, b: a * b, [Operand(("m", 1)), Operand(("n",))], GRIDS)
    mixed = [Operand(("n", "m"), "bool"), Operand(("n", "m"), "float64"), Operand(("m", "n"), "float64")]
    yield alike("transposed operands", lambda xp, c, a, b: xp.where(c.T, a.T, b), mixed, GRIDS)


def gathers() -> Iterator[Case]:
    def indices(shape: Shape, dtype: str = "int64", size: int = 7) -> Operand:
        return Operand(shape, dtype, between(0 if dtype[0] == "u" else -size, size))

    for dtype, index in zip(DTYPES, INTEGERS * 2, strict=False):
        operands = [Operand((7, "n"), dtype), indices(("m",), index)]
        yield alike(f"rows of {dtype} by {index}", lambda xp, x, i: x[i], operands, GRIDS)
        operands = [Operand(("m", 7), dtype), indices(("n",), index)]
        yield alike(f"columns of {dtype} by {index}", lambda xp, x, i: x[:, i], operands, GRIDS)
    operands = [Operand((7, "l", 7)), indices(("m", 1)), indices(("n",), "int32")]
    for name, function in {
        "apart": lambda xp, x, i, j: x[i, :, j],
        "adjacent": lambda xp, x, i, j: x.swapaxes(0, 1)[:, i, j],
        "beside an integer": lambda xp, x, i, j: x[-2, ::-1, j],
        "gather of gather": lambda xp, x, i, j: (x + 1)[i][..., j],
        "computed indices": lambda xp, x, i, j: xp.take(x, (i + j) % 7, axis=2) * 2,
        "listed indices": lambda xp, x, i, j: x[[6, 0, 0, -1]],
    }.items():
        yield alike(name, function, operands, CUBES)
    table = Operand((300, 40), weight=True)
    yield alike("embedding", lambda xp, w, i: w[i], [table, indices(("m", "n"), size=300)], GRIDS)
    yield alike("one index", lambda xp, w, i: (w[i], xp.take(w, i)), [table, indices(())])
    operands = [Operand(("m", 7)), indices(("m", "n"))]
    yield alike("take_along_axis", lambda xp, x, i: xp.take_along_axis(x, i, 1), operands, GRIDS)
    yield alike("at argmax", lambda xp, x: xp.take_along_axis(x, x.argmax(1)[:, None], 1), [MN], FILLED_GRIDS)


def reductions() -> Iterator[Case]:
    axis: Any
    function: Function

    def method(
        name: str, axis: Any, x: Operand, sizes: Sizes, reference: Function | None = None, tolerance: float = 0
    ) -> Case:
        def function(x: Array) -> Array:
            return getattr(x, name)(axis)

        reference = function if reference is None else partial(reference, axis=axis)
        reference = wide(reference) if tolerance else reference
        label, peer = f"{name} {x.dtype}{x.shape} {axis}", peers.reduction(name, axis)
        return Case(label, function, reference, (x,), sizes, tolerance, tolerance > 0, peer)

    def rare(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.where(rng.random(shape) < 0.05, edges(rng, shape, dtype), ordinary(rng, shape, dtype))

    def sometimes(rng: Generator, shape: tuple[int, ...], dtype: DType, odds: float) -> Array:
        return rng.random(shape) < odds

    for dtype, axis in product(DTYPES, (0, 1)):
        x, floats = Operand(("m", "n"), dtype), dtype in FLOATS
        for name in ("max", "min", "argmax", "argmin"):
            yield method(name, axis, Operand(("m", "n"), dtype, rare, typical=ordinary), FILLED_GRIDS)
        yield method("sum", axis, x, GRIDS, None if floats else partial(np.sum, dtype=np.int64), 24 * floats)
        if not floats:
            yield method("prod", axis, x, GRIDS, partial(np.prod, dtype=np.int64))
            continue
        yield method("prod", axis, Operand(("m", "n"), dtype, between(0.95, 1.05)), GRIDS, None, 128)
        yield method("mean", axis, x, GRIDS, ref.mean, 8)
        yield method("var", axis, x, GRIDS, ref.var, 32)
    for (name, odds), axis in product((("any", 0.1), ("all", 0.9)), (0, 1, None)):
        x = Operand(("m", "n"), "bool", partial(sometimes, odds=odds))
        yield method(name, axis, x, GRIDS)
    for axis in (None, (), 1, (0, 1), (0, 2), (1, 2)):
        yield method("sum", axis, LMN, CUBES, None, 24)
        yield method("max", axis, LMN, FILLED_CUBES)
    yield method("argmin", None, LMN, FILLED_CUBES)
    yield method("std", (0, 2), LMN, CUBES, lambda x, axis: np.sqrt(ref.var(x, axis)), 16)
    for name, function in {
        "sum of a view": lambda xp, x: x.T[::2, ::-1].sum(1),
        "sum of sum": lambda xp, x: (x.sum(2) * 2).sum(0, keepdims=True),
        "centred both ways": lambda xp, x: x - x.sum(2, keepdims=True) - x.sum(1, keepdims=True),
        "sum of a broadcast": lambda xp, x: xp.broadcast_to(x[..., None], (*x.shape, 5)).sum((1, 3)),
        "sum of ones": lambda xp, x: xp.ones_like(x).sum(1),
    }.items():
        yield alike(name, function, [LMN], CUBES, 24, True)


def norms() -> Iterator[Case]:
    function: Function
    reference: Function
    for name, dtype, axis in product(("softmax", "log_softmax"), FLOATS, (0, 1)):
        function, reference = (partial(getattr(home, name), axis=axis) for home in (mt, ref))
        x, peer = (Operand(("m", "n"), dtype),), peers.named(name, dim=axis)
        yield Case(f"{name} {dtype} {axis}", function, wide(reference), x, GRIDS, 32, name != "softmax", peer)
    function, reference = partial(mt.softmax, axis=1), wide(partial(ref.softmax, axis=1))
    yield Case("softmax inside", function, reference, (LMN,), CUBES, 32, peer=peers.named("softmax", dim=1))
    for dtype in FLOATS:
        operands = (Operand(("m", "n"), dtype), Operand(("n",), dtype), Operand(("n",), dtype))
        function, reference = (lambda x, w, b: mt.layer_norm(x, None, w, b)), lambda x, w, b: ref.layer_norm(x) * w + b
        peer = lambda xp, x, w, b: xp.layer_norm(x, w.shape, w, b)  # noqa: E731
        yield Case(f"layer_norm {dtype}", function, wide(reference), operands, GRIDS, 32, True, peer)
    function, reference = (lambda x: mt.layer_norm(x + x, x.shape[1:])), lambda x: ref.layer_norm(x + x, (1, 2))
    peer = lambda xp, x: xp.layer_norm(x + x, x.shape[1:])  # noqa: E731
    yield Case("layer_norm of two axes", function, wide(reference), (LMN,), CUBES, 16, True, peer)


def products() -> Iterator[Case]:
    def case(
        name: str,
        left: Shape,
        right: Shape,
        sizes: Sizes,
        function: Function = lambda xp, a, b: a @ b,
        dtype: str = "float32",
        weight: bool = False,
        more: Sequence[Operand] = (),
    ) -> Case:
        operands = [Operand(left, dtype), Operand(right, dtype, weight=weight), *more]
        label = f"{name} {dtype} {'weight' if weight else 'input'}"
        return alike(label, function, operands, sizes, 32 * (dtype in FLOATS), True)

    rows, some = at("m", 13, *range(13), 14, 151, 301), at("m", 13, 0, 1, 6, 20, 157)
    free = at("m k n", (7, 19, 70), (0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (1, 33, 130), (20, 64, 1), (14, 5, 64))
    batches = at("b m", (3, 7), (0, 2), (2, 0), (1, 1), (5, 1), (2, 33))
    for weight in (False, True):
        each = partial(case, weight=weight)
        yield each("rows", ("m", 19), (19, 83), rows)
        for columns in (1, 2, 15, 16, 17, 48, 63, 64, 65, 128, 200):
            yield each(f"{columns} columns", ("m", 9), (9, columns), some[::2])
        yield each("deep", ("m", 4201), (4201, 70), at("m", 7, 1, 14))
        yield each("streamed", ("m", 300), (300, 260), at("m", 151, 3))
        yield each("transposed", (19, "m"), (70, 19), some, lambda xp, a, b: a.T @ b.T)
        yield each("stepped", ("m", 38), (19, 140), some, lambda xp, a, b: a[::-1, ::2] @ b[::-1, 1::2])
        yield each("vectors", ("m", 19), (19,), some, lambda xp, a, b: (a @ b, b @ a.T, b @ b))
        yield each("stacked rows", ("b", "m", 19), (19, 70), batches)
        yield each("broadcast batches", ("b", 1, "m", 9), (3, 9, 70), batches)
        yield each("on the left", (19, "m"), (33, 19), some, lambda xp, a, b: b @ a)
        for dtype in ("float64", "int8", "int32", "int64", "uint16"):
            yield each("typed", ("m", 19), (19, 70), some[:3], dtype=dtype)
    for dtype in NUMBERS:
        yield case("free", ("m", "k"), ("k", "n"), free, dtype=dtype)
    yield case("free transposed", ("m", "k"), ("n", "k"), free, lambda xp, a, b: a @ b.T)
    yield case("free depth", (3, "k"), ("k", 17), at("k", 4097, 0, 1, 511, 512, 513, 4096, 9001))
    yield case("batches", ("b", "m", 9), ("b", 9, 70), batches)
    yield case("one row a batch", ("b", 1, 9), ("b", "m", 9), batches, lambda xp, a, b: a @ b.mT)
    yield case("one left for all", ("m", 9), ("b", 9, 20), batches)
    yield case("gram", ("m", 9), (1,), some, lambda xp, a, b: (a @ a.T, a.T @ a))
    more = [Operand((72,), weight=True), Operand(("m", 72))]
    for name, function in {
        "bias, relu and residual": lambda xp, a, w, b, r: xp.maximum(a @ w + b, 0) + r,
        "heavy epilogue": lambda xp, a, w, b, r: xp.tanh(a @ w / 8) * xp.exp(r),
        "transposed result": lambda xp, a, w, b, r: (a @ w + r).T,
        "split into heads": lambda xp, a, w, b, r: (a @ w + b).reshape(a.shape[0], 6, 12).swapaxes(0, 1),
        "used twice": lambda xp, a, w, b, r: (a @ w, (a @ w) * r),
        "siblings": lambda xp, a, w, b, r: ((a @ w + b).T, (a @ w[:, :9] + b[:9])[::2], (a @ -w + 2 * b)[:, 1:]),
        "two layers": lambda xp, a, w, b, r: abs(a @ w + b) @ w.T,
        "two products": lambda xp, a, w, b, r: (a @ w) * ((a + 1) @ w),
        "computed operands": lambda xp, a, w, b, r: (a * 2).T @ (r + b),
        "into a concat": lambda xp, a, w, b, r: xp.concat([r, a @ w, a], axis=1),
        "into a sum": lambda xp, a, w, b, r: (a @ w).sum(1),
        "constant operands": lambda xp, a, w, b, r: (a @ xp.ones_like(w), xp.ones_like(a) @ w),
    }.items():
        yield case(name, ("m", 19), (19, 72), some, function, weight=True, more=more)


def attentions() -> Iterator[Case]:
    def case(
        name: str,
        sizes: Sizes,
        q: Shape = ("b", 2, "q", 16),
        k: Shape = ("b", 2, "k", 16),
        v: Shape | None = None,
        dtype: str = "float32",
        extra: dict[str, Operand] | None = None,
        **options: Any,
    ) -> Case:
        extra = extra or {}

        def call(function: Function) -> Function:
            return lambda q, k, v, *rest: function(q, k, v, **dict(zip(extra, rest, strict=True)), **options)

        operands = (*[Operand(shape, dtype) for shape in (q, k, v or k)], *extra.values())
        peer = None if "kv_length" in extra | options else peers.attention(**options)
        return Case(name, call(mt.attention), wide(call(ref.attention)), operands, sizes, 32, True, peer)

    def holes(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape))

    def late(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
        """Rows that see nothing, or nothing in the first block of keys."""
        return np.arange(shape[-1]) >= rng.integers(0, 2 * shape[-1] + 1, (*shape[:-1], 1))

    long = at("b q k", (2, 37, 131), (1, 1, 300), (2, 16, 128), (1, 33, 129), (1, 150, 20), (2, 0, 21), (0, 3, 20))
    sizes = long + at("b q k", (3, 1, 1), (2, 3, 0), (2, 5, 7))
    yield case("plain", sizes)
    yield case("causal", sizes, causal=True)
    yield case("scaled float64", sizes, dtype="float64", scale=0.1, causal=True)
    for shape in [(), ("k",), ("q", "k"), *product(("b", 1), (2, 1), ("q", 1), ("k", 1))]:
        yield case(f"mask {shape}", sizes[::3], extra={"mask": Operand(shape, "bool")})
    for shape in [("k",), ("q", 1), ("b", 1, "q", "k")]:
        yield case(f"float mask {shape}", sizes[::3], extra={"mask": Operand(shape, values=holes)}, causal=True)
    yield case("fully masked rows", long, extra={"mask": Operand(("b", 1, "q", "k"), "bool", late)})
    for shape, causal in product([(), ("b", 1), ("b", 2)], (False, True)):
        length = Operand(shape, "int32", between(0, 21))
        yield case(f"kv_length {shape} {causal}", long[:5], extra={"kv_length": length}, causal=causal)
    extra = {"kv_length": Operand(("b", 1), "uint8", between(120, 132)), "mask": Operand(("q", "k"), "bool")}
    yield case("everything", long[:2], extra=extra, causal=True)
    yield case("fixed kv_length", long[:2], kv_length=17, causal=True)
    for width, values in [(1, 1), (3, 5), (17, 33), (64, 7), (130, 129), (520, 3)]:
        yield case(f"widths {width} {values}", sizes[:2], ("b", "q", width), ("b", "k", width), ("b", "k", values))
    yield case("free widths", at("q k w", (5, 9, 12), (1, 3, 1)), ("q", "w"), ("k", "w"))
    yield case("shared keys", sizes, k=("b", 1, "k", 16), v=("k", 8))
    yield case("shared queries", sizes, q=("q", 16))
    for count, width, dtype in [(3, 64, "float32"), (8, 20, "float32"), (2, 6, "float64"), (5, 71, "float32")]:
        extra = {"kv_length": Operand(("b", 1), "int32", between(0, 21) if width == 20 else between(100, 129))}
        extra |= {"mask": Operand((count, 1, "k"), "bool")} if count > 3 else {}
        shapes = ("b", count, 1, width), ("b", 1, "k", width), None
        yield case(f"{count} heads of one query share keys", long[:3], *shapes, dtype, extra)
    yield case("two queries", long[:3], q=("b", 2, 2, 16), extra={"mask": Operand((2, "k"), values=holes)})
    yield case("one query", sizes, q=("b", 2, 1, 16), extra={"mask": Operand(("k",), "bool")}, causal=True)

    def heads(attention: Function, x: Array, w: Array) -> Array:
        b, n, _ = x.shape
        q, k, v = ((x @ w[i] / 5).reshape(b, n, 3, 8).swapaxes(1, 2) for i in range(3))
        return attention(q, k, v, causal=True).swapaxes(1, 2).reshape(b, n, 24) + x

    operands = (Operand(("b", "q", 24)), Operand((3, 24, 24), weight=True))
    yield Case("heads", partial(heads, mt.attention), wide(partial(heads, ref.attention)), operands, sizes, 32, True)


def mixtures() -> Iterator[Case]:
    """Kernels whose values differ in width, graphs that outgrow one kernel, and sizes that are tied together."""
    function: Function

    def case(name: str, function: Function, operands: Sequence[Operand], sizes: Sizes, tolerance: float = 0) -> Case:
        reference = partial(function, np)
        return Case(name, partial(function, mt), reference, tuple(operands), sizes, tolerance, tolerance > 0, function)

    def whole(shape: Shape, dtype: str, weight: bool = False) -> Operand:
        """Small whole numbers, on which float arithmetic is exact."""
        return Operand(shape, dtype, lambda rng, shape, dtype: rng.integers(0, 4, shape), weight)

    def long_chain(xp: Namespace, x: Array) -> Array:
        total = x
        for step in range(150):
            total = xp.maximum(total * 3, x) + step
        return total

    def shuffled(xp: Namespace, x: Array) -> Array:
        for _ in range(9):
            x = x.T.reshape(x.shape)[:, ::-1]
        return x.sum(1, keepdims=True) + x

    rows = at("m", 13, 0, 1, 20)
    for a, b in [("int8", "float64"), ("float64", "int8"), ("float32", "bool"), ("uint16", "float32")]:
        for name, function in {
            "transposed": lambda xp, x, y, b: x.T.astype(b) * y.T,
            "row maximum": lambda xp, x, y, b: (x == x.max(1, keepdims=True)).astype(b) * y,
            "column maximum": lambda xp, x, y, b: x.max(0).astype(b) * y.max(0),
        }.items():
            operands = [whole(("m", "n"), a), whole(("m", "n"), b)]
            yield case(f"{name} {a} {b}", partial(function, b=b), operands, FILLED_GRIDS)
        operands = [whole(("m", 9), a), whole((9, 83), a, True), whole(("m", 83), b)]
        yield case(f"product {a} {b}", lambda xp, x, w, y, b=b: (x @ w).astype(b) * y, operands, rows)
    for dtype in ("int8", "float64"):
        # With equal scores and one key, attention repeats its values.
        operands = [whole(("m", 4), "float32"), whole((1, 4), "float32"), whole((1, 37), "float32")]
        function = lambda q, k, v, dtype=dtype: mt.attention(q, k, v).astype(dtype) + 1  # noqa: E731
        reference = lambda q, k, v, dtype=dtype: v.repeat(len(q), 0).astype(dtype) + 1  # noqa: E731
        yield Case(f"attention to {dtype}", function, reference, tuple(operands), rows)
    yield case("long chain", long_chain, [Operand(("n",), "int32")], LENGTHS)
    yield case("shuffled", shuffled, [Operand(("l", "m", "n"), "int64")], CUBES)
    yield case("many parts", lambda xp, x: xp.concat([x + n for n in range(12)], axis=1), [MN], GRIDS)
    operands = [whole(("m", 6), "int32"), whole((6, 1), "int32"), Operand((64, 20), weight=True)]
    yield case("product as index", lambda xp, x, w, table: table[x @ w], operands, rows)
    operands = [Operand(("m", 20)), Operand((20, 20), weight=True)]
    yield case("positions", lambda xp, x, table: x + table[: x.shape[0]] - table[xp.arange(x.shape[0])], operands, rows)
    yield case("last rows", lambda xp, x, table: x - table[20 - x.shape[0] :], operands, rows)
    even = at("m n", (6, 3), (0, 0), (2, 1), (40, 20))
    yield case("halves", lambda xp, x, y: x.reshape(-1, 2, 5).max(1) + y, [Operand(("m", 5)), Operand(("n", 5))], even)
    yield case("odd and even", lambda xp, x, y: x[::2] * x[1::2] - y, [Operand(("m",)), Operand(("n",))], even)
    operands = [Operand(("m", "n")), Operand(("l",))]
    yield case("flat", lambda xp, x, y: y.reshape(x.shape) + x, operands, at("l m n", (15, 3, 5), (0, 0, 2), (1, 1, 1)))
