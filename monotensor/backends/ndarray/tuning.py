"""Picks each product's tiling by timing the whole program with several. The answer is cached for each CPU."""

import json
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from monotensor.backends.ndarray import native
from monotensor.backends.ndarray.cache import cached
from monotensor.codegen.cut import nodes_within
from monotensor.codegen.kernels.kinds import Product, Tiling
from monotensor.codegen.kernels.views import extents
from monotensor.codegen.plan import Plan
from monotensor.codegen.samples import draw_call, sample_sizes
from monotensor.codegen.steps import Launch, changed
from monotensor.codegen.target import Target
from monotensor.runtime.errors import BackendError
from monotensor.runtime.session import Session
from monotensor.runtime.signature import Array
from monotensor.runtime.trees import put_together
from monotensor.tensors.control import WHILE
from monotensor.tensors.symbolic import variables

_ROUNDS = 9
_MARGIN = 0.97  # of the rule's time, which a tiling must beat so that noise does not choose
_SAMPLE_SIZE = 8


def tuned(plan: Plan, target: Target, threads: int) -> Plan:
    """The target must run here. The choices hold for any target with the same registers."""
    if not any(_is_tunable(launch) for entry in plan.entries for launch in entry.launches):
        return plan
    key = f"tuned {target!r} {threads}\n{plan.key()}"
    chosen = json.loads(cached(key, lambda: json.dumps(_quickest(plan, target, threads)).encode())[0])
    return _with(plan, {kernel: Tiling(*tiling) for kernel, tiling in chosen.items()})


def _is_tunable(launch: Launch) -> bool:
    x = launch.kernel
    return isinstance(x, Product) and not variables(*extents((*x.axes, x.row, x.column, x.depth)))


def _with(plan: Plan, tilings: dict[str, Tiling]) -> Plan:
    def tiled(launch: Launch) -> Launch:
        kernel = launch.kernel
        if not isinstance(kernel, Product) or kernel.key not in tilings:
            return launch
        return replace(launch, kernel=replace(kernel, tiling=tilings[kernel.key]))

    return replace(plan, entries=tuple(replace(entry, steps=changed(entry.steps, tiled)) for entry in plan.entries))


def _candidates(target: Target) -> list[Tiling]:
    """Other heights of a register tile, and then other numbers of tiles in a task."""
    rows, tiles = target.tile_rows, target.task_tiles
    ways = [(rows - 2, tiles), (rows - 1, tiles), (rows + 2, tiles), (rows, tiles // 4), (rows, tiles * 4)]
    return [Tiling(target.registers, *way) for way in ways]


def _quickest(plan: Plan, target: Target, threads: int) -> dict[str, Tiling]:
    """In its program a kernel finds the caches as it will in use, which it would not on its own."""
    times = {x.kernel.key: np.zeros(1) for entry in plan.entries for x in entry.launches if _is_tunable(x)}
    candidates, weights = _candidates(target), native.lay_out_weights(plan)
    plans = [plan, *[_with(plan, dict.fromkeys(times, tiling)) for tiling in candidates]]
    programs = [native.load(each, weights, target, threads, timed=True) for each in plans]
    for number, entry in enumerate(plan.entries):
        if any(map(_is_tunable, entry.launches)):
            for launch, spent in zip(entry.launches, _launch_times(plan, number, programs).T, strict=True):
                if launch.kernel.key in times:
                    times[launch.kernel.key] = times[launch.kernel.key] + spent
    return {
        kernel: candidates[spent[1:].argmin()]
        for kernel, spent in times.items()
        if len(spent) > 1 and spent[1:].min() < _MARGIN * spent[0]
    }


def _launch_times(plan: Plan, number: int, programs: list[native.Loaded]) -> NDArray[np.float64]:
    """For each program and each launch of an entry point, the median over interleaved calls on random inputs.

    Where random inputs will not do, all times are zero, and so the rule stands. A while loop might never end on them.
    """
    (entry, graph), launches = list(plan.source)[number], len(plan.entries[number].launches)
    sessions, sizes = [Session(each.program) for each in programs], sample_sizes(entry, _SAMPLE_SIZE)
    untimed = np.zeros((len(programs), launches))
    if sizes is None or any(node.op is WHILE for node in nodes_within(graph.nodes)):
        return untimed

    def call(session: Session, arrays: list[Array]) -> list[Array]:
        session.reset()
        leaves = iter(arrays)
        getattr(session, entry.name)(**{name: put_together(tree, leaves) for name, tree in entry.parameters.items()})
        return []

    def timed(program: native.Loaded, session: Session) -> NDArray[np.float64]:
        call(session, inputs)  # to fill the caches
        program.times(launches)
        call(session, inputs)
        return program.times(launches)

    generator = np.random.default_rng(0)
    try:
        inputs = draw_call(entry, graph, sizes, [plan.source.state], generator, lambda x: call(sessions[0], x))[0]
    except BackendError:  # no draw had its indices in range
        return untimed
    return np.median([list(map(timed, programs, sessions)) for _ in range(_ROUNDS)], axis=0)
