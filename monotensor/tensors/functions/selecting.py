"""Functions whose result has a size that depends on data.

Eagerly that size is exact. With `size=`, which tracing needs, the result has that many entries: the ones found, and
then `fill_value`. Finding more is an `IndexError`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from monotensor.runtime.errors import BoundsError, DTypeError, ShapeError
from monotensor.tensors.dispatch import backend_for, is_known
from monotensor.tensors.dtypes import Int, bool_, int64
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.indexing import as_indices, is_mask, known_values
from monotensor.tensors.functions.operands import (
    SCALARS,
    Operand,
    as_axis,
    as_float,
    as_shape,
    as_tensor,
    cast,
    filled,
)
from monotensor.tensors.functions.padding import along, pad_axis, repeat_evenly, window
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.functions.sorting import argsort
from monotensor.tensors.functions.updates import as_values
from monotensor.tensors.ops import broadcast_shapes
from monotensor.tensors.plans import planned
from monotensor.tensors.rules import check_stretches
from monotensor.tensors.symbolic import Size, maximum, product, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor

_BOUND = "pass size=, the most entries that it may have"


def _flat(x: AnyTensor) -> AnyTensor:
    return x.reshape(x.size)


def _bound(name: str, size: Size, found: AnyTensor) -> Size:
    """`size`, checked against the number found. In a program, the scatter that follows does that."""
    (bound,) = as_shape(name, [size])
    if is_known(found) and not found.backend.is_lazy and int(found) > bound:
        raise BoundsError(f"{name} has {int(found)} entries, but size is {bound}; raise that bound")
    return bound


def _packed(name: str, mask: AnyTensor, columns: list[AnyTensor], size: Size | None, fill: Any) -> list[AnyTensor]:
    """The elements of each vector where the mask is true."""
    if size is None:
        places = as_indices(np.flatnonzero(known_values(mask, f"{name}'s result", _BOUND)), mask)
        return [column[places] for column in columns]
    bound, slots = _bound(name, size, mask.sum()), where(mask, mask.cumsum(), 0)  # slot 0 takes all the others
    return [window(as_values(x, fill).broadcast_to(bound + 1).at[slots].set(x), 0, 1, bound) for x in columns]


def _mask(name: str, mask: Operand, beside: AnyTensor) -> AnyTensor:
    if not is_mask(tensor := as_tensor(mask, backend_for([beside]))):
        raise DTypeError(f"{name} needs a mask of bools, not {tensor.dtype}; pass mask != 0")
    return tensor


def _coordinates(name: str, x: AnyTensor, size: Size | None, fill_value: int) -> tuple[AnyTensor, ...]:
    if not x.ndim:
        raise ShapeError(f"{name} needs a tensor with axes; add one with x[None]")
    if size is None:
        return tuple(as_indices(each, x) for each in known_values(x, f"{name}'s result", _BOUND).nonzero())
    (places,) = _packed(name, _flat(cast(x, bool_)), [backend_for([x]).iota(size=x.size)], size, -1)
    strides = [maximum(product(x.shape[axis + 1 :]), 1) for axis in range(x.ndim)]
    columns = [places // stride % length for stride, length in zip(strides, x.shape, strict=True)]
    return tuple(
        where(places < 0, as_values(places, fill_value), each) for each in (columns if x.ndim > 1 else [places])
    )


def nonzero(
    x: Tensor[B, Any, Any], *, size: Size | None = None, fill_value: int = 0
) -> tuple[Tensor[B, Any, Int], ...]:
    """Where the elements are that are not zero, as a vector for each axis. PyTorch's `nonzero` is `argwhere`."""
    return _coordinates("nonzero", as_tensor(x), size, fill_value)


def argwhere(x: Tensor[B, Any, Any], *, size: Size | None = None, fill_value: int = 0) -> Tensor[B, Any, Int]:
    """Where the elements are that are not zero, as a row for each."""
    if not (x := as_tensor(x)).ndim:
        return argwhere(x[None], size=size)[:, :0]
    return stack(_coordinates("argwhere", x, size, fill_value), 1)


def masked_select(
    x: Tensor[B, Any, K], mask: Operand, *, size: Size | None = None, fill_value: Operand = 0
) -> Tensor[B, Any, K]:
    """A vector of the elements where the mask is true. The two broadcast."""
    chosen = _mask("masked_select", mask, x := as_tensor(x))
    shape = broadcast_shapes("masked_select", x.shape, chosen.shape)
    return _packed(
        "masked_select", _flat(chosen.broadcast_to(shape)), [_flat(x.broadcast_to(shape))], size, fill_value
    )[0]


@planned
def masked_scatter(x: Tensor[B, D, K], mask: Operand, source: Operand) -> Tensor[B, D, K]:
    """The reverse of `masked_select`: where the mask is true, the source's elements in turn. It needs no `size`."""
    chosen = _mask("masked_scatter", mask, x := as_tensor(x))
    check_stretches("masked_scatter", chosen.shape, x.shape)
    supply = pad_axis(_flat(as_values(x, source)), 0, 1, 0)
    return where(chosen, supply[chosen.broadcast_to(x.shape).cumsum().reshape(x.shape)], x)


def unique(
    x: Tensor[B, Any, Any],
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    size: Size | None = None,
    fill_value: Operand = 0,
) -> Any:
    """The different elements in ascending order, with NaN once.

    As in NumPy, a tuple adds on request where each first occurs, which of them each element is, and how often each
    occurs. Under `size`, the indices and the counts are filled with 0.
    """
    flat = _flat(x := as_tensor(x))
    order, backend = argsort(flat), backend_for([x])
    ranked, places = flat[order], backend.iota(size=x.size)
    before = ranked[places - 1]
    is_first = (places == 0) | ((ranked != before) & ~before.isnan())
    results = _packed("unique", is_first, [ranked], size, fill_value)
    group = is_first.cumsum() - 1
    if return_index:
        results += _packed("unique", is_first, [order], size, 0)
    if return_inverse:
        results.append(places.at[order].set(group).reshape(x.shape))
    if return_counts:
        results.append(filled(backend, results[0].shape, 0, int64).at[group].add(1))
    return tuple(results) if len(results) > 1 else results[0]


def _natural(name: str, values: AnyTensor, beyond: Size) -> AnyTensor:
    """The values, where a negative one is an error. A program reports it as the index `beyond`, which is too great."""
    if is_known(values) and not values.backend.is_lazy and (values < 0).any():
        raise BoundsError(f"{name} needs integers that are not negative, but got {int(values.min())}")
    return where(values < 0, beyond, values)


def bincount(
    x: Tensor[B, Any, Int], weights: Operand | None = None, minlength: int = 0, *, size: Size | None = None
) -> Tensor[B, Any, Any]:
    """How often each integer from 0 occurs in a vector, or the sum of its weights. `size` is the number of bins."""
    if (values := cast(as_indices(x := as_tensor(x), x), int64)).ndim != 1:
        raise ShapeError(f"bincount needs a vector, not shape {x.shape}; flatten it")
    if size is None:
        size = int(known_values(x, "bincount's result", _BOUND).astype(int64).max(initial=-1)) + 1
    bins = maximum(*as_shape("bincount", (size, minlength)))
    amounts = filled(backend_for([x]), (), 1, int64) if weights is None else as_float(weights)
    return filled(backend_for([x]), (bins,), 0, amounts.dtype).at[_natural("bincount", values, bins)].add(amounts)


@planned
def repeat(
    x: Tensor[B, Any, K], repeats: Operand, axis: int | None = None, *, size: Size | None = None
) -> Tensor[B, Any, K]:
    """Each element repeated, along an axis or in the flattened tensor: PyTorch's `repeat_interleave`.

    `repeats` is one count, or a vector with one for each element. With a vector, zeros fill the result up to `size`.
    """
    x = as_tensor(x) if axis is not None else _flat(as_tensor(x))
    at, backend = as_axis("repeat", axis or 0, x.ndim), backend_for([x, repeats])
    if isinstance(repeats, SCALARS) and size is None:
        return repeat_evenly(x, as_shape("repeat", repeats)[0], at)
    counts, length = cast(as_indices(repeats, x), int64), x.shape[at]
    check_stretches("repeat's counts", counts.shape, (length,))
    if size is None:
        known = known_values(repeats, "repeat's result", _BOUND)
        if (known < 0).any():
            raise BoundsError(f"repeat needs counts that are not negative, but got {known.min()}")
        return along(x, at, np.repeat(np.arange(int(length)), known.astype(int64)))
    counts = counts if same(counts.shape, (length,)) else counts.broadcast_to(length)
    bound = _bound("repeat", size, counts.sum())
    # An element's place in `x` is the number of runs that have ended before it.
    ends = filled(backend, (bound + 1,), 0, int64).at[_natural("repeat", counts, bound + 1).cumsum()].add(1)
    return along(pad_axis(x, at, 0, 1), at, window(ends, 0, 0, bound).cumsum())


def repeat_method(x: Tensor[B, D, K], repeats: Operand, *others: Any, axis: int | None = None) -> Tensor[B, D, K]:
    """`mt.repeat` along an axis, which must be named: PyTorch's method of this name does something else."""
    if others or axis is None:
        raise DTypeError("write x.repeat(n, axis=...) to repeat each element, or x.tile(...) for PyTorch's x.repeat")
    return repeat(x, repeats, axis)
