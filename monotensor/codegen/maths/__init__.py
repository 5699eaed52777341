"""Mathematical functions written in loop IR, for float32 and float64 at any number of lanes."""

import math
from collections.abc import Callable

from monotensor.codegen.loops.builder import Builder, Value
from monotensor.tensors.dtypes import int32, int64


def exp(k: Builder, x: Value) -> Value:
    integer, bits, bias, limit = (int32, 23, 127, 110) if x.dtype.itemsize == 4 else (int64, 52, 1023, 760)
    x = k.lesser(limit, k.greater(-limit, x))
    n = k.compute("round", x * (1 / math.log(2)))
    r = k.mul_add(n, 0.693359375 - math.log(2), k.mul_add(n, -0.693359375, x))
    total = k.constant(0, x.dtype)
    for power in reversed(range(2 * x.dtype.itemsize)):
        total = k.mul_add(total, r, 1 / math.factorial(power))
    whole = n.convert(integer)
    for part in (whole >> 1, whole - (whole >> 1)):
        total = total * ((part + bias) << bits).bitcast(x.dtype)
    return total


def exp_nonpositive(k: Builder, x: Value) -> Value:
    return exp(k, x)


def sigmoid(k: Builder, x: Value) -> Value:
    return 1 / (1 + exp(k, -x))


def tanh(k: Builder, x: Value) -> Value:
    return 2 * sigmoid(k, x + x) - 1


def gelu(k: Builder, x: Value) -> Value:
    """Phi(x) = 1/2 + phi(x) * (x + x**3/3 + x**5/15 + ...)."""
    near = k.lesser(5.5, k.greater(-5.5, x))
    total = k.constant(1, x.dtype)
    for odd in range(99, 1, -2):
        total = k.mul_add(total, near * near * (1 / odd), 1)
    share = 0.5 + total * near * exp(k, -0.5 * near * near) * (2 * math.pi) ** -0.5
    return k.select(x < -5.5, 0, x * share)


def pow(k: Builder, base: Value, exponent: Value) -> Value:
    raise NotImplementedError("pow of floats")


def floor_divide(k: Builder, a: Value, b: Value) -> Value:
    return k.compute("floor", a / b)


def remainder(k: Builder, a: Value, b: Value) -> Value:
    return a - floor_divide(k, a, b) * b


FUNCTIONS: dict[str, Callable[..., Value]] = {"exp": exp, "tanh": tanh, "sigmoid": sigmoid, "gelu": gelu}
