"""`einsum`, as a sequence of matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dtypes import bool_, int64
from monotensor.tensors.functions.matrices import diagonal
from monotensor.tensors.functions.operands import Operand, cast, promoted
from monotensor.tensors.functions.widening import in_float32
from monotensor.tensors.guards import require
from monotensor.tensors.plans import planned
from monotensor.tensors.symbolic import Size, product, resolve, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_USUAL_SIZE = 64  # what a run-time size counts as when the order of the products is chosen


class _Term(NamedTuple):
    tensor: AnyTensor
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> AnyTensor:
        order = [self.labels.index(label) for label in labels]
        return self.tensor if order == sorted(order) else self.tensor.permute(order)


def _labels(equation: str, text: str, rank: int | None, hidden: int = 0) -> list[str]:
    """One label for each axis. Those under an ellipsis are numbered from its end, so that they broadcast."""
    if (parts := _TERM.fullmatch(text)) is None:
        raise ShapeError(f"einsum {equation!r}: {text!r} may hold only letters and one '...'")
    before, dots, after = parts.groups()
    hidden = hidden if rank is None else rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots and rank is not None):
        raise ShapeError(f"einsum {equation!r}: {text!r} does not fit an operand of rank {rank}; label each axis")
    return [*before, *(map(str, range(-hidden, 0)) if dots else ()), *after]


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(ranks):
        raise ShapeError(f"einsum {equation!r} needs {len(texts)} operands, but got {len(ranks)}")
    inputs = [_labels(equation, text, rank) for text, rank in zip(texts, ranks, strict=True)]
    counts = Counter(label for labels in inputs for label in labels)
    letters = sorted(label for label in counts if label.isalpha())
    right = right if arrow else "..." + "".join(label for label in letters if counts[label] == 1)
    output = _labels(equation, right, None, len(counts) - len(letters))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ShapeError(f"einsum {equation!r}: each label of the result must come from an operand, and appear once")
    return inputs, output


def _sizes(equation: str, terms: Sequence[_Term]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for tensor, labels in terms:
        own: dict[str, Size] = {}
        for label, size in zip(labels, map(resolve, tensor.shape), strict=True):
            if same(sizes.setdefault(label, size), 1):
                sizes[label] = size
            fits = require(own.setdefault(label, size) == size, "einsum")
            if not fits or not (same(size, 1) or require(sizes[label] == size, "einsum")):
                shapes = " and ".join(str(term.tensor.shape) for term in terms)
                name = repr(label) if label.isalpha() else "an axis under '...'"
                raise ShapeError(f"einsum {equation!r} of shapes {shapes}: {name} must have one size")
    return sizes


def _simplified(term: _Term, sizes: dict[str, Size]) -> _Term:
    """The term with each label once, and without the axes that only broadcast."""
    tensor, labels = term
    for label in (Counter(labels) - Counter(dict.fromkeys(labels, 1))).elements():
        pair = [at for at, other in enumerate(labels) if other == label][:2]
        tensor = diagonal(tensor, 0, *pair)
        labels = [other for at, other in enumerate(labels) if at not in pair] + [label]
    idle = [at for at, label in enumerate(labels) if same(tensor.shape[at], 1) and not same(sizes[label], 1)]
    return _Term(tensor.squeeze(idle) if idle else tensor, [x for at, x in enumerate(labels) if at not in idle])


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [at for at, label in enumerate(term.labels) if label not in kept]
    return (
        _Term(cast(term.tensor.sum(axes), term.tensor.dtype), [x for x in term.labels if x in kept]) if axes else term
    )


def _contracted(a: _Term, b: _Term, kept: set[str], sizes: dict[str, Size]) -> _Term:
    a, b = _summed(a, kept.union(b.labels)), _summed(b, kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in b.labels if label not in kept]
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    left, right, labels = a.arranged(batch + rows + depth), b.arranged(batch + depth + columns), batch + rows + columns
    outer, m, k, n = ([sizes[label] for label in group] for group in (batch, rows, depth, columns))
    if not depth:
        return _Term(left.reshape(*outer, *m, *[1] * len(n)) * right.reshape(*outer, *[1] * len(m), *n), labels)
    if not rows and not columns:
        return _summed(_Term(left * right, batch + depth), kept)
    result = left.reshape(*outer, product(m), product(k)) @ right.reshape(*outer, product(k), product(n))
    return _Term(result.reshape(*outer, *m, *n), labels)


def _kept(terms: Sequence[_Term], pair: tuple[int, int], output: Sequence[str]) -> set[str]:
    """The labels that are still needed once a pair of terms has been multiplied."""
    return set(output).union(*[term.labels for at, term in enumerate(terms) if at not in pair])


def _cheapest(terms: Sequence[_Term], output: Sequence[str], sizes: dict[str, Size]) -> tuple[int, int]:
    """The pair whose product frees the most memory, and of those the least work. Outer products come last."""

    def volume(labels: Collection[str]) -> int:
        return math.prod(size if isinstance(size := sizes[label], int) else _USUAL_SIZE for label in labels)

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        a, b = (set(terms[at].labels) for at in pair)
        return not a & b, volume((a | b) & _kept(terms, pair, output)) - volume(a) - volume(b), volume(a | b)

    return min(combinations(range(len(terms)), 2), key=cost) if len(terms) > 2 else (0, 1)


@planned
@in_float32
def einsum(equation: str, *operands: Operand) -> AnyTensor:
    """Products summed over the labels that the result lacks, as in NumPy: `einsum("bij,bjk->bik", a, b)`."""
    if not isinstance(equation, str) or not operands:
        raise DTypeError("einsum takes an equation and then its operands, as in einsum('ij,jk->ik', a, b)")
    tensors = promoted(operands)
    if tensors[0].dtype == bool_:
        return cast(einsum(equation, *[cast(x, int64) for x in tensors]), bool_)
    inputs, output = _parse(equation, [x.ndim for x in tensors])
    terms = list(map(_Term, tensors, inputs))
    sizes = _sizes(equation, terms)
    terms = [_simplified(term, sizes) for term in terms]
    while len(terms) > 1:
        first, second = pair = _cheapest(terms, output, sizes)
        terms[first] = _contracted(terms[first], terms[second], _kept(terms, pair, output), sizes)
        del terms[second]
    return _summed(terms[0], output).arranged(output)
