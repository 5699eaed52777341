"""A chain of layers. Any other collection of layers is a plain list or dict."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeAlias, overload

from monotensor.runtime.errors import BoundsError, DTypeError, OptionError
from monotensor.tensors.module import Module

_Layer: TypeAlias = Callable[[Any], Any]


class Sequential(Module):
    """Applies layers or functions in turn. They are named by position, or by a dict or keywords: `0.weight`.

    A slice shares its layers with the whole, and keeps their names.
    """

    def __init__(self, *layers: _Layer | Mapping[str, _Layer], **named: _Layer) -> None:
        self._names: list[str] = []
        for item in (*layers, named):
            if isinstance(item, Mapping):
                for name, layer in item.items():
                    self._add(str(name), layer)
            else:
                self.append(item)

    def _add(self, name: str, layer: _Layer) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise DTypeError(f"Sequential takes layers and functions, not {layer!r}; for a list, write *layers")
        if hasattr(self, name):
            raise OptionError(f"the name {name!r} is taken in this Sequential; choose another")
        self._names.append(name)
        setattr(self, name, layer)

    def append(self, layer: _Layer) -> Self:
        """Add a layer at the end, named by its position."""
        number = len(self)
        while str(number) in self._names:
            number += 1
        self._add(str(number), layer)
        return self

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def _name(self, key: int | str) -> str:
        if key not in (self._names if isinstance(key, str) else range(-len(self), len(self))):
            raise BoundsError(f"this Sequential has no layer {key!r}; it has {self._names}")
        return key if isinstance(key, str) else self._names[key]

    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    @overload
    def __getitem__(self, key: slice) -> "Sequential": ...
    def __getitem__(self, key: int | str | slice) -> Any:
        if not isinstance(key, slice):
            return getattr(self, self._name(key))
        part = Sequential({name: getattr(self, name) for name in self._names[key]})
        part._training = self._training
        return part

    def __setitem__(self, key: int | str, layer: _Layer) -> None:
        setattr(self, self._name(key), layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
