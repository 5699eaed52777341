"""`Dask`: tensors as Dask's lazy arrays. Their chunks are NumPy's, so NdArray can do the work on each."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, final

import numpy as np
from numpy.typing import NDArray

from monotensor.backends.array_api.backend import ArrayApi
from monotensor.backends.array_api.rules import Rule
from monotensor.backends.array_api.standard import Ints, Table
from monotensor.runtime.errors import BackendError, OptionError, ShapeError
from monotensor.tensors.backend import Backend, Spelling, Tailored, Typed
from monotensor.tensors.dispatch import TRANSFORM, setting
from monotensor.tensors.dtypes import DType, as_dtype
from monotensor.tensors.ops import OPS, AnyOp, Elementwise, Reduction
from monotensor.tensors.selection import get_backend
from monotensor.tensors.tensor import AnyTensor

Labels = list[tuple[Any, ...]]  # for each operand and then the result, a name for each axis


@dataclass(frozen=True)
class _OnChunks:
    """An operation on NumPy arrays, in a form that a worker can be sent."""

    name: str
    attributes: tuple[tuple[str, Any], ...]

    def __call__(self, *chunks: Any) -> NDArray[Any]:
        host = get_backend("ndarray")
        with setting(TRANSFORM, None):
            result = host.apply(OPS[self.name], *[host.from_numpy(chunk) for chunk in chunks], **dict(self.attributes))
        return host.to_numpy(result)


def _labels(op: AnyOp, *operands: Typed, **attributes: Any) -> Labels | None:
    """Axes with one number are cut into the same chunks. An axis that is None must be in one piece."""
    ranks = [len(x.shape) for x in operands]

    def trailing(rank: int, whole: Collection[int] = ()) -> tuple[Any, ...]:
        return tuple(None if axis in whole else axis - rank for axis in range(rank))

    if isinstance(op, Elementwise):
        return [*map(trailing, ranks), trailing(max(ranks))]
    match op.name:
        case "gather":
            rest = trailing(ranks[0])[len(ranks) - 1 :]
            places = [tuple(axis - len(rest) for axis in trailing(rank)) for rank in ranks[1:]]
            return [(None,) * len(places) + rest, *places, max(places, key=len) + rest]
        case "scatter":
            rest = trailing(ranks[0])[len(ranks) - 2 :]
            target, values = ((None,) * rank + rest for rank in (len(ranks) - 2, max(ranks[2:])))
            return [target, values[len(values) - ranks[1] :], *[(None,) * rank for rank in ranks[2:]], target]
        case "view_as_complex":
            return [(*trailing(ranks[0] - 1), None), trailing(ranks[0] - 1)]
        case "conv":
            return [(0,) + (None,) * (ranks[0] - 1), (None,) * ranks[1], (0,) + (None,) * (ranks[0] - 1)]
        case "sort" | "argsort" | "top_k" | "fourier":
            return [trailing(ranks[0], [ranks[0] - 1])] * (len(ranks) + 1)
        case "pool" | "argmax" | "argmin":
            return [trailing(ranks[0], attributes["axes"])] * 2
        case "cumulative":
            return [trailing(ranks[0], [attributes["axis"]])] * 2
    return None


@final
class Dask(ArrayApi):
    """Dask as a backend. An operation only adds to a graph, which `x.compute()` runs."""

    name = "dask"
    namespace = "array_api_compat.dask.array"
    array_class = "Array"
    is_lazy = True
    limits = (
        "Results whose size depends on data (`nonzero`, `unique`, `x[mask]`), unless `size=` is given",
        "Branches on data (`cond`, `while_loop`)",
    )

    def own_table(self) -> Table:
        def reshape(x: Any, shape: Ints) -> Any:
            try:
                return x.reshape(shape)
            except NotImplementedError:  # it only merges axes or splits them
                return x.reshape(-1).reshape(shape)

        def total(x: Any, axes: Ints) -> Any:
            """NumPy adds term by term along all axes but the last."""
            return x.sum(axes, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=True).astype(x.dtype)

        return {"reshape": reshape, "sum": total, "matmul": Tailored(self._matmul)}

    def _matmul(self, a: Any, b: Any) -> Spelling:
        """Each chunk of the result is one product, over the whole depth."""
        rank = max(len(a.shape), len(b.shape))
        left, right = (tuple(range(-len(x.shape), -2)) for x in (a, b))
        return self._by_chunks(Backend.matmul, [(*left, -2, None), (*right, None, -1), tuple(range(-rank, 0))], a, b)

    def _by_chunks(self, op: AnyOp, labels: Labels, *operands: Any, **attributes: Any) -> Spelling:
        shape, dtype = op.infer(*operands, **attributes)
        work, fresh = _OnChunks(op.name, tuple(attributes.items())), iter(range(1, 1 << 10))
        *given, result = [tuple(next(fresh) if name is None else name for name in names) for names in labels]
        new = {name: size for name, size in zip(result, shape, strict=True) if name > 0}
        meta = np.empty((0,) * len(shape), dtype)

        def run(*arrays: Any) -> Any:
            pairs = [each for pair in zip(arrays, given, strict=True) for each in pair]
            return self.library.array.blockwise(
                work, result, *pairs, token=op.name, new_axes=new, concatenate=True, meta=meta
            )

        return run

    def rule(self, op: AnyOp, *operands: Typed, **attributes: Any) -> Rule | None:
        return super().rule(op, *operands, **attributes) if isinstance(op, Reduction) else None

    def spelling(self, op: AnyOp, *operands: Any, **attributes: Any) -> Spelling | None:
        if not hasattr(Backend, op.name):
            return super().spelling(op, *operands, **attributes)
        shape, dtype = op.infer(*operands, **attributes)
        if 0 in shape:  # Dask's arithmetic on chunks fails in many ways without elements
            return lambda *arrays: self.from_numpy(np.empty(shape, dtype)).native
        if (labels := _labels(op, *operands, **attributes)) is not None:
            return self._by_chunks(op, labels, *operands, **attributes)
        return super().spelling(op, *operands, **attributes)

    def dtype_of(self, native: Any) -> DType:
        return as_dtype(native.dtype)

    def owns(self, data: object) -> bool:
        return isinstance(data, self.library.array.Array)

    def accept(self, data: Any, copy: bool = False) -> AnyTensor | None:
        if not self.owns(data):
            return None
        if math.isnan(data.size):
            raise ShapeError(f"a tensor has a known shape, not {data.shape}; call .compute_chunk_sizes() on the array")
        return self.wrap(data.copy())  # assigning to a Dask array changes its graph, and this is a copy of that

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        return self.wrap(self.library.array.from_array(array, "auto" if array.size else -1, name=False))

    def place(self, x: AnyTensor, device: Any = None, chunks: Any = None, **options: Any) -> AnyTensor:
        placed = super().place(x, device, **options)
        try:
            return placed if chunks is None else self.wrap(placed.native.rechunk(chunks))
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            raise OptionError(f"chunks={chunks!r} does not suit the shape {x.shape}: {error}") from None

    def hand_over(self, x: AnyTensor) -> AnyTensor:
        with np.errstate(all="ignore"):  # NaN and infinity are results
            return get_backend("ndarray").from_numpy(np.array(x.native.compute(), x.dtype))

    def peek(self, x: AnyTensor) -> None:
        return None

    def to_numpy(self, x: AnyTensor) -> NoReturn:
        raise BackendError("a Dask tensor has no values until it is computed; call .compute() on it first")

    def pickled(self, x: AnyTensor) -> tuple[Any, ...]:
        return partial(Dask.wrap, self), (x.native,)
