"""Renders the C functions of an artifact, which check their arguments and call the variant that suits the CPU."""

from collections.abc import Sequence
from typing import Any

from monotensor.artifacts.names import entry_stem
from monotensor.artifacts.processor import BASELINE, render_choice
from monotensor.codegen.cpu.llvm.pool import render_pool
from monotensor.codegen.cpu.llvm.writer import NULL, Function, Module, Operand
from monotensor.codegen.target import ALIGNMENT, Target
from monotensor.runtime import status
from monotensor.runtime.abi import POOL_RUN, symbol
from monotensor.runtime.artifact import CHOSEN, DIGEST, PREFIX, WEIGHTS, digest, variant_prefix
from monotensor.runtime.signature import Signature
from monotensor.runtime.threads import MOST_THREADS

ON_LOAD = PREFIX + "on_load"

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
}


def render_interface(manifest: dict[str, Any], targets: Sequence[Target]) -> str:
    """LLVM IR for everything in a library but its variants and weights. Any x86-64 CPU runs it."""
    return str(_Interface(manifest, targets).module)


def _fail_if(f: Function, condition: Operand, code: Operand | int) -> None:
    with f.when(condition):
        f.ret(f.number(code, "i32") if isinstance(code, int) else code)


class _Interface:
    def __init__(self, manifest: dict[str, Any], targets: Sequence[Target]) -> None:
        self.module = module = Module(BASELINE)
        self.manifest, self.targets, self.name, self.word = manifest, targets, manifest["name"], module.word
        self.weights = module.data(WEIGHTS, "external constant i8")
        self.chosen = module.data(CHOSEN, "global i32 -1")
        self.pool = module.data("threads", f"internal global {{ptr, i64}} {{ptr @{PREFIX}{POOL_RUN}, i64 1}}")
        self.text(DIGEST, digest(manifest), "")
        render_pool(module, PREFIX)
        render_choice(module.function("choose", "i32", []), targets)
        f = self.exported(ON_LOAD, "void", [])
        f.store(f.call("i32", "choose"), self.chosen)
        f.ret()

        # The guards of all entry points are numbered in one sequence, so that a status alone finds its message.
        guards: list[str] = []
        for number, signature in enumerate(manifest["entries"]):
            self.entry_point(number, signature, len(guards))
            guards += [f"{signature['name']} needs {guard}" for guard in signature["guards"]]
        messages = {code: message for code, (_, message) in STATUSES.items()}
        messages[status.UNSUPPORTED_CPU] = manifest["unsupported"]
        self.status_message(messages | dict(enumerate(guards, status.FIRST_GUARD)))
        self.state_functions()
        self.set_threads()

    def exported(self, name: str, result: str, parameters: Sequence[str]) -> Function:
        return self.module.function(name, result, parameters, exported=True)

    def text(self, name: str, text: str, linkage: str = "private") -> Operand:
        data = text.encode(errors="backslashreplace") + b"\0"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        return self.module.data(name, f'{linkage} constant [{len(data)} x i8] c"{escaped}"')

    def dispatcher(self, role: str, entry: int, parameters: int) -> str:
        """A function that passes its arguments on to the chosen variant."""
        name = symbol("chosen.", role, entry)
        f = self.module.function(name, "i32", ["ptr"] * parameters)
        for number, target in enumerate(self.targets):
            with f.when(f.load("i32", self.chosen).equals(number)):
                f.ret(f.call("i32", symbol(variant_prefix(target.name), role, entry), *f.arguments))
        f.ret(f.number(status.UNSUPPORTED_CPU, "i32"))
        return name

    def check_state(self, f: Function, state: Operand) -> None:
        # Unlike the workspace, it cannot be aligned here: a copy of it must hold its values at the same offsets.
        if self.manifest["state_bytes"]:
            address = f.cast("ptrtoint", state, self.word)
            _fail_if(f, address.equals(0) | (address & ALIGNMENT - 1).differs(0), status.BAD_BUFFER)

    def entry_point(self, number: int, signature: Signature, earlier_guards: int) -> None:
        stem, sizes = entry_stem(self.name, signature["name"]), [self.word] * len(signature["sizes"])
        inputs, ranks = len(signature["inputs"]), [len(output["shape"]) for output in signature["outputs"]]
        measure, run = self.dispatcher("measure", number, 2), self.dispatcher("run", number, 7)

        def measured(f: Function, given: Operand) -> tuple[Operand, Operand]:
            table = f.stack(self.word, 1 + sum(ranks))
            code = f.call("i32", measure, given, table)
            return f.select(code >= status.FIRST_GUARD, code + earlier_guards, code), table

        f = self.exported(f"{stem}_workspace_bytes", self.word, sizes)
        code, table = measured(f, f.array(f.arguments))
        with f.when(code.differs(status.OK)):
            f.ret(f.number(0))
        f.ret(f.load(self.word, table) + ALIGNMENT)

        f = self.exported(f"{stem}_output_shapes", "i32", [*sizes, *["ptr"] * len(ranks)])
        code, table = measured(f, f.array(f.arguments[: len(sizes)]))
        _fail_if(f, code.differs(status.OK), code)
        for output, shape in enumerate(f.arguments[len(sizes) :]):
            with f.when(shape.differs(NULL)):
                for axis in range(ranks[output]):
                    f.store(f.load(self.word, table, 1 + sum(ranks[:output]) + axis), shape, axis)
        f.ret(code)

        f = self.exported(f"{stem}_run", "i32", ["ptr", "ptr", *sizes, *["ptr"] * (inputs + len(ranks))])
        state, workspace, *rest = f.arguments
        given, arrays = f.array(rest[: len(sizes)]), rest[len(sizes) :]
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
        copied, words = (f.number(self.manifest[part] // 8) for part in ("initial_bytes", "state_bytes"))
        with f.loop(f.number(0), copied) as index:
            f.store(f.load(self.word, initial, index), state, index)
        with f.loop(copied, words) as index:
            f.store(f.number(0), state, index)
        f.ret(f.number(status.OK, "i32"))

    def set_threads(self) -> None:
        f = self.exported(f"{self.name}_set_threads", "i32", ["i32"])
        (threads,) = f.arguments
        _fail_if(f, (threads < 1) | (threads > MOST_THREADS), status.BAD_THREADS)
        f.do(f"store atomic {f.cast('zext', threads, self.word)}, {f.at(self.pool, 1)} monotonic, align 8")
        f.ret(f.number(status.OK, "i32"))
