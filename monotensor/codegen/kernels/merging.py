"""Merges kernels that run over the same elements into one with several results.

Fusion stores every value that has several uses. Here a kernel that takes such a value where it was just computed joins
the kernel that computes it, and so do maps that read the same elements: an optimiser's update becomes one pass, and an
activation stays in the epilogue of its product although the way back needs what went into it.
"""

from collections.abc import Sequence
from dataclasses import replace

from monotensor.codegen.kernels.drafts import Draft
from monotensor.codegen.kernels.formula import Element, Expr, Write, bundled, cost, offsets, rebuilt, substituted, walk
from monotensor.codegen.kernels.groups import ROW_WISE, UPDATES
from monotensor.codegen.kernels.views import PACK, Axis, coordinates, extents, has_stride
from monotensor.tensors.layout import regroup
from monotensor.tensors.symbolic import Size, Variable, at_most, key, product, same

_MOST_EXPRS = 160  # more saves little memory traffic, and spills registers
_MOST_BUFFERS = 16  # about as many streams as a processor follows
_CHEAP = 8  # cycles a vector, up to which a map is worth computing again in each pass of a reduction
_FEW_ROWS = 8  # up to here, a map would lose its threads inside a reduction


def is_open(draft: Draft) -> bool:
    """Whether a kernel may be merged. One that can fail may not, so that it holds back no write to `State`."""
    return not draft.group.lookups and draft.group.target.op not in (*UPDATES, *ROW_WISE, PACK)


def merged(first: Draft, second: Draft, most_buffers: int | None, repeated: bool) -> Draft | None:
    """One kernel for both, if that is legal and profitable. `second` may need the results of `first`.

    If they are `repeated` in a loop, saving a launch is profit enough.
    """
    passed, room = first.written & second.reads, min(most_buffers or _MOST_BUFFERS, _MOST_BUFFERS)
    if not passed and not (_is_map(first) and _is_map(second)):
        return None
    if second.group.anchor is not None or len(first.exprs) + len(second.exprs) > _MOST_EXPRS:
        return None
    if len(first.reads | first.written | second.reads | second.written) > room:
        return None
    for host, guest in ((first, second), (second, first)):
        moved = _moved(guest, host, is_source=guest is first)
        if moved is None:
            continue
        earlier, later = (host.writes, moved) if host is first else (moved, host.writes)
        writes = _joined(earlier, later) if passed or repeated or _places(earlier) & _places(later) else None
        if writes is not None:
            both = replace(host, writes=writes, fused=tuple(dict.fromkeys(first.fused + second.fused)))
            return None if _may_lose_totals(both) else both
    return None


def _may_lose_totals(draft: Draft) -> bool:
    """A kernel that fills its rows does every write along them, so an empty row would not get its own one result."""
    inner = draft.group.inner
    return inner is not None and not at_most(1, inner.extent) and 0 < len(draft.row_writes) < len(draft.writes)


def _is_map(draft: Draft) -> bool:
    return draft.group.anchor is None and draft.group.inner is None


def _by_rows(draft: Draft) -> bool:
    """Whether a reduction's elements lie side by side."""
    inner = draft.group.inner
    return inner is not None and all(has_stride(load.offset, inner, 0, 1) for load in draft.loads)


def _real(axes: Sequence[Axis]) -> list[Axis]:
    return [each for each in axes if not same(each.extent, 1)]


def _moved(guest: Draft, host: Draft, is_source: bool) -> tuple[Write, ...] | None:
    """The guest's writes in the axes of the host, taking both in row-major order."""
    inner, own, space = host.group.inner, _real(guest.axes), _real(host.axes)
    if guest.group.anchor is not None:
        return None
    if guest.group.inner is not None:
        if inner is None or not same(inner.extent, guest.group.inner.extent) or _by_rows(guest) != _by_rows(host):
            return None
    elif inner is not None and not same(product(extents(own)), product(extents(space))):
        if at_most(product(extents(space)), _FEW_ROWS) or (is_source and cost(guest.exprs) > _CHEAP):
            return None
        space.append(inner)
    if not same(product(extents(own)), product(extents(space))):
        return None
    index = regroup(coordinates(space), extents(space), extents(own))
    values: dict[Variable, Size] = dict(zip(own, index, strict=True))
    whole = substituted(bundled(guest.writes), values)
    alike = same(extents(own), extents(space)) and (_is_map(host) or guest.group.inner is not None)
    along = inner if guest.group.inner is not None else space[-1] if space else None
    if not alike and along is not None and not all(has_stride(x, along, 0, 1) for x in offsets(whole)):
        return None  # what was a stream, or was turned in registers, would be gathered
    return _writes(whole)


def _writes(whole: Expr) -> tuple[Write, ...]:
    return tuple(part for part in whole.parts if isinstance(part, Write))


def _places(writes: Sequence[Write]) -> set[tuple[int, str]]:
    """The elements that are read, other than those which many points share."""
    axes = frozenset[Variable]().union(*[write.axes for write in writes])
    return {(x.buffer, key(x.offset)) for x in walk(*writes) if isinstance(x, Element) and x.axes == axes and axes}


def _joined(earlier: Sequence[Write], later: Sequence[Write]) -> tuple[Write, ...] | None:
    """All writes, with each value that the later ones took from memory passed directly; None if one cannot be."""
    values = {(write.buffer, key(write.offset)): write.parts[0] for write in earlier}
    buffers = {write.buffer for write in earlier}
    taken = {x: (x.buffer, key(x.offset)) for x in walk(*later) if isinstance(x, Element) and x.buffer in buffers}
    if not all(place in values for place in taken.values()):
        return None
    direct: dict[Expr, Expr] = {x: values[place] for x, place in taken.items()}
    return _writes(_shared(bundled([*earlier, *rebuilt(bundled(later), lambda x: direct.get(x, x)).parts])))


def _shared(root: Expr) -> Expr:
    """The same formula, with each subexpression only once."""
    known: dict[object, Expr] = {}

    def first_like(expr: Expr) -> Expr:
        own = {name: x for name, x in vars(expr).items() if name not in ("dtype", "parts", "axes")}
        fields = [getattr(x, "key", None) or repr(x) for x in own.values()]
        return known.setdefault((type(expr), expr.dtype, expr.parts, *fields), expr)

    return rebuilt(root, first_like)
