"""Turns convolutions into the kernels that suit them, with their channels last."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from itertools import product as combinations

import numpy as np

from monotensor.codegen.kernels.stencils import DEPTHWISE
from monotensor.codegen.kernels.views import COPY, is_constant, stride_of, viewed
from monotensor.codegen.passes.folding import folding
from monotensor.codegen.passes.layout import ChannelsLast, last
from monotensor.codegen.passes.quantized import is_weight, stored_type
from monotensor.codegen.passes.rewrite import Plan, Rewriter, has, rewrite, with_bodies
from monotensor.codegen.passes.simplify import WINDOWED, expand, tidy
from monotensor.codegen.passes.splitting import deep_product, depth_parts
from monotensor.codegen.passes.winograd import best_tile, winograd
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import float32
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import View
from monotensor.tensors.symbolic import at_most, product, same
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.windows import padded, unfolded

_FEW_CHANNELS = 7  # that fill too little of a vector, so that a depthwise filter runs along the rows instead
_FEW_TAPS = 25
_MANY_WEIGHTS = 30_000
_WINDOW = ("sizes", "stride", "padding", "dilation", "groups")
_DECADES = 15  # a scale further from 1 could take a weight out of range, though the result is in range


def _channel_constant(node: Node, rank: int) -> bool:
    """Whether a node is a moderate constant that varies only from channel to channel."""
    shape, data = (1,) * (rank - len(node.shape)) + node.shape, viewed(node).data
    plain = len(shape) == rank and all(same(size, 1) for axis, size in enumerate(shape) if axis != 1)
    return (
        plain
        and is_constant(node)
        and data is not None
        and bool((np.abs(np.log10(np.abs(data[data != 0]))) < _DECADES).all())
    )


def fold_scales(graph: Graph, evaluator: Backend) -> Graph:
    """(conv(x, w) + b) * s + t  ->  conv(x, w * s) + (b * s + t), for constants by channel: batch norm, folded."""
    planned: dict[Node, Plan] = {}
    for each in with_bodies(graph):
        for conv in (node for node in each.nodes if node.op is Backend.conv and is_constant(node.operands[1])):
            chain = [conv]
            if is_weight(conv.operands[1]):  # its scales join the epilogue
                continue
            while chain[-1] not in each.outputs and len(users := each.users[chain[-1]]) == 1:
                if users[0].op not in (Backend.add, Backend.multiply) or users[0].operands[0] is not chain[-1]:
                    break
                if not (_channel_constant(users[0].operands[1], len(conv.shape)) and same(users[0].shape, conv.shape)):
                    break
                chain.append(users[0])
            if any(node.op is Backend.multiply for node in chain):
                planned[chain[-1]] = partial(_scaled, chain)
    return rewrite(graph, evaluator, folding(graph), planned=planned) if planned else graph


def _scaled(chain: list[Node], t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    (x, weight), shift = map(new, chain[0].operands), None
    for step in chain[1:]:
        constant = new(step.operands[1])
        if step.op is Backend.add:
            shift = constant if shift is None else shift + constant
        else:
            weight = weight * constant.reshape(-1, *[1] * (weight.ndim - 1))
            shift = None if shift is None else shift * constant
    result = t.conv(x, weight, **chain[0].attributes)
    return result if shift is None else result + shift


def lower_convolutions(graph: Graph, evaluator: Backend, tiled: bool = True) -> Graph:
    """`tiled` allows Winograd's method."""
    if not has(graph, *WINDOWED):
        return graph
    layout = ChannelsLast()
    graph = rewrite(graph, evaluator, _mask_before_unpool) if has(graph, Backend.unpool) else graph
    return rewrite(graph, evaluator, folding(graph), partial(_lower, layout, tiled), _correlate, layout, expand, tidy)


def _lower(layout: ChannelsLast, tiled: bool, t: Rewriter, node: Node) -> AnyTensor | None:
    if node.op is not Backend.conv:
        return None
    (x, weight), groups = t.operands(node), node.attributes["groups"]
    stride, padding, dilation = (node.attributes[name] for name in ("stride", "padding", "dilation"))
    (outputs, inputs), sizes, rank = weight.shape[:2], tuple(map(int, weight.shape[2:])), x.ndim
    depthwise = same(inputs, 1) and same(outputs, groups)
    if depthwise and at_most(outputs, _FEW_CHANNELS) and math.prod(sizes) <= _FEW_TAPS:
        windows = unfolded(t, padded(t, x, range(2, rank), padding), range(2, rank), sizes, stride, dilation)
        taps = [(..., *tap) for tap in combinations(*map(range, sizes))]
        return reduce(t.add, [windows[tap] * weight[tap].reshape(outputs, *[1] * (rank - 2)) for tap in taps])

    x, spatial = last(x), range(1, rank - 1)
    plain = (sizes, stride, dilation, groups, x.dtype) == ((3, 3), (1, 1), (1, 1), 1, float32)
    if tiled and plain and is_constant(weight.native) and (m := best_tile(node.shape, weight)):
        return layout.first(winograd(t, x, weight, padding, node.shape[2:], m))
    if same(inputs, 1) and groups > 1:  # with several filters for a channel, each gets a copy of it
        x = x[..., None].broadcast_to((*x.shape, outputs // groups)).flatten(-2)
        windows = unfolded(t, padded(t, x, spatial, padding), spatial, sizes, stride, dilation)
        return layout.first(t.apply(DEPTHWISE, windows, t.apply(COPY, weight[:, 0].permute(*spatial, 0))))

    # A matrix product whose left operand is a view of the windows: one row for each place, channels innermost.
    if extra := _missing_channels(x, weight) if groups == 1 else 0:
        x, weight = padded(t, x, range(1, rank), (*padding, (0, extra))), padded(t, weight, (1,), ((0, extra),))
        inputs, padding = inputs + extra, ((0, 0),) * len(sizes)
    windows = unfolded(t, padded(t, x, spatial, padding), spatial, sizes, stride, dilation)
    places, depth = windows.shape[: rank - 1], math.prod(sizes) * inputs
    windows = windows.reshape(*places, groups, inputs, *sizes)
    within = range(rank + 1, windows.ndim)
    if _turns_in_squares(weight):
        flipped = [axis for axis in range(2, rank) if at_most(stride_of(weight.native, axis), -1)]
        if flipped:  # as they are for the gradient of the input
            windows, weight = windows.flip([rank - 1 + axis for axis in flipped]), weight.flip(flipped)
        rows = windows.permute(rank - 1, *range(rank - 1), rank, *within)
    else:
        rows, weight = windows.permute(rank - 1, *range(rank - 1), *within, rank), last(weight)
    filters = weight.reshape(groups, outputs // groups, depth).mT
    if groups == 1:
        return layout.first(t.matmul(rows.reshape(*places, depth), filters[0]))
    sums = t.matmul(rows.reshape(groups, product(places), depth), filters)
    return layout.first(sums.swapaxes(0, 1).reshape(*places, outputs))


def _missing_channels(x: AnyTensor, weight: AnyTensor) -> int:
    """Narrow numbers are multiplied a word at a time. With under three channels, the windows are laid out instead."""
    narrow = stored_type(x.native) if is_weight(weight.native) else None
    return 0 if narrow is None or (inputs := int(weight.shape[1])) < 3 else -inputs % max(4 // narrow.itemsize, 1)


def _turns_in_squares(weight: AnyTensor) -> bool:
    """Whether filters are packed at each call, and so many that it pays to keep their taps innermost, as they lie."""
    return not is_constant(weight.native) and at_most(_MANY_WEIGHTS, weight.size)


def _correlate(t: Rewriter, node: Node) -> AnyTensor | None:
    """The gradient of filters, from the same view of the windows as the convolution has, in parts along the batch."""
    if node.op is not Backend.correlate:
        return None
    (x, g), (outputs, inputs), spatial = map(last, t.operands(node)), node.shape[:2], range(1, len(node.shape) - 1)
    sizes, stride, padding, dilation, groups = (node.attributes[name] for name in _WINDOW)
    windows = unfolded(t, padded(t, x, spatial, padding), spatial, sizes, stride, dilation)
    rank, places = x.ndim, g.shape[:-1]
    if same(inputs, 1) and same(outputs, groups) and groups > 1:
        terms = windows.permute(0, *range(rank, windows.ndim), *range(1, rank)) * g.reshape(
            places[0], *[1] * len(sizes), *g.shape[1:]
        )
        sums = terms.sum(tuple(range(rank - 1, windows.ndim - 1))).sum(0)
        return sums.permute(rank - 2, *range(rank - 2)).reshape(node.shape)
    depth, width = inputs * math.prod(sizes), outputs // groups
    left, right = (
        each.reshape(product(places), groups, n).swapaxes(0, 1) for each, n in ((windows, depth), (g, width))
    )
    if at_most(product(places), width):  # few windows, so it pays to lay them out and get the filters as they lie
        return (right.mT @ left).reshape(node.shape)
    sums = deep_product(left, right, depth_parts(places[0], product(places[1:]), depth, width))
    return sums.mT.reshape(node.shape)


def _mask_before_unpool(t: Rewriter, node: Node) -> AnyTensor | None:
    """A ReLU before a max pool lets the gradient pass wherever the maximum does, so the way back needs only that."""
    if node.op is not Backend.where:
        return None
    test, zero, spread = node.operands
    if (
        spread.op is not Backend.unpool
        or spread.attributes["combine"] != "maximum"
        or test.op is not Backend.less_equal
    ):
        return None
    (g, x, y), limit = t.operands(spread), test.operands[1]
    plain = zero.op is Backend.full and zero.attributes["value"] == 0 and not zero.shape and not limit.shape
    if not plain or test.operands[0] is not x.native:
        return None
    return t.unpool(g.masked_fill(y <= t.tensor(limit), 0), x, y, **spread.attributes)


def share_padding(graph: Graph, evaluator: Backend) -> Graph:
    """Where a value is used both padded and plain, it is computed into the padded buffer, and the others look there."""
    planned: dict[Node, Plan] = {}
    for each in with_bodies(graph):
        uses = Counter(each.outputs)
        for pad in (node for node in each.nodes if node.op is Backend.pad):
            (x,) = pad.operands
            computed = x.op not in (INPUT, CONSTANT, PROJECT, Backend.full) and not isinstance(x.op, View)
            if computed and len(each.users[x]) > 1 and not uses[x] and x not in planned and pad not in planned:
                planned[x], planned[pad] = partial(_inside, pad), partial(_around, pad)
    return rewrite(graph, evaluator, planned=planned) if planned else graph


def _inside(pad: Node, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    x, starts = new(pad.operands[0]), tuple(before for before, _ in pad.attributes["widths"])
    return t.strided_slice(t.pad(x, **pad.attributes), starts=starts, steps=(1,) * x.ndim, shape=x.shape)


def _around(pad: Node, t: Rewriter, new: Callable[[Node], AnyTensor]) -> AnyTensor:
    return t.operands(new(pad.operands[0]).native)[0]
