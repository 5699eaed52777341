"""A graph as a native program that takes and gives tensors, and updates `State` in place."""

from collections.abc import Sequence
from operator import attrgetter
from typing import final

from monotensor.backends.ndarray import native
from monotensor.backends.ndarray.backend import NdArray
from monotensor.codegen.passes import optimise
from monotensor.codegen.plan import plan_program
from monotensor.codegen.source import Source
from monotensor.codegen.target import host_target
from monotensor.runtime.session import Session
from monotensor.tensors.graph import Graph
from monotensor.tensors.tensor import AnyTensor, Tensor

_native = attrgetter("native")


@final
class Compiled:
    def __init__(self, graph: Graph, updated: int, backend: NdArray) -> None:
        self._backend, self.plan = backend, plan_program(Source.of(optimise(graph, backend), updated))
        self._fixed = len(graph.inputs) - updated
        loaded = native.load(self.plan, native.lay_out_weights(self.plan), host_target(), backend.threads)
        self._run = Session(loaded.program).__call__

    def __call__(self, inputs: Sequence[AnyTensor]) -> list[AnyTensor]:
        backend = self._backend
        results = [Tensor(x, backend, x.shape, x.dtype) for x in self._run(*map(_native, inputs))]
        return [*results, *inputs[self._fixed :]]
