"""Keeps a kernel within the number of buffers that a GPU can bind."""

from monotensor.codegen.kernels.groups import Group, Use
from monotensor.codegen.kernels.views import coordinates
from monotensor.runtime.errors import BackendError
from monotensor.tensors.graph import Node


def cuts_for(group: Group, most_buffers: int) -> list[Node]:
    """Nothing if the group fits. Else the node to store: the one that takes the most buffers with it, and fits."""
    reads: dict[object, frozenset[Node]] = {}

    def stored_behind(use: Use) -> frozenset[Node]:
        if use.key not in reads:
            node, operands = group.members.get(use.key, (use.node, None))
            if operands is None:
                reads[use.key] = frozenset((node,))
            else:
                indices = [index for index, _ in group.lookups.values() if index.node in node.operands]
                reads[use.key] = frozenset[Node]().union(*map(stored_behind, (*operands, *indices)))
        return reads[use.key]

    roots = [Use(group.root, coordinates(group.axes), group.axes), *[use for use, _ in group.lookups.values()]]
    needed = 1 + len(frozenset[Node]().union(*map(stored_behind, roots)))
    if needed <= most_buffers:
        return []
    counts = {node: len(reads[key]) for key, (node, _) in group.members.items() if node is not group.target}
    fitting = [node for node, count in counts.items() if 1 < count < most_buffers]
    if fitting:
        return [max(fitting, key=counts.__getitem__)]
    if several := [node for node, count in counts.items() if count > 1]:
        return [min(several, key=counts.__getitem__)]
    raise BackendError(f"{group.target.op} needs {needed} buffers at once, and this device can bind {most_buffers}")
