"""What each precision does to a weight, and to the values that the weight multiplies."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass

from monotensor.runtime.errors import OptionError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.dtypes import as_dtype, float32, int8, uint8
from monotensor.tensors.functions.creation import zeros
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.symbolic import ceil_div
from monotensor.tensors.tensor import AnyTensor

_LEAST_STEP = 1e-30  # of a grid: one over it is finite, and no program flushes it to zero
_LEAST_FLOAT16, _GREATEST_FLOAT16 = 2.0**-24, 65504


@dataclass(frozen=True)
class Precision:
    """A weight is stored as `element`. Each `group` of integers has a scale, or with None, each output has."""

    name: str
    element: str
    group: int | None = None
    rounds_inputs: bool = False

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("int")

    @property
    def for_tables(self) -> Precision:
        """An embedding keeps 8 bits, since no sum averages its errors."""
        return PRECISIONS["int8-weights"] if self.element == "int4" else self


PRECISIONS = {
    each.name: each
    for each in (
        Precision("bfloat16", "bfloat16", rounds_inputs=True),
        Precision("float16", "float16"),
        Precision("int8", "int8", rounds_inputs=True),
        Precision("int8-weights", "int8", 64),
        Precision("int4", "int4", 32),
    )
}


def precision_named(name: object) -> Precision | None:
    """None for float32, which is no change."""
    text = name.__name__ if isinstance(name, type) else getattr(name, "name", name)  # a dtype will do
    if text is not None and not (isinstance(text, str) and text in ("float32", *PRECISIONS)):
        choices = ", ".join(PRECISIONS)
        raise OptionError(f"there is no precision called {reprlib.repr(name)}; choose from float32, {choices}")
    return PRECISIONS.get(str(text))


def dequantized(values: AnyTensor, scale: AnyTensor, zero: AnyTensor | None = None) -> AnyTensor:
    return run(Backend.dequantize, values, scale, zeros((), values.dtype, values.backend) if zero is None else zero)


def as_rows(weight: AnyTensor) -> AnyTensor:
    """A row for each output. Filters have their channels last, which is the order in which kernels add."""
    return weight.permute(0, *range(2, weight.ndim), 1).flatten(1)


def from_rows(rows: AnyTensor, shape: tuple[int, ...]) -> AnyTensor:
    last = len(shape) - 1
    return rows.reshape(shape[0], *shape[2:], shape[1]).permute(0, last, *range(1, last))


def fits(rows: AnyTensor, precision: Precision) -> bool:
    """Whether every value stays finite, and the largest keeps 7 bits. Any other weight is left as it is."""
    step, most = (_LEAST_FLOAT16, _GREATEST_FLOAT16) if precision.element == "float16" else (_LEAST_STEP, 3e38)
    largest = float(rows.abs().max()) if rows.size else None
    return largest is not None and (largest == 0 or 128 * step <= largest <= most)


def narrowed(rows: AnyTensor, precision: Precision) -> tuple[AnyTensor, AnyTensor | None]:
    """The stored values and, if they are integers, their scales with a column for each group."""
    if not precision.is_integer:
        return rows.astype(precision.element), None
    count, depth = rows.shape
    size = min(precision.group or int(depth), int(depth))
    groups = pad_axis(rows.astype(float32), 1, 0, -depth % size).reshape(count, ceil_div(depth, size), size)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    if precision.element == "int8":
        steps, least, most = high.maximum(-low) / 127, -127, 127
    else:  # the value that is farthest from 0 becomes -8, so that all sixteen steps are used
        steps, least, most = where(high > -low, high, low) / -8, -8, 7
    steps = where(steps.abs() < _LEAST_STEP, _LEAST_STEP, steps)
    if precision.group is not None:  # so many scales are worth storing in 16 bits
        steps = steps.astype("bfloat16").astype(float32)
    values = (groups / steps).round().clip(least, most).astype(int8)
    return values.flatten(1)[:, :depth], steps[..., 0]


def restored(values: AnyTensor, scales: AnyTensor | None, group: int | None) -> AnyTensor:
    """The float32 rows that `narrowed` stands for."""
    if scales is None:
        return values.astype(float32)
    if group is not None and int(scales.shape[1]) > 1:
        scales = scales[..., None].broadcast_to((*scales.shape, group)).flatten(1)[:, : values.shape[1]]
    return dequantized(values, scales)


def rounded(x: AnyTensor, precision: Precision, axes: int, limits: AnyTensor | None = None) -> AnyTensor:
    """An input as a weight of this precision takes it. The gradient passes through unchanged.

    For int8 that is on 256 even steps, one of which is 0, between two `limits`; or else between the least and the
    greatest value along the last `axes`, so that no row or example depends on another.
    """
    if not precision.rounds_inputs:
        return x
    wide = x.astype(float32)
    if not precision.is_integer:
        return wide.astype(as_dtype(precision.element)).astype(float32)
    fixed, along = wide.detach(), tuple(range(x.ndim - axes, x.ndim))
    low, high = (fixed.min(along, keepdims=True), fixed.max(along, keepdims=True)) if limits is None else limits
    below = low.minimum(0) * (-1 / 255)
    step = (high.maximum(0) * (1 / 255) + below).maximum(_LEAST_STEP)
    zero = (below * (255 / step)).round()
    values = ((fixed * (1 / step)).round() + zero).astype(uint8)
    return run(Backend.recall, dequantized(values, step, zero.astype(uint8)), wide)
