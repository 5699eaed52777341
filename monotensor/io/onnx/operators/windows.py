"""Convolution and pooling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import monotensor as mt
from monotensor.io.onnx.registry import Ints, Sizes, operator
from monotensor.nn.convolution import checked_filters
from monotensor.nn.padding import pad_last
from monotensor.nn.pooling import NOWHERE, Windows, first_place
from monotensor.nn.spatial import by_channel, per_axis
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.symbolic import Shape, Size, ceil_div, maximum, product
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.windows import Widths

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def _pairs(pads: Sequence[int], rank: int) -> Widths:
    if len(pads) not in (0, 2 * rank) or min(pads, default=0) < 0:
        raise ShapeError(f"pads must be {2 * rank} widths that are not negative, not {list(pads)}")
    return tuple(zip(pads[:rank], pads[rank:], strict=True)) or ((0, 0),) * rank


def geometry(
    sizes: Shape,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Windows:
    """The windows over spatial axes of these sizes, which follow the batch and the channels."""
    rank = len(sizes)
    given = {"kernel_shape": kernel_shape, "strides": strides or 1, "dilations": dilations or 1}
    kernel, steps, gaps = (per_axis(name, value, rank) for name, value in given.items())
    widths = []
    for n, size, step, gap, (before, after) in zip(sizes, kernel, steps, gaps, _pairs(pads, rank), strict=True):
        reach = gap * (size - 1)
        if auto_pad.startswith("SAME"):
            widths.append(_halves(maximum((ceil_div(n, step) - 1) * step + reach + 1 - n, 0), auto_pad))
        elif auto_pad == "VALID":
            widths.append((0, 0))
        else:  # rounding up is `step - 1` more padding, short of letting a window start beyond the input
            widths.append((before, min(int(after) + step - 1, reach) if ceil_mode else after))
    return Windows(tuple(range(2, 2 + rank)), kernel, steps, tuple(widths), gaps)


def _biased(y: AnyTensor, bias: AnyTensor | None) -> AnyTensor:
    return y if bias is None else y + by_channel("the bias", bias, y)


@operator("Conv")
def conv(
    x: AnyTensor,
    weight: AnyTensor,
    bias: AnyTensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: AutoPad = "NOTSET",
    **layout: Any,
) -> AnyTensor:
    x, weight = checked_filters("Conv", x.ndim - 2, x, weight)
    w = geometry(x.shape[2:], list(map(int, weight.shape[2:])), auto_pad=auto_pad, **layout)
    (groups,) = per_axis("group", group, 1)
    return _biased(
        run(Backend.conv, x, weight, stride=w.stride, padding=w.padding, dilation=w.dilation, groups=groups), bias
    )


@operator("ConvTranspose")
def conv_transpose(
    x: AnyTensor,
    weight: AnyTensor,
    bias: AnyTensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: AutoPad = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **layout: Any,
) -> AnyTensor:
    rank = x.ndim - 2
    x, weight = checked_filters("ConvTranspose", rank, x, weight)
    w = geometry(x.shape[2:], list(map(int, weight.shape[2:])), **layout)
    cuts = []
    for at, extra in enumerate(per_axis("output_padding", output_padding or 0, rank, 0)):
        n, (before, after) = x.shape[2 + at], w.padding[at]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[at - rank] if output_shape else n * w.stride[at]
            surplus = (n - 1) * w.stride[at] + w.dilation[at] * (w.sizes[at] - 1) + 1 + extra - wanted
            before = _halves(maximum(surplus, 0), auto_pad)[0]
            after = surplus - before
        cuts.append((before, after - extra))
    settings = {"stride": w.stride, "dilation": w.dilation, "groups": per_axis("group", group, 1)[0]}
    return _biased(run(Backend.conv_transpose, x, weight, padding=tuple(cuts), **settings), bias)


@operator("DeformConv")
def deform_conv(
    x: AnyTensor,
    weight: AnyTensor,
    offset: AnyTensor,
    bias: AnyTensor | None = None,
    mask: AnyTensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **layout: Any,
) -> AnyTensor:
    w = geometry(x.shape[2:], list(map(int, weight.shape[2:])), **layout)
    padded = pad_last("DeformConv", x, w.padding, "constant")
    return mt.nn.deform_conv2d(padded, offset, weight, bias, w.stride, 0, w.dilation, mask)


@operator("MaxPool", outputs=2)
def max_pool(
    x: AnyTensor, *, storage_order: int = 0, auto_pad: AutoPad = "NOTSET", outputs: int, **layout: Any
) -> tuple[AnyTensor, ...]:
    windows = geometry(x.shape[2:], auto_pad=auto_pad, **layout)
    best = windows.combined(x, "maximum")
    if outputs == 1:
        return (best,)
    places = mt.arange(x.size).reshape(x.shape)
    first = first_place(best, windows.of(x, 0), windows.of(places, NOWHERE))
    if storage_order:  # each image is numbered by columns
        by_columns = places.reshape(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
        first = by_columns.take(first)
    return best, first


def _disputed(inputs: Sequence[str], attributes: Mapping[str, Any]) -> list[str]:
    """The standard's own test divides by more taps here than ONNX Runtime does."""
    rounded_up = attributes.get("ceil_mode") and attributes.get("count_include_pad")
    dilated = max(attributes.get("dilations") or [1]) > 1
    return ["dilations, ceil_mode and count_include_pad together"] if rounded_up and dilated else []


@operator("AveragePool", refuses=_disputed)
def average_pool(
    x: AnyTensor, *, count_include_pad: int = 0, ceil_mode: int = 0, auto_pad: AutoPad = "NOTSET", **layout: Any
) -> AnyTensor:
    """What `ceil_mode` adds beyond the padding is never counted."""
    windows = geometry(x.shape[2:], auto_pad=auto_pad, ceil_mode=ceil_mode, **layout)
    stated = geometry(x.shape[2:], auto_pad=auto_pad, **layout).padding
    return windows.means(x, stated if count_include_pad else ((0, 0),) * len(stated))


@operator("LpPool")
def norm_pool(x: AnyTensor, *, p: int = 2, auto_pad: AutoPad = "NOTSET", **layout: Any) -> AnyTensor:
    return geometry(x.shape[2:], auto_pad=auto_pad, **layout).combined(x.abs() ** p, "add") ** (1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: AnyTensor) -> AnyTensor:
    return x.mean(range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: AnyTensor) -> AnyTensor:
    return x.max(range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_norm_pool(x: AnyTensor, *, p: int = 2) -> AnyTensor:
    return x.norm(p, range(2, x.ndim), keepdims=True)


@operator("MaxUnpool")
def max_unpool(x: AnyTensor, indices: AnyTensor, output_shape: Sizes | None = None, **layout: Any) -> AnyTensor:
    w = geometry(x.shape[2:], **layout)
    spans = zip(x.shape[2:], w.sizes, w.stride, w.padding, strict=True)
    shape = output_shape or (*x.shape[:2], *[(n - 1) * step + size - sum(cut) for n, size, step, cut in spans])
    return mt.zeros(product(shape), x.dtype).at[indices].set(x).reshape(shape)


@operator("Col2Im")
def columns_to_image(x: AnyTensor, image_shape: Sizes, block_shape: Ints, **layout: Any) -> AnyTensor:
    """Each element is added at the place in the image that its window and tap name. The padding is one more place."""
    windows, pixels = geometry(tuple(image_shape), block_shape, **layout), product(image_shape)
    places = windows.of(mt.arange(pixels).reshape(1, 1, *image_shape), -1).reshape(-1, math.prod(block_shape)).T
    columns = x.unflatten(1, (-1, places.shape[0]))
    sums = mt.zeros((*columns.shape[:2], pixels + 1), x.dtype).at[:, :, places].add(columns)
    return sums[..., :pixels].unflatten(2, image_shape)
