"""Padding under PyTorch's names, with its widths from the last axis backward."""

from collections.abc import Sequence
from typing import ClassVar

from monotensor.nn.checks import check_choice
from monotensor.nn.spatial import PerAxis, on_axis
from monotensor.runtime.errors import ShapeError
from monotensor.tensors.functions.operands import as_sizes, as_tensor
from monotensor.tensors.functions.padding import Mode
from monotensor.tensors.functions.padding import pad as pad_by_axis
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.symbolic import Size, at_most, maximum
from monotensor.tensors.tensor import AnyTensor, B, D, K, Tensor
from monotensor.tensors.windows import Widths

MODES: dict[str, Mode] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad_last(name: str, x: AnyTensor, widths: Widths, mode: str, value: float = 0) -> AnyTensor:
    """Pad the last axes, in their order. A negative width cuts elements off."""
    if len(widths) > x.ndim:
        raise ShapeError(f"{name} pads {len(widths)} axes, but the input has shape {x.shape}")
    first, shape = x.ndim - len(widths), x.shape
    grown = [(maximum(before, 0), maximum(after, 0)) for before, after in ((0, 0),) * first + widths]
    x = pad_by_axis(x, grown, MODES[mode], value)
    for axis, (before, after) in enumerate(widths, first):
        if not require(before + shape[axis] + after >= 0, name):
            raise ShapeError(
                f"{name} cuts more than there is of axis {axis} of shape {shape} with widths {widths}; cut less"
            )
        if not (at_most(0, before) and at_most(0, after)):
            x = x[on_axis(axis, slice(maximum(-before, 0), x.shape[axis] - maximum(-after, 0)))]
    return x


def pad(x: Tensor[B, D, K], pad: Sequence[Size], mode: str = "constant", value: float | None = None) -> Tensor[B, D, K]:
    """Pad by `(left, right, top, bottom, ...)`: a pair for the last axis, then for the one before it."""
    check_choice("pad's mode", mode, MODES)
    sizes = as_sizes("pad", pad)
    if len(sizes) % 2:
        raise ShapeError(f"pad needs two widths for each axis, from the last axis backward, but got {pad}")
    if value and mode != "constant":
        raise ShapeError(f"pad takes a value only in the mode 'constant', not in {mode!r}")
    return pad_last("pad", as_tensor(x), tuple(zip(sizes[-2::-2], sizes[::-2], strict=True)), mode, value or 0)


class _Pad(Module):
    rank: ClassVar[int]
    mode: ClassVar[str] = "constant"
    value: float = 0

    def __init__(self, padding: PerAxis) -> None:
        widths = as_sizes(type(self).__name__, padding)
        if len(widths) not in (1, 2 * self.rank):
            raise ShapeError(f"{type(self).__name__} needs one width or {2 * self.rank}, not {padding}")
        self.padding = widths * (2 * self.rank // len(widths))

    def forward(self, x: Tensor[B, D]) -> Tensor[B, D]:
        return pad(x, self.padding, self.mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: PerAxis, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads the last axis with zeros."""

    rank = 1


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros."""

    rank = 2


class ZeroPad3d(_Pad):
    """Pads the last three axes with zeros."""

    rank = 3


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with one value."""

    rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with one value."""

    rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with one value."""

    rank = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis with a mirror image, which leaves out the edge."""

    rank, mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with a mirror image, which leaves out the edge."""

    rank, mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes with a mirror image, which leaves out the edge."""

    rank, mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis with copies of the edge."""

    rank, mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes with copies of the edge."""

    rank, mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes with copies of the edge."""

    rank, mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis with the elements from the other end."""

    rank, mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes with the elements from the other end."""

    rank, mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes with the elements from the other end."""

    rank, mode = 3, "circular"
