"""Arrays that a program may overwrite: those made here, for as long as one tensor alone refers to them."""

from sys import getrefcount
from types import SimpleNamespace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.memory import allocate


@final
class _Block:
    """Aligned memory. It is no array, so a view refers to the one array that was made of it, and counts there."""

    def __init__(self, like: NDArray[Any]) -> None:
        self._bytes = allocate(like.nbytes, "a State", many=True)
        self.__array_interface__ = np.ndarray(like.shape, like.dtype, self._bytes).__array_interface__


def private_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = np.asarray(_Block(array))
    copy[...] = array
    return copy


def _holders(x: Any) -> int:
    return getrefcount(x.native)


_ALONE = _holders(SimpleNamespace(native=object()))


def is_private(x: Any) -> bool:
    return type(x.native.base) is _Block and _holders(x) == _ALONE
