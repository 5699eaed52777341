"""Convolutions and transposed convolutions over 1 to 3 axes."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from monotensor.nn import init
from monotensor.nn.checks import check_choice
from monotensor.nn.layers import value_of
from monotensor.nn.padding import MODES, pad_last
from monotensor.nn.spatial import PerAxis, batched, by_channel, per_axis, with_rank
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.functions.operands import as_sizes, as_tensor, promoted
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Shape, Size
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor
from monotensor.tensors.windows import Ints, Widths

_PADDING_MODES = ("zeros", *[mode for mode in MODES if mode != "constant"])


def _widths(name: str, padding: PerAxis | str, kernel: Shape, stride: Ints, dilation: Ints) -> Widths:
    if not isinstance(padding, str):
        return tuple([(width, width) for width in per_axis(f"{name}'s padding", padding, len(stride), 0)])
    check_choice(f"{name}'s padding, if not integers,", padding, ("same", "valid"))
    if padding == "same" and max(stride) > 1:
        raise ShapeError(f"{name} with padding='same' needs a stride of 1, not {stride}; give the padding as integers")
    totals = [gap * (size - 1) * (padding == "same") for size, gap in zip(kernel, dilation, strict=True)]
    return tuple([(total // 2, total - total // 2) for total in totals])


def checked_filters(name: str, rank: int, x: AnyTensor, weight: AnyTensor) -> list[AnyTensor]:
    """The input and the weight, in one float type."""
    x, weight = promoted((x, weight), floats=True, complexes=True)
    if weight.ndim != rank + 2 or not all(require(size >= 1, name) for size in weight.shape):
        raise ShapeError(f"{name} needs a weight with {rank + 2} axes, none of them empty; got {weight.shape}")
    return [x, weight]


def _filtered(
    name: str, op: AnyOp, x: AnyTensor, weight: AnyTensor, bias: AnyTensor | None, groups: int, **geometry: Any
) -> AnyTensor:
    (groups,) = per_axis(f"{name}'s groups", groups, 1)

    def apply(batch: AnyTensor) -> AnyTensor:
        sums = run(op, batch, weight, groups=groups, **geometry)
        return sums if bias is None else sums + by_channel(f"{name}'s bias", as_tensor(bias), sums)

    return batched(name, x, weight.ndim - 2, apply)


@planned
@in_float32
def conv(
    rank: int,
    x: Tensor[B, D],
    weight: Tensor[B, Any],
    bias: Tensor[B, Any] | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor[B, D]:
    """Slide filters of shape `(out_channels, in_channels // groups, *kernel)` over `x`, without flipping them."""
    name = f"conv{rank}d"
    x, weight = checked_filters(name, rank, x, weight)
    stride, dilation = per_axis(f"{name}'s stride", stride, rank), per_axis(f"{name}'s dilation", dilation, rank)
    widths = _widths(name, padding, weight.shape[2:], stride, dilation)
    return _filtered(name, Backend.conv, x, weight, bias, groups, stride=stride, padding=widths, dilation=dilation)


@planned
@in_float32
def conv_transpose(
    rank: int,
    x: Tensor[B, D],
    weight: Tensor[B, Any],
    bias: Tensor[B, Any] | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor[B, D]:
    """The transpose of a convolution. `weight` has shape `(in_channels, out_channels // groups, *kernel)`."""
    name = f"conv_transpose{rank}d"
    x, weight = checked_filters(name, rank, x, weight)
    stride, dilation = per_axis(f"{name}'s stride", stride, rank), per_axis(f"{name}'s dilation", dilation, rank)
    cuts = per_axis(f"{name}'s padding", padding, rank, 0)
    extras = per_axis(f"{name}'s output_padding", output_padding, rank, 0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, stride, dilation, strict=True)):
        raise ShapeError(f"{name}'s output_padding {extras} must be less than its stride {stride} or its dilation")
    widths = tuple([(cut, cut - extra) for cut, extra in zip(cuts, extras, strict=True)])
    op = Backend.conv_transpose
    return _filtered(name, op, x, weight, bias, groups, stride=stride, padding=widths, dilation=dilation)


conv1d = with_rank(conv, 1)
conv2d = with_rank(conv, 2)
conv3d = with_rank(conv, 3)
conv_transpose1d = with_rank(conv_transpose, 1)
conv_transpose2d = with_rank(conv_transpose, 2)
conv_transpose3d = with_rank(conv_transpose, 3)


class Filters(Module):
    """The settings and parameters that every kind of convolution layer has."""

    rank: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        name, rank = type(self).__name__, self.rank
        if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"{name} needs positive numbers of channels that its groups divide, "
                f"but got {in_channels} in, {out_channels} out and {groups} groups"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(f"{name}'s kernel_size", kernel_size, rank)
        self.stride = per_axis(f"{name}'s stride", stride, rank)
        self.padding: Any = padding if isinstance(padding, str) else per_axis(f"{name}'s padding", padding, rank, 0)
        self.dilation = per_axis(f"{name}'s dilation", dilation, rank)
        self.groups = groups
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        bound = (second // groups * math.prod(self.kernel_size)) ** -0.5
        self.weight = init.uniform((first, second // groups, *self.kernel_size), bound)
        self.bias = init.uniform((out_channels,), bound) if bias else None


class _Conv(Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        check_choice(f"{type(self).__name__}'s padding_mode", padding_mode, _PADDING_MODES)
        self.padding_mode = padding_mode
        self._widths()

    def _widths(self) -> Widths:
        return _widths(type(self).__name__, self.padding, self.kernel_size, self.stride, self.dilation)

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = pad_last(type(self).__name__, as_tensor(x), self._widths(), self.padding_mode), 0
        weight, bias = self.weight.value, value_of(self.bias)
        return conv(self.rank, self.weight.meets(x), weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """A convolution of `(batch, channels, length)`."""

    rank = 1


class Conv2d(_Conv):
    """A convolution of `(batch, channels, height, width)`."""

    rank = 2


class Conv3d(_Conv):
    """A convolution of `(batch, channels, depth, height, width)`."""

    rank = 3


class _ConvTranspose(Filters):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        check_choice(f"{type(self).__name__}'s padding_mode", padding_mode, ("zeros",))
        self.output_padding = per_axis(f"{type(self).__name__}'s output_padding", output_padding, self.rank, 0)

    def forward(self, x: Tensor[B, D], output_size: Sequence[Size] | None = None) -> Tensor[B, D]:
        """`output_size` picks one of the sizes that a convolution with this stride maps to the size of `x`."""
        weight, bias, rank = self.weight.value, value_of(self.bias), self.rank
        extras = self.output_padding if output_size is None else [step - 1 for step in self.stride]
        result = conv_transpose(rank, x, weight, bias, self.stride, self.padding, extras, self.groups, self.dilation)
        if output_size is None:
            return result
        name, most = type(self).__name__, result.shape[-rank:]
        wanted = as_sizes(name, output_size)[-rank:]
        least = tuple([size - extra for size, extra in zip(most, extras, strict=True)])
        spans = zip(least, wanted, most, strict=False)
        if len(wanted) != rank or not all(require(a <= n, name) and require(n <= b, name) for a, n, b in spans):
            raise ShapeError(f"{name}'s output_size must be from {least} to {most} for this input, not {wanted}")
        return result[(..., *map(slice, wanted))]


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution of `(batch, channels, length)`."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution of `(batch, channels, height, width)`."""

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution of `(batch, channels, depth, height, width)`."""

    rank = 3
