"""Arrays that come from other libraries, or go to them, without a copy."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from monotensor.runtime.errors import DTypeError, OptionError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import Transform
from monotensor.tensors.dtypes import as_dtype, bfloat16, uint16
from monotensor.tensors.functions.creation import tensor
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.operands import is_tensor
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.registry import LIBRARIES
from monotensor.tensors.selection import BackendLike, get_backend

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

_HOST = (1, 0)  # DLPack's name for the CPU's memory
_UNSIGNED, _BFLOAT = 1, 4  # its codes for element types
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # where each kind of capsule has that code
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


def _type_code(capsule: object) -> ctypes.c_uint8:
    """NumPy exchanges no bfloat16, so that passes through it as uint16, with this field rewritten."""
    name = _name_of(capsule)
    return ctypes.c_uint8.from_address(_pointer_in(capsule, name) + _CODE_OFFSETS[name])


class _Offer:
    """An array as NumPy can take it."""

    def __init__(self, array: Any) -> None:
        self.array, self.is_bfloat16 = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        if (code := _type_code(capsule)).value == _BFLOAT:
            code.value, self.is_bfloat16 = _UNSIGNED, True
        return capsule


def _library_of(data: object) -> Backend | None:
    packages = {kind.__module__.partition(".")[0].replace("jaxlib", "jax") for kind in type(data).__mro__}
    return next((get_backend(name) for name in LIBRARIES if name in packages), None)


def _holds_tensors(data: object) -> bool:
    return is_tensor(data) or (isinstance(data, list | tuple) and bool(data) and _holds_tensors(data[0]))


def _resolved(array: Any) -> Any:
    """A view of PyTorch's may owe a change of sign, which DLPack would drop."""
    return array.resolve_neg() if hasattr(array, "resolve_neg") else array


def _shareable(x: AnyTensor) -> Any:
    """What a transform holds is not the tensor's values: under `vmap` it is those of every example."""
    return None if isinstance(x.backend, Transform) else _resolved(x.native)


def asarray(
    data: Any, /, *, dtype: DTypeLike | None = None, device: BackendLike | None = None, copy: bool | None = None
) -> AnyTensor:
    """A tensor, or an array of PyTorch, JAX, CuPy, Dask or ndonnx as one on that library's backend. The rest is copied.

    `device` is a backend to move it to. With `copy=False`, whatever would need a copy is an error.
    """
    library = _library_of(data)
    x = data if is_tensor(data) else library.accept(data) if library else None
    stays = x is not None and dtype in (None, x.dtype) and (device is None or get_backend(device) is x.backend)
    if x is not None and stays:
        return where(True, x, x) if copy else x
    if copy is False:
        raise OptionError("asarray was told not to copy, but it must; mt.from_dlpack shares a NumPy array's memory")
    if x is None and _holds_tensors(data):
        x = stack([asarray(item, dtype=dtype, device=device) for item in data])
    return tensor(data if x is None else x, dtype, device)


def from_dlpack(data: Any, /, *, device: BackendLike | None = None, copy: bool | None = None) -> AnyTensor:
    """A tensor that shares the memory of another library's array, so that it changes when that array is written to.

    An array in the CPU's memory gives a tensor on NdArray. One on a GPU stays with its own library's backend.
    """
    if is_tensor(data):
        return asarray(data, device=device, copy=copy)
    if not hasattr(data, "__dlpack__"):
        raise DTypeError(f"a {type(data).__name__} does not speak DLPack; mt.tensor copies it")
    if data.__dlpack_device__()[0] != _HOST[0] and _library_of(data):
        return asarray(data, device=device, copy=copy)
    try:
        array = np.from_dlpack(offer := _Offer(_resolved(data)))
    except RuntimeError as error:  # as NumPy reports an element type or a device that it lacks
        kind = getattr(data, "dtype", type(data).__name__)
        raise DTypeError(f"cannot share this array of {kind} ({error}); convert it to float32 on the CPU") from None
    array = array.view(bfloat16()) if offer.is_bfloat16 else array
    x = get_backend("ndarray").from_numpy(np.require(array, as_dtype(array.dtype), "A"))
    return asarray(x, device=device, copy=copy)


def dlpack_device(x: AnyTensor) -> tuple[int, int]:
    kind, number = array.__dlpack_device__() if hasattr(array := _shareable(x), "__dlpack_device__") else _HOST
    return kind, number


def to_dlpack(x: AnyTensor, /, *, copy: bool | None = None, **options: Any) -> Any:
    """The capsule holds the array, and `jit` overwrites no array that anything else holds."""
    array = _shareable(x)
    # PyTorch takes no negative stride, and would write to memory that is marked as read-only.
    unfit = isinstance(array, np.ndarray) and (not array.flags.writeable or min(array.strides, default=0) < 0)
    if unfit or not hasattr(array, "__dlpack__"):
        if copy is False:
            raise BufferError(f"this tensor's memory on {x.backend} cannot be shared, and a copy was forbidden")
        array, copy = np.array(x, order="C"), None
    if not isinstance(array, np.ndarray) or array.dtype.kind != "V":
        return array.__dlpack__(copy=copy, **options)
    capsule = array.view(uint16).__dlpack__(copy=copy, **options)
    _type_code(capsule).value = _BFLOAT
    return capsule
