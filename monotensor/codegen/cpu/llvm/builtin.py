"""Renders the call from Python: a CPython builtin that checks the arrays, makes the results and runs an entry point.

It takes only what is exactly right. For anything else it returns a code, and the runtime converts or explains.
It loops over tables that describe the arrays, so that its code is as short for a thousand of them as for one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

from monotensor.codegen.cpu.llvm.writer import NULL, Function, Module, Operand
from monotensor.codegen.plan import EntryPlan
from monotensor.codegen.target import ALIGNMENT
from monotensor.runtime import abi
from monotensor.runtime.abi import CONTEXT, DECLINED, NEEDS_WORKSPACE
from monotensor.runtime.trees import LEAF
from monotensor.tensors.graph import Node
from monotensor.tensors.symbolic import Symbolic

# Bits of an array's flags.
_CONTIGUOUS_AND_ALIGNED, _WRITEABLE = 0x101, 0x400
_WORTH_ALIGNING = 16384  # bytes of a result, from which aligned stores repay making a second array


def render_builtin(module: Module, name: str, measure: str, run: str, plan: EntryPlan) -> None:
    _Builtin(module.function(name, "ptr", ["ptr", "ptr", module.word], exported=True), plan).emit(measure, run)


class _Array(NamedTuple):
    """One row of the table of arrays. Its sizes start at `first_axis`, among those of all inputs or of all outputs."""

    number: Operand
    dtype: Operand
    itemsize: Operand
    rank: Operand
    first_axis: Operand


class _Builtin:
    def __init__(self, f: Function, plan: EntryPlan) -> None:
        self.f, self.plan, self.word = f, plan, f.module.word
        self.context = f.load("ptr", f.arguments[0], abi.ARRAY_DATA)
        self.give_up, self.code = f.label(), f.array([f.number(DECLINED)])
        # Where the data of each output and then of each input starts and ends.
        self.starts, self.ends = (f.stack(self.word, len(plan.outputs) + len(plan.inputs)) for _ in range(2))

    def field(self, name: str, kind: str = "ptr") -> Operand:
        return self.f.load(kind, self.context, CONTEXT.index(name))

    def python(self, result: str, name: str, *arguments: Operand) -> Operand:
        return self.f.call(result, self.field(name), *arguments)

    def need(self, condition: Operand) -> None:
        self.f.leave_unless(condition, self.give_up)

    @contextmanager
    def each(self, nodes: Sequence[Node]) -> Iterator[_Array]:
        f, ranks = self.f, [node.ndim for node in nodes]
        columns = [CONTEXT.index(x.dtype.name) for x in nodes], [x.dtype.itemsize for x in nodes], ranks
        with f.loop(f.number(0), f.number(len(nodes))) as number:
            dtype, *others = (f.load(self.word, f.table(x), number) for x in (*columns, [0, *accumulate(ranks)]))
            yield _Array(number, f.load("ptr", self.context, dtype), *others)

    def byte_size(self, row: _Array, shape: Operand) -> Operand:
        f, total = self.f, self.f.array([row.itemsize])
        with f.loop(f.number(0), row.rank) as axis:
            f.store(f.load(self.word, total) * f.load(self.word, shape, axis), total)
        return f.load(self.word, total)

    def take(
        self,
        given: Operand,
        nodes: Sequence[Node],
        flags: int,
        first: int,
        wanted: Callable[[Operand, Operand], Operand],
    ) -> None:
        """Note the items of a tuple, each a plain array with the right dtype and flags, and the `wanted` sizes."""
        f = self.f
        self.need(self.python(self.word, "PyTuple_Size", given).equals(len(nodes)))
        with self.each(nodes) as row:
            array = self.python("ptr", "PyTuple_GetItem", given, row.number)
            self.need(f.load("ptr", array, abi.ARRAY_TYPE).equals(self.field("ndarray")))
            self.need(f.load("ptr", array, abi.ARRAY_DTYPE).equals(row.dtype))
            self.need(f.cast("sext", f.load("i32", array, abi.ARRAY_RANK), self.word).equals(row.rank))
            self.need((f.load("i32", array, abi.ARRAY_FLAGS) & flags).equals(flags))
            shape, start = f.load("ptr", array, abi.ARRAY_SHAPE), f.load(self.word, array, abi.ARRAY_DATA)
            with f.loop(f.number(0), row.rank) as axis:
                size = f.load(self.word, shape, axis)
                self.need(size.equals(wanted(row.first_axis + axis, size)))
            f.store(start, self.starts, row.number + first)
            f.store(start + self.byte_size(row, shape), self.ends, row.number + first)

    def take_inputs(self, given: Operand) -> Operand:
        """The run-time sizes that the inputs give. Each takes the first value that it meets."""
        f, plan = self.f, self.plan
        axes = [size for node in plan.inputs for size in node.shape]
        keys = list(dict.fromkeys(size.key for size in (*plan.entry.sizes, *axes) if isinstance(size, Symbolic)))
        sizes = f.array([f.number(-1)] * len(keys))
        table = f.table([-1 - keys.index(size.key) if isinstance(size, Symbolic) else size for size in axes])

        def wanted(axis: Operand, found: Operand) -> Operand:
            result = f.array([listed := f.load(self.word, table, axis)])
            with f.when(listed < 0):
                known = f.load(self.word, cell := f.at(sizes, f.number(-1) - listed))
                f.store(size := f.select(known < 0, found, known), cell)
                f.store(size, result)
            return f.load(self.word, result)

        self.take(given, plan.inputs, _CONTIGUOUS_AND_ALIGNED, len(plan.outputs), wanted)
        return sizes

    def emit(self, measure: str, run: str) -> None:
        f, plan = self.f, self.plan
        sizes = self.take_inputs(f.load("ptr", f.arguments[1]))
        measured = f.stack(self.word, 1 + sum(node.ndim for node in plan.outputs))
        self.need(f.call("i32", measure, sizes, measured).equals(0))
        with f.when(f.load(self.word, measured) > self.field("workspace_bytes", self.word)):
            f.store(f.number(NEEDS_WORKSPACE), self.code)
            f.jump(self.give_up)

        given, result, shapes = f.load("ptr", f.arguments[1], 1), f.stack("ptr"), f.at(measured, 1)
        with f.when(given.differs(self.field("None"))):
            self.use_outputs(given, shapes)
            self.python("void", "Py_IncRef", given)
            f.store(given, result)
        with f.when(given.equals(self.field("None"))):
            self.make_outputs(shapes, result)

        buffers = [self.field(name) for name in ("weights", "state", "workspace", "pool")]
        thread = self.python("ptr", "PyEval_SaveThread")
        status = f.call("i32", run, *buffers, sizes, f.at(self.starts, len(plan.outputs)), self.starts)
        self.python("void", "PyEval_RestoreThread", thread)
        with f.when(status.equals(0)):
            f.ret(f.load("ptr", result))
        self.python("void", "Py_DecRef", f.load("ptr", result))
        f.store(f.cast("sext", status, self.word), self.code)
        f.begin(self.give_up)
        f.ret(self.python("ptr", "PyLong_FromSsize_t", f.load(self.word, self.code)))

    def use_outputs(self, given: Operand, shapes: Operand) -> None:
        """The caller's own arrays must have the measured shapes, and overlap nothing."""
        f, outputs = self.f, self.plan.outputs
        self.take(given, outputs, _CONTIGUOUS_AND_ALIGNED | _WRITEABLE, 0, lambda at, _: f.load(self.word, shapes, at))
        count = f.number(len(outputs) + len(self.plan.inputs))
        with f.loop(f.number(0), f.number(len(outputs))) as a, f.loop(a + 1, count) as b:
            starts, ends = ([f.load(self.word, x, i) for i in (a, b)] for x in (self.starts, self.ends))
            self.need((ends[0] <= starts[1]) | (ends[1] <= starts[0]))

    def make_outputs(self, shapes: Operand, result: Operand) -> None:
        """One new array, or a tuple of them."""
        f, nodes = self.f, self.plan.outputs
        alone = self.plan.entry.returns == LEAF
        whole = NULL if alone else self.python("ptr", "PyTuple_New", f.number(len(nodes)))
        if not alone:
            with f.when(whole.equals(NULL)):
                f.ret(NULL)
            f.store(whole, result)
        with self.each(nodes) as row:
            array = self.make_output(row, f.at(shapes, row.first_axis), whole)
            f.store(f.load("ptr", array, abi.ARRAY_DATA), self.starts, row.number)
            if alone:
                f.store(array, result)
            else:
                self.python("i32", "PyTuple_SetItem", whole, row.number, array)

    def make_output(self, row: _Array, shape: Operand, whole: Operand) -> Operand:
        """A large array is an aligned view of a block of bytes, since a store across two cache lines costs double."""
        f, length, made = self.f, self.byte_size(row, shape), self.f.stack("ptr")
        with f.when(length < _WORTH_ALIGNING):
            f.store(self.new_array(row.dtype, row.rank, shape, NULL, whole), made)
        with f.when(length >= _WORTH_ALIGNING):
            block = self.new_array(self.field("uint8"), f.number(1), f.array([length + ALIGNMENT]), NULL, whole)
            start = f.cast("inttoptr", (f.load(self.word, block, abi.ARRAY_DATA) + (ALIGNMENT - 1)) & -ALIGNMENT, "ptr")
            view = self.new_array(row.dtype, row.rank, shape, start, whole, block)
            self.python("i32", "PyArray_SetBaseObject", view, block)
            f.store(view, made)
        return f.load("ptr", made)

    def new_array(self, dtype: Operand, rank: Operand, shape: Operand, data: Operand, *held: Operand) -> Operand:
        """An array, on the given data if any. If NumPy cannot make it, drop what is held and pass the error on."""
        f = self.f
        self.python("void", "Py_IncRef", dtype)  # the new array takes this reference
        flags = f.number(0 if data is NULL else _WRITEABLE, "i32")
        arguments = (self.field("ndarray"), dtype, f.cast("trunc", rank, "i32"), shape, NULL, data, flags, NULL)
        array = self.python("ptr", "PyArray_NewFromDescr", *arguments)
        with f.when(array.equals(NULL)):
            for each in held:
                self.python("void", "Py_DecRef", each)
            f.ret(NULL)
        return array
