"""NumPy's indexing, as a slice followed by a gather."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.errors import BoundsError, DTypeError, ShapeError, TraceError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, Transform, backend_for, run
from monotensor.tensors.dtypes import Int, bool_, int64, kind_of
from monotensor.tensors.functions.operands import Operand, as_axis, as_size, as_tensor, cast, is_tensor
from monotensor.tensors.guards import require
from monotensor.tensors.numbers import Number
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import (
    LARGEST_SIZE,
    Shape,
    Size,
    Symbolic,
    at_most,
    ceil_div,
    maximum,
    minimum,
    resolve,
    same,
)

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor

_LONGEST_STEP = 16 * LARGEST_SIZE  # any longer one selects the same elements, and would overflow in a program


def _counts_from_end(index: Size) -> bool:
    """A symbolic index is taken to keep one sign, which a guard then holds it to."""
    negative = at_most(index, 0) and not same(index, 0)
    require(index <= -1 if negative else index >= 0, "indexing")
    return negative


def _edge(bound: Any, size: Size, least: int) -> Size:
    """A slice bound as a position from `least` to `size + least`. A number is clamped; a symbolic one must fit."""
    given = as_size("a slice", bound)
    position = given + size if _counts_from_end(given) else given
    if (
        isinstance(given, Symbolic)
        and require(position >= least, "a slice")
        and require(position <= size + least, "a slice")
    ):
        return position
    return minimum(maximum(position, least), size + least)


def _span(item: slice, size: Size) -> tuple[Size, int, Size]:
    """The start, step and length of a slice."""
    step = 1 if item.step is None else int(as_size("a slice", item.step))
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    step = max(-_LONGEST_STEP, min(step, _LONGEST_STEP))
    least = 0 if step > 0 else -1
    first, last = (0, size) if step > 0 else (size - 1, -1)
    start = first if item.start is None else _edge(item.start, size, least)
    stop = last if item.stop is None else _edge(item.stop, size, least)
    distance = stop - start if step > 0 else start - stop
    if step > 0 and isinstance(item.start, int) and item.start >= 0:
        # Unclamped, `x[1:]` and `x[:-1]` have the same length as expressions too. An empty slice reads nothing.
        start, distance = item.start, stop - item.start
    return start, step, ceil_div(maximum(distance, 0), abs(step))


def _position(index: Any, size: Size) -> Size:
    given = as_size("indexing", index)
    position = given + size if _counts_from_end(given) else given
    if not (require(position >= 0, "indexing") and require(position < size, "indexing")):
        raise BoundsError(f"index {given} is out of range for an axis of size {size}")
    return position


def as_indices(value: Any, beside: AnyTensor) -> AnyTensor:
    indices = as_tensor(value, backend_for([beside]))
    if isinstance(value, list | tuple) and same(indices.size, 0):
        return cast(indices, int64)
    if kind_of(indices.dtype) is not Int:
        raise DTypeError(f"indices must be integers, not {indices.dtype}; convert them with .astype('int64')")
    return indices


def is_array(item: object) -> bool:
    return is_tensor(item) or isinstance(item, list | tuple | np.ndarray | bool | np.bool_)


def is_mask(item: Any) -> bool:
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return isinstance(item, bool) or (hasattr(item, "dtype") and item.dtype == bool_)


def check_mask(shape: Shape, sizes: Shape) -> None:
    """`sizes` are those of the indexed tensor, from the first axis that the mask covers."""
    if len(shape) > len(sizes) or not all(require(a == b, "a mask") for a, b in zip(shape, sizes, strict=False)):
        raise BoundsError(f"a mask of shape {shape} does not match the axes of sizes {sizes[: len(shape)]}")


def known_values(x: Any, name: str, alternative: str) -> NDArray[Any]:
    """The values that decide the size of a result, which a traced tensor does not have."""
    if is_tensor(x) and isinstance(x.backend, Transform):
        try:
            return x.backend.to_numpy(x)
        except TraceError:
            raise TraceError(f"the size of {name} depends on data, so it cannot be traced; {alternative}") from None
    return np.asarray(x)


class _MaskAxis(NamedTuple):
    """Where a mask is true along one of its axes. A mask of rank 0 indexes a new axis, and has no `size`."""

    indices: NDArray[Any]
    size: int | None


def _mask_axes(item: Any) -> list[_MaskAxis]:
    alternative = "use mt.where, .at[mask] with one value, or mt.masked_select or mt.nonzero with a size= bound"
    mask = known_values(item, "what a mask selects", alternative)
    return list(map(_MaskAxis, np.atleast_1d(mask).nonzero(), mask.shape or (None,)))


class Selection(NamedTuple):
    """A key, as a slice of every axis and then a gather."""

    spans: list[tuple[Size, int, Size]]  # the start, step and length for each axis of the tensor
    shape: Shape  # that of the slice, with new axes and without those that an integer removes
    sources: list[int | None]  # for each axis of `shape`, the tensor's axis, or None if it is new
    indices: dict[int, AnyTensor]  # by axis of `shape`
    place: int  # where the axes of the broadcast indices come in the result


def select(x: AnyTensor, key: Any) -> Selection:
    items = list(key) if isinstance(key, tuple) else [key]
    items = [as_tensor(item) if isinstance(item, Number) else item for item in items]  # so that it may change
    gathers = any(map(is_array, items))
    if gathers:
        items = [each for item in items for each in (_mask_axes(item) if is_mask(item) else [item])]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    used = sum(not (item is ... or _adds_axis(item)) for item in items)
    if used > x.ndim or len(ellipses) > 1:
        raise BoundsError(f"too many indices for a tensor of shape {x.shape}")
    # Beside an array, NumPy counts an integer as an array index too.
    advanced = [at for at, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    adjacent = gathers and advanced[-1] - advanced[0] == len(advanced) - 1
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (x.ndim - used)

    spans: list[tuple[Size, int, Size]] = []
    sources: list[int | None] = []
    indices: dict[int, AnyTensor] = {}
    for item in items:
        if isinstance(item, _MaskAxis):
            check_mask(() if item.size is None else (item.size,), x.shape[len(spans) :])
            indices[len(sources)] = as_indices(item.indices, x)
        elif gathers and not (item is None or isinstance(item, slice)):
            indices[len(sources)] = as_indices(item, x)
        if _adds_axis(item):
            sources.append(None)
            continue
        size = resolve(x.shape[len(spans)])
        if gathers or isinstance(item, slice):
            sources.append(len(spans))
            spans.append(_span(item, size) if isinstance(item, slice) else (0, 1, size))
        else:
            spans.append((_position(item, size), 1, 1))
    shape = tuple([1 if source is None else spans[source][2] for source in sources])
    return Selection(spans, shape, sources, indices, min(indices) if adjacent else 0)


def _adds_axis(item: object) -> bool:
    return item is None or (isinstance(item, _MaskAxis) and item.size is None)


def _without_moving_slices(x: AnyTensor, key: Any) -> tuple[AnyTensor, Any]:
    """Under `jit`, take each slice that starts at a number from the arguments, so that only its length is fixed."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(isinstance(item, slice) and isinstance(item.start, Number) for item in items) or any(
        map(is_array, items)
    ):
        return x, key
    axes = [at for at, item in enumerate(items) if item is not None]
    skipped = x.ndim - len(axes)
    for axis, at in enumerate(axes):
        item, axis = items[at], axis + skipped * any(each is ... for each in items[:at])
        if isinstance(item, slice) and isinstance(item.start, Number) and item.step is None and 0 <= axis < x.ndim:
            start, stop, size = item.start, item.stop, x.shape[axis]
            if all(isinstance(n, int) for n in (start, stop, size)) and 0 <= start <= stop <= size:
                shape = (*x.shape[:axis], int(stop - start), *x.shape[axis + 1 :])
                x, items[at] = run(Backend.dynamic_slice, x, as_tensor(start), axes=(axis,), shape=shape), slice(None)
    return x, tuple(items)


@planned
def getitem(x: Tensor[B, Any, K], key: Any) -> Tensor[B, Any, K]:
    """`x[key]`, for integers, slices, `None`, `...`, arrays of integers and masks."""
    x, key = (x, key) if TRANSFORM.get() is None else _without_moving_slices(x, key)
    spans, shape, _, indices, place = select(x, key)
    starts, steps, lengths = (tuple([span[field] for span in spans]) for field in range(3))
    if not same(lengths, x.shape) or any(step != 1 for step in steps):
        x = run(Backend.strided_slice, x, starts=starts, steps=steps, shape=lengths)
    x = x if same(shape, x.shape) else x.reshape(shape)
    return _gather(x, indices, place) if indices else x


def _gather(x: AnyTensor, indices: dict[int, AnyTensor], place: int) -> AnyTensor:
    """Index some axes with broadcast tensors, whose axes come at `place` in the result."""
    others = [axis for axis in range(x.ndim) if axis not in indices]
    result = run(Backend.gather, x.permute([*indices, *others]), *indices.values())
    new = result.ndim - len(others)
    return result.permute([*range(new, new + place), *range(new), *range(new + place, result.ndim)])


@planned
def take(x: Tensor[B, Any, K], indices: Operand, axis: int | None = None) -> Tensor[B, Any, K]:
    """The elements at the given indices along an axis, or of the flattened tensor."""
    x = as_tensor(x) if axis is not None else as_tensor(x).reshape(-1)
    at = as_axis("take", axis or 0, x.ndim)
    return _gather(x, {at: as_indices(indices, x)}, at)


@planned
def take_along_axis(x: Tensor[B, D, K], indices: Tensor[B, D, Int], axis: int = -1) -> Tensor[B, D, K]:
    """For each position of `indices`, the element that it names along one axis."""
    x = as_tensor(x)
    chosen, at = as_indices(indices, x), as_axis("take_along_axis", axis, x.ndim)
    if chosen.ndim != x.ndim:
        raise ShapeError(f"take_along_axis needs indices of the same rank as {x.shape}, but got {chosen.shape}")
    backend = backend_for([x, chosen])
    along = [backend.iota(size=size).reshape(size, *[1] * (x.ndim - i - 1)) for i, size in enumerate(x.shape)]
    return run(Backend.gather, x, *along[:at], chosen, *along[at + 1 :])
