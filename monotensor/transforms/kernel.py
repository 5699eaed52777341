"""`kernel`: a Numba function as an operation."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce, update_wrapper
from typing import Any, TypeAlias, final, overload

import numpy as np
from numpy.typing import DTypeLike

from monotensor.backends.ndarray.routines import NumbaRoutine, returned_kind
from monotensor.runtime.errors import DTypeError, OptionError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.batching import Examples
from monotensor.tensors.control import Body, Tensors
from monotensor.tensors.dispatch import TRANSFORM, backend_for, run
from monotensor.tensors.dtypes import DType, as_dtype, bool_, is_float, promote, working
from monotensor.tensors.functions.creation import zeros_like
from monotensor.tensors.functions.operands import SCALARS, as_tensor, filled, is_tensor, scalar_dtype
from monotensor.tensors.guards import require
from monotensor.tensors.ops import Gradients
from monotensor.tensors.plans import planned
from monotensor.tensors.routines import Layout, Rule, size_of
from monotensor.tensors.symbolic import Shape, product
from monotensor.tensors.tensor import AnyTensor
from monotensor.transforms.batching import for_each
from monotensor.transforms.nested import check_functions

Function: TypeAlias = Callable[..., Any]


@final
class Kernel:
    """What `mt.kernel` gives. Call it with tensors, arrays and numbers."""

    def __init__(
        self,
        function: Function,
        layout: Layout | None,
        gradient: Function | None,
        wgsl: str | None,
        threads: str,
        dtype: DType | None,
    ) -> None:
        plain = getattr(function, "py_func", function)
        if not inspect.isfunction(plain):
            raise DTypeError(f"kernel needs a Python function or one from numba.njit, not {function!r}")
        update_wrapper(self, plain, updated=())
        del vars(self)["__wrapped__"]  # since it is more than that: `jit` must see its gradient too
        self._routine, self._gradient, self._dtype = NumbaRoutine(function, layout, wgsl, threads), gradient, dtype
        parameters = list(inspect.signature(plain).parameters.values())
        if not parameters or any(x.kind not in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in parameters):
            raise DTypeError(f"the kernel {self._routine} needs one or more plain parameters, without * or **")
        if layout and len(parameters) != (count := len(layout.inputs) + len(layout.outputs)):
            raise OptionError(
                f"with the layout {layout}, {self._routine} must take {count} parameters: the inputs, and then the "
                "arrays that it fills"
            )
        self.__signature__ = inspect.Signature(parameters[: len(self._routine.layout.inputs)])

    def gradient(self, rule: Function) -> Function:
        """A decorator for the gradient rule, which may then use this kernel."""
        check_functions("gradient", rule)
        self._gradient = rule
        return rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        routine = self._routine
        if kwargs or len(args) != len(routine.layout.inputs):
            try:
                call = self.__signature__.bind(*args, **kwargs)
            except TypeError as error:
                raise DTypeError(f"{routine}{self.__signature__}: {error}") from None
            call.apply_defaults()
            args = call.args
        # A call with a rule gets no plan, which would outlive the rule. Outside a transform none is needed.
        rule = self._gradients if self._gradient and TRANSFORM.get() else None
        return invoke(routine, self._dtype, rule, *args)

    def _gradients(self, grad: AnyTensor, out: AnyTensor, *operands: AnyTensor) -> Gradients:
        """The rule of an array kernel is written for one row, and mapped over the others."""
        routine = self._routine
        fit = routine.fit(operands)._replace(shared=(False,) * len(operands))
        values = [grad, out, *[x.broadcast_to(s) for x, s in zip(operands, routine.spread(operands, fit), strict=True)]]
        return _over(() if routine.returns else fit.batch, self._checked_rule, values)

    def _checked_rule(self, values: Tensors) -> Tensors:
        (grad, out, *operands), routine = values, self._routine
        assert self._gradient is not None
        found = self._gradient(_apart(routine, grad, operands), _apart(routine, out, operands), *operands)
        found = [found] if len(operands) == 1 and not isinstance(found, tuple | list) else found
        if not isinstance(found, tuple | list) or len(found) != len(operands):
            raise DTypeError(f"the gradient of {routine} must give a tuple with a tensor or None for each input")
        gradients = [zeros_like(x) if g is None else as_tensor(g) for g, x in zip(found, operands, strict=True)]
        for name, g, x in zip(routine.parameters, gradients, operands, strict=False):
            if g.ndim != x.ndim or not all(require(a == b, name) for a, b in zip(g.shape, x.shape, strict=True)):
                raise ShapeError(f"the gradient of {routine} for {name} must have shape {x.shape}, not {g.shape}")
        return [g.astype(x.dtype) for g, x in zip(gradients, operands, strict=True)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        name, module = vars(self)["__qualname__"], self.__module__
        importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is self
        return name if importable else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"kernel({self._routine})"


@planned
def invoke(routine: NumbaRoutine, stated: DType | None, rule: Rule | None, *args: Any) -> Any:
    operands, dtype = _typed(routine, stated, args)
    return _apart(routine, run(Backend.invoke, *operands, routine=routine, dtype=dtype, rule=rule), operands)


def _typed(routine: NumbaRoutine, dtype: DType | None, args: Sequence[Any]) -> tuple[Tensors, DType]:
    """Tensors keep their dtypes. A float result takes that of the float tensors, and Python's floats at least that."""
    backend = backend_for(args)
    given = [x if isinstance(x, SCALARS) else as_tensor(x, backend) for x in args]
    tensors = [x for x in given if is_tensor(x)]

    def common(kinds: str, default: DType) -> DType:
        alike = [x for x in tensors if working(x.dtype).kind in kinds]
        return reduce(promote, [x.dtype for x in alike if x.shape] or [x.dtype for x in alike] or [default])

    real = common("f", backend.float_dtype)

    def number(value: Any) -> AnyTensor:
        own = value.dtype if isinstance(value, np.integer) else scalar_dtype(value, backend)
        return filled(backend, (), value, working(real) if is_float(own) else own)

    operands = [x if is_tensor(x) else number(x) for x in given]
    if unfit := [x.dtype for x in operands if x.dtype.kind == "c"]:
        raise DTypeError(f"the kernel {routine} takes real tensors, not {unfit[0]}; pass .real and .imag")
    if dtype is not None:
        return operands, dtype
    if not routine.returns and not any(is_float(x.dtype) for x in operands):
        raise DTypeError(f"no input of the kernel {routine} is a float, so name its result's type: mt.kernel(dtype=)")
    kind = returned_kind(routine, tuple(working(x.dtype) for x in operands)) if routine.returns else "f"
    return operands, real if kind == "f" else bool_ if kind == "b" else common("iu", backend.int_dtype)


def _apart(routine: NumbaRoutine, result: AnyTensor, operands: Tensors) -> Any:
    if len(routine.layout.outputs) == 1:
        return result
    fit, parts, start = routine.fit(operands), [], 0
    for shape in fit.results:
        parts.append(result[..., start : start + product(shape)].reshape((*fit.batch, *shape)))
        start += product(shape)  # type: ignore[assignment]
    return tuple(parts)


def _over(batch: Shape, body: Body, values: Tensors) -> Tensors:
    if not batch:
        return body(values)
    given = [Examples(x, True, batch[0]) for x in values]
    return [x.stacked() for x in for_each(partial(_over, batch[1:], body), given, batch[0])]


@overload
def kernel(
    function: Function, /, *, gradient: Function | None = ..., wgsl: str | None = ..., dtype: DTypeLike | None = ...
) -> Kernel: ...
@overload
def kernel(
    layout: str | None = ...,
    /,
    *,
    gradient: Function | None = ...,
    wgsl: str | None = ...,
    threads: str = ...,
    dtype: DTypeLike | None = ...,
) -> Callable[[Function], Kernel]: ...
def kernel(
    first: Function | str | None = None,
    /,
    *,
    gradient: Function | None = None,
    wgsl: str | None = None,
    threads: str = "1",
    dtype: DTypeLike | None = None,
) -> Any:
    """Make an operation of a function that Numba can compile.

    `@mt.kernel` takes a function from numbers to a number, and broadcasts it. `@mt.kernel("(n),(k)->(n)")` takes one
    that fills the arrays after its inputs, and maps it over the axes before those that the layout names.

    `gradient(grad, out, *inputs)` gives each input's gradient, in tensor code. `wgsl` is the function's body for a GPU;
    `threads` of them run for each row. `dtype` is the result's, if not that of the float inputs.
    """
    layout = Layout.parse(first) if isinstance(first, str) else None
    check_functions("kernel's gradient=", *[gradient] * (gradient is not None))
    if not isinstance(wgsl, str | None):
        raise DTypeError(f"wgsl= is the text of a function's body, not a {type(wgsl).__name__}")
    if layout is None and threads != "1":
        raise OptionError("threads= is for a kernel with a layout; an elementwise one has a thread for each element")
    size_of(str(threads), dict.fromkeys(layout.names if layout else (), 1))
    result = None if dtype is None else as_dtype(dtype)
    if result is not None and result.kind == "c":
        raise DTypeError(f"a kernel gives real numbers, not {result}; give the two parts as two results")
    make = partial(Kernel, layout=layout, gradient=gradient, wgsl=wgsl, threads=str(threads), dtype=result)
    return make if first is None or layout else make(first)  # type: ignore[arg-type]
