"""The gradient rules that are too long to stand in the contract.

A rule takes the backend, the gradient `g` of the result, the result `y`, and the operands and attributes. It gives the
gradients of the leading operands (see `ops.Gradients`). Rules are tensor code, so they can be differentiated in turn.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from monotensor.tensors import fourier as spectra
from monotensor.tensors.ops import Gradients, Piece, broadcast_shapes
from monotensor.tensors.symbolic import Shape, Size, bounds, maximum, minimum, product, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

Axes = tuple[int, ...]


def zeros_like(backend: Any, x: AnyTensor) -> AnyTensor:
    zeros: AnyTensor = backend.full(shape=x.shape, value=0.0, dtype=x.dtype)
    return zeros


def _with(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def block(backend: Any, x: AnyTensor, starts: Shape, shape: Shape) -> AnyTensor:
    if same(shape, x.shape):
        return x
    part: AnyTensor = backend.strided_slice(x, starts=starts, steps=(1,) * x.ndim, shape=shape)
    return part


def run_of(backend: Any, x: AnyTensor, axis: int, start: Size, length: Size) -> AnyTensor:
    return block(backend, x, _with((0,) * x.ndim, axis, start), _with(x.shape, axis, length))


def padded_along(backend: Any, x: AnyTensor, axis: int, before: Size, after: Size, value: float = 0) -> AnyTensor:
    if same((before, after), (0, 0)):
        return x
    widths = tuple((before, after) if at == axis else (0, 0) for at in range(x.ndim))
    result: AnyTensor = backend.pad(x, widths=widths, value=value)
    return result


def _fitted(backend: Any, x: AnyTensor, axis: int, before: Size, size: Size) -> AnyTensor:
    """`x` after `before` zeros, and then cut or padded to `size`."""
    longer = padded_along(backend, x, axis, before, maximum(size - before - x.shape[axis], 0))
    return run_of(backend, longer, axis, 0, size)


def _places(backend: Any, shape: Shape) -> list[AnyTensor]:
    """For each axis, every element's place along it."""
    return [backend.iota(size=size).reshape(size, *[1] * (len(shape) - at - 1)) for at, size in enumerate(shape)]


def _sent_along(backend: Any, g: AnyTensor, axis: int, sources: AnyTensor) -> AnyTensor:
    """Each element of `g` added at the place along an axis that it was taken from."""
    places = _places(backend, g.shape)
    places[axis] = sources
    result: AnyTensor = backend.scatter(zeros_like(backend, g), g, *places, combine="add")
    return result


def shared(g: AnyTensor, loses: AnyTensor, ties: AnyTensor) -> AnyTensor:
    """One operand's part in the gradient of a maximum or a minimum. Equal operands take half each."""
    return g.masked_fill(ties, g * 0.5).masked_fill(loses, 0)


def power_by_base(g: AnyTensor, y: AnyTensor, base: AnyTensor, exponent: AnyTensor) -> AnyTensor:
    return g * (exponent * base.masked_fill((base == 0) & (exponent == 0), 1) ** (exponent - 1))


def power_by_exponent(g: AnyTensor, y: AnyTensor, base: AnyTensor, exponent: AnyTensor) -> AnyTensor:
    return g * (y * base.masked_fill((base == 0) & (exponent >= 0), 1).log())


def gelu(g: AnyTensor, y: AnyTensor, x: AnyTensor) -> AnyTensor:
    """Φ(x) + x φ(x). Beyond 40 that is exactly 0 or 1, and an infinite x would make it NaN."""
    x = x.clip(-40, 40)
    density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return g * ((x * math.sqrt(0.5)).erf() * 0.5 + 0.5 + x * density)


def angle(g: AnyTensor, side: AnyTensor, other: AnyTensor) -> AnyTensor:
    """g side / (side² + other²), and 0 at the origin."""
    radius = side.hypot(other)
    radius = radius.masked_fill(radius == 0, 1)
    return g * (side / radius / radius)


def astype(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, **_: Any) -> Gradients:
    return (g.astype(x.dtype),)


def dequantize(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, scale: AnyTensor, zero: AnyTensor) -> Gradients:
    return None, lambda: g * (x.astype(g.dtype) - zero.astype(g.dtype))


def where(backend: Any, g: AnyTensor, y: AnyTensor, condition: AnyTensor, a: AnyTensor, b: AnyTensor) -> Gradients:
    zero = backend.full(shape=(), value=0.0, dtype=g.dtype)
    return None, lambda: backend.where(condition, g, zero), lambda: backend.where(condition, zero, g)


def one_of(
    backend: Any, g: AnyTensor, y: AnyTensor, a: AnyTensor, b: AnyTensor, *, greater: bool, strict: bool
) -> Gradients:
    high, low = (a, b) if greater else (b, a)
    return where(backend, g, y, high > low if strict else high >= low, a, b)[1:]


def relu(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor) -> Gradients:
    return (g.masked_fill(y <= 0, 0),)


def unchanged(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, **_: Any) -> Gradients:
    return (g,)


def reshape(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, **_: Any) -> Gradients:
    return (backend.reshape(g, shape=x.shape),)


def permute(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axes: Axes) -> Gradients:
    return (backend.permute(g, axes=tuple(map(axes.index, range(len(axes))))),)


def strided_slice(
    backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, starts: Shape, steps: Axes, shape: Shape
) -> Gradients:
    if backwards := [axis for axis, step in enumerate(steps) if step < 0]:
        g = g.flip(backwards)
    corner: list[Size] = []
    for axis, (start, step, count, size) in enumerate(zip(starts, steps, shape, x.shape, strict=True)):
        first = maximum(start if step > 0 else start + (count - 1) * step, 0)  # an empty slice may start anywhere
        if abs(step) == 1 or bounds(count)[1] <= 1:
            corner.append(minimum(first, size - count))
            continue
        spaced = padded_along(backend, g.unsqueeze(axis + 1), axis + 1, 0, abs(step) - 1)
        g = _fitted(backend, spaced.reshape(_with(g.shape, axis, count * abs(step))), axis, first, size)
        corner.append(0)
    return (Piece(g, tuple(corner)),)


def concat(backend: Any, g: AnyTensor, y: AnyTensor, *parts: AnyTensor, axis: int) -> Gradients:
    sizes = [part.shape[axis] for part in parts]
    starts = accumulate([0, *sizes])
    return [partial(run_of, backend, g, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def pad(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, widths: tuple[Shape, ...], **_: Any) -> Gradients:
    return (block(backend, g, tuple(before for before, _ in widths), x.shape),)


def folded(backend: Any, windows: AnyTensor, length: Size, axis: int, step: int, dilation: int) -> AnyTensor:
    """The reverse of `unfold`: each window added where it lies on an axis of this length."""
    *shape, size = windows.shape
    count, last = shape[axis], len(shape)
    if (size, dilation) == (step, 1):  # the windows lie side by side
        joined = windows.permute(*range(axis + 1), last, *range(axis + 1, last))
        return _fitted(backend, joined.reshape(_with(tuple(shape), axis, count * size)), axis, 0, length)
    places = backend.iota(size=count)[:, None] * step + backend.iota(size=size) * dilation
    zeros = backend.full(shape=(length, *_with(tuple(shape), axis)), value=0.0, dtype=windows.dtype)
    rows = windows.permute(axis, last, *range(axis), *range(axis + 1, last))
    total: AnyTensor = backend.scatter(zeros, rows, places, combine="add")
    return total.permute(*range(1, axis + 1), 0, *range(axis + 1, last))


def unfold(
    backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axis: int, size: int, **spacing: int
) -> Gradients:
    return (folded(backend, g, x.shape[axis], axis, **spacing),)


def dynamic_slice(
    backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *starts: AnyTensor, axes: Axes, shape: Shape
) -> Gradients:
    return (backend.dynamic_update_slice(zeros_like(backend, x), g, *starts, axes=axes),)


def dynamic_update_slice(
    backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, update: AnyTensor, *starts: AnyTensor, axes: Axes
) -> Gradients:
    return (
        lambda: backend.dynamic_update_slice(g, zeros_like(backend, update), *starts, axes=axes),
        lambda: backend.dynamic_slice(g, *starts, axes=axes, shape=update.shape),
    )


def scatter(
    backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, values: AnyTensor, *indices: AnyTensor, combine: str
) -> Gradients:
    def put(into: AnyTensor, new: AnyTensor, combine: str) -> AnyTensor:
        result: AnyTensor = backend.scatter(into, new, *indices, combine=combine)
        return result

    def got(source: AnyTensor) -> AnyTensor:
        result: AnyTensor = backend.gather(source, *indices)
        return result

    def of_the_last() -> AnyTensor:
        shape = broadcast_shapes("indexing", *[index.shape for index in indices])
        turn = backend.iota(size=product(shape)).reshape(shape)
        last = put(backend.full(shape=x.shape[: len(indices)], value=0, dtype=turn.dtype), turn, "set")
        return got(g).masked_fill((got(last) != turn).reshape(*shape, *[1] * (x.ndim - len(indices))), 0)

    if combine == "add":
        return g, lambda: got(g)
    if combine == "set":
        return lambda: put(g, zeros_like(backend, values), "set"), of_the_last
    if combine == "multiply":
        # A factor's gradient is the product of the others. One zero of each place is set apart, so none is divided by.
        zero = (values == 0).astype(x.dtype)
        safe = values + zero
        others = got(g * put(x, safe, "multiply")) / safe
        more_zeros = got(put(zeros_like(backend, x), zero, "add")) > zero
        return g * put(zeros_like(backend, x) + 1, values, "multiply"), others.masked_fill(more_zeros, 0)
    kept, taken = _reaches(x, y), _reaches(values, got(y))
    share = g / put(kept.astype(x.dtype), taken.astype(x.dtype), "add")
    return lambda: share.masked_fill(~kept, 0), lambda: got(share).masked_fill(~taken, 0)


def _reaches(x: AnyTensor, extreme: AnyTensor) -> AnyTensor:
    return (x == extreme) | x.isnan()


def sum(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axes: Axes) -> Gradients:
    return (backend.broadcast_to(g, shape=x.shape),)


def mean(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axes: Axes) -> Gradients:
    return sum(backend, g / product(x.shape[axis] for axis in axes), y, x, axes=axes)


def extreme(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axes: Axes) -> Gradients:
    """Equal elements share it."""
    chosen = _reaches(x, y)
    return ((g / chosen.astype(x.dtype).sum(axes, keepdims=True)).masked_fill(~chosen, 0),)


def first_max(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axes: Axes) -> Gradients:
    return (g.masked_fill(_places(backend, x.shape)[axes[0]] != backend.argmax(x, axes=axes), 0),)


def _product_before(backend: Any, x: AnyTensor, axis: int) -> AnyTensor:
    return run_of(backend, padded_along(backend, x, axis, 1, 0, 1).cumprod(axis), axis, 0, x.shape[axis])


def prod(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axes: Axes) -> Gradients:
    """The product of the elements before, times that of those after. Nothing is divided, so zeros need no care."""
    if len(axes) > 1:
        inner = x.prod(axes[1:], keepdims=True)
        (outer,) = prod(backend, g, y, inner, axes=axes[:1])
        return prod(backend, outer, inner, x, axes=axes[1:])  # type: ignore[arg-type]
    (axis,) = axes
    return (g * _product_before(backend, x, axis) * _product_before(backend, x.flip(axis), axis).flip(axis),)


def cumulative(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axis: int, combine: str) -> Gradients:
    from monotensor.tensors.control import scan  # which needs the contract that this is part of

    if combine == "add":
        return (g.flip(axis).cumsum(axis).flip(axis),)
    if combine != "multiply":  # of equal elements the latest counts, as in PyTorch
        sources = _places(backend, x.shape)[axis].masked_fill(~_reaches(x, y), 0).cummax(axis)
        return (_sent_along(backend, g, axis, sources),)

    def step(values: list[AnyTensor]) -> list[AnyTensor]:  # s[i] = g[i] + x[i + 1] s[i + 1]
        later, own, factor = values
        return [(own + later) * factor, own + later]

    rows = [g.swapaxes(0, axis), x.swapaxes(0, axis)]
    start = backend.full(shape=rows[0].shape[1:], value=0.0, dtype=x.dtype)
    return (scan(step, [start], rows, x.shape[axis], True)[1].swapaxes(0, axis) * _product_before(backend, x, axis),)


def sort(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor) -> Gradients:
    return (_sent_along(backend, g, x.ndim - 1, backend.argsort(x, descending=False)),)


def matmul(backend: Any, g: AnyTensor, y: AnyTensor, a: AnyTensor, b: AnyTensor) -> Gradients:
    def rows(x: AnyTensor) -> AnyTensor:
        return x if x.ndim == 2 else x.reshape(product(x.shape[:-1]), x.shape[-1])

    # A matrix that every batch shares gets one deep product, not a sum of many.
    return (
        lambda: rows(g.mT).mT @ rows(b.mT) if a.ndim == 2 < b.ndim else g @ b.mT,
        lambda: rows(a).mT @ rows(g) if b.ndim == 2 else a.mT @ g,
    )


def fourier(
    backend: Any, g: AnyTensor, y: AnyTensor, *parts: AnyTensor, n: int, sign: int, keep: int, mirrored: bool
) -> Gradients:
    """The transform with the other sign. A mirrored term counted twice, unless it is its own conjugate."""
    given = int(parts[0].shape[-1])
    back = spectra.transform(backend, (g,) if mirrored else (g[..., :keep], g[..., keep:]), n, -sign, given)
    if not mirrored:
        return back[: len(parts)]
    alone = 2 * backend.iota(size=given) % n == 0
    return (2 * back[0]).masked_fill(alone, back[0]), (2 * back[1]).masked_fill(alone, 0)
