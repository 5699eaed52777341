"""Sizes as formulas in JSON, which the runtime works out once for each shape."""

from collections.abc import Iterator

from monotensor.runtime.gpu.format import Formula
from monotensor.tensors.symbolic import Dim, Extreme, Floor, Polynomial, Size, Variable, product, terms, variables


def formula(size: Size) -> Formula:
    match size:
        case Polynomial(parts):
            return ["+", *[["*", coefficient, *map(formula, atoms)] for atoms, coefficient in parts]]
        case Floor(left, right):
            return ["//", formula(left), formula(right)]
        case Extreme(which, left, right):
            return [which, formula(left), formula(right)]
        case Variable():
            return size.key
    assert isinstance(size, int)
    return size


def dividends(size: Size) -> Iterator[Size]:
    """A bound on each number that is divided on the way to an offset. A sum may wrap round, but these must not."""
    for atom in (atom for atoms, _ in terms(size) for atom in atoms):
        if isinstance(atom, Floor | Extreme):
            yield from (*dividends(atom.left), *dividends(atom.right), _largest(atom.left))


def _largest(size: Size) -> Size:
    if all(isinstance(variable, Dim) for variable in variables(size)):
        return size
    match size:
        case Variable():
            return _largest(size.last)
        case Floor(left, right):
            return _largest(left) // right if all(isinstance(x, Dim) for x in variables(right)) else _largest(left)
        case Extreme(_, left, right):
            return _largest(left) + _largest(right)
    return sum(product(map(_largest, atoms)) * coefficient for atoms, coefficient in terms(size) if coefficient > 0)
