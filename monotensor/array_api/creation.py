"""The standard's functions that make arrays. Its `device` is our backend."""

from typing import Any, TypeAlias

from monotensor.tensors.dtypes import DType, part_dtype
from monotensor.tensors.functions import complexes, creation, grids
from monotensor.tensors.functions.operands import ShapeLike, is_tensor
from monotensor.tensors.selection import BackendLike
from monotensor.tensors.tensor import AnyTensor

Device: TypeAlias = BackendLike | None


def full(shape: ShapeLike, fill_value: Any, *, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    if is_tensor(fill_value):  # which NumPy takes too
        return creation.tensor(fill_value, dtype, device).broadcast_to(shape)
    return creation.full(shape, fill_value, dtype, device)


def zeros(shape: ShapeLike, *, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    return creation.zeros(shape, dtype, device)


def ones(shape: ShapeLike, *, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    return creation.ones(shape, dtype, device)


def full_like(x: AnyTensor, /, fill_value: Any, *, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device or x.backend)


def zeros_like(x: AnyTensor, /, *, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: AnyTensor, /, *, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    return full_like(x, 1, dtype=dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: DType | None = None, device: Device = None
) -> AnyTensor:
    return creation.arange(start, stop, step, dtype, device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: DType | None = None, device: Device = None
) -> AnyTensor:
    return grids.eye(n_rows, n_cols, k, dtype, device)


def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: DType | None = None, device: Device = None, endpoint: bool = True
) -> AnyTensor:
    if isinstance(start, complex) or isinstance(stop, complex):
        part = None if dtype is None else part_dtype(dtype)
        ends = (start.real, stop.real), (start.imag, stop.imag)
        parts = [grids.linspace(first, last, num, endpoint, part, device) for first, last in ends]
        return creation.tensor(complexes.complex(*parts), dtype)
    return grids.linspace(start, stop, num, endpoint, dtype, device)
