"""Lowers the precision of a traced source, and measures what that costs."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np

from monotensor.backends.ndarray import NdArray
from monotensor.codegen.passes.precision import reduce_precision
from monotensor.codegen.passes.rewrite import with_bodies
from monotensor.codegen.samples import draw_call, sample_sizes
from monotensor.codegen.source import Reduced, Source
from monotensor.runtime.errors import BackendError
from monotensor.runtime.signature import Array
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.graph import Graph, replay
from monotensor.tensors.quantization import Precision
from monotensor.tensors.selection import use_backend

_HOST = NdArray()
_SAMPLE_SIZE = 8


def in_precision(source: Source, precision: Precision | None) -> Source:
    if precision is None:
        return source
    with use_backend(_HOST):
        lower = replace(source, graph=reduce_precision(source.graph, _HOST, precision))
        error = _error(source, lower)
    before = _arrays(source.graph)
    if not any(array.itemsize < 4 for at, array in _arrays(lower.graph).items() if at not in before):
        warnings.warn(
            f"precision {precision.name!r} found no weight to narrow. It takes frozen float32 matrices, filters and "
            "tables: not float64, nor weights that are inputs, are trained, or are as narrow already",
            stacklevel=3,
        )
    return replace(lower, reduced=Reduced(precision.name, sum(array.nbytes for array in before.values()), error))


def _arrays(graph: Graph) -> dict[int, Array]:
    return {id(x.data): x.data for each in with_bodies(graph) for x in each.nodes if x.data is not None}


def _error(source: Source, lower: Source) -> float | None:
    """The greatest of the results' root mean square errors, each as a share of its own root mean square."""
    generator, errors = np.random.default_rng(0), []
    for (entry, graph), (_, narrow) in zip(source, lower, strict=True):
        if (sizes := sample_sizes(entry, _SAMPLE_SIZE)) is None:
            continue
        try:
            inputs, _, exact = draw_call(entry, graph, sizes, [source.state], generator, partial(_run, graph))
        except BackendError:
            continue
        for want, got in zip(exact[: entry.outputs], _run(narrow, inputs), strict=False):
            if kind_of(want.dtype) is Float and (finite := np.isfinite(want)).any():
                want, got = (x[finite].astype(np.float64) for x in (want, got))
                errors.append(float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)))
    return float(np.max(errors)) if errors else None


def _run(graph: Graph, arrays: list[Array]) -> list[Array]:
    return [x.numpy() for x in replay(graph, *map(_HOST.from_numpy, arrays))]
