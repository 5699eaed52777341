"""`OnnxModel`: an imported graph as a module, with its weights as parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, final

import monotensor as mt
from monotensor.io.onnx.graph import Graph
from monotensor.io.onnx.inputs import changed
from monotensor.io.onnx.reading import Model
from monotensor.io.onnx.registry import Operator
from monotensor.io.onnx.values import Known, UnknownValueError, as_result
from monotensor.runtime.errors import DTypeError
from monotensor.tensors.dispatch import Transform, backend_for
from monotensor.tensors.module import Module, members
from monotensor.tensors.state import Param, State
from monotensor.tensors.symbolic import Dim, same

_FEW_SETTINGS = 64  # the most elements of a float constant that may decide a shape, as the scales of a resize do


@final
class OnnxModel(Module):
    """Called with the graph's inputs, in order or by name. It gives the output, or a tuple if there are several."""

    def __init__(
        self, model: Model, dims: Mapping[str, int | Dim], specs: Mapping[str, mt.Spec], const: Mapping[str, Any]
    ) -> None:
        inputs = changed(model.inputs, dims, specs, const)
        self._graph = model.graph
        self._fixed = {name: inputs[name].constant(value) for name, value in const.items()}
        self._inputs = {name: x for name, x in inputs.items() if name not in const}
        self.input_specs = {name: x.spec for name, x in self._inputs.items()}
        self.output_names = model.graph.outputs
        self.weights = _make_weights(model.graph)

    def forward(self, /, *args: Any, **named: Any) -> Any:
        given = self._bound(args, named)
        backend = backend_for(
            [
                *given.values(),
                *[state.stored for _, state in islice(members(self.weights), 2) if isinstance(state, State)],
            ]
        )
        with mt.use_backend(backend.base if isinstance(backend, Transform) else backend):
            values = {name: x.checked(given.get(name)) for name, x in self._inputs.items()} | self._fixed
            try:
                results = self._graph.run({}, [values[name] for name in self._graph.inputs])
            except UnknownValueError as error:
                names = [self._graph.inputs[at] for at in sorted(map(int, error.sources))]
                raise UnknownValueError(f"{error.message}. {_advice(names)}", names) from None
            tensors = tuple(map(as_result, results))
        return tensors[0] if len(tensors) == 1 else tensors

    def product_weights(self) -> Iterator[tuple[State, int, bool]]:
        """What `mt.quantize` narrows: each weight with the axis of its outputs, and whether it is a table."""
        for graph in self._graph.with_subgraphs():
            for node in graph.nodes:
                is_table = node.name == "Gather" and node.attributes.get("axis", 0) == 0
                takes_one = is_table or node.weight_axis is not None
                if takes_one and isinstance(weight := graph.constants.get(node.inputs[not is_table]), Param):
                    shape = weight.stored.shape
                    depthwise = node.attributes.get("group", 1) > 1 and same(shape[1], 1)
                    if len(shape) == 2 or (node.name == "Conv" and not depthwise):
                        yield weight, node.weight_axis or 0, is_table

    def _bound(self, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._inputs, args, strict=False))
        problems = [f"got {len(args)} arguments"] * (len(args) > len(self._inputs))
        problems += [f"got {name!r} twice" for name in named if name in given]
        problems += [f"has no {name!r}" for name in named if name not in self._inputs]
        given |= named
        problems += [f"is missing {name!r}" for name, x in self._inputs.items() if name not in given and not x.optional]
        if problems:
            raise DTypeError(f"the model takes ({', '.join(self._inputs)}), but {', and '.join(problems)}")
        return given

    def __repr__(self) -> str:
        count = sum(int(parameter.stored.size) for parameter in self.parameters().values())
        lines = [f"OnnxModel  # {count:,} parameters", *[f"{name}: {x}" for name, x in self.input_specs.items()]]
        return "\n  ".join([*lines, f"returns {', '.join(self.output_names)}"])


def _advice(inputs: list[str]) -> str:
    if not inputs:
        return "It depends on run-time sizes; fix them with dims= in load_onnx, or --dim in the command"
    return (
        f"It comes from the input {' and '.join(inputs)}, and no shape in a program depends on data. If that input is "
        f"always the same, fix it with const= in load_onnx, or --const {inputs[0]}=VALUE; if not, run the model eagerly"
    )


def _make_weights(root: Graph) -> dict[str, State]:
    """Turn the float initialisers into `Param`s, except single numbers and settings that decide shapes."""
    graphs = list(root.with_subgraphs())
    settings: set[str] = set()
    statistics: set[str] = set()
    for node in [node for graph in graphs for node in graph.nodes][::-1]:
        if isinstance(meaning := node.meaning, Operator):
            settings.update(name for at, name in enumerate(node.inputs) if meaning.needs_known(at))
            if settings.intersection(filter(None, node.outputs)) and meaning.name not in ("Shape", "Size"):
                settings.update(node.inputs)
            if meaning.name == "BatchNormalization":
                statistics.update(node.inputs[3:])
    weights: dict[str, State] = {}
    backend = backend_for(())
    for graph in graphs:
        for name, known in graph.constants.items():
            if not isinstance(known, Known) or known.dtype.kind != "f" or not known.shape:
                continue
            if name not in settings or known.array.size > _FEW_SETTINGS:
                state = (State if name in statistics else Param)(backend.from_numpy(known.array))
                key = name if name not in weights else f"{name}.{len(weights)}"  # branches may use one name
                graph.constants[name] = weights[key] = state
    return weights
