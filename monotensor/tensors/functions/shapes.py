"""Functions that rearrange, join and split tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.functions.operands import (
    AxisLike,
    ShapeLike,
    as_axes,
    as_axis,
    as_shape,
    as_size,
    as_sizes,
    as_tensor,
    promoted,
)
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, product, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor


@planned
def reshape(x: Tensor[B, Any, K], *shape: ShapeLike) -> Tensor[B, Any, K]:
    """The elements in row-major order, in another shape. One size may be -1, to be worked out."""
    x, sizes = as_tensor(x), as_sizes("reshape", shape)
    known = [size for size in sizes if not same(size, -1)]
    if len(known) < len(sizes):
        if len(known) < len(sizes) - 1 or same(product(known), 0):
            raise ShapeError(f"cannot reshape {x.shape} to {sizes}: the -1 could be any size; write it out")
        missing = product(x.shape) // product(as_shape("reshape", known))
        sizes = tuple([missing if same(size, -1) else size for size in sizes])
    return run(Backend.reshape, x, shape=as_shape("reshape", sizes))


@planned
def flatten(x: Tensor[B, Any, K], start: int = 0, end: int = -1) -> Tensor[B, Any, K]:
    """The axes from `start` to `end`, inclusive, merged into one."""
    shape = as_tensor(x).shape or (1,)
    first, last = as_axis("flatten", start, len(shape)), as_axis("flatten", end, len(shape))
    if first > last:
        raise ShapeError(f"flatten needs start <= end, but got {start} and {end} for shape {shape}")
    return reshape(x, *shape[:first], product(shape[first : last + 1]), *shape[last + 1 :])


@planned
def expand_dims(x: Tensor[B, Any, K], axis: int = 0) -> Tensor[B, Any, K]:
    """A new axis of size 1."""
    shape = as_tensor(x).shape
    at = as_axis("expand_dims", axis, len(shape) + 1)
    return reshape(x, *shape[:at], 1, *shape[at:])


@planned
def squeeze(x: Tensor[B, Any, K], axis: AxisLike = None) -> Tensor[B, Any, K]:
    """The tensor without the given axes of size 1, or without all of them."""
    shape = as_tensor(x).shape
    axes = [at for at, size in enumerate(shape) if size == 1] if axis is None else as_axes("squeeze", axis, len(shape))
    if not all(require(shape[at] == 1, "squeeze") for at in axes):
        raise ShapeError(f"squeeze removes only axes of size 1, but got axis {axis} of shape {shape}")
    return reshape(x, [size for at, size in enumerate(shape) if at not in axes])


@planned
def permute_dims(x: Tensor[B, D, K], *axes: int | Sequence[int]) -> Tensor[B, D, K]:
    """The axes in the given order, or reversed if none is given."""
    x = as_tensor(x)
    order = as_axes("permute", axes, x.ndim) if axes else tuple(reversed(range(x.ndim)))
    return run(Backend.permute, x, axes=order)


@planned
def swapaxes(x: Tensor[B, D, K], first: int, second: int) -> Tensor[B, D, K]:
    """Two axes exchanged."""
    order = list(range(as_tensor(x).ndim))
    a, b = as_axis("swapaxes", first, len(order)), as_axis("swapaxes", second, len(order))
    order[a], order[b] = b, a
    return permute_dims(x, order)


@planned
def moveaxis(x: Tensor[B, D, K], source: int, destination: int) -> Tensor[B, D, K]:
    """One axis moved to another place."""
    order = list(range(rank := as_tensor(x).ndim))
    order.insert(as_axis("moveaxis", destination, rank), order.pop(as_axis("moveaxis", source, rank)))
    return permute_dims(x, order)


@planned
def matrix_transpose(x: Tensor[B, D, K]) -> Tensor[B, D, K]:
    """The last two axes swapped."""
    return swapaxes(x, -1, -2)


@planned
def broadcast_to(x: Tensor[B, Any, K], shape: ShapeLike) -> Tensor[B, Any, K]:
    """`x` repeated along new leading axes and those of size 1."""
    return run(Backend.broadcast_to, as_tensor(x), shape=as_shape("broadcast_to", shape))


@planned
def flip(x: Tensor[B, D, K], axis: AxisLike = None) -> Tensor[B, D, K]:
    """The elements in reverse order along some axes, or all."""
    x = as_tensor(x)
    axes = as_axes("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1 if at in axes else 1) for at in range(x.ndim))]


@planned
def concat(tensors: Sequence[Tensor[B, D, K]], axis: int = 0) -> Tensor[B, D, K]:
    """Tensors joined along an axis that they have."""
    if not len(tensors):
        raise ShapeError("concat needs at least one tensor")
    parts = promoted(list(tensors))
    return run(Backend.concat, *parts, axis=as_axis("concat", axis, parts[0].ndim))


@planned
def stack(tensors: Sequence[Tensor[B, Any, K]], axis: int = 0) -> Tensor[B, Any, K]:
    """Tensors of one shape joined along a new axis."""
    return concat([expand_dims(x, axis) for x in (promoted(list(tensors)) if len(tensors) else ())], axis)


@planned
def split(x: Tensor[B, D, K], sections: int | Sequence[Size], axis: int = 0) -> list[Tensor[B, D, K]]:
    """As in NumPy: that many equal parts, or the parts between the given indices."""
    x = as_tensor(x)
    at = as_axis("split", axis, x.ndim)
    if not isinstance(sections, Iterable):
        count = int(as_size("split", sections))
        if count < 1 or not require(x.shape[at] % count == 0, "split"):
            raise ShapeError(f"cannot split axis {axis} of shape {x.shape} into {count} equal parts; give indices")
        sections = list(accumulate([x.shape[at] // count] * (count - 1)))
    edges = [None, *sections, None]
    parts: list[AnyTensor] = [x[(*[slice(None)] * at, slice(*edges[i : i + 2]))] for i in range(len(edges) - 1)]
    return parts
