"""The one typed wrapper around llvmlite: LLVM IR to an object file, and an object file to code in this process."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from monotensor.codegen.target import Target, host_target

_LOADED_SECTIONS = (b".text", b".rodata", b".data", b".ARM.ex")


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding


def _machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    options = {"reloc": "pic" if target.hosted else "static", "codemodel": "small"}
    if target.triple.startswith("riscv64"):  # unlike Arm's, its triple does not say how floats are passed
        options["abiname"] = "lp64d"
    return family.create_target_machine(target.cpu, target.features, opt=2, **options)


def _parsed(stack: ExitStack, *sources: str) -> list[Any]:
    context = stack.enter_context(_llvm().create_context())  # the global one never frees what was parsed in it
    modules = [stack.enter_context(_llvm().parse_assembly(source, context)) for source in sources]
    for module in modules:
        module.verify()
    return modules


def _tidy(stack: ExitStack, module: Any, machine: Any) -> None:
    """The loops arrive vectorised and unrolled as they should be, so LLVM only tidies them."""
    llvm = _llvm()
    tuning = stack.enter_context(llvm.create_pipeline_tuning_options(speed_level=1))
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = stack.enter_context(llvm.create_pass_builder(machine, tuning))
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)  # its `close` frees nothing
    passes.detach()


def _emit(source: str, target: Target, form: str) -> Any:
    with ExitStack() as stack:
        module = _parsed(stack, source)[0]
        machine = stack.enter_context(_machine(target))
        module.data_layout = str(machine.target_data)
        _tidy(stack, module, machine)
        return getattr(machine, f"emit_{form}")(module)


def isolated(sources: Sequence[str], function: str) -> tuple[str, list[str]]:
    """One module with only what a function uses, and the symbols that it lacks. Equal code gives equal text."""
    with ExitStack() as stack:
        module, *others = _parsed(stack, *sources)
        for other in others:
            other.triple, other.data_layout = module.triple, module.data_layout
            module.link_in(other, preserve=True)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != function:
                value.linkage = "internal"
        _tidy(stack, module, stack.enter_context(_machine(host_target())))
        values = [*module.functions, *module.global_variables]
        for number, value in enumerate(values):  # Numba's names hold addresses, and count what it has compiled
            if not value.is_declaration and value.name != function:
                value.name = f"{function}.{number}"
        return str(module), [value.name for value in values if value.is_declaration]


def joined(source: str, routines: Mapping[str, str], target: Target) -> str:
    """A module with the `routine` of each of some others, as an internal function with the name that is its key."""
    with ExitStack() as stack:
        module, *others = _parsed(stack, source, *routines.values())
        module.data_layout = str(stack.enter_context(_machine(target)).target_data)
        for name, other in zip(routines, others, strict=True):
            other.triple, other.data_layout = module.triple, module.data_layout
            other.get_function("routine").name = name
            module.link_in(other, preserve=True)
            module.get_function(name).linkage = "internal"
        return str(module)


def object_code(source: str, target: Target) -> bytes:
    return bytes(_emit(source, target, "object"))


def assembly(source: str, target: Target) -> str:
    return str(_emit(source, target, "assembly"))


def loaded_bytes(code: bytes) -> int:
    """The bytes of an ELF object file that end up in a program."""
    sections = _llvm().ObjectFileRef.from_data(code).sections()
    # Each may be padded to a word, or to two.
    return sum(-(-x.size() // 8) * 8 for x in sections if (x.name() or b"").startswith(_LOADED_SECTIONS))


class LoadedCode:
    """An object file linked into this process, until this is dropped. A damaged one would crash the process."""

    def __init__(self, code: bytes) -> None:
        llvm = _llvm()
        context = llvm.create_context()
        # With one memory manager for all sections, they lie within reach of the small code model.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), _machine(host_target()), True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        # Not at exit: other threads may still be running the code then.
        weakref.finalize(self, _close, self._engine, context).atexit = False

    def address(self, symbol: str) -> int:
        address = int(self._engine.get_global_value_address(symbol))
        assert address, f"{symbol} is not in the object file"
        return address


def _close(engine: Any, context: Any) -> None:
    engine.close()
    context.close()
