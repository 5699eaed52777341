"""Each target's instruction for loop IR's `dot`, on one register."""

from monotensor.codegen.cpu.llvm.writer import Function, Operand
from monotensor.tensors.dtypes import DType, int8, int16, uint8


def render_dot(f: Function, sums: Operand, a: Operand, b: Operand, dtype: DType) -> Operand:
    """`dtype` is that of `a`."""
    target, kind = f.module.target, sums.type
    bits = 8 * target.vector_bytes
    if dtype == int16:
        avx = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
        return sums + f.call(kind, f"llvm.x86.{avx[bits]}" if target.is_x86 else "llvm.wasm.dot", a, b)
    if dtype == int8:
        return f.call(kind, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums, a, b)
    if dtype != uint8:
        pairs = [f.cast("bitcast", x, x.type.replace("i16", "bfloat")) for x in (a, b)]
        return f.call(kind, f"llvm.x86.avx512bf16.dpbf16ps.{bits}", sums, *pairs)
    if target.is_x86:
        return f.call(kind, f"llvm.x86.avx512.vpdpbusd.{bits}", sums, a, b)
    words = [f.cast("bitcast", x, "i32") for x in (a, b)]
    for turn in (0, 8):  # Cortex-M widens bytes 0 and 2 of a word, which it turns on the way for 1 and 3
        left, right = (f.call("i32", "llvm.fshr.i32", x, x, f.number(turn, "i32")) for x in words)
        halves = f.call("i32", "llvm.arm.uxtb16", left), f.call("i32", "llvm.arm.sxtb16", right)
        sums = f.call("i32", "llvm.arm.smlad", *halves, sums)
    return sums
