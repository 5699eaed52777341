"""Operations as values: each carries its rules of type, gradient and batching, and its family supplies defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeAlias, overload

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors import halves
from monotensor.tensors.batching import along_axes, broadcasting
from monotensor.tensors.dtypes import DType, Float, Kinds, bool_, is_half, kind_of
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Shape, Size, Symbolic, bounds, minimum, resolve, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

P = ParamSpec("P")


class Type(NamedTuple):
    shape: Shape
    dtype: DType


class Piece(NamedTuple):
    """A gradient that is zero but for one block."""

    values: AnyTensor
    corner: Shape


# For each leading operand: its gradient, a function that is called only if that is needed, or None for zero. A gradient
# may have the shape that its operand was broadcast to.
Gradients: TypeAlias = Sequence["AnyTensor | Piece | Callable[[], AnyTensor] | None"]
Gradient: TypeAlias = Callable[..., Gradients]
Batching: TypeAlias = Callable[..., "AnyTensor | None"]


def constant(*_: Any, **__: Any) -> Gradients:
    """The gradient rule of an operation whose result counts as a constant."""
    return ()


class Op(Generic[P]):
    """One operation. Declared in a backend mixin, it is also that mixin's method, which calls `apply`.

    Operands are positional tensors, and attributes are hashable keywords. `rule` takes the operation and both, checks
    them, and gives the result's type. An operation with a `definition` is composed; the others are primitives.
    A composed operation that has no `gradient` or no `batching` rule is transformed through its definition.
    """

    name: str

    def __init__(
        self,
        rule: Callable[Concatenate[AnyOp, P], Type],
        definition: Callable[..., AnyTensor] | None = None,
        *,
        gradient: Gradient | None = None,
        batching: Batching | None = None,
    ) -> None:
        self.infer: Callable[P, Type] = partial(rule, self)
        self.definition, self.gradient, self.batching = definition, gradient, batching

    def named(self, name: str) -> Self:
        self.name = name
        OPS[name] = self
        return self

    def __set_name__(self, owner: type, name: str) -> None:
        self.named(name)

    @overload
    def __get__(self, backend: None, owner: type) -> Self: ...
    @overload
    def __get__(self, backend: object, owner: type) -> Callable[P, AnyTensor]: ...
    def __get__(self, backend: Any, owner: type) -> Any:
        if backend is None:
            return self
        return vars(backend).setdefault(self.name, partial(self.carry_out, backend))

    def carry_out(self, backend: Any, /, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        """Hand the operation to a backend; or for complex numbers and 16-bit floats, those that it stands for."""
        made = attributes.get("dtype", bool_)
        is_complex, has_halves = made.kind == "c", is_half(made)
        for x in operands:
            is_complex = is_complex or x.dtype.kind == "c"
            has_halves = has_halves or (x.dtype.itemsize == 2 and is_half(x.dtype))
        if has_halves and not halves.is_held(self, operands, attributes):
            return halves.lower(backend, self, operands, attributes)
        if is_complex and self.name not in backend.complex_operations:
            from monotensor.tensors.complexes import lower  # which is written in tensor functions

            return lower(backend, self, operands, attributes)
        result: AnyTensor = backend.apply(self, *operands, **attributes)
        return result

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_name, (self.name,)


AnyOp: TypeAlias = Op[...]
OPS: dict[str, AnyOp] = {}


def _by_name(name: str) -> AnyOp:
    return OPS[name]


class Elementwise(Op[P]):
    """Each result element depends on the elements at the same place in the broadcast operands."""

    def __init__(
        self,
        rule: Callable[Concatenate[AnyOp, P], Type],
        kinds: Kinds,
        gradient: Gradient = constant,
        definition: Callable[..., AnyTensor] | None = None,
    ) -> None:
        super().__init__(rule, definition, gradient=gradient, batching=broadcasting)
        self.kinds = kinds


class View(Op[P]):
    """Each result element is one of the operand's. `source(index, shape, operand_shape, **attributes)` says which."""

    def __init__(
        self,
        rule: Callable[Concatenate[AnyOp, P], Type],
        source: Callable[..., Shape],
        definition: Callable[..., AnyTensor] | None = None,
        **rules: Any,
    ) -> None:
        super().__init__(rule, definition, **rules)
        self.source = source


class Reduction(Op[P]):
    """Folds axes with the elementwise operation `combine`, from `identity(dtype)`. The axes stay, with size 1."""

    def __init__(
        self,
        rule: Callable[Concatenate[AnyOp, P], Type],
        combine: str,
        identity: Callable[[DType], float],
        definition: Callable[..., AnyTensor] | None = None,
        *,
        gradient: Gradient = constant,
    ) -> None:
        super().__init__(rule, definition, gradient=gradient, batching=along_axes)
        self.combine, self.identity = combine, identity


class Search(Reduction[...]):
    """Gives the first place along one axis of the value that `extreme` finds, where NaN beats everything."""

    def __init__(self, rule: Callable[..., Type], extreme: Reduction[...]) -> None:
        def definition(backend: Any, x: AnyTensor, *, axes: tuple[int]) -> AnyTensor:
            (axis,), best = axes, getattr(backend, extreme.name)(x, axes=axes)
            places: AnyTensor = backend.iota(size=x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))
            # Where a row holds a NaN, `best` is NaN and equals nothing: the NaNs themselves are the candidates.
            return places.masked_fill((x != best) & (x == x), x.shape[axis]).min(axis, keepdims=True)

        super().__init__(rule, extreme.combine, extreme.identity, definition)


class Control(Op[...]):
    """A node that runs the graphs in its attribute `bodies`, and whose results are taken by `project`.

    `run(run_graph, operands, **attributes)` carries it out. `captures_from(**attributes)` is the number of the first
    operand that is the same for every run of a body; from there on, operands line up with the bodies' last inputs.
    """

    def __init__(self, run: Callable[..., list[AnyTensor]], captures_from: Callable[..., int]) -> None:
        super().__init__(lambda op, *operands, **attributes: Type((), bool_))
        self.run, self.captures_from = run, captures_from


def composed(rule: Callable[..., Type], **rules: Any) -> Callable[[Callable[Concatenate[Any, P], AnyTensor]], Op[P]]:
    """Declare a method as an operation. Its body is the fallback for backends, and the oracle for fast versions."""
    return lambda definition: Op(rule, definition, **rules)


def check_kind(op: AnyOp, x: AnyTensor, kinds: Kinds) -> None:
    """A complex tensor passes wherever a float does, until the operation turns out to have no meaning for it."""
    if kind_of(x.dtype) not in kinds and not (x.dtype.kind == "c" and Float in kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise DTypeError(f"{op} takes {names} tensors, not {x.dtype}; convert it with .astype()")


def stretches(size: Size, target: Size, name: str) -> bool:
    """Whether a run-time size that is never more than 1, as that of `x[:1]` is, broadcasts to a larger one."""
    fits = isinstance(size, Symbolic) and size.high == 1 and bounds(target)[1] > 1
    return fits and require(minimum(target, 1) <= size, name)


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    """NumPy's broadcasting, in which a symbolic size is never stretched."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape is result or not shape:
            continue
        rank = max(len(result), len(shape))
        merged = []
        for a, b in zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True):
            if a is not b:
                a, b = resolve(a), resolve(b)
                if same(a, 1) or stretches(a, b, name):
                    a = b
                elif not (same(b, 1) or stretches(b, a, name) or require(a == b, name)):
                    listed = " and ".join(map(str, shapes))
                    raise ShapeError(f"{name} cannot broadcast shapes {listed}: sizes {a} and {b} must be equal, or 1")
            merged.append(a)
        result = tuple(merged)
    return result


def elementwise(kinds: Kinds, *slopes: Callable[..., AnyTensor], result: DType | None = None) -> Elementwise[...]:
    """An operation on operands of one dtype, whose result has that dtype unless another is given.

    Each of `slopes` gives one operand's gradient from that of the result, the result itself and the operands.
    """

    def gradient(backend: Any, *values: AnyTensor) -> Gradients:
        return [partial(slope, *values) for slope in slopes]

    def rule(op: AnyOp, first: AnyTensor, *others: AnyTensor) -> Type:
        check_kind(op, first, kinds)
        shape = broadcast_shapes(op.name, first.shape, *[x.shape for x in others]) if others else first.shape
        return Type(shape, first.dtype if result is None else result)

    return Elementwise(rule, kinds, gradient if slopes else constant)
