"""Which Fourier transforms have a kernel, and the working memory that one takes."""

from typing import NamedTuple

from monotensor.tensors.dtypes import DType
from monotensor.tensors.fourier import is_smooth
from monotensor.tensors.graph import Node
from monotensor.tensors.ops import Type
from monotensor.tensors.symbolic import Size, ceil_div, minimum, product

_SHORTEST = 32  # complex points: fewer leave most lanes empty, and one matrix product is quicker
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
        return _SHORTEST <= self.points <= _LONGEST and is_smooth(self.n) and (self.halved or not self.mirrored)

    @property
    def plane(self) -> int:
        """The room for the real or the imaginary parts of a row, and for one more."""
        return -(-self.points // 16) * 16 + _STAGGER

    @property
    def room(self) -> int:
        """Two copies of a row, between which its passes go back and forth."""
        return 4 * self.plane

    def fits_stack(self, dtype: DType) -> bool:
        return self.room * dtype.itemsize <= _LARGEST_STACK

    def together(self, rows: Size, dtype: DType) -> Size:
        """The rows in a task."""
        return max(_TASK_POINTS // self.points, 1) if self.fits_stack(dtype) else rows // _MOST_SLOTS + 1

    def tasks(self, rows: Size, dtype: DType) -> Size:
        return ceil_div(rows, self.together(rows, dtype))


def fourier_scratch(node: Node) -> tuple[Type, ...]:
    plan, slots = Transform.of(node), minimum(product(node.shape[:-1]), _MOST_SLOTS)
    return () if plan.fits_stack(node.dtype) else (Type((slots, plan.room), node.dtype),)
