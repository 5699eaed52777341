"""Calls that NumPy and PyTorch spell differently, for the peers of op cases. Each takes the namespace first."""

from typing import Any

import numpy as np

from monotensor.testing.operands import Array, Function, Namespace


def named(name: str, **options: Any) -> Function:
    """The function of this name in either library."""
    return lambda xp, *operands: getattr(xp, name)(*operands, **options)


def either(numpy: Function, torch: Function) -> Function:
    """`numpy` takes the operands, and `torch` its namespace before them."""
    return lambda xp, *operands: numpy(*operands) if xp is np else torch(xp, *operands)


def functional(name: str, **options: Any) -> Function:
    """A function of `torch.nn.functional`, which NumPy lacks."""
    return lambda xp, *operands: getattr(xp.nn.functional, name)(*operands, **options)


def cast(dtype: str) -> Function:
    return either(lambda x: x.astype(dtype), lambda xp, x: x.to(getattr(xp, dtype), copy=True))


def reduction(name: str, axis: Any) -> Function:
    if name in ("var", "std"):
        return named(name, axis=axis, correction=0)
    torch_name = {"max": "amax", "min": "amin"}.get(name, name)
    return either(lambda x: getattr(x, name)(axis), lambda xp, x: getattr(xp, torch_name)(x, axis))


def attention(causal: bool = False, scale: Any = None) -> Function:
    """PyTorch's causal mask is ours only where there are as many queries as keys."""

    def call(xp: Namespace, q: Array, k: Array, v: Array, mask: Array = None) -> Array:
        if mask is not None and causal:
            mask = mask.masked_fill(xp.ones(q.shape[-2], k.shape[-2], dtype=xp.bool).triu(1), -np.inf)
        plain = xp.nn.functional.scaled_dot_product_attention
        return plain(q, k, v, mask, is_causal=causal and mask is None, scale=scale)

    return call
