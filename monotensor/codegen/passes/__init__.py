"""The graph passes, in order. Their result is the same for every CPU target."""

from monotensor.codegen.passes.convolutions import fold_scales, lower_convolutions, share_padding
from monotensor.codegen.passes.folding import fold_constants
from monotensor.codegen.passes.products import merge_siblings, pack_weights
from monotensor.codegen.passes.simplify import simplify
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Graph

PASSES = (simplify, fold_constants, fold_scales, lower_convolutions, share_padding, merge_siblings, pack_weights)


def optimise(graph: Graph, evaluator: Backend) -> Graph:
    """An equivalent graph of the operations that have kernels. `evaluator` computes whatever is constant."""
    for step in PASSES:
        graph = step(graph, evaluator)
    return graph
