"""Dropout, of single elements and of whole channels."""

from monotensor.tensors.tensor import B, D, Tensor


def dropout(x: Tensor[B, D], p: float = 0.5, training: bool = True) -> Tensor[B, D]:
    if not training or p == 0:
        return x
    raise NotImplementedError("dropout while training needs mt.random")
