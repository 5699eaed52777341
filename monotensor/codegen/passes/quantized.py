"""Finds the narrow numbers behind a value: `dequantize`, or a 16-bit float, under any views and padding."""

from typing import NamedTuple

from monotensor.codegen.kernels.views import COPY, is_constant, stride_of
from monotensor.codegen.passes.rewrite import Rewriter
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import DType, is_half
from monotensor.tensors.graph import Node
from monotensor.tensors.ops import View
from monotensor.tensors.symbolic import Size, product, same
from monotensor.tensors.tensor import AnyTensor


class Quantized(NamedTuple):
    """`(values - zero) * scale`. The values have the whole shape, to which the others broadcast."""

    values: AnyTensor
    scale: AnyTensor
    zero: AnyTensor


def is_weight(node: Node) -> bool:
    """Whether it is a narrow weight. Folding keeps `dequantize` outermost in those, until `narrow` takes them."""
    return node.op is Backend.dequantize and node.ndim > 1 and node.operands[0].dtype.itemsize < 4 and is_constant(node)


def _is_widened(node: Node) -> bool:
    return node.op is Backend.astype and is_half(node.operands[0].dtype)


def _only_moves(node: Node) -> bool:
    return isinstance(node.op, View) or (node.op is Backend.pad and node.attributes["value"] == 0)


def stored_type(node: Node) -> DType | None:
    """The type of the narrow numbers behind a node, if there are any."""
    while _only_moves(node):
        (node,) = node.operands
    return node.operands[0].dtype if node.op is Backend.dequantize or _is_widened(node) else None


def narrowest(x: AnyTensor) -> AnyTensor:
    """With a size of 1 along each axis on which it is only repeated."""
    shape = tuple(1 if same(stride_of(x.native, axis), 0) else size for axis, size in enumerate(x.shape))
    # Indexing would leave min(1, size) of a symbolic size.
    cut: AnyTensor = x.backend.strided_slice(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)
    return x if same(shape, x.shape) else cut


def quantized(t: Rewriter, node: Node) -> Quantized | None:
    """The node with its views and its padding moved onto the narrow numbers."""
    if _is_widened(node):
        (values,) = t.operands(node)
        return Quantized(
            values, t.full(shape=(), value=1.0, dtype=node.dtype), t.full(shape=(), value=0, dtype=values.dtype)
        )
    if node.op is Backend.dequantize:
        values, *others = t.operands(node)
        whole = [x.reshape(()) if same(x.size, 1) else x.broadcast_to(node.shape) for x in others]
        return Quantized(values if same(values.shape, node.shape) else values.broadcast_to(node.shape), *whole)
    inner = quantized(t, node.operands[0]) if _only_moves(node) else None
    if inner is None or node.op is Backend.pad:
        return inner and _padded(t, node, inner)
    return Quantized(t.apply(node.op, inner.values, **node.attributes), *[_moved(t, node, x) for x in inner[1:]])


def _moved(t: Rewriter, view: Node, x: AnyTensor) -> AnyTensor:
    """A scale or a zero under a view. Its repeats are kept plain, since a reshape of symbolic sizes would hide them."""
    if not x.ndim:
        return x
    if view.op is Backend.reshape:
        small, shape = narrowest(x), list[Size]([1] * view.ndim)
        old, new = ([at for at, size in enumerate(sizes) if not same(size, 1)] for sizes in (x.shape, view.shape))
        for before, after in zip(old, new, strict=False):
            if not same(x.shape[before], view.shape[after]):
                break
            shape[after] = small.shape[before]
        if same(product(shape), small.size):
            return small.reshape(shape).broadcast_to(view.shape)
    return t.apply(view.op, x, **view.attributes)


def _padded(t: Rewriter, pad: Node, inner: Quantized) -> Quantized | None:
    """The margins hold the zero. If that varies, it is taken out of the bits before and put back after."""
    widths, scale, zero = pad.attributes["widths"], narrowest(inner.scale), narrowest(inner.zero)
    grown = [axis for axis, pair in enumerate(widths) if not same(pair, (0, 0))]
    if any(x.ndim and not same(x.shape[axis], 1) for x in (scale, zero) for axis in grown):
        return None
    if is_constant(zero.native) and same(zero.size, 1):
        values = t.apply(pad.op, inner.values, widths=widths, value=t.values(zero.native).item())
    else:
        values = t.pad(inner.values ^ zero, widths=widths, value=0) ^ zero
    return Quantized(values, *[x.broadcast_to(pad.shape) if x.ndim else x for x in (scale, zero)])


def keep_weights_narrow(t: Rewriter, node: Node) -> AnyTensor | None:
    """f(dequantize(w)) -> dequantize(f(w)), where f only moves elements. A 16-bit weight is written so too."""
    if node.op is Backend.concat and all(map(is_weight, node.operands)):
        return _joined(t, node)
    if node.op is Backend.matmul and is_weight(node.operands[0]) and not is_constant(node.operands[1]):
        weight, x = t.operands(node)
        return t.matmul(x.mT, weight.mT).mT  # kernels read narrow weights on the right
    if _is_rounded_weight(node):
        return t.tensor(node)
    if node.operands and _is_rounded_weight(node.operands[0]):
        return _unrounded(t, node)
    moves = _only_moves(node) and is_weight(node.operands[0])
    widens = _is_widened(node) and node.ndim > 1 and is_constant(node.operands[0])
    found = quantized(t, node) if moves or widens else None
    return None if found is None else t.apply(Backend.dequantize, *found)


def _is_rounded_weight(node: Node) -> bool:
    """Whether it is an integer weight of a 16-bit model."""
    rounds = node.op is Backend.astype and is_half(node.dtype) and is_weight(node.operands[0])
    return rounds and not is_half(node.operands[0].operands[0].dtype)


def _unrounded(t: Rewriter, node: Node) -> AnyTensor | None:
    """The rounding moves past views and lookups. A product does without it, or the weight would grow to 16 bits."""
    (weight,), (rounded, *others) = t.operands(node.operands[0]), t.operands(node)
    if isinstance(node.op, View) or node.op is Backend.gather:
        return t.apply(node.op, weight, *others, **node.attributes).astype(rounded.dtype)
    return weight if _is_widened(node) else None


def _joined(t: Rewriter, concat: Node) -> AnyTensor | None:
    parts, axis = [found for x in concat.operands if (found := quantized(t, x))], concat.attributes["axis"]
    if len({part.values.dtype for part in parts}) > 1:
        return None

    def joined(pieces: tuple[AnyTensor, ...]) -> AnyTensor:
        if all(x.native is pieces[0].native and not x.ndim for x in pieces):
            return pieces[0]
        shapes = [narrowest(x).shape or (1,) * concat.ndim for x in pieces]
        kept = [at == axis or not all(same(shape[at], 1) for shape in shapes) for at in range(concat.ndim)]
        key = tuple(slice(None if whole else 1) for whole in kept)
        stored = [
            t.apply(COPY, x.broadcast_to(like.shape)[key]) for x, like in zip(pieces, concat.operands, strict=True)
        ]
        return t.concat(*stored, axis=axis)

    return t.apply(Backend.dequantize, *map(joined, zip(*parts, strict=True)))
