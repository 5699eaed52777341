"""The kernel that calls a routine. Its operands lie whole in memory, and nothing is fused into it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from monotensor.codegen.kernels.formula import Literal
from monotensor.codegen.kernels.kinds import Kernel
from monotensor.tensors.graph import Node
from monotensor.tensors.routines import Fit, Form, Routine
from monotensor.tensors.symbolic import Size, product


@dataclass(frozen=True, eq=False)
class Call(Kernel):
    """Buffer 0 is the result, and the operands follow. `code` is the routine's LLVM IR or its WGSL."""

    routine: Routine
    fit: Fit
    code: str

    @staticmethod
    def of(node: Node, on_gpu: bool) -> "Call":
        routine: Routine = node.attributes["routine"]
        fit, dtype, dtypes = routine.fit(node.operands), node.attributes["dtype"], [x.dtype for x in node.operands]
        code = routine.wgsl or "" if on_gpu else routine.llvm(Form(tuple(dtypes), dtype, fit.shared))
        return Call((dtype, *dtypes), Literal(dtype, 0), 0, (), routine, fit, code)

    @property
    def rows(self) -> Size:
        return product(self.fit.batch)

    @cached_property
    def symbol(self) -> str:
        routine = self.routine
        whole = f"{self.code} {routine.layout} {routine.parameters} {routine.threads} {self.fit.shared} {self.buffers}"
        return f"routine_{hashlib.sha256(whole.encode()).hexdigest()[:32]}"

    def describe(self, show: Callable[[Size], str] = str) -> str:
        return f"Call({self.symbol}, {show(self.rows)} rows, sizes [{', '.join(map(show, self.fit.numbers))}])"
