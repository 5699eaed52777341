"""`Tensor[B, D, K]`: an immutable, typed handle on values that a backend holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from types import GenericAlias, ModuleType
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import TypeVar

from monotensor.runtime.errors import DTypeError, OptionError, ShapeError, TraceError
from monotensor.tensors import interchange
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, Handle, Transform, is_known
from monotensor.tensors.dtypes import Float, Int, Kind, kind_of
from monotensor.tensors.functions import (
    complexes,
    elementwise,
    indexing,
    matrices,
    neural,
    numerics,
    padding,
    pieces,
    reductions,
    running,
    scattering,
    selecting,
    shapes,
    sorting,
    statistics,
    updates,
)
from monotensor.tensors.functions.operands import Operand
from monotensor.tensors.selection import BackendLike, get_backend
from monotensor.tensors.symbolic import Size, product

B = TypeVar("B", bound=Backend, default=Any)
D = TypeVar("D", bound=int, default=Any)
K = TypeVar("K", bound=Kind, default=Float)


def _operator(function: Callable[[Operand, Operand], AnyTensor]) -> Callable[[AnyTensor, Operand], AnyTensor]:
    return function


def _reflected(function: Callable[[Operand, Operand], AnyTensor]) -> Callable[[AnyTensor, Operand], AnyTensor]:
    return lambda self, other: function(other, self)


@final
class Tensor(Handle, Generic[B, D, K]):
    """A tensor on backend `B`, of rank `D` and kind `K`. Make one with `mt.tensor`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array + tensor` comes to `__radd__`

    if not TYPE_CHECKING:

        def __class_getitem__(cls, parameters):
            given = parameters if isinstance(parameters, tuple) else (parameters,)
            if len(given) > 3 or isinstance(given[0], int):
                raise DTypeError("Tensor takes a backend, a rank and a kind, as in Tensor[B, 2] or Tensor[B, 1, Int]")
            backend, rank, kind = *given, *(Any, Any, Float)[len(given) :]
            return GenericAlias(cls, (backend, Literal[rank] if isinstance(rank, int) else rank, kind))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return product(self.shape)

    @property
    def T(self) -> Tensor[B, D, K]:
        """The axes reversed."""
        return shapes.permute_dims(self)

    @property
    def mT(self) -> Tensor[B, D, K]:
        """The last two axes swapped."""
        return shapes.matrix_transpose(self)

    @property
    def real(self) -> Tensor[B, D, Float]:
        """The real part."""
        return complexes.real(self)

    @property
    def imag(self) -> Tensor[B, D, Float]:
        """The imaginary part."""
        return complexes.imag(self)

    @property
    def at(self) -> updates.At[Tensor[B, D, K]]:
        """Updates that give a new tensor: `x.at[key].set(v)`, and `add`, `multiply`, `min` and `max`."""
        return updates.At(self)

    @property
    def device(self) -> Backend:
        """The backend, by the name that the array API standard has for it."""
        return self.backend

    def to(self, backend: BackendLike, **options: Any) -> Tensor[Any, D, K]:
        """The same values on another backend, or this tensor if it is there already.

        PyTorch, JAX and CuPy take `device=`, and Dask takes `chunks=`.
        """
        transform = TRANSFORM.get()
        return transform.lift(self) if transform else get_backend(backend).place(self, **options)

    def to_device(self, device: BackendLike, /, *, stream: None = None) -> Tensor[Any, D, K]:
        """`to`, by the name that the array API standard has for it."""
        return self.to(device)

    def compute(self) -> Tensor[Any, D, K]:
        """The values of a lazy tensor, such as Dask's, on NdArray. Any other tensor has its values already."""
        return self.to("ndarray") if self.backend.is_lazy else self

    def numpy(self) -> NDArray[Any]:
        """A copy of the values."""
        return np.array(self.backend.to_numpy(self), order="C")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if isinstance(self.backend, Transform) and self.backend.differentiates and is_known(self):
            raise TraceError(
                "a tensor that is being differentiated was turned into an array, which would lose its gradient; "
                "join tensors with mt.stack, or say that this is meant with .numpy() or .detach()"
            )
        x = self if self.backend.is_lazy else self.backend.hand_over(self)
        values = x.backend.to_numpy(x).view()
        values.flags.writeable = False
        return np.array(values, dtype, copy=copy)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise OptionError(f"tensors follow the array API standard up to 2024.12, not {api_version!r}")
        return import_module("monotensor.array_api")

    __dlpack__ = interchange.to_dlpack
    __dlpack_device__ = interchange.dlpack_device

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.backend.to_numpy(self).tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        values = self.backend.to_numpy(self)
        if values.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one value; reduce it first, as with .any()")
        return values.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __pos__(self) -> Tensor[B, D, K]:
        return self

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if kind_of(self.dtype) is not Int:
            raise DTypeError(f"a {self.dtype} tensor cannot stand for an integer; convert it with .astype('int64')")
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor[B, Any, K]]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Operand) -> bool:
        return bool(reductions.any(elementwise.equal(self, value)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise DTypeError("tensors are immutable; write x = x.at[key].set(value)")

    def __repr__(self) -> str:
        if not is_known(self):
            return f"Tensor(traced, shape={self.shape}, dtype={self.dtype})"
        if (known := self.backend.peek(self)) is None:
            return f"Tensor(lazy, shape={self.shape}, dtype={self.dtype}, backend={self.backend.name})"
        values = np.array2string(known, separator=", ", prefix="Tensor(")
        shape = f"shape={self.shape}, " if "..." in values or values == "[]" else ""
        return f"Tensor({values}, {shape}dtype={self.dtype}, backend={self.backend.name})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.backend.pickled(self)

    def __copy__(self) -> Tensor[B, D, K]:
        return self

    def __deepcopy__(self, memo: object) -> Tensor[B, D, K]:
        return self.backend.duplicate(self)

    __hash__ = object.__hash__
    __getitem__ = indexing.getitem
    __neg__ = elementwise.negative
    __abs__ = elementwise.abs
    __invert__ = elementwise.bitwise_invert
    __add__, __radd__ = _operator(elementwise.add), _reflected(elementwise.add)
    __sub__, __rsub__ = _operator(elementwise.subtract), _reflected(elementwise.subtract)
    __mul__, __rmul__ = _operator(elementwise.multiply), _reflected(elementwise.multiply)
    __truediv__, __rtruediv__ = _operator(elementwise.divide), _reflected(elementwise.divide)
    __floordiv__, __rfloordiv__ = _operator(elementwise.floor_divide), _reflected(elementwise.floor_divide)
    __mod__, __rmod__ = _operator(elementwise.remainder), _reflected(elementwise.remainder)
    __pow__, __rpow__ = _operator(elementwise.pow), _reflected(elementwise.pow)
    __matmul__, __rmatmul__ = _operator(neural.matmul), _reflected(neural.matmul)
    __and__, __rand__ = _operator(elementwise.bitwise_and), _reflected(elementwise.bitwise_and)
    __or__, __ror__ = _operator(elementwise.bitwise_or), _reflected(elementwise.bitwise_or)
    __xor__, __rxor__ = _operator(elementwise.bitwise_xor), _reflected(elementwise.bitwise_xor)
    __lshift__, __rlshift__ = _operator(elementwise.bitwise_left_shift), _reflected(elementwise.bitwise_left_shift)
    __rshift__, __rrshift__ = _operator(elementwise.bitwise_right_shift), _reflected(elementwise.bitwise_right_shift)
    __lt__, __gt__ = _operator(elementwise.less), _reflected(elementwise.less)
    __le__, __ge__ = _operator(elementwise.less_equal), _reflected(elementwise.less_equal)
    __eq__ = _operator(elementwise.equal)  # type: ignore[assignment]
    __ne__ = _operator(elementwise.not_equal)  # type: ignore[assignment]

    astype = elementwise.astype
    bitcast = elementwise.bitcast
    conj = complexes.conj
    angle = complexes.angle
    abs = elementwise.abs
    sign = elementwise.sign
    square = elementwise.square
    reciprocal = elementwise.reciprocal
    sqrt = elementwise.sqrt
    rsqrt = elementwise.rsqrt
    exp = elementwise.exp
    log = elementwise.log
    log1p = elementwise.log1p
    sin = elementwise.sin
    cos = elementwise.cos
    tanh = elementwise.tanh
    erf = elementwise.erf
    sigmoid = elementwise.sigmoid
    floor = elementwise.floor
    ceil = elementwise.ceil
    round = elementwise.round
    isnan = elementwise.isnan
    isinf = elementwise.isinf
    isfinite = elementwise.isfinite
    trunc = elementwise.trunc
    expm1 = elementwise.expm1
    log2 = elementwise.log2
    log10 = elementwise.log10
    tan = elementwise.tan
    sinh = elementwise.sinh
    cosh = elementwise.cosh
    hypot = _operator(elementwise.hypot)
    pow = _operator(elementwise.pow)
    maximum = _operator(elementwise.maximum)
    minimum = _operator(elementwise.minimum)
    clip = clamp = elementwise.clip
    detach = numerics.stop_gradient
    nan_to_num = numerics.nan_to_num
    masked_fill = elementwise.masked_fill

    sum = reductions.sum
    prod = reductions.prod
    max = amax = reductions.max
    min = amin = reductions.min
    any = reductions.any
    all = reductions.all
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
    argmax = reductions.argmax
    argmin = reductions.argmin
    logsumexp = statistics.logsumexp
    norm = statistics.norm
    count_nonzero = statistics.count_nonzero
    median = sorting.median
    sort = sorting.sort
    argsort = sorting.argsort
    topk = sorting.topk
    cumsum = running.cumsum
    cumprod = running.cumprod
    cummax = running.cummax
    cummin = running.cummin
    diff = running.diff

    reshape = shapes.reshape
    flatten = shapes.flatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.expand_dims
    permute = shapes.permute_dims
    transpose = shapes.permute_dims
    swapaxes = shapes.swapaxes
    broadcast_to = shapes.broadcast_to
    flip = shapes.flip
    split = shapes.split
    roll = padding.roll
    tile = padding.tile
    repeat_interleave = selecting.repeat
    repeat = selecting.repeat_method
    unbind = pieces.unstack
    chunk = pieces.chunk
    narrow = pieces.narrow
    unflatten = pieces.unflatten
    expand = pieces.expand
    unfold = pieces.unfold
    tril = matrices.tril
    triu = matrices.triu
    diagonal = matrices.diagonal
    trace = matrices.trace

    take = indexing.take
    gather = scattering.gather
    scatter = scattering.scatter
    scatter_add = scattering.scatter_add
    scatter_reduce = scattering.scatter_reduce
    index_select = scattering.index_select
    index_add = scattering.index_add
    index_copy = scattering.index_copy
    index_fill = scattering.index_copy
    nonzero = selecting.nonzero
    masked_select = selecting.masked_select
    masked_scatter = selecting.masked_scatter

    matmul = _operator(neural.matmul)
    dot = _operator(matrices.dot)
    softmax = neural.softmax
    log_softmax = neural.log_softmax


AnyTensor: TypeAlias = Tensor[Any, Any, Any]
