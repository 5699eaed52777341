"""The working memory that the kernels of whole rows need."""

from monotensor.tensors.graph import Node
from monotensor.tensors.ops import Type


def scratch_for(node: Node) -> tuple[Type, ...]:
    """The buffers that follow those which the kernel reads."""
    return ()
