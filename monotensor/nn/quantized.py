"""`quantize`: a copy of a module whose weights are held in fewer bits."""

import inspect
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar, final

from monotensor.nn.attention import MultiheadAttention
from monotensor.nn.convolution import Filters
from monotensor.nn.layers import Embedding, Linear, value_of
from monotensor.nn.recurrent import Recurrence
from monotensor.runtime.errors import DTypeError, OptionError, TraceError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import TRANSFORM, setting
from monotensor.tensors.dtypes import DType, Float, float32, kind_of
from monotensor.tensors.functions.creation import zeros
from monotensor.tensors.functions.operands import as_tensor
from monotensor.tensors.functions.padding import pad_axis
from monotensor.tensors.functions.shapes import stack
from monotensor.tensors.module import Module, members
from monotensor.tensors.quantization import (
    PRECISIONS,
    Precision,
    as_rows,
    fits,
    from_rows,
    narrowed,
    precision_named,
    restored,
    rounded,
)
from monotensor.tensors.state import State
from monotensor.tensors.tensor import AnyTensor

M = TypeVar("M", bound=Module)


@final
class QuantizedWeight(Module):
    """Stands where a `Param` stood. Its `value` is the floats that it stands for, so model code need not change."""

    limits: State | None = None  # of the inputs that it meets, if they were calibrated
    _seen: list[AnyTensor] | None = None  # the limits of each input, during a calibration

    def __init__(self, weight: State, outputs: int, precision: Precision) -> None:
        """`outputs` is the axis of the weight along which they lie: 0, or 1 for a matrix."""
        turned = weight.value.T if outputs else weight.value
        values, scales = narrowed(as_rows(turned), precision)
        self.precision, self._outputs = precision.name, outputs
        self._form, self._shape = precision, tuple(map(int, turned.shape))
        self._dtype: DType = turned.dtype
        self._depth = int(values.shape[1])
        if precision.element == "int4":
            values = pad_axis(values, 1, 0, self._depth % 2)
            values = values[:, ::2] & 15 | values[:, 1::2] << 4
        self.values, self.scales = State(values), None if scales is None else State(scales)
        self.values.untrained = weight.untrained
        # It holds nothing, but its shape keeps a checkpoint with other groups from loading.
        self.group = State(zeros((0, precision.group), "int8", values.backend)) if precision.group else None

    @property
    def value(self) -> AnyTensor:
        values = self.values.value
        if self._form.element == "int4":
            values = stack([values << 4 >> 4, values >> 4], -1).flatten(1)[:, : self._depth]
        weight = from_rows(restored(values, value_of(self.scales), self._form.group), self._shape)
        return (weight.T if self._outputs else weight).astype(self._dtype)

    @value.setter
    def value(self, value: Any) -> None:
        raise DTypeError("a quantised weight cannot be set; change the float module, and quantize that again")

    @property
    def stored(self) -> AnyTensor:
        """For code that asks a `Param` for its shape, dtype or backend."""
        with setting(TRANSFORM, None):
            return self.value

    def meets(self, x: AnyTensor) -> AnyTensor:
        """An input as this weight takes it."""
        x = as_tensor(x, self.values.stored.backend)
        if self._seen is not None:
            self._seen += [stack([x.min(), x.max()]).astype(float32)] if x.size else []
            return x
        axes = len(self._shape) - 1
        if kind_of(x.dtype) is not Float or x.ndim < axes:
            return x
        return rounded(x, self._form, axes, value_of(self.limits)).astype(x.dtype)


def _weights(layer: object) -> Iterator[tuple[State, int, bool]]:
    """Those that a layer multiplies by or looks up in: each with the axis of its outputs, and whether it is a table."""
    if isinstance(layer, Filters) and (layer.transposed or layer.in_channels == layer.groups > 1):
        return
    if isinstance(layer, Linear | Embedding | Filters | MultiheadAttention | Recurrence):
        for name, state in vars(layer).items():
            if "weight" in name and isinstance(state, State):
                yield state, 0, isinstance(layer, Embedding)
    elif hasattr(layer, "product_weights"):  # an imported model
        yield from layer.product_weights()


def quantize(
    module: M, precision: str = "int8", calibration: Iterable[Any] | None = None, *, group_size: int | None = None
) -> M:
    """A copy of a module with its weights in "int8", "int8-weights", "int4", "bfloat16" or "float16".

    "int8" also rounds the inputs of each product: to their own range at each call, or to the range that they had on
    the batches in `calibration`. A batch is an input, a tuple of inputs or a dict of them. `group_size` is the number
    of weights that share a scale in "int8-weights" and "int4".
    """
    if not isinstance(module, Module):
        raise DTypeError(
            f"quantize takes a Module, not a {type(module).__name__}; for a function, pass precision= to specialize"
        )
    if TRANSFORM.get() is not None:
        raise TraceError("quantize was called inside a function that is being transformed; call it before")
    if calibration is not None and (isinstance(calibration, str) or not isinstance(calibration, Iterable)):
        raise DTypeError(f"calibration is a batch of inputs or an iterable of them, not {reprlib.repr(calibration)}")
    form = _checked(precision, calibration is not None, group_size)
    found = [each for _, layer in members(module) for each in _weights(layer)]
    replaced: dict[int, Any] = {}
    for weight, outputs, is_table in sorted(found, key=lambda each: not each[2]):
        own = form.for_tables if is_table else form
        if id(weight) not in replaced and kind_of(weight.value.dtype) is Float and fits(weight.value, own):
            replaced[id(weight)] = QuantizedWeight(weight, outputs, own)
    if not replaced:
        raise OptionError(f"{type(module).__name__} {_why_nothing(module, bool(found), form)}")
    weights = list(replaced.values())
    copy = deepcopy(module, replaced)
    if calibration is not None:
        _calibrate(copy, weights, calibration)
    return copy


def _why_nothing(module: Module, has_weights: bool, form: Precision) -> str:
    if any(isinstance(member, QuantizedWeight) for _, member in members(module)):
        return "is quantised already; quantize the float module instead"
    if has_weights:
        return f"has no weight that {form.name} can hold: each is empty, not finite, or out of its range"
    return (
        "has no linear, attention, recurrent or embedding layer, and no convolution that is not depthwise or "
        "transposed; to narrow the weights of any product, pass precision= to specialize"
    )


def _checked(name: str, calibrated: bool, group_size: int | None) -> Precision:
    if (form := precision_named(name)) is None:
        raise OptionError(f"quantize needs a lower precision than float32; choose from {', '.join(PRECISIONS)}")
    if calibrated and form.name != "int8":
        raise OptionError(f"calibration is for 'int8'; {form.name} puts no inputs on a grid")
    if group_size is None:
        return form
    if form.group is None or not isinstance(group_size, Integral) or group_size < 8 or group_size % 8:
        raise OptionError(
            f"group_size is a multiple of 8, for 'int8-weights' or 'int4'; got {group_size!r} for {form.name}"
        )
    return replace(form, group=int(group_size))


def _calibrate(module: Module, weights: list[QuantizedWeight], batches: Any) -> None:
    """Run the batches in evaluation mode, and leave every mode and `State` as it was."""
    modes = {layer: layer.training for _, layer in members(module) if isinstance(layer, Module)}
    before = {state: state.stored for state in module.states().values()}
    module.eval()
    for weight in weights:
        weight._seen = []
    for batch in [batches] if hasattr(batches, "shape") or isinstance(batches, Mapping) else batches:
        _run_batch(module, batch, weights[0].values.stored.backend)
    for state, value in before.items():
        state.stored = value
    for layer, mode in modes.items():
        layer.training = mode
    if not any(weight._seen for weight in weights):
        raise OptionError(
            "no batch of the calibration reached a linear, convolution or attention layer; is it empty, or used up?"
        )
    paths = {id(member): path for path, member in members(module)}
    for weight in weights:
        seen, weight._seen = weight._seen, None
        if not seen:
            continue
        limits = stack([stack(seen).min(), stack(seen).max()])
        if not limits.isfinite().all():
            path = paths[id(weight)]
            raise OptionError(f"the calibration gave {path} an input that is not finite; leave that batch out")
        weight.limits = State(limits)


def _run_batch(module: Module, batch: Any, backend: Backend) -> None:
    """Arrays become tensors. Anything else, such as None for a mask, is passed as it is."""

    def given(x: Any) -> Any:
        return as_tensor(x, backend) if hasattr(x, "shape") else x

    inputs = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else (batch,)
    named = batch if isinstance(batch, Mapping) else {}
    try:
        inspect.signature(getattr(module, "forward", module)).bind(*inputs, **named)
    except TypeError as error:
        raise OptionError(
            f"a batch of the calibration does not fit {type(module).__name__}: {error}. Give its inputs, with no labels"
        ) from None
    module(*map(given, inputs), **{name: given(x) for name, x in named.items()})
