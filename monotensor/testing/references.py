"""What operations should give, in plain NumPy and Python integers. Nothing here comes from the package."""

import math
from typing import Any

import numpy as np

from monotensor.tensors.dtypes import DType
from monotensor.testing.operands import Array, Function


def wide(function: Function) -> Function:
    """Compute in float64, and round to the dtype of the first operand."""

    def rounded(*arrays: Array) -> Array:
        result = function(*[x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays])
        dtype = arrays[0].dtype
        return tuple(np.asarray(x, dtype) for x in result) if isinstance(result, tuple) else np.asarray(result, dtype)

    return rounded


def wrapped(value: int, dtype: DType) -> int:
    low, bits = np.iinfo(dtype).min, 8 * np.dtype(dtype).itemsize
    return (value - low) % (1 << bits) + low


def integers(function: Function) -> Function:
    """Apply a function of two Python integers and their width, wrapping its result."""

    def each(a: Array, b: Array) -> Array:
        values = [wrapped(function(int(x), int(y), 8 * a.itemsize), a.dtype) for x, y in np.broadcast(a, b)]
        return np.array(values, a.dtype).reshape(np.broadcast(a, b).shape)

    return each


INTEGER_BINARY = {
    "floor_divide": integers(lambda a, b, bits: a // b if b else 0),
    "remainder": integers(lambda a, b, bits: a % b if b else 0),
    "pow": integers(lambda a, b, bits: pow(a, abs(b), 2**bits) if b >= 0 or abs(a) == 1 else 0),
    "bitwise_left_shift": integers(lambda a, b, bits: a << (b if 0 <= b < bits else bits)),
    "bitwise_right_shift": integers(lambda a, b, bits: a >> (b if 0 <= b < bits else bits)),
}


def astype(x: Array, dtype: str) -> Array:
    if x.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return x.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [0 if math.isnan(value) else int(min(max(value, low), high)) for value in x.ravel().tolist()]
    return np.array(values, dtype).reshape(x.shape)


erf = np.vectorize(math.erf, otypes=[float])


def gelu(x: Array) -> Array:
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def log_softmax(x: Array, axis: Any = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x: Array, axis: Any = -1) -> Array:
    return np.exp(log_softmax(x, axis))


def mean(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return x.sum(axis, keepdims=keepdims) / np.ones(x.shape).sum(axis, keepdims=keepdims)


def var(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return mean((x - mean(x, axis, True)) ** 2, axis, keepdims)


def layer_norm(x: Array, axes: Any = -1) -> Array:
    return (x - mean(x, axes, True)) / np.sqrt(var(x, axes, True) + 1e-5)


def attention(
    q: Array, k: Array, v: Array, mask: Array = None, causal: bool = False, kv_length: Array = None, scale: Any = None
) -> Array:
    """One head at a time, over only its valid keys."""
    batch, queries, keys = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2]
    q, k, v = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (q, k, v))
    bias = 0.0 if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias = np.broadcast_to(bias, (*batch, queries, keys))
    lengths = np.broadcast_to(keys if kv_length is None else kv_length, batch)
    result = np.zeros((*batch, queries, v.shape[-1]))
    for head in np.ndindex(batch):
        n = int(lengths[head])
        seen = (bias[head][:, :n] != -np.inf) & (np.tri(queries, n, n - queries, bool) | (not causal))
        scores = q[head] @ k[head][:n].T * (q.shape[-1] ** -0.5 if scale is None else scale) + bias[head][:, :n]
        rows = seen.any(1)
        result[head][rows] = softmax(np.where(seen, scores, -np.inf)[rows]) @ v[head][:n]
    return result
