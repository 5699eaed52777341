"""The schedule of a routine: its WGSL is the body of a function, which one thread or several call for each row."""

import re
from collections.abc import Iterator, Mapping, Sequence

from monotensor.codegen.kernels.calls import Call
from monotensor.codegen.kernels.kinds import Map
from monotensor.codegen.kernels.views import axis
from monotensor.codegen.loops.ir import Buffer
from monotensor.codegen.wgsl.schedules.maps import schedule_map
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.codegen.wgsl.values import Speller
from monotensor.codegen.wgsl.workgroups import THREADS, Dispatches
from monotensor.runtime.errors import BackendError
from monotensor.runtime.gpu.format import LOOP_CUT
from monotensor.runtime.status import INDEX_OUT_OF_RANGE
from monotensor.tensors.dtypes import bool_
from monotensor.tensors.routines import size_of
from monotensor.tensors.symbolic import Shape, Size, ceil_div, maximum, product

# Once Mesa has cut one loop short, it ends every later one after a single step. The limit is hidden from it.
_LOOP_PROBE = (
    "let limit = 3u + (atomicLoad(&status) >> 31u); var steps = 0u; loop { steps++; if steps >= limit { break; } }"
    f" if steps < 3u {{ atomicMax(&status, {LOOP_CUT}u); }}"
)


def schedule_call(out: Dispatches, kernel: Call) -> None:
    routine, fit = kernel.routine, kernel.fit
    _check(kernel, out.target)
    cores = [tuple(size_of(size, fit.sizes) for size in core) for core in routine.layout.inputs]
    if fills := len(routine.parameters) > len(cores):
        every = axis("i0", product(fit.shape))
        schedule_map(out, Map(kernel.buffers, kernel.value, every, (every,)))
    threads = size_of(routine.threads, fit.sizes)
    count = out.name(kernel.rows * threads)
    with out.dispatch(kernel, [ceil_div(count, THREADS)]) as (group, _):
        k, (result, *operands) = group.k, group.reader.buffers
        ((at, inside),) = group.spread(count)
        row, thread = k.split(inside, (kernel.rows, out.name(maximum(threads, 1), 1)))
        starts = [0 if once else row * product(core) for core, once in zip(cores, fit.shared, strict=True)]
        counts = list(map(product, fit.results))
        starts += [row * sum(counts) + sum(counts[:number]) for number in range(len(counts))]
        buffers = [*operands, *[result] * len(counts)]
        shapes = [*cores, *[shape or (1,) * fills for shape in fit.results]]
        numbers: list[Size] = [thread, *fit.sizes.values()]
        for buffer, start, shape in zip(buffers, starts, shapes, strict=True):
            numbers += [k.bases[buffer] + start, *shape]
        with k.below((at, count)):
            text = "\n".join(_functions(kernel, out.target, buffers, shapes, len(numbers)))
            k.call(kernel.symbol, text, group.reader.buffers, numbers)


def _check(kernel: Call, target: GpuTarget) -> None:
    routine, result = kernel.routine, kernel.buffers[0]
    if routine.is_collective:
        raise BackendError(f"{routine} cannot be part of a GPU program; call it between two jitted functions")
    if routine.wgsl is None:
        raise BackendError(f"the kernel {routine} has no WGSL, so it cannot run on a GPU; give it mt.kernel(wgsl=)")
    if unfit := [x for x in kernel.buffers if Speller(target).is_pair(x)]:
        raise BackendError(f"the kernel {routine} has {unfit[0]}, which this device's WGSL lacks; use int32")
    if result.itemsize < 4 and result != bool_:
        raise BackendError(f"the kernel {routine} gives {result}, which WGSL lacks; use mt.kernel(dtype='int32')")


def _functions(
    kernel: Call, target: GpuTarget, buffers: Sequence[Buffer], shapes: Sequence[Shape], count: int
) -> Iterator[str]:
    """The numbers are the thread, the named sizes, and the start and the shape of each input and result."""
    routine, spell, own = kernel.routine, Speller(target), kernel.symbol
    names, fills = routine.parameters, len(routine.parameters) == len(buffers)
    yield f"var<private> {own}_numbers: array<i32, {count}>;"
    numbers = (f"{own}_numbers[{at}]" for at in range(count))
    given = {name: ("i32", next(numbers)) for name in ("thread", *kernel.fit.sizes)}
    given, arrays, element = given if fills else {}, dict[str, str](), ""
    for at, (buffer, shape) in enumerate(zip(buffers, shapes, strict=True)):
        start, extents = next(numbers), [next(numbers) for _ in shape]
        element = f"{buffer}[{start}]"
        if shape:
            arrays[names[at]] = f"{buffer}[{own}_at{at}("
            yield from _locator(f"{own}_at{at}", start, extents)
        elif at < len(names):
            given[names[at]] = spell.type(buffer.dtype), f"{spell.type(buffer.dtype)}({element})"
    result = "" if fills else f" -> {spell.type(kernel.buffers[0])}"
    yield f"fn {own}_body({', '.join(f'{name}: {kind}' for name, (kind, _) in given.items())}){result} {{"
    yield f"{_indexed(kernel.code, arrays)}\n}}"
    call = f"{own}_body({', '.join(value for _, value in given.values())})"
    yield f"fn {own}({', '.join(f'a{at}: i32' for at in range(count))}) {{"
    yield f"  {own}_numbers = array({', '.join(f'a{at}' for at in range(count))});"
    yield f"  {call};" if fills else f"  {element} = {spell.stored_type(kernel.buffers[0])}({call});"
    yield from [f"  {_LOOP_PROBE}"] * (target.may_cut_loops and bool(re.search(r"\b(for|while|loop)\b", kernel.code)))
    yield "}"


def _locator(name: str, start: str, extents: Sequence[str]) -> Iterator[str]:
    """A function from an index to a place in the buffer. A negative index counts from the end, as in Numba."""
    yield f"fn {name}({', '.join(f'i{axis}: i32' for axis in range(len(extents)))}) -> i32 {{\n  var place = 0;"
    for at, extent in enumerate(extents):
        yield f"  let j{at} = select(i{at}, i{at} + {extent}, i{at} < 0);"
        yield f"  if u32(j{at}) >= u32({extent}) {{ atomicMax(&status, {INDEX_OUT_OF_RANGE}u); return {start}; }}"
        yield f"  place = place * {extent} + j{at};"
    yield f"  return {start} + place;\n}}"


def _indexed(body: str, arrays: Mapping[str, str]) -> str:
    """The body with each `name[index]` turned into `buffer[locator(index)]`."""
    closers: list[str] = []

    def replaced(found: re.Match[str]) -> str:
        if found[0] == "]":
            return closers.pop() if closers else "]"
        if found[0].startswith("/"):
            return found[0]
        closers.append(")]" if found[1] in arrays else "]")
        return arrays.get(found[1], found[0])

    return re.sub(r"//[^\n]*|/\*.*?\*/|(\.?\w*)\s*\[|\]", replaced, body, flags=re.DOTALL)
