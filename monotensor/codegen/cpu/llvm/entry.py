"""Renders a planned program: its kernels, each compiled once, and the entry points that launch them."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import get_args

from monotensor.codegen.cpu.llvm.builtin import render_builtin
from monotensor.codegen.cpu.llvm.float_mode import float_mode
from monotensor.codegen.cpu.llvm.kernel import render_kernel
from monotensor.codegen.cpu.llvm.pool import release_pool
from monotensor.codegen.cpu.llvm.writer import NULL, Function, Module, Operand
from monotensor.codegen.cpu.schedules import Scheduled, schedule
from monotensor.codegen.cpu.sizes import schedule_guards, schedule_sizes
from monotensor.codegen.loops.ir import Procedure
from monotensor.codegen.memory import typical
from monotensor.codegen.plan import EntryPlan, Plan
from monotensor.codegen.steps import MOST_SEATS, Branch, Check, Launch, Loop, Place, Region, Step, flat
from monotensor.codegen.target import Target
from monotensor.runtime.abi import symbol
from monotensor.runtime.threads import MOST_THREADS
from monotensor.tensors.symbolic import Size, Symbolic, Variable, at_most, key, minimum

TIMES = "times"  # in a timed program: each launch adds its nanoseconds to its own element
_CYCLES_PER_THREAD = 11000  # the least work that repays handing it to another core, and fetching its results back
_CYCLES_TO_GO_ON = 4000  # with two threads that are at work already, and so have half of the operands each
_CYCLES_PER_CHUNK = 100_000  # the least that one thread takes over from another, whose data it must then fetch
_MOST_CYCLES = 1 << 30  # which any target's index holds
_MOST_STORES = 64  # in a row, beyond which a loop makes them: LLVM's time grows as their square
_MOST_INLINED = 24  # launches of a loop's body: each is compiled anew, and LLVM's time grows faster than a function


@dataclass(frozen=True, eq=False)
class _Kernel:
    name: str
    scheduled: Scheduled

    @property
    def cycles(self) -> Size:
        return minimum(self.scheduled.cycles, _MOST_CYCLES)

    @property
    def threads(self) -> Size:
        """How many threads it can keep busy."""
        return minimum(self.cycles // _CYCLES_PER_THREAD, self.scheduled.procedure.tasks)


def render_program(plan: Plan, target: Target, prefix: str = "", *, timed: bool = False) -> str:
    """LLVM IR that exports `run` and `measure` for each entry point, and `call` if the target can have Python."""
    module = Module(target)
    kernels: dict[str, _Kernel] = {}
    for launch in (launch for entry in plan.entries for launch in entry.launches):
        if launch.kernel.key not in kernels:
            kernels[launch.kernel.key] = kernel = _Kernel(f"kernel{len(kernels)}", schedule(launch.kernel, target))
            _render_task(module, kernel)
    _render_launcher(module)
    longest = max(len(entry.launches) for entry in plan.entries)
    times = module.data(prefix + TIMES, f"global [{longest + 1} x i64] zeroinitializer") if timed else None
    for number, entry in enumerate(plan.entries):
        run, measure, call = (symbol(prefix, role, number) for role in ("run", "measure", "call"))
        _render_measure(module, measure, entry)
        _render_run(module, run, entry, kernels, times)
        if target.hosted:
            render_builtin(module, call, measure, run, entry)
    return str(module)


def _render_task(module: Module, kernel: _Kernel) -> None:
    """The kernel as `i32 name(word* arguments, first, stop)`, the one form that the pool calls."""
    procedure = kernel.scheduled.procedure
    render_kernel(module, f"{kernel.name}.body", procedure, "alwaysinline")
    f = module.function(kernel.name, "i32", ["ptr", module.word, module.word], attributes="noinline")
    kinds = ["ptr"] * len(procedure.buffers) + [module.word] * len(procedure.sizes)
    given = [f.load(kind, f.arguments[0], number) for number, kind in enumerate(kinds)]
    f.ret(f.call("i32", f"{kernel.name}.body", *given, *f.arguments[1:]))


def _render_launcher(module: Module) -> None:
    f = module.function("launch", "i32", ["ptr"] * 4 + [module.word] * 3, attributes="noinline")
    pool, ticket, kernel, arguments, tasks, cycles, to_go_on = f.arguments
    with f.when(f.cast("ptrtoint", pool, module.word).differs(0)):
        useful, at_work = cycles // _CYCLES_PER_THREAD, f.load(module.word, ticket).differs(0)
        useful = f.select(at_work & (useful < 2) & (cycles >= to_go_on), f.number(2), useful)
        threads = f.least(f.load(module.word, pool, 1), f.least(useful, tasks))
        with f.when(threads > 1):
            chunks = cycles // threads // _CYCLES_PER_CHUNK + 1
            f.ret(f.call("i32", f.load("ptr", pool), ticket, kernel, arguments, tasks, threads, chunks))
    f.ret(f.call("i32", kernel, arguments, f.number(0), tasks))


class _Numbers:
    """The values of sizes inside one function. They come from a procedure in loop IR, which LLVM inlines."""

    def __init__(self, f: Function, plan: EntryPlan, given: dict[Variable, Operand]) -> None:
        self.f, self.plan, self.given = f, plan, given
        self.names = (f"{f.address.text[1:]}.inner{n}" for n in itertools.count())  # for the functions that it needs

    def _call(self, procedure: Procedure, *table: Operand) -> Operand:
        render_kernel(self.f.module, name := next(self.names), procedure, "alwaysinline")
        sizes = [self.given[size] for size, _ in procedure.sizes]
        return self.f.call("i32", name, *table, *sizes, self.f.number(0), self.f.number(1))

    def check(self) -> None:
        """Return the status of sizes that break a guard, or are too large."""
        status = self._call(schedule_guards(self.plan, self.f.module.target))
        with self.f.when(status.differs(0)):
            self.f.ret(status)

    def of(self, wanted: Iterable[Size]) -> Callable[[Size], Operand]:
        f, symbolic = self.f, {key(size): size for size in wanted if isinstance(size, Symbolic)}
        table = f.stack(f.module.word, len(symbolic))
        if symbolic:
            self._call(schedule_sizes(list(symbolic.values()), f.module.target), table)
        values = {name: f.load(f.module.word, table, number) for number, name in enumerate(symbolic)}
        wrap = 2**f.module.target.index_bits  # a size beyond it has been refused by `check`
        return lambda size: values[key(size)] if isinstance(size, Symbolic) else f.number(size % wrap)


def _sizes(f: Function, plan: EntryPlan, sizes: Operand) -> dict[Variable, Operand]:
    return {size: f.load(f.module.word, sizes, number) for number, size in enumerate(plan.entry.sizes)}


def _render_measure(module: Module, name: str, plan: EntryPlan) -> None:
    f = module.function(name, "i32", ["ptr", "ptr"], exported=True)
    numbers = _Numbers(f, plan, _sizes(f, plan, f.arguments[0]))
    numbers.check()
    wanted = [plan.workspace_bytes, *[size for output in plan.outputs for size in output.shape]]
    value = numbers.of(wanted)
    if len(wanted) <= _MOST_STORES:
        for number, size in enumerate(wanted):
            f.store(value(size), f.arguments[1], number)
    else:
        distinct = {key(size): size for size in wanted}
        values, place = f.array(list(map(value, distinct.values()))), {x: at for at, x in enumerate(distinct)}
        table = f.table([place[key(size)] for size in wanted])
        with f.loop(f.number(0), f.number(len(wanted))) as at:
            f.store(f.load(module.word, values, f.load(module.word, table, at)), f.arguments[1], at)
    f.ret(f.number(0, "i32"))


def _render_run(module: Module, name: str, plan: EntryPlan, kernels: dict[str, _Kernel], times: Operand | None) -> None:
    f = module.function(name, "i32", ["ptr"] * 7, exported=True, attributes="noinline")
    weights, state, workspace, pool, sizes, inputs, outputs = f.arguments
    numbers = _Numbers(f, plan, _sizes(f, plan, sizes))
    numbers.check()
    regions = dict(zip(get_args(Region), (weights, state, workspace, inputs, outputs), strict=True))
    run = _Run(numbers, regions, kernels, pool if module.target.hosted else None, times)
    with float_mode(f):
        run.block(plan.steps)
        f.begin(run.end)
    if module.target.hosted:
        release_pool(f, run.ticket)
    f.ret(f.load("i32", run.status))


class _Run:
    """Takes steps inside one function. Without a `pool`, all on its own thread."""

    def __init__(
        self,
        numbers: _Numbers,
        regions: dict[str, Operand],
        kernels: dict[str, _Kernel],
        pool: Operand | None,
        times: Operand | None,
    ) -> None:
        self.numbers, self.regions, self.kernels, self.pool, self.times = numbers, regions, kernels, pool, times
        self.f, self.plan, self.word = (f := numbers.f), numbers.plan, numbers.f.module.word
        self.order = {launch: number for number, launch in enumerate(self.plan.launches)}
        self.loops = 0  # how many enclose the step in hand
        self.sharers = f.number(1)  # how many threads take these steps at once
        self.ticket, self.status, self.end = f.array([f.number(0)]), f.array([f.number(0, "i32")]), f.label()
        procedures = [kernel.scheduled.procedure for kernel in kernels.values()]
        self.arguments = f.stack(self.word, max((len(p.buffers) + len(p.sizes) for p in procedures), default=0))

    def address(self, place: Place, value: Callable[[Size], Operand]) -> Operand:
        base, storage = self.regions[place.storage.region], place.storage
        base = self.f.load("ptr", base, storage.at) if storage.region in ("inputs", "outputs") else base
        return self.f.at(base, value(self.plan.offset(place)), "i8")

    def is_true(self, place: Place) -> Operand:
        return self.f.load("i8", self.address(place, self.numbers.of([self.plan.offset(place)]))).differs(0)

    def block(self, steps: Sequence[Step]) -> None:
        f, launches = self.f, [step for step in steps if isinstance(step, Launch)]
        used = dict.fromkeys(self.kernels[launch.kernel.key] for launch in launches)
        wanted = [self.plan.offset(place) for launch in launches for place in launch.buffers]
        value = self.numbers.of([*wanted, *[n for x in used for n in (x.scheduled.procedure.tasks, x.cycles)]])
        for step in steps:
            match step:
                case Launch():
                    with self.timed(step):
                        self.launch(step, value, len(launches) <= _MOST_INLINED)
                case Check(undo):
                    if undo:
                        with f.when(f.load("i32", self.status).differs(0)):
                            self.block(undo)
                    f.leave_unless(f.load("i32", self.status).equals(0), self.end)
                case Branch(condition, if_true, if_false):
                    taken = self.is_true(condition)
                    for holds, inside in ((taken, if_true), (taken.equals(0), if_false)):
                        with f.when(holds):
                            self.block(inside)
                case Loop(seat=None):
                    self.loop(step)
                case Loop():
                    self.share(step)

    def loop(self, loop: Loop) -> None:
        f, limit, cell = self.f, loop.limit, self.f.array([self.f.number(0)])
        with f.forever() as done:
            self.numbers.given[loop.counter] = counter = f.load(self.word, cell)
            f.leave_unless(
                self.is_true(limit) if isinstance(limit, Place) else counter < self.numbers.of([limit])(limit), done
            )
            self.loops += 1
            self.block(loop.body)
            self.loops -= 1
            f.store(counter + 1, cell)
        self.block(loop.after)
        del self.numbers.given[loop.counter]

    def share(self, loop: Loop) -> None:
        """Threads take whole steps of a loop. If too few are left for that, they share the kernels of each instead."""
        f, limit = self.f, loop.limit
        assert not isinstance(limit, Place)
        steps, pool, inner = self.numbers.of([limit])(limit), self.pool or NULL, self.stepping(loop)
        following, known = f.array([f.number(0)]), [*self.regions.values(), *self.numbers.given.values()]
        if self.pool is not None:
            with f.when(f.cast("ptrtoint", pool, self.word).differs(0)):
                threads = f.load(self.word, pool, 1)
                kernels = [self.kernels[step.kernel.key] for step in flat(loop.body) if isinstance(step, Launch)]
                useful = f.least(threads, f.number(min(max([1, *[typical(x.threads) for x in kernels]]), MOST_THREADS)))
                left = steps % threads
                stop = f.select(left * 4 > useful * 3, steps, steps - left)
                seats = f.least(f.least(threads, stop), f.number(MOST_SEATS))
                with f.when(seats > 1):
                    words = f.array([*known, NULL, NULL, following, stop, seats])
                    self.note(
                        f.call("i32", "launch", pool, self.ticket, inner, words, seats, *[f.number(_MOST_CYCLES)] * 2)
                    )
                    f.store(stop, following)
        words = f.array([*known, pool, self.ticket, following, steps, f.number(1)])
        self.note(f.call("i32", inner, words, f.number(0), f.number(1)))

    def stepping(self, loop: Loop) -> Operand:
        """A kernel whose tasks are seats. Each takes the following step of the loop, until they come to a stop."""
        assert loop.seat is not None
        name, word = next(self.numbers.names), self.word
        f = self.f.module.function(name, "i32", ["ptr", word, word], attributes="noinline")
        kinds = [x.type for x in (*self.regions.values(), *self.numbers.given.values())] + ["ptr"] * 3 + [word] * 2
        *known, pool, ticket, following, stop, sharers = (f.load(x, f.arguments[0], at) for at, x in enumerate(kinds))
        numbers = _Numbers(f, self.plan, dict(zip(self.numbers.given, known[len(self.regions) :], strict=True)))
        run = _Run(numbers, dict(zip(self.regions, known, strict=False)), self.kernels, self.pool and pool, self.times)
        run.ticket, run.sharers = ticket, sharers
        with f.loop(*f.arguments[1:]) as numbers.given[loop.seat], f.forever() as done:
            if self.pool is None:
                f.store((step := f.load(self.word, following)) + 1, following)
            else:
                step = f.let(self.word, f"atomicrmw add {following}, {f.number(1)} monotonic")
            f.leave_unless(step < stop, done)
            numbers.given[loop.counter] = step
            if loop.rows is not None:
                numbers.given[loop.rows[0]] = numbers.of(loop.rows[1:])(loop.rows[1])
            run.block(loop.body)
        f.ret(f.load("i32", run.status))
        return f.address

    def note(self, status: Operand) -> None:
        self.f.store(self.f.load("i32", self.status) | status, self.status)

    def launch(self, launch: Launch, value: Callable[[Size], Operand], may_inline: bool) -> None:
        f, kernel = self.f, self.kernels[launch.kernel.key]
        procedure, addresses = kernel.scheduled.procedure, [self.address(place, value) for place in launch.buffers]
        words = [*addresses, *[self.numbers.given[size] for size, _ in procedure.sizes]]
        task, tasks = Operand("ptr", f"@{kernel.name}"), value(procedure.tasks)
        short = at_most(kernel.scheduled.cycles, _CYCLES_PER_THREAD)
        inlined = may_inline and self.loops > 0 and short and not f.module.target.compact
        for number, word in enumerate(() if inlined else words):
            f.store(word, self.arguments, number)
        # What a step of a loop reads was left by the step before, so it does not matter who was at work earlier.
        to_go_on = 2 * _CYCLES_PER_THREAD if self.loops else _CYCLES_TO_GO_ON
        alone = at_most(kernel.cycles, to_go_on - 1) or at_most(procedure.tasks, 1)
        if inlined:  # a short step of a loop would notice the call
            result = f.call("i32", f"{kernel.name}.body", *words, f.number(0), tasks)
        elif not alone and self.pool is not None:
            sizes = tasks, value(kernel.cycles), f.number(to_go_on)
            result = f.call("i32", "launch", self.pool, self.ticket, task, self.arguments, *sizes)
        else:
            result = f.call("i32", task, self.arguments, f.number(0), tasks)
        self.note(result)

    @contextmanager
    def timed(self, launch: Launch) -> Iterator[None]:
        f = self.f

        def now() -> Operand:
            f.call("i32", "clock_gettime", f.number(time.CLOCK_MONOTONIC, "i32"), clock := f.stack("i64", 2))
            return f.load("i64", clock) * 1_000_000_000 + f.load("i64", clock, 1)

        if self.times is None:
            yield
            return
        start = now()
        yield
        total = f.at(self.times, self.order[launch], "i64")
        f.let("i64", f"atomicrmw add {total}, {(now() - start) // self.sharers} monotonic")
