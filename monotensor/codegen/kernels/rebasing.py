"""Moves a kernel's starting points into the addresses of its buffers, so that unrolled steps share one kernel."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

from monotensor.codegen.kernels.formula import Element, Expr, Write, bundled, rebuilt, walk
from monotensor.codegen.kernels.kinds import Kernel
from monotensor.codegen.kernels.views import Axis
from monotensor.tensors.symbolic import Size, bounds, key, same, substitute, variables

# A kernel that does the same once some of its buffers are moved on, and by how many bytes each.
Rebased: TypeAlias = tuple[Kernel, dict[int, Size]]


def rebased(kernels: Iterable[Kernel], least_alike: int) -> dict[Kernel, Rebased]:
    """The replacements of those kernels of which at least so many different ones become the same."""
    found = {kernel: new for kernel in kernels if (new := _rebased(kernel)) is not None}
    starts: dict[str, set[str]] = defaultdict(set)
    for kernel, moves in found.values():
        starts[kernel.key].add(repr({buffer: key(move) for buffer, move in moves.items()}))
    return {old: new for old, new in found.items() if len(starts[new[0].key]) >= least_alike}


def _start(offsets: list[Size]) -> Size:
    """Where the first of some offsets begins, unless any may lie before that."""
    start = substitute(offsets[0], {x: 0 for x in variables(offsets[0]) if isinstance(x, Axis)})
    return start if not same(start, 0) and all(bounds(offset - start)[0] >= 0 for offset in offsets) else 0


def _rebased(kernel: Kernel) -> Rebased | None:
    exprs, offsets = kernel.exprs, {0: [kernel.store]}
    for expr in walk(*exprs.values()):
        if isinstance(expr, Element | Write):
            offsets.setdefault(expr.buffer, []).append(expr.offset)
    starts = {buffer: start for buffer, own in offsets.items() if not same(start := _start(own), 0)}
    if not starts:
        return None

    def moved(expr: Expr) -> Expr:
        if isinstance(expr, Element | Write) and expr.buffer in starts:
            return replace(expr, offset=expr.offset - starts[expr.buffer])
        return expr

    new = dict(zip(exprs, rebuilt(bundled(list(exprs.values())), moved).parts, strict=True))
    kernel = replace(kernel, store=kernel.store - starts.get(0, 0), **new)  # type: ignore[arg-type]
    return kernel, {buffer: start * kernel.buffers[buffer].itemsize for buffer, start in starts.items()}
