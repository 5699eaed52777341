"""Discrete Fourier transforms in O(n log n), with NumPy's arguments.

The transformed lengths are fixed; the other axes may have run-time sizes. `n`, or `s` for several axes, cuts the input
or pads it with zeros, and `norm` is "backward", "ortho" or "forward".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dispatch import backend_for, backend_for_new
from monotensor.tensors.dtypes import INEXACT, Complex, as_dtype, is_half, kind_of, working
from monotensor.tensors.fourier import Parts, transform
from monotensor.tensors.functions import complexes
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.operands import AxisLike, as_axes, as_axis, as_size, as_sizes, as_tensor
from monotensor.tensors.functions.padding import pad_axis, roll
from monotensor.tensors.functions.shapes import moveaxis
from monotensor.tensors.functions.widening import in_float32, widened
from monotensor.tensors.plans import planned
from monotensor.tensors.selection import BackendLike
from monotensor.tensors.symbolic import minimum
from monotensor.tensors.tensor import AnyTensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft",
    "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Ints: TypeAlias = Sequence[int] | None

_REVERSED: dict[Norm, Norm] = {None: "forward", "backward": "forward", "forward": "backward"}


def _parts(name: str, value: Any, axis: int) -> Parts:
    """The input, with the axis last. A real one has one part."""
    x = as_tensor(value)
    x = widened(x) if kind_of(x.dtype) in INEXACT else x.astype(working(x.backend.float_dtype))
    if kind_of(x.dtype) is Complex and name in ("rfft", "ihfft"):
        raise DTypeError(f"{name} takes a real tensor, not {x.dtype}; take .real, or use fft or ifft")
    parts = (complexes.real(x), complexes.imag(x)) if kind_of(x.dtype) is Complex or name == "irfft" else (x,)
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


def _complex(name: str, x: Any, n: int | None, axis: int, norm: Norm) -> AnyTensor:
    parts, sign = _parts(name, x, axis), 1 if name == "ifft" else -1
    n = _length(name, parts[0].shape[-1] if n is None else n)
    keep = n // 2 + 1 if name == "rfft" else n
    real, imag = _scaled(transform(backend_for(parts), _fitted(parts, n), n, sign, keep), n, sign, norm)
    return complexes.complex(moveaxis(real, -1, axis), moveaxis(imag, -1, axis))


@planned
def fft(x: AnyTensor, n: int | None = None, axis: int = -1, norm: Norm = None) -> AnyTensor:
    """The spectrum of a real or a complex tensor."""
    return _complex("fft", x, n, axis, norm)


@planned
def ifft(x: AnyTensor, n: int | None = None, axis: int = -1, norm: Norm = None) -> AnyTensor:
    """The inverse of `fft`."""
    return _complex("ifft", x, n, axis, norm)


@planned
def rfft(x: AnyTensor, n: int | None = None, axis: int = -1, norm: Norm = None) -> AnyTensor:
    """The first `n // 2 + 1` terms of a real tensor's spectrum. The others are their conjugates."""
    return _complex("rfft", x, n, axis, norm)


@planned
@in_float32
def irfft(x: AnyTensor, n: int | None = None, axis: int = -1, norm: Norm = None) -> AnyTensor:
    """The inverse of `rfft`. The result's length `n` is even unless it is given."""
    parts = _parts("irfft", x, axis)
    n = _length("irfft", 2 * (parts[0].shape[-1] - 1) if n is None else n)
    parts = _scaled(_fitted(parts, n // 2 + 1), n, 1, norm)  # scaled first, so that the kernel does it as it reads
    return moveaxis(backend_for(parts).fourier(*parts, n=n, sign=1, keep=n, mirrored=True), -1, axis)


def hfft(x: AnyTensor, n: int | None = None, axis: int = -1, norm: Norm = None) -> AnyTensor:
    """The real spectrum of a signal whose second half is the conjugate of this, its first."""
    return irfft(complexes.conj(x), n, axis, _REVERSED.get(norm, norm))


def ihfft(x: AnyTensor, n: int | None = None, axis: int = -1, norm: Norm = None) -> AnyTensor:
    """The inverse of `hfft`."""
    return complexes.conj(rfft(x, n, axis, _REVERSED.get(norm, norm)))


def _each_axis(name: str, x: AnyTensor, s: Ints, axes: Ints) -> list[tuple[int | None, int]]:
    """The length, if one is given, and the axis of each transform."""
    sizes = None if s is None else [None if size == -1 else int(size) for size in as_sizes(name, s)]
    chosen = as_axes(name, range(-len(sizes), 0) if axes is None and sizes is not None else axes, as_tensor(x).ndim)
    if not chosen or (sizes is not None and len(sizes) != len(chosen)):
        raise ShapeError(f"{name} needs at least one axis, and a length for each if any; got s={s} and axes={axes}")
    return list(zip(sizes or [None] * len(chosen), chosen, strict=True))


def fftn(x: AnyTensor, s: Ints = None, axes: Ints = None, norm: Norm = None) -> AnyTensor:
    """`fft` along several axes; by default, all."""
    for n, axis in reversed(_each_axis("fftn", x, s, axes)):
        x = fft(x, n, axis, norm)
    return x


def ifftn(x: AnyTensor, s: Ints = None, axes: Ints = None, norm: Norm = None) -> AnyTensor:
    """The inverse of `fftn`."""
    for n, axis in reversed(_each_axis("ifftn", x, s, axes)):
        x = ifft(x, n, axis, norm)
    return x


def rfftn(x: AnyTensor, s: Ints = None, axes: Ints = None, norm: Norm = None) -> AnyTensor:
    """`rfft` along the last of the axes, and `fft` along the others."""
    for number, (n, axis) in enumerate(reversed(_each_axis("rfftn", x, s, axes))):
        x = (fft if number else rfft)(x, n, axis, norm)
    return x


def irfftn(x: AnyTensor, s: Ints = None, axes: Ints = None, norm: Norm = None) -> AnyTensor:
    """The inverse of `rfftn`."""
    *others, last = _each_axis("irfftn", x, s, axes)
    for n, axis in others:
        x = ifft(x, n, axis, norm)
    return irfft(x, *last, norm)


def fft2(x: AnyTensor, s: Ints = None, axes: Ints = (-2, -1), norm: Norm = None) -> AnyTensor:
    """`fftn`, by default along the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(x: AnyTensor, s: Ints = None, axes: Ints = (-2, -1), norm: Norm = None) -> AnyTensor:
    """`ifftn`, by default along the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(x: AnyTensor, s: Ints = None, axes: Ints = (-2, -1), norm: Norm = None) -> AnyTensor:
    """`rfftn`, by default along the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(x: AnyTensor, s: Ints = None, axes: Ints = (-2, -1), norm: Norm = None) -> AnyTensor:
    """`irfftn`, by default along the last two axes."""
    return irfftn(x, s, axes, norm)


def _frequencies(name: str, n: int, d: float, dtype: DTypeLike | None, backend: BackendLike | None) -> AnyTensor:
    home, n = backend_for_new(backend), _length(name, n)
    turns = home.iota(size=n if name == "fftfreq" else n // 2 + 1)
    turns = where(turns >= (n + 1) // 2, turns - n, turns) if name == "fftfreq" else turns
    wanted = home.float_dtype if dtype is None else as_dtype(dtype)
    frequencies = turns.astype(working(wanted)) / (n * d)
    return frequencies.astype(wanted) if is_half(wanted) else frequencies


def fftfreq(n: int, d: float = 1.0, dtype: DTypeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """The frequency of each term of `fft`, for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, backend)


def rfftfreq(n: int, d: float = 1.0, dtype: DTypeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """The frequency of each term of `rfft`."""
    return _frequencies("rfftfreq", n, d, dtype, backend)


def _shifted(name: str, value: AnyTensor, axes: AxisLike, sign: int) -> AnyTensor:
    x = as_tensor(value)
    for axis in as_axes(name, axes, x.ndim):
        x = roll(x, sign * (x.shape[axis] // 2), axis)
    return x


def fftshift(x: AnyTensor, axes: AxisLike = None) -> AnyTensor:
    """The terms with the frequency 0 moved to the middle."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: AnyTensor, axes: AxisLike = None) -> AnyTensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
