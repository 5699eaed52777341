"""Operators that read and write by index."""

from typing import Literal, TypeAlias

import numpy as np

import monotensor as mt
from monotensor.io.onnx.registry import Array, Count, Ints, Raw, Sizes, operator
from monotensor.io.onnx.values import Known, as_tensor
from monotensor.nn.spatial import along, on_axis
from monotensor.tensors.functions.operands import as_axes, as_axis
from monotensor.tensors.symbolic import Size, at_most
from monotensor.tensors.tensor import AnyTensor

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}
_FAR = 2**31 - 1  # exporters write this, or more, for "to the end"


def _bound(index: Size) -> Size:
    """Beyond every size, if it stands for an end of the axis."""
    return index if not isinstance(index, int) or abs(index) < _FAR else 2**62 if index > 0 else -(2**62)


@operator("Slice")
def strided_slice(
    x: AnyTensor, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> AnyTensor:
    key = [slice(None)] * x.ndim
    chosen = as_axes("Slice", range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(starts), strict=True):
        before_first = step < 0 and at_most(start + x.shape[axis], -1)  # which NumPy takes for an empty slice
        key[axis] = slice(0 if before_first else _bound(start), _bound(end), step)
    return x[tuple(key)]


@operator("Gather")
def gather(x: AnyTensor, indices: Raw, *, axis: int = 0) -> AnyTensor:
    axis = as_axis("Gather", axis, x.ndim)
    if isinstance(indices, Known) and not indices.shape:  # a view
        return x[on_axis(axis, indices.array.item())]
    return x.take(as_tensor(indices), axis)


@operator("GatherElements")
def gather_elements(x: AnyTensor, indices: AnyTensor, *, axis: int = 0) -> AnyTensor:
    return x.gather(axis, indices)


@operator("GatherND")
def gather_nd(x: AnyTensor, indices: AnyTensor, *, batch_dims: int = 0) -> AnyTensor:
    batches = [along(mt.arange(x.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return x[(*batches, *indices.unbind(-1))]


def _scattered(x: AnyTensor, key: tuple[AnyTensor, ...], updates: AnyTensor, reduction: Reduction) -> AnyTensor:
    if reduction == "mean":
        wide = x.dtype if x.dtype.kind == "f" or x.dtype.itemsize == 8 else mt.int64
        sums, counts = x.astype(wide).at[key].add(updates.astype(wide)), mt.ones(x.shape, wide).at[key].add(1)
        return (sums / counts if x.dtype.kind == "f" else sums // counts).astype(x.dtype)
    result: AnyTensor = getattr(x.at[key], _UPDATES[reduction])(updates)
    return result


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: AnyTensor, indices: AnyTensor, updates: AnyTensor, *, axis: int = 0, reduction: Reduction = "none"
) -> AnyTensor:
    key = [along(mt.arange(size), at, x.ndim) for at, size in enumerate(indices.shape)]
    key[axis] = indices
    return _scattered(x, tuple(key), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: AnyTensor, indices: AnyTensor, updates: AnyTensor, *, reduction: Reduction = "none") -> AnyTensor:
    key = (mt.zeros(indices.shape[:-1], "int64"), *indices.unbind(-1))  # a tuple of no coordinates names all of `x`
    return _scattered(x[None], key, updates, reduction)[0]


@operator("TensorScatter")
def tensor_scatter(
    cache: AnyTensor,
    update: AnyTensor,
    starts: AnyTensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> AnyTensor:
    axis = as_axis("TensorScatter", axis, cache.ndim)
    key = [along(mt.arange(size), at, axis + 1) for at, size in enumerate(update.shape[: axis + 1])]
    places = key[axis] if starts is None else key[axis] + along(starts, 0, axis + 1)
    return cache.at[(*key[:axis], places % cache.shape[axis] if mode == "circular" else places)].set(update)


@operator("OneHot")
def one_hot(indices: AnyTensor, depth: Count, values: AnyTensor, *, axis: int = -1) -> AnyTensor:
    classes: Size = int(depth) if isinstance(depth, float) else depth
    axis, chosen = as_axis("OneHot", axis, indices.ndim + 1), indices.astype("int64")
    chosen = mt.where(chosen < 0, chosen + classes, chosen).unsqueeze(axis)
    return mt.where(chosen == along(mt.arange(classes), axis, chosen.ndim), values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(x: AnyTensor, lengths: AnyTensor, *, batch_axis: int = 1, time_axis: int = 0) -> AnyTensor:
    steps, ends = along(mt.arange(x.shape[time_axis]), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return mt.take_along_axis(x, mt.where(steps < ends, ends - 1 - steps, steps), time_axis)


@operator("TopK", outputs=2)
def top_k(x: AnyTensor, k: Count, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[AnyTensor, ...]:
    return tuple(mt.topk(x, k, axis, bool(largest)))


@operator("Compress")
def compress(x: AnyTensor, condition: Array, *, axis: int | None = None) -> AnyTensor:
    return x.take(np.flatnonzero(condition), axis)


@operator("NonZero")
def nonzero(x: Array) -> Known:
    return Known.of(np.argwhere(x).T.astype(np.int64, order="C"))


@operator("Unique", outputs=4)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Known, ...]:
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    places = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return Known.of(values.take(order, axis or 0)), *[Known.of(each.astype(np.int64)) for each in places]
