"""RNN, GRU and LSTM. Each multiplies all its inputs at once, and scans only the recurrence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import monotensor as mt
from monotensor.io.onnx.operators.elementwise import activation, unknown_activations
from monotensor.io.onnx.registry import operator
from monotensor.nn.checks import checked_below
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from monotensor.tensors.tensor import AnyTensor

Carry: TypeAlias = list[AnyTensor]  # the hidden state, and for an LSTM the cell state
Activation: TypeAlias = Callable[[AnyTensor], AnyTensor]
Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]


@dataclass(frozen=True)
class _Pass:
    """One direction of a layer."""

    number: int
    x: AnyTensor
    weight: AnyTensor
    recurrent: AnyTensor
    biases: Sequence[AnyTensor]  # of the input and of the state
    first: Carry
    functions: Sequence[Activation]
    valid: AnyTensor | None  # for each step of each sequence, whether it comes before the padding
    reverse: bool

    @property
    def drive(self) -> AnyTensor:
        """The part of the gates that does not depend on the state."""
        return self.x @ self.weight.T + (self.biases[0] + self.biases[1])

    def sweep(self, step: Callable[[AnyTensor, Carry], Carry], drive: AnyTensor) -> Carry:
        """The output of every step, and then the last carry."""

        def masked(carry: Carry, now: tuple[AnyTensor, AnyTensor | None]) -> tuple[Carry, AnyTensor]:
            new, live = step(now[0], carry), now[1]
            if live is None:
                return new, new[0]
            return [mt.where(live, *pair) for pair in zip(new, carry, strict=True)], mt.where(live, new[0], 0)

        last, outputs = mt.scan(masked, self.first, (drive, self.valid), reverse=self.reverse)
        return [outputs, *last]


def _layer(
    sweep: Callable[[_Pass], Carry],
    defaults: Sequence[str],
    x: AnyTensor,
    weight: AnyTensor,
    recurrent: AnyTensor,
    bias: AnyTensor | None,
    lengths: AnyTensor | None,
    initial: Sequence[AnyTensor | None],
    direction: Direction,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[AnyTensor, ...]:
    x, reverses = (
        x.swapaxes(0, 1) if layout else x,
        {"forward": [False], "reverse": [True]}.get(direction, [False, True]),
    )
    zeros = mt.zeros((len(reverses), x.shape[1], recurrent.shape[2]), x.dtype)
    starts = [zeros if part is None else part.swapaxes(0, 1) if layout else part for part in initial]
    bias = mt.zeros((len(reverses), 2 * weight.shape[1]), x.dtype) if bias is None else bias
    valid = None
    if lengths is not None:
        valid = mt.arange(x.shape[0])[:, None, None] < checked_below("sequence_lens", lengths, x.shape[0] + 1)[:, None]
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [activation(name, alphas, betas) for name in activations or [*defaults] * len(reverses)]
    if clip is not None:  # an LSTM's last activation, of the cell, is not clipped
        functions = [f if at % len(defaults) == 2 else _clipped(f, clip) for at, f in enumerate(functions)]
    passes = []
    for n, reverse in enumerate(reverses):
        own, first = functions[n * len(defaults) :][: len(defaults)], [part[n] for part in starts]
        passes.append(sweep(_Pass(n, x, weight[n], recurrent[n], bias[n].split(2), first, own, valid, reverse)))
    outputs, *last = zip(*passes, strict=True)
    y = mt.stack(outputs, 2)  # the directions lie side by side, which is how the next layer reads them
    return y.swapaxes(0, 1) if layout else y.swapaxes(1, 2), *[mt.stack(parts, int(layout)) for parts in last]


def _clipped(function: Activation, limit: float) -> Activation:
    return lambda x: function(x.clip(-limit, limit))


@operator("RNN", outputs=2, refuses=unknown_activations)
def rnn(
    x: AnyTensor,
    weight: AnyTensor,
    recurrent: AnyTensor,
    bias: AnyTensor | None = None,
    lengths: AnyTensor | None = None,
    h: AnyTensor | None = None,
    *,
    direction: Direction = "forward",
    **options: Any,
) -> tuple[AnyTensor, ...]:
    def sweep(p: _Pass) -> Carry:
        return p.sweep(lambda drive, carry: [p.functions[0](carry[0] @ p.recurrent.T + drive)], p.drive)

    return _layer(sweep, ["Tanh"], x, weight, recurrent, bias, lengths, [h], direction, **options)


@operator("GRU", outputs=2, refuses=unknown_activations)
def gru(
    x: AnyTensor,
    weight: AnyTensor,
    recurrent: AnyTensor,
    bias: AnyTensor | None = None,
    lengths: AnyTensor | None = None,
    h: AnyTensor | None = None,
    *,
    direction: Direction = "forward",
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[AnyTensor, ...]:
    def sweep(p: _Pass) -> Carry:
        (gate, squash), gates = p.functions, 2 * recurrent.shape[2]

        def step(drive: AnyTensor, carry: Carry) -> Carry:
            (h,), (xz, xr, xn) = carry, drive.split(3, -1)
            if linear_before_reset:
                hz, hr, hn = (h @ p.recurrent.T + p.biases[1]).split(3, -1)
                candidate = squash(xn + gate(xr + hr) * hn)
            else:
                hz, hr = (h @ p.recurrent[:gates].T).split(2, -1)
                candidate = squash(xn + (gate(xr + hr) * h) @ p.recurrent[gates:].T)
            return [candidate + gate(xz + hz) * (h - candidate)]

        return p.sweep(step, p.x @ p.weight.T + p.biases[0] if linear_before_reset else p.drive)

    return _layer(sweep, ["Sigmoid", "Tanh"], x, weight, recurrent, bias, lengths, [h], direction, **options)


@operator("LSTM", outputs=3, refuses=unknown_activations)
def lstm(
    x: AnyTensor,
    weight: AnyTensor,
    recurrent: AnyTensor,
    bias: AnyTensor | None = None,
    lengths: AnyTensor | None = None,
    h: AnyTensor | None = None,
    c: AnyTensor | None = None,
    peepholes: AnyTensor | None = None,
    *,
    direction: Direction = "forward",
    input_forget: int = 0,
    **options: Any,
) -> tuple[AnyTensor, ...]:
    defaults = ["Sigmoid", "Tanh", "Tanh"]
    usual = all(name == defaults[at % 3] for at, name in enumerate(options.get("activations", ())))
    plain = usual and lengths is None and peepholes is None and not input_forget and "clip" not in options

    def sweep(p: _Pass) -> Carry:
        if plain:
            drive = p.x @ _in_our_order(p.weight).T + _in_our_order(p.biases[0] + p.biases[1])
            rows, steps = (
                run(Backend.lstm, drive, *p.first, _in_our_order(p.recurrent), reverse=p.reverse),
                p.x.shape[0],
            )
            return [rows[:steps], rows[steps], rows[steps + 1]]
        gate, squash, emit = p.functions
        peeps = None if peepholes is None else peepholes[p.number].split(3)

        def step(drive: AnyTensor, carry: Carry) -> Carry:
            def opened(number: int, cell: AnyTensor) -> AnyTensor:
                return gate(gates[number] if peeps is None else gates[number] + peeps[number] * cell)

            gates, cell = (carry[0] @ p.recurrent.T + drive).split(4, -1), carry[1]
            admit = opened(0, cell)
            cell = (1 - admit if input_forget else opened(2, cell)) * cell + admit * squash(gates[3])
            return [opened(1, cell) * emit(cell), cell]

        return p.sweep(step, p.drive)

    return _layer(sweep, defaults, x, weight, recurrent, bias, lengths, [h, c], direction, **options)


def _in_our_order(rows: AnyTensor) -> AnyTensor:
    admit, emit, keep, candidate = rows.split(4)
    return mt.concat([admit, keep, candidate, emit])
