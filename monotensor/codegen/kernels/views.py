"""Views as index maps, and the packed layout of a product's right operand, which is one more view."""

from collections.abc import Sequence
from typing import Any, final

from monotensor.tensors import rules
from monotensor.tensors.backend import Backend
from monotensor.tensors.functions.shapes import concat
from monotensor.tensors.graph import CONSTANT, Node, in_order
from monotensor.tensors.layout import flatten
from monotensor.tensors.ops import AnyOp, Op, Type, View
from monotensor.tensors.symbolic import (
    Floor,
    Shape,
    Size,
    Symbolic,
    Variable,
    bounds,
    ceil_div,
    key,
    linear,
    product,
    same,
    substitute,
    terms,
)
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.windows import Widths

PANEL = 64  # columns: a whole number of register tiles on every target
LINE = 16  # a narrower matrix is padded only to this, which keeps its rows aligned


@final
class Axis(Variable):
    """A coordinate that runs over `range(extent)`."""

    __slots__ = ()

    @property
    def extent(self) -> Size:
        return self.last + 1

    @property
    def coordinate(self) -> Size:
        """The axis itself, or 0 if that is its only value."""
        return 0 if same(self.last, 0) else self


def axis(name: str, extent: Size) -> Axis:
    return Axis(name, 0, extent - 1)


def axes_over(shape: Sequence[Size], prefix: str = "a") -> tuple[Axis, ...]:
    return tuple(axis(f"{prefix}{number}", size) for number, size in enumerate(shape))


def coordinates(axes: Sequence[Axis]) -> Shape:
    return tuple(each.coordinate for each in axes)


def extents(axes: Sequence[Axis]) -> Shape:
    return tuple(each.extent for each in axes)


def stride(offset: Size, along: Variable) -> Size | None:
    """How far an offset moves for each step along an axis, or None if that varies."""
    parts = linear(offset, along)
    return None if parts is None else parts[0]


def has_stride(offset: Size, along: Variable, *wanted: int) -> bool:
    found = stride(offset, along)
    return isinstance(found, int) and found in wanted


def divisors(sizes: Sequence[Size], along: Axis) -> list[Size]:
    """Each `d` for which `along // d` occurs in the sizes."""
    atoms = [atom for size in sizes for monomial, _ in terms(size) for atom in monomial]
    return [atom.right for atom in atoms if isinstance(atom, Floor) and same(atom.left, along)]


def nest(offset: Size, along: Axis) -> Shape | None:
    """The extents of nested loops over an axis, along the innermost of which an offset has a stride."""
    found = sorted({key(d): d for d in divisors([offset], along)}.values(), key=lambda d: bounds(d)[::-1], reverse=True)
    pairs = list(zip([along.extent, *found], [*found, 1], strict=True))
    if not all(same(outer % inner, 0) for outer, inner in pairs):
        return None
    loops = axes_over([outer // inner for outer, inner in pairs], "nest")
    inside = substitute(offset, {along: flatten(loops, extents(loops))})
    return None if stride(inside, loops[-1]) is None else extents(loops)


def source_index(view: Node, index: Shape) -> Shape:
    assert isinstance(view.op, View)
    return view.op.source(index, view.shape, view.operands[0].shape, **view.attributes)


def viewed(node: Node) -> Node:
    """The node behind any chain of views."""
    while isinstance(node.op, View):
        (node,) = node.operands
    return node


def is_static(node: Node) -> bool:
    def plain(value: object) -> bool:
        return all(map(plain, value)) if isinstance(value, tuple) else not isinstance(value, Symbolic)

    return plain((*node.shape, *node.attributes.values()))


def is_constant(node: Node) -> bool:
    """Whether this is a weight or a literal, or a view of one. A weight may be quantised."""
    if node.op is Backend.dequantize:
        return all(map(is_constant, node.operands))
    return viewed(node).op in (CONSTANT, Backend.full, Backend.iota) and all(map(is_static, in_order([node])))


_LONGEST_INDEX = 6000  # characters of an index's key: reshapes of permutes nest divisions, and double it each time


def is_tangled(index: Shape) -> bool:
    return sum(len(at.key) for at in index if not isinstance(at, int)) > _LONGEST_INDEX


def offset_behind(node: Node, index: Shape) -> Size | None:
    """Where an element lies in `viewed(node)`, unless that is too tangled to be of use."""
    while isinstance(node.op, View):
        node, index = node.operands[0], source_index(node, index)
        if is_tangled(index):
            return None
    return flatten(index, node.shape)


def is_reshape(node: Node) -> bool:
    """Whether a view has all the elements of its source, in their order."""
    index = coordinates(axes_over(node.shape))
    offset = offset_behind(node, index)
    whole = same(product(node.shape), product(viewed(node).shape))
    return whole and offset is not None and same(offset, flatten(index, node.shape))


def stride_of(node: Node, along: int) -> Size:
    """The stride in memory of one of a node's axes, or -1 if it has none."""
    axes = axes_over(node.shape)
    offset = offset_behind(node, coordinates(axes))
    found = None if offset is None else stride(offset, axes[along])
    return -1 if found is None else found


def _packed(op: AnyOp, /, matrix: AnyTensor) -> Type:
    *batch, depth, columns = matrix.shape
    width = min(PANEL, int(ceil_div(columns, LINE)) * LINE) if isinstance(columns, int) else PANEL
    return Type((*batch, ceil_div(columns, width), depth, width), matrix.dtype)


def _pack(backend: Backend, matrix: AnyTensor) -> AnyTensor:
    *batch, panels, depth, width = PACK.infer(matrix).shape
    if not same(missing := panels * width - matrix.shape[-1], 0):
        matrix = concat([matrix, backend.full(shape=(*batch, depth, missing), value=0, dtype=matrix.dtype)], axis=-1)
    return matrix.reshape(*batch, depth, panels, width).swapaxes(-2, -3)


def _unpack(backend: Backend, packed: AnyTensor, *, shape: Shape) -> AnyTensor:
    *batch, panels, depth, width = packed.shape
    return packed.swapaxes(-2, -3).reshape(*batch, depth, panels * width)[..., : shape[-1]]


def packed_index(index: Shape, result: Shape, packed: Shape, **_: Any) -> Shape:
    *batch, row, column = index
    return (*batch, column // packed[-1], row, column % packed[-1])


def _padded_index(index: Shape, result: Shape, operand: Shape, *, widths: Widths, **_: Any) -> Shape:
    return tuple(at - before for at, (before, _) in zip(index, widths, strict=True))


# `pad` without a buffer. In the margins its index lies outside the operand, so it is for devices that forgive that.
PADDED: View[...] = View(rules.pad, _padded_index).named("padded")
# Gives a value a place of its own, in row-major order.
COPY = Op(lambda op, x: Type(x.shape, x.dtype), lambda backend, x: x).named("copy")
# (..., depth, columns) -> (..., panels, depth, width): each panel is contiguous. No result depends on the padding.
PACK = Op(_packed, _pack).named("pack")
UNPACK: View[...] = View(lambda op, x, *, shape: Type(shape, x.dtype), packed_index, _unpack).named("unpack")
