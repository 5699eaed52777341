"""Gradients of control-flow nodes. Each rule runs its body again on the way back, and differentiates that."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, TypeAlias, TypeVar

from monotensor.runtime.errors import TraceError
from monotensor.tensors import control
from monotensor.tensors.backend import Backend
from monotensor.tensors.control import COND, SCAN, WHILE, Tensors
from monotensor.tensors.dtypes import INEXACT, kind_of
from monotensor.tensors.functions.creation import zeros_like
from monotensor.tensors.graph import INPUT, Graph, Node, run_body
from monotensor.tensors.ops import Control, Gradients, constant
from monotensor.tensors.symbolic import Size, at_most, product
from monotensor.transforms.autodiff import Autodiff, linearised
from monotensor.transforms.custom import CUSTOM
from monotensor.transforms.dependence import Flags, reached, union
from monotensor.transforms.tape import Cotangents, or_zeros

T = TypeVar("T")
_WayBack: TypeAlias = Callable[[Cotangents, Flags], Gradients]  # it is told which operands want a gradient
_KEPT = 3  # times the size of its carries, that a step of a scan may keep for the way back besides them


def _carries_gradient(node: Node) -> bool:
    return kind_of(node.dtype) in INEXACT and node.op.gradient is not constant


def _spread(items: Iterable[T], flags: Sequence[bool]) -> list[T | None]:
    """The items at the places that are flagged."""
    supply = iter(items)
    return [next(supply) if flag else None for flag in flags]


def _body_gradients(body: Graph, values: Tensors, wanted: Flags, seeds: Cotangents) -> Tensors:
    return or_zeros(linearised(partial(run_body, body), values, wanted)[1](seeds), compress(values, wanted))


def _worth_keeping(body: Graph, carries: int) -> list[Node]:
    """The products of a step, with any bias, that are not much larger than its carries: a recurrent layer's gates."""
    room, found = _KEPT * sum(product(x.shape) for x in body.inputs[:carries]), []
    for node in (x for x in body.nodes if x.op is Backend.matmul):
        users = body.users[node]
        node = users[0] if len(users) == 1 and users[0].op is Backend.add else node
        if at_most(product(node.shape), room) and _carries_gradient(node) and node not in found:
            room -= product(node.shape)
            found.append(node)
    return found


def _told(body: Graph, known: Sequence[Node]) -> Graph:
    """The body with the values of some nodes as further inputs. Gradients still go back through those nodes."""
    given, new = {node: Node(INPUT, (), {}, node.shape, node.dtype) for node in known}, dict[Node, Node]()
    for node in body.nodes:
        new[node] = replace(node, operands=tuple(new[x] for x in node.operands)) if node.operands else node
        if node in given:
            new[node] = Node(Backend.recall, (given[node], new[node]), {}, node.shape, node.dtype)
    return Graph((*body.inputs, *given.values()), tuple(new[x] for x in body.outputs))


def _scan(
    values: Tensors, *, bodies: tuple[Graph], carries: int, xs: int, length: Size, reverse: bool
) -> tuple[Tensors, _WayBack]:
    """The way forward keeps the carries that each step starts from. The way back is a scan in the other direction."""
    (body,), first_fixed = bodies, carries + xs
    sequences, fixed = values[carries:first_fixed], values[first_fixed:]
    products = _worth_keeping(body, carries)
    telling, told = replace(body, outputs=(*body.outputs, *products)), _told(body, products)
    kept = control.scan(
        lambda given: run_body(telling, given + fixed) + given[:carries], values[:carries], sequences, length, reverse
    )
    results, known, history = (
        kept[: len(body.outputs)],
        kept[len(body.outputs) : len(telling.outputs)],
        kept[len(telling.outputs) :],
    )

    def backward(arrived: Cotangents, wanted: Flags) -> Gradients:
        last = list(compress(or_zeros(arrived[:carries], values[:carries]), wanted))
        totals = [zeros_like(x) for x in compress(fixed, wanted[first_fixed:])]
        seeded, count = [g is not None for g in arrived[carries:]], len(last) + len(totals)

        def step(given: Tensors) -> Tensors:
            seeds = _spread(given, wanted[:carries]) + _spread(given[count + first_fixed :], seeded)
            inputs = given[count : count + first_fixed] + fixed + given[len(given) - len(known) :]
            found = _body_gradients(told, inputs, [*wanted, *[False] * len(known)], seeds)
            parts = found[len(found) - len(totals) :]
            sums = [total + part for total, part in zip(given[len(last) : count], parts, strict=True)]
            return found[: len(last)] + sums + found[len(last) : len(found) - len(totals)]

        rows = [*history, *sequences, *[g for g in arrived[carries:] if g is not None], *known]
        found = control.scan(step, last + totals, rows, length, not reverse)
        return _spread(found[: len(last)] + found[count:] + found[len(last) : count], wanted)

    return results, backward


def _cond(values: Tensors, *, bodies: tuple[Graph, Graph]) -> tuple[Tensors, _WayBack]:
    def backward(arrived: Cotangents, wanted: Flags) -> Gradients:
        def branch(body: Graph, _: Tensors) -> Tensors:
            return _body_gradients(body, values[1:], wanted[1:], arrived)

        return _spread(control.cond(values[0], *[partial(branch, body) for body in bodies]), wanted)

    return COND.run(run_body, values, bodies=bodies), backward


def _while(values: Tensors, **attributes: Any) -> tuple[Tensors, _WayBack]:
    error = TraceError(
        "a traced while_loop cannot be differentiated, since the number of steps to keep is unknown; use mt.scan with "
        "a largest length and mt.cond inside, give the loop a rule with mt.custom_vjp, or use mt.stop_gradient"
    )

    def backward(arrived: Cotangents, wanted: Flags) -> Gradients:
        raise error

    return WHILE.run(run_body, values, **attributes), backward


_RULES: dict[Control, Callable[..., tuple[Tensors, _WayBack]]] = {SCAN: _scan, COND: _cond, WHILE: _while}


def differentiated(tape: Autodiff, op: Control, operands: Tensors, **attributes: Any) -> Tensors:
    """Carry out a node, and put it on the tape if any of its results has a gradient."""
    run = partial(op.run, run_body, **attributes)
    tracked, values = [slot is not None for slot in tape.slots(operands)], tape.values(operands)
    if op is CUSTOM and any(tracked):
        return run(operands)
    varying, live = reached(op, tracked, attributes, _carries_gradient)
    with tape.suspended():
        if not any(live):
            return run(values)
        values, way_back = _RULES[op](values, **attributes)

    def backward(arrived: Cotangents) -> Gradients:
        """An operand that leads to no result with a gradient is left out, since even zeros could turn into NaN."""
        sources = reached(op, [flag << at for at, flag in enumerate(varying)], attributes, _carries_gradient)[1]
        useful = union(mark for mark, g in zip(sources, arrived, strict=True) if g is not None)
        return way_back(arrived, [bool(useful >> at & 1) for at in range(len(operands))])

    results = tape.note(op.name, operands, values, backward, run)
    return [result if depends else value for result, value, depends in zip(results, values, live, strict=True)]
