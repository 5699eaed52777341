"""The tape: the steps that a differentiated function took, and the walk back along them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias, final

from monotensor.runtime.errors import NaNError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import backend_for, setting
from monotensor.tensors.functions.creation import zeros_like
from monotensor.tensors.gradients import padded_along
from monotensor.tensors.nans import WATCHED, has_nan
from monotensor.tensors.ops import Gradients, Piece
from monotensor.tensors.symbolic import Shape, bounds, resolve, same
from monotensor.tensors.tensor import AnyTensor

Cotangents: TypeAlias = list[AnyTensor | None]  # None is zero
Backward: TypeAlias = Callable[[Cotangents], Gradients]


@final
class Slot:
    """The identity of a value that has a gradient. It does not keep the value alive."""

    __slots__ = ("shape",)

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


@final
@dataclass(eq=False, slots=True)
class Tracked:
    """What a tensor of `Autodiff` holds."""

    slot: Slot
    value: AnyTensor


class Step(NamedTuple):
    operands: Sequence[Slot | None]
    results: Sequence[Slot | None]
    backward: Backward
    origin: tuple[str, str] | None = None  # under `debug_nans`, the operation and the user's line


def or_zeros(gradients: Cotangents, values: Iterable[AnyTensor]) -> list[AnyTensor]:
    return [zeros_like(x) if g is None else g for g, x in zip(gradients, values, strict=True)]


def _summed_to(g: AnyTensor, shape: Shape) -> AnyTensor:
    """The gradient of an operand of this shape, from that of its broadcast."""
    if g.shape is shape or same(g.shape, shape):
        return g
    extra = g.ndim - len(shape)
    pairs = enumerate(zip(map(resolve, shape), map(resolve, g.shape[extra:]), strict=True), extra)
    stretched = [axis for axis, (size, full) in pairs if bounds(size)[1] == 1 and not same(size, full)]
    total = g.sum((*range(extra), *stretched), keepdims=True)
    total = total.reshape(total.shape[extra:])
    # A run-time size that stretches is 0 or 1.
    return total if same(total.shape, shape) else total.broadcast_to(shape)


def _placed(backend: Backend, piece: Piece, shape: Shape) -> AnyTensor:
    if same(piece.values.shape, shape):
        return piece.values
    sizes = zip(piece.corner, piece.values.shape, shape, strict=True)
    return backend.pad(piece.values, widths=tuple((at, whole - at - n) for at, n, whole in sizes), value=0)


def _joined(backend: Backend, pieces: list[Piece], shape: Shape) -> Iterable[AnyTensor]:
    """Slices that lie one after another along an axis, as the parts of a split do, are joined instead of added."""
    rows: dict[int, list[Piece]] = {}
    for piece in pieces:
        cut = [axis for axis, size in enumerate(shape) if not same(size, piece.values.shape[axis])]
        if len(cut) == 1 and all(isinstance(n, int) for n in (piece.corner[cut[0]], piece.values.shape[cut[0]])):
            rows.setdefault(cut[0], []).append(piece)
        else:
            yield _placed(backend, piece, shape)
    for axis, row in rows.items():
        while row:
            parts, overlapping, end = [], [], 0
            for piece in sorted(row, key=lambda piece: int(piece.corner[axis])):
                if (start := int(piece.corner[axis])) < end:
                    overlapping.append(piece)
                else:
                    parts.append(padded_along(backend, piece.values, axis, start - end, 0))
                    end = start + int(piece.values.shape[axis])
            whole = backend.concat(*parts, axis=axis) if parts[1:] else parts[0]
            yield padded_along(backend, whole, axis, 0, shape[axis] - end)
            row = overlapping


@final
class Totals:
    """The gradients that have reached each slot so far."""

    def __init__(self) -> None:
        self._sums: dict[Slot, AnyTensor] = {}
        self._pieces: dict[Slot, list[Piece]] = {}

    def add(self, slots: Iterable[Slot | None], gradients: Gradients) -> None:
        for slot, g in zip(slots, gradients, strict=False):
            if slot is None or g is None:
                continue
            if isinstance(g, Piece):
                self._pieces.setdefault(slot, []).append(g)
                continue
            part = _summed_to(g() if callable(g) else g, slot.shape)
            self._sums[slot] = self._sums[slot] + part if slot in self._sums else part

    def take(self, slot: Slot | None) -> AnyTensor | None:
        if slot is None:
            return None
        if pieces := self._pieces.pop(slot, None):
            self.add([slot], [reduce(add, _joined(backend_for([pieces[0].values]), pieces, slot.shape))])
        return self._sums.pop(slot, None)

    def take_as_is(self, slot: Slot) -> AnyTensor | Piece | None:
        pieces = self._pieces.get(slot, ())
        return pieces[0] if len(pieces) == 1 and slot not in self._sums else self.take(slot)

    def _add_checked(self, step: Step, arrived: Cotangents, name: str, location: str) -> None:
        with setting(WATCHED, name):
            self.add(step.operands, step.backward(arrived))
        if has_nan([self._sums.get(slot) for slot in step.operands if slot]):
            raise NaNError(f"the gradient of {name} produced NaN", location)

    def pull_back(self, steps: list[Step], results: Sequence[Slot | None], seeds: Cotangents) -> None:
        """Go back from the gradients of the results. Each step is dropped from the list once it is taken."""
        self.add(results, seeds)
        while steps:
            step = steps.pop()
            arrived = [self.take(slot) for slot in step.results]
            if all(g is None for g in arrived):
                continue
            if step.origin:
                self._add_checked(step, arrived, *step.origin)
            else:
                self.add(step.operands, step.backward(arrived))


def pull_back(steps: list[Step], results: Sequence[Slot | None], seeds: Cotangents, inputs: list[Slot]) -> Cotangents:
    """The gradients of the inputs, from those of the results."""
    totals = Totals()
    totals.pull_back(steps, results, seeds)
    return [totals.take(slot) for slot in inputs]
