"""What flows along the edges of an imported graph: tensors, and values that are known while the model is traced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

import monotensor as mt
from monotensor.runtime.errors import FormatError, TraceError
from monotensor.tensors.dispatch import TRANSFORM, backend_for, setting
from monotensor.tensors.dtypes import DType, int64
from monotensor.tensors.symbolic import KNOWLEDGE, Size, resolve
from monotensor.tensors.tensor import AnyTensor


@final
@dataclass(frozen=True, eq=False)
class Known:
    """A constant, or an array of objects that are formulas in the run-time sizes. A bool is then 0 or 1."""

    array: NDArray[Any]
    dtype: DType
    denominator: int = 1  # of every element, if sizes have been cast to floats and divided

    @staticmethod
    def of(array: Any) -> Known:
        array = np.asarray(array)
        return Known(array, array.dtype)

    @staticmethod
    def sizes(sizes: Iterable[Size], shape: tuple[int, ...], dtype: DType = int64, denominator: int = 1) -> Known:
        array = np.fromiter(map(resolve, sizes), object).reshape(shape)
        if all(isinstance(size, int) for size in array.flat):
            return Known.of(np.array(array if denominator == 1 else array / denominator).astype(dtype))
        return Known(array, dtype, denominator)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def symbolic(self) -> bool:
        return self.array.dtype == object

    def tensor(self) -> AnyTensor:
        if self.symbolic:
            whole = mt.stack([mt.tensor(size) for size in self.array.flat]).reshape(self.shape).astype(self.dtype)
            return whole if self.denominator == 1 else whole / self.denominator
        uniform = self.dtype.kind == "b" and self.array.size and self.array.all() == self.array.any()
        if self.array.size == 1 or uniform:  # a literal, which kernels need not load
            return mt.full(self.shape, self.array.item(0), self.dtype)
        return backend_for(()).from_numpy(self.array)


# A list is a sequence. None is an input that is left out, or an optional without an element.
Value: TypeAlias = "AnyTensor | Known | list[Value] | None"


class UnknownValueError(TraceError):
    """A value is needed while tracing, but is known only at run time.

    `sources` say where it comes from: the values of the graph at hand by name, and a node's inputs by position.
    """

    def __init__(self, message: str, sources: Iterable[str | int]) -> None:
        super().__init__(message)
        self.sources = set(sources)


@contextmanager
def eagerly() -> Iterator[None]:
    """Operations run at once on the CPU, whatever is being traced."""
    with setting(TRANSFORM, None), setting(KNOWLEDGE, None), mt.use_backend("ndarray"):
        yield


def is_constant(value: Value) -> bool:
    if isinstance(value, list):
        return all(map(is_constant, value))
    return value is None or (isinstance(value, Known) and not value.symbolic)


def as_tensor(value: Value) -> AnyTensor:
    if value is None or isinstance(value, list):
        raise FormatError(f"a tensor is needed, not {'an empty optional' if value is None else 'a sequence'}")
    return value.tensor() if isinstance(value, Known) else value


def as_result(value: Value) -> Any:
    """Tensors in the place of whatever is known."""
    return list(map(as_result, value)) if isinstance(value, list) else None if value is None else as_tensor(value)


def elements(value: Value) -> NDArray[Any] | None:
    """The numbers or sizes in a value, or None if they are known only at run time."""
    if isinstance(value, Known):
        return value.array if value.denominator == 1 else None
    x = as_tensor(value)
    try:
        return x.backend.to_numpy(x)
    except TraceError:
        return None


def numbers(value: Value) -> NDArray[Any] | None:
    """The same, if they are all plain numbers."""
    if isinstance(value, Known) and value.symbolic:  # the trace may have solved for them since
        value = Known.sizes(value.array.flat, value.shape, value.dtype, value.denominator)
    array = elements(value)
    return None if array is None or array.dtype == object else array
