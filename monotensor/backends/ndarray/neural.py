"""Quick eager softmax, normalisation and attention, which work in place on their own intermediate arrays.

They take only float32. Float64 is the oracle, so it runs the definitions.
"""

import math
from typing import Any

import numpy as np

from monotensor.backends.ndarray.loops import Array, Axes, is_single
from monotensor.backends.ndarray.movement import check_index
from monotensor.tensors.attention import HIDING, Masking
from monotensor.tensors.backend import Spelling, Tailored, Typed

_LONGEST_DOT = 4096  # BLAS adds a row's squares in a few dozen lanes, which up to here is as good as pairwise


def _row_sums(x: Array) -> Any:
    return np.add.reduce(x, -1, keepdims=True)


def _row_peaks(x: Array) -> Any:
    return np.maximum.reduce(x, -1, keepdims=True, initial=-np.inf)


def _softmax(x: Array) -> Any:
    weights = np.subtract(x, _row_peaks(x), order="C")
    np.exp(weights, weights)
    weights /= _row_sums(weights)
    return weights


@Tailored
def softmax(x: Typed, axis: int) -> Spelling | None:
    return _softmax if is_single(x) and axis == len(x.shape) - 1 else None


@Tailored
def layer_norm(x: Typed, axes: Axes, eps: float) -> Spelling | None:
    first, width = len(x.shape) - len(axes), math.prod(x.shape[axis] for axis in axes)
    if not is_single(x) or axes != tuple(range(first, len(x.shape))) or width > _LONGEST_DOT:
        return None
    count, floor = np.array(width, x.dtype), np.array(eps, x.dtype)

    def normalise(x: Array) -> Any:
        rows = np.ascontiguousarray(x).reshape(-1, width)
        centred = rows - _row_sums(rows) / count
        centred /= np.sqrt(np.vecdot(centred, centred) / count + floor)[:, None]
        return centred.reshape(x.shape)

    return normalise


@Tailored
def attention(
    q: Typed, k: Typed, v: Typed, bias: Typed, length: Typed, causal: bool, masking: Masking = HIDING
) -> Spelling | None:
    """For one length. The keys beyond it are never read."""
    if not is_single(q, k, v) or length.shape or k.shape[:-2] != v.shape[:-2] or masking != HIDING:
        return None
    queries, keys = q.shape[-2], k.shape[-2]

    def attend(q: Array, k: Array, v: Array, bias: Array, length: Array) -> Any:
        if (valid := int(length)) != keys:
            check_index(valid if valid >= 0 else keys + 1, keys + 1)
            k, v, bias = k[..., :valid, :], v[..., :valid, :], bias[..., :valid] if bias.ndim else bias
        scores = np.matmul(q, k.mT, order="C")
        if bias.size >= scores.size or bias.any():
            scores += bias
        if causal and queries > 1:
            np.copyto(scores, -np.inf, where=~np.tri(queries, valid, valid - queries, bool))
        peaks = _row_peaks(scores)
        ordinary = np.isfinite(peaks).all()
        if not ordinary:  # a hidden key's score may have been NaN or infinite, and a query may see no key
            np.copyto(scores, -np.inf, where=bias == -np.inf)
            peaks = _row_peaks(scores)
            peaks[peaks == -np.inf] = 0
        scores -= peaks
        totals, mixed = _row_sums(np.exp(scores, scores)), scores @ v
        mixed /= totals
        return mixed if ordinary else np.where(totals == 0, 0, mixed)

    return attend
