"""Discrete Fourier transforms in O(n log n), built from small matrix products.

A complex tensor is a pair `(real, imag)`. The transformed length is fixed; the other axes may have run-time sizes.
`n` cuts the input or pads it with zeros, and `norm` is "backward", "ortho" or "forward", as in NumPy.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import DType
from monotensor.tensors.functions.operands import as_axis, as_float, as_size, promoted
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.functions.shapes import concat, moveaxis
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import ceil_div, minimum, product
from monotensor.tensors.tensor import AnyTensor

__all__ = ["fft", "ifft", "irfft", "rfft"]

Pair: TypeAlias = tuple[AnyTensor, AnyTensor]
Parts: TypeAlias = tuple[AnyTensor, ...]  # the real part, and the imaginary one unless it is zero or not wanted
Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None

_RADIX = 128  # the longest transform that is one product: longer ones cost arithmetic, and shorter ones passes
_LONGEST_FOLDED = 2048  # up to here the twiddles go into the matrices, which saves passes but takes up to 2 MB
_LARGEST_PRIME = 400  # about where one product costs what Bluestein's two padded transforms do


def _roots(turns: NDArray[np.int64], n: int) -> NDArray[np.complex128]:
    """exp(2πi turns / n). Reducing the integers first keeps every angle accurate."""
    return np.asarray(np.exp(2j * np.pi / n * (turns % n)))


def _as_real(matrix: NDArray[np.complex128], parts: tuple[int, int], dtype: DType) -> NDArray[Any]:
    """The real matrix that takes the input's parts, side by side, to the output's."""
    whole = np.block([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]])
    return whole[..., : parts[0] * matrix.shape[-2], : parts[1] * matrix.shape[-1]].astype(dtype)


@lru_cache(maxsize=64)
def _matrix(n: int, sign: int, given: int, keep: int, parts: tuple[int, int], dtype: DType) -> NDArray[Any]:
    return _as_real(_roots(sign * np.outer(np.arange(given), np.arange(keep)), n), parts, dtype)


@lru_cache(maxsize=16)
def _two_stages(
    radix: int, rest: int, sign: int, rows: int, columns: int, parts: tuple[int, int], dtype: DType
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A matrix that sums over a from the left, and for each c one that turns and sums over b, as in `_transform`."""
    first = _matrix(radix, sign, rows, radix, (parts[0], 2), dtype).reshape(-1, 2, radix).T.reshape(2 * radix, -1)
    c, b, d = np.ogrid[:radix, :rest, :columns]
    return first.copy(), _as_real(_roots(sign * b * (c + d * radix), radix * rest), (2, parts[1]), dtype)


def _table(values: NDArray[np.complex128], dtype: DType) -> tuple[NDArray[Any], ...]:
    return values.real.astype(dtype), values.imag.astype(dtype)


@lru_cache(maxsize=16)
def _twiddles(radix: int, rest: int, sign: int, dtype: DType) -> tuple[NDArray[Any], ...]:
    return _table(_roots(sign * np.outer(np.arange(rest), np.arange(radix)), radix * rest), dtype)


@lru_cache(maxsize=16)
def _chirps(n: int, sign: int, dtype: DType) -> tuple[tuple[NDArray[Any], ...], ...]:
    """exp(±πi j² / n), and the spectrum of its conjugate, laid round a circle that leaves room to convolve."""
    chirp, length = _roots(sign * np.arange(n) ** 2, 2 * n), 1 << (2 * n - 2).bit_length()
    circle = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    return _table(chirp, dtype), _table(np.fft.fft(circle) / length, dtype)


def _times(x: Parts, table: tuple[NDArray[Any], ...]) -> Parts:
    c, s = (backend_for(x).from_numpy(part)[..., : x[0].shape[-1]] for part in table)
    return (x[0] * c, x[0] * s) if len(x) == 1 else (x[0] * c - x[1] * s, x[0] * s + x[1] * c)


@lru_cache(maxsize=256)
def _radix(n: int) -> int | None:
    """The factor that splits `n` most evenly into the fewest stages. It is `n` itself if one product will do."""
    factors = [factor for factor in range(2, _LARGEST_PRIME + 1) if n % factor == 0]
    if n <= _RADIX or factors == [n]:
        return n
    even = math.log(n) / math.ceil(math.log(n, _RADIX / 2))
    return min(factors, key=lambda factor: abs(math.log(factor) - even), default=None)


def _transform(x: Parts, n: int, sign: int, keep: int, parts: int = 2) -> Parts:
    """X[k] = Σ x[j] exp(sign 2πi jk / n) along the last axis, for k < keep. Missing inputs are zeros."""
    *batch, size = x[0].shape
    given, dtype, radix = int(size), x[0].dtype, _radix(n)
    if radix == n:
        matrix = backend_for(x).from_numpy(_matrix(n, sign, given, keep, (len(x), parts), dtype))
        both = (concat(x, -1) if len(x) > 1 else x[0]) @ matrix
        return tuple(both[..., at * keep : (at + 1) * keep] for at in range(parts))
    if radix is None:  # Bluestein: jk = (j² + k² - (k - j)²) / 2 makes the sum a convolution
        chirp, spectrum = _chirps(n, sign, dtype)
        length = len(spectrum[0])
        x = _times(_transform(_times(x, chirp), length, -1, length), spectrum)
        return _times(_transform(x, length, 1, keep), chirp)[:parts]
    # Cooley and Tukey: with j = a rest + b and k = c + d radix, sum over a, turn by b c, and sum over b.
    rest = n // radix
    rows, columns = int(ceil_div(given, rest)), int(ceil_div(keep, radix))
    x = tuple(pad_axis(part, len(batch), 0, rows * rest - given) if rows * rest > given else part for part in x)
    x = tuple(part.reshape(product(batch), rows, rest) for part in x)
    if n <= _LONGEST_FOLDED and rest <= _RADIX:
        stages = _two_stages(radix, rest, sign, rows, columns, (len(x), parts), dtype)
        first, second = map(backend_for(x).from_numpy, stages)
        summed = (first @ (concat(x, 1) if len(x) > 1 else x[0])).reshape(product(batch), radix, 2 * rest)
        both = (summed.swapaxes(0, 1) @ second).swapaxes(0, 1)
        x = tuple(both[..., at * columns : (at + 1) * columns] for at in range(parts))
    else:
        x = _times(_transform(tuple(part.mT for part in x), radix, sign, radix), _twiddles(radix, rest, sign, dtype))
        x = _transform(tuple(part.mT for part in x), rest, sign, columns, parts)
    return tuple(part.mT.reshape(*batch, columns * radix)[..., :keep] for part in x)


def _parts(name: str, x: Any, axis: int) -> Parts:
    """The input, with the axis last."""
    if not isinstance(x, tuple) and name in ("ifft", "irfft"):
        raise DTypeError(f"{name} takes a tuple (real, imag) of two tensors, not a {type(x).__name__}")
    parts = promoted(x, floats=True) if isinstance(x, tuple) and x else [as_float(x)]
    if isinstance(x, tuple):
        shapes = [part.shape for part in parts]
        if name == "rfft" or len(parts) != 2 or parts[0].ndim != parts[1].ndim:
            wanted = "one real tensor" if name == "rfft" else "a pair (real, imag) of one shape"
            raise ShapeError(f"{name} takes {wanted}, but got a tuple with the shapes {shapes}")
        if not all(require(a == b, name) for a, b in zip(*shapes, strict=True)):
            raise ShapeError(f"{name} needs real and imaginary parts of one shape, but got {shapes}")
    return tuple(moveaxis(part, as_axis(name, axis, part.ndim), -1) for part in parts)


def _length(name: str, n: Any) -> int:
    if (length := int(as_size(name, n))) < 1:
        raise ShapeError(f"{name} needs a length of at least 1, not {length}; pass n=")
    return length


def _fitted(x: Parts, n: int) -> Parts:
    """At most `n` elements, and a fixed number that is not 0."""
    size = minimum(x[0].shape[-1], n)
    missing = 0 if isinstance(size, int) and size else n - size
    return tuple(pad_axis(part[..., :n], part.ndim - 1, 0, missing) for part in x)


def _finished(x: Parts, n: int, sign: int, axis: int, norm: Norm) -> Parts:
    powers = {"backward": (1 + sign) / 2, "ortho": 0.5, "forward": (1 - sign) / 2}
    if (power := powers.get(norm or "backward")) is None:
        raise ShapeError(f"norm must be one of {', '.join(powers)}, not {norm!r}")
    return tuple(moveaxis(part * n**-power if power else part, -1, axis) for part in x)


def _complex(name: str, x: Any, n: int | None, axis: int, norm: Norm) -> Pair:
    parts, sign = _parts(name, x, axis), 1 if name == "ifft" else -1
    n = _length(name, parts[0].shape[-1] if n is None else n)
    keep = n // 2 + 1 if name == "rfft" else n
    real, imag = _finished(_transform(_fitted(parts, n), n, sign, keep), n, sign, axis, norm)
    return real, imag


def fft(x: AnyTensor | Pair, n: int | None = None, axis: int = -1, norm: Norm = None) -> Pair:
    """The spectrum of a real tensor or of a pair."""
    return _complex("fft", x, n, axis, norm)


def ifft(x: Pair, n: int | None = None, axis: int = -1, norm: Norm = None) -> Pair:
    """The inverse of `fft`."""
    return _complex("ifft", x, n, axis, norm)


def rfft(x: AnyTensor, n: int | None = None, axis: int = -1, norm: Norm = None) -> Pair:
    """The first `n // 2 + 1` terms of a real tensor's spectrum. The others are their conjugates."""
    return _complex("rfft", x, n, axis, norm)


def irfft(x: Pair, n: int | None = None, axis: int = -1, norm: Norm = None) -> AnyTensor:
    """The inverse of `rfft`. The result's length `n` is even unless it is given."""
    parts = _parts("irfft", x, axis)
    n = _length("irfft", 2 * (parts[0].shape[-1] - 1) if n is None else n)
    real, imag = _fitted(parts, n // 2 + 1)
    # A term stands for its conjugate too, unless it is its own; then its imaginary part does not count.
    alone = 2 * np.arange(int(real.shape[-1])) % n == 0
    weighted = real * np.where(alone, 1, 2).astype(real.dtype), (2 * imag).masked_fill(alone, 0)
    return _finished(_transform(weighted, n, 1, n, parts=1), n, 1, axis, norm)[0]
