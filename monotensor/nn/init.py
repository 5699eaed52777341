"""First values for parameters, drawn from `mt.random`.

`xavier_uniform(shape)` makes a parameter, and `xavier_uniform_(parameter)` refills one, with PyTorch's arguments.
"""

import math
from collections.abc import Callable
from typing import Concatenate, Literal, ParamSpec, TypeAlias

import numpy as np

from monotensor.nn.checks import check_choice
from monotensor.runtime.errors import DTypeError, OptionError, ShapeError
from monotensor.tensors import random
from monotensor.tensors.functions.creation import full, tensor
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.state import Param, State
from monotensor.tensors.tensor import AnyTensor

__all__ = [
    "calculate_gain", "constant", "constant_", "kaiming_normal", "kaiming_normal_", "kaiming_uniform",
    "kaiming_uniform_", "normal", "normal_", "ones", "ones_", "orthogonal", "orthogonal_", "trunc_normal",
    "trunc_normal_", "uniform", "uniform_", "xavier_normal", "xavier_normal_", "xavier_uniform", "xavier_uniform_",
    "zeros", "zeros_",
]  # fmt: skip

P = ParamSpec("P")
_Shape: TypeAlias = tuple[int, ...]
_Fan: TypeAlias = Literal["fan_in", "fan_out"]

_LINEAR = ("linear", "sigmoid", *[f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)])


def _untrained(values: AnyTensor) -> Param:
    parameter = Param(values)
    parameter.untrained = True
    return parameter


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the deviation of weights that makes up for an activation. `param` is the slope of `leaky_relu`."""
    leaky = math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    gains = {"relu": math.sqrt(2), "leaky_relu": leaky, "tanh": 5 / 3, "selu": 3 / 4} | dict.fromkeys(_LINEAR, 1.0)
    check_choice("the nonlinearity", nonlinearity, gains)
    return gains[nonlinearity]


def _fans(shape: _Shape) -> dict[str, int]:
    """How many inputs feed each output of a weight of shape `(outputs, inputs, *window)`, and the reverse."""
    if len(shape) < 2:
        raise ShapeError(f"this initialiser is for weights with two axes or more, not {shape}; use uniform or normal")
    return {"fan_in": max(math.prod(shape[1:]), 1), "fan_out": max(shape[0] * math.prod(shape[2:]), 1)}


def _xavier_std(shape: _Shape, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(shape).values()))


def _kaiming_std(shape: _Shape, a: float, mode: _Fan, nonlinearity: str) -> float:
    check_choice("the mode", mode, fans := _fans(shape))
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def constant(shape: _Shape, val: float) -> Param:
    """A parameter that holds one value."""
    return Param(full(shape, float(val)))


def zeros(shape: _Shape) -> Param:
    """A parameter of zeros."""
    return constant(shape, 0)


def ones(shape: _Shape) -> Param:
    """A parameter of ones."""
    return constant(shape, 1)


def _between(shape: _Shape, a: float = 0.0, b: float = 1.0) -> Param:
    return _untrained(random.uniform(shape, a, b))


def uniform(shape: _Shape, bound: float) -> Param:
    """A parameter drawn evenly from `-bound` to `bound`."""
    return _between(shape, -bound, bound)


def normal(shape: _Shape, mean: float = 0.0, std: float = 1.0) -> Param:
    """A parameter drawn from a normal distribution."""
    return _untrained(random.normal(shape, mean, std))


def trunc_normal(shape: _Shape, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Param:
    """A parameter drawn from the part of a normal distribution from `a` to `b`, which are values, not deviations."""
    from statistics import NormalDist

    # The distribution function is precise only below the mean, so a range above it is mirrored.
    scale = -std if a > mean else std
    low, high = (math.erfc((mean - edge) / scale / math.sqrt(2)) / 2 if std > 0 else 0 for edge in (a, b))
    if a >= b or low == high:
        raise OptionError(f"a normal distribution with mean {mean} and std {std} has nothing from {a} to {b}")
    values = random.normal(shape, mean, std).numpy()
    outside = (values < a) | (values > b)
    # Those inside have the right distribution already. The rest are drawn again, through its inverse.
    shares = low + (high - low) * random.uniform(int(outside.sum()), 2**-53, 1.0, "float64").numpy()
    values[outside] = np.clip(mean + scale * np.array(list(map(NormalDist().inv_cdf, shares.tolist()))), a, b)
    return _untrained(tensor(values))


def xavier_uniform(shape: _Shape, gain: float = 1.0) -> Param:
    """Uniform, with the variance `gain² * 2 / (fan_in + fan_out)`."""
    return uniform(shape, math.sqrt(3) * _xavier_std(shape, gain))


def xavier_normal(shape: _Shape, gain: float = 1.0) -> Param:
    """Normal, with the variance of `xavier_uniform`."""
    return normal(shape, std=_xavier_std(shape, gain))


def kaiming_uniform(shape: _Shape, a: float = 0, mode: _Fan = "fan_in", nonlinearity: str = "leaky_relu") -> Param:
    """Uniform, with the variance `calculate_gain(nonlinearity, a)² / fan`."""
    return uniform(shape, math.sqrt(3) * _kaiming_std(shape, a, mode, nonlinearity))


def kaiming_normal(shape: _Shape, a: float = 0, mode: _Fan = "fan_in", nonlinearity: str = "leaky_relu") -> Param:
    """Normal, with the variance of `kaiming_uniform`."""
    return normal(shape, std=_kaiming_std(shape, a, mode, nonlinearity))


def orthogonal(shape: _Shape, gain: float = 1.0) -> Param:
    """`gain` times a random matrix with orthonormal rows, or columns if they are fewer. Later axes count as one."""
    _fans(shape)
    rows, columns = shape[0], math.prod(shape[1:])
    drawn = random.normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(widened(drawn).numpy())
    q = q * np.where(np.diagonal(r) < 0, -gain, gain).astype(q.dtype)  # QR's own signs would favour some matrices
    return _untrained(tensor((q if rows >= columns else q.T).reshape(shape), drawn.dtype))


def _refilling(make: Callable[Concatenate[_Shape, P], Param]) -> Callable[Concatenate[State, P], State]:
    def refill(state: State, /, *args: P.args, **kwargs: P.kwargs) -> State:
        """Give a parameter new values, with the arguments of PyTorch's function of this name, and return it."""
        if not isinstance(state, State):
            raise DTypeError(f"only a Param can be refilled, not a {type(state).__name__}; pass layer.weight itself")
        made = make(tuple(map(int, state.value.shape)), *args, **kwargs)
        state.value = made.value.astype(state.stored.dtype)
        state.untrained = made.untrained
        return state

    return refill


constant_, zeros_, ones_ = _refilling(constant), _refilling(zeros), _refilling(ones)
uniform_, normal_, trunc_normal_ = _refilling(_between), _refilling(normal), _refilling(trunc_normal)
xavier_uniform_, xavier_normal_ = _refilling(xavier_uniform), _refilling(xavier_normal)
kaiming_uniform_, kaiming_normal_ = _refilling(kaiming_uniform), _refilling(kaiming_normal)
orthogonal_ = _refilling(orthogonal)
