"""Derivatives of functions with many results. All are made of the one way back, batched or differentiated in turn."""

from collections.abc import Callable, Sequence
from typing import Any

from monotensor.runtime.errors import DTypeError
from monotensor.tensors.batching import Examples
from monotensor.tensors.control import Tensors
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.functions.creation import arange, zeros_like
from monotensor.tensors.functions.operands import cast
from monotensor.transforms.autodiff import is_float, linearised
from monotensor.transforms.batching import for_each
from monotensor.transforms.grad import Argnums, Taped, Variables
from monotensor.transforms.nested import Nested, States, check_functions, in_place_of
from monotensor.transforms.tape import or_zeros


def vjp(fn: Callable[..., Any], *primals: Any, states: States | None = None, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fn(*primals), pullback)`, and then `aux` if there is one.

    `pullback` takes a gradient of the result, and gives a tuple with that of each primal. With `states` it gives their
    gradients, as `grad` does. It may be called many times.
    """
    check_functions("vjp", fn)
    argnums = range(len(primals)) if primals or states is None else None
    call = Taped(fn, Variables("vjp", states, argnums), has_aux, primals, {})

    def pullback(cotangent: Any) -> Any:
        seeds = call.result.flatten_like(cotangent, call.outputs)
        return call.arrange(call.pull([*seeds]))

    return call.value, pullback, *call.aux


def jvp(
    fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fn(*primals)`, its derivative along `tangents`, and then `aux` if there is one."""
    check_functions("jvp", fn)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError("jvp takes a tuple of primals and a tuple of tangents, as in jvp(f, (x,), (v,))")
    both = Nested("jvp's primals and tangents")
    leaves = both.flatten(primals)
    call = Taped(fn, Variables("jvp", None, range(len(primals))), has_aux, both.rebuild(leaves), {})
    seeds = both.flatten_like(tangents, leaves)
    # The way back is u -> Jᵀu. That is linear, so its own way back is v -> Jv, wherever it is taken.
    origin = [zeros_like(y) for y in call.outputs]
    way_back = linearised(lambda u: call.pull([*u], last_time=True), origin, [True] * len(origin), opaque=True)[1]
    return call.value, call.result.rebuild(or_zeros(way_back([*seeds]), origin)), *call.aux


def _rows(call: Taped, number: int) -> Any:
    """The derivatives of every element of one result."""
    y = call.outputs[number]
    if y.dtype.kind == "c":
        raise DTypeError("jacobian needs real results, as a complex one has two derivatives; return mt.view_as_real(z)")
    if not is_float(y):
        raise DTypeError(f"jacobian needs a function whose results are floats, not {y.dtype}; use has_aux=True")
    places = arange(y.size, backend=backend_for([y]))
    basis = cast(places[:, None] == places, y.dtype).reshape(y.size, *y.shape)

    def row(seed: Tensors) -> Tensors:
        return call.pull([seed[0] if at == number else None for at in range(len(call.outputs))])

    rows = for_each(row, [Examples(basis, True, y.size)], y.size)
    return call.arrange([x.stacked().reshape((*y.shape, *x.shape)) for x in rows])


def jacobian(
    fn: Callable[..., Any], states: States | Argnums = None, *, argnums: Argnums = None, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, for results of any shape. Each derivative has the axes of its result and then those of its input."""
    check_functions("jacobian", fn)
    variables = Variables("jacobian", states, argnums)

    @in_place_of(fn)
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = Taped(fn, variables, has_aux, args, kwargs)
        found = call.result.rebuild([_rows(call, number) for number in range(len(call.outputs))])
        return (found, *call.aux) if has_aux else found

    return derivatives


def hessian(
    fn: Callable[..., Any], states: States | Argnums = None, *, argnums: Argnums = None, has_aux: bool = False
) -> Callable[..., Any]:
    """The `jacobian` of the `jacobian`."""
    return jacobian(jacobian(fn, states, argnums=argnums, has_aux=has_aux), states, argnums=argnums, has_aux=has_aux)
