"""The parameters of an optimiser, the `State` that goes with them, and groups of them with options of their own."""

from collections import UserDict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, final

from monotensor.optim.checks import check_range
from monotensor.runtime.errors import DTypeError, OptionError
from monotensor.tensors.dispatch import TRANSFORM, Transform
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.functions.creation import tensor
from monotensor.tensors.functions.operands import is_tensor
from monotensor.tensors.module import Module
from monotensor.tensors.state import State
from monotensor.tensors.tensor import AnyTensor


@final
class Follower(State):
    """A `State` that is always on the backend of another."""

    _stored: AnyTensor

    def __init__(self, leader: State, value: Any, dtype: Any = None) -> None:
        self.leader = leader
        super().__init__(tensor(value, dtype, leader.stored.backend))

    @property
    def stored(self) -> AnyTensor:
        here, home = self._stored.backend, self.leader.stored.backend
        if here is not home and TRANSFORM.get() is None and not isinstance(here, Transform):
            self._stored = home.lift(self._stored)
        return self._stored

    @stored.setter
    def stored(self, value: AnyTensor) -> None:
        self._stored = value


@final
class Parameters(UserDict[str, State]):
    """Parameters by name. It is no `dict`, so that they do not count among the optimiser's own `State`."""

    @classmethod
    def checked(cls, given: Mapping[str, State] | Module) -> "Parameters":
        params = given.parameters() if isinstance(given, Module) else given
        if not isinstance(params, Mapping):
            raise DTypeError(
                f"an optimiser needs parameters by name, as model.parameters() gives, not a {type(params).__name__}"
                + "; for options that differ, add groups=[{'params': model.head, 'lr': 0.1}]" * isinstance(params, list)
            )
        if not params:
            raise OptionError("an optimiser needs at least one parameter; are they all frozen?")
        names: dict[State, str] = {}
        for name, param in params.items():
            if not isinstance(param, State) or kind_of(param.stored.dtype) is not Float:
                raise DTypeError(f"an optimiser updates an mt.Param of floats, but {name} is {param!r}")
            if names.setdefault(param, name) != name:
                raise OptionError(f"{names[param]} and {name} are one parameter, which would be updated twice")
        return cls(params)

    def select(self, wanted: object) -> list[str]:
        """The names of those that a pattern, a parameter, a module, or a collection of such stands for."""
        if isinstance(wanted, str | State):
            found = [name for name, param in self.items() if param is wanted or _matches(name, wanted)]
            if not found:
                raise OptionError(f"a group's {wanted!r} is none of the optimiser's parameters: {', '.join(self)}")
            return found
        if isinstance(wanted, Module):
            wanted = wanted.parameters()
        if not isinstance(wanted, Iterable) or is_tensor(wanted):
            raise DTypeError(f"a group's 'params' are patterns of names, parameters or modules, not {wanted!r}")
        return [name for x in (wanted.values() if isinstance(wanted, Mapping) else wanted) for name in self.select(x)]


def _matches(name: str, pattern: object) -> bool:
    return isinstance(pattern, str) and fnmatchcase(name, pattern)


class Rated(Module):
    """What may have a learning rate. It is kept in a `State`, so a new one never compiles anything again."""

    rate: State | None = None

    def _own_rate(self) -> State:
        if self.rate is None:
            raise OptionError("this group follows the optimiser's lr; set that, or make the group with an 'lr'")
        return self.rate

    @property
    def lr(self) -> AnyTensor:
        """The learning rate, before any schedule. It may be assigned a number or a tensor."""
        return self._own_rate().value

    @lr.setter
    def lr(self, value: float | AnyTensor) -> None:
        rate = self._own_rate()
        if not is_tensor(value):
            check_range(lr=value)
        rate.value = tensor(value, rate.stored.dtype)


@final
class Group(Rated):
    """Some parameters, and the options that they have in place of the optimiser's."""

    def __init__(self, names: Iterable[str], rate: State | None, options: Mapping[str, Any]) -> None:
        self.names, self.rate, self.options = frozenset(names), rate, dict(options)
