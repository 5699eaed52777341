"""Renders one loop IR procedure as `i32 name(buffers..., sizes..., first, stop)`, which returns its status."""

import struct
from collections.abc import Sequence

import numpy as np

from monotensor.codegen.cpu.llvm.dots import render_dot
from monotensor.codegen.cpu.llvm.writer import Module, Operand
from monotensor.codegen.loops import ir
from monotensor.codegen.loops.ir import Buffer, Register
from monotensor.codegen.target import ALIGNMENT
from monotensor.tensors.dtypes import ELEMENTS, DType, float16, float32, int32, is_half

# For floats, signed integers, and unsigned integers or bools.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "modulo": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {"abs": "fabs", "round": "roundeven"}
_LONGEST_STEP = 1 << 15  # elements: in bytes it is less than any address in use, so an address less this is positive


def _type(dtype: DType, lanes: int = 1) -> str:
    scalar = {"f4": "float", "f8": "double", "b1": "i1"}.get(dtype.str[1:], f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(dtype: DType, lanes: int) -> str:
    letter = "f" if dtype.kind == "f" and not is_half(dtype) else "i"  # a 16-bit float is held as its bits
    return f"v{lanes}" * (lanes > 1) + f"{letter}{8 * dtype.itemsize}"


def _literal(value: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return f"0x{struct.pack('>d', float(dtype.type(value))).hex()}"
    if dtype.kind == "b":
        return "true" if value else "false"
    half = 1 << 8 * dtype.itemsize - 1
    return str((int(value) + half) % (2 * half) - half)


def _elements(values: Sequence[float], dtype: DType) -> str:
    return ", ".join(f"{_type(dtype)} {_literal(value, dtype)}" for value in values)


def render_kernel(module: Module, name: str, procedure: ir.Procedure, attributes: str = "") -> None:
    _Renderer(module, name, procedure, attributes)


class _Renderer:
    def __init__(self, module: Module, name: str, procedure: ir.Procedure, attributes: str) -> None:
        words = [*(register for _, register in procedure.sizes), procedure.first, procedure.stop]
        parameters = ["ptr noalias"] * len(procedure.buffers) + [module.word] * len(words)
        self.f = f = module.function(name, "i32", parameters, attributes=attributes)
        self.values: dict[Register | Buffer, Operand] = dict(
            zip([*procedure.buffers, *words], f.arguments, strict=True)
        )
        self.sums: dict[Register, tuple[Register, int]] = {}  # those that are another plus a small constant
        self.prefixes: dict[Register | None, int] = {}  # constant masks of the first lanes, with how many those are
        align = 8 if module.target.vector_bytes == 1 else ALIGNMENT if module.target.is_x86 else 16
        for buffer in procedure.locals:
            stored = ELEMENTS[buffer.dtype].storage
            if buffer.contents is None:
                self.values[buffer] = f.stack(_type(stored), buffer.length or 0, align)
            else:
                table = f"[{buffer.length} x {_type(stored)}] [{_elements(buffer.contents, stored)}]"
                self.values[buffer] = module.data(f"{name}.{buffer}", f"private constant {table}", align)
        self.status = f.array([f.number(0, "i32")])
        self.block(procedure.body)
        f.ret(f.load("i32", self.status))

    def block(self, body: Sequence[ir.Statement]) -> None:
        f, values = self.f, self.values
        for statement in body:
            match statement:
                case ir.Compute(result, operation, operands):
                    values[result] = self.compute(result, operation, operands)
                    last = values[operands[-1]].text
                    if operation == "add" and last.isdecimal() and int(last) < _LONGEST_STEP:
                        self.sums[result] = operands[0], int(last)
                case ir.Constant(result, numbers):
                    text = _literal(numbers[0], result.dtype)
                    if result.lanes > 1:
                        listed = _elements(numbers, result.dtype)
                        text = f"splat ({listed})" if len(numbers) == 1 else f"<{listed}>"
                    values[result] = Operand(_type(result.dtype, result.lanes), text, f)
                    if result.dtype.kind == "b" and len(numbers) > 1 and list(numbers) == sorted(numbers)[::-1]:
                        self.prefixes[result] = int(sum(numbers))
                case ir.Shuffle(result, (a, b), picks):
                    values[result] = self.shuffle(values[a], values[b], picks, result.dtype)
                case ir.Load(result, buffer, offset, mask):
                    values[result] = self.load(result, self.address(buffer, offset), mask)
                case ir.Store(buffer, offset, value, mask):
                    self.store(value, self.address(buffer, offset), mask)
                case ir.Prefetch(buffer, offset, near):
                    flags = [f.number(flag, "i32") for flag in (0, 2 + near, 1)]  # to read, the locality, data
                    f.call("void", "llvm.prefetch.p0", self.address(buffer, offset), *flags)
                case ir.Fail(status):
                    f.store(f.number(status, "i32"), self.status)
                case ir.Call(name, code, buffers, numbers):
                    f.module.linked[name] = code
                    given = f.call("i32", name, *[values[x] for x in buffers], *[values[x] for x in numbers])
                    f.store(f.load("i32", self.status) | given, self.status)
                case ir.Loop(counter, start, stop, inner):
                    with f.loop(values[start], values[stop]) as values[counter]:
                        self.block(inner)
                case ir.While(test, condition, inner):
                    with f.forever() as done:
                        self.block(test)
                        f.leave_unless(values[condition], done)
                        self.block(inner)
                case ir.If(condition, inner):
                    with f.when(values[condition]):
                        self.block(inner)

    def compute(self, result: Register, operation: ir.Operation, operands: Sequence[Register]) -> Operand:
        f, kind, source = self.f, _type(result.dtype, result.lanes), operands[-1].dtype
        given = [self.values[x] for x in operands]
        match operation:
            case _ if operation in _INSTRUCTIONS:
                instruction = _INSTRUCTIONS[operation][{"f": 0, "i": 1}.get(source.kind, 2)]
                value = f.let(kind, f"{instruction} {given[0]}, {given[1].text}")
                # A long shift must not be poison. A division by a variable must be hidden from strength reduction,
                # which would work it out again in every step of the loops inside.
                opaque = operation.startswith("shift") or (operation == "quotient" and given[1].text[0] == "%")
                return f.let(kind, f"freeze {value}") if opaque else value
            case "negative":
                return f.let(
                    kind, f"fneg {given[0]}" if source.kind == "f" else f"sub {kind} zeroinitializer, {given[0].text}"
                )
            case "select":
                return f.select(*given)
            case "dot":
                return render_dot(f, given[0], given[1], given[2], operands[1].dtype)
            case "bitcast" | "regroup":
                return f.cast("bitcast", given[0], kind)
            case "convert":
                return self.convert(given[0], source, result)
            case "any":
                return f.call(kind, f"llvm.vector.reduce.or.v{operands[0].lanes}i1", *given)
            case "bits":
                return f.cast("zext", f.cast("bitcast", given[0], f"i{operands[0].lanes}"), kind)
            case "trailing_zeros":
                return f.call(kind, f"llvm.cttz.{_suffix(source, result.lanes)}", *given, f.number(0, "i1"))
            case "splat":
                first = f.let(kind, f"insertelement {kind} poison, {given[0]}, i32 0")
                return f.let(kind, f"shufflevector {first}, {kind} poison, <{result.lanes} x i32> zeroinitializer")
            case "scale" | "lookup":
                return self.by_register(operation, given, result.dtype, result.lanes)
        return f.call(kind, f"llvm.{_INTRINSICS.get(operation, operation)}.{_suffix(source, result.lanes)}", *given)

    def convert(self, x: Operand, source: DType, result: Register) -> Operand:
        kind, wanted = _type(result.dtype, result.lanes), result.dtype
        wider = wanted.itemsize > source.itemsize or source.kind == "b"
        if float16 in (source, wanted):
            half = _type(float32, result.lanes).replace("float", "half")
            first, second = ("bitcast", "fpext") if wider else ("fptrunc", "bitcast")
            return self.f.cast(second, self.f.cast(first, x, half), kind)
        if source.kind == "f" and wanted.kind == "f":
            return self.f.cast("fpext" if wider else "fptrunc", x, kind)
        if source.kind == "f":
            return self.f.let(kind, f"freeze {self.f.cast('fptosi' if wanted.kind == 'i' else 'fptoui', x, kind)}")
        if wanted.kind == "f":
            return self.f.cast("sitofp" if source.kind == "i" else "uitofp", x, kind)
        return self.f.cast(("sext" if source.kind == "i" else "zext") if wider else "trunc", x, kind)

    def shuffle(self, a: Operand, b: Operand, picks: Sequence[int], dtype: DType) -> Operand:
        if not a.type.startswith("<"):  # on a target without vectors, a schedule's "vectors" have one lane
            pair = self.f.let(_type(dtype, 2), f"insertelement {_type(dtype, 2)} poison, {a}, i32 0")
            a = b = self.f.let(pair.type, f"insertelement {pair}, {b}, i32 1")
        if len(picks) == 1:
            return self.f.let(_type(dtype), f"extractelement {a}, i32 {picks[0]}")
        order = ", ".join(f"i32 {pick}" for pick in picks)
        return self.f.let(_type(dtype, len(picks)), f"shufflevector {a}, {b}, <{len(picks)} x i32> <{order}>")

    def by_register(self, operation: ir.Operation, given: Sequence[Operand], dtype: DType, lanes: int) -> Operand:
        """AVX-512's instruction, for a vector of one or more whole registers."""
        if lanes > self.f.module.target.lanes(dtype):
            halves = [range(lanes // 2), range(lanes // 2, lanes)]
            dtypes = (int32 if operation == "lookup" else dtype, dtype)
            parts = [[self.shuffle(x, x, half, of) for x, of in zip(given, dtypes, strict=True)] for half in halves]
            low, high = (self.by_register(operation, part, dtype, lanes // 2) for part in parts)
            return self.shuffle(low, high, range(lanes), dtype)
        if operation == "lookup":
            return self.f.call(_type(dtype, lanes), "llvm.x86.avx512.permvar.sf.512", *reversed(given))
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if dtype == float32 else 'pd'}.512"
        every_lane, current_rounding = self.f.number(-1, f"i{lanes}"), self.f.number(4, "i32")
        return self.f.call(_type(dtype, lanes), name, *given, given[0], every_lane, current_rounding)

    def address(self, buffer: Buffer, offset: Register) -> Operand:
        f, kind = self.f, _type(ELEMENTS[buffer.dtype].storage)
        if f.module.target.system != "wasm" or offset.lanes > 1:
            return f.at(self.values[buffer], self.values[offset], kind)
        # WebAssembly takes a constant into a load or a store only if adding it is known not to wrap. Strength reduction
        # would forget that, so the rest of the address is hidden from it.
        rest, step = self.sums.get(offset, (offset, 0))
        base = f.let("ptr", f"freeze {f.at(self.values[buffer], self.values[rest], kind)}")
        return f.let("ptr", f"getelementptr nuw {kind}, {base}, i32 {step}")

    def masked(self, names: tuple[str, str], value: Register, address: Operand) -> tuple[str, Operand]:
        """The masked intrinsic for consecutive or for scattered elements, and its address operand."""
        stored, scattered = ELEMENTS[value.dtype].storage, address.type != "ptr"
        name = f"llvm.masked.{names[scattered]}.{_suffix(stored, value.lanes)}.{f'v{value.lanes}' * scattered}p0"
        return name, Operand(address.type, f"align {stored.itemsize} {address.text}")

    def mask(self, mask: Register | None, lanes: int) -> Operand:
        return Operand(f"<{lanes} x i1>", "splat (i1 true)") if mask is None else self.values[mask]

    def load(self, result: Register, address: Operand, mask: Register | None) -> Operand:
        stored = ELEMENTS[result.dtype].storage
        kind = _type(stored, result.lanes)
        if mask is None and address.type == "ptr":
            value = self.f.let(kind, f"load {kind}, {address}, align {stored.itemsize}")
        else:
            name, where = self.masked(("load", "gather"), result, address)
            value = self.f.call(kind, name, where, self.mask(mask, result.lanes), Operand(kind, "zeroinitializer"))
        if stored == result.dtype:
            return value
        return self.f.let(_type(result.dtype, result.lanes), f"icmp ne {value}, zeroinitializer")

    def store(self, value: Register, address: Operand, mask: Register | None) -> None:
        stored = ELEMENTS[value.dtype].storage
        bits = self.f.cast("zext", self.values[value], _type(stored, value.lanes))
        if mask is None and address.type == "ptr":
            self.f.do(f"store {bits}, {address}, align {stored.itemsize}")
        elif mask in self.prefixes and address.type == "ptr" and self.f.module.target.vector_bytes < 64:
            # Before AVX-512 a masked store takes many times as long as a few plain ones.
            count = self.prefixes[mask]
            for lanes in (1 << bit for bit in range(count.bit_length()) if count >> bit & 1):
                start = count // (2 * lanes) * 2 * lanes
                piece = self.shuffle(bits, bits, range(start, start + lanes), stored)
                place = self.f.at(address, self.f.number(start, "i32"), _type(stored))
                self.f.do(f"store {piece}, {place}, align {stored.itemsize}")
        else:
            name, where = self.masked(("store", "scatter"), value, address)
            self.f.call("void", name, bits, where, self.mask(mask, value.lanes))
