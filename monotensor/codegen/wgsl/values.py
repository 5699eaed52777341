"""Spells the types, constants and operations of loop IR in WGSL.

WGSL lets a driver assume that no value is NaN or infinite, and rewrite arithmetic as if it were exact: Mesa turns
`x * 0` and `x - x` into 0, and `(x + y) - y` into `x`. So a float result is *sealed*, by adding to its bits a zero
that only the dispatch knows. No driver sees through that, and each operation is rounded as it was written. Only chains
of `fma`, which are products and polynomials, are left open.
"""

import numpy as np

from monotensor.codegen.loops.ir import Compute, Constant, Register
from monotensor.codegen.wgsl import pairs
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.runtime.errors import BackendError
from monotensor.tensors.dtypes import DType, bool_, float16, float64, is_half, uint32, unsigned_like

_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "quotient": "/", "modulo": "%"},
    **{"and": "&", "or": "|", "xor": "^", "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
}
_FUNCTIONS = {name: name for name in ("abs", "sqrt", "floor", "ceil", "trunc", "round")} | {"rough_exp2": "exp2"}
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu", "f32": "f", "f64": "lf"}
_MAY_OVERFLOW = ("add", "subtract", "multiply", "quotient", "negative", "shift_left", "convert", "bitcast")
_ROUNDED = ("add", "subtract", "multiply", "divide", "negative", "sqrt", "convert")


class Speller:
    """The expressions of one shader. Integers of under 32 bits are held in 32, and always within their own range."""

    def __init__(self, target: GpuTarget) -> None:
        self.target = target
        self.dtypes: set[DType] = set()
        self.constants: dict[Register, tuple[float, ...]] = {}
        self._open: set[Register] = set()

    def is_pair(self, dtype: DType) -> bool:
        return dtype.kind in "iu" and dtype.itemsize == 8 and not self.target.has_int64

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if dtype == float64 and not self.target.has_float64:
            raise BackendError(f"{self.target.cpu} has no float64; convert with .astype('float32') before moving there")
        dtype = uint32 if is_half(dtype) else dtype  # its bits
        self.dtypes.add(dtype)
        if self.is_pair(dtype):
            assert lanes == 1
            return "vec2<u32>"
        scalar = "bool" if dtype == bool_ else f"{dtype.kind}{8 * max(dtype.itemsize, 4)}"
        return scalar if lanes == 1 else f"vec{lanes}<{scalar}>"

    def stored_type(self, dtype: DType, lanes: int = 1) -> str:
        return self.type(uint32 if dtype == bool_ else dtype, lanes)

    def literal(self, value: float, dtype: DType) -> str:
        name = self.type(dtype)
        if dtype == bool_:
            return "true" if value else "false"
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                number = np.array(value, float64).astype(dtype)
            if np.finfo(dtype).tiny <= abs(number) < np.inf:
                return f"{float(number).hex()}{_SUFFIXES[name]}"
            word = unsigned_like(dtype)
            return f"bitcast<{name}>({self.type(word)}(zero) + {self.literal(int(number.view(word)), word)})"
        bits = 8 * dtype.itemsize
        word_value = int(value) % 2**bits
        if self.is_pair(dtype):
            return f"vec2({word_value % 2**32}u, {word_value >> 32}u)"
        number_value = word_value - 2**bits * (dtype.kind == "i" and word_value >> bits - 1)
        if number_value == -(2 ** (bits - 1)):  # whose size has no literal of its own type
            return f"({number_value + 1}{_SUFFIXES[name]} - 1)"
        return f"{number_value}{_SUFFIXES[name]}"

    def constant(self, statement: Constant) -> str:
        result, self.constants[statement.result] = statement.result, statement.values
        parts = ", ".join(self.literal(value, result.dtype) for value in statement.values)
        return parts if result.lanes == 1 else f"{self.type(result.dtype, result.lanes)}({parts})"

    def sealed(self, text: str, like: Register) -> str:
        word = unsigned_like(like.dtype)
        zero = "zero" if word == uint32 else f"{self.type(word)}(zero)"
        return f"bitcast<{self.type(like.dtype, like.lanes)}>(bitcast<{self.type(word, like.lanes)}>({text}) + {zero})"

    def _closed(self, x: Register) -> str:
        return self.sealed(str(x), x) if x in self._open else str(x)

    def computed(self, statement: Compute) -> str:
        result, operation, operands = statement.result, statement.operation, statement.operands
        if operation == "fma":
            self._open.add(result)
            return f"fma({operands[0]}, {operands[1]}, {self._closed(operands[2])})"
        text = self._plain(statement, list(map(self._closed, operands)))
        if result.dtype.kind == "f" and operation in _ROUNDED:
            return self.sealed(text, result)
        if result.dtype.kind in "iu" and result.dtype.itemsize < 4 and operation in _MAY_OVERFLOW:
            return f"extractBits({text}, 0u, {8 * result.dtype.itemsize}u)"
        return text

    def _plain(self, statement: Compute, given: list[str]) -> str:
        result, operation, operands = statement.result, statement.operation, statement.operands
        made = self.type(result.dtype, result.lanes)
        match operation:
            case "thread" | "subgroup_size":
                return f"i32({operation})"
            case "exchange":
                return f"subgroupShuffleXor({given[0]}, u32({given[1]}))"
            case "splat":
                return f"{made}({given[0]})"
            case "any":
                return f"any({given[0]})"
            case "select":
                return f"select({given[2]}, {given[1]}, {given[0]})"
            case "convert":
                return self._converted(given[0], operands[0].dtype, result)
            case "bitcast":
                return given[0] if self.is_pair(result.dtype) else f"bitcast<{made}>({given[0]})"
            case "shift_left" | "shift_right":
                return self._shifted(operation, given[0], operands[1], result)
        dtype = operands[0].dtype
        if self.is_pair(dtype) and operation not in ("and", "or", "xor"):
            return _of_pairs(operation, dtype.kind == "i", given)
        if operation == "negative":
            return f"{made}() - {given[0]}" if dtype.kind == "u" else f"-{given[0]}"
        if operation in _FUNCTIONS:
            return f"{_FUNCTIONS[operation]}({given[0]})"
        if dtype == bool_:
            return self._of_bools(operation, *operands)
        if dtype.kind == "f":
            return self._of_floats(operation, operands[0], operands[1])
        if dtype.itemsize == 8 and result.dtype == bool_:  # Mesa 22 folds `16 < i64(x)` to true, for any 32-bit x
            given[0] = self.sealed(given[0], operands[0])
        return f"{given[0]} {_INFIX[operation]} {given[1]}"

    def _of_bools(self, operation: str, a: Register, b: Register) -> str:
        if operation == "xor":  # a driver that saw `!(x < y)` could make it `x >= y`, which differs for a NaN
            hidden = len(self.constants.get(b, ())) == 1 and self.constants[b][0]
            return f"{a} != {self.type(bool_, b.lanes)}(zero == 0u)" if hidden else f"{a} != {b}"
        return {"less": f"!{a} & {b}", "less_equal": f"!{a} | {b}"}.get(operation) or f"{a} {_INFIX[operation]} {b}"

    def _of_floats(self, operation: str, a: Register, b: Register) -> str:
        if a is b and operation in ("equal", "not_equal"):
            word = unsigned_like(a.dtype)
            kind, infinity = self.type(word, a.lanes), int(np.array(np.inf, a.dtype).view(word))
            relation = "<=" if operation == "equal" else ">"
            unsigned = f"bitcast<{kind}>({a}) << {self.type(uint32, a.lanes)}(1u)"
            return f"({unsigned}) {relation} {kind}({self.literal(2 * infinity, word)})"
        left, right = self._closed(a), self._closed(b)
        # A comparison is kept apart from a `select` of its operands, which as `min` or `max` would drop a NaN.
        if operation in ("less", "less_equal") and b in self.constants:
            left = self.sealed(left, a)
        elif (
            operation in ("less", "less_equal")
            or (a is b and operation in ("subtract", "divide"))
            or (operation == "divide" and b in self.constants)
        ):
            right = self.sealed(right, b)
        return f"!({left} == {right})" if operation == "not_equal" else f"{left} {_INFIX[operation]} {right}"

    def _shifted(self, operation: str, x: str, count: Register, result: Register) -> str:
        known, words = self.constants.get(count, ()), self.type(uint32, result.lanes)
        if len(known) == 1:  # WGSL refuses a constant count of the width or more
            by = f"{words}({int(known[0]) % (8 * max(count.dtype.itemsize, 4))}u)"
        else:
            by = f"{count}.x" if self.is_pair(count.dtype) else f"{words}({count})"
        if self.is_pair(result.dtype):
            return pairs.call(operation, result.dtype.kind == "i", x, by)
        return f"{x} {'<<' if operation == 'shift_left' else '>>'} {by}"

    def _converted(self, x: str, source: DType, result: Register) -> str:
        made = self.type(result.dtype, result.lanes)
        if source == float16:
            lanes = [x] if result.lanes == 1 else [f"{x}.{name}" for name in "xyzw"[: result.lanes]]
            return f"{made}({', '.join(f'unpack2x16float({lane}).x' for lane in lanes)})"
        if self.is_pair(source):
            if result.dtype.kind == "f":
                return pairs.call("to_float", source.kind == "i", x)
            return x if self.is_pair(result.dtype) else f"{made}({x}.x)"
        if not self.is_pair(result.dtype):
            if source.kind in "iu" and result.dtype.kind in "iu" and result.dtype.itemsize == 8:
                x = f"{self.type(np.dtype(f'{source.kind}8'), result.lanes)}({x})"  # naga extends by the result's sign
            return f"{made}({x})"
        if source.kind == "f":
            return pairs.call("from_float", False, x)
        return f"vec2(u32({x}), {f'u32({x} >> 31u)' if source.kind == 'i' else '0u'})"


def _of_pairs(operation: str, signed: bool, given: list[str]) -> str:
    if operation in ("equal", "not_equal"):
        return f"{'!' * (operation == 'not_equal')}all({given[0]} == {given[1]})"
    if operation == "less_equal":
        return "!" + pairs.call("less", signed, *reversed(given))
    return pairs.call(operation, signed, *given)
