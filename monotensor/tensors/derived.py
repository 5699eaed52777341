"""Primitives that a table may leave out, each in terms of the others. The compilers never use these."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monotensor.tensors.dtypes import int64
from monotensor.tensors.symbolic import Shape, Size, product, same
from monotensor.tensors.threefry import INJECTIONS, PARITY, ROTATIONS
from monotensor.tensors.windows import Ints, Widths, positions

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

_MOST_SLICES = 32  # of which a window is put together; a larger one is gathered


def _replaced(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def _slice(backend: Any, x: AnyTensor, axis: int, start: Size, count: Size, step: int = 1) -> AnyTensor:
    starts, steps = _replaced((0,) * x.ndim, axis, start), _replaced((1,) * x.ndim, axis, step)
    part: AnyTensor = backend.strided_slice(x, starts=starts, steps=steps, shape=_replaced(x.shape, axis, count))
    return part


def pad(backend: Any, x: AnyTensor, *, widths: Widths, value: float) -> AnyTensor:
    for axis, pair in enumerate(widths):
        before, after = (
            [] if same(n, 0) else [backend.full(shape=_replaced(x.shape, axis, n), value=value, dtype=x.dtype)]
            for n in pair
        )
        x = backend.concat(*before, x, *after, axis=axis) if before or after else x
    return x


def unfold(backend: Any, x: AnyTensor, *, axis: int, size: int, step: int, dilation: int) -> AnyTensor:
    count = positions("unfold", x.shape[axis], size, step, dilation)
    if size > _MOST_SLICES:
        taken = x.take(backend.iota(size=count)[:, None] * step + backend.iota(size=size) * dilation, axis)
        return taken.permute(*range(axis + 1), *range(axis + 2, taken.ndim), axis + 1)
    taps = [_slice(backend, x, axis, tap * dilation, count, step).unsqueeze(-1) for tap in range(size)]
    windows: AnyTensor = backend.concat(*taps, axis=x.ndim)
    return windows


def _places(backend: Any, start: AnyTensor, length: Size, whole: Size) -> AnyTensor:
    """Indexing checks the offset: a negative one is sent past the end, not counted from it."""
    room, start = whole - length + 1, start.astype(int64)
    places: AnyTensor = backend.iota(size=room)[start.masked_fill(start < 0, room)] + backend.iota(size=length)
    return places


def dynamic_slice(backend: Any, x: AnyTensor, *starts: AnyTensor, axes: Ints, shape: Shape) -> AnyTensor:
    for axis, start in zip(axes, starts, strict=True):
        x = x.take(_places(backend, start, shape[axis], x.shape[axis]), axis)
    return x


def dynamic_update_slice(backend: Any, x: AnyTensor, update: AnyTensor, *starts: AnyTensor, axes: Ints) -> AnyTensor:
    order = (*axes, *[axis for axis in range(x.ndim) if axis not in axes])
    indices = [
        _places(backend, start, update.shape[axis], x.shape[axis])[(..., *[None] * (len(axes) - 1 - number))]
        for number, (axis, start) in enumerate(zip(axes, starts, strict=True))
    ]
    if not indices:
        return update
    result: AnyTensor = backend.scatter(x.permute(order), update.permute(order), *indices, combine="set")
    return result.permute([order.index(axis) for axis in range(x.ndim)])


def cumulative(backend: Any, x: AnyTensor, *, axis: int, combine: str) -> AnyTensor:
    """After each round, an element covers twice as many of those before it."""
    length, reach = int(x.shape[axis]), 1
    while reach < length:
        earlier, later = (_slice(backend, x, axis, start, length - reach) for start in (0, reach))
        x = backend.concat(_slice(backend, x, axis, 0, reach), getattr(backend, combine)(earlier, later), axis=axis)
        reach *= 2
    return x


def sort(backend: Any, x: AnyTensor) -> AnyTensor:
    return x.gather(-1, backend.argsort(x, descending=False))


def top_k(backend: Any, x: AnyTensor, *, k: Size, largest: bool) -> AnyTensor:
    return _slice(backend, backend.argsort(x, descending=largest), x.ndim - 1, 0, k)


def peak(backend: Any, x: AnyTensor, *, axes: Ints) -> AnyTensor:
    if not same(product(x.shape[axis] for axis in axes), 0):
        return x.max(axes, keepdims=True)
    return x.sum(axes, keepdims=True) - math.inf


def sigmoid(backend: Any, x: AnyTensor) -> AnyTensor:
    small: AnyTensor = backend.where(x < 0, x, -x).exp()
    return small.masked_fill(x >= 0, 1) / (1 + small)


def gelu(backend: Any, x: AnyTensor) -> AnyTensor:
    return x.masked_fill(x == -math.inf, 0) * (0.5 + 0.5 * (x * math.sqrt(0.5)).erf())


def threefry(backend: Any, key0: AnyTensor, key1: AnyTensor, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    keys = (key0, key1, key0 ^ key1 ^ PARITY)
    a, b = a + key0, b + key1
    for turn in range(1, INJECTIONS + 1):
        for bits in ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return a ^ b


DERIVED: dict[str, Callable[..., AnyTensor]] = {
    "pad": pad,
    "unfold": unfold,
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "cumulative": cumulative,
    "sort": sort,
    "top_k": top_k,
    "peak": peak,
    "sigmoid": sigmoid,
    "gelu": gelu,
    "threefry": threefry,
    "exp2": lambda backend, x: 2**x,
    "any": lambda backend, x, axes: x.sum(axes, keepdims=True) > 0,
    "all": lambda backend, x, axes: (~x).sum(axes, keepdims=True) == 0,
}
