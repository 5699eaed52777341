"""Functions that extend a tensor with a constant or with copies of its own elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.dtypes import INEXACT, kind_of, limits
from monotensor.tensors.functions.elementwise import minimum
from monotensor.tensors.functions.operands import (
    AxisLike,
    Operand,
    ShapeLike,
    as_axis,
    as_shape,
    as_sizes,
    as_tensor,
    cast,
)
from monotensor.tensors.functions.shapes import concat
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, maximum, resolve, same
from monotensor.tensors.windows import Widths

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor

Mode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap", "replicate", "circular"]
_MODES = {"constant": "constant", "edge": "edge", "reflect": "reflect", "symmetric": "symmetric", "wrap": "wrap"}
_MODES |= {"replicate": "edge", "circular": "wrap"}  # PyTorch's names


def along(x: AnyTensor, axis: int, item: Any) -> AnyTensor:
    """`x` indexed along one axis."""
    return x[(*[slice(None)] * axis, item)]


def window(x: AnyTensor, axis: int, start: Size, length: Size, step: int = 1) -> AnyTensor:
    """A slice that the caller knows to fit, so that its length stays a simple expression."""
    starts, steps, shape = list[Size]([0] * x.ndim), [1] * x.ndim, list(x.shape)
    starts[axis], steps[axis], shape[axis] = start, step, length
    return run(Backend.strided_slice, x, starts=tuple(starts), steps=tuple(steps), shape=tuple(shape))


def pad_axis(x: AnyTensor, axis: int, before: Size, after: Size, value: Operand = 0) -> AnyTensor:
    return _constant(x, tuple((before, after) if at == axis else (0, 0) for at in range(x.ndim)), value)


def _widths(given: Any, rank: int) -> Widths:
    rows = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(rows, Sequence) or not any(isinstance(row, Sequence) for row in rows):
        rows = [rows]
    pairs = [as_shape("pad", row) for row in rows]
    if rank and (len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs)):
        raise ShapeError(
            f"pad needs one width, one pair (before, after), or a pair for each of the {rank} axes in order, "
            f"but got {given}"
        )
    return tuple((pair[0], pair[-1]) for pair in (pairs * rank)[:rank])


def _constant(x: AnyTensor, widths: Widths, value: Operand) -> AnyTensor:
    if isinstance(value, int | float):
        low, high = limits(x.dtype)
        if kind_of(x.dtype) in INEXACT or low <= value <= high:
            with np.errstate(over="ignore"):
                return run(Backend.pad, x, widths=widths, value=x.dtype.type(value).item())
        raise DTypeError(f"pad's value {value} does not fit {x.dtype}; convert the tensor with .astype()")
    backend = backend_for([x, value])
    if (filler := as_tensor(value, backend)).ndim:
        raise ShapeError(f"pad takes one constant, not a tensor of shape {filler.shape}; pad each side on its own")
    result = _constant(x, widths, 0)
    for axis, (before, after) in enumerate(widths):
        for start, width in ((0, before), (before + x.shape[axis], after)):
            margin = cast(filler, x.dtype).broadcast_to((*result.shape[:axis], width, *result.shape[axis + 1 :]))
            result = run(Backend.dynamic_update_slice, result, margin, as_tensor(start, backend), axes=(axis,))
    return result


def _extended(x: AnyTensor, axis: int, before: Size, after: Size, mode: str) -> AnyTensor:
    size = resolve(x.shape[axis])
    if not require(size >= 1, "pad"):
        raise ShapeError(f"pad cannot extend the empty axis {axis} of {x.shape} in mode {mode!r}; use 'constant'")
    skip = int(mode == "reflect")  # which does not repeat the edge
    if mode == "edge" or same(size, 1):
        sides = [(0, before), (size - 1, after)]
        parts = [window(x, axis, at, 1).broadcast_to((*x.shape[:axis], n, *x.shape[axis + 1 :])) for at, n in sides]
    elif not require(maximum(before, after) <= size - skip, f"pad in mode {mode!r}"):  # the margins repeat
        period = size if mode == "wrap" else 2 * (size - skip)
        places = (backend_for([x]).iota(size=before + size + after) - before) % period
        return along(x, axis, places if mode == "wrap" else minimum(places, period - 1 + skip - places))
    elif mode == "wrap":
        parts = [window(x, axis, size - before, before), window(x, axis, 0, after)]
    else:
        parts = [window(x, axis, before - 1 + skip, before, -1), window(x, axis, size - 1 - skip, after, -1)]
    return concat([part for part in (parts[0], x, parts[1]) if not same(part.shape[axis], 0)], axis)


@planned
def pad(
    x: Tensor[B, D, K],
    pad_width: Size | Sequence[Size | Sequence[Size]],
    mode: Mode = "constant",
    constant_values: Operand = 0,
) -> Tensor[B, D, K]:
    """As in NumPy: one width, one pair `(before, after)`, or a pair for each axis from the first to the last."""
    x = as_tensor(x)
    widths = _widths(pad_width, x.ndim)
    if mode not in _MODES:
        raise ShapeError(f"pad has no mode {mode!r}; use one of {', '.join(_MODES)}")
    axes = [axis for axis, pair in enumerate(widths) if not same(pair, (0, 0))]
    if mode == "constant":
        return _constant(x, widths, constant_values) if axes else x
    for axis in reversed(axes):
        x = _extended(x, axis, *widths[axis], _MODES[mode])
    return x


@planned
def tile(x: Tensor[B, Any, K], *repetitions: ShapeLike) -> Tensor[B, Any, K]:
    """The whole tensor repeated along its last axes: PyTorch's `x.repeat`. Further counts add leading axes."""
    x, counts = as_tensor(x), as_shape("tile", repetitions)
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape, strict=True))
    single = [n for count, size in pairs for n in ((size,) if same(count, 1) else (1, size))]
    spread = [n for count, size in pairs for n in ((size,) if same(count, 1) else (count, size))]
    return x.reshape(single).broadcast_to(spread).reshape([count * size for count, size in pairs])


def repeat_evenly(x: AnyTensor, count: Size, axis: int) -> AnyTensor:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    return x.unsqueeze(axis + 1).broadcast_to((*before, size, count, *after)).reshape(*before, size * count, *after)


@planned
def roll(x: Tensor[B, D, K], shift: ShapeLike, axis: AxisLike = None) -> Tensor[B, D, K]:
    """The elements moved along some axes, or along the flattened tensor. Those that leave one end enter the other."""
    x = as_tensor(x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = as_sizes("roll", shift), [as_axis("roll", at, x.ndim) for at in as_sizes("roll", axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll needs one shift, or one for each axis, but got {shift} for axes {axis}")
    for turn in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        at = axes[turn % len(axes)]
        size = resolve(x.shape[at])
        moved = shifts[turn % len(shifts)] % maximum(size, 1)
        if isinstance(size, int) and isinstance(moved, int):
            x = concat([window(x, at, size - moved, moved), window(x, at, 0, size - moved)], at) if moved else x
        else:  # a negative index counts from the end
            x = along(x, at, backend_for([x]).iota(size=size) - moved)
    return x
