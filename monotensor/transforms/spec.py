"""`Spec`: the shape and dtype of an input, before there is one."""

from collections.abc import Sequence
from typing import final

from numpy.typing import DTypeLike

from monotensor.runtime.errors import ShapeError
from monotensor.tensors.dtypes import as_dtype
from monotensor.tensors.functions.operands import as_shape
from monotensor.tensors.symbolic import Dim, Size, Symbolic


@final
class Spec:
    """An input's shape and dtype. A string or a `Dim` in the shape is a size that is given at run time."""

    def __init__(self, shape: Size | str | Sequence[Size | str], dtype: DTypeLike = "float32") -> None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        if any(size is None or (isinstance(size, int) and size < 0) for size in sizes):
            raise ShapeError(f"Spec got the shape {shape}; give a size that varies a name, as in ('batch', 784)")
        self.shape = as_shape("Spec", [Dim(size) if isinstance(size, str) else size for size in sizes])
        if any(isinstance(size, Symbolic) and not isinstance(size, Dim) for size in self.shape):
            raise ShapeError(f"Spec takes integers, names and Dims, not a formula as in {self.shape}")
        self.dtype = as_dtype(dtype)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"
