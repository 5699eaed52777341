"""Arrays that a program may overwrite: those made here, for as long as one tensor alone refers to them."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from sys import getrefcount
from types import SimpleNamespace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.memory import ALIGNMENT, HUGE_PAGE, allocate

_native, _base = attrgetter("native"), attrgetter("native.base")
_ALONE = next(map(getrefcount, map(_native, [SimpleNamespace(native=object())])))


@final
class _Part:
    """Part of a block. It is no array, so a view refers to the one array that was made of it, and counts there."""

    def __init__(self, like: NDArray[Any], block: NDArray[np.uint8], offset: int) -> None:
        self._array = np.ndarray(like.shape, like.dtype, block, offset)
        self._array[...] = like
        self.__array_interface__ = self._array.__array_interface__ | {"descr": like.dtype}  # bfloat16 has no code


def private_copies(arrays: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """Small ones share a huge page. One that outlives the others so holds no more than that."""
    sizes, first = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays], 0
    while first < len(arrays):
        ends = np.cumsum(sizes[first:])
        count = max(int(np.searchsorted(ends, HUGE_PAGE, "right")), 1)
        block = allocate(int(ends[count - 1]), "a State", whole_pages=ends[0] <= HUGE_PAGE)
        for at in range(count):
            yield np.asarray(_Part(arrays[first + at], block, int(ends[at]) - sizes[first + at]))
        first += count


def are_private(tensors: Sequence[Any]) -> bool:
    return set(map(getrefcount, map(_native, tensors))) <= {_ALONE} and set(map(type, map(_base, tensors))) <= {_Part}
