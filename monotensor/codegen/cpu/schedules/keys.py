"""Turns elements into signed integers in the same order, joins those with positions, and takes both back out."""

import numpy as np

from monotensor.codegen.cpu.schedules.networks import Keys
from monotensor.codegen.kernels.scratch import Ordering
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.codegen.loops.ranks import rank_of
from monotensor.tensors.dtypes import DType, bool_, int64, limits


class Coder:
    """The keys of one kernel."""

    def __init__(self, k: Builder, plan: Ordering, descending: bool) -> None:
        self.k, self.dtype, self.words, self.descending = k, plan.dtype, plan.words, descending
        self.positional = plan.name != "sort"
        self.signed: DType = np.dtype(f"i{plan.dtype.itemsize}")
        self.position_bits = 8 * (sum(word.itemsize for word in plan.words) - plan.dtype.itemsize)

    def rank(self, x: Value) -> Value:
        """An integer as wide as the element, which is less if the element comes first."""
        # `sort` must get -0 back, so there it comes just before 0. Where positions break ties, the two are equal.
        return rank_of(x, descending=self.descending, one_zero=self.positional)

    def keys(self, rank: Value, first: Value) -> Keys:
        """The keys of consecutive elements, from position `first`."""
        word = self.words[0]
        if not self.positional:
            return (rank.convert(word),)
        positions = first.convert(word) + self.k.constant(range(rank.lanes), word)
        return (rank, positions) if len(self.words) > 1 else (rank.convert(word) << self.position_bits | positions,)

    def rank_in(self, keys: Keys) -> Value:
        packed = self.positional and len(keys) == 1
        return (keys[0] >> self.position_bits if packed else keys[0]).convert(self.signed)

    def result(self, keys: Keys) -> Value:
        """The positions, or the elements if the keys have none."""
        if self.positional:
            return keys[1] if len(keys) > 1 else (keys[0] & (1 << self.position_bits) - 1).convert(int64)
        rank, (lowest, highest) = self.rank_in(keys), limits(self.signed)
        if self.dtype == bool_:
            return rank.differs(0)
        if self.dtype.kind == "f":
            rank = self.k.select(rank < 0, rank ^ highest, rank)
        return (rank ^ lowest if self.dtype.kind == "u" else rank).bitcast(self.dtype)
