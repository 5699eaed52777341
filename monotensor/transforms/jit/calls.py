"""Takes the arguments of a call apart into tensors, numbers and the rest, which select the program."""

from collections.abc import Iterable, Iterator
from typing import Any, final

import numpy as np

from monotensor.runtime.errors import DTypeError
from monotensor.tensors.numbers import Number, is_number
from monotensor.tensors.tensor import Tensor

_PLAIN = frozenset((bool, str, type(None)))


@final
class _Identity:
    """Stands in a key for a value that has no hash."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


@final
class Call:
    """`key` has the structure, the dtypes, the ranks and the `others`; the shapes are apart, since they may vary."""

    __slots__ = ("args", "arrays", "key", "kwargs", "numbers", "others", "shapes")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.arrays: list[Any] = []  # tensors and NumPy arrays
        self.numbers: list[float] = []
        self.others: list[object] = []
        key: list[Any] = [*kwargs]
        self._describe((*args, *kwargs.values()) if kwargs else args, key)
        self.key, self.shapes = tuple(key), tuple([x.shape for x in self.arrays])

    def _describe(self, values: Iterable[Any], key: list[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind is Tensor:
                key += value.backend, value.dtype.num, len(value.shape)
                self.arrays.append(value)
            elif is_number(value):
                key.append(kind)
                self.numbers.append(value)
            elif kind in _PLAIN:
                key += kind, value
            elif isinstance(value, np.ndarray):
                if isinstance(value, np.ma.MaskedArray):
                    raise DTypeError("jit was given a masked array, whose mask would be lost; pass its .filled(...)")
                key += np.ndarray, value.dtype, value.ndim
                self.arrays.append(value)
            elif isinstance(value, tuple | list | dict):
                key += kind, tuple(value) if isinstance(value, dict) else len(value)
                self._describe(value.values() if isinstance(value, dict) else value, key)
            elif kind is Number:  # of an outer jit, whose trace would depend on its value once that was hashed
                key.append(_Identity(value))
            elif hasattr(kind, "__array__") and not issubclass(kind, np.generic):
                raise DTypeError(  # as one of the others it would be a constant, and a write to it would go unnoticed
                    f"jit takes tensors and NumPy arrays, not a {kind.__module__}.{kind.__name__}; "
                    "pass mt.asarray(...) of it, or mt.tensor(...) for a copy on the default backend"
                )
            else:
                key += kind, _hashable(value)
                self.others.append(value)

    def rebuilt(self, arrays: Iterable[Any], numbers: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with other arrays and numbers."""
        args, kwargs = _rebuilt((self.args, self.kwargs), iter(arrays), iter(numbers))
        return args, kwargs


def _hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def _rebuilt(value: Any, arrays: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return next(arrays)
    if isinstance(value, dict):
        copy = value.copy()
        copy.update({key: _rebuilt(item, arrays, numbers) for key, item in value.items()})
        return copy
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_rebuilt(item, arrays, numbers) for item in value])
    return next(numbers) if is_number(value) else value
