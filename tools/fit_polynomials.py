"""Fits the polynomials of `monotensor.codegen.maths` and writes its `coefficients.py`. Needs mpmath and SciPy."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mpmath import mp, mpf
from scipy.optimize import linprog

OUTPUT = Path(__file__).parents[1] / "monotensor/codegen/maths/coefficients.py"
DTYPES = (np.float32, np.float64)
Curve = Callable[[mpf], mpf]
mp.prec = 256

HALF_LN2 = 0.347
QUARTER_PI = 0.795  # a little over, since the quotient by pi/2 is itself rounded
ERF_LIMIT = (4.0, 6.0)  # from here on erf rounds to 1
GELU_LIMIT = (6.0, 8.75)  # from here on the normal distribution's tail is lost beside 1
PIECES, PIECE_TERMS, PIECE_WIDTH = 16, 6, 13 / 32


def minimax(
    function: Curve, weight: Curve, low: float, high: float, terms: int, dtype: type
) -> tuple[list[float], float]:
    """Coefficients, lowest power first, that keep `weight * |polynomial - function|` least, and that error.

    Each coefficient is rounded to the dtype before the higher ones are fitted again, so that they make up for it.
    """
    count = 300
    nodes = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * count)) ** 2 for i in range(count)]
    powers = [np.array([weight(x) for x in nodes])]
    wanted = powers[0] * np.array([function(x) for x in nodes])
    while len(powers) < terms:
        powers.append(powers[-1] * np.array(nodes))

    # Orthonormal from the highest power down: the first m vectors span the m highest powers.
    basis, lengths = [], []
    for vector in reversed(powers):
        for unit in basis:
            vector = vector - unit * mp.fdot(unit, vector)
        lengths.append(mp.sqrt(mp.fdot(vector, vector)))
        basis.append(vector / lengths[-1])

    coefficients = []
    for power in powers:
        squares = [mp.fdot(unit, wanted) for unit in basis]
        residual = wanted - sum(unit * share for unit, share in zip(basis, squares, strict=True))
        share = squares[-1] + _levelling(np.array(basis, float).T, residual.astype(float))[-1]
        coefficients.append(float(dtype(share / lengths.pop())))
        wanted = wanted - power * coefficients[-1]
        basis.pop()
    return coefficients, float(max(abs(wanted)))


def _levelling(basis: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """The step from least squares to least greatest error. It is small, so a linear program in float64 finds it."""
    size, ones = abs(residual).max(), np.ones((len(residual), 1))
    rows, limits = np.block([[basis, -ones], [-basis, -ones]]), np.concatenate([residual, -residual]) / size
    return linprog([0] * basis.shape[1] + [1], rows, limits, bounds=(None, None)).x[:-1] * size


@dataclass(frozen=True)
class Fit:
    """A polynomial P. The weight turns an error in P into the relative error of the formula."""

    name: str
    formula: str
    function: Curve
    weight: Curve
    low: float
    high: float | tuple[float, float]
    terms: tuple[int, int]


def odd_series(name: str, formula: str, function: Curve, high: float, terms: tuple[int, int]) -> Fit:
    """function(x) = x + x**3 P(x**2)."""

    def ratio(z: mpf) -> mpf:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    return Fit(name, formula, lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), 0, high**2, terms)


def even_series(name: str, formula: str, function: Curve, high: float, terms: tuple[int, int]) -> Fit:
    """function(x) = 1 + x**2 P(x**2)."""
    return Fit(
        name, formula, lambda z: (function(mp.sqrt(z)) - 1) / z, lambda z: z / function(mp.sqrt(z)), 0, high**2, terms
    )


def tail(a: mpf) -> mpf:
    return mp.ncdf(-a)


def tail_weight(a: mpf) -> mpf:
    """Relative error up to 1, and beyond it the absolute error of `a * tail(a)` on the same scale."""
    return 1 / tail(a) if a < 1 else a / tail(1)


FITS = (
    Fit(
        "EXP", "exp(r) = 1 + r P(r)",
        lambda r: mp.expm1(r) / r, lambda r: abs(r) / mp.exp(r), -HALF_LN2, HALF_LN2, (5, 11),
    ),
    Fit(
        "EXPM1", "expm1(r) = r + r**2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / abs(mp.expm1(r)), -HALF_LN2, HALF_LN2, (5, 11),
    ),
    Fit(
        "ERF", "erfc(a) = exp(-a (1 + P(a)))",
        lambda a: -mp.log(mp.erfc(a)) / a - 1, lambda a: a * mp.erfc(a) / mp.erf(a), 0, ERF_LIMIT, (9, 24),
    ),
    Fit(
        "TAIL", "Phi(-a) = exp(a P(a)) / 2",
        lambda a: mp.log(2 * tail(a)) / a, lambda a: a * tail(a) * tail_weight(a), 0, GELU_LIMIT, (9, 25),
    ),
    odd_series("TANH", "tanh(r) = r + r**3 P(r**2)", mp.tanh, HALF_LN2 / 2, (2, 6)),
    odd_series("ATANH", "atanh(s) = s + s**3 P(s**2)", mp.atanh, 0.1716, (3, 7)),
    Fit(
        "ATANH_REST", "atanh(s) = s + s**3 / 3 + s**5 P(s**2)",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2, lambda z: z**2, 0, 0.1716**2, (3, 8),
    ),
    odd_series("SIN", "sin(r) = r + r**3 P(r**2)", mp.sin, QUARTER_PI, (3, 6)),
    even_series("COS", "cos(r) = 1 + r**2 P(r**2)", mp.cos, QUARTER_PI, (4, 7)),
    even_series("COT", "r cot(r) = 1 + r**2 P(r**2)", lambda r: r * mp.cot(r), QUARTER_PI, (4, 9)),
    odd_series("ASIN", "asin(s) = s + s**3 P(s**2)", mp.asin, 0.5, (5, 12)),
    odd_series("ATAN", "atan(t) = t + t**3 P(t**2)", mp.atan, 1, (8, 20)),
)  # fmt: skip


def row(numbers: Sequence[str]) -> str:
    lines = textwrap.wrap(", ".join(numbers) + ",", 120, initial_indent=" " * 8, subsequent_indent=" " * 8)
    return "\n".join(["    (", *lines, "    ),"])


def literals(values: Sequence[float], dtype: type) -> list[str]:
    return [str(dtype(value)) for value in values]


def polynomial_lines(fit: Fit) -> Iterator[str]:
    highs = fit.high if isinstance(fit.high, tuple) else (fit.high, fit.high)
    cases = zip(highs, fit.terms, DTYPES, strict=True)
    found = [minimax(fit.function, fit.weight, fit.low, high, terms, dtype) for high, terms, dtype in cases]
    yield f"# {fit.formula}, within {found[0][1]:.1e} and {found[1][1]:.1e}"
    yield f"{fit.name} = ("
    yield from (row(literals(values, dtype)) for (values, _), dtype in zip(found, DTYPES, strict=True))
    yield ")\n"


def piece(index: int) -> tuple[list[float], float]:
    if index == PIECES - 1:
        return [0.0] * PIECE_TERMS, 0.0
    centre, reach = index * PIECE_WIDTH, 0.501 * PIECE_WIDTH

    def weight(r: mpf) -> mpf:
        return tail_weight(centre + r)

    return minimax(lambda r: tail(centre + r), weight, -reach if index else 0, reach, PIECE_TERMS, np.float32)


def piece_lines() -> Iterator[str]:
    pieces, errors = zip(*map(piece, range(PIECES)), strict=True)
    yield f"# Phi(-(i * PIECE_WIDTH + r)) = sum(TAIL_PIECES[j][i] * r**j) in float32, within {max(errors):.1e}"
    yield f"PIECE_WIDTH = {PIECE_WIDTH}"
    yield "TAIL_PIECES = ("
    yield from (row(literals(values, np.float32)) for values in zip(*pieces, strict=True))
    yield ")\n"


def constant_lines() -> Iterator[str]:
    with mp.workprec(1400):
        constants = {"LN2": (mp.ln2, 192), "LOG10_2": (mp.log10(2), 192), "HALF_PI": (mp.pi / 2, 192)}
        yield "# Constants to more bits than a float holds."
        for name, (value, bits) in constants.items():
            yield f"{name} = Fraction(0x{int(mp.ldexp(value, bits)):X}, 2**{bits})"
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, 1280)):X}", 80)
    yield "TWO_OVER_PI = Fraction("
    yield from ("    int(", *(f'        "{line}"' for line in digits), "        , 16", "    ), 2**1280", ")")


def main() -> None:
    lines = [
        '"""Written by tools/fit_polynomials.py. Pairs are for float32 and float64; the lowest power comes first."""\n',
        "from fractions import Fraction\n",
        f"ERF_LIMIT = {ERF_LIMIT}",
        f"GELU_LIMIT = {GELU_LIMIT}\n",
        "# fmt: off",
        *(line for fit in FITS for line in polynomial_lines(fit)),
        *piece_lines(),
        *constant_lines(),
        "# fmt: on",
    ]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
