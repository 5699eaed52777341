"""`scan`, `cond` and `while_loop`: Python's own control flow when eager, and native loops and branches in a program.

Values may be nested tuples, lists and dicts. `State` and random draws inside act as they would in a Python loop.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.runtime.trees import Tree, leaves_like, put_together, take_apart
from monotensor.tensors import control
from monotensor.tensors.control import Tensors
from monotensor.tensors.dtypes import bool_
from monotensor.tensors.functions.operands import as_shape, as_tensor, cast
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Size, same
from monotensor.tensors.tensor import AnyTensor

Carry = TypeVar("Carry")
Result = TypeVar("Result")


class _Nested:
    """A structure, which the first value that it meets sets, and every later one must have."""

    def __init__(self, name: str) -> None:
        self._name, self._trees = name, list[Tree]()

    def flatten(self, value: Any) -> Tensors:
        if not self._trees:
            self._trees.append(take_apart(value, self._name, []))
        return [as_tensor(leaf) for leaf in leaves_like(self._trees[0], value, self._name)]

    def rebuild(self, leaves: Tensors) -> Any:
        return put_together(self._trees[0], iter(leaves))


def _truth(name: str, value: Any) -> AnyTensor:
    x = as_tensor(value)
    if not same(x.size, 1):
        raise ShapeError(f"{name} must be one value, not a tensor of shape {x.shape}; reduce it with .any() or .all()")
    return cast(x, bool_).reshape(())


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: Size | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`, and give the last carry and the stacked `y`.

    The carry keeps its structure, shapes and dtypes. `length` is needed only if `xs` is None. `reverse` starts from
    the end, and leaves each `y` at the place of its `x`.
    """
    carry, inputs, outputs = _Nested("scan's carry"), _Nested("xs"), _Nested("scan's y")
    first, sequences = carry.flatten(init), inputs.flatten(xs)
    lengths = [*[x.shape[0] for x in sequences if x.ndim], *(() if length is None else as_shape("scan", length))]
    if not lengths or not all(x.ndim for x in sequences) or not all(require(n == lengths[0], "scan") for n in lengths):
        shapes = [x.shape for x in sequences]
        raise ShapeError(f"scan needs xs with one first axis, or a length; got the shapes {shapes} and length={length}")

    def step(values: Tensors) -> Tensors:
        match f(carry.rebuild(values[: len(first)]), inputs.rebuild(values[len(first) :])):
            case (new, y):
                return carry.flatten(new) + outputs.flatten(y)
        raise DTypeError("scan's function must return a pair (carry, y); y may be None")

    results = control.scan(step, first, sequences, lengths[0], bool(reverse))
    return carry.rebuild(results[: len(first)]), outputs.rebuild(results[len(first) :])


def cond(predicate: Any, if_true: Callable[..., Result], if_false: Callable[..., Result], *args: Any) -> Result:
    """`if_true(*args) if predicate else if_false(*args)`. Both must give the same structure, shapes and dtypes."""
    result = _Nested("the result of cond's branch")
    branches = (lambda _: result.flatten(if_true(*args)), lambda _: result.flatten(if_false(*args)))
    leaves = control.cond(_truth("cond's predicate", predicate), *branches)
    rebuilt: Result = result.rebuild(leaves)
    return rebuilt


def while_loop(cond: Callable[[Carry], Any], body: Callable[[Carry], Carry], init: Carry) -> Carry:
    """`while cond(value): value = body(value)`. The value keeps its structure, shapes and dtypes."""
    value = _Nested("while_loop's value")
    leaves = control.while_loop(
        lambda values: [_truth("while_loop's condition", cond(value.rebuild(values)))],
        lambda values: value.flatten(body(value.rebuild(values))),
        value.flatten(init),
    )
    last: Carry = value.rebuild(leaves)
    return last
