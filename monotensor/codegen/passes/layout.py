"""Keeps the channels last from one convolution to the next, while the graph that the user wrote stays NCHW.

A lowered convolution is `first(y)`, where `y` has its channels last and `first` is a permutation. That is moved
through whatever follows, `f(first(y)) -> first(f'(y))`, until the next convolution's `last` cancels it.
"""

from typing import Any

from monotensor.codegen.passes.rewrite import Rewriter
from monotensor.tensors.backend import Backend
from monotensor.tensors.graph import Node
from monotensor.tensors.ops import Elementwise, Reduction
from monotensor.tensors.tensor import AnyTensor

_PER_AXIS = {Backend.pad: ("widths",), Backend.strided_slice: ("starts", "steps", "shape")}
_WITH_AXES = (Backend.concat, Backend.pool, Backend.unpool)


def _to_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _to_first(rank: int) -> tuple[int, ...]:
    return 0, rank - 1, *range(1, rank - 1)


def last(x: AnyTensor) -> AnyTensor:
    return x.permute(_to_last(x.ndim))


class ChannelsLast:
    """The rule, with the nodes whose channels it has put last."""

    def __init__(self) -> None:
        self._nodes: set[Node] = set()

    def first(self, y: AnyTensor) -> AnyTensor:
        self._nodes.add(y.native)
        return y.permute(_to_first(y.ndim))

    def _is_first(self, node: Node, rank: int) -> bool:
        permuted = node.op is Backend.permute and node.attributes["axes"] == _to_first(rank)
        return permuted and node.operands[0] in self._nodes

    def __call__(self, t: Rewriter, node: Node) -> AnyTensor | None:
        op, rank = node.op, len(node.shape)
        movable = isinstance(op, Elementwise | Reduction) or op in _PER_AXIS or op in _WITH_AXES
        if not movable or not any(self._is_first(operand, rank) for operand in node.operands):
            return None
        attributes: dict[str, Any] = dict(node.attributes)
        moved = _to_first(rank)  # where each axis goes
        for name in _PER_AXIS.get(op, ()):
            attributes[name] = tuple(attributes[name][axis] for axis in _to_last(rank))
        if "axis" in attributes:
            attributes["axis"] = moved[attributes["axis"]]
        if "axes" in attributes:
            axes = [moved[axis] for axis in attributes["axes"]]
            attributes["axes"] = tuple(sorted(axes) if isinstance(op, Reduction) else axes)
        operands = [last(x.reshape(*[1] * (rank - x.ndim), *x.shape)) if x.ndim else x for x in t.operands(node)]
        return self.first(t.apply(op, *operands, **attributes))
