"""What layers over 1 to 3 spatial axes share: arguments given once or by axis, and an optional batch axis."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.functions.operands import as_sizes
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Shape, Size
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.windows import Ints

P = ParamSpec("P")
R = TypeVar("R")
PerAxis: TypeAlias = int | Sequence[int]

_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def with_rank(function: Callable[Concatenate[int, P], R], rank: int) -> Callable[P, R]:
    """The function for one number of spatial axes, named as in `conv2d`."""
    bound = partial(function, rank)
    name = f"{function.__name__}{rank}d"
    vars(bound).update(__name__=name, __qualname__=name, __doc__=function.__doc__, __signature__=signature(bound))
    return bound


def sizes_per_axis(name: str, value: Size | Sequence[Size], rank: int, least: int = 1) -> Shape:
    """One size for each axis. They may be known only at run time."""
    sizes = as_sizes(name, value)
    if len(sizes) not in (1, rank) or not all(require(size >= least, name) for size in sizes):
        several = f", or {rank} of them" * (rank > 1)
        raise ShapeError(f"{name} must be an integer of at least {least}{several}, not {value}")
    return sizes * (rank // len(sizes))


def per_axis(name: str, value: PerAxis, rank: int, least: int = 1) -> Ints:
    return tuple(map(int, sizes_per_axis(name, value, rank, least)))


def spatial_axes(name: str, x: AnyTensor, rank: int) -> Ints:
    """The last `rank` axes, which must follow the channels and perhaps a batch."""
    if x.ndim - rank not in (1, 2):
        raise ShapeError(
            f"{name} needs an input of shape (batch, channels, {_AXES[rank]}), with or without the batch; got {x.shape}"
        )
    return tuple(range(x.ndim - rank, x.ndim))


def batched(name: str, x: AnyTensor, rank: int, function: Callable[[AnyTensor], AnyTensor]) -> AnyTensor:
    """Apply a function of batches to a batch or to one example."""
    return function(x) if spatial_axes(name, x, rank)[0] == 2 else function(x.unsqueeze(0)).squeeze(0)


def along(values: AnyTensor, axis: int, ndim: int) -> AnyTensor:
    """A vector, shaped to broadcast along one axis of a tensor of rank `ndim`."""
    return values.reshape(values.shape[0], *[1] * (ndim - axis - 1))


def by_channel(name: str, values: AnyTensor, x: AnyTensor) -> AnyTensor:
    """One value for each channel of the batch `x`, shaped to broadcast against it."""
    if values.ndim != 1 or not require(values.shape[0] == x.shape[1], name):
        raise ShapeError(
            f"{name} has shape {values.shape}, but needs one value for each of the {x.shape[1]} channels "
            f"of a tensor of shape {x.shape}; channels come second"
        )
    return along(values, 1, x.ndim)


def on_axis(axis: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    return *[slice(None)] * axis, key
