"""`grad` and its kin: derivatives with respect to arguments and to `State`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from monotensor.runtime.errors import DTypeError, OptionError, ShapeError, TraceError
from monotensor.tensors.control import Tensors
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.dtypes import Float, kind_of
from monotensor.tensors.functions.creation import ones_like
from monotensor.tensors.functions.operands import as_tensor
from monotensor.tensors.module import Module
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import same
from monotensor.transforms.autodiff import Autodiff, is_float
from monotensor.transforms.nested import Nested, States, check_functions, in_place_of, list_states
from monotensor.transforms.tape import Cotangents, or_zeros, pull_back

Argnums: TypeAlias = int | Sequence[int] | None


@final
class Variables:
    """What a function is differentiated with respect to: some `State`, some of its arguments, or both."""

    def __init__(self, name: str, states: Any, argnums: Argnums) -> None:
        if argnums is None and all(type(x) is int for x in (isinstance(states, tuple | list) and states) or [states]):
            states, argnums = None, states  # in the place that JAX has for them
        self.name, self._argnums = name, 0 if states is None and argnums is None else argnums
        self._given = states.parameters() if isinstance(states, Module) else states
        self._listed = [] if states is None else list_states(name, self._given)
        self.states = list(dict.fromkeys(self._listed))
        chosen = self._argnums
        self.numbers = [] if chosen is None else list(chosen) if isinstance(chosen, Sequence) else [chosen]
        if not all(isinstance(number, int) for number in self.numbers):
            raise DTypeError(f"{name}'s argnums is an integer or a sequence of them, not {argnums!r}")

    def places(self, args: Sequence[Any]) -> list[int]:
        if not all(-len(args) <= number < len(args) for number in self.numbers):
            raise OptionError(
                f"{self.name} is to differentiate by argument {self._argnums}, but the call has {len(args)} positional "
                "arguments; pass it by position, or give states, such as model.parameters()"
            )
        places = [number % len(args) for number in self.numbers]
        if len(set(places)) < len(places):
            raise OptionError(f"{self.name}'s argnums {self._argnums} names an argument twice")
        if modules := [type(args[at]).__name__ for at in places if isinstance(args[at], Module | State)]:
            raise DTypeError(
                f"a {modules[0]} is differentiated as states, not as an argument: mt.{self.name}(fn, model)"
            )
        return places

    def arrange(self, by_state: Sequence[Any], by_argument: Sequence[Any]) -> Any:
        """One item for each `State` and each argument, in the form in which they were named."""
        arguments = by_argument[0] if isinstance(self._argnums, int) else tuple(by_argument)
        if self._given is None:
            return arguments
        items = list(map(dict(zip(self.states, by_state, strict=True)).get, self._listed))
        if isinstance(self._given, Mapping):
            states: Any = dict(zip(self._given, items, strict=True))
        else:
            states = items[0] if isinstance(self._given, State) else items
        return states if self._argnums is None else (states, arguments)


@final
class Taped:
    """One call of a function, kept so that gradients can be taken back through it."""

    def __init__(
        self, fn: Callable[..., Any], variables: Variables, has_aux: bool, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        name, states, places = variables.name, variables.states, variables.places(args)
        self._variables, self._arguments = variables, Nested("the arguments")
        self.result = Nested("a result and its gradient")
        self.inputs = [state.value for state in states] + self._arguments.flatten([args[at] for at in places])
        for x in (x for x in self.inputs if not is_float(x)):
            raise DTypeError(
                f"{name} differentiates by floats, but one input is {x.dtype} of shape {x.shape}; "
                "convert it (write 2.0 for 2), or leave it out of argnums and states"
            )
        tape = Autodiff(backend_for(self.inputs or args))
        with tape.taping() as self._steps:
            for state, x in zip(states, self.inputs, strict=False):
                tape.watch(x, state)
            watched = self._arguments.rebuild([tape.watch(x) for x in self.inputs[len(states) :]])
            changed = dict(zip(places, watched, strict=True))
            value = fn(*[changed.get(at, x) for at, x in enumerate(args)], **kwargs)
            self.aux: tuple[Any, ...] = ()
            if has_aux:
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise DTypeError(f"with has_aux=True, {name} needs a function that returns a pair (value, aux)")
                value, self.aux = value[0], (value[1],)
            self.outputs = self.result.flatten(value)
            self._slots = tape.slots(self.outputs), tape.inputs
        self.value = self.result.rebuild(self.outputs)
        if states and not places and not tape.read_state:
            raise TraceError(f"the function that {name} was given read no State; compute the loss inside it")
        if tape.read_out and not any(self._slots[0]) and isinstance(value, float | np.generic | np.ndarray):
            raise TraceError(
                f"the function that {name} was given read a tensor's values and returned a {type(value).__name__}, "
                "which has no gradient; compute with tensors, as with mt.sin for math.sin, and return one"
            )

    def pull(self, seeds: Cotangents, last_time: bool = False) -> Tensors:
        """The gradient of each input. The last time, each step's values are let go as soon as they have been used."""
        results, inputs = self._slots
        steps = self._steps if last_time else list(self._steps)
        return or_zeros(pull_back(steps, results, seeds, inputs), self.inputs)

    def arrange(self, by_input: Tensors) -> Any:
        count = len(self._variables.states)
        return self._variables.arrange(by_input[:count], self._arguments.rebuild(by_input[count:]))


def _differentiate(
    name: str, fn: Callable[..., Any], variables: Variables, has_aux: bool, answer: Callable[..., Any]
) -> Callable[..., Any]:
    check_functions(name, fn)

    @in_place_of(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = Taped(fn, variables, has_aux, args, kwargs)
        if len(call.outputs) != 1 or call.value is not call.outputs[0]:
            raise DTypeError(
                f"{name} needs a function that returns one number, not a {type(call.value).__name__}; "
                "to return more, give (value, aux) and pass has_aux=True"
            )
        value = as_tensor(call.value)
        if not same(value.size, 1):
            raise ShapeError(
                f"{name} needs a function that returns one number, not shape {value.shape}; "
                "reduce it with .sum() or .mean(), or use mt.jacobian or mt.vjp"
            )
        if kind_of(value.dtype) is not Float:
            raise DTypeError(f"{name} needs a function that returns a real float, not {value.dtype}")
        return answer(call.arrange(call.pull([ones_like(value)], last_time=True)), value, *call.aux)

    return differentiated


def grad(
    fn: Callable[..., Any],
    states: States | Argnums = None,
    *,
    argnums: Argnums = None,
    return_value: bool = False,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """The function that gives the gradient of `fn`, which returns one float, or with `has_aux` a pair `(float, aux)`.

    With `states` the gradients are a dict with the same keys. Otherwise they are those of the arguments that `argnums`
    names, the first by default. With both they are a pair, `(of the states, of the arguments)`. A call returns `grads`,
    `(grads, value)`, `(grads, aux)` or `(grads, value, aux)`.
    """

    def answer(grads: Any, value: Any, *aux: Any) -> Any:
        return (grads, value, *aux) if return_value else (grads, *aux) if has_aux else grads

    return _differentiate("grad", fn, Variables("grad", states, argnums), has_aux, answer)


def value_and_grad(
    fn: Callable[..., Any], states: States | Argnums = None, *, argnums: Argnums = None, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but a call returns `(value, grads)`, or with `has_aux`, `((value, aux), grads)`."""

    def answer(grads: Any, value: Any, *aux: Any) -> Any:
        return (value, *aux) if has_aux else value, grads

    return _differentiate("value_and_grad", fn, Variables("value_and_grad", states, argnums), has_aux, answer)
