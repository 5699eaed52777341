"""Renders the call from Python: a CPython builtin that checks the arrays, makes the results and runs an entry point.

It takes only what is exactly right. For anything else it returns a code, and the runtime converts or explains.
"""

from functools import reduce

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


class _Builtin:
    def __init__(self, f: Function, plan: EntryPlan) -> None:
        self.f, self.plan, self.word = f, plan, f.module.word
        self.context = f.load("ptr", f.arguments[0], abi.ARRAY_DATA)
        self.give_up, self.code = f.label(), f.array([f.number(DECLINED)])

    def field(self, name: str, kind: str = "ptr") -> Operand:
        return self.f.load(kind, self.context, CONTEXT.index(name))

    def python(self, result: str, name: str, *arguments: Operand) -> Operand:
        return self.f.call(result, self.field(name), *arguments)

    def need(self, condition: Operand) -> None:
        self.f.leave_unless(condition, self.give_up)

    def arrays(self, given: Operand, nodes: tuple[Node, ...], flags: int) -> list[Operand]:
        """The items of a tuple, each a plain array with the right dtype, rank and flags."""
        f = self.f
        self.need(self.python(self.word, "PyTuple_Size", given).equals(len(nodes)))
        arrays = [self.python("ptr", "PyTuple_GetItem", given, f.number(number)) for number in range(len(nodes))]
        for array, node in zip(arrays, nodes, strict=True):
            self.need(f.load("ptr", array, abi.ARRAY_TYPE).equals(self.field("ndarray")))
            self.need(f.load("ptr", array, abi.ARRAY_DTYPE).equals(self.field(node.dtype.name)))
            self.need(f.load("i32", array, abi.ARRAY_RANK).equals(len(node.shape)))
            self.need((f.load("i32", array, abi.ARRAY_FLAGS) & flags).equals(flags))
        return arrays

    def shape(self, array: Operand, node: Node) -> list[Operand]:
        return [
            self.f.load(self.word, self.f.load("ptr", array, abi.ARRAY_SHAPE), axis) for axis in range(len(node.shape))
        ]

    def emit(self, measure: str, run: str) -> None:
        f, plan = self.f, self.plan
        inputs = self.arrays(f.load("ptr", f.arguments[1]), plan.inputs, _CONTIGUOUS_AND_ALIGNED)
        found: dict[str, Operand] = {}
        for array, node in zip(inputs, plan.inputs, strict=True):
            for size, given in zip(node.shape, self.shape(array, node), strict=True):
                self.need(given.equals(found.setdefault(size.key, given) if isinstance(size, Symbolic) else size))
        sizes = f.array([found[size.key] for size in plan.entry.sizes])
        measured = f.stack(self.word, 1 + sum(len(node.shape) for node in plan.outputs))
        self.need(f.call("i32", measure, sizes, measured).equals(0))
        with f.when(f.load(self.word, measured) > self.field("workspace_bytes", self.word)):
            f.store(f.number(NEEDS_WORKSPACE), self.code)
            f.jump(self.give_up)

        shapes, start = [], 1
        for node in plan.outputs:
            shapes.append(f.at(measured, start))
            start += len(node.shape)
        given, result, outputs = f.load("ptr", f.arguments[1], 1), f.stack("ptr"), f.stack("ptr", len(shapes))
        with f.when(given.differs(self.field("None"))):
            self.use_outputs(given, inputs, shapes, outputs)
            self.python("void", "Py_IncRef", given)
            f.store(given, result)
        with f.when(given.equals(self.field("None"))):
            f.store(self.make_outputs(shapes, outputs), result)

        buffers = [self.field(name) for name in ("weights", "state", "workspace", "pool")]
        data = f.array([f.load("ptr", array, abi.ARRAY_DATA) for array in inputs])
        thread = self.python("ptr", "PyEval_SaveThread")
        status = f.call("i32", run, *buffers, sizes, data, outputs)
        self.python("void", "PyEval_RestoreThread", thread)
        with f.when(status.equals(0)):
            f.ret(f.load("ptr", result))
        self.python("void", "Py_DecRef", f.load("ptr", result))
        f.store(f.cast("sext", status, self.word), self.code)
        f.begin(self.give_up)
        f.ret(self.python("ptr", "PyLong_FromSsize_t", f.load(self.word, self.code)))

    def use_outputs(self, given: Operand, inputs: list[Operand], shapes: list[Operand], data: Operand) -> None:
        """The caller's own arrays must have the measured shapes, and overlap nothing."""
        f, plan = self.f, self.plan
        outputs = self.arrays(given, plan.outputs, _CONTIGUOUS_AND_ALIGNED | _WRITEABLE)
        for number, (array, node, shape) in enumerate(zip(outputs, plan.outputs, shapes, strict=True)):
            for axis, size in enumerate(self.shape(array, node)):
                self.need(size.equals(f.load(self.word, shape, axis)))
            f.store(f.load("ptr", array, abi.ARRAY_DATA), data, number)
        spans = []
        for array, node in zip((*outputs, *inputs), (*plan.outputs, *plan.inputs), strict=True):
            start = f.load(self.word, array, abi.ARRAY_DATA)
            spans.append((start, start + self.byte_size(node, self.shape(array, node))))
        # Loops, because a training step has hundreds of arrays.
        starts, ends = (f.array(column) for column in ([span[0] for span in spans], [span[1] for span in spans]))
        with f.loop(f.number(0), f.number(len(outputs))) as a, f.loop(a + 1, f.number(len(spans))) as b:
            (a_start, b_start), (a_end, b_end) = ([f.load(self.word, x, i) for i in (a, b)] for x in (starts, ends))
            self.need((a_end <= b_start) | (b_end <= a_start))

    def make_outputs(self, shapes: list[Operand], data: Operand) -> Operand:
        """One new array, or a tuple of them."""
        f, nodes = self.f, self.plan.outputs
        alone = self.plan.entry.returns == LEAF
        whole = NULL if alone else self.python("ptr", "PyTuple_New", f.number(len(nodes)))
        if not alone:
            with f.when(whole.equals(NULL)):
                f.ret(NULL)
        for number, (node, shape) in enumerate(zip(nodes, shapes, strict=True)):
            array = self.make_output(node, shape, whole)
            f.store(f.load("ptr", array, abi.ARRAY_DATA), data, number)
            if alone:
                return array
            self.python("i32", "PyTuple_SetItem", whole, f.number(number), array)
        return whole

    def make_output(self, node: Node, shape: Operand, whole: Operand) -> Operand:
        """A large array is an aligned view of a block of bytes, since a store across two cache lines costs double."""
        f, rank = self.f, len(node.shape)
        length = self.byte_size(node, [f.load(self.word, shape, axis) for axis in range(rank)])
        made = f.stack("ptr")
        with f.when(length < _WORTH_ALIGNING):
            f.store(self.new_array(node.dtype.name, rank, shape, NULL, whole), made)
        with f.when(length >= _WORTH_ALIGNING):
            block = self.new_array("uint8", 1, f.array([length + ALIGNMENT]), NULL, whole)
            start = f.cast("inttoptr", (f.load(self.word, block, abi.ARRAY_DATA) + (ALIGNMENT - 1)) & -ALIGNMENT, "ptr")
            view = self.new_array(node.dtype.name, rank, shape, start, whole, block)
            self.python("i32", "PyArray_SetBaseObject", view, block)
            f.store(view, made)
        return f.load("ptr", made)

    def new_array(self, dtype: str, rank: int, shape: Operand, data: Operand, *held: Operand) -> Operand:
        """An array, on the given data if any. If NumPy cannot make it, drop what is held and pass the error on."""
        f = self.f
        self.python("void", "Py_IncRef", self.field(dtype))  # the new array takes this reference
        flags = f.number(0 if data is NULL else _WRITEABLE, "i32")
        arguments = (self.field("ndarray"), self.field(dtype), f.number(rank, "i32"), shape, NULL, data, flags, NULL)
        array = self.python("ptr", "PyArray_NewFromDescr", *arguments)
        with f.when(array.equals(NULL)):
            for each in held:
                self.python("void", "Py_DecRef", each)
            f.ret(NULL)
        return array

    def byte_size(self, node: Node, shape: list[Operand]) -> Operand:
        return reduce(Operand.__mul__, shape, self.f.number(node.dtype.itemsize))
