"""The schedule of independent elements: a vector of four for each thread, or else a few single elements."""

from collections.abc import Sequence
from contextlib import nullcontext

from monotensor.codegen.kernels.formula import Element, Expr, Lookup, cost, walk
from monotensor.codegen.kernels.kinds import Kernel, Scatter
from monotensor.codegen.kernels.views import Axis, axis, has_stride
from monotensor.codegen.loops.builder import Value
from monotensor.codegen.loops.strips import Strip
from monotensor.codegen.memory import typical
from monotensor.codegen.wgsl.workgroups import THREADS, Dispatches, Workgroup, divides, is_narrow
from monotensor.tensors.symbolic import Size, at_most, ceil_div, minimum, product

_LIGHT = 6  # cycles, up to which an element is so quick that a thread must have several loads in flight
_FEW = 1 << 16  # elements, which need a thread each to fill a device
_PATCH = 8  # neighbouring threads that go along a transposed operand: their words are one sector of the cache


def schedule_map(out: Dispatches, kernel: Kernel) -> None:
    *outer, last = kernel.axes or (axis("i0", 1),)
    exprs, looked_up = walk(*kernel.exprs.values()), _looked_up(kernel)
    by_rows = not isinstance(kernel, Scatter) or last not in looked_up
    lanes = 4 if divides(4, last.extent) and is_narrow(last, *kernel.exprs.values()) and by_rows else 1
    turned = None if isinstance(kernel, Scatter) else _turned_axis(outer, last, exprs)
    sizes = [out.name(ceil_div(each.extent, _PATCH)) if each is turned else each.extent for each in outer]
    shape = (*sizes, last.extent // lanes, 1 if turned is None else _PATCH)
    count = out.name(product(shape))
    streams = any(isinstance(x, Element) for x in exprs) and cost(exprs) <= _LIGHT and not looked_up
    each = 4 if lanes == 1 and streams and not at_most(count, _FEW) else 1
    with out.dispatch(kernel, [ceil_div(count, THREADS * each)]) as (group, _):
        k, points = group.k, []
        for at, inside in group.spread(count, each):
            *index, column, within = k.split(inside, shape)
            place, limits = dict(zip(outer, index, strict=True)) | {last: column * lanes}, [(at, count)]
            if turned is not None:
                limits.append((row := place[turned] * _PATCH + within, turned.extent))
                place[turned] = k.plain(minimum(row, turned.last), turned.extent)
            point = group.reader.at(place, last, Strip(column * lanes, lanes))
            point.value(kernel.value)  # every load comes before the first branch
            points.append((limits, place, point))
        for limits, place, point in points:
            last_of_run = _ends_its_run(group, kernel, place) if isinstance(kernel, Scatter) else None
            with k.below(*limits), nullcontext() if last_of_run is None else k.when(last_of_run):
                point.store()


def _turned_axis(outer: list[Axis], last: Axis, exprs: Sequence[Expr]) -> Axis | None:
    """The axis along which a transposed operand is contiguous, if a subgroup has room for a patch across both."""
    strided = [x for x in exprs if isinstance(x, Element) and not has_stride(x.offset, last, -1, 0, 1)]
    long = [each for each in outer if min(typical(each.extent), typical(last.extent)) >= _PATCH]
    return next((each for each in long if any(has_stride(x.offset, each, 1) for x in strided)), None)


def _looked_up(kernel: Kernel) -> frozenset[object]:
    return frozenset().union(*[x.axes for x in walk(kernel.value) if isinstance(x, Lookup)])


def _ends_its_run(group: Workgroup, kernel: Scatter, place: dict[Axis, Size]) -> Value | None:
    """Elements that meet come here as neighbours, and the last of them has the value for all: see `wgsl.scatter`."""
    k, along = group.k, next((each for each in kernel.axes if has_stride(kernel.store, each, 0)), None)
    if along is None:
        return None

    def destination(at: Size) -> Value:
        point = group.reader.at(place | {along: at})
        for lookup in (x for x in walk(kernel.value) if isinstance(x, Lookup)):
            point.value(lookup)
        return k.size(point.offset(kernel.store))

    following = k.plain(minimum(place[along] + 1, along.last), along.extent)
    return k.size(following).equals(k.size(place[along])) | destination(following).differs(destination(place[along]))
