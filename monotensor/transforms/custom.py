"""`custom_vjp`: a function with a gradient rule of the user's.

Right under differentiation the rule is plain Python. Under `vmap` or in a body of control flow it becomes a node,

    custom_vjp(*written State, *arguments, *captured)    bodies = (those -> *written State, *results,
                                                                   those, *gradients of results -> of the arguments)

which no program holds, since differentiation replays every graph that it is handed.
"""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import update_wrapper
from inspect import Signature, signature
from itertools import takewhile
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, final

from monotensor.runtime.errors import DTypeError, OptionError, TraceError
from monotensor.tensors.control import Closure, Run, Tensors, TracedBody, type_of
from monotensor.tensors.dispatch import TRANSFORM, Transform, setting
from monotensor.tensors.functions.creation import zeros_like
from monotensor.tensors.graph import Graph
from monotensor.tensors.ops import Control
from monotensor.tensors.tracer import Tracer
from monotensor.transforms.autodiff import Autodiff
from monotensor.transforms.nested import Nested, check_functions
from monotensor.transforms.tape import Cotangents, or_zeros

P = ParamSpec("P")
R = TypeVar("R")

# The operands to the results and their way back. That gives None for an operand which the rule does not know of.
Rule: TypeAlias = Callable[[Tensors], tuple[Tensors, Callable[[Tensors], Cotangents]]]

# How many rules are being traced, one inside another. A forward rule often calls its own function, and the rule of that
# call matters only to a derivative of one order more.
_DEPTH: ContextVar[int] = ContextVar("depth", default=0)


def _not_an_argument() -> TraceError:
    return TraceError(
        "a custom_vjp function depends on a differentiated value that is not among its differentiable arguments, so "
        "its rule has no gradient for it; pass the value as an argument, or use mt.stop_gradient"
    )


def _taped(tape: Autodiff, inner: Sequence[Transform], rule: Rule, operands: Tensors) -> Tensors:
    values, way_back = rule(tape.values(operands))
    if any(x.backend in (tape, *inner) for x in values):
        raise _not_an_argument()
    tracked = [slot is not None for slot in tape.slots(operands)]

    def backward(arrived: Cotangents) -> Cotangents:
        gradients = way_back(or_zeros(arrived, values))
        if any(wanted and g is None for wanted, g in zip(tracked, gradients, strict=True)):
            raise _not_an_argument()
        return gradients

    def redo(again: Tensors) -> Tensors:
        return call_rule(lambda _: (values, way_back), again)

    return tape.note("custom_vjp", operands, tape.values(values), backward, redo)


def _staged(outer: Transform, rule: Rule, operands: Tensors) -> Tensors:
    seeds: Tensors = []
    known: list[int] = []

    def both_ways(arguments: Tensors) -> Tensors:
        tracer = TRANSFORM.get()
        assert isinstance(tracer, Tracer)
        results, way_back = rule(arguments)
        before = {state: tracer.read(state).native for state in tracer.written}
        seeds.extend(tracer.input(x.shape, x.dtype) for x in results)
        gradients = way_back(seeds)
        if any(before.get(state) is not tracer.read(state).native for state in tracer.written):
            raise TraceError("under vmap or in control flow, a backward rule can neither write State nor draw")
        known.extend(at for at, g in enumerate(gradients) if g is not None)
        return results + [g for g in gradients if g is not None]

    with setting(_DEPTH, _DEPTH.get() + 1):
        body = TracedBody.of(outer, both_ways, list(map(type_of, operands)))
    closure = Closure(outer, body)
    graph, written = closure.graph(body, 0), len(closure.written)
    forward = Graph(graph.inputs, graph.outputs[: written + len(seeds)])
    backward = Graph((*graph.inputs, *[x.native for x in seeds]), graph.outputs[written + len(seeds) :])
    attributes = {"bodies": (forward, backward), "written": written, "known": tuple(written + at for at in known)}
    return closure.record(CUSTOM, [*closure.changing, *operands], list(map(type_of, seeds)), 0, **attributes)


def call_rule(rule: Rule, operands: Tensors, plain: Callable[[], Tensors] | None = None) -> Tensors:
    """Hand a rule to the innermost transform that it concerns. If there is none, `plain` gives the results."""
    top = TRANSFORM.get()
    stack = list(top.stack()) if top else []
    idle = list(takewhile(lambda each: isinstance(each, Autodiff) and not any(each.slots(operands)), stack))
    rest = stack[len(idle) :]
    if rest and isinstance(rest[0], Autodiff):
        return _taped(rest[0], idle, rule, operands)
    if top and sum(isinstance(each, Autodiff) for each in rest) > _DEPTH.get():
        return _staged(top, rule, operands)
    return plain() if plain else rule(operands)[0]


def rule_of(run: Run, *, bodies: tuple[Graph, Graph], written: int, known: tuple[int, ...]) -> Rule:
    def rule(operands: Tensors) -> tuple[Tensors, Callable[[Tensors], Cotangents]]:
        def way_back(seeds: Tensors) -> Cotangents:
            gradients = dict(zip(known, run(bodies[1], operands + seeds[written:]), strict=True))
            return [gradients.get(at) for at in range(len(operands))]

        return run(bodies[0], operands), way_back

    return rule


def _replay(run: Run, operands: Tensors, **attributes: Any) -> Tensors:
    return call_rule(rule_of(run, **attributes), operands)


CUSTOM = Control(_replay, lambda **_: 0).named("custom_vjp")


@final
class custom_vjp(Generic[P, R]):
    """A function whose gradient is given by `defvjp`, not worked out from its body.

    The arguments that `nondiff_argnums` names may be anything; the others are tensors, or nested ones.
    """

    def __init__(self, fn: Callable[P, R], nondiff_argnums: Sequence[int] = ()) -> None:
        check_functions("custom_vjp", fn)
        if not isinstance(nondiff_argnums, Collection) or not all(isinstance(at, int) for at in nondiff_argnums):
            raise DTypeError(f"nondiff_argnums is a tuple of positions, such as (1,), not {nondiff_argnums!r}")
        update_wrapper(self, fn, updated=())
        del vars(self)["__wrapped__"]  # since it is more than that: `jit` must see its rules too
        self._fn: Callable[..., Any] = fn
        self._name, self._fixed = getattr(fn, "__name__", "the function"), sorted(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    @property
    def __signature__(self) -> Signature:
        return signature(self._fn)

    def defvjp(self, fwd: Callable[..., tuple[R, Any]], bwd: Callable[..., Sequence[Any]]) -> None:
        """`fwd(*args)` gives `(result, residuals)`. `bwd(*nondiff_args, residuals, g)` gives a tuple of gradients.

        The tuple has one for each argument that is not in `nondiff_argnums`, where None stands for zeros.
        """
        check_functions("defvjp", fwd, bwd)
        self._rules = fwd, bwd

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if TRANSFORM.get() is None:
            return self._fn(*args, **kwargs)  # type: ignore[no-any-return]
        call = self.__signature__.bind(*args, **kwargs)
        call.apply_defaults()
        if not all(0 <= at < len(call.args) for at in self._fixed):
            raise OptionError(
                f"nondiff_argnums names {self._fixed}, but {self._name} has {len(call.args)} positional arguments, "
                "which count from 0"
            )
        places = [at for at in range(len(call.args)) if at not in self._fixed]
        arguments, result = Nested("the arguments"), Nested(f"the results of {self._name} and of its fwd")

        def rule(operands: Tensors) -> tuple[Tensors, Callable[[Tensors], Cotangents]]:
            if self._rules is None:
                raise TraceError(f"{self._name} has no gradient rule yet; call {self._name}.defvjp(fwd, bwd)")
            (fwd, bwd), own = self._rules, arguments.rebuild(operands)
            changed = dict(zip(places, own, strict=True))
            pair = fwd(*[changed.get(at, x) for at, x in enumerate(call.args)], **call.kwargs)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise DTypeError(f"the fwd of {self._name} must return a pair (result, residuals)")
            fixed = [call.args[at] for at in self._fixed]
            return result.flatten(pair[0]), lambda g: self._checked(bwd(*fixed, pair[1], result.rebuild(g)), own)

        operands = arguments.flatten([call.args[at] for at in places])
        leaves = call_rule(rule, operands, lambda: result.flatten(self._fn(*args, **kwargs)))
        return result.rebuild(leaves)  # type: ignore[no-any-return]

    def _checked(self, gradients: Any, arguments: list[Any]) -> Cotangents:
        if not isinstance(gradients, tuple | list) or len(gradients) != len(arguments):
            raise DTypeError(
                f"the bwd of {self._name} must return a tuple of {len(arguments)} gradients, one for each argument"
            )
        found: Cotangents = []
        for gradient, argument in zip(gradients, arguments, strict=True):
            nested = Nested(f"an argument of {self._name} and its gradient")
            leaves = nested.flatten(argument)
            found += map(zeros_like, leaves) if gradient is None else nested.flatten_like(gradient, leaves)
        return found
