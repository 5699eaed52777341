"""Diagonals, triangles, and the products other than `matmul` and `einsum`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, run
from monotensor.tensors.functions.complexes import conj
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.operands import AxisLike, Operand, as_axes, as_axis, as_size, as_tensor, promoted
from monotensor.tensors.functions.padding import along, pad_axis, window
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, maximum, minimum, product, resolve

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor


def offsets(backend: Backend, rows: Size, columns: Size) -> AnyTensor:
    """Which diagonal each element of a matrix is on: 0 is the main one, and those above it are positive."""
    return backend.iota(size=columns) - backend.iota(size=rows)[:, None]


def _offsets_of(name: str, x: AnyTensor) -> AnyTensor:
    if x.ndim < 2:
        raise ShapeError(f"{name} needs two axes or more, but got shape {x.shape}")
    return offsets(backend_for([x]), *x.shape[-2:])


@planned
def tril(x: Tensor[B, D, K], k: Size = 0) -> Tensor[B, D, K]:
    """Each matrix with zeros above its diagonal `k`."""
    return where(_offsets_of("tril", x := as_tensor(x)) <= as_size("tril", k), x, False)


@planned
def triu(x: Tensor[B, D, K], k: Size = 0) -> Tensor[B, D, K]:
    """Each matrix with zeros below its diagonal `k`."""
    return where(_offsets_of("triu", x := as_tensor(x)) >= as_size("triu", k), x, False)


@planned
def diagonal(x: Tensor[B, Any, K], offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor[B, Any, K]:
    """The elements whose index on `axis2` is `offset` more than on `axis1`, as a new last axis."""
    x, offset = as_tensor(x), int(as_size("diagonal", offset))
    pair = as_axes("diagonal", (axis1, axis2), x.ndim)
    x = x.permute([*[axis for axis in range(x.ndim) if axis not in pair], *pair])
    (*batch, rows, columns), down, across = map(resolve, x.shape), max(-offset, 0), max(offset, 0)
    length = maximum(minimum(rows - down, columns - across), 0)
    if isinstance(columns, int):  # a step is a number, so only then is the diagonal a view
        return window(x.reshape(*batch, rows * columns), len(batch), down * columns + across, length, columns + 1)
    places = backend_for([x]).iota(size=length)
    return x[..., places + down, places + across]


@planned
def trace(x: Tensor[B, Any, Any], offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor[B, Any, Any]:
    """The sum of `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1)


@planned
def diag_embed(x: Tensor[B, Any, K], offset: int = 0) -> Tensor[B, Any, K]:
    """Square matrices of zeros, each with one row of `x` as a diagonal."""
    x, offset = as_tensor(x), int(as_size("diag_embed", offset))
    columns = pad_axis(x, as_axis("diag_embed", -1, x.ndim), max(offset, 0), max(-offset, 0))
    return where(offsets(backend_for([x]), *columns.shape[-1:] * 2) == offset, columns[..., None, :], False)


def diag(x: Tensor[B, Any, K], k: int = 0) -> Tensor[B, Any, K]:
    """The diagonal `k` of a matrix, or the matrix that has a vector there."""
    if (x := as_tensor(x)).ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, not shape {x.shape}; use diagonal or diag_embed")
    return diag_embed(x, k) if x.ndim == 1 else diagonal(x, k)


@planned
def outer(a: Operand, b: Operand) -> AnyTensor:
    """The matrix of every element of `a` times every element of `b`."""
    left, right = promoted((a, b))
    return left.reshape(left.size, 1) * right.reshape(right.size)


@planned
def kron(a: Operand, b: Operand) -> AnyTensor:
    """The Kronecker product: a block of `b` for each element of `a`, and scaled by it."""
    left, right = promoted((a, b))
    rank = max(left.ndim, right.ndim)
    m, n = ((1,) * (rank - x.ndim) + x.shape for x in (left, right))
    blocks = left.reshape([k for size in m for k in (size, 1)]) * right.reshape([k for size in n for k in (1, size)])
    return blocks.reshape([i * j for i, j in zip(m, n, strict=True)])


def _vectors(name: str, a: Operand, b: Operand, axis: int) -> tuple[AnyTensor, AnyTensor, int]:
    """The operands with one rank, and the axis along which both have vectors of one length."""
    given = promoted((a, b))
    rank = max(x.ndim for x in given)
    left, right = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in given)
    at = as_axis(name, axis, rank)
    if not require(left.shape[at] == right.shape[at], name):
        raise ShapeError(f"{name} needs one size on axis {axis}, but got shapes {given[0].shape} and {given[1].shape}")
    return left, right, at


@planned
@in_float32
def vecdot(a: Operand, b: Operand, axis: int = -1) -> AnyTensor:
    """The dot products of the vectors along an axis, with `a` conjugated. The other axes broadcast."""
    left, right, at = _vectors("vecdot", a, b, axis)
    return (conj(left) * right).sum(at)


@planned
@in_float32
def cross(a: Operand, b: Operand, axis: int = -1) -> AnyTensor:
    """The cross products of the vectors along an axis of size 3. The other axes broadcast."""
    left, right, at = _vectors("cross", a, b, axis)
    if not require(left.shape[at] == 3, "cross"):
        raise ShapeError(f"cross needs vectors of size 3, but axis {axis} has size {left.shape[at]}")
    u, v = ([along(x, at, i) for i in range(3)] for x in (left, right))
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], at)


@planned
@in_float32
def tensordot(a: Operand, b: Operand, axes: int | Sequence[AxisLike] = 2) -> AnyTensor:
    """Products summed over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    left, right = promoted((a, b))
    if not isinstance(axes, Sequence):
        count = int(as_size("tensordot", axes))
        axes = (range(-count, 0), range(count)) if count >= 0 else ()
    summed = [as_axes("tensordot", each, x.ndim) for each, x in zip(axes, (left, right), strict=False)]
    if (
        len(axes) != 2
        or len(summed[0]) != len(summed[1])
        or not all(require(left.shape[i] == right.shape[j], "tensordot") for i, j in zip(*summed, strict=True))
    ):
        raise ShapeError(f"tensordot needs axes of equal sizes, but got {summed} of {left.shape} and {right.shape}")
    rows, columns = ([at for at in range(x.ndim) if at not in s] for x, s in zip((left, right), summed, strict=True))
    m, k, n = [left.shape[at] for at in rows], [left.shape[at] for at in summed[0]], [right.shape[at] for at in columns]
    left = left.permute([*rows, *summed[0]]).reshape(product(m), product(k))
    right = right.permute([*summed[1], *columns]).reshape(product(k), product(n))
    return run(Backend.matmul, left, right).reshape([*m, *n])


@planned
@in_float32
def dot(a: Operand, b: Operand) -> AnyTensor:
    """As in NumPy: products summed over the last axis of `a` and the last but one of `b`, or its only one."""
    left, right = promoted((a, b))
    return tensordot(left, right, (-1, max(right.ndim - 2, 0))) if left.ndim and right.ndim else left * right
