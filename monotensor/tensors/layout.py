"""Row-major arithmetic between an index and its flat position."""

from collections.abc import Sequence

from monotensor.tensors.symbolic import Shape, Size, bounds, key, maximum, product, same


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
        stride = maximum(stride, 0)  # itself, unless only a guard keeps a size from being negative
        steps = 0 if same(stride, 0) else position // stride
        index.append(steps - outer * size)
        outer = steps
    return tuple(index)


def regroup(index: Sequence[Size], shape: Sequence[Size], other: Sequence[Size]) -> Shape:
    """The same element's index in another shape. Runs of axes that span the same elements are converted apart."""
    starts = {key(product(other[:at])): at for at in range(len(other), -1, -1)}
    result: list[Size] = []
    done = 0
    for end in range(1, len(shape) + 1):
        stop = len(other) if end == len(shape) else starts.get(key(product(shape[:end])), 0)
        if stop > len(result):
            result += unflatten(flatten(index[done:end], shape[done:end]), other[len(result) : stop])
            done = end
    return (*result, *[0] * (len(other) - len(result)))


def unbroadcast(index: Shape, shape: Shape) -> Shape:
    """Where an operand of this shape is read, for an index into a result that it is broadcast to."""
    return tuple(
        0 if bounds(size)[1] == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape, strict=True)
    )
