"""`Ndonnx`: tensors as the values of an ONNX graph. Those that depend on no input have values, from ONNX Runtime."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from monotensor.backends.array_api import onnx_rules
from monotensor.backends.array_api.backend import ArrayApi
from monotensor.backends.array_api.rules import Rule
from monotensor.backends.array_api.standard import Ints, Table
from monotensor.runtime.errors import BackendError, ShapeError
from monotensor.tensors.backend import Spelling, Tailored, Typed
from monotensor.tensors.dtypes import DType, float32, int64
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.symbolic import (
    Extreme,
    Floor,
    Polynomial,
    Shape,
    Size,
    Symbolic,
    Variable,
    same,
)
from monotensor.tensors.tensor import AnyTensor, Tensor

_REDUCTIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@final
class Ndonnx(ArrayApi):
    """ndonnx as a backend. `sizes` has the value in the graph of each size that is given at run time."""

    name = "ndonnx"
    namespace = "ndonnx"
    array_class = "Array"
    needs = ("onnxruntime",)
    lacks = onnx_rules.LACKS
    has_bfloat16 = False
    limits = (
        "Complex tensors, except in `export_onnx`",
        "`bitcast` to a float type, which `signbit` and `copysign` need",
        "A running product or extreme, or a product of integers, along an axis whose size is not fixed",
    )

    def __init__(self, device: Any = None, float: DTypeLike = "float32") -> None:
        self.sizes: dict[Variable, Any] = {}
        super().__init__(device, float)

    @property
    def onnx(self) -> Any:
        """ONNX's operators, as functions of what ndonnx wraps."""
        return import_module("spox.opset.ai.onnx.v21")

    def value_of(self, size: Size) -> Any:
        """A size as an array of one element."""
        match size:
            case Variable():
                return self.sizes[size]
            case Floor(left, right):
                return self.value_of(left) // self.xp.maximum(self.value_of(right), 1)
            case Extreme(which, left, right):
                return getattr(self.xp, f"{which}imum")(self.value_of(left), self.value_of(right))
            case Polynomial(terms):
                parts = [
                    reduce(operator.mul, map(self.value_of, atoms), self.value_of(scale)) for atoms, scale in terms
                ]
                return reduce(operator.add, parts)
        return self.xp.asarray(np.array([size], int64))

    def _vector(self, sizes: Shape) -> Any:
        if any(isinstance(size, Symbolic) for size in sizes):
            return self.xp.concat([self.value_of(size) for size in sizes])
        return self.xp.asarray(np.array(sizes, int64))

    def _node(self, name: str, *arrays: Any, **attributes: Any) -> Any:
        return self.xp.asarray(getattr(self.onnx, name)(*[x.unwrap_spox() for x in arrays], **attributes))

    def shaped(self, value: Any, shape: Shape, dtype: DType) -> AnyTensor:
        """The tensor for a result of `onnx`, of which ONNX may not even have inferred the rank."""
        reshaped = self.onnx.reshape(value, self._vector(shape).unwrap_spox(), allowzero=1)
        return Tensor(self.xp.asarray(reshaped), self, shape, dtype)

    def own_table(self) -> Table:
        xp, node, vector = self.xp, self._node, self._vector

        def full(shape: Shape, value: Any, dtype: DType) -> Any:
            with np.errstate(over="ignore"):
                symbolic = isinstance(value, Symbolic)
                number = self.value_of(value)[0] if symbolic else xp.asarray(np.array(value, dtype))
            return node("expand", number, vector(shape)) if shape else number

        def strided_slice(x: Typed, starts: Shape, steps: Ints, shape: Shape) -> Spelling:
            """Backwards is forwards and then flipped, since a negative end would count from the last element."""
            axes = [at for at, step in enumerate(steps) if step != 1 or not same(shape[at], x.shape[at])]
            firsts = [starts[at] + min(steps[at], 0) * (shape[at] - 1) for at in axes]
            ends = [first + abs(steps[at]) * shape[at] for first, at in zip(firsts, axes, strict=True)]
            spans = (firsts, ends, axes, [abs(steps[at]) for at in axes])
            flipped = tuple(at for at in axes if steps[at] < 0)

            def cut(x: Any) -> Any:
                part = node("slice", x, *[vector(tuple(each)) for each in spans]) if axes else x
                return xp.flip(part, axis=flipped) if flipped else part

            return cut

        def scatter(x: Any, values: Any, rows: Any, combine: str) -> Any:
            places = node("expand", rows[:, None], values.dynamic_shape)
            return node("scatter_elements", x, places, values, reduction=_REDUCTIONS[combine])

        def conv(x: Any, weight: Any, stride: Ints, padding: Any, dilation: Ints, groups: int) -> Any:
            pads = [int(pair[side]) for side in (0, 1) for pair in padding]
            return node("conv", x, weight, strides=stride, pads=pads, dilations=dilation, group=groups)

        def layer_norm(x: Typed, axes: Ints, eps: float) -> Spelling | None:
            if axes != (len(x.shape) - 1,) or isinstance(x.shape[-1], Symbolic):
                return None
            ones = self.onnx.const(np.ones(x.shape[-1], x.dtype))
            return lambda x: xp.asarray(self.onnx.layer_normalization(x.unwrap_spox(), ones, epsilon=eps)[0])

        def whole(make: Callable[..., Spelling | None], otherwise: Spelling | None = None) -> Tailored:
            """One node, for the float32 that ONNX Runtime has it for."""

            def choose(*operands: Typed, **attributes: Any) -> Spelling | None:
                filled = not any(same(size, 0) for x in operands for size in x.shape)
                return make(*operands, **attributes) if filled and operands[0].dtype == float32 else otherwise

            return Tailored(choose)

        def named(name: str) -> Callable[..., Spelling]:
            return lambda *_, **attributes: lambda *arrays: node(name, *arrays, **attributes)

        def cumulative(x: Typed, axis: int, combine: str) -> Spelling | None:
            dtype = getattr(xp, x.dtype.name)
            return (lambda x: xp.cumulative_sum(x, axis=axis, dtype=dtype)) if combine == "add" else None

        return {
            "full": full,
            "iota": lambda size: xp.arange(self.value_of(size)[0], dtype=xp.int64),
            "reshape": lambda x, shape: xp.reshape(x, vector(shape)),
            "broadcast_to": lambda x, shape: xp.broadcast_to(x, vector(shape)),
            "strided_slice": Tailored(strided_slice),
            "gather": partial(node, "gather"),
            "scatter": scatter,
            "cumulative": Tailored(cumulative),
            "erf": lambda x: node("erf", x),
            "bitcast": lambda x, dtype: xp.astype(x, getattr(xp, dtype.name)),  # between integers, which wrap
            "matmul": whole(named("matmul"), xp.matmul),
            "conv": whole(lambda *_, **attributes: lambda x, weight: conv(x, weight, **attributes)),
            "layer_norm": whole(layer_norm),
            **{name: whole(named(name)) for name in ("relu", "softmax")},
            **dict.fromkeys(("argmax", "argmin", "sort", "fourier", "any", "all"), Tailored(lambda *_, **__: None)),
        }

    def rule(self, op: AnyOp, *operands: Typed, **attributes: Any) -> Rule | None:
        return onnx_rules.rule_for(op, *operands, **attributes) or super().rule(op, *operands, **attributes)

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        """ONNX infers fewer sizes than our own rules do."""
        function = self.spelling(op, *operands, **attributes)
        if function is None:
            return super().apply(op, *operands, **attributes)
        return Tensor(self.call(function, *[x.native for x in operands]), self, *op.infer(*operands, **attributes))

    def accept(self, data: Any, copy: bool = False) -> AnyTensor | None:
        if self.owns(data) and None in data.shape:
            raise ShapeError(f"a tensor has a known shape, not {data.shape}; mt.export_onnx takes sizes that vary")
        return self.wrap(data.copy()) if self.owns(data) else None

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        self.check_held(array.dtype)
        if array.dtype.kind == "c":
            raise BackendError("ndonnx has no complex numbers; use their .real and .imag, or backend='ndarray'")
        return self.wrap(self.xp.asarray(array))

    def peek(self, x: AnyTensor) -> NDArray[Any] | None:
        try:
            return np.asarray(x.native.unwrap_numpy())
        except ValueError:
            return None

    def to_numpy(self, x: AnyTensor) -> NDArray[Any]:
        if (values := self.peek(x)) is None:
            reason = "it depends on an input of the graph, or ONNX Runtime could not compute it"
            raise BackendError(f"this ndonnx tensor has no values: {reason}")
        return values
