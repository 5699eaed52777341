"""Checks of the options and shapes that layers are given."""

from collections.abc import Collection, Sequence

import numpy as np

from monotensor.runtime.errors import BoundsError, DTypeError, OptionError, ShapeError
from monotensor.tensors.dtypes import Int, int64, kind_of
from monotensor.tensors.functions.creation import arange
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise OptionError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_fraction(what: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise OptionError(f"{what} must be from 0 to 1, not {value}")


def check_positive(layer: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ShapeError(f"{layer} needs {name} of 1 or more, not {size}")


def check_shape(what: str, x: AnyTensor, shape: Sequence[Size]) -> None:
    if x.ndim != len(shape) or not all(require(m == n, what) for m, n in zip(x.shape, shape, strict=True)):
        raise ShapeError(f"{what} must have the shape {tuple(shape)}, not {x.shape}")


def as_integers(what: str, x: AnyTensor) -> AnyTensor:
    if kind_of(x.dtype) is not Int:
        raise DTypeError(f"{what} must be integers, not {x.dtype}; convert with .astype('int64')")
    return x.astype(int64)


def checked_below(what: str, x: AnyTensor, limit: Size) -> AnyTensor:
    """The same integers, looked up in a range, so that a program too fails on one outside it or a negative one."""
    x = as_integers(what, x)
    try:
        return arange(limit, backend=x.backend)[x.masked_fill(x < 0, limit)]
    except BoundsError:
        wrong = [value for value in np.asarray(x.backend.peek(x)).ravel().tolist() if not 0 <= value < limit]
        raise BoundsError(f"{what} must be from 0 to {limit - 1}, but one is {wrong[0]}") from None
