"""Op cases for recurrent layers, attention layers, positions, activations and losses."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from monotensor import nn
from monotensor.tensors.dispatch import Transform
from monotensor.tensors.state import State
from monotensor.testing import references as ref
from monotensor.testing.awkward import GRIDS, LENGTHS, MN, at
from monotensor.testing.operands import FLOATS, Array, Case, Function, Operand, Sizes, between
from monotensor.testing.references import wide


def _layer(
    name: str, layer: nn.Module, call: Function, reference: Function, inputs: Sequence[Operand], sizes: Sizes
) -> Case:
    """A layer's parameters are weights of the case, which the reference takes after the inputs."""
    dtype, parameters = inputs[0].dtype, layer.parameters().values()
    weights = [Operand(x.stored.shape, dtype, between(-0.3, 0.3), weight=True) for x in parameters]

    def function(*operands: Array) -> Array:
        for parameter, value in zip(parameters, operands[len(inputs) :], strict=True):
            parameter.stored = value
            if isinstance(value.backend, Transform):  # which must be told of it
                State.__init__(parameter, value)
        return call(layer, *operands[: len(inputs)])

    return Case(name, function, wide(reference), (*inputs, *weights), sizes, 32, True)


def _elman(x: Array, h: Array, state: Any) -> Array:
    return (np.tanh(x + h),)


def _gru(x: Array, h: Array, state: Any) -> Array:
    (xr, xz, xn), (hr, hz, hn) = np.split(x, 3, -1), np.split(h, 3, -1)
    update = ref.sigmoid(xz + hz)
    return ((1 - update) * np.tanh(xn + ref.sigmoid(xr + hr) * hn) + update * state[0],)


def _lstm(x: Array, h: Array, state: Any) -> Array:
    i, f, g, o = np.split(x + h, 4, -1)
    c = ref.sigmoid(f) * state[1] + ref.sigmoid(i) * np.tanh(g)
    return ref.sigmoid(o) * np.tanh(c), c


def _recur(step: Function, x: Array, *weights: Array) -> Array:
    """One layer, in as many directions as there are sets of four weights. Gives the outputs and the last `h`."""
    outputs, lasts = [], []
    for start in range(0, len(weights), 4):
        w_ih, w_hh, b_ih, b_hh = weights[start : start + 4]
        state, output = [np.zeros((x.shape[1], w_hh.shape[1]))] * 2, np.zeros((*x.shape[:2], w_hh.shape[1]))
        for t in range(len(x))[:: -1 if start else 1]:
            state = step(x[t] @ w_ih.T + b_ih, state[0] @ w_hh.T + b_hh, state)
            output[t] = state[0]
        outputs.append(output)
        lasts.append(state[0])
    return np.concat(outputs, -1), np.stack(lasts)


def _recurrences() -> Iterator[Case]:
    def call(layer: nn.Module, x: Array) -> Array:
        output, state = layer(x)
        return output, state[0] if isinstance(state, tuple) else state

    sizes = at("t b", (5, 7), (0, 2), (3, 0), (1, 1), (2, 13), (33, 1))
    for kind, step, hidden, both, dtype in [
        (nn.RNN, _elman, 1, False, "float32"),
        (nn.RNN, _elman, 65, True, "float32"),
        (nn.GRU, _gru, 23, True, "float32"),
        (nn.GRU, _gru, 3, False, "float64"),
        (nn.LSTM, _lstm, 17, True, "float32"),
        (nn.LSTM, _lstm, 64, False, "float32"),
    ]:
        layer, x = kind(3, hidden, bidirectional=both), Operand(("t", "b", 3), dtype)
        yield _layer(f"{kind.__name__} {hidden} {dtype}", layer, call, partial(_recur, step), [x], sizes)


def _attentions() -> Iterator[Case]:
    def reference(
        groups: int, causal: bool, x: Array, memory: Array, w_in: Array, b_in: Array, w_out: Array, b_out: Array
    ) -> Array:
        def heads(y: Array, rows: slice, count: int) -> Array:
            return (y @ w_in[rows].T + b_in[rows]).reshape(*y.shape[:2], count, 5).swapaxes(1, 2).repeat(4 // count, 1)

        source, edge = x if causal else memory, 20 + 5 * groups
        k, v = heads(source, slice(20, edge), groups), heads(source, slice(edge, None), groups)
        mixed = ref.attention(heads(x, slice(20), 4), k, v, causal=causal)
        return mixed.swapaxes(1, 2).reshape(x.shape) @ w_out.T + b_out

    def call(causal: bool, layer: nn.Module, x: Array, memory: Array) -> Array:
        return layer(x, *[x if causal else memory] * 2, is_causal=causal)[0]

    inputs = [Operand(("b", "q", 20)), Operand(("b", "k", 20))]
    sizes = at("b q k", (2, 17, 131), (1, 1, 1), (0, 3, 2), (2, 0, 3), (2, 3, 0), (1, 33, 5))
    for groups, causal in [(4, False), (2, True), (1, False)]:
        layer = nn.MultiheadAttention(20, 4, batch_first=True, num_kv_heads=groups)
        functions = partial(call, causal), partial(reference, groups, causal)
        yield _layer(f"{groups} key heads", layer, *functions, inputs, sizes)


def _positions() -> Iterator[Case]:
    options: Any

    def turns(x: Array, offset: Array, dim: int) -> Array:
        return np.exp(
            1j * (offset[..., None] + np.arange(x.shape[-2]))[..., None] / 1e4 ** (np.arange(0, dim, 2) / dim)
        )

    def rotary(x: Array, offset: Array, interleaved: bool = False, dim: int = 10) -> Array:
        a, b = (slice(0, dim, 2), slice(1, dim, 2)) if interleaved else (slice(dim // 2), slice(dim // 2, dim))
        turned, result = (x[..., a] + 1j * x[..., b]) * turns(x, offset, dim), x.copy()
        result[..., a], result[..., b] = turned.real, turned.imag
        return result

    def sinusoidal(x: Array, offset: Array) -> Array:
        waves = turns(x, offset, 7)
        return x + np.stack([waves.imag, waves.real], -1).reshape(*waves.shape[:-1], 8)[..., :7]

    sizes = at("b t", (3, 19), (0, 2), (2, 0), (1, 1))
    for options, offset in [({}, ()), ({"interleaved": True}, ("b", 1)), ({"dim": 6}, ("b", 1))]:
        operands = (Operand(("b", 2, "t", 10)), Operand(offset, "int32", between(0, 20)))
        functions = nn.RotaryEmbedding(**options), wide(partial(rotary, **options))
        yield Case(f"rotary {options}", *functions, operands, sizes, 32, True)
    operands = (Operand(("b", "t", 7)), Operand(("b",), "int64", between(0, 20)))
    yield Case("sinusoidal", nn.SinusoidalPositions(), wide(sinusoidal), operands, sizes, 32, True)


def _activations() -> Iterator[Case]:
    references: dict[Function, Function] = {
        nn.elu: lambda x: np.where(x > 0, x, np.expm1(x)),
        nn.mish: lambda x: x * np.tanh(np.logaddexp(x, 0)),
        nn.logsigmoid: lambda x: -np.logaddexp(-x, 0),
        nn.softsign: lambda x: x / (1 + abs(x)),
    }
    for dtype in FLOATS:
        x = (Operand(("n",), dtype, between(-40, 40)),)
        functions = (
            (lambda x: tuple(f(x) for f in references)),
            wide(lambda x: tuple(f(x) for f in references.values())),
        )
        yield Case(f"activations {dtype}", *functions, x, LENGTHS, 8)


def _losses() -> Iterator[Case]:
    def cross_entropy(x: Array, labels: Array) -> Array:
        logs = ref.log_softmax(x)
        return -(0.75 * logs[np.arange(len(x)), labels] + 0.25 * logs.mean(1)) * (labels != 1)

    function = partial(nn.cross_entropy, ignore_index=1, reduction="none", label_smoothing=0.25)
    operands, sizes = (MN, Operand(("m",), "uint8", between(0, 3))), [x for x in GRIDS if x["n"] >= 3]
    yield Case("cross_entropy", function, wide(cross_entropy), operands, tuple(sizes), 32, True)
    function = partial(nn.binary_cross_entropy_with_logits, reduction="sum")
    operands = (MN, Operand(("m", "n"), values=between(0, 1)))
    yield Case("with logits", function, wide(lambda x, y: (np.logaddexp(x, 0) - x * y).sum()), operands, GRIDS, 32)
    yield Case("normalize", nn.normalize, wide(lambda x: x / np.sqrt((x * x).sum(1, keepdims=True))), (MN,), GRIDS, 16)


def sequences() -> Iterator[Case]:
    for part in (_recurrences, _attentions, _positions, _activations, _losses):
        yield from part()
