"""The op cases of composed arithmetic: `einsum` and its relatives, statistics and Fourier transforms."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import monotensor as mt
from monotensor.testing.awkward import CUBES, FILLED_CUBES, LENGTHS, LMN, alike, at
from monotensor.testing.operands import (
    FLOATS,
    Array,
    Case,
    Function,
    Namespace,
    Operand,
    Sizes,
    between,
    edges,
)
from monotensor.testing.references import wide

EQUATIONS = """
    lm,mn  lm,nm->nl  lmn,ln->lm  lmn,lmn->l  lmn->nl  m,n  mm  lmm->ml  mnm,n->m  lm,mn,nl->  lm,n,mn,l->ml  lm,ln->
    lamb,lanb->lmna  ,lm->m
"""


def contractions() -> Iterator[Case]:
    for equation in EQUATIONS.split():
        operands = [
            Operand(tuple({"a": 2, "b": 5}.get(x, x) for x in term)) for term in equation.split("->")[0].split(",")
        ]
        sizes = tuple({name: size for name, size in each.items() if name in equation} for each in CUBES)
        yield alike(equation, lambda xp, *xs, equation=equation: xp.einsum(equation, *xs), operands, sizes, 64, True)
    for dtype in ("int8", "bool"):
        operands = [Operand(("l", "m", "n"), dtype), Operand(("n", 3), dtype)]
        yield alike(f"einsum {dtype}", lambda xp, a, b: xp.einsum("lmn,nk->km", a, b), operands, CUBES)
    for name, function in {
        "ellipsis": lambda xp, a, b: (xp.einsum("...n,...n", a, b), xp.einsum("i...j,...kj->...ik", a[:, None], b)),
        "broadcast labels": lambda xp, a, b: xp.einsum("lmn,lmk->lnk", a, b[None]),
        "tensordot": lambda xp, a, b: (xp.tensordot(a, b), xp.tensordot(a, b, ([2], [1])), xp.dot(a, b.T)),
        "outer": lambda xp, a, b: (xp.outer(a[:2, :2], b), xp.kron(a[:, :2], b[:2]), xp.vecdot(a, b)),
        "trace": lambda xp, a, b: (xp.trace(a), xp.trace(b, 1)),
    }.items():
        yield alike(name, function, [LMN, Operand(("m", "n"))], CUBES, 64, True)
    operands = [Operand(("m", 3)), Operand((3,))]
    function = lambda xp, a, b: (xp.cross(a, b), xp.cross(a.T, a.T[::-1], axis=0))  # noqa: E731
    yield alike("cross", function, operands, at("m", 19, 0, 1), 8, True)


def numerics() -> Iterator[Case]:
    function: Function
    reference: Function
    for dtype in FLOATS:
        x = Operand(("n",), dtype, edges)
        yield alike(
            f"logaddexp {dtype}", lambda xp, a, b: xp.logaddexp(a.clip(max=9), b.clip(max=9)), [x, x], LENGTHS, 4, True
        )
        for name, function in {
            "signs": lambda xp, a, b: (xp.signbit(a), 1 / xp.copysign(a, b), xp.fmod(a, b)),
            "nan_to_num": lambda xp, a, b: (xp.nan_to_num(a), xp.nan_to_num(b, nan=1, posinf=2, neginf=3)),
            "isclose": lambda xp, a, b: (xp.isclose(a, b, 0.3), xp.isclose(a, b, atol=0.5, equal_nan=True)),
        }.items():
            yield alike(f"{name} {dtype}", function, [x, x], LENGTHS)
    yield alike("fmod", lambda xp, a, b: xp.fmod(a, b), [Operand(("n",), "int8", edges)] * 2, LENGTHS)
    yield alike("exp2", lambda xp, x: xp.exp2(x), [Operand(("n",))], LENGTHS, 5)
    function = lambda xp, x: x + xp.linspace(-1, 2.5, x.shape[0], dtype=x.dtype)  # noqa: E731
    yield alike("linspace", function, [Operand(("n",))], LENGTHS, 2, True)
    yield alike("count_nonzero", lambda xp, x: xp.count_nonzero(x > 0, axis=(0, 2)), [LMN], CUBES)
    small = Operand(("l", "m", "n"), "int8", between(-3, 3))
    function = lambda xp, x: (xp.cumsum(x), xp.cumprod(x, 1), xp.cumulative_sum(x, axis=2, include_initial=True))  # noqa: E731
    yield alike("running totals", function, [small], CUBES)
    reference = lambda x: (np.maximum.accumulate(x, 1), np.minimum.accumulate(x.ravel()))  # noqa: E731
    yield Case("running extremes", lambda x: (x.cummax(1), x.cummin()), reference, (LMN,), CUBES)
    reference = wide(lambda x: np.logaddexp.reduce(x * 100, 1))
    yield Case("logsumexp", lambda x: (x * 100).logsumexp(1), reference, (LMN,), CUBES, 4, True)
    for order in (0, 1, 2, 3.5, np.inf, -np.inf):
        function, reference = (partial(norm, ord=order, axis=(0, 2)) for norm in (mt.norm, np.linalg.vector_norm))
        yield Case(f"norm {order}", function, wide(reference), (LMN,), FILLED_CUBES, 16)


def spectra() -> Iterator[Case]:
    def pair(x: Array) -> Array:
        return x.real, x.imag

    def joined(xp: Namespace, a: Array, b: Array) -> Array:
        return a + 1j * b if xp is np else xp.complex(a, b)

    def real_cases(n: int, dtype: str, rows: Sizes) -> Iterator[Case]:
        x, half = Operand(("m", n), dtype), Operand(("m", n // 2 + 1), dtype)
        peer: Function = lambda xp, x: xp.fft.rfft(x)  # noqa: E731
        yield Case(
            f"rfft {n}", lambda x: pair(mt.fft.rfft(x)), wide(lambda x: pair(peer(np, x))), (x,), rows, 32, True, peer
        )
        inverse = lambda xp, *x: xp.fft.irfft(joined(xp, *x), n)  # noqa: E731
        function = lambda *x: mt.fft.irfft(mt.complex(*x), n)  # noqa: E731
        yield Case(f"irfft {n}", function, wide(partial(inverse, np)), (half, half), rows, 32, True, inverse)

    def complex_case(name: str, n: int, dtype: str, rows: Sizes) -> Case:
        x = Operand(("m", n), dtype)
        peer: Function = lambda xp, *x: getattr(xp.fft, name)(joined(xp, *x))  # noqa: E731
        function, reference = lambda *x: pair(getattr(mt.fft, name)(mt.complex(*x))), lambda *x: pair(peer(np, *x))
        return Case(f"{name} {n}", function, wide(reference), (x, x), rows, 32, True, peer)

    # One product; a row in each lane; a row as a matrix, on the stack and in the workspace; even, odd and prime
    # radices; factored twiddles; and Bluestein. With 67 rows, tasks have several and the last has fewer.
    for n in (1, 2, 15, 64, 124, 128, 210, 400, 1024, 8192, 1001, 211, 1009, 2 * 409, 12000, 1 << 16):
        rows = at("m", 3, 0, 1, *[67] * (n in (128, 400, 12000)))
        yield from real_cases(n, "float64" if n in (15, 124, 1001, 1009, 12000) else "float32", rows)
    for name, n, dtype in (("fft", 32, "float32"), ("ifft", 360, "float64"), ("fft", 1024, "float32")):
        yield complex_case(name, n, dtype, at("m", 3, 0, 1))
    yield complex_case("ifft", 101, "float32", at("m", 3))

    def padded(fft: Namespace, x: Array, spectrum: Array) -> Array:
        real = [fft.rfft(x[..., :given], 96) for given in (1, 2, 37)]
        return *[part for each in (*real, fft.fft(x, 96)) for part in pair(each)], fft.irfft(spectrum, 96)

    function = lambda a, b: padded(mt.fft, a.swapaxes(0, 1), mt.complex(a, b))  # noqa: E731
    reference = lambda a, b: padded(np.fft, a.swapaxes(0, 1), a + 1j * b)  # noqa: E731
    operands = (Operand(("m", "n", 40)),) * 2
    yield Case("short rows of a view", function, wide(reference), operands, at("m n", (3, 2), (1, 5)), 32, True)

    def cut(xp: Namespace, a: Array, b: Array) -> Array:
        z = joined(xp, a, b)
        return *pair(xp.fft.fft(z, 150, 0, "ortho")), *pair(xp.fft.ifft(z, 6))

    function, reference = partial(cut, mt), partial(cut, np)
    sizes = at("m n", (100, 7), (200, 1))
    yield Case("cut and padded", function, wide(reference), (Operand(("m", "n")),) * 2, sizes, 32, True)
