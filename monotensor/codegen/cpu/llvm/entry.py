"""Renders a planned program: its kernels, each compiled once, and the entry points that launch them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from monotensor.codegen.cpu.llvm.builtin import render_builtin
from monotensor.codegen.cpu.llvm.float_mode import float_mode
from monotensor.codegen.cpu.llvm.kernel import render_kernel
from monotensor.codegen.cpu.llvm.pool import release_pool
from monotensor.codegen.cpu.llvm.writer import Function, Module, Operand
from monotensor.codegen.cpu.schedules import Scheduled, schedule
from monotensor.codegen.cpu.sizes import schedule_sizes
from monotensor.codegen.plan import EntryPlan, Launch, Place, Plan
from monotensor.codegen.target import Target
from monotensor.runtime.abi import symbol
from monotensor.tensors.symbolic import Size, Symbolic, Variable, bounds, key, minimum

TIMES = "times"  # in a timed program: nanoseconds on a monotonic clock, before the first launch and after each
_CYCLES_PER_THREAD = 6000  # the least work that repays handing it to another core, and fetching its results back


@dataclass(frozen=True, eq=False)
class _Kernel:
    name: str
    scheduled: Scheduled

    @property
    def threads(self) -> Size:
        """How many threads it can keep busy."""
        return minimum(self.scheduled.cycles // _CYCLES_PER_THREAD, self.scheduled.procedure.tasks)


def render_program(plan: Plan, target: Target, prefix: str = "", *, timed: bool = False) -> str:
    """LLVM IR that exports `run`, `measure` and `call` for each entry point."""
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
    f = module.function("launch", "i32", ["ptr"] * 4 + [module.word] * 2, attributes="noinline")
    pool, ticket, kernel, arguments, tasks, useful = f.arguments
    with f.when(f.cast("ptrtoint", pool, module.word).differs(0)):
        threads = f.least(f.load(module.word, pool, 1), useful)
        with f.when(threads > 1):
            f.ret(f.call("i32", f.load("ptr", pool), ticket, kernel, arguments, tasks, threads))
    f.ret(f.call("i32", kernel, arguments, f.number(0), tasks))


def _work_out(f: Function, plan: EntryPlan, sizes: Operand, wanted: list[Size]) -> Callable[[Size], Operand]:
    """Check the guards, or return their status. Gives the way to the value of each wanted size."""
    symbolic = {key(size): size for size in wanted if isinstance(size, Symbolic)}
    procedure, name = schedule_sizes(plan, list(symbolic.values()), f.module.target), f"{f.address.text[1:]}.sizes"
    render_kernel(f.module, name, procedure, "alwaysinline")
    order: dict[Variable, int] = {size: number for number, size in enumerate(plan.entry.sizes)}
    given = [f.load(f.module.word, sizes, order[size]) for size, _ in procedure.sizes]
    table = f.stack(f.module.word, len(symbolic))
    status = f.call("i32", name, table, *given, f.number(0), f.number(1))
    with f.when(status.differs(0)):
        f.ret(status)
    values = {name: f.load(f.module.word, table, number) for number, name in enumerate(symbolic)}
    return lambda size: (
        values[key(size)] if isinstance(size, Symbolic) else f.number(size % 2**f.module.target.index_bits)
    )


def _render_measure(module: Module, name: str, plan: EntryPlan) -> None:
    f = module.function(name, "i32", ["ptr", "ptr"], exported=True)
    wanted = [plan.workspace_bytes, *[size for output in plan.outputs for size in output.shape]]
    value = _work_out(f, plan, f.arguments[0], wanted)
    for number, size in enumerate(wanted):
        f.store(value(size), f.arguments[1], number)
    f.ret(f.number(0, "i32"))


def _render_run(module: Module, name: str, plan: EntryPlan, kernels: dict[str, _Kernel], times: Operand | None) -> None:
    f = module.function(name, "i32", ["ptr"] * 7, exported=True, attributes="noinline")
    weights, state, workspace, pool, sizes, inputs, outputs = f.arguments
    regions = {"weights": weights, "state": state, "workspace": workspace, "inputs": inputs, "outputs": outputs}
    used = [kernels[launch.kernel.key] for launch in plan.launches]
    wanted = [*plan.entry.sizes, *[place.at for launch in plan.launches for place in launch.buffers]]
    wanted += [size for kernel in dict.fromkeys(used) for size in (kernel.scheduled.procedure.tasks, kernel.threads)]
    value = _work_out(f, plan, sizes, wanted)

    def address(place: Place) -> Operand:
        if place.region in ("inputs", "outputs"):
            return f.load("ptr", regions[place.region], value(place.at))
        return f.at(regions[place.region], value(place.at), "i8")

    ticket, status, end = f.array([f.number(0)]), f.array([f.number(0, "i32")]), f.label()
    procedures = [kernel.scheduled.procedure for kernel in used]
    arguments = f.stack(module.word, max((len(p.buffers) + len(p.sizes) for p in procedures), default=0))
    launched = 0
    with float_mode(f):
        _note_time(f, times, launched)
        for step in plan.steps:
            if not isinstance(step, Launch):
                f.leave_unless(f.load("i32", status).equals(0), end)
                continue
            kernel, procedure = used[launched], procedures[launched]
            for number, word in enumerate([*map(address, step.buffers), *[value(size) for size, _ in procedure.sizes]]):
                f.store(word, arguments, number)
            task, tasks = Operand("ptr", f"@{kernel.name}"), value(procedure.tasks)
            if bounds(kernel.threads)[1] > 1:
                result = f.call("i32", "launch", pool, ticket, task, arguments, tasks, value(kernel.threads))
            else:
                result = f.call("i32", task, arguments, f.number(0), tasks)
            f.store(f.load("i32", status) | result, status)
            _note_time(f, times, launched := launched + 1)
        f.begin(end)
    release_pool(f, ticket)
    f.ret(f.load("i32", status))


def _note_time(f: Function, times: Operand | None, number: int) -> None:
    if times is not None:
        now = f.stack("i64", 2)
        f.call("i32", "clock_gettime", f.number(time.CLOCK_MONOTONIC, "i32"), now)
        f.store(f.load("i64", now) * 1_000_000_000 + f.load("i64", now, 1), times, number)
