"""Makes a plan: traces one eager call, and writes it as a Python function that calls a backend's table directly."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, final

from monotensor.runtime.errors import TraceError
from monotensor.tensors.backend import Backend, Spelling, TableBackend
from monotensor.tensors.control import SCAN
from monotensor.tensors.dispatch import Handle
from monotensor.tensors.graph import INPUT, PROJECT, Graph, Node
from monotensor.tensors.ops import AnyOp, Elementwise
from monotensor.tensors.tensor import AnyTensor, Tensor
from monotensor.tensors.tracer import Tracer

_FILE = str(Path(__file__).with_name("<plan>"))  # in the package, so that an error still names the user's line


@final
class Planner(Tracer):
    """Expands the operations that the table leaves to their definitions, and refuses to touch any `State`."""

    base: TableBackend

    def __init__(self, base: TableBackend) -> None:
        super().__init__(base)
        self.arguments: list[Node] = []
        self.complex_operations = base.complex_operations

    def stand_in(self, value: Any, change: Callable[[AnyTensor], AnyTensor] = lambda x: x) -> Any:
        """The value with a new input for each of its tensors, after a `change`."""
        if isinstance(value, Handle):
            x = self.input(value.shape, value.dtype)
            self.arguments.append(x.native)
            return change(x)
        if isinstance(value, slice):
            return slice(*self.stand_in((value.start, value.stop, value.step), change))
        return type(value)([self.stand_in(x, change) for x in value]) if isinstance(value, tuple | list) else value

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        definition = self.base.definition(op, *operands, **attributes)
        if definition is not None and self.base.spelling(op, *operands, **attributes) is None:
            return definition(self, *operands, **attributes)
        if op in (Backend.reshape, Backend.broadcast_to) and attributes["shape"] == operands[0].shape:
            return operands[0]
        if op is Backend.permute and attributes["axes"] == tuple(range(operands[0].ndim)):
            return operands[0]
        return super().apply(op, *operands, **attributes)

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError("this call cannot be planned")

    adopt = read = write = call_module = refuse


def make_plan(
    backend: TableBackend, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any] | None:
    """A function from the arrays of a call like this one to its result. None if the call reads anything else."""
    planner = Planner(backend)
    try:
        with planner.active():
            args, values = planner.stand_in((args, list(kwargs.values())))
            result = function(*args, **dict(zip(kwargs, values, strict=True)))
            several = type(result) in (tuple, list)
            results = result if several else [result]
            if not all(isinstance(x, Tensor) for x in results):
                return None
            graph = Graph(tuple(planner.arguments), tuple(planner.lift(x).native for x in results))
        return partial(backend.call, plan_of(backend, graph, type(result) if several else None, tensors=True))
    except TraceError:
        return None


def _spelling(backend: TableBackend, node: Node) -> Spelling:
    attributes = dict(node.attributes)
    if node.op is PROJECT:
        return itemgetter(attributes["index"])
    if node.op is SCAN and attributes["length"]:
        attributes["step"] = plan_of(backend, attributes.pop("bodies")[0], tuple, tensors=False)
    spelling = None if "bodies" in attributes else backend.spelling(node.op, *node.operands, **attributes)
    if spelling is None:  # a constant, too: its values came from somewhere other than the arguments
        raise TraceError(f"{node.op} cannot be planned")
    return spelling


def plan_of(backend: TableBackend, graph: Graph, sequence: type | None, tensors: bool) -> Spelling:
    """A graph as a function of arrays. It gives tensors or arrays: a `sequence` of them, or else just one."""
    scope: dict[str, Any] = {"wrap": backend.wrap, "sequence": sequence}
    names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
    lines = [f"def plan({', '.join(names[node] for node in graph.inputs)}):"]
    for node, name in names.items():
        if node.op is INPUT:
            continue
        spelling, users = _spelling(backend, node), graph.users[node]
        private = node not in graph.outputs and all(isinstance(user.op, Elementwise) for user in users)
        if private and node.op is Backend.full and not node.shape:  # a number is made once
            scope[name] = backend.wrap(backend.call(spelling)).native
            continue
        scope[f"f{name}"] = spelling
        lines.append(f"{name} = f{name}({', '.join(names[operand] for operand in node.operands)})")
        if not node.shape and node.op is not SCAN and (users or not tensors):
            lines.append(f"{name} = wrap({name}).native")  # for rank 0, a table may give a scalar instead of an array
        spent = {x: None for x in node.operands if x.operands and graph.users[x][-1] is node and x not in graph.outputs}
        lines += [f"del {names[operand]}" for operand in spent]
    results = ", ".join(f"wrap({names[node]})" if tensors else names[node] for node in graph.outputs)
    lines.append(f"return sequence([{results}])" if sequence else f"return {results}")
    exec(_compiled("\n    ".join(lines)), scope)
    plan: Spelling = scope["plan"]
    return plan


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, _FILE, "exec")
