"""The form of an op case, and the seeded values of its operands."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator

from monotensor.tensors.dtypes import DType

Array: TypeAlias = Any  # a tensor, or an array of NumPy or PyTorch: much of a case reads the same for all three
Namespace: TypeAlias = Any  # the module of one of them
Function: TypeAlias = Callable[..., Any]
Draw: TypeAlias = Callable[[Generator, tuple[int, ...], DType], Array]
Shape: TypeAlias = tuple[Any, ...]  # of numbers, and of names of sizes
Sizes: TypeAlias = tuple[dict[str, int], ...]

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
DTYPES = (*NUMBERS, "bool")


def ordinary(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Normal floats, integers over their whole range, or fair bools."""
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape) if dtype.kind == "f" else rng.random(shape) < 0.5


def edges(rng: Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Mostly the values at which operations change their behaviour."""
    if dtype.kind == "b":
        return ordinary(rng, shape, dtype)
    if dtype.kind == "f":
        sizes = [0, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 128, 255.5, 256, 65536, 2**31, 2**32, 2**63, 2**64, np.inf, np.nan]
        special = [sign * float(size) for size in sizes for sign in (1, -1)]
    else:
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        special = [x for x in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, high - 1, high) if x >= low]
    return np.where(rng.random(shape) < 0.7, rng.choice(np.array(special, dtype), shape), ordinary(rng, shape, dtype))


def between(low: Any, high: Any) -> Draw:
    """Uniform values. Integers leave out `high`."""
    return lambda rng, shape, dtype: (rng.uniform if dtype.kind == "f" else rng.integers)(low, high, shape)


@dataclass(frozen=True)
class Operand:
    """A name in the shape is a size of the case. A weight is known when the program is built.

    Benchmarks draw `typical` values in place of `values`, if there are any, and ordinary ones in place of edges.
    """

    shape: Shape
    dtype: str = "float32"
    values: Draw = ordinary
    weight: bool = False
    typical: Draw | None = None

    def draw(self, rng: Generator, sizes: Mapping[str, int], typical: bool) -> Array:
        values = (self.typical or (ordinary if self.values is edges else self.values)) if typical else self.values
        return np.asarray(values(rng, self.shape_at(sizes), np.dtype(self.dtype)), self.dtype, order="C")

    def shape_at(self, sizes: Mapping[str, Any]) -> Shape:
        return tuple(sizes.get(size, size) for size in self.shape)


@dataclass(frozen=True)
class Case:
    """`function` takes tensors and `reference` NumPy arrays. Each gives one result or a tuple of them.

    Each of `sizes` gives a value to every name in the operands' shapes. `tolerance` is in units of the result's
    epsilon, relative to each element; if terms may cancel, relative to the largest element, or to 1 if that is more.

    `peer` is what `benchmarks.ops` races: the plain call, which takes NumPy's or PyTorch's namespace and then that
    library's arrays. It may fail in a library that lacks the operation. `peers` helps to write one.
    """

    name: str
    function: Function
    reference: Function
    operands: tuple[Operand, ...]
    sizes: Sizes = ({},)
    tolerance: float = 0
    cancels: bool = False
    peer: Function | None = None

    def arrays(self, sizes: Mapping[str, int], typical: bool = False) -> list[Array]:
        """The same values on every call; a weight's do not depend on the sizes."""
        seed = zlib.crc32(self.name.encode())
        return [x.draw(np.random.default_rng([seed, n]), sizes, typical) for n, x in enumerate(self.operands)]

    def bind(self, weights: Sequence[Any]) -> Function:
        """The function of the operands that are not weights. `weights` has a place for every operand."""

        def function(*inputs: Array) -> Array:
            supply = iter(inputs)
            return self.function(
                *[w if x.weight else next(supply) for x, w in zip(self.operands, weights, strict=True)]
            )

        return function
