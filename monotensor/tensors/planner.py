"""Makes a plan: traces one eager call, and writes it as a Python function that calls a backend's table directly."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, final

from monotensor.runtime.errors import TraceError
from monotensor.tensors.backend import Backend, TableBackend
from monotensor.tensors.dispatch import Handle
from monotensor.tensors.graph import INPUT, Graph, Node
from monotensor.tensors.ops import AnyOp, View
from monotensor.tensors.tensor import AnyTensor, Tensor
from monotensor.tensors.tracer import Tracer

_FILE = str(Path(__file__).with_name("<plan>"))  # in the package, so that an error still names the user's line


@final
class _Planner(Tracer):
    """Records only what the table spells, and refuses any value that is not an argument."""

    base: TableBackend

    def __init__(self, base: TableBackend) -> None:
        super().__init__(base)
        self.arguments: list[Node] = []

    def stand_in(self, value: Any) -> Any:
        if isinstance(value, Handle):
            x = self.input(value.shape, value.dtype)
            self.arguments.append(x.native)
            return x
        if isinstance(value, slice):
            return slice(*self.stand_in((value.start, value.stop, value.step)))
        return type(value)(map(self.stand_in, value)) if isinstance(value, tuple | list) else value

    def apply(self, op: AnyOp, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        if self.base.spelling(op, *operands, **attributes) is None:
            return self.refuse() if op.definition is None else op.definition(self, *operands, **attributes)
        if op in (Backend.reshape, Backend.broadcast_to) and attributes["shape"] == operands[0].shape:
            return operands[0]
        if op is Backend.permute and attributes["axes"] == tuple(range(operands[0].ndim)):
            return operands[0]
        return super().apply(op, *operands, **attributes)

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError("this call cannot be planned")

    from_numpy = adopt = read = write = call_module = refuse


def make_plan(
    backend: TableBackend, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any] | None:
    """A function from the arrays of a call like this one to its result. None if the call reads anything else."""
    planner = _Planner(backend)
    try:
        with planner.active():
            args, values = planner.stand_in((args, list(kwargs.values())))
            result = function(*args, **dict(zip(kwargs, values, strict=True)))
            several = type(result) in (tuple, list)
            results = result if several else [result]
            if not all(isinstance(x, Tensor) for x in results):
                return None
            graph = Graph(tuple(planner.arguments), tuple(planner.lift(x).native for x in results))
    except TraceError:
        return None
    scope: dict[str, Any] = {"wrap": backend.wrap, "gathered": type(result)}
    exec(_compiled(_source(backend, graph, scope, several)), scope)
    return partial(backend.call, scope["plan"])


def _source(backend: TableBackend, graph: Graph, scope: dict[str, Any], several: bool) -> str:
    """The text of the function `plan`. What it names is added to `scope`."""
    names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
    lines = [f"def plan({', '.join(names[node] for node in graph.inputs)}):"]
    for node, name in names.items():
        if node.op is INPUT:
            continue
        spelling = scope[f"f{name}"] = backend.spelling(node.op, *node.operands, **node.attributes)
        assert spelling is not None
        private = node not in graph.outputs and not any(isinstance(user.op, View) for user in graph.users[node])
        if private and not node.operands and not node.shape:  # a number, which is made once
            scope[name] = backend.wrap(backend.call(spelling)).native
            continue
        value = f"f{name}({', '.join(names[operand] for operand in node.operands)})"
        # For rank 0 a table may give a scalar, which `wrap` turns into the array that the next function expects.
        lines.append(f"{name} = {value}" if node.shape or not graph.users[node] else f"{name} = wrap({value}).native")
        spent = {x: None for x in node.operands if x.operands and graph.users[x][-1] is node and x not in graph.outputs}
        lines += [f"del {names[operand]}" for operand in spent]
    results = "".join(f"wrap({names[node]})" + "," * several for node in graph.outputs)
    return "\n    ".join([*lines, f"return gathered([{results}])" if several else f"return {results}"])


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, _FILE, "exec")
