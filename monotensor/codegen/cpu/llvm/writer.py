"""Writes LLVM IR as text, with structured control flow. Text is several times quicker to make than `llvmlite.ir`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from monotensor.codegen.cpu.llvm.toolchain import joined
from monotensor.codegen.target import Target
from monotensor.tensors.dtypes import float64


def _instruction(name: str) -> Callable[[Operand, Operand | int], Operand]:
    def emit(a: Operand, b: Operand | int) -> Operand:
        assert a.function is not None
        kind = "i1" if name.startswith("icmp") else a.type
        return a.function.let(kind, f"{name} {a}, {b if isinstance(b, int) else b.text}")

    return emit


@dataclass(frozen=True, eq=False)
class Operand:
    """A typed value. Its operators are those of signed integers."""

    type: str
    text: str
    function: Function | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__, __sub__, __mul__ = _instruction("add"), _instruction("sub"), _instruction("mul")
    __floordiv__, __and__, __or__ = _instruction("sdiv"), _instruction("and"), _instruction("or")
    __mod__, __lshift__ = _instruction("srem"), _instruction("shl")
    __lt__, __le__ = _instruction("icmp slt"), _instruction("icmp sle")
    __gt__, __ge__ = _instruction("icmp sgt"), _instruction("icmp sge")
    equals, differs = _instruction("icmp eq"), _instruction("icmp ne")


NULL = Operand("ptr", "null")


class Module:
    """Functions and globals for one target."""

    def __init__(self, target: Target) -> None:
        self.target, self.word = target, f"i{target.index_bits}"
        self._functions: dict[str, Function] = {}
        self._declared: dict[str, str] = {}
        self._globals: list[str] = []
        self.exported: list[str] = []  # the names of such functions
        self.linked: dict[str, str] = {}  # modules that define `routine`, by the name that it has here

    def function(
        self, name: str, result: str, parameters: Sequence[str], *, exported: bool = False, attributes: str = ""
    ) -> Function:
        self._functions[name] = Function(self, name, result, parameters, "" if exported else "internal ", attributes)
        self.exported += [name] * exported
        return self._functions[name]

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self._declared[name] = f"declare {result} @{name}({', '.join(parameters)})"

    def data(self, name: str, definition: str, align: int = 64) -> Operand:
        """A global, such as `internal global i32 0`."""
        self._globals.append(f"@{name} = {definition}, align {align}")
        return Operand("ptr", f"@{name}")

    def __str__(self) -> str:
        declared = [text for name, text in self._declared.items() if name not in self._functions]
        parts = [f'target triple = "{self.target.triple}"', *self._globals, *declared, *self._functions.values()]
        text = "\n".join([*map(str, parts), f"attributes #0 = {{ {_shared_attributes(self.target)} }}", ""])
        return joined(text, self.linked, self.target) if self.linked else text


def _shared_attributes(target: Target) -> str:
    # "no-builtins" keeps loops from becoming calls to memset and memcpy, so that a program needs no C library.
    found = {"no-builtins": "", "target-cpu": target.cpu, "target-features": target.features}
    if target.tune:
        found["tune-cpu"] = target.tune
    if target.is_x86:
        found |= dict.fromkeys(("prefer-vector-width", "min-legal-vector-width"), str(8 * target.vector_bytes))
    if target.flushes:  # so that LLVM folds constants as `float_mode` would compute them
        which = "" if target.flushes_all(float64) else "-f32"
        found[f"denormal-fp-math{which}"] = "preserve-sign,preserve-sign"
    if target.system == "macos":  # its ABI asks for a chain of frames
        found["frame-pointer"] = "non-leaf"
    return " ".join(["nounwind", *[f'"{name}"="{value}"' for name, value in found.items()]])


class Function:
    """The body of one function, written from top to bottom."""

    def __init__(
        self, module: Module, name: str, result: str, parameters: Sequence[str], linkage: str, attributes: str
    ) -> None:
        self.module, self.address = module, Operand("ptr", f"@{name}")
        self.arguments = [Operand(kind.split(" no")[0], f"%a{i}", self) for i, kind in enumerate(parameters)]
        listed = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(parameters))
        self._head = [f"define {linkage}{result} @{name}({listed}) {attributes} #0 {{", "entry:"]
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._block: str | None = "entry"  # None once the block has ended

    def __str__(self) -> str:
        return "\n".join([*self._head, *self._lines, *(["  unreachable"] if self._block else []), "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def let(self, kind: str, instruction: str) -> Operand:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}")
        return Operand(kind, name, self)

    def number(self, value: int, kind: str | None = None) -> Operand:
        return Operand(kind or self.module.word, str(value), self)

    def call(self, result: str, callee: str | Operand, *arguments: Operand) -> Operand:
        """Call a function through a pointer, or by name; a name that the module does not define is declared."""
        if isinstance(callee, str):
            self.module.declare(callee, result, [x.type for x in arguments])
            callee = Operand("ptr", f"@{callee}")
        text = f"call {result} {callee.text}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.let(result, text)
        self.do(text)
        return NULL

    def cast(self, how: str, x: Operand, kind: str) -> Operand:
        return x if x.type == kind else self.let(kind, f"{how} {x} to {kind}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.let(a.type, f"select {condition}, {a}, {b}")

    def least(self, a: Operand, b: Operand) -> Operand:
        return self.select(a < b, a, b)

    # Memory

    def stack(self, kind: str, count: int = 1, align: int = 16) -> Operand:
        name = f"%v{next(self._numbers)}"
        self._head.append(f"  {name} = alloca [{max(count, 1)} x {kind}], align {align}")
        return Operand("ptr", name, self)

    def at(self, pointer: Operand, index: Operand | int, kind: str | None = None) -> Operand:
        """The address of an element: of a word, unless another type is given."""
        index = self.number(index) if isinstance(index, int) else index
        result = "ptr" if index.type[0] != "<" else f"{index.type.split(' x ')[0]} x ptr>"
        return self.let(result, f"getelementptr {kind or self.module.word}, {pointer}, {index}")

    def load(self, kind: str, pointer: Operand, index: Operand | int = 0) -> Operand:
        """Read the value that lies this many words after the pointer."""
        return self.let(kind, f"load {kind}, {self.at(pointer, index)}")

    def store(self, value: Operand, pointer: Operand, index: Operand | int = 0) -> None:
        self.do(f"store {value}, {self.at(pointer, index)}")

    def array(self, values: Sequence[Operand]) -> Operand:
        """Words on the stack that hold these values."""
        pointer = self.stack(self.module.word, len(values))
        for index, value in enumerate(values):
            self.store(value, pointer, index)
        return pointer

    def table(self, numbers: Sequence[int]) -> Operand:
        """Constant words that hold these numbers."""
        words = [f"{self.module.word} {number}" for number in (*numbers, 0)]
        definition = f"private constant [{len(words)} x {self.module.word}] [{', '.join(words)}]"
        return self.module.data(f"{self.address.text[1:]}.{self.label()}", definition, align=8)

    # Control flow

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def jump(self, label: str) -> None:
        if self._block is not None:
            self.do(f"br label %{label}")
        self._block = None

    def begin(self, label: str) -> None:
        """Start a block, into which the one before it falls."""
        self.jump(label)
        self._lines.append(f"{label}:")
        self._block = label

    def ret(self, value: Operand | None = None) -> None:
        self.do(f"ret {value or 'void'}")
        self._block = None

    def leave_unless(self, condition: Operand, label: str) -> None:
        onward = self.label()
        self.do(f"br {condition}, label %{onward}, label %{label}")
        self._block = None
        self.begin(onward)

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        after = self.label()
        self.leave_unless(condition, after)
        yield
        self.begin(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the block until it jumps to the label that this gives."""
        head, after = self.label(), self.label()
        self.begin(head)
        yield after
        self.jump(head)
        self.begin(after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand) -> Iterator[Operand]:
        cell = self.stack(start.type)
        self.do(f"store {start}, {cell}")
        with self.forever() as done:
            counter = self.let(start.type, f"load {start.type}, {cell}")
            self.leave_unless(counter < stop, done)
            yield counter
            self.do(f"store {self.let(start.type, f'add nsw {counter}, 1')}, {cell}")
