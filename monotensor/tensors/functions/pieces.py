"""Functions that take pieces out of a tensor, and put one back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import BoundsError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.dtypes import int64
from monotensor.tensors.functions.indexing import as_indices
from monotensor.tensors.functions.operands import (
    AxisLike,
    Operand,
    ShapeLike,
    as_axes,
    as_axis,
    as_shape,
    as_size,
    as_sizes,
    as_tensor,
    cast,
    is_tensor,
)
from monotensor.tensors.functions.padding import along, window
from monotensor.tensors.functions.updates import as_values
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, ceil_div, minimum, product, resolve, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor


def _positive(name: str, what: str, value: Any) -> int:
    if (number := int(as_size(name, value))) < 1:
        raise ShapeError(f"{name} needs a {what} of at least 1, not {number}")
    return number


@planned
def unstack(x: Tensor[B, Any, K], axis: int = 0) -> tuple[Tensor[B, Any, K], ...]:
    """The slices along an axis, without it."""
    at = as_axis("unstack", axis, (x := as_tensor(x)).ndim)
    return tuple(along(x, at, index) for index in range(int(x.shape[at])))


@planned
def chunk(x: Tensor[B, D, K], chunks: int, axis: int = 0) -> list[Tensor[B, D, K]]:
    """As in PyTorch: at most `chunks` parts of one length, and a shorter last one. A run-time size must give all."""
    at, count = as_axis("chunk", axis, (x := as_tensor(x)).ndim), _positive("chunk", "count", chunks)
    size = resolve(x.shape[at])
    length = ceil_div(size, count)
    if isinstance(size, int) and size:
        count = int(ceil_div(size, length))
    last = size - (count - 1) * length
    require(last >= minimum(size, 1), "chunk")
    return [window(x, at, part * length, length if part < count - 1 else last) for part in range(count)]


@planned
def narrow(x: Tensor[B, D, K], axis: int, start: Operand, length: Size) -> Tensor[B, D, K]:
    """`length` elements along an axis. They must all exist, and only a number may count `start` from the end."""
    at = as_axis("narrow", axis, (x := as_tensor(x)).ndim)
    if is_tensor(start):
        return dynamic_slice(x, start, length, at)
    first, (count,) = as_size("narrow", start), as_shape("narrow", [length])
    first = first + x.shape[at] if isinstance(first, int) and first < 0 else first
    if not (require(first >= 0, "narrow") and require(first + count <= x.shape[at], "narrow")):
        raise BoundsError(f"{count} elements from {start} do not lie in axis {axis} of shape {x.shape}")
    return window(x, at, first, count)


@planned
def unflatten(x: Tensor[B, Any, K], axis: int, sizes: ShapeLike) -> Tensor[B, Any, K]:
    """One axis split into several. One size may be -1, to be worked out."""
    at, parts = as_axis("unflatten", axis, (x := as_tensor(x)).ndim), as_sizes("unflatten", sizes)
    known = [size for size in parts if not same(size, -1)]
    if len(known) == len(parts) - 1 and not same(total := product(as_shape("unflatten", known)), 0):
        parts = tuple(x.shape[at] // total if same(size, -1) else size for size in parts)
    if not require(product(as_shape("unflatten", parts)) == x.shape[at], "unflatten"):
        raise ShapeError(f"cannot split axis {axis} of shape {x.shape} into {sizes}: their product must be its size")
    return x.reshape([*x.shape[:at], *parts, *x.shape[at + 1 :]])


@planned
def expand(x: Tensor[B, Any, K], *shape: ShapeLike) -> Tensor[B, Any, K]:
    """`broadcast_to`, where -1 keeps the size of an axis."""
    x, sizes = as_tensor(x), as_sizes("expand", shape)
    places = range(-len(sizes), 0)
    return x.broadcast_to([x.shape[at] if at >= -x.ndim and same(sizes[at], -1) else sizes[at] for at in places])


@planned
def unfold(x: Tensor[B, Any, K], axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor[B, Any, K]:
    """Sliding windows, as a view: `axis` counts them, and a new last axis runs along each."""
    at = as_axis("unfold", axis, (x := as_tensor(x)).ndim)
    given = {"size": size, "step": step, "dilation": dilation}
    return run(Backend.unfold, x, axis=at, **{what: _positive("unfold", what, n) for what, n in given.items()})


def _offsets(name: str, x: AnyTensor, start: Any, axis: AxisLike) -> tuple[list[AnyTensor], tuple[int, ...]]:
    several = isinstance(start, list | tuple) or getattr(start, "ndim", 0) == 1
    home = backend_for([x])
    starts = [cast(as_indices(as_tensor(each, home), x), int64) for each in (start if several else [start])]
    axes = as_axes(name, range(len(starts)) if axis is None else axis, x.ndim)
    if len(axes) != len(starts):
        raise ShapeError(f"{name} needs one offset for each of the axes {axes}, but got {len(starts)}")
    return starts, axes


@planned
def dynamic_slice(
    x: Tensor[B, D, K], start: Operand | Sequence[Operand], size: ShapeLike, axis: AxisLike = None
) -> Tensor[B, D, K]:
    """`size` elements from an offset, which may be a tensor. It is checked: never clamped, nor counted from the end.

    `start`, `size` and `axis` may be sequences. Without `axis`, they apply to the leading axes.
    """
    starts, axes = _offsets("dynamic_slice", x := as_tensor(x), start, axis)
    if len(sizes := as_shape("dynamic_slice", size)) != len(axes):
        raise ShapeError(f"dynamic_slice needs one size for each of the axes {axes}, but got {sizes}")
    shape = tuple(sizes[axes.index(at)] if at in axes else whole for at, whole in enumerate(x.shape))
    return run(Backend.dynamic_slice, x, *starts, axes=axes, shape=shape)


@planned
def dynamic_update_slice(
    x: Tensor[B, D, K], update: Operand, start: Operand | Sequence[Operand], axis: AxisLike = None
) -> Tensor[B, D, K]:
    """`x` with `update` written at an offset, which is given as for `dynamic_slice`."""
    starts, axes = _offsets("dynamic_update_slice", x := as_tensor(x), start, axis)
    return run(Backend.dynamic_update_slice, x, as_values(x, update), *starts, axes=axes)
