"""Resizing, and sampling on a grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, Literal, TypeAlias

import monotensor as mt
from monotensor import nn
from monotensor.io.onnx.registry import Floats, Raw, Sizes, operator
from monotensor.io.onnx.values import as_tensor
from monotensor.nn.resizing import as_index, cubic_kernel
from monotensor.nn.spatial import along
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.functions.operands import as_axes
from monotensor.tensors.symbolic import Size, at_most, ceil_div, maximum, minimum, same
from monotensor.tensors.tensor import AnyTensor

Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDINGS = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": mt.floor,
    "ceil": mt.ceil,
}
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


@dataclass(frozen=True)
class _Axis:
    """An axis of `length` elements becomes one of `size`, at a scale of `more / fewer`."""

    axis: int
    length: Size
    size: Size
    more: Size
    fewer: Size
    crop: AnyTensor | None

    @property
    def factor(self) -> int | None:
        """The scale, if it is a whole number."""
        times = self.more // self.fewer if at_most(0, self.fewer) and not same(self.fewer, 0) else None
        exact = isinstance(times, int) and same(times * self.fewer, self.more) and same(times * self.length, self.size)
        return times if isinstance(times, int) and exact else None

    def positions(self, mode: Coordinates, dtype: Any) -> AnyTensor:
        """Where each element of the result lies in the input."""
        at, last, several = mt.arange(self.size, dtype=dtype), self.length - 1, minimum(maximum(self.size - 1, 0), 1)
        centres = (at + 0.5) * self.fewer / self.more
        match mode:
            case "asymmetric":
                return at * self.fewer / self.more
            case "align_corners":
                return at * last / maximum(self.size - 1, 1)
            case "pytorch_half_pixel":
                return (centres - 0.5) * several
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.length - mt.full((), self.size, dtype) * self.fewer / self.more) / 2
            case "tf_crop_and_resize":
                if self.crop is None:
                    raise ShapeError("tf_crop_and_resize needs the input roi")
                start, end = self.crop.astype(dtype).unbind()
                steps = at * (end - start) * last / maximum(self.size - 1, 1)
                return steps + (end - start) * last / 2 * (1 - several) + start * last
        return centres if mode == "tf_half_pixel_for_nn" else centres - 0.5


def _axes(
    x: AnyTensor, chosen: Sequence[int], roi: Raw, scales: Sequence[float], sizes: Sequence[Size], policy: str
) -> list[_Axis]:
    lengths = [x.shape[axis] for axis in chosen]
    if len(sizes or scales) != len(chosen) or not all(0 < scale < math.inf for scale in scales):
        raise ShapeError(f"it needs {len(chosen)} sizes or positive scales, not {list(sizes or scales)}")
    if sizes and policy == "stretch":
        ratios: list[tuple[Size, Size]] = list(zip(sizes, lengths, strict=True))
    elif sizes:
        wanted = [Fraction(int(size), int(length)) for size, length in zip(sizes, lengths, strict=True)]
        ratio = min(wanted) if policy == "not_larger" else max(wanted)
        ratios, sizes = (
            [ratio.as_integer_ratio()] * len(chosen),
            [int(ratio * int(n) + Fraction(1, 2)) for n in lengths],
        )
    else:  # as fractions, the scales also apply to sizes that are known only at run time
        ratios = [Fraction(scale).limit_denominator(2**20).as_integer_ratio() for scale in scales]
        sizes = [n * more // fewer for n, (more, fewer) in zip(lengths, ratios, strict=True)]
    crops = [None if roi is None else as_tensor(roi)[at :: len(chosen)] for at in range(len(chosen))]
    return [_Axis(axis, lengths[at], sizes[at], *ratios[at], crops[at]) for at, axis in enumerate(chosen)]


def _blended(x: AnyTensor, a: _Axis, at: AnyTensor, slope: float | None, antialias: int, exclude: int) -> AnyTensor:
    """Linear, or cubic with a `slope`. Against aliasing, the kernel is stretched by the step."""
    radius = (1 if slope is None else 2) * (int(ceil_div(a.fewer, a.more)) if antialias else 1)
    squeeze = mt.minimum(mt.full((), a.more, at.dtype) / a.fewer, 1) if antialias else 1
    places = [at.floor() + step for step in range(1 - radius, radius + 1)]
    distances = [(place - at).abs() * squeeze for place in places]
    weights = [mt.maximum(1 - each, 0) if slope is None else cubic_kernel(each, slope) for each in distances]
    if exclude:
        weights = [mt.where((p >= 0) & (p < a.length), w, 0) for p, w in zip(places, weights, strict=True)]
    if exclude or antialias:
        weights = [weight / reduce(mt.add, weights) for weight in weights]
    taps = zip(places, weights, strict=True)
    return reduce(mt.add, [x.take(as_index(p, a.length), a.axis) * along(w, a.axis, x.ndim) for p, w in taps])


@operator("Resize", since=11)
def resize(
    x: AnyTensor,
    roi: Raw = None,
    scales: Floats = (),
    sizes: Sizes = (),
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> AnyTensor:
    coordinates, cropping = coordinate_transformation_mode, coordinate_transformation_mode == "tf_crop_and_resize"
    every = _axes(
        x, as_axes("Resize", axes, x.ndim), roi if cropping else None, scales, sizes, keep_aspect_ratio_policy
    )
    changed = [a for a in every if a.factor != 1 or coordinates.startswith("tf_")]

    # Whole factors over the spatial axes are what networks use, and `interpolate` has quick ways for them.
    copies = (coordinates, nearest_mode) == ("asymmetric", "floor")
    copies |= coordinates in _CENTRED and nearest_mode.startswith("round")
    plain = copies if mode == "nearest" else mode == "linear" and coordinates in _CENTRED and x.dtype.kind == "f"
    if plain and changed and x.ndim in _LINEAR_MODES and all(a.factor and a.axis > 1 for a in changed):
        factors = {a.axis: a.factor or 1 for a in changed}
        name = "nearest" if mode == "nearest" else _LINEAR_MODES[x.ndim]
        return nn.interpolate(x, scale_factor=[factors.get(axis, 1) for axis in range(2, x.ndim)], mode=name)

    y, dtype = x, x.dtype if x.dtype.kind == "f" else mt.float32
    outside: list[AnyTensor] = []
    for a in reversed(changed):
        at = a.positions(coordinates, dtype)
        outside += [along((at < 0) | (at > a.length - 1), a.axis, x.ndim)] * cropping
        if mode == "nearest":
            y = y.take(as_index(_ROUNDINGS[nearest_mode](at), a.length), a.axis)
        else:
            y = _blended(y, a, at, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
    y = mt.where(reduce(mt.logical_or, outside), extrapolation_value, y) if outside else y
    return (y if x.dtype.kind == "f" else y.round()).astype(x.dtype)


@operator("Upsample", "Resize")
def upsample(x: AnyTensor, scales: Floats, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> AnyTensor:
    if mode != "nearest":
        return resize(x, None, scales, mode="linear", coordinate_transformation_mode="asymmetric")
    roundings: tuple[Rounding, Rounding] = ("floor", "ceil")  # for the axes that grow, and those that shrink
    for rounding, keep in zip(roundings, (max, min), strict=True):
        part = [keep(scale, 1) for scale in scales]
        x = resize(x, None, part, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x


@operator("GridSample")
def grid_sample(
    x: AnyTensor,
    grid: AnyTensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> AnyTensor:
    name = mode if mode == "nearest" else "bi" + mode.removeprefix("bi")
    return nn.grid_sample(x, grid, name, padding_mode, bool(align_corners)).astype(x.dtype)


@operator("AffineGrid")
def affine_grid(theta: AnyTensor, size: Sizes, *, align_corners: int = 0) -> AnyTensor:
    return nn.affine_grid(theta, size, bool(align_corners))
