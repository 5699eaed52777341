"""The eager elementwise functions that NumPy lacks, or for which its rules are not ours."""

import math
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any

import numpy as np

from monotensor.backends.ndarray.loops import Array, Loop, loop, reads, writes
from monotensor.tensors.backend import Spelling, Tailored, Typed
from monotensor.tensors.dtypes import DType, float32, limits

_ONE = np.ones((), float32)  # NumPy takes an array sooner than it converts a number


@Tailored
def astype(x: Typed, dtype: DType) -> Spelling:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return methodcaller("astype", dtype)
    low, high = limits(dtype)

    def saturating(x: Array) -> Array:
        if low and np.maximum.reduce(np.abs(x), None, initial=0).item() < high:
            return x.astype(dtype)
        beyond = x >= float(high + 1)  # a power of two, so exact in every float type
        inside = np.where(beyond | np.isnan(x), 0, np.maximum(x, low)).astype(dtype)
        return np.where(beyond, dtype.type(high), inside)

    return saturating


def power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    powers = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, powers)


def sigmoid(x: Array) -> Any:
    if x.dtype == float32:  # where the power overflows, the true result is subnormal, and this one is 0
        return _ONE / (np.exp(-x) + _ONE)
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


# In float64, erf and gelu are the C library's. In float32 each is a polynomial that interpolates the C library's at
# Chebyshev points. It is evaluated in float64, so only the last rounding shows, and with no branch, so it vectorises.
_TERMS = 18
_ERF_END = 4.0  # from here on erf rounds to 1
_TAIL_END = 14.5  # from here on gelu(-x) rounds to 0
_SQUARINGS = 6  # the 64th root of the normal tail is nearly flat, so a polynomial follows it in relative terms
_POLYNOMIAL = (reads("float32"), writes("float32"), reads("float64"))


def _erf_over_x(u: float) -> float:
    x = _ERF_END * math.sqrt((u + 1) / 2)
    return math.erf(x) / x


@loop(*_POLYNOMIAL)
def _erf32(values: Array, out: Array, coefficients: Array) -> None:
    for i in range(out.size):
        x = np.float64(values[i])
        u, ratio = x * x * (2 / _ERF_END**2) - 1, 0.0
        for term in range(_TERMS):
            ratio = ratio * u + coefficients[term]
        out[i] = math.copysign(1, x) if abs(x) >= _ERF_END else x * ratio


def _root_of_tail(u: float) -> float:
    return math.pow(math.erfc(_TAIL_END * (u + 1) / 2 * math.sqrt(0.5)) / 2, 0.5**_SQUARINGS)


@loop(*_POLYNOMIAL)
def _gelu32(values: Array, out: Array, coefficients: Array) -> None:
    for i in range(out.size):
        x = np.float64(values[i])
        distance = _TAIL_END if abs(x) > _TAIL_END else abs(x)
        u, tail = distance * (2 / _TAIL_END) - 1, 0.0
        for term in range(_TERMS):
            tail = tail * u + coefficients[term]
        for _ in range(_SQUARINGS):
            tail *= tail
        out[i] = -distance * tail if x < 0 else x * (1 - tail)


@loop(reads("float64"), writes("float64"))
def _erf64(values: Array, out: Array) -> None:
    for i in range(out.size):
        out[i] = math.erf(values[i])


@loop(reads("float64"), writes("float64"))
def _gelu64(values: Array, out: Array) -> None:
    for i in range(out.size):
        x = values[i]
        out[i] = 0.0 if x == -math.inf else 0.5 * x * math.erfc(-x * math.sqrt(0.5))


@cache
def _interpolated(function: Callable[[float], float]) -> Array:
    """The coefficients of a polynomial that follows a function on [-1, 1], highest first."""
    points = np.cos(np.pi * (np.arange(_TERMS) + 0.5) / _TERMS)
    return np.linalg.solve(np.vander(points), [function(u) for u in points])


def _by_loops(single: Loop, followed: Callable[[float], float], double: Loop) -> Spelling:
    def spelling(x: Array) -> Array:
        out = np.empty(x.shape, x.dtype)
        if x.dtype == float32:
            single.run(x.ravel(), out.ravel(), _interpolated(followed))
        else:
            double.run(x.ravel(), out.ravel())
        return out

    return spelling


erf = _by_loops(_erf32, _erf_over_x, _erf64)
gelu = _by_loops(_gelu32, _root_of_tail, _gelu64)
