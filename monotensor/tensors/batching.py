"""The batching rules: how one operation is carried out for many examples at once.

A rule takes the backend, the operation as a function `run` on it, and the operands and attributes. It gives the results
of all examples along a new first axis. For a composed operation it may give None, which leaves that case to the
definition.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from monotensor.tensors.symbolic import Shape, Size, resolve, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

Axes = tuple[int, ...]
Run: TypeAlias = Callable[..., "AnyTensor"]


class Examples(NamedTuple):
    """An operand for `size` examples. If it is `mapped` they lie along its first axis; if not, they all share it."""

    value: AnyTensor
    mapped: bool
    size: Size

    @property
    def shape(self) -> Shape:
        """That of one example."""
        return self.value.shape[self.mapped :]

    def stacked(self) -> AnyTensor:
        return self.value if self.mapped else self.value.broadcast_to((self.size, *self.shape))

    def aligned(self, rank: int) -> AnyTensor:
        """Ready to broadcast against stacked examples of this rank."""
        missing = rank - len(self.shape)
        return self.value.reshape(self.size, *[1] * missing, *self.shape) if self.mapped and missing else self.value

    def merged(self, axis: int) -> AnyTensor:
        """The examples one after another along one of their own axes."""
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(self.shape) + 1))
        return self.stacked().permute(order).flatten(axis, axis + 1)


def _parted(x: AnyTensor, axis: int, size: Size, each: Size) -> AnyTensor:
    """The reverse of `Examples.merged`."""
    x = x.reshape(*x.shape[:axis], size, each, *x.shape[axis + 1 :])
    return x.permute(axis, *range(axis), *range(axis + 1, x.ndim))


def _rank(*operands: Examples) -> int:
    return max(len(x.shape) for x in operands)


def _later(axes: Axes) -> Axes:
    return tuple(axis + 1 for axis in axes)


def _places(backend: Any, size: Size, trailing: int) -> AnyTensor:
    places: AnyTensor = backend.iota(size=size)
    return places.reshape(size, *[1] * trailing)


def broadcasting(backend: Any, run: Run, *operands: Examples, **attributes: Any) -> AnyTensor:
    """For an operation whose operands broadcast."""
    return run(*[x.aligned(_rank(*operands)) for x in operands], **attributes)


def along_axes(backend: Any, run: Run, *operands: Examples, **attributes: Any) -> AnyTensor:
    """For an operation that treats all axes alike but the last, or those that its `axis` or `axes` names."""
    if "axis" in attributes:
        attributes["axis"] += 1
    if "axes" in attributes:
        attributes["axes"] = _later(attributes["axes"])
    return run(*[x.stacked() for x in operands], **attributes)


def reshape(backend: Any, run: Run, x: Examples, *, shape: Shape) -> AnyTensor:
    return run(x.value, shape=(x.size, *shape))


def permute(backend: Any, run: Run, x: Examples, *, axes: Axes) -> AnyTensor:
    return run(x.value, axes=(0, *_later(axes)))


def broadcast_to(backend: Any, run: Run, x: Examples, *, shape: Shape) -> AnyTensor:
    return run(x.aligned(len(shape)), shape=(x.size, *shape))


def strided_slice(backend: Any, run: Run, x: Examples, *, starts: Shape, steps: Axes, shape: Shape) -> AnyTensor:
    return run(x.value, starts=(0, *starts), steps=(1, *steps), shape=(x.size, *shape))


def pad(backend: Any, run: Run, x: Examples, *, widths: tuple[Shape, ...], value: float) -> AnyTensor:
    return run(x.value, widths=((0, 0), *widths), value=value)


def gather(backend: Any, run: Run, x: Examples, *indices: Examples) -> AnyTensor:
    rank = _rank(*indices)
    own = [_places(backend, x.size, rank)] if x.mapped else []
    return run(x.value, *own, *[index.aligned(rank) for index in indices])


def scatter(backend: Any, run: Run, x: Examples, values: Examples, *indices: Examples, combine: str) -> AnyTensor:
    rank = _rank(*indices)
    places = _places(backend, x.size, rank), *[index.aligned(rank) for index in indices]
    return run(x.stacked(), values.aligned(rank + len(x.shape) - len(indices)), *places, combine=combine)


def _window(backend: Any, x: Examples, starts: tuple[Examples, ...], axes: Axes, shape: Shape) -> list[Examples]:
    """A window as indices. A negative offset is sent past the end, where indexing refuses it."""
    rank = max(axes) + 1
    indices = [Examples(_places(backend, shape[axis], rank - axis - 1), False, x.size) for axis in range(rank)]
    for axis, start in zip(axes, starts, strict=True):
        offset = start.aligned(rank).astype("int64")
        places = offset.masked_fill(offset < 0, x.shape[axis]) + indices[axis].value
        indices[axis] = start._replace(value=places)
    return indices


def dynamic_slice(backend: Any, run: Run, x: Examples, *starts: Examples, axes: Axes, shape: Shape) -> AnyTensor:
    if any(start.mapped for start in starts):
        return gather(backend, backend.gather, x, *_window(backend, x, starts, axes, shape))
    return run(x.value, *[start.value for start in starts], axes=_later(axes), shape=(x.size, *shape))


def dynamic_update_slice(
    backend: Any, run: Run, x: Examples, update: Examples, *starts: Examples, axes: Axes
) -> AnyTensor:
    if any(start.mapped for start in starts):
        indices = _window(backend, x, starts, axes, update.shape)
        return scatter(backend, backend.scatter, x, update, *indices, combine="set")
    return run(x.stacked(), update.stacked(), *[start.value for start in starts], axes=_later(axes))


def matmul(backend: Any, run: Run, a: Examples, b: Examples) -> AnyTensor:
    if not a.mapped and a.value.ndim == 2 and same(b.shape[-1], 1):  # one matrix times many vectors is one product
        return run(b.value.mT, a.value.mT).mT
    return broadcasting(backend, run, a, b)


def convolution(backend: Any, run: Run, x: Examples, weight: Examples, *, groups: int, **options: Any) -> Any:
    """Examples that share their filters are a larger batch, and those with their own are more groups."""
    if not weight.mapped:
        return _parted(run(x.merged(0), weight.value, groups=groups, **options), 0, x.size, x.shape[0])
    size = resolve(x.size)
    if not isinstance(size, int) or not size:
        return None
    result = run(x.merged(1), weight.merged(0), groups=groups * size, **options)
    return _parted(result, 1, size, result.shape[1] // size)


def attention(
    backend: Any, run: Run, q: Examples, k: Examples, v: Examples, bias: Examples, length: Examples, *, causal: bool
) -> AnyTensor:
    rank, q = _rank(q, k, v), Examples(q.stacked(), True, q.size)
    return run(*[x.aligned(rank) for x in (q, k, v, bias)], length.aligned(rank - 2), causal=causal)


def lstm(backend: Any, run: Run, drive: Examples, h: Examples, c: Examples, weight: Examples, *, reverse: bool) -> Any:
    if weight.mapped:
        return None
    return _parted(run(drive.merged(1), h.merged(0), c.merged(0), weight.value, reverse=reverse), 1, h.size, h.shape[0])
