"""Discrete Fourier transforms in O(n log n).

A complex tensor is a pair `(real, imag)`. The transformed length is fixed; the other axes may have run-time sizes.
`n` cuts the input or pads it with zeros, and `norm` is "backward", "ortho" or "forward", as in NumPy.
"""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.fourier import Parts, transform
from monotensor.tensors.functions.operands import as_axis, as_float, as_size, promoted
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.functions.shapes import moveaxis
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import minimum
from monotensor.tensors.tensor import AnyTensor

__all__ = ["fft", "ifft", "irfft", "rfft"]

Pair: TypeAlias = tuple[AnyTensor, AnyTensor]
Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None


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


def _scaled(x: Parts, n: int, sign: int, norm: Norm) -> Parts:
    powers = {"backward": (1 + sign) / 2, "ortho": 0.5, "forward": (1 - sign) / 2}
    if (power := powers.get(norm or "backward")) is None:
        raise ShapeError(f"norm must be one of {', '.join(powers)}, not {norm!r}")
    return tuple(part * n**-power if power else part for part in x)


def _complex(name: str, x: Any, n: int | None, axis: int, norm: Norm) -> Pair:
    parts, sign = _parts(name, x, axis), 1 if name == "ifft" else -1
    n = _length(name, parts[0].shape[-1] if n is None else n)
    keep = n // 2 + 1 if name == "rfft" else n
    real, imag = _scaled(transform(backend_for(parts), _fitted(parts, n), n, sign, keep), n, sign, norm)
    return moveaxis(real, -1, axis), moveaxis(imag, -1, axis)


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
    parts = _scaled(_fitted(parts, n // 2 + 1), n, 1, norm)  # scaled first, so that the kernel does it as it reads
    return moveaxis(backend_for(parts).fourier(*parts, n=n, sign=1, keep=n, mirrored=True), -1, axis)
