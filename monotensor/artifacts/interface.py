"""Renders the C functions of an artifact, which check their arguments and call the variant that suits the CPU."""

from collections.abc import Sequence
from typing import Any

from monotensor.artifacts.names import entry_stem
from monotensor.artifacts.processor import baseline, render_choice
from monotensor.codegen.cpu.llvm.pool import render_pool
from monotensor.codegen.cpu.llvm.writer import NULL, Function, Module, Operand
from monotensor.codegen.target import ALIGNMENT, LARGEST_NARROW_SIZE, Target
from monotensor.runtime import status
from monotensor.runtime.abi import POOL_RUN, symbol
from monotensor.runtime.artifact import CHOSEN, DIGEST, ON_LOAD, WEIGHTS, digest, library_symbol, variant_prefix
from monotensor.runtime.signature import Signature
from monotensor.runtime.threads import MOST_THREADS

_FIRST_CONSTRUCTOR = 101  # the earliest priority that is not the system's, so that a user's constructors can make calls

# The name in the header and the message of each status, besides those of the guards.
STATUSES = {
    status.OK: ("OK", "success"),
    status.INDEX_OUT_OF_RANGE: ("INDEX_OUT_OF_RANGE", "an index, or attention's kv_length, is out of range"),
    status.TOO_LARGE: ("TOO_LARGE", "the sizes need more memory than can be addressed"),
    status.UNSUPPORTED_CPU: ("UNSUPPORTED_CPU", "this CPU lacks instructions that the library needs"),
    status.BAD_BUFFER: (
        "BAD_BUFFER",
        f"the workspace or the state is null, or the state is not aligned to {ALIGNMENT} bytes; use aligned_alloc",
    ),
    status.BAD_THREADS: ("BAD_THREADS", f"the number of threads must be from 1 to {MOST_THREADS}"),
    status.KERNEL_FAILED: ("KERNEL_FAILED", "a Numba kernel raised an exception"),
}


def _fail_if(f: Function, condition: Operand, code: Operand | int) -> None:
    with f.when(condition):
        f.ret(f.number(code, "i32") if isinstance(code, int) else code)


class Interface:
    """Everything in a library but its variants and weights. Any CPU of the family runs it."""

    def __init__(self, manifest: dict[str, Any], targets: Sequence[Target]) -> None:
        self.module = module = Module(baseline(targets[-1]))
        self.manifest, self.targets, self.name, self.word = manifest, targets, manifest["name"], module.word
        self.weights = module.data(self.own(WEIGHTS), "external constant i8")
        self.text(self.own(DIGEST), digest(manifest), "")
        self.chosen, self.pool = self.choice(), NULL
        if module.target.hosted:
            render_pool(module, self.own(""))
            words = f"{{ptr, {self.word}}} {{ptr @{self.own(POOL_RUN)}, {self.word} 1}}"
            self.pool = module.data("threads", f"internal global {words}")
        if module.target.system == "windows":  # code with floats refers to this, which a C runtime would define
            module.data("_fltused", "weak global i32 0", 4)

        # The guards of all entry points are numbered in one sequence, so that a status alone finds its message.
        guards: list[str] = []
        for number, signature in enumerate(manifest["entries"]):
            self.entry_point(number, signature, len(guards))
            guards += [f"{signature['name']} needs {guard}" for guard in signature["guards"]]
        messages = {code: message for code, (_, message) in STATUSES.items()}
        if targets[-1].needs:
            messages[status.UNSUPPORTED_CPU] = manifest["unsupported"]
        self.status_message(messages | dict(enumerate(guards, status.FIRST_GUARD)))
        self.state_functions()
        self.set_threads()

    @property
    def exports(self) -> list[str]:
        """The symbols that callers need: the C functions, and what the Python or the JavaScript loader looks up."""
        if not self.module.target.hosted:
            return [*self.module.exported, self.own(DIGEST)]
        entries = range(len(self.manifest["entries"]))
        prefixes = [variant_prefix(self.name, target.name) for target in self.targets]
        inner = [symbol(prefix, role, n) for prefix in prefixes for role in ("run", "measure", "call") for n in entries]
        return [*self.module.exported, *map(self.own, (DIGEST, CHOSEN, WEIGHTS)), *inner]

    def own(self, name: str) -> str:
        return library_symbol(self.name, name)

    def choice(self) -> Operand:
        """The number of the variant to run, which is found when the library is loaded."""
        if not self.targets[0].needs:
            return self.module.data(self.own(CHOSEN), "constant i32 0", 4)
        chosen = self.module.data(self.own(CHOSEN), "global i32 -1", 4)
        render_choice(self.module.function("choose", "i32", []), self.targets)
        f = self.exported(self.own(ON_LOAD), "i32", [])
        with f.when(f.load("i32", chosen) < 0):  # Windows calls it for every new thread too
            f.store(f.call("i32", "choose"), chosen)
        f.ret(f.number(1, "i32"))
        constructor = f"{{i32, ptr, ptr}} {{i32 {_FIRST_CONSTRUCTOR}, {f.address}, ptr null}}"
        self.module.data("llvm.global_ctors", f"appending global [1 x {{i32, ptr, ptr}}] [{constructor}]", 8)
        return chosen

    def sizes(self, f: Function, given: Sequence[Operand]) -> Operand:
        """Sizes come as int64_t. Where a word is narrower, one that is out of its range must stay out of bounds."""
        if self.word != "i64":
            given = [
                f.select(size < 0, f.number(-1, "i64"), f.least(size, f.number(LARGEST_NARROW_SIZE, "i64")))
                for size in given
            ]
        return f.array([f.cast("trunc", size, self.word) for size in given])

    def exported(self, name: str, result: str, parameters: Sequence[str]) -> Function:
        return self.module.function(name, result, parameters, exported=True)

    def text(self, name: str, text: str, linkage: str = "private") -> Operand:
        data = text.encode(errors="backslashreplace") + b"\0"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        return self.module.data(name, f'{linkage} constant [{len(data)} x i8] c"{escaped}"', 1)

    def dispatcher(self, role: str, entry: int, parameters: int) -> str:
        """A function that passes its arguments on to the chosen variant."""
        name = symbol("chosen.", role, entry)
        f = self.module.function(name, "i32", ["ptr"] * parameters)
        for number, target in enumerate(self.targets):
            with f.when(f.load("i32", self.chosen).equals(number)):
                f.ret(f.call("i32", symbol(variant_prefix(self.name, target.name), role, entry), *f.arguments))
        f.ret(f.number(status.UNSUPPORTED_CPU, "i32"))
        return name

    def check_state(self, f: Function, state: Operand) -> None:
        # Unlike the workspace, it cannot be aligned here: a copy of it must hold its values at the same offsets.
        if self.manifest["state_bytes"]:
            address = f.cast("ptrtoint", state, self.word)
            _fail_if(f, address.equals(0) | (address & ALIGNMENT - 1).differs(0), status.BAD_BUFFER)

    def entry_point(self, number: int, signature: Signature, earlier_guards: int) -> None:
        stem, sizes = entry_stem(self.name, signature["name"]), ["i64"] * len(signature["sizes"])
        inputs, ranks = len(signature["inputs"]), [len(output["shape"]) for output in signature["outputs"]]
        measure, run = self.dispatcher("measure", number, 2), self.dispatcher("run", number, 7)

        def measured(f: Function, given: Operand) -> tuple[Operand, Operand]:
            table = f.stack(self.word, 1 + sum(ranks))
            code = f.call("i32", measure, given, table)
            return f.select(code >= status.FIRST_GUARD, code + earlier_guards, code), table

        f = self.exported(f"{stem}_workspace_bytes", self.word, sizes)
        code, table = measured(f, self.sizes(f, f.arguments))
        with f.when(code.differs(status.OK)):
            f.ret(f.number(0))
        f.ret(f.load(self.word, table) + ALIGNMENT)

        f = self.exported(f"{stem}_output_shapes", "i32", [*sizes, *["ptr"] * len(ranks)])
        code, table = measured(f, self.sizes(f, f.arguments[: len(sizes)]))
        _fail_if(f, code.differs(status.OK), code)
        for output, shape in enumerate(f.arguments[len(sizes) :]):
            with f.when(shape.differs(NULL)):
                for axis in range(ranks[output]):
                    size = f.load(self.word, table, 1 + sum(ranks[:output]) + axis)
                    f.store(f.cast("sext", size, "i64"), f.at(shape, axis, "i64"))
        f.ret(code)

        f = self.exported(f"{stem}_run", "i32", ["ptr", "ptr", *sizes, *["ptr"] * (inputs + len(ranks))])
        state, workspace, *rest = f.arguments
        given, arrays = self.sizes(f, rest[: len(sizes)]), rest[len(sizes) :]
        code, _ = measured(f, given)
        _fail_if(f, code.differs(status.OK), code)
        _fail_if(f, workspace.equals(NULL), status.BAD_BUFFER)
        if signature["stateful"]:
            self.check_state(f, state)
        workspace = f.at(workspace, (f.number(0) - f.cast("ptrtoint", workspace, self.word)) & ALIGNMENT - 1, "i8")
        buffers = (self.weights, state, workspace, self.pool)
        f.ret(f.call("i32", run, *buffers, given, f.array(arrays[:inputs]), f.array(arrays[inputs:])))

    def status_message(self, messages: dict[int, str]) -> None:
        f = self.exported(f"{self.name}_status_message", "ptr", ["i32"])
        for code, message in messages.items():
            with f.when(f.arguments[0].equals(code)):
                f.ret(self.text(f"message.{code}", message))
        f.ret(self.text("message.unknown", "unknown status"))

    def state_functions(self) -> None:
        f = self.exported(f"{self.name}_state_bytes", self.word, [])
        f.ret(f.number(self.manifest["state_bytes"]))

        f = self.exported(f"{self.name}_reset", "i32", ["ptr"])
        (state,), initial = f.arguments, f.at(self.weights, self.manifest["initial_offset"], "i8")
        self.check_state(f, state)
        word_bytes = self.module.target.index_bits // 8
        copied, words = (f.number(self.manifest[part] // word_bytes) for part in ("initial_bytes", "state_bytes"))
        with f.loop(f.number(0), copied) as index:
            f.store(f.load(self.word, initial, index), state, index)
        with f.loop(copied, words) as index:
            f.store(f.number(0), state, index)
        f.ret(f.number(status.OK, "i32"))

    def set_threads(self) -> None:
        f = self.exported(f"{self.name}_set_threads", "i32", ["i32"])
        (threads,) = f.arguments
        _fail_if(f, (threads < 1) | (threads > MOST_THREADS), status.BAD_THREADS)
        if self.module.target.hosted:
            f.do(
                f"store atomic {f.cast('zext', threads, self.word)}, {f.at(self.pool, 1)} monotonic, "
                f"align {self.module.target.index_bits // 8}"
            )
        f.ret(f.number(status.OK, "i32"))
