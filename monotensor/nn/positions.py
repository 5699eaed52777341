"""Rotary and sinusoidal encodings of a position in a sequence."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.errors import OptionError, ShapeError
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import DType, working
from monotensor.tensors.functions.creation import arange, tensor
from monotensor.tensors.functions.operands import Operand, as_float, as_tensor
from monotensor.tensors.functions.shapes import concat, stack
from monotensor.tensors.functions.widening import in_float32, widened
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.rules import check_stretches
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor


@lru_cache
def _frequencies(dim: int, base: float, dtype: DType) -> NDArray[Any]:
    """The same array each time, so that a program computes its sines once for all layers."""
    return np.asarray(base ** (-np.arange(0, dim, 2) / dim), dtype)


def _angles(length: Size, dim: int, offset: Operand, base: float, like: AnyTensor) -> AnyTensor:
    """`position * base ** (-2i / dim)`, of shape `(*offset.shape, length, ceil(dim / 2))`."""
    if base <= 0:
        raise OptionError(f"the base of a position encoding must be above 0, not {base}")
    backend = backend_for([like, offset])
    dtype = working(like.dtype)
    first = tensor(offset, dtype, backend) if isinstance(offset, float) else widened(as_tensor(offset, backend))
    positions = first[..., None] + arange(length, backend=backend)
    return positions[..., None] * backend.from_numpy(_frequencies(dim, float(base), dtype))


def _sequence(name: str, given: AnyTensor, offset: Operand) -> AnyTensor:
    x = as_float(given)
    if x.ndim < 2:
        raise ShapeError(f"{name} needs a tensor of shape (..., time, width), not {x.shape}")
    check_stretches(f"the offset of {name}", getattr(offset, "shape", ()), x.shape[:-2])
    return x


@in_float32
def rotary(
    x: Tensor[B, D], offset: Operand = 0, base: float = 10000.0, interleaved: bool = False, dim: int | None = None
) -> Tensor[B, D]:
    """Turn pairs of the channels of `(..., time, width)` by angles that grow with the position.

    Positions count from `offset`, which broadcasts to the leading axes. Only the first `dim` channels turn. Channel i
    is paired with channel `i + dim / 2`, as in Llama, or if `interleaved` with its neighbour, as in GPT-J and Burn.
    """
    x = _sequence("rotary", x, offset)
    dim = int(x.shape[-1]) if dim is None else dim
    if dim < 0 or dim % 2 or not require(dim <= x.shape[-1], "rotary"):
        raise ShapeError(f"rotary turns pairs, so dim must be even and at most the width of {x.shape}, not {dim}")
    angles = _angles(x.shape[-2], dim, offset, base, x)
    return turned(x, angles.cos(), angles.sin(), interleaved)


@in_float32
def turned(x: AnyTensor, cos: AnyTensor, sin: AnyTensor, interleaved: bool) -> AnyTensor:
    """`x` with one pair of its first channels turned for each angle."""
    dim = 2 * cos.shape[-1]
    a, b = (x[..., 0:dim:2], x[..., 1:dim:2]) if interleaved else (x[..., : dim // 2], x[..., dim // 2 : dim])
    pair = [a * cos - b * sin, b * cos + a * sin]
    return concat([*([stack(pair, -1).flatten(-2)] if interleaved else pair), x[..., dim:]], -1)


def _table(length: Size, dim: int, offset: Operand, base: float, interleaved: bool, like: AnyTensor) -> AnyTensor:
    angles = _angles(length, dim, offset, base, like)
    return stack([angles.sin(), angles.cos()], -1 if interleaved else -2).flatten(-2)[..., :dim]


def sinusoidal_positions(
    length: Size, dim: int, offset: Operand = 0, base: float = 10000.0, interleaved: bool = True
) -> Tensor[Any, Any]:
    """A row of `dim` sines and cosines for each position from `offset`: in turn, or else all the sines first."""
    like = as_float(offset)
    return _table(length, dim, offset, base, interleaved, like).astype(like.dtype)


class RotaryEmbedding(Module):
    """Applies `rotary`. It holds no table, so sequences may be of any length."""

    def __init__(self, dim: int | None = None, base: float = 10000.0, interleaved: bool = False) -> None:
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def forward(self, x: Tensor[B, D], offset: Operand = 0) -> Tensor[B, D]:
        return rotary(x, offset, self.base, self.interleaved, self.dim)


class SinusoidalPositions(Module):
    """Adds `sinusoidal_positions` to a tensor of shape `(..., time, width)`."""

    def __init__(self, *, base: float = 10000.0, interleaved: bool = True) -> None:
        self.base, self.interleaved = base, interleaved

    def forward(self, x: Tensor[B, D], offset: Operand = 0) -> Tensor[B, D]:
        x = _sequence("SinusoidalPositions", x, offset)
        return (x + _table(x.shape[-2], int(x.shape[-1]), offset, self.base, self.interleaved, x)).astype(x.dtype)
