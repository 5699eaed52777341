"""Random tensors from one counter-based stream, which is the same eager, compiled and on every backend.

`state` holds two words of key and the number of draws so far. Element i of a draw is threefry(key, (draws, i)).
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, backend_for_new, run
from monotensor.tensors.dtypes import DType, Float, Int, as_dtype, int32, int64, kind_of, limits, uint32, uint64
from monotensor.tensors.functions.elementwise import minimum, where
from monotensor.tensors.functions.operands import (
    Operand,
    ShapeLike,
    as_float,
    as_shape,
    as_size,
    as_tensor,
    cast,
    filled,
    is_tensor,
)
from monotensor.tensors.guards import require
from monotensor.tensors.rules import check_stretches
from monotensor.tensors.selection import BackendLike, get_backend
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Shape, product
from monotensor.tensors.tensor import AnyTensor

__all__ = ["bernoulli", "bits", "integers", "normal", "seed", "seeded", "state", "uniform"]

_WORD = 2**32


def seeded(seed: int) -> NDArray[np.uint32]:
    """What `state` holds after `seed`. To seed a session: `session.set_state({"random": mt.random.seeded(7)})`."""
    high, low = divmod(int(as_size("a seed", seed)) % _WORD**2, _WORD)
    return np.array([low, high, 0], uint32)


class _Stream(State):
    """It stays on the CPU whichever backend draws, and is made at first use, so that importing chooses no backend."""

    default_name = "random"

    def __init__(self) -> None:
        self.persistent, self.untrained = True, False

    @cached_property
    def stored(self) -> AnyTensor:  # type: ignore[override]
        return get_backend("ndarray").from_numpy(seeded(0))

    def __reduce__(self) -> str:
        return "state"


state: State = _Stream()


def seed(seed: int | AnyTensor) -> None:
    """Start the stream that belongs to a seed, of which 64 bits count. Until this is called, the seed is 0."""
    if not is_tensor(seed):
        state.value = seeded(int(as_size("a seed", seed)))
    elif seed.ndim or kind_of(seed.dtype) is not Int:
        raise DTypeError(f"a seed is one integer, not {seed.dtype} of shape {seed.shape}")
    else:
        state.value = cast(cast(seed, uint64) >> np.array([0, 32, 64], uint64), uint32)


def bits(shape: ShapeLike = (), backend: BackendLike | None = None) -> AnyTensor:
    """Uniform uint32 values. Every other draw is made of these."""
    sizes, home = as_shape("a random draw", shape), backend_for_new(backend)
    if not require(product(sizes) <= _WORD, "a random draw"):
        raise ShapeError(f"one random draw has at most 2**32 elements, but the shape is {sizes}; draw it in parts")
    words = state.value
    low, high, draws = (home.lift(words[at]) for at in range(3))
    # When the count of draws wraps, the key moves on.
    state.value = words + where(words[2] == _WORD - 1, np.array([0, 1, 1], uint32), np.array([0, 0, 1], uint32))
    return run(Backend.threefry, low, high, draws, cast(home.iota(size=product(sizes)), uint32).reshape(sizes))


def _wide_bits(shape: Shape, home: Backend) -> AnyTensor:
    return cast(bits(shape, home), uint64) << 32 | cast(bits(shape, home), uint64)


def _unit(shape: Shape, dtype: DType, home: Backend) -> AnyTensor:
    """Multiples of 2**-24 in [0, 1), or of 2**-53 in float64. Signed integers convert faster than unsigned ones."""
    if dtype.itemsize == 8:
        return cast(cast(_wide_bits(shape, home) >> 11, int64), dtype) * 2.0**-53
    return cast(cast(bits(shape, home) >> 8, int32), dtype) * 2.0**-24


def _setting(name: str, shape: ShapeLike, backend: BackendLike | None, *parameters: Any) -> tuple[Shape, Backend]:
    """The shape and the backend of a draw, whose parameters may be tensors that broadcast to it."""
    sizes = as_shape(name, shape)
    for parameter in parameters:
        check_stretches(name, getattr(parameter, "shape", ()), sizes)
    return sizes, backend_for(parameters) if backend is None else backend_for_new(backend)


def _float_type(name: str, dtype: DTypeLike | None, home: Backend) -> DType:
    chosen = home.float_dtype if dtype is None else as_dtype(dtype)
    if kind_of(chosen) is not Float:
        raise DTypeError(f"{name} draws floats, not {chosen}; use mt.random.integers or mt.random.bernoulli")
    return chosen


def _is(value: Operand, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def uniform(
    shape: ShapeLike = (),
    low: Operand = 0.0,
    high: Operand = 1.0,
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """Floats from `low` up to, but without, `high`."""
    sizes, home = _setting("uniform", shape, backend, low, high)
    kind = _float_type("uniform", dtype, home)
    unit = _unit(sizes, kind, home)
    if _is(low, 0) and _is(high, 1):
        return unit
    if isinstance(low, int | float) and isinstance(high, int | float):
        values = unit * (high - low) + low  # which may round up to `high`
        return minimum(values, np.nextafter(kind.type(high), kind.type(low))) if low < high else values
    first, last = (_parameter(bound, kind, home) for bound in (low, high))
    values = unit * (last - first) + first
    return where(values == last, first, values)


def _parameter(value: Operand, dtype: DType, home: Backend) -> AnyTensor:
    return filled(home, (), value, dtype) if isinstance(value, int | float) else cast(as_tensor(value, home), dtype)


def normal(
    shape: ShapeLike = (),
    mean: Operand = 0.0,
    std: Operand = 1.0,
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """Normally distributed floats, by the Box-Muller transform. In float32 they lie within 5.8 `std` of the mean."""
    sizes, home = _setting("normal", shape, backend, mean, std)
    kind = _float_type("normal", dtype, home)
    radius = (-2 * (1 - _unit(sizes, kind, home)).log()).sqrt()
    values = radius * (math.pi * _unit(sizes, kind, home)).cos()
    values = values if _is(std, 1) else values * _parameter(std, kind, home)
    return values if _is(mean, 0) else values + _parameter(mean, kind, home)


def integers(
    low: Operand,
    high: Operand | None = None,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """Integers from `low` up to, but without, `high`; from 0 if only one bound is given.

    Each is 64 random bits modulo the range, so its probability is off by a factor of at most range / 2**64.
    """
    if high is None:
        low, high = 0, low
    if isinstance(low, tuple | list) or isinstance(high, tuple | list):
        raise DTypeError("integers takes its bounds first, as in mt.random.integers(0, 10, shape=(2, 3))")
    sizes, home = _setting("integers", shape, backend, low, high)
    kind = home.int_dtype if dtype is None else as_dtype(dtype)
    if kind_of(kind) is not Int:
        raise DTypeError(f"integers cannot draw {kind}; use mt.random.uniform or mt.random.bernoulli")
    if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
        if not limits(kind)[0] <= low < high <= limits(kind)[1] + 1:
            raise ShapeError(f"integers needs low < high within the range of {kind}, but got {low} and {high}")
        first, last = (filled(home, (), int(bound) % _WORD**2, uint64) for bound in (low, high))
    else:
        first, last = as_tensor(low, home), as_tensor(high, home)
        if kind_of(first.dtype) is not Int or kind_of(last.dtype) is not Int:
            raise DTypeError(f"integers needs integer bounds, not {first.dtype} and {last.dtype}")
        first, last = cast(first, uint64), cast(last, uint64)
    drawn = _wide_bits(sizes, home)
    whole = isinstance(low, int) and isinstance(high, int) and high - low == _WORD**2
    return cast((drawn if whole else drawn % (last - first)) + first, kind)


def bernoulli(p: Operand = 0.5, shape: ShapeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """Bools that are true with probability `p`, rounded to 24 bits. The shape is that of `p` by default."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise ShapeError(f"bernoulli needs a probability from 0 to 1, but got {p}")
    sizes, home = _setting("bernoulli", getattr(p, "shape", ()) if shape is None else shape, backend, p)
    if isinstance(p, int | float):
        return bits(sizes, home) >> 8 < round(p * 2**24)
    return _unit(sizes, as_dtype("float32"), home) < as_float(as_tensor(p, home))
