"""What a program is made from: traced entry points that share one graph, and so their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from monotensor.runtime.trees import LEAF, Tree, take_apart
from monotensor.tensors.graph import Graph
from monotensor.tensors.guards import Guard
from monotensor.tensors.symbolic import Dim


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """One function. Its graph takes the inputs and then the state in `reads`, and gives results and then `writes`."""

    name: str
    parameters: dict[str, Tree]
    returns: Tree
    inputs: tuple[str, ...]  # the name of each tensor in the parameters
    outputs: int
    sizes: tuple[Dim, ...]
    guards: tuple[Guard, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    overwrites: int = 0  # how many of the last inputs are replaced in place, by as many outputs after the results


@dataclass(frozen=True)
class Reduced:
    """A lower precision that was asked for, with the bytes of the weights before, and the error on random inputs."""

    precision: str
    float32_bytes: int
    error: float | None

    def describe(self, weight_bytes: int) -> str:
        error = "not measured" if self.error is None else f"{self.error:.1e} of the results on random inputs"
        return (
            f"{self.precision}: {weight_bytes:,} bytes of weights against {self.float32_bytes:,}; the error is {error}"
        )


@dataclass(frozen=True, eq=False)
class Source:
    graph: Graph  # the inputs and outputs of every entry point, one after another
    entries: tuple[EntryPoint, ...]
    state: dict[str, NDArray[Any]]  # what a session holds at first
    reduced: Reduced | None = None

    @staticmethod
    def of(graph: Graph, overwrites: int = 0) -> "Source":
        """One entry point without state, which takes the graph's inputs in order and gives a tuple."""
        names = tuple(f"input{number}" for number in range(len(graph.inputs)))
        returns = take_apart(results := graph.outputs[: len(graph.outputs) - overwrites], "result", [])
        sizes = {size.key: size for node in graph.inputs for size in node.shape if isinstance(size, Dim)}
        counts = len(results), tuple(sizes.values())
        entry = EntryPoint(
            "a jitted function", dict.fromkeys(names, LEAF), returns, names, *counts, (), (), (), overwrites
        )
        return Source(graph, (entry,), {})

    def __iter__(self) -> Iterator[tuple[EntryPoint, Graph]]:
        inputs, outputs = self.graph.inputs, self.graph.outputs
        for entry in self.entries:
            taken, given = len(entry.inputs) + len(entry.reads), entry.outputs + entry.overwrites + len(entry.writes)
            yield entry, Graph(inputs[:taken], outputs[:given])
            inputs, outputs = inputs[taken:], outputs[given:]
