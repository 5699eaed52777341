"""Mathematical functions written once in loop IR, for float32 and float64 at any number of lanes.

Each is within 4 ulp, except `gelu` below -1, and has the same bits at every lane count on one target. Where the
target keeps subnormals they are right as arguments, but a result that would be one may be 0.
"""

from collections.abc import Callable

from monotensor.codegen.loops.builder import Value
from monotensor.codegen.maths.division import divide, floor_divide, remainder
from monotensor.codegen.maths.exponential import cosh, exp, exp2, exp_nonpositive, expm1, sigmoid, sinh, tanh
from monotensor.codegen.maths.gaussian import erf, gelu
from monotensor.codegen.maths.logarithm import acosh, asinh, atanh, log, log1p, log2, log10
from monotensor.codegen.maths.power import pow
from monotensor.codegen.maths.rounding import ceil, floor, round, trunc
from monotensor.codegen.maths.trigonometry import acos, asin, atan, atan2, cos, hypot, sin, tan

__all__ = ["FUNCTIONS", "divide", "exp", "exp_nonpositive", "floor_divide", "pow", "remainder"]

_FLOAT_ONLY: tuple[Callable[..., Value], ...] = (
    *(exp, exp2, expm1, log, log1p, log2, log10, sinh, cosh, tanh, asinh, acosh, atanh),
    *(sin, cos, tan, asin, acos, atan, atan2, hypot, erf, sigmoid, gelu, floor, ceil, trunc, round),
)
FUNCTIONS: dict[str, Callable[..., Value]] = {function.__name__: function for function in _FLOAT_ONLY}
