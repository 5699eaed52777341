"""How a target multiplies narrow numbers: a word of the right operand against as many steps of the left.

An instruction that adds all of a word's products into one lane takes the numbers as they lie. Any other takes them
widened, so that a column has several lanes, which are added when the depth ends. Nothing saturates on the way.
"""

from __future__ import annotations

from dataclasses import dataclass

from monotensor.codegen.arithmetic import astype
from monotensor.codegen.kernels.formula import Apply, Element
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.loops.builder import Builder, Value
from monotensor.tensors.dtypes import DType, as_dtype, float32, int8, int16, uint8


@dataclass(frozen=True, eq=False)
class Dot:
    k: Builder
    left: Element
    takes: DType  # what the left operand is turned into
    terms: int  # the products that one lane of the instruction adds

    @staticmethod
    def of(k: Builder, kernel: Product) -> Dot | None:
        """None if the product is better done one number at a time."""
        target = k.target
        match kernel.left, kernel.right:
            case Apply(name="astype", parts=(Element() as left,)), Apply(name="int8_of") if left.dtype == uint8:
                if target.byte_dot:
                    return Dot(k, left, as_dtype(target.byte_dot), 4)
                return Dot(k, left, int16, 2 if target.short_dot else 1) if target.lanes(float32) > 1 else None
            case Apply(name="astype", parts=(Element() as left,)), Apply(name="bfloat16_of") if left.dtype.kind == "V":
                if target.bfloat16_dot:
                    return Dot(k, left, left.dtype, 2)
                return Dot(k, left, float32, 1) if target.lanes(float32) > 1 else None
        return None

    @property
    def steps(self) -> int:
        """Of the depth, in one word."""
        return 4 // self.left.dtype.itemsize

    @property
    def columns(self) -> int:
        """In one register of sums."""
        return self.k.target.lanes(float32) * self.terms // self.steps

    @property
    def lowers_left(self) -> bool:
        """Whether the instruction takes signed bytes, so that each of the left is 128 less."""
        return bool(self.takes == int8)

    def prepared(self, x: Value) -> Value:
        """Some of the left operand's numbers, as the instruction takes them."""
        return (
            x
            if x.dtype == self.takes
            else (x ^ 128).bitcast(int8)
            if self.lowers_left
            else astype(self.k, x, self.takes)
        )

    def spread(self, steps: Value) -> Value:
        """One word's steps of the left operand, once for each column."""
        whole = self.k.regrouped(steps, as_dtype(f"int{8 * self.steps * self.takes.itemsize}"))
        return self.k.regrouped(self.k.splat(whole, self.columns), self.takes)

    def weights(self, words: Value) -> Value:
        own = self.k.regrouped(self.k.splat(words, self.columns), int8 if self.left.dtype == uint8 else self.left.dtype)
        return own if self.terms == self.steps else astype(self.k, own, self.takes)

    def added(self, sums: Value, left: Value, weights: Value) -> Value:
        if self.terms > 1:
            return self.k.dot(sums, left, weights)
        return self.k.mul_add(left.convert(sums.dtype), weights.convert(sums.dtype), sums)

    def by_column(self, sums: Value) -> Value:
        while (lanes := sums.lanes) > self.columns:
            sums = self.k.shuffle(sums, sums, range(0, lanes, 2)) + self.k.shuffle(sums, sums, range(1, lanes, 2))
        return sums
