"""What a backend is: the contract, plus a device that holds tensors."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, final

from numpy.typing import DTypeLike, NDArray

from monotensor.runtime.errors import BackendError, DTypeError, OptionError
from monotensor.tensors.contract import BoolTensorOps, FloatTensorOps, IntTensorOps, ModuleOps
from monotensor.tensors.derived import DERIVED
from monotensor.tensors.dtypes import DType, Float, as_dtype, float64, int64, kind_of
from monotensor.tensors.ops import AnyOp, Op

if TYPE_CHECKING:
    from monotensor.tensors.graph import Graph
    from monotensor.tensors.tensor import AnyTensor


class Backend(FloatTensorOps, IntTensorOps, BoolTensorOps, ModuleOps):
    """Holds tensors on a device and carries out operations on them."""

    name: ClassVar[str]
    device = "cpu"
    is_lazy = False  # whether its tensors have values only once they are computed
    int_dtype = int64
    widest_float: DType = float64  # in which steps that need the most digits are taken

    def __init__(self, float: DTypeLike = "float32") -> None:
        self.float_dtype = as_dtype(float)
        if kind_of(self.float_dtype) is not Float:
            raise DTypeError(f"a backend's float= must be a float type, not {self.float_dtype}")

    @classmethod
    def is_available(cls) -> bool:
        """Whether its packages and its device are here. It never raises."""
        return True

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        """A tensor with these values. The caller gives the array up, so it need not be copied."""

    @abstractmethod
    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        """The tensor's values. The caller does not write to them, so they need not be copied."""

    def peek(self, x: AnyTensor) -> NDArray[Any] | None:
        """The numbers behind a tensor, for a diagnosis. A traced or lazy one has none."""
        return self.to_numpy(x)

    def lift(self, x: AnyTensor) -> AnyTensor:
        """The same values on this backend."""
        if x.backend is self:
            return x
        x = x.backend.hand_over(x)
        return self.from_numpy(x.backend.to_numpy(x))

    def hand_over(self, x: AnyTensor) -> AnyTensor:
        """One of its tensors, ready to be read by another backend. It refuses if more than the values would be lost."""
        return x

    def place(self, x: AnyTensor, **options: Any) -> AnyTensor:
        """`lift`, with the options that `Tensor.to` was given."""
        if options:
            raise OptionError(f"the backend {self.name} takes no {next(iter(options))}=")
        return self.lift(x)

    def accept(self, data: object, copy: bool = False) -> AnyTensor | None:
        """The tensor for an array of the library that this backend stands for. None for anything else."""
        return None

    def duplicate(self, x: AnyTensor) -> AnyTensor:
        """What `copy.deepcopy` gives. It need be a copy only where users write to the backend's own arrays."""
        return x

    def pickled(self, x: AnyTensor) -> tuple[Any, ...]:
        """A function and its arguments that make the tensor again."""
        from monotensor.tensors.functions.creation import tensor

        return tensor, (self.to_numpy(x), None, self)

    def borrow(self, array: NDArray[Any]) -> AnyTensor:
        """A tensor for one call of a compiled function, after which the caller may write to the array again."""
        return self.from_numpy(array.copy())

    def reserve(self, values: list[AnyTensor], shared: Collection[int]) -> list[AnyTensor]:
        """The values of some `State`, as tensors that a compiled function may overwrite; `values` if all will do.

        Others hold those at the places in `shared`. By default no function overwrites anything.
        """
        return values

    def compile(self, graph: Graph, updated: int = 0) -> Callable[[Sequence[AnyTensor]], list[AnyTensor]]:
        """The graph as a function of this backend's tensors, which several threads may call at once.

        The caller has checked their types and sizes. The last `updated` outputs are the new values of the last
        `updated` inputs, which come from `reserve`; if the call fails, those are as they were.
        By default the graph is replayed, one operation at a time.
        """
        from monotensor.tensors.graph import replay
        from monotensor.tensors.selection import use_backend

        def run(inputs: Sequence[AnyTensor]) -> list[AnyTensor]:
            with use_backend(self):
                return replay(graph, *inputs)

        return run

    @property
    def compiles(self) -> bool:
        """Whether `compile` does more than replay, so that constants are worth more than arguments."""
        return type(self).compile is not Backend.compile

    def available_memory(self) -> int:
        """The bytes of memory that are free now."""
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def metadata(self) -> dict[str, Any]:
        """The backend and its device, as JSON data."""
        return {"name": self.name, "device": self.device, "float": self.float_dtype.name}

    def synchronize(self) -> None:
        """Wait for the work that has been asked for. A backend that runs each operation at once has none."""

    def close(self) -> None:
        """Release the device. Closing twice is harmless."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


Spelling: TypeAlias = Callable[..., Any]  # an operation as a function of a backend's own arrays


class Typed(Protocol):
    """A tensor of which only the type may be known."""

    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> DType: ...


@final
@dataclass(frozen=True)
class Tailored:
    """A table entry that does ahead of time whatever needs no values.

    `make(*operands, **attributes)` reads only shapes and dtypes, and gives a function of the arrays alone. For a
    composed operation it may give None, which leaves that case to the definition.
    """

    make: Callable[..., Spelling | None]


class TableBackend(Backend):
    """A backend that spells each primitive as a function of its own arrays, in `table`.

    It may leave out those in `tensors/derived.py`. An entry for a composed operation replaces its definition.
    """

    table: Mapping[str, Spelling | Tailored]
    follows_table: ClassVar[bool]  # whether no method stands between an operation and the table

    def __init_subclass__(cls) -> None:
        members = {name: getattr(cls, name, None) for name in dir(Backend)}
        primitives = [name for name, op in members.items() if isinstance(op, Op) and op.definition is None]
        if "table" in vars(cls) and (missing := [name for name in primitives if name not in {*cls.table, *DERIVED}]):
            raise BackendError(f"{cls.__name__}.table lacks the primitives {', '.join(missing)}; add an entry for each")
        names = [name for name in members if isinstance(getattr(Backend, name, None), Op)]
        cls.follows_table = cls.apply is TableBackend.apply and all(isinstance(members[name], Op) for name in names)

    @abstractmethod
    def wrap(self, native: Any) -> AnyTensor:
        """The tensor for what a function of the table returned."""

    def spelling(self, op: AnyOp, *operands: Typed, **attributes: Any) -> Spelling | None:
        """The table's function for operands of these types, with the attributes bound."""
        entry = self.table.get(op.name)
        if isinstance(entry, Tailored):
            return entry.make(*operands, **attributes)
        return partial(entry, **attributes) if entry and attributes else entry

    def definition(self, op: AnyOp, *operands: Typed, **attributes: Any) -> Callable[..., AnyTensor] | None:
        """The tensor code that stands in where there is no spelling. It takes a backend, and then as `apply` does."""
        return op.definition or DERIVED.get(op.name)

    def call(self, function: Spelling, *natives: Any) -> Any:
        """Call a function of the table, or a chain of them, with whatever settings they need."""
        return function(*natives)

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        function = self.spelling(op, *operands, **attributes)
        if function is not None:
            return self.wrap(self.call(function, *[x.native for x in operands]))
        definition = self.definition(op, *operands, **attributes)
        if definition is None:
            raise BackendError(f"the backend {self.name} cannot do {op}; use backend='ndarray'")
        return definition(self, *operands, **attributes)
