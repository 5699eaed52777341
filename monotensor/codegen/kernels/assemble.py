"""Turns a fused group into a kernel: a formula over as few and as plain axes as possible."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from monotensor.codegen.kernels import formula
from monotensor.codegen.kernels.formula import Expr, offsets, substituted
from monotensor.codegen.kernels.fusion import Anchor, Group, Use
from monotensor.codegen.kernels.kinds import Attention, Kernel, Map, Product, Reduce
from monotensor.codegen.kernels.views import UNPACK, Axis, axes_over, axis, coordinates, extents, stride
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Node
from monotensor.tensors.layout import flatten, unflatten
from monotensor.tensors.ops import Elementwise, Reduction
from monotensor.tensors.symbolic import (
    Floor,
    Size,
    Symbolic,
    Variable,
    key,
    product,
    same,
    substitute,
    terms,
    variables,
)


class _Formulas:
    """The expressions of one group, and the stored nodes that they read."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.reads: dict[Node, int] = {}
        self._made: dict[object, Expr] = {}

    def of(self, use: Use) -> Expr:
        if use.key not in self._made:
            self._made[use.key] = self._make(use)
        return self._made[use.key]

    def _lookups(self, offset: Size) -> tuple[Expr, ...]:
        found = sorted(variables(offset) & self.group.lookups.keys(), key=key)
        for variable in found:
            if variable not in self._made:
                assert isinstance(variable, Axis)
                index = self.of(self.group.lookups[variable])
                self._made[variable] = formula.Lookup(index.dtype, variable, parts=(index,))
        return tuple(self._made[variable] for variable in found)

    def _make(self, use: Use) -> Expr:
        node, dtype = use.node, use.node.dtype
        if use.key not in self.group.members:
            offset = flatten(use.index, node.shape)
            buffer = self.reads.setdefault(node, len(self.reads) + 1)
            return formula.Element(dtype, offset, buffer, parts=self._lookups(offset))
        if self.group.anchor is not None and node is self.group.anchor.node:
            return formula.Result(dtype)
        if node.op is Backend.iota:
            return formula.Position(dtype, use.index[0], parts=self._lookups(use.index[0]))
        if node.op is Backend.full:
            value = node.attributes["value"]
            return formula.Position(dtype, value) if isinstance(value, Symbolic) else formula.Literal(dtype, value)
        parts = tuple([self.of(operand) for operand in self.group.members[use.key][1]])
        if isinstance(node.op, Reduction):
            assert self.group.inner is not None
            return formula.Fold(dtype, node.op, self.group.inner, parts=parts)
        if node.op is Backend.exp and _is_below_peak(node.operands[0]):
            return formula.Apply(dtype, "exp_nonpositive", parts=parts)
        if isinstance(node.op, Elementwise):
            return formula.Apply(dtype, node.op.name, parts=parts)
        if node.op is Backend.gather:  # every index is checked, even one that the element does not depend on
            checked = self._lookups(sum(self.group.members[use.key][1][0].index))
            unused = [lookup for lookup in checked if lookup not in formula.walk(*parts)]
            return formula.Apply(dtype, "first", parts=(*parts, *unused)) if unused else parts[0]
        return parts[0]


def _is_below_peak(node: Node) -> bool:
    """Whether this is `x - x.max(axes, keepdims=True)`, which is never positive."""
    if node.op is not Backend.subtract:
        return False
    x, peak = node.operands
    return peak.op in (Backend.peak, Backend.max) and peak.operands[0] is x


def assemble(group: Group) -> tuple[Kernel, tuple[Node, ...]]:
    """The kernel, and the nodes in its buffers."""
    formulas = _Formulas(group)
    value = formulas.of(Use(group.root, coordinates(group.axes), group.axes))
    operands = [formulas.of(operand) for operand in group.anchor.operands] if group.anchor else []
    nodes = (group.target, *formulas.reads)
    kernel = Map(tuple(node.dtype for node in nodes), value, group.store, group.axes)
    if group.anchor is not None:
        return _anchored(kernel, group.anchor, operands), nodes
    if group.inner is None:
        return _tidied(kernel), nodes
    along = group.axes[len(group.outer) :]
    kernel = _moved(kernel, group.outer, along, unflatten(group.inner, extents(along)))
    kernel = _tidied(kernel)
    return Reduce(kernel.buffers, kernel.value, kernel.store, kernel.axes, group.inner), nodes


def _moved(kernel: Map, axes: Sequence[Axis], old: Sequence[Axis], new: Sequence[Size]) -> Map:
    """The kernel over other axes, in terms of which the `old` ones are `new`."""
    values: Mapping[Variable, Size] = dict(zip(old, new, strict=True))
    return replace(
        kernel, axes=tuple(axes), value=substituted(kernel.value, values), store=substitute(kernel.store, values)
    )


def _anchored(epilogue: Map, anchor: Anchor, operands: list[Expr]) -> Kernel:
    moved = _moved(epilogue, (), epilogue.axes, unflatten(anchor.position, extents(epilogue.axes)))
    if anchor.node.op is Backend.matmul:
        *batch, row, column, depth = anchor.axes
        packed = anchor.node.operands[1].op is UNPACK
        return Product(
            moved.buffers, moved.value, moved.store, tuple(batch), row, column, depth, operands[0], operands[1], packed
        )
    *batch, query, channel, width, keys = anchor.axes
    q, k, v, bias, length = operands
    common = moved.buffers, moved.value, moved.store, tuple(batch)
    return Attention(*common, query, channel, keys, width, q, k, v, bias, length, anchor.node.attributes["causal"])


def divisors(sizes: Sequence[Size], along: Axis) -> list[Size]:
    """Each `d` for which `along // d` occurs in the sizes."""
    atoms = [atom for size in sizes for monomial, _ in terms(size) for atom in monomial]
    return [atom.right for atom in atoms if isinstance(atom, Floor) and same(atom.left, along)]


def _tidied(kernel: Map) -> Map:
    """Split each axis that the offsets divide, then merge the neighbours that every offset steps through as one."""
    axes = [each for each in kernel.axes if not same(each.extent, 1)]
    kernel, at = replace(kernel, axes=tuple(axes)), 0
    while at < len(kernel.axes):
        old = kernel.axes[at]
        found = divisors([kernel.store, *offsets(kernel.value)], old)
        divisor = next((d for d in found if same(old.extent % d, 0) and not variables(d) & set(kernel.axes)), None)
        if divisor is None or same(divisor, old.extent):
            at += 1
            continue
        high, low = axis(f"{old}h", old.extent // divisor), axis(f"{old}l", divisor)
        kernel = _moved(kernel, (*kernel.axes[:at], high, low, *kernel.axes[at + 1 :]), [old], [high * divisor + low])

    sizes = [kernel.store, *offsets(kernel.value)]
    runs: list[list[Axis]] = []
    for each in kernel.axes:
        if runs and all(_steps_as_one(size, runs[-1][-1], each) for size in sizes):
            runs[-1].append(each)
        else:
            runs.append([each])
    merged = axes_over([product(extents(run)) for run in runs], "i")
    # With strides in that ratio, the innermost axis of a run can carry the whole position.
    new = [whole if each is run[-1] else 0 for run, whole in zip(runs, merged, strict=True) for each in run]
    return _moved(kernel, merged, kernel.axes, new)


def _steps_as_one(offset: Size, outer: Axis, inner: Axis) -> bool:
    big, small = stride(offset, outer), stride(offset, inner)
    return big is not None and small is not None and same(big, small * inner.extent)
