"""The operation behind `mt.fft`: its rule, and its definition in matrix products and shorter or smoother transforms.

`fourier` gives X[k] = Σ x[j] exp(sign 2πi jk / n) along the last axis, for k < keep: the real parts, and after them
the imaginary ones. Its operands are the real part and perhaps the imaginary one, and missing elements are zeros. If it
is `mirrored`, they are the first half of a spectrum whose other terms are their conjugates, and X is real.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monotensor.tensors.dtypes import FLOAT, DType
from monotensor.tensors.ops import AnyOp, Type, check_kind
from monotensor.tensors.symbolic import product

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

Parts: TypeAlias = tuple["AnyTensor", ...]  # the real part, and the imaginary one unless it is zero or not wanted
Table: TypeAlias = tuple[NDArray[Any], ...]

_LARGEST_PRIME = 31  # the code of a butterfly grows as its square; beyond this, Bluestein's two transforms do as well
_LARGEST_MATRIX = 1 << 14  # elements up to which one product is quicker than those two


def fourier(op: AnyOp, *parts: AnyTensor, n: int, sign: int, keep: int, mirrored: bool) -> Type:
    check_kind(op, parts[0], FLOAT)
    return Type((*parts[0].shape[:-1], keep if mirrored else 2 * keep), parts[0].dtype)


def is_smooth(n: int) -> bool:
    """Whether all its prime factors are small."""
    for factor in range(2, _LARGEST_PRIME + 1):
        while n % factor == 0:
            n //= factor
    return n == 1


def roots(turns: NDArray[np.int64], n: int) -> NDArray[np.complex128]:
    """exp(2πi turns / n). Reducing the integers first keeps every angle accurate."""
    return np.asarray(np.exp(2j * np.pi / n * (turns % n)))


def transform(backend: Any, x: Parts, n: int, sign: int, keep: int) -> Parts:
    """The operation, with its result's parts apart."""
    both = backend.fourier(*x, n=n, sign=sign, keep=keep, mirrored=False)
    return both[..., :keep], both[..., keep:]


def plain_fourier(backend: Any, *x: AnyTensor, n: int, sign: int, keep: int, mirrored: bool) -> AnyTensor:
    given, dtype, parts = int(x[0].shape[-1]), x[0].dtype, (len(x), 1 if mirrored else 2)
    if mirrored:  # a term stands for its conjugate too, unless it is its own; then its imaginary part does not count
        alone = 2 * np.arange(given) % n == 0
        weights = backend.from_numpy(np.where(alone, 1, 2).astype(dtype))
        x = x[0] * weights, (2 * x[1]).masked_fill(backend.from_numpy(alone), 0)
    if given * keep * math.prod(parts) <= _LARGEST_MATRIX:
        return _joined(backend, x) @ backend.from_numpy(_matrix(n, sign, given, keep, parts, dtype))  # type: ignore[no-any-return]
    if mirrored:
        return transform(backend, x, n, sign, keep)[0]
    return _joined(backend, (_cooley_tukey if is_smooth(n) else _bluestein)(backend, x, n, sign, keep))


def _cooley_tukey(backend: Any, x: Parts, n: int, sign: int, keep: int) -> Parts:
    """With j = a rest + b and k = c + d radix, sum over a, turn by b c, and sum over b."""
    *batch, size = x[0].shape
    radix = next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)
    rest, given = n // radix, int(size)
    rows, columns = -(-given // rest), -(-keep // radix)
    if missing := rows * rest - given:
        x = tuple(backend.pad(part, widths=(*[(0, 0)] * len(batch), (0, missing)), value=0) for part in x)
    x = transform(backend, tuple(part.reshape(product(batch), rows, rest).mT for part in x), radix, sign, radix)
    x = _times(backend, x, _twiddles(radix, rest, sign, x[0].dtype))
    x = transform(backend, tuple(part.mT for part in x), rest, sign, columns)
    return tuple(part.mT.reshape(*batch, columns * radix)[..., :keep] for part in x)


def _bluestein(backend: Any, x: Parts, n: int, sign: int, keep: int) -> Parts:
    """jk = (j² + k² - (k - j)²) / 2 makes the sum a convolution, which any longer transform can do."""
    chirp, spectrum = _chirps(n, sign, int(x[0].shape[-1]), keep, x[0].dtype)
    length = len(spectrum[0])
    x = _times(backend, transform(backend, _times(backend, x, chirp), length, -1, length), spectrum)
    return _times(backend, transform(backend, x, length, 1, keep), chirp)


def _joined(backend: Any, x: Parts) -> AnyTensor:
    return backend.concat(*x, axis=x[0].ndim - 1) if len(x) > 1 else x[0]


def _times(backend: Any, x: Parts, table: Table) -> Parts:
    c, s = (backend.from_numpy(part)[..., : x[0].shape[-1]] for part in table)
    return (x[0] * c, x[0] * s) if len(x) == 1 else (x[0] * c - x[1] * s, x[0] * s + x[1] * c)


@lru_cache(maxsize=64)
def _matrix(n: int, sign: int, given: int, keep: int, parts: tuple[int, int], dtype: DType) -> NDArray[Any]:
    """The real matrix that takes the input's parts, side by side, to the output's."""
    matrix = roots(sign * np.outer(np.arange(given), np.arange(keep)), n)
    whole = np.block([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]])
    return whole[: parts[0] * given, : parts[1] * keep].astype(dtype)


def _table(values: NDArray[np.complex128], dtype: DType) -> Table:
    return values.real.astype(dtype), values.imag.astype(dtype)


@lru_cache(maxsize=16)
def _twiddles(radix: int, rest: int, sign: int, dtype: DType) -> Table:
    return _table(roots(sign * np.outer(np.arange(rest), np.arange(radix)), radix * rest), dtype)


@lru_cache(maxsize=16)
def _chirps(n: int, sign: int, given: int, keep: int, dtype: DType) -> tuple[Table, Table]:
    """exp(±πi j² / n), and the spectrum of its conjugate, laid round a circle that leaves room to convolve."""
    chirp, least = roots(sign * np.arange(max(given, keep)) ** 2, 2 * n), given + keep - 1
    length = min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5))
    circle = np.concatenate([chirp[:keep], np.zeros(length - least), chirp[given - 1 : 0 : -1]]).conj()
    return _table(chirp, dtype), _table(np.fft.fft(circle) / length, dtype)
