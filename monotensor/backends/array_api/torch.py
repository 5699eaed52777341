"""`Torch`: tensors as PyTorch's, whose autograd sees every operation."""

from typing import Any, final

from numpy.typing import NDArray

from monotensor.backends.array_api import unsigned
from monotensor.backends.array_api.backend import ArrayApi
from monotensor.backends.array_api.rules import Rule
from monotensor.backends.array_api.standard import Ints, Table
from monotensor.runtime.errors import BackendError
from monotensor.tensors.backend import Spelling, Tailored, Typed
from monotensor.tensors.dtypes import DType, int16, is_half
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.tensor import AnyTensor

_REDUCE = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}


@final
class Torch(ArrayApi):
    """PyTorch as a backend. `device` is as PyTorch names it: "cpu", "cuda:1"."""

    name = "torch"
    namespace = "array_api_compat.torch"
    array_class = "Tensor"
    agrees = ("pow", "bitwise_left_shift", "bitwise_right_shift")

    def find_device(self, device: Any) -> Any:
        try:
            return self.library.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise BackendError(f"PyTorch cannot use the device {device!r}: {error}") from None

    def own_table(self) -> Table:
        torch, functional = self.library, self.library.nn.functional

        def full(shape: Ints, value: float, dtype: DType) -> Any:
            with torch.inference_mode(False):  # a plan keeps its numbers, and autograd may meet them later
                exact = torch.tensor(value, dtype=getattr(torch, dtype.name), device=self.native_device)
            return exact.expand(shape).contiguous() if shape else exact

        def scatter(x: Any, values: Any, rows: Any, combine: str) -> Any:
            return x.scatter_reduce(0, rows[:, None].expand(values.shape), values, _REDUCE[combine])

        def unfold(x: Any, axis: int, size: int, step: int, dilation: int) -> Any:
            return x.unfold(axis, dilation * (size - 1) + 1, step)[..., ::dilation]

        def conv(x: Typed, weight: Typed, stride: Ints, padding: Any, dilation: Ints, groups: int) -> Spelling | None:
            if len(stride) > 3 or 0 in (*x.shape, *weight.shape):
                return None
            convolve, widths = getattr(functional, f"conv{len(stride)}d"), sum(padding[::-1], ())
            if all(before == after for before, after in padding):
                return lambda x, w: convolve(x, w, None, stride, widths[::-2], dilation, groups)
            return lambda x, w: convolve(functional.pad(x, widths), w, None, stride, 0, dilation, groups)

        return {
            "full": full,
            "bitcast": lambda x, dtype: x.view(getattr(torch, dtype.name)),
            "view_as_complex": lambda pairs: torch.complex(pairs[..., 0], pairs[..., 1]),
            "scatter": scatter,
            "unfold": unfold,
            "conv": Tailored(conv),
            "stop_gradient": torch.detach,
            "softmax": lambda x, axis: torch.softmax(x, axis),
            "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
            **{name: getattr(torch, name) for name in ("erf", "exp2", "sigmoid", "relu")},
        }

    def rule(self, op: AnyOp, *operands: Typed, **attributes: Any) -> Rule | None:
        return unsigned.rule_for(op, *operands) or super().rule(op, *operands, **attributes)

    def accept(self, data: Any, copy: bool = False) -> AnyTensor | None:
        return self.on(data.device).wrap(data.clone() if copy else data) if self.owns(data) else None

    def duplicate(self, x: AnyTensor) -> AnyTensor:
        own = x.native  # a copy of a weight is a weight of its own, which takes no gradient back to the first
        return self.wrap(own.detach().clone().requires_grad_(own.requires_grad) if own.is_leaf else own.clone())

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        own = x.native.detach().to("cpu", copy=True)  # an optimiser writes to the original
        array: NDArray[Any] = (own.view(self.library.int16) if is_half(x.dtype) else own).numpy(force=True)
        return array.view(x.dtype)

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        """PyTorch exchanges bfloat16 with NumPy only as its bits."""
        if not is_half(array.dtype):
            return super().from_numpy(array)
        return self.wrap(super().from_numpy(array.view(int16)).native.view(getattr(self.library, array.dtype.name)))

    def hand_over(self, x: AnyTensor) -> AnyTensor:
        if x.native.requires_grad and self.library.is_grad_enabled():
            raise BackendError("this tensor would lose its gradient outside PyTorch; if that is meant, .detach() it")
        return x

    def available_memory(self) -> int:
        if self.native_device.type == "cuda":
            return int(self.library.cuda.mem_get_info(self.native_device)[0])
        return super().available_memory()

    def synchronize(self) -> None:
        if self.native_device.type != "cpu":
            self.library.accelerator.synchronize(self.native_device)
