"""Turns elements into signed integers in the same order, which is how they are sorted."""

import numpy as np

from monotensor.codegen.loops.builder import Value
from monotensor.tensors.dtypes import bool_, limits


def rank_of(x: Value, *, descending: bool, one_zero: bool) -> Value:
    """As wide as the element, and less if it comes first. Floats are taken as bits, so subnormals stay in order."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    lowest, highest = limits(signed)
    rank = x.convert(signed) if x.dtype == bool_ else x.bitcast(signed)
    if x.dtype.kind == "u":
        rank ^= lowest
    elif x.dtype.kind == "f":
        size, infinity = rank & highest, int(np.array(np.inf, x.dtype).view(signed))
        rank = x.k.select(rank < 0, -size if one_zero else rank ^ highest, rank)
        rank = x.k.select(size > infinity, highest, rank)
    return ~rank if descending else rank
