"""The awkward sizes that op cases run at, and the short way to write a case."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import monotensor as mt
from monotensor.testing.operands import Case, Function, Operand, Sizes
from monotensor.testing.references import wide


def at(names: str, *values: Any) -> Sizes:
    """`at("m n", (1, 2), (3, 4))` is two sets of sizes."""
    return tuple(dict(zip(names.split(), np.atleast_1d(each).tolist(), strict=True)) for each in values)


def alike(
    name: str,
    function: Function,
    operands: Sequence[Operand],
    sizes: Sizes = ({},),
    tolerance: float = 0,
    cancels: bool = False,
) -> Case:
    """A case whose function takes the namespace first, and reads the same in NumPy."""
    reference = wide(partial(function, np)) if tolerance else partial(function, np)
    return Case(name, partial(function, mt), reference, tuple(operands), sizes, tolerance, cancels, function)


LENGTHS = at("n", 331, 0, 1, 15, 16, 17, 63, 64, 65, 4095, 4096, 4097)
GRIDS = at("m n", (7, 67), (0, 5), (5, 0), (1, 1), (17, 16), (64, 15), (65, 33), (2, 4097), (4099, 3), (3, 4096))
FILLED_GRIDS = tuple(sizes for sizes in GRIDS if all(sizes.values()))
CUBES = at("l m n", (3, 5, 19), (0, 3, 2), (2, 0, 3), (2, 3, 0), (1, 1, 1), (2, 17, 64), (17, 2, 3), (4, 65, 16))
FILLED_CUBES = tuple(sizes for sizes in CUBES if all(sizes.values()))
MN, LMN = Operand(("m", "n")), Operand(("l", "m", "n"))
