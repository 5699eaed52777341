"""The table of operators. Each is a function whose signature says what it takes.

Parameters are the inputs in order, and the attributes by name; what is an attribute in one opset and an input in a
later one is one parameter. An input arrives as a tensor, unless its annotation is one of the types here. A `Literal`
lists the values that are supported. The keyword `outputs` receives the number of the node's outputs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, final, get_args, get_origin, get_type_hints

from numpy.typing import NDArray

from monotensor.io.onnx.values import Known, UnknownValueError, Value, as_tensor, elements, is_constant, numbers
from monotensor.runtime.errors import FormatError
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor

F = TypeVar("F", bound=Callable[..., Any])
Refusal: TypeAlias = Callable[[Sequence[str], Mapping[str, Any]], Sequence[str]]  # of a node's inputs and attributes
MICROSOFT = "com.microsoft"
NEWEST_OPSET = 29  # a later one may give an operator another meaning


@dataclass(frozen=True)
class _Reading:
    """How an input is handed over. If it is `needed` while tracing, `read` gives None where it is not known."""

    read: Callable[[Value], Any]
    needed: bool = False


def _listed(read: Callable[[Value], NDArray[Any] | None], single: bool = False) -> _Reading:
    def listed(value: Value) -> Any:
        array = read(value)
        return None if array is None else array.item() if single else array.reshape(-1).tolist()

    return _Reading(listed, needed=True)


def _literal(value: Value) -> Any:
    single = isinstance(value, Known) and is_constant(value) and value.array.size == 1
    return value.array.item() if isinstance(value, Known) and single else as_tensor(value)


Sizes: TypeAlias = Annotated[Sequence[Size], _listed(elements)]
Count: TypeAlias = Annotated[Size, _listed(elements, single=True)]
Ints: TypeAlias = Annotated[Sequence[int], _listed(numbers)]
Floats: TypeAlias = Annotated[Sequence[float], _listed(numbers)]
Int: TypeAlias = Annotated[int, _listed(numbers, single=True)]
Number: TypeAlias = Annotated[float, _listed(numbers, single=True)]
Array: TypeAlias = Annotated[NDArray[Any], _Reading(numbers, needed=True)]
Operand: TypeAlias = Annotated[AnyTensor | float, _Reading(_literal)]  # a number if it is one constant
Raw: TypeAlias = Annotated[Any, _Reading(lambda value: value)]  # any `Value`, as it is
Setting: TypeAlias = Annotated[Any, _Reading(lambda value: value, needed=True)]  # the same, if it may decide a shape
_TENSOR = _Reading(as_tensor)


def _options(hint: object) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) is Union else (hint,)


@final
@dataclass(frozen=True, eq=False)
class Operator:
    """One meaning of an operator, from the opset `since` until that of the next."""

    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    outputs: int | None  # the most that it gives, if there is a limit
    random: bool
    refuses: Refusal | None

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.domain, self.name, self.since)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.function, include_extras=True)

    @cached_property
    def _inputs(self) -> list[tuple[inspect.Parameter, _Reading]]:
        def reading(name: str) -> _Reading:
            marks = [mark for option in _options(self._hints.get(name)) for mark in getattr(option, "__metadata__", ())]
            return marks[0] if marks else _TENSOR

        return [(p, reading(p.name)) for p in self._parameters.values() if p.kind <= p.VAR_POSITIONAL]

    def _input(self, position: int) -> tuple[inspect.Parameter, _Reading] | None:
        if position < len(self._inputs):
            return self._inputs[position]
        return next((each for each in self._inputs if each[0].kind is each[0].VAR_POSITIONAL), None)

    def needs_known(self, position: int) -> bool:
        """Whether an input decides a shape, or something else that must be known while tracing."""
        found = self._input(position)
        return found is not None and found[1].needed

    def lacks(self, inputs: Sequence[str], attributes: Mapping[str, Any], outputs: Sequence[str]) -> Iterator[str]:
        """Whatever a node asks for that the function does not do."""
        yield from (f"input {at}" for at, name in enumerate(inputs) if name and self._input(at) is None)
        yield from (f"output {at}" for at, name in enumerate(outputs) if name and at >= (self.outputs or at + 1))
        yield from self.refuses(inputs, attributes) if self.refuses else ()
        open_ended = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        for name, value in attributes.items():
            hint = self._hints.get(name)
            if name == "outputs" or (name not in self._parameters and not open_ended):
                yield f"the attribute {name}"
            elif get_origin(hint) is Literal and value not in get_args(hint):
                yield f"{name}={value!r}"

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any], outputs: int) -> list[Value]:
        arguments = []
        for position, value in enumerate(inputs):
            if (found := self._input(position)) is None:
                continue
            parameter, reading = found
            if value is None:
                if parameter.default is parameter.empty and reading.read is as_tensor:
                    raise FormatError(f"its input {parameter.name} is missing")
                arguments.append(None if parameter.default is parameter.empty else parameter.default)
                continue
            arguments.append(reading.read(value))
            if arguments[-1] is None:
                raise UnknownValueError(f"its input {parameter.name} must be known to trace it", [position])
        counted = {"outputs": outputs} if "outputs" in self._parameters else {}
        results = self.function(*arguments, **attributes, **counted)
        return list(results) if isinstance(results, tuple) else [results]


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    *names: str,
    since: int = 1,
    domain: str = "",
    outputs: int | None = 1,
    random: bool = False,
    refuses: Refusal | None = None,
) -> Callable[[F], F]:
    """Declare a function as the meaning of some operators. It returns a tuple if it has several outputs."""

    def declare(function: F) -> F:
        for name in names:
            OPERATORS.setdefault((domain, name), []).append(
                Operator(domain, name, since, function, outputs, random, refuses)
            )
        return function

    return declare


def find(domain: str, name: str, opset: int) -> Operator | None:
    meanings = [each for each in OPERATORS.get((domain, name), ()) if each.since <= opset]
    return max(meanings, key=lambda each: each.since, default=None)
