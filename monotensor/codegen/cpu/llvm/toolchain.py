"""The one typed wrapper around llvmlite: LLVM IR to an object file, and an object file to code in this process."""

import weakref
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


def _emit(source: str, target: Target, form: str) -> Any:
    llvm = _llvm()
    with ExitStack() as stack:
        # A context of its own: the global one never frees what was parsed in it.
        module = llvm.parse_assembly(source, stack.enter_context(llvm.create_context()))
        stack.enter_context(module).verify()
        machine = stack.enter_context(_machine(target))
        module.data_layout = str(machine.target_data)
        # The loops arrive vectorised and unrolled as they should be, so LLVM only tidies them.
        tuning = stack.enter_context(llvm.create_pipeline_tuning_options(speed_level=1))
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = stack.enter_context(llvm.create_pass_builder(machine, tuning))
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)  # its `close` frees nothing
        passes.detach()
        return getattr(machine, f"emit_{form}")(module)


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
