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

Carry = TypeVar("Carry")
Result = TypeVar("Result")


class _Leaf:
    def __repr__(self) -> str:
        return "tensor"


_LEAF = _Leaf()


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same structure with each leaf changed. A named tuple keeps its type."""
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return None if value is None else change(value)
    items = [_mapped(item, change) for item in value]
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)


def _gather(outline: Any, value: Any, leaves: Tensors) -> bool:
    """Append a value's leaves in the outline's order. False if it has another structure; a list may be a tuple."""
    if isinstance(outline, dict):
        alike = isinstance(value, dict) and value.keys() == outline.keys()
        return alike and all(_gather(item, value[key], leaves) for key, item in outline.items())
    if isinstance(outline, tuple | list):
        alike = isinstance(value, tuple | list) and len(value) == len(outline)
        return alike and all(_gather(*pair, leaves) for pair in zip(outline, value, strict=True))
    if outline is None or value is None or isinstance(value, dict | tuple | list):
        return outline is value
    leaves.append(as_tensor(value))
    return True


class _Nested:
    """A structure, which the first value that it meets sets, and every later one must have."""

    def __init__(self, name: str) -> None:
        self._name, self._outlines = name, list[Any]()

    def flatten(self, value: Any) -> Tensors:
        self._outlines = self._outlines or [_mapped(value, lambda _: _LEAF)]
        leaves: Tensors = []
        if not _gather(self._outlines[0], value, leaves):
            found = _mapped(value, lambda _: _LEAF)
            raise DTypeError(f"{self._name} must have one structure, not {self._outlines[0]} and {found}")
        return leaves

    def rebuild(self, leaves: Tensors) -> Any:
        supply = iter(leaves)
        return _mapped(self._outlines[0], lambda _: next(supply))


def _check_functions(name: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise DTypeError(f"{name} needs functions, not a {type(function).__name__}; wrap it in a lambda")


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
    _check_functions("scan", f)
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
    _check_functions("cond", if_true, if_false)
    result = _Nested("the results of cond's branches")
    branches = (lambda _: result.flatten(if_true(*args)), lambda _: result.flatten(if_false(*args)))
    leaves = control.cond(_truth("cond's predicate", predicate), *branches)
    rebuilt: Result = result.rebuild(leaves)
    return rebuilt


def while_loop(cond: Callable[[Carry], Any], body: Callable[[Carry], Carry], init: Carry) -> Carry:
    """`while cond(value): value = body(value)`. The value keeps its structure, shapes and dtypes."""
    _check_functions("while_loop", cond, body)
    value = _Nested("while_loop's value")
    leaves = control.while_loop(
        lambda values: [_truth("while_loop's condition", cond(value.rebuild(values)))],
        lambda values: value.flatten(body(value.rebuild(values))),
        value.flatten(init),
    )
    last: Carry = value.rebuild(leaves)
    return last
