"""Batching of control-flow nodes. Each rule makes a like node around its batched body."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from monotensor.tensors import control
from monotensor.tensors.batching import Examples
from monotensor.tensors.control import COND, SCAN, WHILE, Tensors
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.functions.creation import arange, zeros
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.graph import Graph, run_body
from monotensor.tensors.ops import Control, Type
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor
from monotensor.transforms.batching import for_each
from monotensor.transforms.custom import CUSTOM, call_rule, rule_of
from monotensor.transforms.dependence import Flags, reached


class _Node:
    """A node's operands for all examples, and which of them and of its results differ from one to the next."""

    def __init__(self, given: list[Examples], types: list[Type], size: Size, mapped: Flags, results: Flags) -> None:
        self.values, self.types, self.size = _laid_out(given, mapped), types, size
        self.mapped, self.results = mapped, results

    def run(self, body: Graph, values: Tensors, mapped: Flags, results: Flags | None = None) -> Tensors:
        given = [Examples(x, flag, self.size) for x, flag in zip(values, mapped, strict=True)]
        return _laid_out(
            for_each(partial(run_body, body), given, self.size), self.results if results is None else results
        )

    def run_where(self, takers: AnyTensor, body: Graph, values: Tensors, mapped: Flags) -> Tensors:
        """Run a body that only some examples should. The others repeat one of those, and so cannot fail anew."""
        first = pad_axis(takers, 0, 0, 1, False).argmax()
        rows = where(takers, arange(self.size, backend=backend_for([takers])), first)
        return self.run(body, [x[rows] if flag else x for x, flag in zip(values, mapped, strict=True)], mapped)


def _laid_out(given: Sequence[Examples], mapped: Flags) -> Tensors:
    return [x.stacked() if flag else x.value for x, flag in zip(given, mapped, strict=True)]


def _turned(values: Tensors, mapped: Flags) -> Tensors:
    return [x.swapaxes(0, 1) if flag else x for x, flag in zip(values, mapped, strict=False)]


def _chosen(takers: AnyTensor, if_true: Tensors, if_false: Tensors) -> Tensors:
    return [where(takers[(..., *[None] * (a.ndim - 1))], a, b) for a, b in zip(if_true, if_false, strict=True)]


def _scan(node: _Node, *, bodies: tuple[Graph], carries: int, xs: int, length: Size, reverse: bool) -> Tensors:
    sequences, fixed = _turned(node.values[carries : carries + xs], node.mapped[carries:]), node.values[carries + xs :]
    results = control.scan(
        lambda given: node.run(bodies[0], given + fixed, node.mapped), node.values[:carries], sequences, length, reverse
    )
    return results[:carries] + _turned(results[carries:], node.results[carries:])


def _cond(node: _Node, *, bodies: tuple[Graph, Graph]) -> Tensors:
    (predicate, *values), mapped = node.values, node.mapped[1:]
    if not node.mapped[0]:
        if_true, if_false = (partial(node.run, body, values, mapped) for body in bodies)
        return control.cond(predicate, lambda _: if_true(), lambda _: if_false())

    def branch(takers: AnyTensor, body: Graph) -> Tensors:
        return control.cond(
            takers.any(),
            lambda _: node.run_where(takers, body, values, mapped),
            lambda _: [zeros((node.size, *shape), dtype, backend_for([takers])) for shape, dtype in node.types],
        )

    return _chosen(predicate, branch(predicate, bodies[0]), branch(~predicate, bodies[1]))


def _while(node: _Node, *, bodies: tuple[Graph], carries: int) -> Tensors:
    """The loop goes on until every example has stopped, and one that has keeps its values."""
    fixed = node.values[carries:]

    def step(values: Tensors) -> Tensors:
        if not node.mapped[0]:
            return node.run(bodies[0], values + fixed, node.mapped)
        return _chosen(values[0], node.run_where(values[0], bodies[0], values + fixed, node.mapped), values)

    return control.while_loop(lambda values: [values[0].any()], step, node.values[:carries])


def _custom(node: _Node, *, bodies: tuple[Graph, Graph], written: int, known: tuple[int, ...]) -> Tensors:
    def run(body: Graph, values: Tensors) -> Tensors:
        if body is bodies[0]:
            return node.run(body, values, node.mapped)
        mapped = any(node.mapped)
        found = node.run(body, values, node.mapped + node.results[written:], [mapped] * len(known))
        # An operand that the examples share gets a gradient from each.
        return [g.sum(0) if mapped and not node.mapped[at] else g for at, g in zip(known, found, strict=True)]

    return call_rule(rule_of(run, bodies=bodies, written=written, known=known), node.values)


_RULES: dict[Control, Callable[..., Tensors]] = {SCAN: _scan, COND: _cond, WHILE: _while, CUSTOM: _custom}


def batched(op: Control, given: list[Examples], types: list[Type], size: Size, **attributes: Any) -> list[Examples]:
    mapped, results = reached(op, [x.mapped for x in given], attributes, lambda node: True)
    values = _RULES[op](_Node(given, types, size, mapped, results), **attributes)
    return [Examples(x, flag, size) for x, flag in zip(values, results, strict=True)]
