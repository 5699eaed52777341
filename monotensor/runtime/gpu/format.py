"""What the generator and the GPU runtime agree on: a program's code as JSON data, and the formulas in it.

Every element takes at least a word on the device. A shader's first binding is its uniforms: the number of tasks,
and then its sizes. Every dispatch is one workgroup deep, from which the shader gets a zero.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

INT64, FLOAT64, SUBGROUPS = "shader-int64", "shader-f64", "subgroup"
STATUS, SCRATCH, NOTHING = "status", "scratch", "nothing"  # buffers that are no part of the plan
LOOP_CUT = 6  # a status: the driver ended a loop early
LARGEST_INDEX = 2**31 - 1
TURN = ("#turn", 0, 63)  # the name and bounds of the size that counts the runs of a repeated dispatch

Formula: TypeAlias = Any  # a number, the key of a size, or [operation, *formulas]
Role: TypeAlias = tuple[str, int]  # a buffer, by its region and its number there
Place: TypeAlias = tuple[Role, Formula]  # and an offset in elements
# {"kernel", "buffers", "name"}, {"counter", "times" or "while", "body", "after"} or {"if", "branches"}
Step: TypeAlias = dict[str, Any]


class Shader(TypedDict):
    code: str
    bindings: list[tuple[int | str, bool]]  # a buffer of the kernel, the status or the scratch; and if it is writable
    fails: bool
    features: list[str]


class DispatchCode(TypedDict):
    shader: int
    tasks: Formula
    times: Formula
    sizes: list[str]
    variant: int | None
    is_split: bool


class Choice(TypedDict):
    """A product whose sizes come at run time has a variant for each of several tiles."""

    tiles: list[Any]
    sizes: list[Formula]  # the batch, the rows, the columns and the depth
    splits: str


class KernelCode(TypedDict):
    choice: Choice | None
    named: list[tuple[str, Formula]]  # each may use those before it
    bases: list[tuple[int, str, int]]  # a buffer, and the size that says where it starts, in units of so many elements
    scratch: list[tuple[int | None, Formula]]  # bytes, by variant
    indices: list[Formula]  # bounds on what the shaders compute in 32 bits
    dispatches: list[DispatchCode]


class EntryCode(TypedDict):
    sizes: list[str]
    guards: list[tuple[Formula, str, Formula]]
    outputs: list[list[Formula]]
    slots: list[Formula]  # bytes
    steps: list[Step]
    fails: bool


class Code(TypedDict):
    shaders: list[Shader]
    kernels: list[KernelCode]
    weights: list[tuple[int, str, list[int]]]  # the offset in the program's weights, the dtype and the shape
    entries: list[EntryCode]


_OPERATIONS: dict[str, Callable[[Sequence[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "//": lambda parts: parts[0] // max(parts[1], 1),
    "doublings": lambda parts: max(parts[0] - 1, 0).bit_length(),
}


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> int:
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]]([evaluate(part, sizes) for part in formula[1:]])
    return sizes[formula] if isinstance(formula, str) else int(formula)
