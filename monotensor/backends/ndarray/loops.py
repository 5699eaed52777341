"""Compiles eager loops with Numba, each when it is first used, so that nothing else pays for importing Numba."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, final

from numpy.typing import NDArray

from monotensor.tensors.backend import Typed
from monotensor.tensors.dtypes import float32

Array = NDArray[Any]
Axes = tuple[int, ...]

# Fusing a product with a sum assumes nothing about NaN or infinity. Division by zero is a result, as in NumPy.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def is_single(*operands: Typed) -> bool:
    """Whether the operands are float32 and have elements, as the quick versions of composed operations need."""
    return all(x.dtype == float32 and 0 not in x.shape for x in operands)


def reads(dtype: str, rank: int = 1) -> str:
    """The Numba type of a contiguous array that may be read-only."""
    return f"Array({dtype}, {rank}, 'C', readonly=True)"


def writes(dtype: str, rank: int = 1) -> str:
    return f"Array({dtype}, {rank}, 'C')"


@final
class Loop:
    """A Python function that fills arrays, and its native form, `run`."""

    def __init__(self, function: Callable[..., None], types: tuple[str, ...]) -> None:
        self.function, self.signature = function, f"void({', '.join(types)})"

    @property
    def is_compiled(self) -> bool:
        return "run" in vars(self)

    @cached_property
    def run(self) -> Any:
        import numba

        try:
            return numba.njit(self.signature, cache=True, **_OPTIONS)(self.function)
        except Exception:  # a cache that is damaged or cannot be written costs only time
            return numba.njit(self.signature, **_OPTIONS)(self.function)


def loop(*types: str) -> Callable[[Callable[..., None]], Loop]:
    return lambda function: Loop(function, types)
