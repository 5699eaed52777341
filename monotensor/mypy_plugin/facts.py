"""Translates between mypy's types and what the rules reason about. `None` always means "not known"."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard, TypeVar

from mypy.checker import TypeChecker
from mypy.nodes import ARG_STAR, CallExpr, Expression, ListExpr, MemberExpr, RefExpr, StarExpr, TupleExpr, TypeInfo
from mypy.plugin import CheckerPluginInterface, FunctionContext, MethodContext
from mypy.types import (
    AnyType,
    Instance,
    LiteralType,
    NoneType,
    ProperType,
    TupleType,
    Type,
    TypeOfAny,
    TypeVarType,
    UnionType,
    UnpackType,
    get_proper_type,
)

T = TypeVar("T")
Rank: TypeAlias = int | TypeVarType | None
Kind: TypeAlias = str | TypeVarType | None

TENSOR = "monotensor.tensors.tensor.Tensor"
DTYPES = "monotensor.tensors.dtypes"
ANY = AnyType(TypeOfAny.special_form)

# Bool comes first because `bool` is a subclass of `int`.
NUMBERS = {
    "Bool": ("builtins.bool", "numpy.bool"),
    "Int": ("builtins.int", "numpy.integer", "monotensor.tensors.symbolic.Symbolic"),
    "Float": ("builtins.float", "numpy.floating"),
    "Complex": ("builtins.complex", "numpy.complexfloating"),
}
DTYPE_NAMES = {"Bool": r"bool_?", "Int": r"u?int\d*", "Float": r"b?float\d*|double", "Complex": r"complex\d*"}


class Mismatch(Exception):
    """The call fails at run time, whatever the sizes are."""


@dataclass(frozen=True)
class Facts:
    """What is known of a tensor, or of something that stands for one."""

    backend: ProperType | None = None
    rank: Rank = None
    kind: Kind = None


def agreed(values: Iterable[T]) -> T | None:
    """The value that all have, if there is one."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def is_a(type_: Type | None, *classes: str) -> bool:
    proper = get_proper_type(type_)
    instance = proper.fallback if isinstance(proper, LiteralType) else proper
    return isinstance(instance, Instance) and any(instance.type.has_base(name) for name in classes)


def is_tensor(type_: Type | None) -> TypeGuard[Instance]:
    return isinstance(type_, Instance) and type_.type.fullname == TENSOR


def _number_kind(type_: Type) -> Kind:
    return next((kind for kind, classes in NUMBERS.items() if is_a(type_, *classes)), None)


def _variable(type_: ProperType) -> TypeVarType | None:
    """A type variable of the enclosing code. One that mypy is still solving for says nothing."""
    return type_ if isinstance(type_, TypeVarType) and not type_.id.is_meta_var() else None


def _shared(options: list[Facts]) -> Facts:
    return Facts(agreed(x.backend for x in options), agreed(x.rank for x in options), agreed(x.kind for x in options))


def facts_of(type_: Type | None) -> Facts:
    """The facts of a tensor, a number, an array, or nested lists of numbers."""
    proper = get_proper_type(type_)
    if is_tensor(proper):
        backend, rank, kind = (get_proper_type(argument) for argument in proper.args)
        return Facts(
            backend if isinstance(backend, Instance) else _variable(backend),
            rank.value if isinstance(rank, LiteralType) and isinstance(rank.value, int) else _variable(rank),
            kind.type.name if isinstance(kind, Instance) and kind.type.name in NUMBERS else _variable(kind),
        )
    match proper:
        case UnionType():
            return _shared([facts_of(item) for item in proper.items])
        case Instance(args=[_, dtype]) if proper.type.fullname == "numpy.ndarray":
            return Facts(kind=_dtype_kind(dtype))
        case Instance(args=[item]) if proper.type.fullname in ("builtins.list", "builtins.tuple"):
            inner = facts_of(item)
        case TupleType():
            inner = _shared([facts_of(item) for item in proper.items])
        case Instance() | LiteralType() if number := _number_kind(proper):
            return Facts(rank=0, kind=number)
        case _:
            return Facts()
    return Facts(rank=inner.rank + 1 if isinstance(inner.rank, int) else None, kind=inner.kind)


def _dtype_kind(type_: Type) -> Kind:
    dtype = get_proper_type(type_)
    return _number_kind(dtype.args[0]) if isinstance(dtype, Instance) and dtype.type.fullname == "numpy.dtype" else None


def with_facts(declared: Type, facts: Facts, api: CheckerPluginInterface) -> Type:
    """The declared result, a tensor or an iterator of them, with these facts as the tensor's parameters."""
    result = get_proper_type(declared)
    if isinstance(result, Instance) and result.type.fullname == "typing.Iterator":
        return result.copy_modified(args=[with_facts(result.args[0], facts, api)])
    if isinstance(result, AnyType) and facts.backend is not None:
        result = _instance(TENSOR, api)
    if not is_tensor(result):
        return declared
    rank, kind = facts.rank, facts.kind
    parameters = (
        facts.backend,
        LiteralType(rank, api.named_generic_type("builtins.int", [])) if isinstance(rank, int) else rank,
        _instance(f"{DTYPES}.{kind}", api) if isinstance(kind, str) else kind,
    )
    return result.copy_modified(args=[ANY if parameter is None else parameter for parameter in parameters])


def _instance(fullname: str, api: CheckerPluginInterface) -> Instance:
    """A class by its full name, which the file being checked need not have imported."""
    assert isinstance(api, TypeChecker)
    module, _, name = fullname.rpartition(".")
    info = api.modules[module].names[name].node
    assert isinstance(info, TypeInfo)
    return Instance(info, [ANY] * len(info.type_vars))


@dataclass(frozen=True)
class Argument:
    """One argument of a call. One that was left out has the type of `None`."""

    type: ProperType
    expression: Expression | None = None

    @property
    def facts(self) -> Facts:
        return facts_of(self.type)

    @property
    def is_none(self) -> bool:
        return isinstance(self.type, NoneType)

    def literal(self, default: object = None) -> object:
        """The value, where it is written out or `Final`."""
        known = self.type.last_known_value if isinstance(self.type, Instance) else self.type
        return default if self.is_none else known.value if isinstance(known, LiteralType) else None


class Call:
    """The arguments of a call by position or name. A method of `Tensor` counts `self` as the first."""

    def __init__(self, ctx: FunctionContext | MethodContext) -> None:
        self.ctx = ctx
        self.receiver = [Argument(ctx.type)] if isinstance(ctx, MethodContext) and is_tensor(ctx.type) else []

    def _formal(self, key: int | str) -> int | None:
        names = self.ctx.callee_arg_names
        if isinstance(key, str):
            return names.index(key) if key in names else None
        return key - len(self.receiver) if key - len(self.receiver) < len(names) else None

    def __getitem__(self, key: int | str) -> Argument:
        if key == 0 and self.receiver:
            return self.receiver[0]
        at = self._formal(key)
        if at is None or not self.ctx.args[at]:
            return Argument(NoneType())
        if self.ctx.arg_kinds[at][0].is_star():
            return Argument(ANY)
        type_, expression = get_proper_type(self.ctx.arg_types[at][0]), self.ctx.args[at][0]
        # mypy solves a list or a generic call from the parameter that takes it, whose `Any` would hide the true rank.
        if isinstance(expression, CallExpr | ListExpr) and None in vars(facts_of(type_)).values():
            return self.inferred(expression)
        return Argument(type_, expression)

    def inferred(self, expression: Expression) -> Argument:
        """An expression with the type that it has on its own."""
        return Argument(get_proper_type(self.ctx.api.get_expression_type(expression)), expression)

    def items(self, argument: Argument) -> list[Argument] | None:
        """The items of a tuple or a written list, where their number is known."""
        written = argument.expression
        if isinstance(written, ListExpr | TupleExpr) and not any(isinstance(x, StarExpr) for x in written.items):
            return [self.inferred(item) for item in written.items]
        type_ = self.inferred(written).type if isinstance(written, TupleExpr) else argument.type
        if isinstance(type_, TupleType) and not any(isinstance(x, UnpackType) for x in type_.items):
            return [Argument(get_proper_type(item)) for item in type_.items]
        return None

    def sizes(self, name: str) -> list[Argument] | None:
        """The items of a shape or of axes, given as one integer, a sequence, or `*args`."""
        at = self._formal(name)
        if at is None:
            return None
        kinds, types = self.ctx.arg_kinds[at], [get_proper_type(x) for x in self.ctx.arg_types[at]]
        if len(kinds) == 1 and not kinds[0].is_star():
            return [self[name]] if self[name].facts.rank == 0 else self.items(self[name])
        # mypy lists a starred tuple once for each of its items.
        starred = [self.items(Argument(type_)) for kind, type_ in zip(kinds, types, strict=True) if kind.is_star()]
        if any(kind.is_star() and kind != ARG_STAR for kind in kinds) or None in starred:
            return None
        if len(kinds) == 1 and any(item.facts.rank != 0 for items in starred for item in items or ()):
            return None
        return [Argument(ANY)] * len(kinds)

    def tensors(self, position: int) -> list[Facts]:
        """The facts of each tensor in a sequence, or of its item type."""
        argument = self[position]
        if (items := self.items(argument)) is not None:
            return [item.facts for item in items]
        sequence = argument.type if argument.expression is None else self.inferred(argument.expression).type
        if isinstance(sequence, Instance) and is_a(sequence, "typing.Sequence") and len(sequence.args) == 1:
            return [facts_of(sequence.args[0])]
        return [Facts()]

    def owner_of(self, name: str) -> Facts:
        """The facts of `x`, where the only argument for the parameter `name` is written `x.name`."""
        at = self._formal(name)
        match [] if at is None else self.ctx.args[at]:
            case [MemberExpr() as member] if member.name == name:
                return self.inferred(member.expr).facts
        return Facts()

    def dtype(self, default: Kind) -> Kind:
        """The kind that `dtype=` asks for: by a name, a class, a constant such as `mt.int8`, or `x.dtype`."""
        argument = self["dtype"]
        if argument.is_none:
            return default
        name, written = argument.literal(), argument.expression
        if isinstance(written, RefExpr) and written.fullname.startswith((DTYPES, "numpy.", "builtins.")):
            name = written.fullname.rpartition(".")[2]
        named = (kind for kind, pattern in DTYPE_NAMES.items() if isinstance(name, str) and re.fullmatch(pattern, name))
        return next(named, None) or _dtype_kind(argument.type) or self.owner_of("dtype").kind
