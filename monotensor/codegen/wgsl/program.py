"""Turns a plan into what the GPU runtime replays: shaders, and steps whose sizes are formulas."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from monotensor.codegen.explain import summary
from monotensor.codegen.kernels.formula import offsets
from monotensor.codegen.kernels.kinds import Kernel
from monotensor.codegen.loops.ir import Buffer
from monotensor.codegen.manifest import all_guards
from monotensor.codegen.plan import EntryPlan, Plan
from monotensor.codegen.steps import Branch, Check, Launch, Loop, Place, Step, Storage
from monotensor.codegen.wgsl.formulas import dividends, formula
from monotensor.codegen.wgsl.renderer import render
from monotensor.codegen.wgsl.schedules import schedule
from monotensor.codegen.wgsl.schedules.product import Tuner
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.codegen.wgsl.workgroups import Dispatches, divides
from monotensor.runtime.gpu import format as gpu
from monotensor.tensors.dtypes import DType, bool_
from monotensor.tensors.symbolic import Dim, Size, bounds, key, same


class Lowering:
    """`code` is the result. `scheduled` has the loop IR of each kernel, for people to read."""

    def __init__(self, plan: Plan, target: GpuTarget, tuner: Tuner | None = None) -> None:
        self._target, self._tuner = target, tuner
        self.scheduled: dict[object, Dispatches] = {}
        self._if_failed: bool | None = None  # what the status must be for the next launch to run
        self._kernels: dict[object, int] = {}
        held = {at: node for node, at in plan.weights.items() if node.data is not None and node.data.size}
        self._numbers = {("weights", at): number for number, at in enumerate(held)}
        state = [(plan.state[name], array) for name, array in plan.source.state.items()]
        self._numbers |= {("state", at): number for number, (at, array) in enumerate(state) if array.size}
        weights = [(at, node.dtype.name, [int(size) for size in node.shape]) for at, node in held.items()]
        self.code: gpu.Code = {"shaders": [], "kernels": [], "weights": weights, "entries": []}
        self.code["entries"] += map(self._entry, plan.entries)

    def _entry(self, plan: EntryPlan) -> gpu.EntryCode:
        self._slots = {storage: number for number, slot in enumerate(plan.slots) for storage in slot.items}
        self._needs: dict[int, dict[str, Size]] = defaultdict(dict)
        self._may_have_failed, self._if_failed = False, None
        steps = list(self._steps(plan.steps))
        conditions = [guard.condition for guard in all_guards(plan.entry)]
        return {
            "sizes": [size.key for size in plan.entry.sizes],
            "guards": [(formula(x.left), x.relation, formula(x.right)) for x in conditions],
            "outputs": [list(map(formula, node.shape)) for node in plan.outputs],
            "slots": [["max", 0, *map(formula, self._needs[number].values())] for number in range(len(plan.slots))],
            "steps": steps,
            "fails": self._may_have_failed,
        }

    def _buffer(self, storage: Storage, dtype: DType) -> gpu.Role:
        if storage.region == "workspace":
            size = storage.size * max(4 // dtype.itemsize, 1)  # the plan counts a narrow element at its own size
            self._needs[self._slots[storage]][key(size)] = size
            return "workspace", self._slots[storage]
        if storage.region in ("inputs", "outputs"):
            return storage.region, storage.at
        number = self._numbers.get((storage.region, storage.at))
        return (storage.region, number) if number is not None else (gpu.NOTHING, 0)

    def _place(self, place: Place, dtype: DType) -> gpu.Place:
        return self._buffer(place.storage, dtype), formula(place.offset // dtype.itemsize)

    def _steps(self, steps: Sequence[Step]) -> Iterator[gpu.Step]:
        for step in steps:
            match step:
                case Launch(kernel, buffers):
                    places = list(map(self._place, buffers, kernel.buffers))
                    yield {
                        "kernel": self._kernel(step, [role for role, _ in places]),
                        "buffers": places,
                        "name": summary(step),
                    }
                case Check(undo) if self._may_have_failed:
                    self._if_failed = True
                    yield from self._steps(undo)
                    self._if_failed = False
                case Loop(counter, limit, body, after):
                    outside = self._if_failed
                    inside = list(self._steps(body))
                    self._if_failed = outside  # the host reads the status with each predicate
                    ends = (
                        {"while": self._place(limit, bool_)} if isinstance(limit, Place) else {"times": formula(limit)}
                    )
                    yield {"counter": counter.key, "body": inside, "after": list(self._steps(after))} | ends
                case Branch(condition, if_true, if_false):
                    branches = [list(self._steps(branch)) for branch in (if_false, if_true)]
                    yield {"if": self._place(condition, bool_), "branches": branches}

    def _kernel(self, launch: Launch, roles: list[gpu.Role]) -> int:
        # Inside a loop a buffer may start anywhere in its binding. If that is at a whole vector, loads stay wide.
        starts = [
            place.offset // dtype.itemsize for place, dtype in zip(launch.buffers, launch.kernel.buffers, strict=True)
        ]
        units = tuple(0 if same(start, 0) else 4 if divides(4, start) else 1 for start in starts)
        # A dispatch cannot bind one buffer both read-only and writable, as the two halves of a carry would be.
        written = {roles[number] for number in launch.kernel.written}
        aliased = tuple(role in written for role in roles)
        identity = launch.kernel.key, launch.kernel.buffers, units, aliased, self._if_failed
        if identity not in self._kernels:
            self._kernels[identity] = len(self.code["kernels"])
            self.code["kernels"].append(self._describe(launch.kernel, units, aliased))
        passes = self.code["kernels"][self._kernels[identity]]["dispatches"]
        self._may_have_failed |= any(self.code["shaders"][each["shader"]]["fails"] for each in passes)
        return self._kernels[identity]

    def _describe(self, kernel: Kernel, units: tuple[int, ...], aliased: tuple[bool, ...]) -> gpu.KernelCode:
        bases = [Dim(f"#base{number}", 0, gpu.LARGEST_INDEX) for number in range(len(units))]
        identity = kernel.key, kernel.buffers, units
        if identity not in self.scheduled:
            starts = [base * unit for base, unit in zip(bases, units, strict=True)]
            self.scheduled[identity] = schedule(kernel, self._target, starts, self._tuner)
        out, dispatches = self.scheduled[identity], list[gpu.DispatchCode]()
        for each in out.written:
            buffers = each.group.reader.buffers
            roles: dict[Buffer, int | str] = {x: at for at, x in enumerate(buffers)} | {each.group.scratch: gpu.SCRATCH}
            writable = [x for x, twice in zip(buffers, aliased, strict=True) if twice]
            shader = render(each.procedure, self._target, each.group.k.threads, roles, writable, self._if_failed)
            dispatches.append(
                {
                    "shader": len(self.code["shaders"]),
                    "tasks": formula(each.tasks),
                    "times": formula(each.times),
                    "sizes": [size.key for size, _ in each.procedure.sizes],
                    "variant": each.variant,
                    "is_split": each.is_split,
                }
            )
            self.code["shaders"].append(shader)
        divided = [x for offset in (kernel.store, *offsets(*kernel.exprs.values())) for x in dividends(offset)]
        large = {key(x): formula(x) for x in divided if bounds(x)[1] > gpu.LARGEST_INDEX}
        return {
            "choice": out.choice,
            "named": out.named,
            "bases": [
                (number, base.key, unit) for number, (base, unit) in enumerate(zip(bases, units, strict=True)) if unit
            ],
            "scratch": [(variant, formula(4 * words)) for variant, words in out.scratch.items()],
            "indices": list(large.values()),
            "dispatches": dispatches,
        }
