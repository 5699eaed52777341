"""Functions that make regular patterns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.dispatch import backend_for_new
from monotensor.tensors.dtypes import Int, as_dtype, kind_of
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.matrices import offsets
from monotensor.tensors.functions.operands import Operand, as_shape, as_size, as_tensor, cast, filled
from monotensor.tensors.plans import planned
from monotensor.tensors.selection import BackendLike
from monotensor.tensors.symbolic import Size, maximum

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor, B, K, Tensor


def eye(
    rows: Size,
    columns: Size | None = None,
    k: Size = 0,
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """A matrix with ones on its diagonal `k`, and zeros elsewhere."""
    home, shape = backend_for_new(backend), as_shape("eye", (rows, rows if columns is None else columns))
    return cast(offsets(home, *shape) == as_size("eye", k), home.float_dtype if dtype is None else as_dtype(dtype))


def linspace(
    start: Operand,
    stop: Operand,
    num: Size = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """`num` evenly spaced values from `start` to `stop`, along a new first axis if those are tensors."""
    home, (count,) = backend_for_new(backend), as_shape("linspace", [num])
    wide = home.widest_float
    first, last = (
        filled(home, (), x, wide) if isinstance(x, int | float) else cast(as_tensor(x, home), wide)
        for x in (start, stop)
    )
    steps = maximum(count - 1 if endpoint else count, 1)
    places = home.iota(size=count).reshape(count, *[1] * max(first.ndim, last.ndim))
    values = where(places == steps, last, cast(places, wide) * ((last - first) / steps) + first)
    wanted = home.float_dtype if dtype is None else as_dtype(dtype)
    return cast(values.floor() if kind_of(wanted) is Int else values, wanted)


@planned
def meshgrid(*vectors: Tensor[B, Any, K], indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor[B, Any, K], ...]:
    """Each vector spread over the grid that all span. "xy" swaps the first two axes; PyTorch's default is "ij"."""
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"meshgrid's indexing is 'xy' or 'ij', not {indexing!r}")
    tensors, axes = [as_tensor(x) for x in vectors], list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [tensors[axis].size for axis in axes]
    spread = [x.reshape(x.size, *[1] * (len(axes) - axis - 1)) for x, axis in zip(tensors, axes, strict=True)]
    return tuple(x.broadcast_to(shape) for x in spread)
