"""The operations that convolutions are lowered to, besides products. Channels are last in all of them."""

from typing import TypeAlias

from monotensor.tensors.ops import AnyOp, Op, Type
from monotensor.tensors.symbolic import Shape
from monotensor.tensors.tensor import AnyTensor

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


def _depthwise(op: AnyOp, windows: AnyTensor, weight: AnyTensor) -> Type:
    return Type(windows.shape[: weight.ndim + 1], windows.dtype)


def _to_tiles(op: AnyOp, windows: AnyTensor, *, matrix: Matrix) -> Type:
    return Type((*windows.shape[:2], len(matrix), len(matrix), *windows.shape[2:4]), windows.dtype)


def _from_tiles(op: AnyOp, tiles: AnyTensor, *, matrix: Matrix, size: Shape) -> Type:
    return Type((tiles.shape[0], *size, tiles.shape[-1]), tiles.dtype)


# windows[n, places..., c, taps...] times weight[taps..., c], summed over the taps.
DEPTHWISE = Op(_depthwise).named("depthwise")
# M d Mᵀ of each window d = windows[n, y, x, c, :, :], as result[n, y, :, :, x, c].
TO_TILES = Op(_to_tiles).named("to_tiles")
# M d Mᵀ of each d = tiles[n, y, :, :, x, c], laid side by side as an image and cut to `size`.
FROM_TILES = Op(_from_tiles).named("from_tiles")
