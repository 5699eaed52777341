"""The activation functions as layers. They take PyTorch's `inplace`, which has no effect on immutable tensors."""

from typing import Literal

from monotensor.nn import activations
from monotensor.nn.checks import check_choice
from monotensor.tensors.functions.creation import full
from monotensor.tensors.module import Module
from monotensor.tensors.state import Param
from monotensor.tensors.tensor import B, D, Tensor


class _WithoutOptions(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class _AlongAxis(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim


class ReLU(_WithoutOptions):
    """`relu` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.relu(x)


class ReLU6(_WithoutOptions):
    """`relu6` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.relu6(x)


class SELU(_WithoutOptions):
    """`selu` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.selu(x)


class SiLU(_WithoutOptions):
    """`silu` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.silu(x)


class Mish(_WithoutOptions):
    """`mish` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.mish(x)


class Hardsigmoid(_WithoutOptions):
    """`hardsigmoid` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.hardsigmoid(x)


class Hardswish(_WithoutOptions):
    """`hardswish` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.hardswish(x)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return x.sigmoid()


class Tanh(Module):
    """`tanh` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return x.tanh()


class LogSigmoid(Module):
    """`logsigmoid` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.logsigmoid(x)


class Softsign(Module):
    """`softsign` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.softsign(x)


class Tanhshrink(Module):
    """`tanhshrink` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.tanhshrink(x)


class Softmax(_AlongAxis):
    """`softmax` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return x.softmax(self.dim)


class LogSoftmax(_AlongAxis):
    """`log_softmax` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return x.log_softmax(self.dim)


class Softmin(_AlongAxis):
    """`softmin` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.softmin(x, self.dim)


class GLU(_AlongAxis):
    """`glu` as a layer."""

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.glu(x, self.dim)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.elu(x, self.alpha)


class CELU(Module):
    """`celu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.celu(x, self.alpha)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.softplus(x, self.beta, self.threshold)


class Hardtanh(Module):
    """`hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.hardtanh(x, self.min_val, self.max_val)


class Threshold(Module):
    """`threshold` as a layer."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value = threshold, value

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.threshold(x, self.threshold, self.value)


class Hardshrink(Module):
    """`hardshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.hardshrink(x, self.lambd)


class Softshrink(Module):
    """`softshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.softshrink(x, self.lambd)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        check_choice("GELU's approximate", approximate, ("none", "tanh"))
        self.approximate: Literal["none", "tanh"] = approximate

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.gelu(x, self.approximate)


class PReLU(Module):
    """`prelu` as a layer."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = num_parameters
        self.weight = Param(full(num_parameters, float(init)))

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return activations.prelu(x, self.weight.value)
