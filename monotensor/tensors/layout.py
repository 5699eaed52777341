"""Row-major arithmetic between an index and its flat position."""

from collections.abc import Sequence

from monotensor.tensors.symbolic import Shape, Size, bounds, product, same


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    position: Size = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return position


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The inverse of `flatten`, written so that flattening it again cancels every division."""
    index: list[Size] = []
    outer: Size = 0
    for axis, size in enumerate(shape):
        if same(size, 1):
            index.append(0)
            continue
        stride = product(shape[axis + 1 :])
        steps = 0 if same(stride, 0) else position // stride
        index.append(steps - outer * size)
        outer = steps
    return tuple(index)


def unbroadcast(index: Shape, shape: Shape) -> Shape:
    """Where an operand of this shape is read, for an index into a result that it is broadcast to."""
    return tuple(
        0 if bounds(size)[1] == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape, strict=True)
    )
