"""Functions whose result has a size that depends on data: they run eagerly, or take a `size` bound."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import Int, as_dtype
from monotensor.tensors.functions.indexing import as_indices, known_values
from monotensor.tensors.functions.operands import SCALARS, Operand, as_axis, as_shape, as_tensor, cast
from monotensor.tensors.functions.padding import along, repeat_evenly
from monotensor.tensors.symbolic import Size

if TYPE_CHECKING:
    from monotensor.tensors.tensor import B, K, Tensor


def one_hot(indices: Tensor[B, Any, Int], num_classes: Size, dtype: DTypeLike | None = None) -> Tensor[B, Any, Any]:
    """A new last axis that is 1 at each index and 0 elsewhere, as floats by default. The indices are checked."""
    backend = backend_for([indices])
    classes = backend.iota(size=as_shape("one_hot", num_classes)[0])
    hot = classes[as_indices(indices, classes)][..., None] == classes
    return cast(hot, backend.float_dtype if dtype is None else as_dtype(dtype))


def repeat(x: Tensor[B, Any, K], repeats: Operand, axis: int | None = None) -> Tensor[B, Any, K]:
    """Each element repeated, along an axis or in the flattened tensor: PyTorch's `repeat_interleave`."""
    x = as_tensor(x) if axis is not None else as_tensor(x).reshape(-1)
    at = as_axis("repeat", axis or 0, x.ndim)
    if isinstance(repeats, SCALARS):
        return repeat_evenly(x, as_shape("repeat", repeats)[0], at)
    counts = known_values(repeats, "repeat's result", "pass its length as size=")
    if counts.ndim > 1 or (counts < 0).any():
        raise ShapeError("repeat needs counts that are not negative")
    return along(x, at, np.repeat(np.arange(int(x.shape[at])), counts))
