"""Counts the flash and the RAM that an artifact needs, and holds them to limits."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import TypeAlias

from monotensor.artifacts.deployment import Deployment
from monotensor.codegen.memory import byte_size
from monotensor.codegen.plan import EntryPlan, Plan
from monotensor.codegen.target import ALIGNMENT
from monotensor.runtime.errors import BackendError
from monotensor.tensors.symbolic import LARGEST_SIZE, Size, bounds, variables

# The bytes of each item under "flash" and under "ram". None stands for a number that grows with a size without bound.
Ledger: TypeAlias = dict[str, dict[str, int | None]]

_HELPER_STACK = 256  # bytes, which cover any one of the routines for long division and soft floats
_REALIGNMENT = 16
_TITLES = {"flash": "flash", "ram": "RAM"}


def _largest(sizes: Iterable[Size]) -> int | None:
    listed = list(sizes)
    unbounded = any(size.high == LARGEST_SIZE for size in variables(*listed))
    return None if unbounded else max(bounds(size)[1] for size in listed)


def largest_workspace(*entries: EntryPlan) -> int | None:
    """Enough for any sizes, with room to align it."""
    return _largest(entry.workspace_bytes + ALIGNMENT for entry in entries)


def make_ledger(plan: Plan, code_bytes: int, stack_bytes: int | None) -> Ledger:
    ram = {
        "workspace": largest_workspace(*plan.entries),
        "state": plan.state_bytes,
        "inputs and outputs": _largest(sum(map(byte_size, (*x.inputs, *x.outputs))) for x in plan.entries),
    }
    flash: dict[str, int | None] = {"code": code_bytes, "weights": plan.weight_bytes}
    return {"flash": flash, "ram": ram if stack_bytes is None else ram | {"stack": stack_bytes}}


def deepest_stack(assembly: str) -> int:
    """The most stack that any function of some Thumb code needs, from the directives that describe its frames."""
    bodies = dict(re.findall(r'^"?([^\s":]+)"?:[^\n]*\n\s*\.fnstart\n(.*?)\.fnend', assembly, re.MULTILINE | re.DOTALL))

    @cache
    def depth(function: str) -> int:
        if (body := bodies.get(function)) is None:
            return _HELPER_STACK
        frame = _REALIGNMENT + sum(map(int, re.findall(r"\.pad\s+#(\d+)", body)))
        for vectors, registers in re.findall(r"\.(v?)save\s+\{(.*)\}", body):
            frame += (8 if vectors else 4) * len(registers.split(","))
        return frame + max(map(depth, re.findall(r'\tb(?:l|\w\w)?(?:\.w)?\t"?([A-Za-z_][^\s"]*)', body)), default=0)

    return max(map(depth, bodies))


def _total(items: Mapping[str, int | None]) -> int | None:
    return None if None in items.values() else sum(filter(None, items.values()))


def ledger_lines(ledger: Ledger) -> list[str]:
    def line(title: str, size: int | None) -> str:
        return f"{title:<22}{'unbounded' if size is None else f'{size:,} bytes':>18}"

    return [
        text
        for kind, items in ledger.items()
        for text in (line(_TITLES[kind], _total(items)), *[line(f"  {item}", size) for item, size in items.items()])
    ]


def check_limits(name: str, ledger: Ledger, deployment: Deployment) -> None:
    problems = []
    for kind, limit in (("flash", deployment.max_flash), ("ram", deployment.max_ram)):
        if limit is not None and (total := _total(ledger[kind])) is None:
            problems.append("RAM without bound; give each size a largest value, as with --size batch=1..4")
        elif limit is not None and total is not None and total > limit:
            problems.append(f"{total:,} bytes of {_TITLES[kind]}, {total - limit:,} more than the limit of {limit:,}")
    if problems:
        raise BackendError("\n  ".join([f"{name} needs {', and '.join(problems)}", *ledger_lines(ledger)]))
