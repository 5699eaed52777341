"""The views through which a kernel reads narrow numbers. Like any view they are never stored, but done at each load."""

from typing import Any

from monotensor.tensors.dtypes import DType, float32, int32
from monotensor.tensors.graph import Node
from monotensor.tensors.ops import AnyOp, Type, View
from monotensor.tensors.symbolic import Shape, Size
from monotensor.tensors.tensor import AnyTensor

PER_WORD = {"int4": 8, "int8": 4, "float16": 2, "bfloat16": 2}


def _fields(op: AnyOp, words: AnyTensor, *, element: str, depth: Size) -> Type:
    return Type((*words.shape[:-3], depth, words.shape[-1]), int32 if element.startswith("int") else float32)


def _word_of(index: Shape, result: Shape, words: Shape, *, element: str, **_: Any) -> Shape:
    word, streams = index[-2] // PER_WORD[element], words[-3]
    return (*index[:-2], word % streams, word // streams, index[-1])


def _widened(op: AnyOp, x: AnyTensor, *, dtype: DType) -> Type:
    return Type(x.shape, dtype)


# (..., streams, words, columns) -> (..., depth, columns). Each int32 word holds a few steps of the depth, the first
# lowest, and the words are dealt out to the streams in turn.
FIELDS: View[...] = View(_fields, _word_of).named("fields")
# `astype`, to a type that holds every value.
WIDEN: View[...] = View(_widened, lambda index, *_, **__: index, lambda _, x, *, dtype: x.astype(dtype)).named("widen")


def encoded(node: Node) -> Node:
    """The numbers as they are stored, for a node that decodes them; any other node itself."""
    while node.op in (FIELDS, WIDEN):
        (node,) = node.operands
    return node
