"""`State`: the one way that anything changes."""

from typing import Any

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.claims import CLAIMS, wait_for
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.functions.creation import tensor
from monotensor.tensors.functions.operands import SCALARS, is_tensor, promoted
from monotensor.tensors.guards import require
from monotensor.tensors.tensor import AnyTensor


class State:
    """A cell that holds a tensor, and keeps its shape and dtype. One that is not persistent is never saved."""

    default_name = "state"  # in a program, if no module or variable gives it one. A subclass's own always holds
    frozen = False  # a `Param` that is frozen is left out of `parameters()`, and optimisers leave it alone

    def __init__(self, value: Any, persistent: bool = True) -> None:
        self.stored = tensor(value)  # what it holds outside any transform
        self.persistent = persistent
        self.untrained = False  # true while it holds what a layer drew at random
        if (transform := TRANSFORM.get()) is not None:
            transform.adopt(self, self.stored)

    @property
    def value(self) -> AnyTensor:
        """The tensor that it holds, which an assignment replaces."""
        transform = TRANSFORM.get()
        if transform is not None:
            return transform.read(self)
        value = self.stored  # which, now that it is held here, no call will start to overwrite
        return wait_for(lambda: self.stored, self) if CLAIMS else value

    @value.setter
    def value(self, value: Any) -> None:
        old = self.value
        if isinstance(value, SCALARS):
            value = promoted((old, value))[1]
        new = value if is_tensor(value) else tensor(value, None if hasattr(value, "dtype") else old.dtype, old.backend)
        if new.dtype != old.dtype:
            raise DTypeError(f"this State holds {old.dtype}, not {new.dtype}; convert with .astype('{old.dtype}')")
        fits = (require(a == b, "a State") for a, b in zip(new.shape, old.shape, strict=True))
        if new.ndim != old.ndim or not all(fits):
            raise ShapeError(f"this State keeps its shape {old.shape}, and cannot take {new.shape}")
        if (transform := TRANSFORM.get()) is not None:
            transform.write(self, new)
        else:
            self.stored, self.untrained = old.backend.lift(new), False

    def meets(self, x: AnyTensor) -> AnyTensor:
        """An input that a layer is about to multiply by this weight. A quantised one rounds it."""
        return x

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.stored.shape}, dtype={self.stored.dtype})"


class Param(State):
    """A trainable `State`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
