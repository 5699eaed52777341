"""Lets products, lookups and attention read narrow numbers where they lie. Any other `dequantize` is spelt out.

With bytes on both sides, the sums are exact integers, and the zeros and the scales move into the epilogue:

    (a - za) sa @ (w - zw) sw  =  (a @ w - za colsum(w) - rowsum(a - za) zw) sa sw

With floats on the left, a weight's zeros cost a small product with the sums of each group of the depth:

    a @ (w - zw) sw  =  a @ w sw - groupsum(a) @ zw sw
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from monotensor.codegen.kernels.groups import UPDATES
from monotensor.codegen.kernels.narrow import PER_WORD
from monotensor.codegen.kernels.views import (
    COPY,
    axes_over,
    axis,
    coordinates,
    has_stride,
    is_constant,
    offset_behind,
    viewed,
)
from monotensor.codegen.passes.folding import folding
from monotensor.codegen.passes.quantized import Quantized, is_weight, narrowest, quantized, stored_type
from monotensor.codegen.passes.rewrite import Rewriter, has, rewrite, with_bodies
from monotensor.codegen.passes.simplify import tidy
from monotensor.codegen.passes.weights import Matrix, Stored, Weight, widened
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType, float32, float64, int8, int32, is_half, uint8
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Graph, Node
from monotensor.tensors.symbolic import key, same
from monotensor.tensors.tensor import AnyTensor

_EXACT_DEPTH = 2**31 // 255**2  # products of bytes, whose sum an int32 holds whatever they are


def narrow(graph: Graph, evaluator: Backend, on_gpu: bool = False) -> Graph:
    """A table that is also a product's weight, as a tied embedding is, is stored once, for the product."""
    nodes = [node for each in with_bodies(graph) for node in each.nodes]
    tables = {viewed(node.operands[0]) for node in nodes if node.op is Backend.gather and not on_gpu}
    tied = {x for node in nodes if node.op is Backend.matmul and (x := viewed(node.operands[1])) in tables}
    if not tied and not has(graph, Backend.dequantize) and not any(is_half(node.dtype) for node in nodes):
        return graph
    rules = _Narrowing(on_gpu, tied)
    graph = rewrite(graph, evaluator, folding(graph), rules.product, _attention, _whole_numbers, tidy)
    graph = rewrite(graph, evaluator, folding(graph), rules.lookup, tidy)
    return rewrite(graph, evaluator, _spelt_out, folding(graph), tidy)


def identity_of(*matrices: AnyTensor) -> object:
    """Equal for the same elements of the same constants, whichever views lead there."""

    def one(node: Node) -> object:
        source, offset = viewed(node), offset_behind(node, coordinates(axes_over(node.shape)))
        held = id(source.data) if source.op is CONSTANT else (source.op, repr(source.attributes))
        return node if offset is None else (held, node.shape, key(offset))

    return tuple(one(x.native) for x in matrices)


class _Narrowing:
    def __init__(self, on_gpu: bool, tied: set[Node]) -> None:
        self._on_gpu, self._tied = on_gpu, tied
        self._weights: dict[object, tuple[Quantized, Weight | None]] = {}  # the nodes keep their identities alive
        self._stored: dict[object, dict[str | None, Stored]] = {}
        self._floats: dict[object, Matrix] = {}

    def _weight(self, t: Rewriter, parts: Quantized) -> Weight | None:
        if (name := identity_of(*parts)) not in self._weights:
            self._weights[name] = parts, Weight.of(t, parts)
        return self._weights[name][1]

    def _laid_out(self, t: Rewriter, parts: Quantized, weight: Weight, layout: str, words: bool) -> Stored:
        """With `words`, for an instruction that multiplies several steps of the depth at once."""
        element: str | None = weight.values.dtype.name if words else weight.element()
        element = element if words or self._on_gpu or element == "int4" else None
        known = self._stored.setdefault(identity_of(*parts), {})
        if known and not words:  # floats can meet any layout, and one copy is worth more than the best of them
            return next(iter(known.values()))
        if element not in known:
            known[element] = Stored.of(t, weight, element, layout, not self._on_gpu, words and layout == "panels")
        return known[element]

    def product(self, t: Rewriter, node: Node) -> AnyTensor | None:
        if node.op is not Backend.matmul or is_constant(node.operands[0]):
            return None
        (a, b, *_), (left, right, *_) = t.operands(node), node.operands
        if viewed(right) in self._tied and right.dtype == float32 and is_constant(right) and right.ndim == 2:
            if (name := identity_of(b)) not in self._floats:
                self._floats[name] = Matrix.of(t, t.values(right), "panels")
            return t.matmul(a, self._floats[name].view(t))
        parts = quantized(t, right) if is_weight(right) else None
        if parts is None or (weight := self._weight(t, parts)) is None:
            return None
        layout, given = "rows" if self._on_gpu else "panels", quantized(t, left)
        if given is not None and _are_bytes(given, weight, node.dtype):
            return self._of_bytes(t, given, weight, self._laid_out(t, parts, weight, layout, True), node.dtype)
        if node.dtype != float32:
            return None
        if given is not None and given.values.dtype.name == weight.values.dtype.name == "bfloat16":
            stored = self._laid_out(t, parts, weight, layout, True)
            return _of_floats(t, widened(t, self._in_runs(t, given.values, stored), float32), stored)
        return _of_floats(t, a, self._laid_out(t, parts, weight, layout, False))

    def _of_bytes(self, t: Rewriter, given: Quantized, weight: Weight, stored: Stored, dtype: DType) -> AnyTensor:
        values, scale, zero = given.values, narrowest(given.scale), narrowest(given.zero).astype(int32)
        if values.dtype == int8:
            values, zero = _unsigned(t, values.native), zero + 128
        a = widened(t, self._in_runs(t, values, stored), int32)
        sums = t.matmul(a, _as_deep_as(t, a, stored, int32))
        if not is_constant(zero.native) or t.values(zero.native).any():
            sums -= zero * t.from_numpy(weight.values.sum(-2, np.int32, keepdims=True))
        if weight.zero is not None:
            across = t.sum(values.astype(int32), axes=(values.ndim - 1,))
            sums -= (across - zero * stored.depth) * t.from_numpy(weight.zero)
        factors = [x for x in (scale, stored.factors(t, dtype)) if x is not None and not _is_one(x.native)]
        return sums.astype(dtype) * reduce(t.multiply, factors) if factors else sums.astype(dtype)

    def _in_runs(self, t: Rewriter, x: AnyTensor, stored: Stored) -> AnyTensor:
        """A left operand in which the steps that meet one word lie side by side."""
        count, depth = PER_WORD[stored.element or ""], stored.depth
        if self._on_gpu or depth % count:
            return x if self._on_gpu else pad_axis(x, x.ndim - 1, 0, -depth % count)
        rows, word, step = axes_over(x.shape[:-1]), axis("word", depth // count), axis("step", count)
        offset = offset_behind(x.native, (*coordinates(rows), word.coordinate * count + step))
        return x if offset is not None and has_stride(offset, step, 1) else t.apply(COPY, x)

    def lookup(self, t: Rewriter, node: Node) -> AnyTensor | None:
        if node.op is not Backend.gather or len(node.operands) != 2 or node.operands[0].ndim != 2:
            return None
        table, index = t.operands(node)
        if not is_constant(table.native) or viewed(table.native).op not in (CONSTANT, Backend.dequantize):
            return None
        if (shared := self._floats.get(identity_of(table.mT))) is not None:
            return t.gather(shared.view(t).mT, index)
        wide = table.astype(float32) if is_half(table.dtype) else table
        parts = quantized(t, wide.mT.native) if is_weight(wide.native) and wide.dtype == float32 else None
        if parts is None or (weight := self._weight(t, parts)) is None:
            return None
        if is_half(table.dtype) and identity_of(*parts) not in self._stored and not self._on_gpu:
            return None
        stored = self._laid_out(t, parts, weight, "columns", False)
        rows, scales = t.gather(stored.values(t, float32).mT, index), stored.factors(t, float32)
        if scales is not None:
            varies = not same(scales.shape[-1], 1)
            rows *= t.gather(scales.mT, index) if varies else scales.reshape(())
        if stored.offsets is not None:
            rows -= t.gather(stored.spread(t, stored.offsets, float32).mT, index)
        return rows.astype(node.dtype)


def _as_deep_as(t: Rewriter, left: AnyTensor, stored: Stored, dtype: DType) -> AnyTensor:
    """The last word of each column is filled up with zeros."""
    return replace(stored, depth=int(left.shape[-1])).values(t, dtype)


def _of_floats(t: Rewriter, a: AnyTensor, stored: Stored) -> AnyTensor:
    values, scales = _as_deep_as(t, a, stored, float32), stored.factors(t, float32)
    grouped = stored.group < stored.depth
    if scales is None:
        y = t.matmul(a, values)
    else:
        y = t.apply(Backend.matmul, a, values, scales) if grouped else t.matmul(a, values) * scales
    if stored.offsets is None:
        return y
    offsets, whole = stored.offsets.view(t), pad_axis(a, a.ndim - 1, 0, -stored.depth % stored.group)
    sums = whole.reshape(*a.shape[:-1], offsets.shape[-2], stored.group).sum(-1)
    return y - (t.matmul(sums, offsets) if grouped else sums * offsets)


def _is_one(node: Node) -> bool:
    return node.op is Backend.full and node.attributes["value"] == 1


def _are_bytes(given: Quantized, weight: Weight, dtype: DType) -> bool:
    """Whether a product can be summed in integers: no scale or zero changes along its depth."""
    steady = not weight.is_grouped and all(same(narrowest(x).shape[-1:], (1,)[: x.ndim]) for x in given[1:])
    exact = weight.values.shape[-2] <= _EXACT_DEPTH or dtype == int32
    return given.values.dtype in (uint8, int8) and weight.values.dtype == int8 and steady and exact


def _unsigned(t: Rewriter, node: Node) -> AnyTensor:
    """`x + 128`, done behind the views, so that it joins the kernel that makes the bytes."""
    if viewed(node) is not node:
        return t.apply(node.op, _unsigned(t, node.operands[0]), **node.attributes)
    if node.op is Backend.pad:
        return t.pad(_unsigned(t, node.operands[0]), **{**node.attributes, "value": node.attributes["value"] + 128})
    return t.tensor(node).bitcast(uint8) ^ 128


def _attention(t: Rewriter, node: Node) -> AnyTensor | None:
    """A cache of 16-bit keys and values is converted as it is read, so that its unused part costs nothing."""

    def read(x: Node) -> AnyTensor:
        kept = stored_type(x)
        found = quantized(t, x) if kept is not None and is_half(kept) and not is_constant(x) else None
        held = found is not None and viewed(found.values.native).op in (INPUT, PROJECT, *UPDATES)
        return widened(t, found.values, float32) if found is not None and held else t.tensor(x)

    if node.op is not Backend.attention:
        return None
    (q, _, _, *others), keys, values = t.operands(node), read(node.operands[1]), read(node.operands[2])
    unchanged = (keys.native, values.native) == node.operands[1:3]
    return None if unchanged else t.apply(node.op, q, keys, values, *others, **node.attributes)


def _whole_numbers(t: Rewriter, node: Node) -> AnyTensor | None:
    """ONNX's integer convolution is written in float64, which holds its sums exactly."""
    if node.op is not Backend.astype or (node.dtype, node.operands[0].dtype) != (int32, float64):
        return None
    (wide,) = node.operands
    if viewed(wide) is not wide and viewed(wide).op is Backend.astype:
        return t.apply(wide.op, t.operands(wide)[0].astype(int32), **wide.attributes)
    return t.operands(wide)[0] if wide.op is Backend.astype and wide.operands[0].dtype == int32 else None


def _spelt_out(t: Rewriter, node: Node) -> AnyTensor | None:
    if node.op is not Backend.dequantize:
        return None
    assert node.op.definition is not None
    values, *others = t.operands(node)
    return widened(t, values, node.dtype) if is_half(values.dtype) else node.op.definition(t, values, *others)
