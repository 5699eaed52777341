"""RNN, GRU and LSTM, and their cells. A layer multiplies all its inputs at once, and scans only the recurrence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias

from monotensor.nn import init
from monotensor.nn.activations import relu
from monotensor.nn.checks import check_choice, check_fraction, check_positive, check_shape, checked_below
from monotensor.nn.dropout import dropout
from monotensor.nn.layers import linear
from monotensor.runtime.errors import DTypeError, ShapeError
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import is_known, run
from monotensor.tensors.dtypes import Int, is_half, promote
from monotensor.tensors.functions.creation import arange, zeros
from monotensor.tensors.functions.elementwise import sigmoid, tanh, where
from monotensor.tensors.functions.operands import as_tensor
from monotensor.tensors.functions.shapes import concat, stack
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module
from monotensor.tensors.plans import planned
from monotensor.tensors.recurrence import lstm_step
from monotensor.tensors.symbolic import Shape
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor
from monotensor.transforms.control_flow import scan

_Carry: TypeAlias = list[AnyTensor]  # the hidden state, and for an LSTM the cell state
_Pair: TypeAlias = tuple[Tensor[B, D], Tensor[B, D]]
_Lengths: TypeAlias = Tensor[B, Any, Int] | None
_NONLINEARITIES: dict[str, Callable[[AnyTensor], AnyTensor]] = {"tanh": tanh, "relu": relu}


@dataclass(frozen=True)
class _Weights:
    """The parameters of one direction of one layer."""

    weight_ih: AnyTensor
    weight_hh: AnyTensor
    bias_ih: AnyTensor | None = None
    bias_hh: AnyTensor | None = None
    weight_hr: AnyTensor | None = None
    nonlinearity: str = "tanh"  # of an RNN


class Recurrence(Module):
    """The parameters and the arithmetic of a step, which a cell and a layer share."""

    _GATES: ClassVar[int]
    _CARRIED: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        check_positive(type(self).__name__, input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._width = hidden_size  # of the hidden state, which a projection narrows

    def _add_weights(self, suffix: str, inputs: int) -> None:
        rows = self._GATES * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, inputs), "weight_hh": (rows, self._width)}
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        shapes |= {"weight_hr": (self._width, self.hidden_size)} if self._width != self.hidden_size else {}
        self._names = tuple(shapes)
        for name, shape in shapes.items():
            setattr(self, name + suffix, init.uniform(shape, self.hidden_size**-0.5))

    def _weights(self, suffix: str) -> _Weights:
        return _Weights(**dict[str, Any]((name, widened(getattr(self, name + suffix).value)) for name in self._names))

    def _rounded(self, results: list[AnyTensor], x: AnyTensor, suffix: str) -> list[AnyTensor]:
        """With 16-bit floats, all steps are taken in float32."""
        dtype = promote(x.dtype, getattr(self, "weight_ih" + suffix).stored.dtype)
        return [result.astype(dtype) for result in results] if is_half(dtype) else results

    def _checked(self, given: AnyTensor, *axes: str) -> AnyTensor:
        """The input, whose leading axes have these names. That of the batch may be missing."""
        x, name = as_tensor(given), type(self).__name__
        if x.ndim - len(axes) not in (0, 1) or not require(x.shape[-1] == self.input_size, name):
            wanted = f"({', '.join(axes)}, {self.input_size})"
            raise ShapeError(f"{name} needs an input of shape {wanted}, or that without the batch, not {x.shape}")
        return x

    def _first(self, given: Any, leading: Shape, like: AnyTensor) -> _Carry:
        """The state to start from, which is zeros if none is given."""
        name, shapes = type(self).__name__, [(*leading, self._width), (*leading, self.hidden_size)]
        if given is None:
            return [zeros(shape, like.dtype, like.backend) for shape in shapes[: len(self._CARRIED)]]
        parts = list(given) if isinstance(given, tuple | list) else [given]
        if len(parts) != len(self._CARRIED):
            wanted = "one tensor" if len(self._CARRIED) == 1 else "a pair (h, c)"
            raise DTypeError(f"the state of {name} must be {wanted}, but it was given {len(parts)}")
        carry = [as_tensor(part) for part in parts]
        for part, letter, shape in zip(carry, self._CARRIED, shapes, strict=False):
            check_shape(f"the state {letter} of {name}", part, shape)
        return [part.astype(like.dtype) for part in carry]

    def _drive(self, x: AnyTensor, w: _Weights) -> AnyTensor:
        """The part of the gates that does not depend on the state."""
        return linear(x, w.weight_ih, None if w.bias_ih is None or w.bias_hh is None else w.bias_ih + w.bias_hh)

    @staticmethod
    def _step(drive: AnyTensor, carry: _Carry, w: _Weights) -> _Carry:
        raise NotImplementedError


class _Elman(Recurrence):
    _GATES = 1
    nonlinearity: str

    def _weights(self, suffix: str) -> _Weights:
        return replace(super()._weights(suffix), nonlinearity=self.nonlinearity)

    @staticmethod
    def _step(drive: AnyTensor, carry: _Carry, w: _Weights) -> _Carry:
        return [_NONLINEARITIES[w.nonlinearity](linear(carry[0], w.weight_hh, drive))]


class _Gated(Recurrence):
    _GATES = 3

    def _drive(self, x: AnyTensor, w: _Weights) -> AnyTensor:
        return linear(x, w.weight_ih, w.bias_ih)  # the reset gate scales part of `bias_hh`, so that stays in the step

    @staticmethod
    def _step(drive: AnyTensor, carry: _Carry, w: _Weights) -> _Carry:
        (h,) = carry
        (xr, xz, xn), (hr, hz, hn) = drive.split(3, -1), linear(h, w.weight_hh, w.bias_hh).split(3, -1)
        candidate = tanh(xn + sigmoid(xr + hr) * hn)
        return [candidate + sigmoid(xz + hz) * (h - candidate)]


class _LongShort(Recurrence):
    _GATES, _CARRIED = 4, ("h", "c")

    @staticmethod
    def _step(drive: AnyTensor, carry: _Carry, w: _Weights) -> _Carry:
        h, c = lstm_step(drive, carry[0], carry[1], w.weight_hh)
        return [h if w.weight_hr is None else linear(h, w.weight_hr), c]


class _Cell(Recurrence):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size)

    def _run(self, x: AnyTensor, hx: Any) -> _Carry:
        x, w = self._checked(x, "batch"), self._weights("")
        drive = self._drive(x, w)
        return self._rounded(self._step(drive, self._first(hx, x.shape[:-1], drive), w), x, "")


class _Stack(Recurrence):
    """Layers of one kind of step, each in one direction or in both."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        name = type(self).__name__
        check_positive(name, num_layers=num_layers)
        check_fraction(f"{name}'s dropout", dropout)
        if proj_size and not (isinstance(self, _LongShort) and 0 < proj_size < hidden_size):
            raise ShapeError(f"proj_size is for an LSTM, and below hidden_size; {name} got {proj_size}, {hidden_size}")
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, dropout
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self._width = proj_size or hidden_size
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", self._width * len(self._directions) if layer else input_size)

    def _run(self, x: AnyTensor, hx: Any, lengths: AnyTensor | None) -> tuple[AnyTensor, _Carry]:
        x = given = self._checked(x, *(("batch", "time") if self.batch_first else ("time", "batch")))
        swapped = self.batch_first and x.ndim == 3
        x = x.swapaxes(0, 1) if swapped else x
        valid = None if lengths is None else self._valid(as_tensor(lengths, x.backend), x)
        x = x if valid is None else x.masked_fill(~valid, 0)  # or a NaN in the padding would reach the gradients
        first: _Carry = []
        last: list[_Carry] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer and self.dropout else x
            outputs = []
            for direction in self._directions:
                w = self._weights(f"_l{layer}{direction}")
                drive = self._drive(x, w)
                first = first or self._first(hx, (self.num_layers * len(self._directions), *x.shape[1:-1]), drive)
                start = [part[len(last)] for part in first]
                *carry, output = self._sweep(drive, start, valid, bool(direction), is_known(drive), **vars(w))
                last.append(carry)
                outputs.append(output)
            x = concat(outputs, -1) if self.bidirectional else outputs[0]
        x, *ends = self._rounded([x, *[stack(parts) for parts in zip(*last, strict=True)]], given, "_l0")
        return x.swapaxes(0, 1) if swapped else x, ends

    def _valid(self, lengths: AnyTensor, x: AnyTensor) -> AnyTensor:
        """For each step of each sequence, whether it comes before the padding."""
        what = f"the lengths of {type(self).__name__}"
        check_shape(what, lengths, x.shape[1:-1])
        lengths = checked_below(what, lengths, x.shape[0] + 1)
        return arange(x.shape[0], backend=x.backend).reshape(x.shape[0], *[1] * (x.ndim - 1)) < lengths[..., None]

    @classmethod
    @planned
    def _sweep(
        cls, drive: AnyTensor, first: _Carry, valid: AnyTensor | None, reverse: bool, eager: bool, **weights: Any
    ) -> _Carry:
        """The last carry, followed by the output of every step."""
        w = _Weights(**weights)
        # One operation is quicker in eager code. A program does better with the scan, whose gradient keeps the gates.
        if eager and issubclass(cls, _LongShort) and valid is None and w.weight_hr is None and drive.ndim == 3:
            rows, steps = (
                run(Backend.lstm, drive, *first, w.weight_hh.astype(drive.dtype), reverse=reverse),
                drive.shape[0],
            )
            return [rows[steps], rows[steps + 1], rows[:steps]]

        def step(carry: _Carry, now: tuple[AnyTensor, AnyTensor | None]) -> tuple[_Carry, AnyTensor]:
            new, live = cls._step(now[0], carry, w), now[1]
            if live is None:
                return new, new[0]
            return [where(live, a, b) for a, b in zip(new, carry, strict=True)], where(live, new[0], 0)

        last, output = scan(step, first, (drive, valid), reverse=reverse)
        return [*last, output]


class RNNCell(_Elman, _Cell):
    """One step of `RNN`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: Literal["tanh", "relu"] = "tanh"
    ) -> None:
        check_choice("RNNCell's nonlinearity", nonlinearity, _NONLINEARITIES)
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity = nonlinearity

    def forward(self, x: Tensor[B, D], hx: Tensor[B, D] | None = None) -> Tensor[B, D]:
        return self._run(x, hx)[0]


class GRUCell(_Gated, _Cell):
    """One step of `GRU`."""

    def forward(self, x: Tensor[B, D], hx: Tensor[B, D] | None = None) -> Tensor[B, D]:
        return self._run(x, hx)[0]


class LSTMCell(_LongShort, _Cell):
    """One step of `LSTM`. It takes and gives `(h, c)`."""

    def forward(self, x: Tensor[B, D], hx: _Pair[B, D] | None = None) -> _Pair[B, D]:
        h, c = self._run(x, hx)
        return h, c


class _HiddenOnly(_Stack):
    def forward(self, x: Tensor[B, D], hx: Tensor[B, D] | None = None, lengths: _Lengths[B] = None) -> _Pair[B, D]:
        """The last layer's output at each step, and every layer's last state.

        A sequence ends at its entry in `lengths`: from there its output is 0, and its state stays as it is.
        """
        output, (h,) = self._run(x, hx, lengths)
        return output, h


class RNN(_Elman, _HiddenOnly):
    """`h = tanh(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh)` along a sequence, or that with `relu`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        check_choice("RNN's nonlinearity", nonlinearity, _NONLINEARITIES)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        self.nonlinearity = nonlinearity


class GRU(_Gated, _HiddenOnly):
    """A gated recurrent unit along a sequence. The rows of its weights are the reset, update and new gates."""


class LSTM(_LongShort, _Stack):
    """A long short-term memory along a sequence. The rows of its weights are the input, forget, cell, output gates."""

    def forward(
        self, x: Tensor[B, D], hx: _Pair[B, D] | None = None, lengths: _Lengths[B] = None
    ) -> tuple[Tensor[B, D], _Pair[B, D]]:
        """As for `GRU`, but the state is a pair `(h, c)`."""
        output, (h, c) = self._run(x, hx, lengths)
        return output, (h, c)
