"""The mypy plugin: reads `Tensor[B, 2]`, and follows backends, ranks and kinds through expressions."""

import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from mypy.erasetype import erase_typevars
from mypy.errorcodes import ErrorCode
from mypy.nodes import TypeInfo
from mypy.plugin import (
    AnalyzeTypeContext,
    AttributeContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    Plugin,
    ReportConfigContext,
)
from mypy.typeanal import TypeAnalyser
from mypy.types import CallableType, Instance, LiteralType, RawExpressionType, TupleType, Type, get_proper_type

from monotensor.mypy_plugin.facts import TENSOR, Call, Mismatch, facts_of, is_tensor, with_facts
from monotensor.mypy_plugin.rules import FUNCTIONS, LAYERS, METHODS, Rule

TENSOR_ERROR = ErrorCode("tensor", "Check the backends, ranks and kinds of tensor operands", "monotensor")


def _annotation(ctx: AnalyzeTypeContext) -> Type:
    """`Tensor[...]` as mypy would read it, with a bare rank taken as a `Literal`."""
    analyser, written = ctx.api, ctx.type
    assert isinstance(analyser, TypeAnalyser)
    arguments = list(written.args)
    match arguments:
        case [_, RawExpressionType(base_type_name="builtins.int", literal_value=int(rank)), *_]:
            if rank < 0:
                analyser.fail(f"A rank counts axes, so it cannot be {rank}", ctx.context, code=TENSOR_ERROR)
            arguments[1] = LiteralType(rank, analyser.named_type("builtins.int"), written.line, written.column)
    info = analyser.api.lookup_fully_qualified(TENSOR).node
    assert isinstance(info, TypeInfo)
    return analyser.analyze_type_with_type_info(info, arguments, written, written.empty_tuple_index)


def _without_variables(ctx: FunctionSigContext) -> CallableType:
    """A rule decides the result, so the expected result must not be forced on the operands through `D` or `K`."""
    signature = ctx.default_signature
    erased = get_proper_type(erase_typevars(signature, {variable.id for variable in signature.variables}))
    assert isinstance(erased, CallableType)
    return erased.copy_modified(variables=[])


def _result(rule: Rule, ctx: FunctionContext | MethodContext) -> Type:
    try:
        return with_facts(ctx.default_return_type, rule(Call(ctx)), ctx.api)
    except Mismatch as mismatch:
        ctx.api.fail(str(mismatch), ctx.context, code=TENSOR_ERROR)
        return with_facts(ctx.default_return_type, facts_of(None), ctx.api)


def _shape(ctx: AttributeContext) -> Type:
    """A tuple with one size for each axis."""
    declared, rank = get_proper_type(ctx.default_attr_type), facts_of(ctx.type).rank
    if is_tensor(ctx.type) and isinstance(rank, int) and isinstance(declared, Instance):
        return TupleType([declared.args[0]] * rank, declared)
    return declared


def _function_rule(fullname: str) -> Rule | None:
    module, _, name = fullname.rpartition(".")
    return FUNCTIONS.get(name) if module.startswith("monotensor.tensors.functions.") else None


@cache
def _checksum() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class TensorPlugin(Plugin):
    def report_config_data(self, ctx: ReportConfigContext) -> int:
        """mypy watches only this file, and its cache must also expire when a rule changes."""
        return _checksum()

    def get_type_analyze_hook(self, fullname: str) -> Callable[[AnalyzeTypeContext], Type] | None:
        return _annotation if fullname == TENSOR else None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        return _shape if fullname == "monotensor.tensors.dispatch.Handle.shape" else None

    def get_function_signature_hook(self, fullname: str) -> Callable[[FunctionSigContext], CallableType] | None:
        return _without_variables if _function_rule(fullname) else None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        rule = _function_rule(fullname)
        return partial(_result, rule) if rule else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        owner, _, name = fullname.rpartition(".")
        if owner == TENSOR:
            rule = METHODS.get(name)
        else:
            rule = self._layer_rule(owner) if name in ("__call__", "forward") else None
        return partial(_result, rule) if rule else None

    def _layer_rule(self, owner: str) -> Rule | None:
        """The rule of the class that defines `forward`, so a subclass keeps it until it overrides that."""
        symbol = self.lookup_fully_qualified(owner)
        if symbol is None or not isinstance(symbol.node, TypeInfo):
            return None
        definer = symbol.node.get_containing_type_info("forward")
        return LAYERS.get(definer.name) if definer and definer.fullname.startswith("monotensor.nn.") else None


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy calls."""
    return TensorPlugin
