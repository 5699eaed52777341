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
from monotensor.tensors.dtypes import (
    DType,
    Float,
    Int,
    as_dtype,
    float32,
    float_info,
    int16,
    int32,
    int64,
    is_half,
    kind_of,
    limits,
    uint32,
    uint64,
    working,
)
from monotensor.tensors.functions.elementwise import minimum, where
from monotensor.tensors.functions.numerics import signbit
from monotensor.tensors.functions.operands import (
    SCALARS,
    Operand,
    ShapeLike,
    as_axis,
    as_float,
    as_shape,
    as_size,
    as_tensor,
    cast,
    filled,
    is_tensor,
)
from monotensor.tensors.functions.searching import searchsorted
from monotensor.tensors.functions.shapes import moveaxis
from monotensor.tensors.functions.sorting import argsort, topk
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.rules import check_stretches
from monotensor.tensors.selection import BackendLike, get_backend
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Shape, Size, product
from monotensor.tensors.tensor import AnyTensor

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "exponential",
    "gumbel",
    "integers",
    "multinomial",
    "normal",
    "permutation",
    "seed",
    "seeded",
    "state",
    "truncated_normal",
    "uniform",
]

_WORD = 2**32
_FARTHEST_TAIL = 6  # in standard deviations; beyond it, erf is too close to 1 to be inverted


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
    drawn, state.value = _draw(home.lift(state.value), sizes)
    return drawn


@planned
def _draw(words: AnyTensor, shape: Shape) -> tuple[AnyTensor, AnyTensor]:
    """The bits, and the next state. When the count of draws wraps, the key moves on."""
    home = backend_for([words])
    counter, place = cast(home.iota(size=product(shape)), uint32).reshape(shape), cast(home.iota(size=3), int32)
    advanced = (place == 2) | ((place == 1) & (words[2] == _WORD - 1))
    return run(Backend.threefry, words[0], words[1], words[2], counter), words + advanced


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
    if is_half(kind):
        return _toward(_parameter(low, kind, home), uniform(sizes, low, high, float32, home))
    unit = _unit(sizes, kind, home)
    if _is(low, 0) and _is(high, 1):
        return unit
    if isinstance(low, int | float) and isinstance(high, int | float):
        values = unit * (high - low) + low  # which may round up to `high`
        return minimum(values, np.nextafter(kind.type(high), kind.type(low))) if low < high else values
    first, last = (_parameter(bound, kind, home) for bound in (low, high))
    values = unit * (last - first) + first
    return where(values == last, first, values)


def _toward(low: AnyTensor, values: AnyTensor) -> AnyTensor:
    """The values rounded toward `low`, to its 16-bit type. Rounding to the nearest could reach `high`."""
    near, rising = cast(values, low.dtype), values > widened(low)
    is_past = where(rising, widened(near) > values, widened(near) < values) & (near != low)
    step = where(signbit(near) == rising, 1, -1).astype(int16)  # the bits count away from zero
    return where(is_past, (near.bitcast(int16) + step).bitcast(low.dtype), near)


def _parameter(value: Operand, dtype: DType, home: Backend) -> AnyTensor:
    return filled(home, (), value, dtype) if isinstance(value, int | float) else cast(as_tensor(value, home), dtype)


def _scaled(values: AnyTensor, mean: Operand, std: Operand, home: Backend) -> AnyTensor:
    values = values if _is(std, 1) else values * _parameter(std, values.dtype, home)
    return values if _is(mean, 0) else values + _parameter(mean, values.dtype, home)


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
    radius = (-2 * (1 - _unit(sizes, working(kind), home)).log()).sqrt()
    return cast(_scaled(radius * (math.pi * _unit(sizes, working(kind), home)).cos(), mean, std, home), kind)


def integers(
    low: Operand,
    high: Operand | None = None,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """Integers from `low` up to, but without, `high`; from 0 if only one bound is given.

    Each is 64 random bits modulo the range, so its probability has a relative error of at most range / 2**64.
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


def _inverse_erf(y: AnyTensor) -> AnyTensor:
    """Winitzki's closed form, which is within 0.2%, and two steps of Halley's method."""
    log = (-y * y).log1p()
    middle = 2 / (math.pi * 0.147) + log / 2
    x = y.sign() * ((middle * middle - log / 0.147).sqrt() - middle).clip(0).sqrt()
    for _ in range(2):
        step = (x.erf() - y) * (math.sqrt(math.pi) / 2) * (x * x).exp()
        x = x - step / (1 + x * step).clip(0.5)
    return x


def truncated_normal(
    shape: ShapeLike = (),
    lower: float = -2.0,
    upper: float = 2.0,
    mean: Operand = 0.0,
    std: Operand = 1.0,
    dtype: DTypeLike | None = None,
    backend: BackendLike | None = None,
) -> AnyTensor:
    """`mean + std * z`, where `z` is normal and lies from `lower` to `upper`. So the bounds count in `std`."""
    if not (lower < upper and lower <= _FARTHEST_TAIL and upper >= -_FARTHEST_TAIL):
        raise ShapeError(
            f"truncated_normal needs lower < upper, and a range that comes within {_FARTHEST_TAIL} of 0; "
            f"got {lower} and {upper}"
        )
    sizes, home = _setting("truncated_normal", shape, backend, mean, std)
    kind = _float_type("truncated_normal", dtype, home)
    wide = home.widest_float if lower > 1 or upper < -1 else working(kind)  # in a tail, float32 has few values of erf
    edge = 1 - float(np.finfo(wide).eps)
    low, high = (min(max(math.erf(bound / math.sqrt(2)), -edge), edge) for bound in (lower, upper))
    values = _inverse_erf(uniform(sizes, low, high, wide, home)) * math.sqrt(2)
    return cast(_scaled(cast(values, working(kind)).clip(lower, upper), mean, std, home), kind)


def exponential(shape: ShapeLike = (), dtype: DTypeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """Exponentially distributed floats with mean 1. They are finite, and never 0."""
    kind = _float_type("exponential", dtype, backend_for_new(backend))
    unit = uniform(shape, dtype=working(kind), backend=backend)
    least = max(float(np.finfo(unit.dtype).eps) / 4, float(float_info(kind).smallest_subnormal))
    return cast(-(-unit.clip(least)).log1p(), kind)


def gumbel(shape: ShapeLike = (), dtype: DTypeLike | None = None, backend: BackendLike | None = None) -> AnyTensor:
    """Standard Gumbel noise, which is always finite."""
    kind = _float_type("gumbel", dtype, backend_for_new(backend))
    return cast(-exponential(shape, working(kind), backend).log(), kind)


def permutation(x: Size | AnyTensor, axis: int = 0, backend: BackendLike | None = None) -> AnyTensor:
    """The integers below `x` in a random order, or a tensor shuffled along an axis."""
    if isinstance(x, SCALARS):
        return argsort(_wide_bits(as_shape("permutation", x), backend_for_new(backend)))
    values = as_tensor(x)
    at = as_axis("permutation", axis, values.ndim)
    return values.take(permutation(values.shape[at], backend=backend_for([values])), at)


def categorical(logits: AnyTensor, axis: int = -1, shape: ShapeLike | None = None) -> AnyTensor:
    """Indices along an axis, drawn with the probabilities `softmax(logits)`. A logit of -inf is never drawn.

    The result has the other axes of `logits`, or a `shape` that those broadcast to.
    """
    scores = moveaxis(values := widened(as_float(logits)), as_axis("categorical", axis, values.ndim), -1)
    sizes = scores.shape[:-1] if shape is None else as_shape("categorical", shape)
    check_stretches("categorical", scores.shape[:-1], sizes)
    noise = gumbel((*sizes, scores.shape[-1]), scores.dtype, backend_for([scores]))
    return (scores - scores.max(-1, keepdims=True) + noise).argmax(-1)  # large logits would round the noise away


def multinomial(weights: AnyTensor, num_samples: Size, replacement: bool = False) -> AnyTensor:
    """As in PyTorch: `num_samples` indices along the last axis, drawn in proportion to weights that are not negative.

    Without replacement, indices of weight 0 come only once all the others have been drawn.
    """
    values, home = widened(as_float(weights)), backend_for([weights])
    as_axis("multinomial", -1, values.ndim)
    if not replacement:
        return topk(values / exponential(values.shape, values.dtype, home), num_samples)[1]
    totals = values.cumsum(-1)
    unit = uniform((*values.shape[:-1], num_samples), dtype=values.dtype, backend=home)
    return searchsorted(totals, (1 - unit) * totals[..., -1:])
