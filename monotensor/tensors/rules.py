"""The shape and dtype rules of the operations that have their own, and the index maps of the views."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import BoundsError, DTypeError, ShapeError
from monotensor.tensors.dtypes import (
    ANY,
    BOOL,
    FLOAT,
    INT,
    NUMBER,
    Complex,
    DType,
    Float,
    Kinds,
    complex_like,
    int64,
    kind_of,
    part_dtype,
)
from monotensor.tensors.guards import require
from monotensor.tensors.layout import regroup, unbroadcast
from monotensor.tensors.ops import AnyOp, Type, broadcast_shapes, check_kind, stretches
from monotensor.tensors.symbolic import Shape, Size, minimum, product, resolve, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor


def full(op: AnyOp, *, shape: Shape, value: float | Size, dtype: DType) -> Type:
    return Type(shape, dtype)


def iota(op: AnyOp, *, size: Size) -> Type:
    return Type((size,), int64)


def astype(op: AnyOp, x: AnyTensor, *, dtype: DType) -> Type:
    return Type(x.shape, dtype)


def bitcast(op: AnyOp, x: AnyTensor, *, dtype: DType) -> Type:
    if dtype.itemsize != x.dtype.itemsize or {dtype.kind, x.dtype.kind} & {"b", "c"}:
        raise DTypeError(
            f"bitcast needs two real number types of one width, not {x.dtype} and {dtype}; .astype() converts"
        )
    return Type(x.shape, dtype)


def dequantize(op: AnyOp, values: AnyTensor, scale: AnyTensor, zero: AnyTensor) -> Type:
    return Type(broadcast_shapes(op.name, values.shape, scale.shape, zero.shape), scale.dtype)


def plain_dequantize(backend: Any, values: AnyTensor, scale: AnyTensor, zero: AnyTensor) -> AnyTensor:
    return (values.astype(scale.dtype) - zero.astype(scale.dtype)) * scale


def view_as_real(op: AnyOp, z: AnyTensor) -> Type:
    check_kind(op, z, (Complex,))
    return Type((*z.shape, 2), part_dtype(z.dtype))


def view_as_complex(op: AnyOp, pairs: AnyTensor) -> Type:
    if kind_of(pairs.dtype) is not Float:
        raise DTypeError(f"{op} takes Float tensors, not {pairs.dtype}; convert it with .astype()")
    if not pairs.ndim or not require(pairs.shape[-1] == 2, op.name):
        raise ShapeError(f"{op} needs a last axis of 2, for the real and the imaginary part, not shape {pairs.shape}")
    return Type(pairs.shape[:-1], complex_like(pairs.dtype))


def where(op: AnyOp, condition: AnyTensor, a: AnyTensor, b: AnyTensor) -> Type:
    check_kind(op, condition, BOOL)
    return Type(broadcast_shapes(op.name, condition.shape, a.shape, b.shape), a.dtype)


def one_of(op: AnyOp, a: AnyTensor, b: AnyTensor, **_: Any) -> Type:
    return Type(broadcast_shapes("clip", a.shape, b.shape), a.dtype)


def reshape(op: AnyOp, x: AnyTensor, *, shape: Shape) -> Type:
    if not require(product(x.shape) == product(shape), op.name):
        raise ShapeError(f"cannot reshape {x.shape} to {shape}: the number of elements must stay the same")
    return Type(shape, x.dtype)


def reshape_source(index: Shape, result: Shape, operand: Shape, **_: Any) -> Shape:
    return regroup(index, result, operand)


def permute(op: AnyOp, x: AnyTensor, *, axes: tuple[int, ...]) -> Type:
    if len(axes) != x.ndim:
        raise ShapeError(f"permute needs each axis of shape {x.shape} once, but got {axes}")
    return Type(tuple(x.shape[axis] for axis in axes), x.dtype)


def permute_source(index: Shape, result: Shape, operand: Shape, *, axes: tuple[int, ...]) -> Shape:
    return tuple(index[axes.index(axis)] for axis in range(len(axes)))


def check_stretches(name: str, shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or not all(
        same(resolve(a), 1) or stretches(a, b, name) or require(a == b, name) for a, b in pairs
    ):
        raise ShapeError(f"{name} cannot broadcast shape {shape} to {target}: only axes of size 1 stretch")


def broadcast_to(op: AnyOp, x: AnyTensor, *, shape: Shape) -> Type:
    check_stretches(op.name, x.shape, shape)
    return Type(shape, x.dtype)


def broadcast_source(index: Shape, result: Shape, operand: Shape, **_: Any) -> Shape:
    return unbroadcast(index, operand)


def strided_slice(op: AnyOp, x: AnyTensor, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Type:
    return Type(shape, x.dtype)


def slice_source(index: Shape, result: Shape, operand: Shape, *, starts: Shape, steps: Shape, **_: Any) -> Shape:
    return tuple(start + at * step for start, at, step in zip(starts, index, steps, strict=True))


def concat(op: AnyOp, *parts: AnyTensor, axis: int) -> Type:
    first = parts[0].shape
    for part in parts[1:]:
        others = (
            require(a == b, op.name) for at, (a, b) in enumerate(zip(first, part.shape, strict=True)) if at != axis
        )
        if part.ndim != len(first) or not all(others):
            raise ShapeError(f"concat needs shapes that differ only on axis {axis}, but got {first} and {part.shape}")
    total = sum(part.shape[axis] for part in parts)
    return Type((*first[:axis], total, *first[axis + 1 :]), parts[0].dtype)


def gather(op: AnyOp, x: AnyTensor, *indices: AnyTensor) -> Type:
    shape = broadcast_shapes("indexing", *[index.shape for index in indices])
    for index, size in zip(indices, x.shape, strict=False):
        check_kind(op, index, INT)
        if not require(minimum(product(shape), 1) <= size, "indexing"):
            raise BoundsError(f"cannot index an empty axis of shape {x.shape}")
    return Type(shape + x.shape[len(indices) :], x.dtype)


def reduction(kinds: Kinds = ANY, *, needs_elements: bool = False, result: DType | None = None) -> Callable[..., Type]:
    def rule(op: AnyOp, x: AnyTensor, *, axes: tuple[int, ...], **_: Any) -> Type:
        check_kind(op, x, kinds)
        if needs_elements and not all(require(x.shape[axis] >= 1, op.name) for axis in axes):
            raise ShapeError(f"{op} of no elements has no value: shape {x.shape} is empty along axes {axes}")
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return Type(shape, x.dtype if result is None else result)

    return rule


def matmul(op: AnyOp, a: AnyTensor, b: AnyTensor, *scales: AnyTensor) -> Type:
    """Only the compiler adds `scales`, which multiply `b`."""
    check_kind(op, a, NUMBER)
    if not require(a.shape[-1] == b.shape[-2], op.name):
        raise ShapeError(
            f"matmul cannot multiply {a.shape} by {b.shape}: the left has {a.shape[-1]} columns, "
            f"so the right needs as many rows, not {b.shape[-2]}"
        )
    return Type((*broadcast_shapes(op.name, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


def like_first(op: AnyOp, /, x: AnyTensor, *others: AnyTensor, **_: Any) -> Type:
    return Type(x.shape, x.dtype)


def attention(
    op: AnyOp, /, q: AnyTensor, k: AnyTensor, v: AnyTensor, bias: AnyTensor, length: AnyTensor, **_: Any
) -> Type:
    check_kind(op, q, FLOAT)
    check_kind(op, length, INT)
    if not (require(q.shape[-1] == k.shape[-1], op.name) and require(k.shape[-2] == v.shape[-2], op.name)):
        raise ShapeError(
            "attention needs q (..., queries, width), k (..., keys, width) and v (..., keys, values), "
            f"but got {q.shape}, {k.shape} and {v.shape}"
        )
    batch = broadcast_shapes(op.name, q.shape[:-2], k.shape[:-2], v.shape[:-2])
    check_stretches("attention's mask", bias.shape, (*batch, q.shape[-2], k.shape[-2]))
    check_stretches("attention's kv_length", length.shape, batch)
    return Type((*batch, q.shape[-2], v.shape[-1]), q.dtype)


def pad(op: AnyOp, x: AnyTensor, *, widths: tuple[tuple[Size, Size], ...], value: float) -> Type:
    if len(widths) != x.ndim or not all(require(width >= 0, op.name) for pair in widths for width in pair):
        raise ShapeError(f"pad needs two widths that are not negative for each axis of {x.shape}, but got {widths}")
    return Type(tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)), x.dtype)


def _check_window(op: AnyOp, x: AnyTensor, starts: tuple[AnyTensor, ...], axes: tuple[int, ...], shape: Shape) -> None:
    for start in starts:
        check_kind(op, start, INT)
        if start.ndim:
            raise ShapeError(f"{op} needs one integer for each offset, not a tensor of shape {start.shape}")
    pairs = enumerate(zip(shape, x.shape, strict=False))
    if len(shape) != x.ndim or not all(require(a <= b if at in axes else a == b, op.name) for at, (a, b) in pairs):
        raise ShapeError(f"{op}: a part of shape {shape} does not fit in {x.shape} with offsets along axes {axes}")


def dynamic_slice(op: AnyOp, x: AnyTensor, *starts: AnyTensor, axes: tuple[int, ...], shape: Shape) -> Type:
    _check_window(op, x, starts, axes, shape)
    return Type(shape, x.dtype)


def dynamic_update_slice(op: AnyOp, x: AnyTensor, update: AnyTensor, *starts: AnyTensor, axes: tuple[int, ...]) -> Type:
    _check_window(op, x, starts, axes, update.shape)
    return Type(x.shape, x.dtype)


def scatter(op: AnyOp, x: AnyTensor, values: AnyTensor, *indices: AnyTensor, combine: str) -> Type:
    check_stretches("an update", values.shape, gather(op, x, *indices).shape)
    return Type(x.shape, x.dtype)


def argsort(op: AnyOp, x: AnyTensor, *, descending: bool) -> Type:
    return Type(x.shape, int64)


def top_k(op: AnyOp, x: AnyTensor, *, k: Size, largest: bool) -> Type:
    if not (require(k >= 0, op.name) and require(k <= x.shape[-1], op.name)):
        raise ShapeError(f"cannot take the top {k} of {x.shape[-1]} elements; k must be from 0 to that size")
    return Type((*x.shape[:-1], k), int64)
