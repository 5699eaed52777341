"""`scan`, `cond` and `while_loop`: Python's own control flow when eager, and native loops and branches in a program.

Values may be nested tuples, named tuples, lists and dicts. `State` and random draws inside act as in a Python loop.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors import control
from monotensor.tensors.control import Tensors
from monotensor.tensors.dtypes import bool_
from monotensor.tensors.functions.elementwise import equal, less_equal, not_equal
from monotensor.tensors.functions.operands import as_shape, as_tensor, cast
from monotensor.tensors.guards import require
from monotensor.tensors.symbolic import Condition, Size, same
from monotensor.tensors.tensor import AnyTensor
from monotensor.transforms.nested import Nested, check_functions

Carry = TypeVar("Carry")
Result = TypeVar("Result")


def _truth(name: str, value: Any) -> AnyTensor:
    if isinstance(value, Condition):  # a comparison of run-time sizes
        value = {"==": equal, "!=": not_equal, "<=": less_equal}[value.relation](as_tensor(value.left), value.right)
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
    check_functions("scan", f)
    carry, inputs, outputs = Nested("scan's carry"), Nested("xs"), Nested("scan's y")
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
    check_functions("cond", if_true, if_false)
    result = Nested("the results of cond's branches")
    branches = (lambda _: result.flatten(if_true(*args)), lambda _: result.flatten(if_false(*args)))
    leaves = control.cond(_truth("cond's predicate", predicate), *branches)
    rebuilt: Result = result.rebuild(leaves)
    return rebuilt


def while_loop(cond: Callable[[Carry], Any], body: Callable[[Carry], Carry], init: Carry) -> Carry:
    """`while cond(value): value = body(value)`. The value keeps its structure, shapes and dtypes."""
    check_functions("while_loop", cond, body)
    value = Nested("while_loop's value")
    leaves = control.while_loop(
        lambda values: [_truth("while_loop's condition", cond(value.rebuild(values)))],
        lambda values: value.flatten(body(value.rebuild(values))),
        value.flatten(init),
    )
    last: Carry = value.rebuild(leaves)
    return last
