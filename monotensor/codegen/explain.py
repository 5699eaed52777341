"""A program in words, at any stage of the compiler."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias, get_args

from monotensor.codegen.cpu.llvm.entry import render_program
from monotensor.codegen.cpu.llvm.toolchain import assembly
from monotensor.codegen.cpu.schedules import schedule
from monotensor.codegen.kernels.calls import Call
from monotensor.codegen.plan import EntryPlan, Plan
from monotensor.codegen.steps import Branch, Check, Launch, Loop, Place, Step
from monotensor.codegen.target import Target
from monotensor.runtime.errors import OptionError
from monotensor.tensors.backend import Backend
from monotensor.tensors.ops import View
from monotensor.tensors.symbolic import LARGEST_SIZE, Dim

Stage: TypeAlias = Literal["plan", "graph", "kernels", "loops", "llvm", "assembly", "wgsl"]


def summary(launch: Launch) -> str:
    """A launch's kind, its result, and the operations that it does."""
    counts = Counter(x.op.name for x in launch.fused if not isinstance(x.op, View) and x.op is not Backend.full)
    work = ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in counts.items())
    work = launch.kernel.routine.name if isinstance(launch.kernel, Call) else work
    more = f" and {count} more" if (count := len(launch.kernel.writes)) else ""
    return f"{type(launch.kernel).__name__} {launch.target.type}{more}: {work or launch.target.op}"


def signature_of(plan: EntryPlan) -> str:
    inputs = ", ".join(f"{name}: {node.type}" for name, node in zip(plan.entry.inputs, plan.inputs, strict=True))
    return f"{plan.entry.name}({inputs}) -> {', '.join(node.type for node in plan.outputs) or 'nothing'}"


def _range(size: Dim) -> str:
    return f"{size.low} <= " * (size.low > 0) + f"{size}" + f" <= {size.high}" * (size.high < LARGEST_SIZE)


def _entry(plan: EntryPlan, numbers: dict[str, int]) -> list[str]:
    bounded = [size for size in plan.entry.sizes if (size.low, size.high) != (0, LARGEST_SIZE)]
    lines = [signature_of(plan), *[f"  needs {_range(size)}" for size in bounded]]
    lines += [f"  needs {guard}" for guard in plan.entry.guards]
    launches, slots = len(plan.launches), len(plan.slots)
    lines.append(f"  {launches} launch{'es' * (launches != 1)}, {slots} workspace slot{'s' * (slots != 1)}")
    return [*lines, *_steps(plan.steps, numbers, "  ")]


def _steps(steps: Sequence[Step], numbers: dict[str, int], indent: str) -> Iterator[str]:
    for step in steps:
        match step:
            case Launch():
                yield f"{indent}kernel{numbers[step.kernel.key]}  {summary(step)}"
                yield f"{indent}    stored because {step.reason}"
            case Loop(_, parts, body, seat=Dim()):
                yield f"{indent}in each of {parts} parts of the batch:"
                yield from _steps(body, numbers, indent + "  ")
            case Loop(_, limit, body, after):
                yield f"{indent}while:" if isinstance(limit, Place) else f"{indent}repeat {limit} times:"
                yield from _steps(body, numbers, indent + "  ")
                yield from _steps(after, numbers, indent)
            case Check(undo) if undo:
                yield f"{indent}if a kernel has failed:"
                yield from _steps(undo, numbers, indent + "  ")
            case Branch(_, if_true, if_false):
                for head, inside in (("if:", if_true), ("else:", if_false)):
                    yield indent + head
                    yield from _steps(inside, numbers, indent + "  ")


def explain(plan: Plan, target: Target, stage: Stage) -> str:
    kernels = {launch.kernel.key: launch.kernel for entry in plan.entries for launch in entry.launches}
    match stage:
        case "plan":
            numbers = {key: number for number, key in enumerate(kernels)}
            head = f"{len(kernels)} kernels for {target.name} ({target.cpu}), {plan.weight_bytes:,} bytes of weights"
            head += "" if plan.source.reduced is None else f"\n{plan.source.reduced.describe(plan.weight_bytes)}"
            return "\n".join([head, *[line for entry in plan.entries for line in _entry(entry, numbers)]])
        case "graph":
            return "\n\n".join(f"{entry.name}:\n{graph}" for entry, graph in plan.source)
        case "kernels":
            return "\n\n".join(f"kernel{i} = {kernel.describe()}" for i, kernel in enumerate(kernels.values()))
        case "loops":
            return "\n\n".join(f"kernel{i} = {schedule(x, target).procedure}" for i, x in enumerate(kernels.values()))
        case "llvm":
            return render_program(plan, target)
        case "assembly":
            return assembly(render_program(plan, target), target)
    stages = [name for name in get_args(Stage) if name != "wgsl"]
    raise OptionError(f"there is no stage called {stage!r}; choose from {', '.join(stages)}")
