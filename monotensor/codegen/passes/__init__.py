"""The graph passes, in order. Their result is the same for every CPU target but a microcontroller."""

from monotensor.codegen.passes.batches import split_batches
from monotensor.codegen.passes.convolutions import fold_scales, lower_convolutions, share_padding
from monotensor.codegen.passes.examples import split_examples
from monotensor.codegen.passes.folding import fold_constants
from monotensor.codegen.passes.heads import place_heads
from monotensor.codegen.passes.hoisting import hoist_packing, hoist_products
from monotensor.codegen.passes.narrowing import narrow
from monotensor.codegen.passes.products import merge_siblings, pack_weights, unpad_weights
from monotensor.codegen.passes.pruning import prune_control_flow
from monotensor.codegen.passes.recovery import recover
from monotensor.codegen.passes.simplify import simplify
from monotensor.codegen.passes.splitting import split_sums
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Graph

PASSES = (
    prune_control_flow,
    recover,
    simplify,
    fold_constants,
    fold_scales,
    split_examples,
    lower_convolutions,
    hoist_products,
    merge_siblings,
    narrow,
    share_padding,
    place_heads,
    split_sums,
    split_batches,
    pack_weights,
    hoist_packing,
)


def optimise(graph: Graph, evaluator: Backend, compact: bool = False) -> Graph:
    """An equivalent graph of the operations that have kernels. `evaluator` computes whatever is constant.

    In a `compact` one the weights take no more room than they came with.
    """
    for step in PASSES:
        if compact and step is lower_convolutions:
            graph = lower_convolutions(graph, evaluator, tiled=False)
        elif not (compact and step in (split_examples, split_batches)):
            graph = step(graph, evaluator)
    return unpad_weights(graph, evaluator) if compact else graph
