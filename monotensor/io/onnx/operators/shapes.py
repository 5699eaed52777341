"""Operators that make, describe and rearrange tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal

import numpy as np

import monotensor as mt
from monotensor import nn
from monotensor.io.onnx.arrays import dtype_of
from monotensor.io.onnx.registry import Ints, Operand, Raw, Sizes, operator
from monotensor.io.onnx.values import Known, UnknownValueError, elements
from monotensor.nn.padding import pad_last
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.functions.operands import as_axes, as_axis
from monotensor.tensors.functions.padding import window
from monotensor.tensors.guards import require
from monotensor.tensors.ops import broadcast_shapes
from monotensor.tensors.symbolic import Condition, Size, ceil_div, maximum, minimum, product, resolve, same
from monotensor.tensors.tensor import AnyTensor

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@operator("Constant")
def constant(
    *,
    value: Known | None = None,
    sparse_value: Known | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Known:
    given = [x for x in (value, sparse_value) if x is not None]
    given += [Known.of(np.array(x, np.float32)) for x in (value_float, value_floats) if x is not None]
    given += [Known.of(np.array(x, np.int64)) for x in (value_int, value_ints) if x is not None]
    (only,) = given
    return only


@operator("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Known | None = None) -> AnyTensor:
    return mt.zeros(shape, "float32") if value is None else mt.full(shape, value.array.item(), value.dtype)


@operator("EyeLike")
def eye_like(x: Raw, *, dtype: int | None = None, k: int = 0) -> AnyTensor:
    rows, columns = x.shape
    return mt.eye(rows, columns, k=k, dtype=x.dtype if dtype is None else dtype_of(dtype))


@operator("Range")
def arange(start: Raw, limit: Raw, delta: Raw, *, stash_type: int = 1) -> AnyTensor:
    bounds = [elements(x) for x in (start, limit, delta)]
    if unknown := [at for at, x in enumerate(bounds) if x is None]:
        raise UnknownValueError("its bounds must be known to trace it", unknown)
    first, last, step = (x.item() for x in bounds if x is not None)
    whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in (first, last, step)]
    if not any(isinstance(x, float) for x in whole):
        return mt.arange(whole[0], whole[1], int(whole[2]), start.dtype)
    steps: AnyTensor = mt.arange(max(math.ceil((last - first) / step), 0), dtype=start.dtype) * step
    return mt.add(steps, first)


@operator("Identity")
def identity(x: Raw) -> Any:
    return x


@operator("Shape")
def shape_of(x: Raw, *, start: int = 0, end: int | None = None) -> Known:
    sizes = x.shape[start:end]
    return Known.sizes(sizes, (len(sizes),))


@operator("Size")
def size_of(x: Raw) -> Known:
    return Known.sizes([product(x.shape)], ())


@operator("Reshape")
def reshape(x: AnyTensor, shape: Sizes, *, allowzero: int = 0) -> AnyTensor:
    return x.reshape([x.shape[at] if same(size, 0) and not allowzero else size for at, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: AnyTensor, *, axis: int = 1) -> AnyTensor:
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: AnyTensor, axes: Ints | None = None) -> AnyTensor:
    if axes is None:
        axes = [at for at, size in enumerate(x.shape) if same(resolve(size), 1)]
        if any(isinstance(size == 1, Condition) for size in map(resolve, x.shape)):
            raise UnknownValueError(f"it has no axes, so its rank depends on which sizes of {x.shape} are 1", [])
    return x.squeeze(axes)


@operator("Unsqueeze")
def unsqueeze(x: AnyTensor, axes: Ints) -> AnyTensor:
    shape = list(x.shape)
    for axis in sorted(as_axes("Unsqueeze", axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose")
def transpose(x: AnyTensor, *, perm: Sequence[int] | None = None) -> AnyTensor:
    return x.T if perm is None else x.permute(perm)


@operator("Expand")
def expand(x: AnyTensor, shape: Sizes) -> AnyTensor:
    return x.broadcast_to(broadcast_shapes("Expand", x.shape, tuple(shape)))


@operator("Tile")
def tile(x: AnyTensor, repeats: Sizes) -> AnyTensor:
    return x.tile(repeats)


@operator("Concat")
def concat(*parts: AnyTensor, axis: int) -> AnyTensor:
    return mt.concat(parts, axis)


def pieces(x: AnyTensor, axis: int, lengths: Sequence[Size]) -> list[AnyTensor]:
    axis = as_axis("Split", axis, x.ndim)
    if not all(require(n >= 0, "Split") for n in lengths) or not require(sum(lengths) == x.shape[axis], "Split"):
        raise ShapeError(f"cannot split axis {axis} of shape {x.shape} into parts of {list(lengths)}")
    return [window(x, axis, start, n) for start, n in zip(accumulate(lengths, initial=0), lengths, strict=False)]


@operator("Split", outputs=None)
def split(
    x: AnyTensor, split: Sizes | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[AnyTensor, ...]:
    if not split:
        count, size = num_outputs or outputs, x.shape[axis]
        longest = ceil_div(size, count)
        split = [minimum(longest, maximum(size - at * longest, 0)) for at in range(count)]
    return tuple(pieces(x, axis, split))


@operator("Pad")
def pad(
    x: AnyTensor,
    pads: Sizes,
    value: Operand = 0,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> AnyTensor:
    chosen = as_axes("Pad", axes, x.ndim)
    given = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    filler: Any = (value.reshape(()) if same(value.size, 1) else 0) if isinstance(value, mt.Tensor) else value
    if mode == "constant":
        return pad_last("Pad", x, tuple(widths), mode, filler)
    # What is cut off is gone before the rest is reflected or wrapped.
    cut = pad_last("Pad", x, tuple((minimum(a, 0), minimum(b, 0)) for a, b in widths), "constant")
    return pad_last("Pad", cut, tuple((maximum(a, 0), maximum(b, 0)) for a, b in widths), _PAD_MODES[mode])


@operator("Trilu")
def triangle(x: AnyTensor, k: Operand = 0, *, upper: int = 1) -> AnyTensor:
    diagonal = mt.arange(x.shape[-1]) - mt.arange(x.shape[-2])[:, None]
    return mt.where(diagonal >= k if upper else diagonal <= k, x, mt.zeros((), x.dtype))


@operator("DepthToSpace")
def depth_to_space(x: AnyTensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> AnyTensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).swapaxes(1, 2).flatten(1, 2)
    return nn.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: AnyTensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> AnyTensor:
    y = nn.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).swapaxes(1, 2).flatten(1, 2) if mode == "DCR" else y
