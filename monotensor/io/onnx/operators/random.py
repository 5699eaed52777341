"""Random draws. They come from `mt.random`, whose seed counts in the place of the attribute."""

from collections.abc import Sequence

import monotensor as mt
from monotensor.io.onnx.arrays import dtype_of
from monotensor.io.onnx.registry import Int, Operand, Raw, operator
from monotensor.tensors.tensor import AnyTensor


@operator("RandomUniform", "RandomUniformLike", random=True)
def uniform(
    like: Raw = None, *, shape: Sequence[int] = (), dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0
) -> AnyTensor:
    wanted = like.dtype if like is not None and not dtype else dtype_of(dtype or 1)
    return mt.random.uniform(shape if like is None else like.shape, low=low, high=high, dtype=wanted)


@operator("RandomNormal", "RandomNormalLike", random=True)
def normal(
    like: Raw = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0,
) -> AnyTensor:
    wanted = like.dtype if like is not None and not dtype else dtype_of(dtype or 1)
    return mt.random.normal(shape if like is None else like.shape, dtype=wanted) * scale + mean


@operator("Bernoulli", random=True)
def bernoulli(p: AnyTensor, *, dtype: int = 0, seed: float = 0) -> AnyTensor:
    return mt.random.bernoulli(p).astype(dtype_of(dtype) if dtype else p.dtype)


@operator("Multinomial", random=True)
def multinomial(logits: AnyTensor, *, sample_size: int = 1, dtype: int = 6, seed: float = 0) -> AnyTensor:
    return mt.random.categorical(logits, shape=(sample_size, logits.shape[0])).T.astype(dtype_of(dtype))


@operator("Dropout", outputs=2, random=True)
def dropout(x: AnyTensor, ratio: Operand = 0.5, training: Int = 0, *, seed: int = 0) -> tuple[AnyTensor, AnyTensor]:
    if not training:
        return x, mt.ones(x.shape, "bool")
    kept = mt.random.bernoulli(1 - ratio, x.shape)
    return mt.where(kept, x / (1 - ratio), 0).astype(x.dtype), kept
