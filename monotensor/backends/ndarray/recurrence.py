"""A quick eager LSTM for small float32 layers, whose steps are too short to be worth a NumPy call each."""

import math

import numpy as np

from monotensor.backends.ndarray.loops import Array, is_single, loop, reads, writes
from monotensor.tensors.backend import Spelling, Tailored, Typed

_LARGEST_STEP = 1 << 19  # multiplications, beyond which BLAS gains more than its calls cost
_SQUARINGS, _TERMS = 7, 12  # exp(x) is the 128th power of a Taylor series, which has no branch and so vectorises
_END = 90.0  # beyond which a sigmoid rounds to 0 or 1


@loop(reads("float32", 3), reads("float32", 2), writes("float32", 3), "boolean")
def _lstm(drive: Array, weight: Array, out: Array, reverse: bool) -> None:
    """`weight` is (width, 4 * width). The last two rows of `out` hold h and c all along."""
    steps, width = len(drive), len(weight)
    gates, squashed = np.empty(4 * width, np.float32), np.empty(4 * width)

    def sigmoid(x: float) -> float:
        y, power = (_END if x < -_END else -_END if x > _END else -x) * 0.5**_SQUARINGS, 1.0
        for term in range(_TERMS, 0, -1):
            power = 1 + power * y * (1 / term)
        for _ in range(_SQUARINGS):
            power *= power
        return 1 / (1 + power)

    for step in range(steps):
        at = steps - 1 - step if reverse else step
        for row in range(drive.shape[1]):
            h, c = out[steps, row], out[steps + 1, row]
            for j in range(4 * width):
                gates[j] = drive[at, row, j]
            for i in range(width):
                scale, line = h[i], weight[i]
                for j in range(4 * width):
                    gates[j] += scale * line[j]
            for j in range(2 * width, 3 * width):  # tanh(x) is 2 sigmoid(2x) - 1
                gates[j] *= 2
            for j in range(4 * width):
                squashed[j] = sigmoid(float(gates[j]))
            admit, keep, candidate, emit = squashed.reshape(4, width)
            for j in range(width):
                c[j] = keep[j] * c[j] + admit[j] * (2 * candidate[j] - 1)
            for j in range(width):
                h[j] = emit[j] * (2 * sigmoid(2 * float(c[j])) - 1)
            for j in range(width):
                out[at, row, j] = h[j]


@Tailored
def lstm(drive: Typed, h: Typed, c: Typed, weight: Typed, reverse: bool) -> Spelling | None:
    if not is_single(drive, weight) or h.shape[0] * math.prod(weight.shape) > _LARGEST_STEP:
        return None

    def sweep(drive: Array, h: Array, c: Array, weight: Array) -> Array:
        out = np.empty((len(drive) + 2, *h.shape), np.float32)
        out[-2], out[-1] = h, c
        _lstm.run(np.ascontiguousarray(drive), np.ascontiguousarray(weight.T), out, reverse)
        return out

    return sweep
