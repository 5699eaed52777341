"""Limits on gradients, which are a dict of tensors as `mt.grad` gives."""

from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import TypeVar

from monotensor.optim.checks import check_range
from monotensor.runtime.errors import DTypeError
from monotensor.tensors.dtypes import working
from monotensor.tensors.functions.complexes import squared_size
from monotensor.tensors.functions.operands import as_tensor, is_tensor
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.tensor import AnyTensor

Key = TypeVar("Key")


def as_gradients(what: str, grads: Mapping[Key, AnyTensor]) -> dict[Key, AnyTensor]:
    if not isinstance(grads, Mapping) or not grads:
        found = "an empty one" if isinstance(grads, Mapping) else f"a {type(grads).__name__}"
        hint = "; unpack `grads, loss = ...` first" if isinstance(grads, tuple) else ""
        raise DTypeError(f"{what} needs a dict of gradients, from mt.grad(f, model.parameters())(), not {found}{hint}")
    return {key: as_tensor(grad) for key, grad in grads.items()}


def global_norm(grads: Mapping[Key, AnyTensor]) -> AnyTensor:
    """The Euclidean norm of all the gradients as one vector. That of 16-bit floats is float32."""
    tensors = as_gradients("global_norm", grads).values()
    total: AnyTensor = reduce(add, [squared_size(widened(grad)).sum() for grad in tensors])
    return total.sqrt()


def clip_by_norm(grads: Mapping[Key, AnyTensor], max_norm: float | AnyTensor) -> dict[Key, AnyTensor]:
    """The gradients, scaled down by one factor if their `global_norm` exceeds `max_norm`."""
    if not is_tensor(max_norm):
        check_range(max_norm=max_norm)
    tensors = as_gradients("clip_by_norm", grads)
    factor = (max_norm / (global_norm(tensors) + 1e-6)).minimum(1)
    return {
        key: (widened(grad) * factor.astype(working(grad.dtype))).astype(grad.dtype) for key, grad in tensors.items()
    }


def clip_by_value(grads: Mapping[Key, AnyTensor], limit: float | AnyTensor) -> dict[Key, AnyTensor]:
    """The gradients with each element held between `-limit` and `limit`."""
    if not is_tensor(limit):
        check_range(limit=limit)
    return {key: grad.clip(-limit, limit) for key, grad in as_gradients("clip_by_value", grads).items()}
