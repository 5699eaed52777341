"""The tracer: a backend that records operations as graph nodes instead of carrying them out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from numpy.typing import NDArray

from monotensor.runtime.errors import TraceError
from monotensor.tensors.annotations import call_checked
from monotensor.tensors.attributes import Attributes
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, Transform, setting
from monotensor.tensors.dtypes import DType
from monotensor.tensors.graph import CONSTANT, INPUT, PROJECT, Node
from monotensor.tensors.guards import Assumptions
from monotensor.tensors.module import Module
from monotensor.tensors.numbers import plain
from monotensor.tensors.ops import AnyOp, Control, Type
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import KNOWLEDGE, Shape, Symbolic, variables
from monotensor.tensors.tensor import AnyTensor, Tensor

T = TypeVar("T")

_DEEPEST_SIZE = 64  # divisions, minima and maxima inside one another: the code that follows a formula recurses
_LONGEST_SIZE = 100_000  # characters of a formula's key, which can double at each operation


def _identity(value: Any) -> Any:
    """A hashable stand-in for an attribute that tells 0.0 from -0.0, and never compares symbolic sizes."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return value.key if isinstance(value, Symbolic) else repr(value) if isinstance(value, float) else value


def identity(node: Node) -> object:
    """Equal for nodes that have the same value."""
    attributes = tuple([(name, _identity(value)) for name, value in sorted(node.attributes.items())])
    return node if node.op is INPUT else (node.op, node.operands, attributes, id(node.data))


class Tracer(Transform):
    """Records a function for `base`. An operation that repeats an earlier one gives the same node.

    The tracer of a control-flow body has an `outer` transform, whose tensors and `State` become inputs of the body.
    """

    name = "tracer"

    def __init__(self, base: Backend, training: bool | None = None, outer: Transform | None = None) -> None:
        super().__init__(base, outer)
        self.records, self._training = True, training
        around = next((each for each in outer.stack() if isinstance(each, Tracer)), None) if outer else None
        self.assumptions: Assumptions = around.assumptions if around else Assumptions()
        self.captured: dict[object, tuple[AnyTensor, AnyTensor]] = {}  # each outer tensor, and the input for it
        self.initial: dict[State, Node] = {}  # the input that stands for each outside State that was touched
        self.written: dict[State, None] = {}  # the outside States that were written, in order
        self.modules: dict[int, Module] = around.modules if around else {}
        self.attributes: Attributes = around.attributes if around else Attributes()
        self._values: dict[State, AnyTensor] = {}
        self._nodes: dict[object, Node] = {}

    @property
    def training(self) -> bool | None:
        return super().training if self._training is None else self._training

    @contextmanager
    def active(self) -> Iterator[None]:
        with setting(TRANSFORM, self), setting(KNOWLEDGE, self.assumptions):
            yield

    def release(self) -> None:
        """Let go of what was recorded. A tracer refers to itself, so it would hold the weights until a collection."""
        for held in vars(self).values():
            if isinstance(held, dict):
                held.clear()
        self.attributes = Attributes()

    def tensor(self, node: Node) -> AnyTensor:
        return Tensor(node, self, node.shape, node.dtype)

    def input(self, shape: Shape, dtype: DType) -> AnyTensor:
        return self.tensor(Node(INPUT, (), {}, shape, dtype))

    def record(self, node: Node) -> AnyTensor:
        """The tensor for a node, or for an equal one that was recorded before."""
        return self.tensor(self._nodes.setdefault(identity(node), node))

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        if TRANSFORM.get() is not self:  # as `x.backend`, for a tensor from outside the innermost transform
            return self._innermost().apply(op, *operands, **attributes)
        attributes = {name: plain(value) for name, value in attributes.items()}
        shape, dtype = op.infer(*operands, **attributes)
        if any(isinstance(n, Symbolic) and (n.depth > _DEEPEST_SIZE or len(n.key) > _LONGEST_SIZE) for n in shape):
            raise TraceError(
                f"{op} gives a size whose formula in {', '.join(sorted(map(str, variables(*shape))))} has grown too "
                "long; fix that size in its Spec, or bound it with mt.Dim(min=...), which simplifies slices"
            )
        return self.record(Node(op, tuple(self.lift(x).native for x in operands), attributes, shape, dtype))

    def lift(self, x: AnyTensor) -> AnyTensor:
        if x.backend is self or self.outer is None or not isinstance(x.backend, Transform):
            return super().lift(x)
        x = self.outer.lift(x)
        if x.native not in self.captured:
            self.captured[x.native] = x, self.input(x.shape, x.dtype)
        return self.captured[x.native][1]

    def control(self, op: Control, operands: list[AnyTensor], types: list[Type], **attributes: Any) -> list[AnyTensor]:
        node = self.apply(op, *operands, **attributes)
        return [self.apply(PROJECT, node, index=index, **each._asdict()) for index, each in enumerate(types)]

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        return self.record(Node(CONSTANT, (), {}, array.shape, array.dtype, array))

    def to_numpy(self, x: AnyTensor) -> NoReturn:
        self._innermost()
        raise TraceError(
            f"the values of {x} are known only at run time, so Python cannot read them or branch on them; "
            "use mt.where, mt.cond or mt.while_loop, or return the tensor"
        )

    def _innermost(self) -> Transform:
        active = TRANSFORM.get()
        return active if active is not None and self in active.stack() else self._escaped()

    def _escaped(self) -> NoReturn:
        raise TraceError(
            "a traced tensor was used outside the function that was being traced; return it, or keep it in a State"
        )

    def adopt(self, state: State, value: AnyTensor) -> None:
        self._values[state] = self.lift(value)

    def read(self, state: State) -> AnyTensor:
        if state not in self._values:
            stored = self.outer.read(state) if self.outer else state.stored
            if self.outer is None and isinstance(stored.backend, Transform):
                self._escaped()
            self._values[state] = self.input(stored.shape, stored.dtype)
            self.initial[state] = self._values[state].native
        return self._values[state]

    def write(self, state: State, value: AnyTensor) -> None:
        self.read(state)
        self._values[state] = self.lift(value)
        if state in self.initial:
            self.written[state] = None

    def call_module(self, module: Module, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        self.modules.setdefault(id(module), module)
        self.attributes.watch(module, type(module).__name__)
        return call_checked(forward, self.base, *args, **kwargs)
