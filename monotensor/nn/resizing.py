"""`interpolate`: resizes 1 to 3 spatial axes, one axis at a time."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, TypeAlias

from monotensor.nn.adaptive import adaptive_avg_pool
from monotensor.nn.checks import check_choice
from monotensor.nn.pooling import pooled_axes
from monotensor.nn.spatial import PerAxis, along, sizes_per_axis
from monotensor.runtime.errors import OptionError, ShapeError
from monotensor.tensors.dtypes import DType, Float, float32, kind_of
from monotensor.tensors.functions.creation import arange, full
from monotensor.tensors.functions.elementwise import add, maximum, where
from monotensor.tensors.functions.operands import as_float, as_tensor
from monotensor.tensors.functions.padding import pad, window
from monotensor.tensors.functions.shapes import moveaxis, stack
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.module import Module
from monotensor.tensors.symbolic import Shape, Size, at_most, ceil_div, resolve, same
from monotensor.tensors.symbolic import maximum as larger
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor

Factors: TypeAlias = float | Sequence[float]
Taps: TypeAlias = list[tuple[AnyTensor, AnyTensor]]  # whole positions, still as floats, with their weights

_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)
_MANY_CHANNELS = 8  # from here, whole pixels are moved as vectors, as they lie between convolutions
_FEW_PHASES = 4  # each costs a launch, where a gather costs time for each element
_FEW_TAPS = 17  # up to here a filter is one expression; beyond, a reduction, which compiles sooner and runs slower


def cubic_kernel(distance: AnyTensor, a: float) -> AnyTensor:
    """Keys's cubic kernel, whose slope at a distance of 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, where(distance < 2, a * (((distance - 5) * distance + 8) * distance - 4), 0))


def taps_around(position: AnyTensor, cubic: bool) -> Taps:
    """The two or four neighbours of each position."""
    below = position.floor()
    part = position - below
    if cubic:
        return [(below + step, cubic_kernel((part - step).abs(), -0.75)) for step in (-1, 0, 1, 2)]
    return [(below, 1 - part), (below + 1, part)]


def as_index(position: AnyTensor, length: Size) -> AnyTensor:
    """The nearest index that exists, for whole positions."""
    return position.astype("int64").clip(0, length - 1)


def _step(length: Size, size: Size, factor: float | None, corners: bool, dtype: DType, x: AnyTensor) -> AnyTensor:
    """The distance in the input between neighbours in the result, rounded as PyTorch rounds it."""
    if corners:
        return full((), length - 1, dtype, x.backend) / larger(size - 1, 1)
    return full((), length, dtype, x.backend) / size if factor is None else full((), 1 / factor, dtype, x.backend)


def _whole_factor(length: Size, size: Size, factor: float | None) -> int | None:
    times = resolve(size // length)
    return times if isinstance(times, int) and same(times * length, size) and factor in (None, times) else None


def _nearest(x: AnyTensor, axis: int, size: Size, factor: float | None, exact: bool) -> AnyTensor:
    length = x.shape[axis]
    if times := _whole_factor(length, size, factor):
        copies = x.unsqueeze(axis + 1).broadcast_to((*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
        return copies.flatten(axis, axis + 1)
    dtype = x.dtype if kind_of(x.dtype) is Float else float32
    centres = arange(size, dtype=dtype, backend=x.backend) + 0.5 * exact
    return x.take(as_index(centres * _step(length, size, factor, False, dtype, x), length), axis)


def _by_phase(x: AnyTensor, axis: int, times: int, cubic: bool) -> AnyTensor:
    """Under a whole factor the weights repeat, so each phase of the result is a sum of shifted views."""
    radius = 2 if cubic else 1
    wide = pad(x, [(radius, radius) if at == axis else (0, 0) for at in range(x.ndim)], "edge")
    phases = []
    for phase in range(times):
        position = radius + (phase + 0.5) / times - 0.5
        weights = [weight for _, weight in taps_around(full((), position, x.dtype, x.backend), cubic)]
        first = math.floor(position) - radius + 1
        phases.append(reduce(add, [window(wide, axis, at, x.shape[axis]) * w for at, w in enumerate(weights, first)]))
    return stack(phases, axis + 1).flatten(axis, axis + 1)


def _blended(x: AnyTensor, axis: int, size: Size, factor: float | None, cubic: bool, corners: bool) -> AnyTensor:
    if not corners and (times := _whole_factor(x.shape[axis], size, factor)) and times <= _FEW_PHASES:
        return _by_phase(x, axis, times, cubic)
    length, numbers = x.shape[axis], arange(size, dtype=x.dtype, backend=x.backend)
    step = _step(length, size, factor, corners, x.dtype, x)
    position = numbers * step if corners else (numbers + 0.5) * step - 0.5
    taps = taps_around(position if cubic else maximum(position, 0), cubic)
    return reduce(add, [x.take(as_index(at, length), axis) * along(weight, axis, x.ndim) for at, weight in taps])


def _filtered(x: AnyTensor, axis: int, size: Size, factor: float | None, cubic: bool, corners: bool) -> AnyTensor:
    """As Pillow does: the kernel is stretched by the step, cut off at the edges, and scaled to a sum of 1."""
    length, radius = x.shape[axis], 2 if cubic else 1
    step = _step(length, size, factor, corners, x.dtype, x)
    stretch = maximum(step, 1)
    centres = ((arange(size, dtype=x.dtype, backend=x.backend) + 0.5) * step)[:, None]
    count = 2 * radius * ceil_div(length, larger(size - corners, 1)) + 1
    places = (centres - radius * stretch + 0.5).floor() + arange(count, dtype=x.dtype, backend=x.backend)
    distance = ((places + 0.5 - centres) / stretch).abs()
    weights = where(
        (places >= 0) & (places < length), cubic_kernel(distance, -0.5) if cubic else maximum(1 - distance, 0), 0
    )
    weights, indices = weights / weights.sum(1, keepdims=True), as_index(places, length)

    def terms(taps: slice) -> AnyTensor:
        shares = weights[(slice(None), taps, *[None] * (x.ndim - axis - 1))]
        return where(shares == 0, 0, x.take(indices[:, taps], axis) * shares)

    if isinstance(count, int) and count <= _FEW_TAPS:
        return reduce(add, [terms(slice(tap, tap + 1)).squeeze(axis + 1) for tap in range(count)])
    return terms(slice(None)).sum(axis + 1)


def _target(x: AnyTensor, size: Any, scale_factor: Factors | None) -> tuple[Shape, Sequence[float | None]]:
    rank = x.ndim - 2
    if (size is None) == (scale_factor is None):
        raise OptionError("interpolate needs either a size or a scale_factor, and not both")
    if scale_factor is None:
        return sizes_per_axis("interpolate's size", size, rank), [None] * rank
    factors = [*map(float, scale_factor)] if isinstance(scale_factor, Sequence) else [float(scale_factor)] * rank
    if len(factors) != rank or not all(0 < factor < math.inf for factor in factors):
        raise OptionError(
            f"interpolate's scale_factor must be a positive number, or {rank} of them, not {scale_factor}"
        )
    # As fractions, the factors also apply to sizes that are known only at run time.
    ratios = [Fraction(factor).limit_denominator(2**20) for factor in factors]
    sizes = [n * ratio.numerator // ratio.denominator for n, ratio in zip(x.shape[2:], ratios, strict=True)]
    return sizes_per_axis("interpolate's scaled size", sizes, rank), factors


@in_float32
def interpolate(
    x: Tensor[B, D],
    size: Size | Sequence[Size] | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor[B, D]:
    """Resize the axes after the batch and the channels, to a size or by a factor."""
    check_choice("interpolate's mode", mode, _MODES)
    x = as_tensor(x) if mode.startswith("nearest") else as_float(x)
    rank = x.ndim - 2
    if not 1 <= rank <= 3 or rank != _RANKS.get(mode, rank):
        wanted = _RANKS.get(mode, "1 to 3")
        raise ShapeError(f"interpolate in mode {mode!r} needs a batch, channels and {wanted} more axes; got {x.shape}")
    if align_corners is not None and mode not in _RANKS:
        raise OptionError(f"interpolate's align_corners means nothing in mode {mode!r}; leave it out")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise OptionError(f"interpolate's antialias is for the modes 'bilinear' and 'bicubic', not {mode!r}")
    pooled_axes("interpolate", x, rank)
    sizes, factors = _target(x, size, scale_factor)
    if mode == "area":
        return adaptive_avg_pool(rank, x, sizes)

    by_pixel = at_most(_MANY_CHANNELS, resolve(x.shape[1]))
    y: AnyTensor = moveaxis(x, 1, -1) if by_pixel else x
    for number in reversed(range(rank)):
        axis, wanted_size = number + (1 if by_pixel else 2), sizes[number]
        factor = None if recompute_scale_factor else factors[number]
        if mode not in _RANKS:
            y = _nearest(y, axis, wanted_size, factor, mode == "nearest-exact")
        elif not (same(wanted_size, y.shape[axis]) and factor in (None, 1)):
            resize = _filtered if antialias else _blended
            y = resize(y, axis, wanted_size, factor, mode == "bicubic", bool(align_corners))
    return moveaxis(y, -1, 1) if by_pixel else y


class Upsample(Module):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: PerAxis | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        check_choice("Upsample's mode", mode, _MODES)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor)


class UpsamplingNearest2d(Upsample):
    """`Upsample` that takes the nearest element."""

    def __init__(self, size: PerAxis | None = None, scale_factor: Factors | None = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` that is bilinear, with the corners aligned."""

    def __init__(self, size: PerAxis | None = None, scale_factor: Factors | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
