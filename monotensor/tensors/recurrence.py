"""The LSTM as one operation: its rule, its step and its plain definition."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from monotensor.tensors.ops import AnyOp, Type

if TYPE_CHECKING:
    from monotensor.tensors.tensor import AnyTensor


def lstm(op: AnyOp, drive: AnyTensor, h: AnyTensor, c: AnyTensor, weight: AnyTensor, *, reverse: bool) -> Type:
    """`drive` is (time, batch, 4 * width). The result has h for each step, and then the last h and the last c."""
    return Type((drive.shape[0] + 2, *h.shape), drive.dtype)


def lstm_step(drive: AnyTensor, h: AnyTensor, c: AnyTensor, weight: AnyTensor) -> list[AnyTensor]:
    admit, keep, candidate, emit = (h @ weight.T + drive).split(4, -1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * c.tanh(), c]


def plain_lstm(
    backend: Any, drive: AnyTensor, h: AnyTensor, c: AnyTensor, weight: AnyTensor, *, reverse: bool
) -> AnyTensor:
    from monotensor.tensors.control import scan  # which needs the contract that this is part of

    def step(values: list[AnyTensor]) -> list[AnyTensor]:
        new = lstm_step(values[2], values[0], values[1], weight)
        return [*new, new[0]]

    h, c, outputs = scan(step, [h, c], [drive], drive.shape[0], reverse)
    result: AnyTensor = backend.concat(outputs, h[None], c[None], axis=0)
    return result
