"""`NdArray`: tensors as NumPy arrays."""

from collections.abc import Callable, Collection, Sequence
from contextvars import Context
from functools import partial
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from monotensor.backends.ndarray.ownership import are_private, private_copies
from monotensor.backends.ndarray.table import COMPLEX, TABLE
from monotensor.runtime.threads import check_threads, default_threads
from monotensor.tensors.backend import Spelling, TableBackend
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.graph import Graph
from monotensor.tensors.selection import get_backend
from monotensor.tensors.tensor import AnyTensor, Tensor

# NaN and infinity are results, not warnings. NumPy keeps that setting in a context variable, and entering a context
# that has it costs a tenth of what `np.errstate` does.
_QUIET = Context()
_QUIET.run(np.seterr, all="ignore")


@final
class NdArray(TableBackend):
    """The CPU backend. `threads` is how many a specialised program may use: by default, as many as the process may.

    With `tune`, `specialize` times several tilings of each product on this CPU, and keeps the quickest.
    """

    name = "ndarray"
    table = TABLE
    complex_operations = frozenset(COMPLEX.split())

    def __init__(self, threads: int | None = None, float: DTypeLike = "float32", *, tune: bool = False) -> None:
        super().__init__(float)
        self.tunes = tune
        self._threads = None if threads is None else check_threads(threads)

    @property
    def threads(self) -> int:
        """The most threads that a program uses."""
        return self._threads or default_threads()

    def call(self, function: Spelling, *natives: Any) -> Any:
        return _QUIET.copy().run(function, *natives)  # a copy, because only one thread at a time may be in a context

    def wrap(self, native: Any) -> AnyTensor:
        array = np.asarray(native)
        return Tensor(array, self, array.shape, array.dtype)

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        return self.wrap(array)

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        array: NDArray[Any] = x.native
        return array

    def duplicate(self, x: AnyTensor) -> AnyTensor:
        """DLPack may have shared its memory. Inside a transform, which follows `x` itself, nothing can write to it."""
        return self.wrap(x.native.copy("K")) if TRANSFORM.get() is None else x

    borrow = from_numpy  # a program's results never share memory with its inputs

    def reserve(self, values: list[AnyTensor], shared: Collection[int]) -> list[AnyTensor]:
        if not shared and are_private(values):
            return values
        taken = [at for at, x in enumerate(values) if at in shared or not are_private([x])]
        copies = dict(zip(taken, map(self.wrap, private_copies([values[at].native for at in taken])), strict=True))
        return [copies.get(at, x) for at, x in enumerate(values)]

    def compile(self, graph: Graph, updated: int = 0) -> Callable[[Sequence[AnyTensor]], list[AnyTensor]]:
        from monotensor.backends.ndarray.compiled import Compiled

        return Compiled(graph, updated, self)

    def metadata(self) -> dict[str, Any]:
        from monotensor.codegen.target import host_target

        target = host_target()
        features = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
        details = {"cpu": target.cpu, "driver": f"NumPy {np.__version__}", "features": features}
        return super().metadata() | details | {"threads": self.threads}

    def __reduce__(self) -> tuple[Any, ...]:
        if self is get_backend(NdArray):
            return get_backend, (NdArray,)
        return partial(NdArray, tune=self.tunes), (self._threads, self.float_dtype.name)
