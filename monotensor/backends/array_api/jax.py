"""`Jax`: tensors as JAX's arrays, or as its tracers inside `jax.jit` and `jax.grad`."""

from functools import partial
from importlib import import_module
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from monotensor.backends.array_api.backend import ArrayApi
from monotensor.backends.array_api.standard import Ints, Table, check_indices
from monotensor.runtime.errors import BackendError
from monotensor.tensors.backend import Spelling, Tailored
from monotensor.tensors.dtypes import DType, as_dtype
from monotensor.tensors.tensor import AnyTensor

_UPDATES = {"add": "add", "multiply": "multiply", "maximum": "max", "minimum": "min"}


@final
class Jax(ArrayApi):
    """JAX as a backend. `device` is one of `jax.devices()`, or a platform and perhaps a number: "cpu", "cuda:1"."""

    name = "jax"
    namespace = "jax.numpy"
    array_class = "Array"
    agrees = ("astype", "bitwise_left_shift", "bitwise_right_shift")

    def find_device(self, device: Any) -> Any:
        if isinstance(device, self.library.Device):
            return device
        platform, _, number = str(device or "").partition(":")
        try:
            return self.library.devices(platform or None)[int(number or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise BackendError(f"JAX cannot use the device {device!r}: {error}") from None

    def device_name(self, device: Any) -> str:
        return f"{device.platform}:{self.library.devices(device.platform).index(device)}"

    def own_table(self) -> Table:
        jax, lax, xp = self.library, self.library.lax, self.xp

        def full(shape: Ints, value: float, dtype: DType) -> Any:
            with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):  # a plan keeps its numbers: no tracers
                number = jax.device_put(np.array(value, dtype))
            return lax.broadcast(number, shape) if shape else number

        def gather(x: Any, *indices: Any) -> Any:
            if any(map(self._is_traced, indices)):
                jax.debug.callback(partial(check_indices, x.shape), *indices)
            else:
                check_indices(x.shape, *map(np.asarray, indices))
            return x[indices]

        def conv(x: Any, weight: Any, stride: Ints, padding: Any, dilation: Ints, groups: int) -> Any:
            return lax.conv_general_dilated(x, weight, stride, padding, None, dilation, feature_group_count=groups)

        # In float64, XLA's own log1p, atanh, sinh and cosh are off by up to a hundred ulps.
        def log1p(x: Any) -> Any:
            y = lax.log1p(x)
            return y + lax.stop_gradient(xp.where(abs(x) < 0.5, (x - lax.expm1(y)) / (1 + x), 0))  # a Newton step

        def half_exp(x: Any) -> Any:
            root = lax.exp(0.5 * x)  # so that nothing overflows before the result does
            return 0.5 * root * root

        def extreme(reduce: Spelling, x: Any, axes: Ints) -> Any:
            """On larger arrays, XLA's reduction can pass over a NaN."""
            found = reduce(x, axes, keepdims=True)
            return xp.where(xp.isnan(x).any(axes, keepdims=True), np.nan, found) if x.dtype.kind == "f" else found

        def in_float64(better: Spelling, plain: Spelling) -> Tailored:
            return Tailored(lambda x: better if x.dtype == np.float64 else plain)

        return {
            "log1p": in_float64(log1p, lax.log1p),
            "atanh": in_float64(lambda x: 0.5 * (log1p(x) - log1p(-x)), lax.atanh),
            "sinh": in_float64(lambda x: xp.where(abs(x) < 1, lax.sinh(x), half_exp(x) - half_exp(-x)), lax.sinh),
            "cosh": in_float64(lambda x: half_exp(x) + half_exp(-x), lax.cosh),
            "full": full,
            "iota": lambda size: lax.iota(np.int64, size),
            "bitcast": lambda x, dtype: lax.bitcast_convert_type(x, dtype),
            "view_as_complex": lambda pairs: lax.complex(pairs[..., 0], pairs[..., 1]),
            "gather": gather,
            "scatter": lambda x, values, rows, combine: getattr(x.at[rows], _UPDATES[combine])(values),
            "pad": lambda x, widths, value: xp.pad(x, widths, constant_values=np.array(value, x.dtype)),
            "conv": conv,
            "max": partial(extreme, xp.max),
            "min": partial(extreme, xp.min),
            "erf": lax.erf,
            "relu": jax.nn.relu,
            "stop_gradient": lax.stop_gradient,
        }

    def call(self, function: Spelling, *natives: Any) -> Any:
        """By default JAX narrows 64-bit types, and on a GPU the operands of a product. The user's settings stay."""
        jax = self.library
        with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.default_device(self.native_device):
            return super().call(function, *natives)

    def dtype_of(self, native: Any) -> DType:
        return as_dtype(native.dtype)

    def _is_traced(self, native: Any) -> bool:
        return isinstance(native, import_module("jax.core").Tracer)

    def accept(self, data: Any, copy: bool = False) -> AnyTensor | None:
        if not self.owns(data):
            return None
        home = self.on(data.device) if not self._is_traced(data) and len(data.devices()) == 1 else self
        return home.wrap(home.call(self.xp.asarray, data, data.dtype))  # whose type is no longer "weak"

    def peek(self, x: AnyTensor) -> NDArray[Any] | None:
        return None if self._is_traced(x.native) else np.asarray(x.native)

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        if (values := self.peek(x)) is None:
            raise BackendError("JAX is tracing this tensor, so it has no values; return its .native")
        return values

    def synchronize(self) -> None:
        self.library.block_until_ready(self.library.live_arrays())
