"""Binary search in sorted tensors."""

from __future__ import annotations

from typing import Literal

from monotensor.runtime.errors import ShapeError
from monotensor.tensors import control
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import Float, int64, kind_of
from monotensor.tensors.functions.elementwise import minimum, where
from monotensor.tensors.functions.indexing import take_along_axis
from monotensor.tensors.functions.operands import Operand, as_tensor, filled, promoted
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.functions.sorting import sort
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, resolve
from monotensor.tensors.tensor import AnyTensor

_FEW = 16  # up to this many elements, comparing with all is quicker than gathering


def _precedes(a: AnyTensor, b: AnyTensor) -> AnyTensor:
    return (a < b) | (b.isnan() & ~a.isnan()) if kind_of(a.dtype) is Float else a < b


@planned
def searchsorted(sorted: Operand, values: Operand, side: Literal["left", "right"] = "left") -> AnyTensor:
    """Where each value would go in an ascending vector: before its equals, or on the right side after them.

    As in PyTorch, `sorted` may have leading axes; then `values` has the same ones, and each row has its own.
    """
    if side not in ("left", "right"):
        raise ShapeError(f"searchsorted's side is 'left' or 'right', not {side!r}")
    backend = backend_for((sorted, values))
    table = as_tensor(sorted, backend)
    table, wanted = promoted((table, values if isinstance(values, float) else as_tensor(values, backend)), exact=True)
    pairs = zip(table.shape[:-1], wanted.shape, strict=False)
    if table.ndim not in (1, wanted.ndim or 1) or not all(require(a == b, "searchsorted") for a, b in pairs):
        raise ShapeError(
            f"searchsorted needs a sorted vector, or rows that match the values; got {table.shape} and {wanted.shape}"
        )
    count = resolve(table.shape[-1])

    def passes(element: AnyTensor, value: AnyTensor) -> AnyTensor:
        return _precedes(element, value) if side == "left" else ~_precedes(value, element)

    if isinstance(count, int) and count <= _FEW:
        start = filled(backend, wanted.shape, 0, int64)
        return sum(
            (passes(table[..., at, None] if table.ndim > 1 else table[at], wanted) for at in range(count)), start
        )
    # With one more element in front, index n is the last of the first n, and even an empty table has one to read.
    shifted = pad_axis(table, table.ndim - 1, 1, 0)

    def advance(found: AnyTensor, step: AnyTensor | Size) -> AnyTensor:
        further = minimum(found + step, count)
        element = shifted[further] if table.ndim == 1 else take_along_axis(shifted, further)
        return where(passes(element, wanted), further, found)

    found = filled(backend, wanted.shape, 0, int64)
    if isinstance(count, int):
        for bit in reversed(range(count.bit_length())):
            found = advance(found, 1 << bit)
        return found

    def halve(carry: list[AnyTensor]) -> list[AnyTensor]:
        """The answer lies within `width` of what has been found."""
        found, width = carry
        return [advance(found, (width + 1) // 2), width // 2]

    return control.while_loop(lambda carry: [carry[1] > 0], halve, [found, filled(backend, (), count, int64)])[0]


def bucketize(x: Operand, boundaries: Operand, right: bool = False) -> AnyTensor:
    """`searchsorted`, with PyTorch's order of arguments."""
    return searchsorted(boundaries, x, "right" if right else "left")


@planned
def isin(x: Operand, choices: Operand) -> AnyTensor:
    """Whether each element equals any of the choices."""
    backend = backend_for((x, choices))
    values, table = promoted((as_tensor(x, backend), as_tensor(choices, backend)), exact=True)
    table = sort(table.reshape(table.size))
    places = searchsorted(table, values)
    return (places < table.shape[0]) & (pad_axis(table, 0, 0, 1)[places] == values)
