"""The op cases of sliding windows: convolutions and pools, against loops over the taps in NumPy."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.random import Generator

import monotensor as mt
from monotensor import nn
from monotensor.tensors.dtypes import DType
from monotensor.testing.operands import (
    Array,
    Case,
    Draw,
    Function,
    Namespace,
    Operand,
    Shape,
    Sizes,
    between,
    edges,
    ordinary,
)
from monotensor.testing.references import wide

DIRECT, WINOGRAD = 32, 800  # in units of epsilon; the second is within 1e-4


def _each(value: Any, rank: int) -> list[int]:
    return [int(each) for each in np.broadcast_to(value, rank)]


def _taps(kernel: Shape, counts: Iterable[int], stride: Any, dilation: Any) -> Iterator[tuple[Any, Any]]:
    """Each place in a window, with the slices that pick it from every window."""
    for tap in np.ndindex(*kernel):
        spans = zip(tap, counts, stride, dilation, strict=True)
        yield tap, (..., *[slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, n, step, gap in spans])


def _biased(y: Array, bias: Array) -> Array:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv(
    x: Array, weight: Array, bias: Array = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Array:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation = (_each(value, rank) for value in (stride, padding, dilation))
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
    counts = (np.array(x.shape[2:]) - (np.array(kernel) - 1) * dilation - 1) // stride + 1
    x = x.reshape(len(x), groups, weight.shape[1], *x.shape[2:])
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    taps = _taps(kernel, counts, stride, dilation)
    y: Array = sum(np.einsum("ngi...,goi->ngo...", x[picked], filters[(..., *tap)]) for tap, picked in taps)
    return _biased(y.reshape(len(x), len(weight), *counts), bias)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    rank, kernel, counts = x.ndim - 2, weight.shape[2:], x.shape[2:]
    stride, padding, dilation = (_each(value, rank) for value in (stride, padding, dilation))
    sizes = (np.array(counts) - 1) * stride + (np.array(kernel) - 1) * dilation + 1 + output_padding
    y: Array = np.zeros((len(x), groups, weight.shape[1], *sizes))
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    x = x.reshape(len(x), *filters.shape[:2], *counts)
    for tap, picked in _taps(kernel, counts, stride, dilation):
        y[picked] += np.einsum("ngi...,gio->ngo...", x, filters[(..., *tap)])
    inside = [slice(cut, size - cut) for cut, size in zip(padding, sizes, strict=True)]
    return _biased(y.reshape(len(x), groups * weight.shape[1], *sizes)[(..., *inside)], bias)


def _reduced(x: Array, reduce: Function, windows: Any) -> Array:
    """`windows` holds, for each spatial axis, the places of each window."""
    for axis, groups in enumerate(windows, 2):
        x = np.stack([reduce(x.take(places, axis), axis, len(whole)) for places, whole in groups], axis)
    return x


def pool(
    reduce: Function,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    rank, windows = x.ndim - 2, []
    geometry = (_each(value, rank) for value in (kernel_size, stride or kernel_size, padding, dilation))
    for n, size, step, pad, gap in zip(x.shape[2:], *geometry, strict=True):
        last = n + pad - gap * (size - 1) - 1
        starts = range(-pad, min(last + step, n) if ceil_mode else last + 1, step)
        spans = [start + gap * np.arange(size) for start in starts]
        windows.append([(span[(span >= 0) & (span < n)], span[span < n + pad]) for span in spans])
    return _reduced(x, reduce, windows)


def max_pool(x: Array, *window: Any, **options: Any) -> Array:
    return pool(lambda part, axis, count: part.max(axis), x, *window, **options)


def avg_pool(x: Array, *window: Any, count_include_pad: bool = True, **options: Any) -> Array:
    def mean(part: Array, axis: Any, count: int) -> Array:
        return part.sum(axis) / (count if count_include_pad else part.shape[axis])

    return pool(mean, x, *window, **options)


def adaptive(reduce: Function, x: Array, output_size: Any) -> Array:
    pairs = zip(x.shape[2:], _each(output_size, x.ndim - 2), strict=True)
    spans = [[np.arange(i * n // count, -(-(i + 1) * n // count)) for i in range(count)] for n, count in pairs]
    return _reduced(x, lambda part, axis, count: reduce(part, axis), [[(a, a) for a in row] for row in spans])


def batch_norm(x: Array, mean: Array, var: Array, weight: Array, bias: Array) -> Array:
    mean, var, weight, bias = (value[:, None, None] for value in (mean, var, weight, bias))
    return (x - mean) / np.sqrt(var + 1e-5) * weight + bias


_BY_RANK = {
    "conv": conv,
    "conv_transpose": conv_transpose,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "adaptive_avg_pool": partial(adaptive, np.mean),
    "adaptive_max_pool": partial(adaptive, np.max),
}
REFERENCE = SimpleNamespace(
    **{f"{name}{rank}d": function for name, function in _BY_RANK.items() for rank in (1, 2, 3)},
    batch_norm=batch_norm,
    relu=partial(np.maximum, 0),
)


def _case(name: str, function: Function, operands: Sequence[Operand], sizes: Sizes, tolerance: float = DIRECT) -> Case:
    """`function` takes a namespace of layers' functions and one of tensor functions, and then the operands."""
    reference = partial(function, REFERENCE, np)
    return Case(
        name,
        partial(function, nn, mt),
        wide(reference) if tolerance else reference,
        tuple(operands),
        sizes,
        tolerance,
        cancels=bool(tolerance),
        peer=lambda xp, *arrays: function(xp.nn.functional, xp, *arrays),
    )


def _calling(name: str, **options: Any) -> Function:
    return lambda f, xp, *operands: getattr(f, name)(*operands, **options)


def _sizes(*values: Iterable[int]) -> Sizes:
    return tuple(dict(zip("bhwd", each, strict=False)) for each in values)


def _images(channels: int, rank: int = 2, dtype: str = "float32", values: Draw = ordinary) -> Operand:
    return Operand(("b", channels, *"hwd"[:rank]), dtype, values)


def _weight(*shape: int, dtype: str = "float32", known: bool = True) -> Operand:
    """Scaled so that results stay near 1."""
    bound = (3 / np.prod(shape[1:])) ** 0.5
    return Operand(shape, dtype, between(-bound, bound), weight=known)


ANY_IMAGE = _sizes((2, 13, 11), (0, 5, 4), (1, 1, 1), (3, 2, 37), (1, 29, 3))
LARGER = _sizes((2, 13, 11), (0, 8, 9), (1, 7, 7), (3, 7, 37))
LINES = _sizes((2, 211), (0, 70), (1, 67), (3, 1031))
VOLUMES = _sizes((2, 5, 7, 6), (0, 3, 3, 3), (1, 3, 3, 3), (1, 4, 3, 19))


def _convolution(
    name: str,
    inputs: int,
    outputs: int,
    kernel: Shape,
    sizes: Sizes,
    tolerance: float = DIRECT,
    dtype: str = "float32",
    known: bool = True,
    **options: Any,
) -> Case:
    rank, groups, transposed = len(kernel), options.get("groups", 1), name.startswith("transposed")
    first, second = (inputs, outputs) if transposed else (outputs, inputs)
    weight = _weight(first, second // groups, *kernel, dtype=dtype, known=known)
    operands = _images(inputs, rank, dtype), weight, _weight(outputs, dtype=dtype, known=known)
    return _case(name, _calling(f"conv{'_transpose' * transposed}{rank}d", **options), operands, sizes, tolerance)


def residual(f: Namespace, xp: Namespace, x: Array, first: Array, second: Array, third: Array) -> Array:
    y = f.relu(f.conv2d(x, first, padding=1))
    return f.relu(f.conv2d(f.relu(f.conv2d(y, second, padding=1)), third, padding=1) + y)


def branches(f: Namespace, xp: Namespace, x: Array, narrow: Array, broad: Array, mix: Array) -> Array:
    parts = [f.conv2d(x, narrow), f.relu(f.conv2d(x, broad, padding=2)), f.max_pool2d(x, 3, 1, 1)]
    return f.conv2d(xp.concat(parts, axis=1), mix, stride=2, padding=1)


def normed(
    f: Namespace,
    xp: Namespace,
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    var: Array,
    scale: Array,
    shift: Array,
    groups: int = 1,
) -> Array:
    return f.relu(f.batch_norm(f.conv2d(x, weight, bias, stride=2, padding=1, groups=groups), mean, var, scale, shift))


def pooled(f: Namespace, xp: Namespace, x: Array, first: Array, second: Array) -> Array:
    y = f.max_pool2d(f.relu(f.conv2d(x, first)), 2)
    return f.adaptive_avg_pool2d(f.conv2d(y, second), 1), y


def convolutions() -> Iterator[Case]:
    case = _convolution
    yield case("direct", 19, 37, (3, 3), ANY_IMAGE, stride=2, padding=1)
    yield case("first layer", 3, 67, (7, 7), ANY_IMAGE, stride=2, padding=3)
    yield case("one channel", 1, 16, (3, 3), ANY_IMAGE, WINOGRAD, padding=1)
    yield case("unpadded", 5, 1, (3, 2), LARGER, dilation=(2, 3), stride=(1, 2))
    yield case("pointwise", 67, 17, (1, 1), ANY_IMAGE)
    yield case("pointwise with a stride", 16, 130, (1, 1), ANY_IMAGE, stride=2)
    yield case("patches", 3, 20, (4, 4), LARGER, stride=4)
    yield case("grouped", 15, 21, (3, 3), ANY_IMAGE, WINOGRAD, padding=1, groups=3)
    yield case("depthwise, few channels", 3, 3, (3, 3), ANY_IMAGE, padding=1, groups=3)
    yield case("depthwise", 67, 67, (3, 3), ANY_IMAGE, padding=1, groups=67)
    yield case("depthwise with a stride", 24, 24, (5, 5), ANY_IMAGE, stride=2, padding=4, dilation=2, groups=24)
    yield case("depthwise with a multiplier", 5, 15, (3, 2), LARGER, groups=5)
    yield case("long depthwise filter", 19, 19, (31,), LINES, padding=15, groups=19)
    yield case("long filter of one channel", 1, 1, (67,), LINES)
    yield case("line", 7, 33, (5,), LINES, stride=3, dilation=4, padding=2)
    yield case("volume", 5, 18, (3, 2, 3), VOLUMES, stride=(1, 2, 1), padding=(1, 0, 2))
    yield case("winograd 4", 35, 50, (3, 3), _sizes((1, 30, 27), *[x.values() for x in ANY_IMAGE]), WINOGRAD, padding=1)
    yield case("winograd 2", 150, 131, (3, 3), _sizes((1, 5, 6), (3, 1, 2)), WINOGRAD, padding=1)
    yield case("winograd, unpadded", 32, 32, (3, 3), _sizes((2, 21, 16), (0, 4, 4), (1, 3, 3)), WINOGRAD)
    yield case("run-time weights", 19, 37, (3, 3), ANY_IMAGE, WINOGRAD, known=False, padding=1)
    yield case("run-time depthwise weights", 19, 19, (3, 3), ANY_IMAGE, known=False, padding=1, groups=19)
    yield case("float64", 18, 21, (3, 3), ANY_IMAGE, dtype="float64", padding=1)
    yield case("float64 depthwise", 11, 11, (3, 3), ANY_IMAGE, dtype="float64", padding=1, groups=11)
    yield case("transposed", 19, 7, (2, 2), ANY_IMAGE, stride=2)
    yield case("transposed, overlapping", 6, 4, (3, 5), ANY_IMAGE, stride=2, padding=1, output_padding=1, groups=2)
    yield case("transposed line", 9, 9, (4,), LINES, stride=3, dilation=2, padding=5, groups=9)

    block = _images(5), _weight(32, 5, 3, 3), _weight(24, 32, 3, 3), _weight(32, 24, 3, 3)
    yield _case("residual block", residual, block, ANY_IMAGE, WINOGRAD)
    mixed = _images(6), _weight(5, 6, 1, 1), _weight(17, 6, 5, 5), _weight(9, 28, 3, 3)
    yield _case("concat", branches, mixed, ANY_IMAGE)
    vector, variance = _weight(18), Operand((18,), values=between(0.5, 2), weight=True)
    for name, groups in (("batch norm", 1), ("depthwise batch norm", 18)):
        operands = _images(18), _weight(18, 18 // groups, 3, 3), vector, vector, variance, vector, vector
        yield _case(name, partial(normed, groups=groups), operands, ANY_IMAGE)
    yield _case("pooled", pooled, (_images(2), _weight(17, 2, 2, 2), _weight(4, 17, 2, 2)), LARGER)


def pools() -> Iterator[Case]:
    def largest(name: str, rank: int, sizes: Sizes, dtype: str = "float32", **options: Any) -> Case:
        return _case(name, _calling(f"max_pool{rank}d", **options), [_images(5, rank, dtype, _rare)], sizes, 0)

    def mean(name: str, rank: int, sizes: Sizes, dtype: str = "float32", **options: Any) -> Case:
        return _case(name, _calling(f"avg_pool{rank}d", **options), [_images(5, rank, dtype)], sizes, 8)

    yield largest("max", 2, LARGER, kernel_size=2)
    yield largest("max, padded", 2, ANY_IMAGE, kernel_size=3, stride=2, padding=1)
    yield largest("max, rounded up", 2, LARGER, kernel_size=(2, 3), stride=3, padding=1, dilation=2, ceil_mode=True)
    yield largest("max, large window", 2, ANY_IMAGE, kernel_size=7, stride=1, padding=3)
    yield largest("max of int8", 1, LINES, "int8", kernel_size=5, stride=2, padding=2)
    yield largest("max of a volume", 3, VOLUMES, "float64", kernel_size=2, stride=(1, 2, 3), padding=1)
    yield mean("mean", 2, LARGER, kernel_size=(2, 3))
    yield mean("mean, rounded up", 2, ANY_IMAGE, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    yield mean("mean without the padding", 2, ANY_IMAGE, kernel_size=3, stride=1, padding=1, count_include_pad=False)
    yield mean("mean, large window", 1, LINES, "float64", kernel_size=41, stride=7, padding=9)
    for size in (1, (3, 5)):
        yield _case(
            f"adaptive mean {size}", _calling("adaptive_avg_pool2d", output_size=size), [_images(5)], ANY_IMAGE, 8
        )
        operands = [_images(5, values=_rare)]
        yield _case(f"adaptive max {size}", _calling("adaptive_max_pool2d", output_size=size), operands, ANY_IMAGE, 0)


def _rare(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """A few NaNs and infinities, so that most windows have none."""
    return np.where(rng.random(shape) < 0.1, edges(rng, shape, dtype), ordinary(rng, shape, dtype))
