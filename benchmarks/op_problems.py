"""Turns an op case into a problem of a chosen size, and into the calls that solve it here and in each peer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import array_api_compat.torch as standard_torch
import numpy as np
import torch

import monotensor as mt
from benchmarks.timing import Contender
from monotensor.testing.operands import Case

OURS = "monotensor"
_MOST_WORK = 30  # for each element: caps the product of the sizes, which is what a contraction or attention costs
_PROBE = 12  # a case is run at this size and at twice it, to see how its results grow


@dataclass(frozen=True)
class Library:
    """A peer. The first of its namespaces that gives the right result is timed."""

    namespaces: tuple[Any, ...]
    array: Callable[[np.ndarray], Any]
    copy: Callable[[Any], Any]


LIBRARIES = {
    "NumPy": Library((np,), lambda x: x, partial(np.array, order="C")),
    # The array API's wrappers cost time, so they serve only where PyTorch spells a call in its own way.
    "PyTorch": Library(
        (torch, standard_torch), torch.from_numpy, partial(torch.clone, memory_format=torch.contiguous_format)
    ),
}


def _results(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def sizes_for(case: Case, elements: int) -> dict[str, int]:
    """One value for all of a case's named sizes, at which its largest operand or result has about so many elements."""

    def counts(size: int) -> list[int]:
        arrays = case.arrays(dict.fromkeys(case.sizes[0], size), typical=True)
        return [x.size for x in (*arrays, *_results(case.function(*map(mt.tensor, arrays))))]

    # No size goes below those that the case has, which leave room for its windows.
    least = {name: min(each[name] for each in case.sizes if each[name]) for name in case.sizes[0]}
    probe = max([_PROBE, *least.values()])
    fitting = [
        2 * probe * (elements / large) ** (1 / max(round(math.log2(large / small)), 1))
        for small, large in zip(counts(probe), counts(2 * probe), strict=True)
        if 0 < small < large
    ]
    fitting.append((_MOST_WORK * elements) ** (1 / max(len(least), 1)))
    return {name: max(round(min(fitting)), size) for name, size in least.items()}


def contenders(case: Case, sizes: dict[str, int], threads: int) -> dict[str, Contender]:
    """The specialised case, and each peer that has the operation and agrees on its result."""
    arrays = case.arrays(sizes, typical=True)
    inputs = tuple(array for array, x in zip(arrays, case.operands, strict=True) if not x.weight)
    specs = [mt.Spec(x.shape, x.dtype) for x in inputs]
    program = mt.specialize(case.bind(list(map(mt.tensor, arrays))), *specs, backend=mt.NdArray(threads=threads))
    ours = _results(program(*inputs))
    peers = {name: _peer(case, library, arrays, ours) for name, library in LIBRARIES.items()}
    return {OURS: Contender(program, inputs)} | {name: peer for name, peer in peers.items() if peer is not None}


def _peer(case: Case, library: Library, arrays: list[np.ndarray], ours: tuple[np.ndarray, ...]) -> Contender | None:
    inputs = tuple(map(library.array, arrays))
    for namespace in library.namespaces:
        function = partial(case.peer, namespace)
        try:
            results = [np.asarray(x) for x in _results(function(*inputs))]
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            continue  # the library lacks the operation, or lacks it for this dtype
        parts = [part for x in results for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
        if len(parts) == len(ours) and all(map(_agree, ours, parts)):
            lazy = [any(np.may_share_memory(x, given) for given in arrays) or _repeats(x) for x in results]
            return Contender(partial(_materialised, function, library.copy, lazy) if any(lazy) else function, inputs)
    return None


def _repeats(x: np.ndarray) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(x.strides, x.shape, strict=True))


def _materialised(function: Callable[..., Any], copy: Callable[[Any], Any], lazy: list[bool], *inputs: Any) -> Any:
    result = function(*inputs)
    if not isinstance(result, tuple | list):
        return copy(result)
    return [copy(x) if is_view else x for x, is_view in zip(result, lazy, strict=True)]


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """The tolerance is loose, since the peers' long float sums drift. The tests hold ours to a tight one."""
    if ours.shape != theirs.shape:
        return False
    if ours.dtype.kind != "f":
        return np.array_equal(ours, theirs.astype(ours.dtype))
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=1)
    return np.allclose(ours, theirs, rtol=0, atol=1e-3 * scale, equal_nan=True)
