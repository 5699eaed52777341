"""Routines: code from outside the compiler, such as a user's Numba function, as the operation `invoke`.

A routine maps the last axes of its operands, their *cores*, to those of its results. The axes before them broadcast,
and each place in them is a *row*. Several results lie side by side along one last axis.
"""

from __future__ import annotations

import ast
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from monotensor.runtime.errors import BackendError, OptionError, ShapeError, TraceError
from monotensor.tensors.batching import Examples, Run
from monotensor.tensors.dtypes import DType
from monotensor.tensors.guards import require
from monotensor.tensors.ops import AnyOp, Control, Gradients, Op, Type, broadcast_shapes
from monotensor.tensors.symbolic import Shape, Size, product, same

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

Core: TypeAlias = tuple[str, ...]  # a formula for each axis
# From the gradient of the result, the result and the operands, all as `invoke` has them.
Rule: TypeAlias = Callable[..., Gradients]

_CORES = r"\([^()]*\)(?:,\([^()]*\))*"
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def _value(formula: ast.expr, sizes: Mapping[str, Size]) -> Any:
    match formula:
        case ast.Name(name) if name in sizes:
            return sizes[name]
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
    raise SyntaxError


def size_of(formula: str, sizes: Mapping[str, Size]) -> Size:
    try:
        return sizes[formula] if formula in sizes else _value(ast.parse(formula, mode="eval").body, sizes)
    except SyntaxError:
        raise OptionError(
            f"{formula!r} is no size; write it with whole numbers, + - * // and the inputs' sizes {list(sizes)}"
        ) from None


@final
@dataclass(frozen=True)
class Layout:
    """The cores, as NumPy writes those of a generalised ufunc. A result's sizes may be formulas: (n),(k)->(n-k+1)."""

    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]

    @staticmethod
    def parse(text: str) -> Layout:
        sides = re.fullmatch(f"({_CORES})->({_CORES})", "".join(text.split()))
        cores = [re.findall(r"\((.*?)\)", side) for side in sides.groups()] if sides else [[], []]
        layout = Layout(*[tuple(tuple(filter(None, core.split(","))) for core in side) for side in cores])
        if not sides or not all(re.fullmatch(r"[A-Za-z]\w*|\d+", x, re.ASCII) for core in layout.inputs for x in core):
            raise OptionError(f"{text!r} is no layout; name the last axes of each array, as in '(n,k),(k)->(n)'")
        layout.shapes({name: 64 * 2**at for at, name in enumerate(layout.names)})
        return layout

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(x for core in self.inputs for x in core if not x.isdecimal()))

    def shapes(self, sizes: Mapping[str, Size]) -> list[Shape]:
        """The cores of the results."""
        return [tuple(size_of(formula, sizes) for formula in core) for core in self.outputs]

    def __str__(self) -> str:
        return "->".join(",".join(f"({','.join(core)})" for core in side) for side in (self.inputs, self.outputs))


class Fit(NamedTuple):
    """How some operands fit a layout. One that is `shared` has a single core for all rows."""

    batch: Shape
    sizes: dict[str, Size]
    results: list[Shape]
    shared: tuple[bool, ...]

    @property
    def shape(self) -> Shape:
        return (*self.batch, *(self.results[0] if len(self.results) == 1 else [sum(map(product, self.results))]))

    @property
    def numbers(self) -> list[Size]:
        """The sizes that native code takes."""
        return [*self.sizes.values(), *[size for shape in self.results for size in shape]]


class Form(NamedTuple):
    """All that a routine's code is specialised for."""

    inputs: tuple[DType, ...]
    result: DType
    shared: tuple[bool, ...]


class Routine(ABC):
    """Its native code is `i32 routine(result*, operands*..., i64 first row, stop, named sizes..., results' sizes...)`.

    That gives a status. An operand is row-major, and has a core for every row unless it is shared.
    """

    name: str
    layout: Layout
    parameters: tuple[str, ...]  # what its WGSL calls the inputs, and then the results
    wgsl: str | None = None
    threads: str = "1"  # of its WGSL, for each row
    is_collective = False  # if so it talks to other processes: it runs on the caller's thread, and cannot be saved

    @abstractmethod
    def run(self, form: Form, arrays: Sequence[NDArray[Any]], numbers: Sequence[int]) -> None:
        """Run now, on the arguments that the native code would take."""

    @abstractmethod
    def llvm(self, form: Form) -> str:
        """A module for any 64-bit target that defines `routine`, and needs at most the C library."""

    def fit(self, operands: Sequence[Any]) -> Fit:
        sizes: dict[str, Size] = {}
        for x, core, name in zip(operands, self.layout.inputs, self.parameters, strict=False):
            pairs = zip(x.shape[::-1], core[::-1], strict=False)
            fits = (require(n == (int(f) if f.isdecimal() else sizes.setdefault(f, n)), self.name) for n, f in pairs)
            if len(x.shape) < len(core) or not all(fits):
                shapes = " and ".join(str(x.shape) for x in operands)
                raise ShapeError(f"{self.name} maps {self.layout}, which {name} does not fit, in the shapes {shapes}")
        results = self.layout.shapes(sizes)
        if not all(require(size >= 0, self.name) for shape in results for size in shape):
            raise ShapeError(f"{self.name} maps {self.layout}, and with {sizes} a result's size would be negative")
        batches = [x.shape[: len(x.shape) - len(core)] for x, core in zip(operands, self.layout.inputs, strict=True)]
        ordered = {name: sizes[name] for name in self.layout.names}
        return Fit(broadcast_shapes(self.name, *batches), ordered, results, tuple(same(product(x), 1) for x in batches))

    def spread(self, operands: Sequence[Any], fit: Fit) -> Iterator[Shape]:
        """The shapes that the operands must have: with a core for each row, in those that are not shared."""
        for x, core, shared in zip(operands, self.layout.inputs, fit.shared, strict=True):
            yield x.shape if shared else (*fit.batch, *x.shape[len(x.shape) - len(core) :])

    def __repr__(self) -> str:
        return self.name


def _type(op: AnyOp, *operands: AnyTensor, routine: Routine, dtype: DType, rule: Rule | None) -> Type:
    return Type(routine.fit(operands).shape, dtype)


def on_host(*operands: Any, routine: Routine, dtype: DType, rule: Rule | None) -> Callable[..., NDArray[Any]]:
    """The operation as a function of NumPy arrays that have the operands' types."""
    fit = routine.fit(operands)
    form, shape = Form(tuple(x.dtype for x in operands), dtype, fit.shared), tuple(map(int, fit.shape))
    numbers = list(map(int, [0, product(fit.batch), *fit.numbers]))
    shapes = [tuple(map(int, each)) for each in routine.spread(operands, fit)]

    def run(*given: NDArray[Any]) -> NDArray[Any]:
        arrays = [np.empty(shape, dtype)]
        for x, wanted in zip(given, shapes, strict=True):
            ready = x.shape == wanted and x.flags.c_contiguous and x.flags.aligned
            arrays.append(x if ready else np.broadcast_to(x, wanted).copy())
        if arrays[0].size:
            routine.run(form, arrays, numbers)
        return arrays[0]

    return run


def _definition(backend: Any, *operands: AnyTensor, routine: Routine, dtype: DType, rule: Rule | None) -> Any:
    """In a program it is a node that stays whole. Anywhere else it runs on the host."""
    if not getattr(backend, "records", False):
        if any(getattr(x.native, "requires_grad", False) for x in operands):
            raise BackendError(f"PyTorch's autograd cannot follow {routine}; use mt.grad, or detach its inputs")
        run = on_host(*operands, routine=routine, dtype=dtype, rule=rule)
        return backend.from_numpy(run(*[x.backend.to_numpy(x) for x in operands]))
    fit = routine.fit(operands)
    spread = [x.broadcast_to(shape) for x, shape in zip(operands, routine.spread(operands, fit), strict=True)]
    attributes = {"routine": routine, "dtype": dtype, "bodies": (), "count": len(spread)}
    return backend.control(CALL, spread, [Type(fit.shape, dtype)], **attributes)[0]


def _gradient(backend: Any, *values: AnyTensor, routine: Routine, dtype: DType, rule: Rule | None) -> Gradients:
    if rule is None:
        raise TraceError(f"{routine} has no gradient; give it one with mt.kernel(gradient=), or use mt.stop_gradient")
    return rule(*values)


def _batching(backend: Any, run: Run, *operands: Examples, routine: Routine, **attributes: Any) -> AnyTensor:
    pairs = [(x, len(core)) for x, core in zip(operands, routine.layout.inputs, strict=True)]
    leading = max(len(x.shape) - rank for x, rank in pairs)
    return run(*[x.aligned(leading + rank) for x, rank in pairs], routine=routine, **attributes)


def _replay(_: object, operands: list[AnyTensor], *, routine: Routine, dtype: DType, **__: Any) -> list[AnyTensor]:
    from monotensor.tensors.dispatch import run  # which imports the contract, and so this

    return [run(INVOKE, *operands, routine=routine, dtype=dtype, rule=None)]


INVOKE: AnyOp = Op(_type, _definition, gradient=_gradient, batching=_batching)
CALL = Control(_replay, lambda count, **_: count).named("call")
