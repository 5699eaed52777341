"""Which Fourier transforms have a kernel, and the working memory that one takes."""

from typing import NamedTuple

from monotensor.tensors.dtypes import DType
from monotensor.tensors.fourier import is_smooth
from monotensor.tensors.graph import Node
from monotensor.tensors.ops import Type
from monotensor.tensors.symbolic import Size, ceil_div, minimum, product

_SHORTEST = 8  # complex numbers, or pairs of real ones: for fewer, one matrix product is quicker
_LONGEST_STACKED = 100  # up to here each lane takes a row: more would not fit the stack, and fill vectors alone
_STACKED_ROWS = 16  # the lanes of the widest vector
_LONGEST = 1 << 21  # the tables of longer ones are slow to compile
_LARGEST_STACK = 66 << 10  # bytes, which hold 4096 points in float32
_STAGGER = 48  # elements between planes, so that the same place in each falls in another cache set
_TASK_POINTS = 2048  # up to which rows share a task: enough to hide its start, few enough to share evenly
_MOST_SLOTS = 32  # tasks, if each needs room in the workspace: more could use more threads


class Transform(NamedTuple):
    """The attributes of a `fourier` node, and how many operands it has."""

    parts: int
    n: int
    sign: int
    keep: int
    mirrored: bool

    @staticmethod
    def of(node: Node) -> "Transform":
        return Transform(len(node.operands), **node.attributes)

    @property
    def halved(self) -> bool:
        """Whether one side is real, and neighbours there are taken as one complex number."""
        forward = self.parts == 1 and self.keep == self.n // 2 + 1
        return self.n % 2 == 0 and (self.keep == self.n if self.mirrored else forward)

    @property
    def points(self) -> int:
        """The length of the complex transform that the kernel runs."""
        return self.n // 2 if self.halved else self.n

    @property
    def has_kernel(self) -> bool:
        long_enough = (self.n if self.parts == 2 and not self.mirrored else self.n // 2) >= _SHORTEST
        return long_enough and self.points <= _LONGEST and is_smooth(self.n) and (self.halved or not self.mirrored)

    @property
    def stacked(self) -> int:
        """The rows that are transformed at once."""
        return _STACKED_ROWS if self.points <= _LONGEST_STACKED else 1

    @property
    def pitch(self) -> int:
        """The room for a row's points and for one more, in whole vectors."""
        return (self.points // 16 + 1) * 16

    @property
    def plane(self) -> int:
        """The room for the real or the imaginary parts of the rows."""
        return self.stacked * self.pitch + _STAGGER

    @property
    def room(self) -> int:
        """Two copies of the rows, between which the passes go back and forth."""
        return 4 * self.plane

    def fits_stack(self, dtype: DType) -> bool:
        return self.room * dtype.itemsize <= _LARGEST_STACK

    def together(self, rows: Size, dtype: DType) -> Size:
        """The rows in a task."""
        if not self.fits_stack(dtype):
            return rows // _MOST_SLOTS + 1
        return self.stacked * max(_TASK_POINTS // (self.stacked * self.points), 1)

    def tasks(self, rows: Size, dtype: DType) -> Size:
        return ceil_div(rows, self.together(rows, dtype))


def fourier_scratch(node: Node) -> tuple[Type, ...]:
    plan, slots = Transform.of(node), minimum(product(node.shape[:-1]), _MOST_SLOTS)
    return () if plan.fits_stack(node.dtype) else (Type((slots, plan.room), node.dtype),)
