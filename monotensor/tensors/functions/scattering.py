"""Reads and writes through index tensors, with PyTorch's arguments. All give new tensors, and check their indices."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import Float, Int, as_dtype, int64, kind_of, limits
from monotensor.tensors.functions.indexing import as_indices, take
from monotensor.tensors.functions.operands import Operand, as_axis, as_shape, as_tensor, cast, filled
from monotensor.tensors.functions.padding import window
from monotensor.tensors.functions.pieces import unstack
from monotensor.tensors.functions.updates import as_values, update
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Shape, Size, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor

Reduce: TypeAlias = Literal["sum", "prod", "mean", "amax", "amin"]
_COMBINE = {"sum": "add", "prod": "multiply", "mean": "add", "amax": "maximum", "amin": "minimum"}


def _key(name: str, x: AnyTensor, axis: int, index: Any, broadcast: bool = False) -> tuple[AnyTensor, ...]:
    """`index` for one axis, and each position's own coordinate for the others."""
    chosen, at = as_indices(index, x), as_axis(name, axis, x.ndim)
    sizes = x.shape if broadcast else chosen.shape
    if chosen.ndim != x.ndim or not all(i == at or require(n <= x.shape[i], name) for i, n in enumerate(sizes)):
        raise ShapeError(
            f"{name} needs indices with the rank of {x.shape}, and no larger except along axis {axis}; "
            f"got {chosen.shape}"
        )
    backend = backend_for([x, chosen])
    return tuple(
        chosen if i == at else backend.iota(size=n).reshape(n, *[1] * (x.ndim - i - 1)) for i, n in enumerate(sizes)
    )


def _corner(name: str, x: AnyTensor, source: Operand, shape: Shape) -> AnyTensor:
    """As much of the source as the indices cover."""
    values = as_values(x, source)
    pairs = zip(shape, values.shape, strict=False)
    if values.ndim not in (0, len(shape)) or not all(require(need <= has, name) for need, has in pairs):
        raise ShapeError(f"{name} needs one value, or a source that covers the indices {shape}, not {values.shape}")
    for axis, size in enumerate(values.shape):
        values = values if same(size, shape[axis]) else window(values, axis, 0, shape[axis])
    return values


@planned
def gather(x: Tensor[B, D, K], axis: int, index: Tensor[B, D, Int]) -> Tensor[B, D, K]:
    """For each position of `index`, the element that it names along one axis. The result has the shape of `index`."""
    return (x := as_tensor(x))[_key("gather", x, axis, index)]


def _scatter(name: str, x: AnyTensor, axis: int, index: Any, source: Operand, combine: str) -> AnyTensor:
    key = _key(name, x := as_tensor(x), axis, index)
    return update(x, key, _corner(name, x, source, key[axis].shape), combine)


@planned
def scatter(x: Tensor[B, D, K], axis: int, index: Tensor[B, D, Int], source: Operand) -> Tensor[B, D, K]:
    """The reverse of `gather`. Of repeated indices, the last counts."""
    return _scatter("scatter", x, axis, index, source, "set")


@planned
def scatter_add(x: Tensor[B, D, K], axis: int, index: Tensor[B, D, Int], source: Operand) -> Tensor[B, D, K]:
    """`scatter` that adds. For bools that is `or`."""
    return _scatter("scatter_add", x, axis, index, source, "add")


@planned
def scatter_reduce(
    x: Tensor[B, D, K], axis: int, index: Tensor[B, D, Int], source: Operand, reduce: Reduce, include_self: bool = True
) -> Tensor[B, D, K]:
    """`scatter` that combines. Without `include_self`, an element of `x` counts only where nothing is sent."""
    if reduce not in _COMBINE:
        raise ShapeError(f"scatter_reduce cannot reduce with {reduce!r}; use one of {', '.join(_COMBINE)}")
    x = as_tensor(x)
    if not include_self:
        identity = {"prod": True, "amax": limits(x.dtype)[0], "amin": limits(x.dtype)[1]}.get(reduce, False)
        x = _scatter("scatter_reduce", x, axis, index, identity, "set")
    if reduce != "mean":
        return _scatter("scatter_reduce", x, axis, index, source, _COMBINE[reduce])
    result = _scatter("scatter_reduce", widened(x), axis, index, source, "add")
    counts = scatter_add(filled(backend_for([x]), x.shape, int(include_self), int64), axis, index, 1).clip(1)
    return cast(result / counts if kind_of(x.dtype) is Float else result // counts, x.dtype)


@planned
def put_along_axis(x: Tensor[B, D, K], indices: Tensor[B, D, Int], values: Operand, axis: int = -1) -> Tensor[B, D, K]:
    """The reverse of `take_along_axis`. Unlike `scatter`, it broadcasts the indices and the values."""
    return update(x := as_tensor(x), _key("put_along_axis", x, axis, indices, broadcast=True), values, "set")


@planned
def index_select(x: Tensor[B, D, K], axis: int, index: Operand) -> Tensor[B, D, K]:
    """The slices along an axis that a vector names."""
    return take(x := as_tensor(x), _vector("index_select", x, index), axis)


def _vector(name: str, x: AnyTensor, index: Operand) -> AnyTensor:
    if (chosen := as_indices(index, x)).ndim > 1:
        raise ShapeError(f"{name} needs a vector of indices, not shape {chosen.shape}; x[...] and x.at[...] take any")
    return chosen.reshape(chosen.size)


def _update_slices(name: str, x: AnyTensor, axis: int, index: Operand, source: Operand, combine: str) -> AnyTensor:
    before = [slice(None)] * as_axis(name, axis, (x := as_tensor(x)).ndim)
    return update(x, (*before, _vector(name, x, index)), source, combine)


@planned
def index_copy(x: Tensor[B, D, K], axis: int, index: Operand, source: Operand) -> Tensor[B, D, K]:
    """The reverse of `index_select`. The source broadcasts, so this is `index_fill` too."""
    return _update_slices("index_copy", x, axis, index, source, "set")


@planned
def index_add(x: Tensor[B, D, K], axis: int, index: Operand, source: Operand) -> Tensor[B, D, K]:
    """`index_copy` that adds. For bools that is `or`."""
    return _update_slices("index_add", x, axis, index, source, "add")


def _coordinates(name: str, x: AnyTensor, indices: Operand) -> tuple[AnyTensor, ...]:
    chosen = as_indices(indices, x)
    if not chosen.ndim or not 1 <= int(chosen.shape[-1]) <= x.ndim:
        raise ShapeError(f"{name} needs from 1 to {x.ndim} coordinates on the last axis, but got shape {chosen.shape}")
    return unstack(chosen, -1)


@planned
def gather_nd(x: Tensor[B, Any, K], indices: Operand) -> Tensor[B, Any, K]:
    """The elements or slices whose leading coordinates lie along the last axis of `indices`."""
    return (x := as_tensor(x))[_coordinates("gather_nd", x, indices)]


@planned
def scatter_nd(x: Tensor[B, D, K], indices: Operand, values: Operand, reduce: Reduce | None = None) -> Tensor[B, D, K]:
    """The reverse of `gather_nd`. It replaces the elements, or else combines them with the values."""
    if reduce is not None and (reduce not in _COMBINE or reduce == "mean"):
        raise ShapeError(f"scatter_nd cannot reduce with {reduce!r}; use sum, prod, amax or amin")
    key = _coordinates("scatter_nd", x := as_tensor(x), indices)
    return update(x, key, values, "set" if reduce is None else _COMBINE[reduce])


@planned
def one_hot(indices: Tensor[B, Any, Int], num_classes: Size, dtype: DTypeLike | None = None) -> Tensor[B, Any, Any]:
    """A new last axis that is 1 at each index and 0 elsewhere, as floats by default. The indices are checked."""
    backend = backend_for([indices])
    classes = backend.iota(size=as_shape("one_hot", [num_classes])[0])
    hot = classes[as_indices(indices, classes)][..., None] == classes
    return cast(hot, backend.float_dtype if dtype is None else as_dtype(dtype))
