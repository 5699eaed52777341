"""Traces the entry points of a program into one source: weights frozen, and written `State` named."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, TypeAlias

from monotensor.codegen.source import EntryPoint, Source
from monotensor.runtime.errors import DTypeError, OptionError, TraceError
from monotensor.runtime.session import Session
from monotensor.runtime.trees import put_together, take_apart
from monotensor.tensors.annotations import call_checked
from monotensor.tensors.backend import Backend
from monotensor.tensors.functions.operands import as_tensor, is_tensor
from monotensor.tensors.graph import CONSTANT, Graph, Node
from monotensor.tensors.guards import Assumptions, Guard
from monotensor.tensors.module import Module, members
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Condition, Dim, Size, Variable
from monotensor.tensors.tracer import Tracer
from monotensor.transforms.arguments import find_arguments

Training: TypeAlias = bool | Collection[str] | None  # for all entry points, or the names of those in training mode


@dataclass(frozen=True, eq=False)
class _Trace:
    entry: EntryPoint
    tracer: Tracer
    inputs: list[Node]
    results: list[Node]
    updates: dict[State, Node]
    owners: list[tuple[str, object]]  # where its State may be found, by name


@dataclass(frozen=True, eq=False)
class Traced:
    source: Source
    untrained: tuple[str, ...]  # the parameters that still hold what a layer drew at random


def trace(entries: Mapping[str, Sequence[Any]], backend: Backend, training: Training) -> Traced:
    """`entries` maps each name to a function and its specs."""
    modes = _modes(entries, training)
    traces = [_trace_one(name, function, specs, backend, modes[name]) for name, (function, *specs) in entries.items()]
    names = _state_names(traces)
    written = {state: names[state] for each in traces for state in each.updates}
    frozen = {state: frozen_node(state) for state in names if state not in written}
    parts = [_finish(each, written, frozen) for each in traces]
    graph = Graph(*(tuple(node for _, part in parts for node in getattr(part, side)) for side in ("inputs", "outputs")))
    state = {name: state.stored.numpy() for state, name in written.items()}
    untrained = tuple(name for state, name in names.items() if state.untrained)
    for each in traces:
        each.tracer.release()
    return Traced(Source(graph, tuple(entry for entry, _ in parts), state), untrained)


def _modes(entries: Collection[str], training: Training) -> dict[str, bool | None]:
    if not isinstance(training, Collection):
        return dict.fromkeys(entries, training)
    names = [training] if isinstance(training, str) else training
    if isinstance(names, Mapping) or any(name not in entries for name in names):
        raise OptionError(f"training is True, False or a list of entry points from {list(entries)}, not {training!r}")
    return {name: name in names for name in entries}


def frozen_node(state: State) -> Node:
    stored = state.stored
    return Node(CONSTANT, (), {}, stored.shape, stored.dtype, stored.backend.to_numpy(stored))


def _trace_one(
    name: str, function: Callable[..., Any], specs: Sequence[Any], backend: Backend, training: bool | None
) -> _Trace:
    if not callable(function) or isinstance(function, type):
        raise DTypeError(f"specialize needs a function or an instance of a Module, not {function!r}")
    if isinstance(function, Session):
        raise DTypeError("this function is already specialised; pass the function or the module that it was made from")
    body = getattr(function, "forward", function) if isinstance(function, Module) else function
    arguments = find_arguments(body, specs, backend)
    tracer = Tracer(backend, bool(training))
    tracer.assumes_mode = training is None
    inputs = [tracer.input(spec.shape, spec.dtype) for spec in arguments.specs.values()]
    supply = iter(inputs)
    given = {parameter: put_together(tree, supply) for parameter, tree in arguments.parameters.items()}
    named = {parameter: given.pop(parameter) for parameter in arguments.keyword_only & given.keys()}
    leaves: list[tuple[str, Any]] = []
    for _, owner in _owners(function):
        if isinstance(owner, Module):
            tracer.attributes.watch(owner, type(owner).__name__)
    with tracer.attributes.kept(), tracer.active():
        returns = take_apart(call_checked(function, backend, *given.values(), **named), "result", leaves)
        results = [tracer.lift(as_tensor(leaf, tracer)).native for _, leaf in leaves]
        updates = {state: tracer.read(state).native for state in tracer.written}
    check_nothing_escaped(function, tracer)
    entry = EntryPoint(name, arguments.parameters, returns, tuple(arguments.specs), len(results), (), (), (), ())
    owners = [*_owners(function), *[(type(module).__name__, module) for module in tracer.modules.values()]]
    return _Trace(entry, tracer, [x.native for x in inputs], results, updates, owners)


def check_nothing_escaped(function: Any, tracer: Tracer) -> None:
    for variable, value in _owners(function):
        if is_tensor(value) and value.backend is tracer:
            raise TraceError(
                f"the function assigned a traced tensor to {variable}, which a program would not do at each call; "
                "keep it in an mt.State and assign its .value, or return it"
            )


def _owners(function: Any) -> list[tuple[str, object]]:
    """The module that a function is, or is a method of, and then whatever it names."""
    function = getattr(function, "func", function)
    if not (inspect.isfunction(function) or inspect.ismethod(function)):  # such as what `jit` gives
        function = inspect.unwrap(function)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, Module):
        return [("", owner)]
    if not inspect.isfunction(function):
        return []
    code, scope = function.__code__, function.__globals__
    variables = {name: scope[name] for name in _names_in(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that is not assigned yet
            variables[name] = cell.cell_contents
    found = sorted(variables.items())
    models = [value for _, value in found if isinstance(value, Module) and _lends_names(value)]
    return [("", model) for model in models if len(models) == 1] + list(found)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def _lends_names(module: Module) -> bool:
    """A loss has no `State`, and that of an optimiser has names already."""
    return any(state.default_name == State.default_name for state in module.states().values())


def _state_names(traces: Iterable[_Trace]) -> dict[State, str]:
    """A different name for each `State` that was touched: its path in its module, or else its variable."""
    touched = {state: state.default_name for each in traces for state in each.tracer.initial}
    paths = {state: name for state, name in touched.items() if name != State.default_name}
    for prefix, owner in (pair for each in traces for pair in each.owners):
        for path, member in members(owner) if len(paths) < len(touched) else ():
            if isinstance(member, State) and member in touched:
                paths.setdefault(member, ".".join(filter(None, (prefix, path))))
    names: dict[str, State] = {}
    for state, wanted in (touched | paths).items():
        name, repeat = wanted, 1
        while name in names:
            name, repeat = f"{wanted}_{repeat + 1}", repeat + 1
        names[name] = state
    return {state: name for name, state in names.items()}


def settled(graph: Graph, assumptions: Assumptions, frozen: Mapping[Node, Node]) -> tuple[Graph, list[Guard]]:
    """The graph with what the trace learnt about sizes in every node, and `frozen` ones replaced; and its guards."""
    guards, solved = list(assumptions.guards), assumptions.solved
    # An input's size is a number or a name. One that turned out to be a formula keeps its name, and a guard.
    plain: dict[Variable, Size] = {}
    for size, value in solved.items():
        if isinstance(value, int | Dim):
            plain[size] = value
        else:
            guards.append(Guard(Condition(size, "==", value), "the shapes to agree"))
    new = {node: node.resized(plain) for node in graph.inputs} | dict(frozen)
    for node in graph.nodes:
        if node not in new:
            new[node] = replace(node.resized(solved) if solved else node, operands=tuple(new[x] for x in node.operands))
    return Graph(tuple(new[node] for node in graph.inputs), tuple(new[node] for node in graph.outputs)), guards


def _finish(traced: _Trace, written: dict[State, str], frozen: dict[State, Node]) -> tuple[EntryPoint, Graph]:
    """Freeze the `State` that no entry point writes."""
    initial = traced.tracer.initial
    reads = {written[state]: node for state, node in initial.items() if state in written}
    whole = Graph((*traced.inputs, *reads.values()), (*traced.results, *traced.updates.values()))
    constants = {node: frozen[state] for state, node in initial.items() if state in frozen}
    graph, guards = settled(whole, traced.tracer.assumptions, constants)
    sizes = {size.key: size for node in graph.inputs for size in node.shape if isinstance(size, Dim)}
    writes = tuple(written[state] for state in traced.updates)
    entry = replace(traced.entry, sizes=tuple(sizes.values()), guards=tuple(guards), reads=tuple(reads), writes=writes)
    return entry, graph
