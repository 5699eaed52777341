"""The gradient rules of the operations that neural networks spend their time in. `gradients` says what a rule is."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from monotensor.tensors.attention import attention_weights
from monotensor.tensors.gradients import block, run_of, zeros_like
from monotensor.tensors.ops import Gradients
from monotensor.tensors.symbolic import at_most, maximum, product, same
from monotensor.tensors.windows import Ints, Widths

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor

_MOST_SCORES = 1 << 20  # that the way back through attention holds at once, unless one head has more


def gather(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *indices: AnyTensor) -> Gradients:
    return (backend.scatter(zeros_like(backend, x), g, *indices, combine="add"),)


def softmax(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axis: int) -> Gradients:
    return (y * (g - (g * y).sum(axis, keepdims=True)),)


def log_softmax(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axis: int) -> Gradients:
    return (g - y.exp() * g.sum(axis, keepdims=True),)


def layer_norm(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, *, axes: Ints, eps: float) -> Gradients:
    centred = x - x.mean(axes, keepdims=True)
    scale = 1 / ((centred * centred).mean(axes, keepdims=True) + eps).sqrt()
    return ((g - g.mean(axes, keepdims=True) - y * (g * y).mean(axes, keepdims=True)) * scale,)


def conv(
    backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, weight: AnyTensor, *, padding: Widths, **options: Any
) -> Gradients:
    spatial = zip(g.shape[2:], weight.shape[2:], options["stride"], options["dilation"], strict=True)
    reach = [(count - 1) * step + gap * (size - 1) + 1 for count, size, step, gap in spatial]
    cut = tuple((before, end - before - n) for (before, _), end, n in zip(padding, reach, x.shape[2:], strict=True))
    return (
        lambda: backend.conv_transpose(g, weight, padding=cut, **options),
        lambda: backend.correlate(x, g, sizes=tuple(map(int, weight.shape[2:])), padding=padding, **options),
    )


def conv_transpose(
    backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, weight: AnyTensor, *, padding: Widths, **options: Any
) -> Gradients:
    added = [(maximum(-before, 0), maximum(-after, 0)) for before, after in padding]
    sizes = [n - before - after for n, (before, after) in zip(g.shape[2:], added, strict=True)]
    g = block(backend, g, (0, 0, *[before for before, _ in added]), (*g.shape[:2], *sizes))
    cut = tuple((before + first, after + last) for (before, after), (first, last) in zip(padding, added, strict=True))
    return (
        lambda: backend.conv(g, weight, padding=cut, **options),
        lambda: backend.correlate(g, x, sizes=tuple(map(int, weight.shape[2:])), padding=cut, **options),
    )


def pool(backend: Any, g: AnyTensor, y: AnyTensor, x: AnyTensor, **window: Any) -> Gradients:
    return (backend.unpool(g, x, y, **window),)


def attention(
    backend: Any,
    g: AnyTensor,
    y: AnyTensor,
    q: AnyTensor,
    k: AnyTensor,
    v: AnyTensor,
    bias: AnyTensor,
    length: AnyTensor,
    *,
    causal: bool,
) -> Gradients:
    """The weights are computed again. If they are many, that is done for one example or one head at a time."""
    whole = _attention_gradients(backend, g, y, q, k, v, bias, length[..., None, None], causal=causal)
    if _is_small(g, k):
        return whole
    parts = cache(lambda: _by_parts(backend, g, y, q, k, v, bias, length[..., None, None], causal=causal))
    return *[lambda at=at: parts()[at] for at in range(3)], whole[3]


def _is_small(g: AnyTensor, k: AnyTensor) -> bool:
    return g.ndim == 2 or not at_most(_MOST_SCORES, product(g.shape[:-1]) * k.shape[-2])


def _attention_gradients(backend: Any, *operands: AnyTensor, causal: bool) -> list[Callable[[], AnyTensor]]:
    """By q, k, v and the bias. A hidden key has weight 0, and must not spread a NaN that it holds."""
    g, y, q, k, v, bias, length = operands

    @cache
    def shared() -> tuple[AnyTensor, AnyTensor]:
        weights, unused = attention_weights(backend, q, k, bias, length[..., 0, 0], causal)
        total = weights.sum(-1, keepdims=True)
        weights = weights * (1 / total.masked_fill(total == 0, 1))
        return weights, weights * (g @ v.masked_fill(unused, 0).mT - (g * y).sum(-1, keepdims=True))

    return [
        lambda: shared()[1] @ k.masked_fill(~k.isfinite(), 0),
        lambda: shared()[1].mT @ q,
        lambda: shared()[0].mT @ g,
        lambda: shared()[1],
    ]


def _by_parts(backend: Any, *operands: AnyTensor, causal: bool) -> list[AnyTensor]:
    """The gradients by q, k and v, along the first axis of the batch."""
    from monotensor.tensors.control import scan  # which needs the contract that this is part of
    from monotensor.tensors.dispatch import backend_for

    g, k = operands[0], operands[3]
    if _is_small(g, k):
        return [gradient() for gradient in _attention_gradients(backend, *operands, causal=causal)[:3]]
    varying = [at for at, x in enumerate(operands) if x.ndim == g.ndim and same(x.shape[0], g.shape[0])]
    fixed = [x[0] if x.ndim == g.ndim else x for x in operands]

    def step(rows: list[AnyTensor]) -> list[AnyTensor]:
        own = dict(zip(varying, rows, strict=True))
        return _by_parts(backend_for(rows), *[own.get(at, x) for at, x in enumerate(fixed)], causal=causal)

    return scan(step, [], [operands[at] for at in varying], g.shape[0], False)


def lstm(
    backend: Any,
    g: AnyTensor,
    y: AnyTensor,
    drive: AnyTensor,
    h: AnyTensor,
    c: AnyTensor,
    weight: AnyTensor,
    *,
    reverse: bool,
) -> Gradients:
    """Every h is known, so the gates of all steps are one product, and so is the gradient of the weight."""
    from monotensor.tensors.control import scan  # which needs the contract that this is part of

    steps, batch, width = drive.shape[0], *h.shape
    outputs = run_of(backend, y, 0, 0, steps)
    ordered = backend.concat(*((outputs, h[None]) if reverse else (h[None], outputs)), axis=0)
    earlier = run_of(backend, ordered, 0, int(reverse), steps)
    admit, keep, candidate, emit = (earlier @ weight.T + drive).split(4, -1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()

    def remember(values: list[AnyTensor]) -> list[AnyTensor]:
        c, keep, new = values
        return [keep * c + new, c]

    def back(values: list[AnyTensor]) -> list[AnyTensor]:
        dh, dc, output, admit, keep, candidate, emit, c = values
        dh, squashed = dh + output, (keep * c + admit * candidate).tanh()
        dc = dc + dh * emit * (1 - squashed * squashed)
        gates = dc.backend.concat(
            dc * candidate * admit * (1 - admit),
            dc * c * keep * (1 - keep),
            dc * admit * (1 - candidate * candidate),
            dh * squashed * emit * (1 - emit),
            axis=1,
        )
        return [gates @ weight, dc * keep, gates]

    cells = scan(remember, [c], [keep, admit * candidate], steps, reverse)[1]
    sequences = [run_of(backend, g, 0, 0, steps), admit, keep, candidate, emit, cells]
    dh, dc, gates = scan(back, [g[-2], g[-1]], sequences, steps, not reverse)
    return gates, dh, dc, lambda: gates.reshape(steps * batch, 4 * width).T @ earlier.reshape(steps * batch, width)
