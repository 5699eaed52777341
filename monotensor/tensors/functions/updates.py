"""`x.at[key]`: new tensors that differ from `x` where the key selects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from monotensor.runtime.errors import DTypeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.dtypes import KIND_ORDER, is_half, kind_of
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.indexing import Selection, check_mask, is_array, is_mask, select
from monotensor.tensors.functions.operands import SCALARS, Operand, as_tensor, cast, copied, filled, scalar_dtype
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.guards import require
from monotensor.tensors.ops import broadcast_shapes
from monotensor.tensors.plans import planned
from monotensor.tensors.rules import check_stretches
from monotensor.tensors.symbolic import Shape, minimum, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

T = TypeVar("T", bound="AnyTensor")


def as_values(x: AnyTensor, value: Any) -> AnyTensor:
    """What is to be written into `x`, in its dtype."""
    backend = backend_for([x, value])
    values = None if isinstance(value, SCALARS) else as_tensor(value, backend)
    dtype = scalar_dtype(value, backend) if values is None else values.dtype
    if KIND_ORDER[kind_of(dtype)] > KIND_ORDER[kind_of(x.dtype)] and not (isinstance(value, int) and value in (0, 1)):
        raise DTypeError(f"cannot write {dtype} values into a {x.dtype} tensor; convert one with .astype()")
    if values is None:
        return filled(backend, (), value, x.dtype)
    return copied(value, backend, x.dtype) if isinstance(value, list | tuple) else cast(values, x.dtype)


def _stretched(values: AnyTensor, shape: Shape) -> AnyTensor:
    while values.ndim > len(shape) and same(values.shape[0], 1):
        values = values.squeeze(0)
    check_stretches("an update", values.shape, shape)
    return values if same(values.shape, shape) else values.broadcast_to(shape)


def _combined(old: AnyTensor, values: AnyTensor, combine: str) -> AnyTensor:
    return values if combine == "set" else run(getattr(Backend, combine), old, values)


def _is_whole(x: AnyTensor, chosen: Selection, axis: int) -> bool:
    return same(chosen.spans[axis], (0, 1, x.shape[axis])) and axis in chosen.sources


def _update_block(x: AnyTensor, chosen: Selection, values: AnyTensor, combine: str) -> AnyTensor:
    """Write one contiguous block, which a program does in place where it can."""
    backend = backend_for([x, values])
    lengths = tuple(length for _, _, length in chosen.spans)
    block = _stretched(values, chosen.shape).reshape(lengths)
    if any(same(length, 0) for length in lengths):
        return x
    if backwards := [axis for axis, (_, step, _) in enumerate(chosen.spans) if step < 0]:
        block = block.flip(backwards)
    starts = tuple(start if step > 0 else start - length + 1 for start, step, length in chosen.spans)
    if combine != "set":
        old = run(Backend.strided_slice, x, starts=starts, steps=(1,) * x.ndim, shape=lengths)
        block = _combined(old, block, combine)
    axes = tuple(axis for axis in range(x.ndim) if not same(lengths[axis], x.shape[axis]))
    for axis in axes:
        require(lengths[axis] <= x.shape[axis], "an update")
    # An empty slice may start anywhere, but an offset is checked.
    offsets = [filled(backend, (), minimum(starts[a], x.shape[a] - lengths[a]), backend.int_dtype) for a in axes]
    return run(Backend.dynamic_update_slice, x, block, *offsets, axes=axes) if axes else block


def _scatter(x: AnyTensor, chosen: Selection, values: AnyTensor, combine: str) -> AnyTensor:
    """Give every axis an index tensor, up to the last that is not taken whole. So `x` is never transposed."""
    backend = backend_for([x, values])
    indices = {chosen.sources[at]: index for at, index in chosen.indices.items()}
    joint = broadcast_shapes("indexing", (), *[index.shape for index in indices.values()])
    # For each axis of the selection: the axis of `x` that it slices, or None, or -1 if the index tensors span it.
    pairs = enumerate(zip(chosen.sources, chosen.shape, strict=True))
    layout = [pair for at, pair in pairs if at not in chosen.indices]
    layout[chosen.place : chosen.place] = [(-1, size) for size in joint]
    values = _stretched(values, tuple(size for _, size in layout))
    layout = [(source, size) for source, size in layout if source is not None]
    count = max(axis for axis in range(x.ndim) if axis in indices or not _is_whole(x, chosen, axis)) + 1
    sources = [source for source, _ in layout[: len(layout) - (x.ndim - count)]]
    after_joint = sources[::-1].index(-1) if joint else 0
    tensors = []
    for axis, (start, step, length) in enumerate(chosen.spans[:count]):
        if axis in indices:
            tensors.append(indices[axis].reshape(*indices[axis].shape, *[1] * after_joint))
        elif axis in sources:
            places = backend.iota(size=length).reshape(length, *[1] * sources[::-1].index(axis))
            tensors.append(places if same((start, step), (0, 1)) else places * step + start)
        else:
            tensors.append(filled(backend, (), start, backend.int_dtype))
    return run(Backend.scatter, x, values.reshape([size for _, size in layout]), *tensors, combine=combine)


def _update_masked(x: AnyTensor, items: list[Any], values: AnyTensor, combine: str) -> AnyTensor | None:
    """Where every selected element takes the same values, a mask is a `where`, and its count does not matter."""
    arrays = [at for at, item in enumerate(items) if is_array(item)]
    if len(arrays) != 1 or not is_mask(items[at := arrays[0]]):
        return None
    mask = as_tensor(items[at], backend_for([x]))
    if values.ndim > (x.ndim - mask.ndim if len(items) == 1 else 0):
        return None
    key = (*items[:at], *[slice(None)] * mask.ndim, *items[at + 1 :])
    old = x[key]
    if any(item is ... for item in items[:at]):
        first = old.ndim - mask.ndim - sum(item is None or isinstance(item, slice) for item in items[at + 1 :])
    else:
        first = sum(item is None or isinstance(item, slice) for item in items[:at])
    check_mask(mask.shape, old.shape[first:])
    check_stretches("an update", values.shape, old.shape[first + mask.ndim :])
    mask = mask.reshape(*mask.shape, *[1] * (old.ndim - first - mask.ndim))
    return update(x, key, where(mask, _combined(old, values, combine), old), "set")


@planned
def update(x: AnyTensor, key: Any, value: Any, combine: str) -> AnyTensor:
    if is_half(x.dtype) and combine in ("add", "multiply") and isinstance(value, SCALARS):  # which is not rounded
        return cast(update(widened(x), key, value, combine), x.dtype)
    values = as_values(x, value)
    if (masked := _update_masked(x, list(key) if isinstance(key, tuple) else [key], values, combine)) is not None:
        return masked
    chosen = select(x, key)
    if not chosen.indices and all(abs(step) == 1 for _, step, _ in chosen.spans):
        return _update_block(x, chosen, values, combine)
    if any(chosen.sources[at] is None for at in chosen.indices):
        raise DTypeError("an update takes a mask of rank 0 only as its whole key; use mt.where")
    return _scatter(x, chosen, values, combine)


class Update(Generic[T]):
    """The places that `x.at[key]` names. Of repeated indices, `set` keeps the last, and the others apply all."""

    def __init__(self, x: T, key: Any) -> None:
        self._x, self._key = x, key

    def _apply(self, value: Operand, combine: str) -> T:
        return update(self._x, self._key, value, combine)  # type: ignore[return-value]

    def set(self, value: Operand) -> T:
        return self._apply(value, "set")

    def add(self, value: Operand) -> T:
        return self._apply(value, "add")

    def multiply(self, value: Operand) -> T:
        return self._apply(value, "multiply")

    def min(self, value: Operand) -> T:
        return self._apply(value, "minimum")

    def max(self, value: Operand) -> T:
        return self._apply(value, "maximum")


class At(Generic[T]):
    """What `x.at` gives: index it as you would `x`."""

    def __init__(self, x: T) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Update[T]:
        return Update(self._x, key)
