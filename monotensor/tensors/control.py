"""Control flow on flat lists of tensors: as Python loops when eager, and as nodes with subgraphs when traced.

Each node's operands are its bodies' inputs in order, so captured values and `State` are explicit:

    scan(*carries, *xs, *captured)       bodies = (step,): those, with one slice of each xs -> *carries, *ys
    cond(predicate, *captured)           bodies = (if true, if false): captured -> results
    while_loop(*carries, *captured)      bodies = (step,): those -> carries. It runs while the first carry is true
    parts(*cut, *captured)               bodies = (part,): some rows of each of `cut`, captured -> their results

The node itself has no value. `project(node, index=i)` is its result number i.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.dispatch import TRANSFORM, Transform, backend_for, is_known
from monotensor.tensors.dtypes import bool_
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.graph import Graph, Node
from monotensor.tensors.guards import require
from monotensor.tensors.ops import Control, Type
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor
from monotensor.tensors.tracer import Tracer

Tensors: TypeAlias = list[AnyTensor]
Body: TypeAlias = Callable[[Tensors], Tensors]


def check_alike(what: str, before: Sequence[AnyTensor], after: Sequence[AnyTensor]) -> None:
    for a, b in zip(before, after, strict=True):
        if a.dtype != b.dtype:
            raise DTypeError(f"{what} must have one dtype, not {a.dtype} and {b.dtype}; convert with .astype()")
        if a.ndim != b.ndim or not all(require(m == n, what) for m, n in zip(a.shape, b.shape, strict=True)):
            raise ShapeError(f"{what} must have one shape, not {a.shape} and {b.shape}")


@dataclass(frozen=True, eq=False)
class TracedBody:
    """A body that has been traced on its own."""

    tracer: Tracer
    arguments: list[Node]
    results: Tensors

    @staticmethod
    def of(outer: Transform, body: Body, types: Sequence[Type]) -> "TracedBody":
        tracer = Tracer(outer.base, outer=outer)
        arguments = [tracer.input(*each) for each in types]
        with tracer.active():
            return TracedBody(tracer, [x.native for x in arguments], [tracer.lift(x) for x in body(arguments)])


class Closure:
    """What some bodies take from outside. The `State` that any of them writes is threaded through all."""

    def __init__(self, outer: Transform, *bodies: TracedBody) -> None:
        self.outer, tracers = outer, [body.tracer for body in bodies]
        self.written: list[State] = list({state: None for tracer in tracers for state in tracer.written})
        self.read = list({state: None for tracer in tracers for state in tracer.initial if state not in self.written})
        self.captured = list({key: x for tracer in tracers for key, (x, _) in tracer.captured.items()}.values())
        self.changing = [outer.read(state) for state in self.written]
        self.fixed = [*map(outer.read, self.read), *self.captured]

    def graph(self, body: TracedBody, carries: int) -> Graph:
        """The body, with the written `State` as further carries, and whatever else it needs as its last inputs."""
        tracer = body.tracer
        with tracer.active():
            final = [tracer.read(state).native for state in (*self.written, *self.read)][: len(self.written)]
            captured = [tracer.lift(x).native for x in self.captured]
        changing, fixed = ([tracer.initial[state] for state in states] for states in (self.written, self.read))
        given, results = body.arguments, [x.native for x in body.results]
        inputs = (*given[:carries], *changing, *given[carries:], *fixed, *captured)
        return Graph(inputs, (*results[:carries], *final, *results[carries:]))

    def record(self, op: Control, operands: Tensors, types: list[Type], carries: int, /, **attributes: Any) -> Tensors:
        """Add the node. Its results after the first `carries` start with the new values of the written `State`."""
        types = [*types[:carries], *map(type_of, self.changing), *types[carries:]]
        results = self.outer.control(op, [*operands, *self.fixed], types, **attributes)
        for state, value in zip(self.written, results[carries:], strict=False):
            self.outer.write(state, value)
        return results[:carries] + results[carries + len(self.written) :]


def type_of(x: AnyTensor) -> Type:
    return Type(x.shape, x.dtype)


def _staging(*predicate: AnyTensor) -> Transform | None:
    """The transform to hand a node to, unless Python's own control flow will do."""
    transform = TRANSFORM.get()
    return transform if transform is not None and (transform.records or not all(map(is_known, predicate))) else None


def scan(step: Body, carries: Tensors, xs: Tensors, length: Size, reverse: bool) -> Tensors:
    """`step` maps the carries and one slice of each of `xs` to new carries and ys. Gives carries and stacked ys."""
    count, outer = len(carries), _staging()
    types = [*map(type_of, carries), *[Type(x.shape[1:], x.dtype) for x in xs]]
    if outer is not None:
        body = TracedBody.of(outer, step, types)
        check_alike("scan's carry", carries, body.results[:count])
        closure = Closure(outer, body)
        types = types[:count] + [Type((length, *y.shape), y.dtype) for y in body.results[count:]]
        counts = {"carries": count + len(closure.written), "xs": len(xs), "length": length, "reverse": reverse}
        operands = [*carries, *closure.changing, *xs]
        return closure.record(SCAN, operands, types, count, bodies=(closure.graph(body, count),), **counts)
    if int(length) == 0:  # the ys have no elements, but only the step knows their shapes
        backend = backend_for([*carries, *xs])
        results = TracedBody.of(TRANSFORM.get() or Tracer(backend), step, types).results
        check_alike("scan's carry", carries, results[:count])
        return carries + [backend.full(shape=(0, *y.shape), value=0, dtype=y.dtype) for y in results[count:]]
    rows: list[Tensors] = []
    for at in range(int(length))[:: -1 if reverse else 1]:
        results = step(carries + [x[at] for x in xs])
        check_alike("scan's carry", carries, results[:count])
        carries = results[:count]
        rows.append(results[count:])
    return carries + [stack(column[:: -1 if reverse else 1]) for column in zip(*rows, strict=True)]


def cond(predicate: AnyTensor, if_true: Body, if_false: Body) -> Tensors:
    """The branches take no arguments; they close over what they need."""
    if (outer := _staging(predicate)) is None:
        return if_true([]) if predicate else if_false([])
    branches = [TracedBody.of(outer, branch, []) for branch in (if_true, if_false)]
    check_alike("the results of cond's branches", branches[0].results, branches[1].results)
    closure = Closure(outer, *branches)
    bodies = tuple(closure.graph(branch, 0) for branch in branches)
    return closure.record(
        COND, [predicate, *closure.changing], list(map(type_of, branches[0].results)), 0, bodies=bodies
    )


def while_loop(test: Body, step: Body, carries: Tensors) -> Tensors:
    # A test may write `State` too, and runs once more than the step. So it runs before the loop and ends each step,
    # and its answer is the first carry.
    types = [Type((), bool_), *map(type_of, carries)]

    def step_and_test(values: Tensors) -> Tensors:
        results = step(values[1:])
        check_alike("while_loop's value", carries, results)
        return test(results) + results

    first = test(carries)
    while (outer := _staging(*first)) is None:
        if not first[0]:
            return carries
        going, *carries = step_and_test(first + carries)
        first = [going]
    body = TracedBody.of(outer, step_and_test, types)
    closure, count = Closure(outer, body), len(types)
    attributes = {"bodies": (closure.graph(body, count),), "carries": count + len(closure.written)}
    return closure.record(WHILE, [*first, *carries, *closure.changing], types, count, **attributes)[1:]


Run: TypeAlias = Callable[[Graph, Tensors], Tensors]


def _replay_scan(run: Run, given: Tensors, *, bodies: tuple[Graph], carries: int, xs: int, **order: Any) -> Tensors:
    fixed = given[carries + xs :]
    return scan(lambda values: run(bodies[0], values + fixed), given[:carries], given[carries : carries + xs], **order)


def _replay_cond(run: Run, given: Tensors, *, bodies: tuple[Graph, Graph]) -> Tensors:
    return cond(given[0], lambda _: run(bodies[0], given[1:]), lambda _: run(bodies[1], given[1:]))


def _replay_while(run: Run, given: Tensors, *, bodies: tuple[Graph], carries: int) -> Tensors:
    return while_loop(
        lambda values: values[:1], lambda values: run(bodies[0], values + given[carries:]), given[:carries]
    )


def _replay_parts(run: Run, given: Tensors, *, bodies: tuple[Graph], cut: int, parts: Size) -> Tensors:
    xs = [x.reshape(parts, *part.shape) for x, part in zip(given[:cut], bodies[0].inputs, strict=False)]
    return [y.flatten(0, 1) for y in scan(lambda values: run(bodies[0], values + given[cut:]), [], xs, parts, False)]


SCAN = Control(_replay_scan, lambda carries, xs, **_: carries + xs).named("scan")
COND = Control(_replay_cond, lambda **_: 1).named("cond")
WHILE = Control(_replay_while, lambda carries, **_: carries).named("while_loop")
PARTS = Control(_replay_parts, lambda cut, **_: cut).named("parts")  # which only the compiler makes
