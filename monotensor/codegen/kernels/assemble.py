"""Turns a fused group into a kernel: a formula over as few and as plain axes as possible."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from monotensor.codegen.kernels import formula
from monotensor.codegen.kernels.drafts import Draft, Numbering
from monotensor.codegen.kernels.formula import Expr, bundled, offsets, rebuilt, substituted
from monotensor.codegen.kernels.groups import ROW_WISE, Anchor, Group, Use
from monotensor.codegen.kernels.kinds import (
    Attention,
    Depthwise,
    Fourier,
    Kernel,
    Map,
    Product,
    Reduce,
    RowWise,
    Scatter,
    Tiles,
)
from monotensor.codegen.kernels.narrow import FIELDS, PER_WORD, WIDEN, encoded
from monotensor.codegen.kernels.scratch import scratch_for
from monotensor.codegen.kernels.spectra import Transform
from monotensor.codegen.kernels.stencils import DEPTHWISE, FROM_TILES, TO_TILES
from monotensor.codegen.kernels.views import (
    PADDED,
    UNPACK,
    Axis,
    axes_over,
    axis,
    coordinates,
    divisors,
    extents,
    stride,
)
from monotensor.tensors.attention import HIDING
from monotensor.tensors.backend import Backend
from monotensor.tensors.dtypes import bool_, int32, uint32
from monotensor.tensors.graph import INPUT, Node
from monotensor.tensors.layout import flatten, unflatten
from monotensor.tensors.ops import Elementwise, Reduction
from monotensor.tensors.symbolic import (
    Size,
    Symbolic,
    Variable,
    key,
    product,
    same,
    substitute,
    variables,
)


class _Formulas:
    """The expressions of one group."""

    def __init__(self, group: Group, numbers: Numbering) -> None:
        self.group, self._numbers = group, numbers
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
                use, wraps = self.group.lookups[variable]
                self._made[variable] = formula.Lookup(use.node.dtype, variable, wraps, parts=(self.of(use),))
        return tuple(self._made[variable] for variable in found)

    def placed(self, value: Expr) -> Expr:
        """What is stored where data says: the value, or its combination with what is there, and the indices."""
        group, combine = self.group, self.group.target.attributes.get("combine", "set")
        indices = self._lookups(sum(group.lookups))
        if combine != "set":
            old = formula.Element(
                value.dtype, group.store, self._numbers[group.target], parts=self._lookups(group.store)
            )
            value = formula.Apply(value.dtype, combine, parts=(old, value))
        return formula.Apply(value.dtype, "first", parts=(value, *indices))

    def _in_margins(self, use: Use, inside: Expr) -> Expr:
        """`inside`, but the padding's value wherever an index is out of range. Negative ones are large, as unsigned."""
        node, tests = use.node, []
        for at, size, (before, after) in zip(use.index, node.operands[0].shape, node.attributes["widths"], strict=True):
            if not same((before, after), (0, 0)):
                sides = tuple(formula.Position(uint32, x, parts=self._lookups(x)) for x in (at - before, size))
                tests.append(formula.Apply(bool_, "less", parts=sides))
        within = reduce(lambda a, b: formula.Apply(bool_, "bitwise_and", parts=(a, b)), tests)
        return formula.Apply(
            node.dtype, "where", parts=(within, inside, formula.Literal(node.dtype, node.attributes["value"]))
        )

    def _make(self, use: Use) -> Expr:
        node, dtype = use.node, use.node.dtype
        if use.key not in self.group.members:
            offset = flatten(use.index, node.shape)
            return formula.Element(dtype, offset, self._numbers[node], parts=self._lookups(offset))
        if (node.op in ROW_WISE and node is self.group.target) or (
            self.group.anchor is not None and node is self.group.anchor.node
        ):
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
        if node.op is PADDED:
            return self._in_margins(use, parts[0])
        if node.op is WIDEN:
            return formula.Apply(dtype, "astype", parts=parts)
        if node.op is FIELDS:
            place = use.index[-2] % PER_WORD[element := node.attributes["element"]]
            parts += (formula.Position(int32, place, parts=self._lookups(place)),)
            return formula.Apply(dtype, f"{element}_of", parts=parts)
        if isinstance(node.op, Elementwise):
            return formula.Apply(dtype, node.op.name, parts=parts)
        if node.op in (Backend.gather, Backend.dynamic_slice):  # an index is checked even if the element ignores it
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


def _is_row_wise(group: Group) -> bool:
    return group.root.op in ROW_WISE and group.root is group.target


def draft_of(group: Group, numbers: Numbering) -> Draft:
    formulas = _Formulas(group, numbers)
    value = formulas.of(Use(group.root, coordinates(group.axes), group.axes))
    uses = (
        group.anchor.operands if group.anchor else next(iter(group.members.values()))[1] if _is_row_wise(group) else []
    )
    operands = tuple([formulas.of(use) for use in uses])
    kernel = Map((), formulas.placed(value) if group.indirect else value, group.store, group.axes)
    if group.inner is not None and not _is_row_wise(group):
        along = group.axes[len(group.outer) :]
        kernel = _moved(kernel, group.outer, along, unflatten(group.inner, extents(along)))
    write = formula.Write(kernel.value.dtype, kernel.store, numbers[group.target], parts=(kernel.value,))
    fused = tuple(dict.fromkeys(node for node, _ in reversed(group.members.values())))
    return Draft(group, kernel.axes, (write,), operands, fused)


def assemble(draft: Draft, node_in: Callable[[int], Node], with_scratch: bool) -> tuple[Kernel, tuple[Node, ...]]:
    """The kernel, and the nodes in its buffers. `node_in` gives the node for each of the draft's buffers."""
    group, main, buffers = draft.group, (draft.row_writes or draft.writes)[0], Numbering()

    def renumbered(expr: Expr) -> Expr:
        if isinstance(expr, formula.Element | formula.Write):
            return replace(expr, buffer=buffers[node_in(expr.buffer)])
        return expr

    renumbered(main)  # so that it is number 0
    others = [write for write in draft.writes if write is not main]
    value = bundled([*main.parts, *others]) if others else main.parts[0]
    value, *operands = rebuilt(bundled([value, *draft.operands]), renumbered).parts
    row_wise = _is_row_wise(group)
    scratch = [Node(INPUT, (), {}, *each) for each in scratch_for(group.root)] if row_wise and with_scratch else []
    nodes = (*buffers, *scratch)
    kernel = Map(tuple(node.dtype for node in nodes), value, main.offset, draft.axes)
    if group.anchor is not None:
        return _anchored(kernel, group.anchor, operands), nodes
    if group.inner is None:
        kernel = _tidied(kernel)
        scatters = group.indirect and group.target.op is Backend.scatter
        return Scatter(kernel.buffers, kernel.value, kernel.store, kernel.axes) if scatters else kernel, nodes
    if row_wise and group.root.op is Backend.fourier:
        return _fourier(kernel, group.root, group.inner, operands), nodes
    if row_wise:
        return _row_wise(kernel, group.root, group.inner, operands[0]), nodes
    kernel = _tidied(kernel)
    return Reduce(kernel.buffers, kernel.value, kernel.store, kernel.axes, group.inner), nodes


def _moved(kernel: Map, axes: Sequence[Axis], old: Sequence[Axis], new: Sequence[Size]) -> Map:
    """The kernel over other axes, in terms of which the `old` ones are `new`."""
    values: Mapping[Variable, Size] = dict(zip(old, new, strict=True))
    return replace(
        kernel, axes=tuple(axes), value=substituted(kernel.value, values), store=substitute(kernel.store, values)
    )


def _row_wise(kernel: Map, node: Node, inner: Axis, source: Expr) -> RowWise:
    options, axes = node.attributes, list(kernel.axes)
    place = axes.pop(options.get("axis", -1))
    order = "descending" if options.get("descending") or options.get("largest") else "ascending"
    rows = _tidied(replace(kernel, value=source, axes=tuple(axes)))
    common = kernel.buffers, kernel.value, rows.store, rows.axes
    return RowWise(*common, inner, place, rows.value, node.op.name, options.get("combine", order))


def _fourier(kernel: Map, node: Node, inner: Axis, parts: list[Expr]) -> Fourier:
    rows = _tidied(replace(kernel, value=formula.Apply(node.dtype, "first", parts=tuple(parts)), axes=kernel.axes[:-1]))
    common = kernel.buffers, kernel.value, rows.store, rows.axes
    return Fourier(*common, inner, kernel.axes[-1], rows.value, Transform.of(node))


def _anchored(epilogue: Map, anchor: Anchor, operands: list[Expr]) -> Kernel:
    moved = _moved(epilogue, (), epilogue.axes, anchor.index)
    if anchor.node.op is Backend.matmul:
        *batch, row, column, depth = anchor.axes
        packed, (left, right, *scales) = encoded(anchor.node.operands[1]).op is UNPACK, operands
        right = formula.Apply(right.dtype, "multiply", parts=(right, *scales)) if scales else right
        return Product(moved.buffers, moved.value, moved.store, tuple(batch), row, column, depth, left, right, packed)
    epilogue_parts, op = (moved.buffers, moved.value, moved.store), anchor.node.op
    if op is DEPTHWISE:
        return Depthwise(*epilogue_parts, anchor.axes, operands[0], operands[1])
    if op in (TO_TILES, FROM_TILES):
        if op is TO_TILES:
            n, y, row, column, x, channel, down, across = anchor.axes
        else:
            n, row, column, channel, y, x, down, across = anchor.axes
        sides = down, across, row, column
        return Tiles(
            *epilogue_parts, (n, y, x, channel), *sides, operands[0], anchor.node.attributes["matrix"], op is FROM_TILES
        )
    *batch, query, channel, width, keys = anchor.axes
    q, k, v, bias, length = operands
    return Attention(
        *epilogue_parts,
        tuple(batch),
        query,
        channel,
        keys,
        width,
        q,
        k,
        v,
        bias,
        length,
        anchor.node.attributes["causal"],
        anchor.node.attributes.get("masking", HIDING),
    )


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
