"""Checks of the options and shapes that layers are given."""

from collections.abc import Collection, Sequence

from monotensor.runtime.errors import Error, ShapeError
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor


class OptionError(Error, ValueError):
    """An option has a value that it cannot take."""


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
