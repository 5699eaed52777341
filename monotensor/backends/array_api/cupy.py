"""`Cupy`: tensors as CuPy's arrays, on an NVIDIA GPU. It has never been run on one."""

from importlib import import_module
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from monotensor.backends.array_api.backend import ArrayApi
from monotensor.backends.array_api.standard import Table
from monotensor.runtime.errors import BackendError
from monotensor.tensors.backend import Spelling
from monotensor.tensors.dtypes import DType, as_dtype
from monotensor.tensors.tensor import AnyTensor


@final
class Cupy(ArrayApi):
    """CuPy as a backend. `device` is the number of a GPU, or a name such as "cuda:1"."""

    name = "cupy"
    namespace = "array_api_compat.cupy"
    array_class = "ndarray"
    has_bfloat16 = False
    limits = ("Untested. It refuses the updates by index for which CuPy has no `ufunc.at`",)

    @classmethod
    def is_available(cls) -> bool:
        return super().is_available() and bool(import_module("cupy").is_available())

    def find_device(self, device: Any) -> Any:
        number = 0 if device in (None, "cuda") else getattr(device, "id", str(device).removeprefix("cuda:"))
        count = self.library.cuda.runtime.getDeviceCount() if self.library.is_available() else 0
        if str(number) not in map(str, range(count)):
            raise BackendError(f"CuPy sees {count} CUDA devices, so it cannot use number {number}")
        return self.library.cuda.Device(int(number))

    def device_name(self, device: Any) -> str:
        return f"cuda:{device.id}"

    def own_table(self) -> Table:
        def scatter(x: Any, values: Any, rows: Any, combine: str) -> Any:
            result = x.copy()
            try:
                getattr(self.library, combine).at(result, rows, values)
            except TypeError as error:  # it has atomic updates for some types only
                raise NotImplementedError(error) from error
            return result

        return {
            "bitcast": lambda x, dtype: x.view(dtype),
            "view_as_complex": lambda pairs: pairs.copy().view(np.result_type(pairs.dtype, np.complex64))[..., 0],
            "scatter": scatter,
            "erf": import_module("cupyx.scipy.special").erf,
        }

    def call(self, function: Spelling, *natives: Any) -> Any:
        with self.library.cuda.Device(self.native_device.id):
            return super().call(function, *natives)

    def dtype_of(self, native: Any) -> DType:
        return as_dtype(native.dtype)

    def accept(self, data: Any, copy: bool = False) -> AnyTensor | None:
        return self.on(data.device).wrap(data.copy() if copy else data) if self.owns(data) else None

    def duplicate(self, x: AnyTensor) -> AnyTensor:
        return self.wrap(self.call(self.library.copy, x.native))

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        array: NDArray[Any] = x.native.get()
        return array

    def available_memory(self) -> int:
        return int(self.native_device.mem_info[0])

    def synchronize(self) -> None:
        self.native_device.synchronize()
