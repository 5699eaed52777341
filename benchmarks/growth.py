"""Times tracing and compiling, in CPU seconds with an empty cache, as graphs of several kinds grow.

The last column is the time for one node of the largest graph over that of the smallest, so 1 is linear.
"""

import argparse
import gc
import os
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import monotensor as mt
from benchmarks import tables
from monotensor import nn
from monotensor.tensors.tensor import AnyTensor

Function = Callable[[AnyTensor], Any]
X = np.random.default_rng(0).uniform(-1, 1, (4, 16)).astype(np.float32)


def _weights(count: int) -> list[AnyTensor]:
    return [mt.tensor(w) for w in np.random.default_rng(1).uniform(-0.1, 0.1, (count, 16, 16)).astype(np.float32)]


def _repeated(step: Callable[[AnyTensor, int], AnyTensor], times: int) -> Function:
    def function(x: AnyTensor) -> AnyTensor:
        for number in range(times):
            x = step(x, number)
        return x

    return function


def chain(nodes: int) -> Function:
    return _repeated(lambda x, _: abs(x) * 0.5 - 0.25, nodes // 3)


def views(nodes: int) -> Function:
    return _repeated(lambda x, _: x.T[::-1].reshape(4, 16), nodes // 3)


def residual(nodes: int) -> Function:
    weights = _weights(nodes // 12)
    return _repeated(lambda x, at: x + nn.relu((x - x.mean(1, keepdims=True)) @ weights[at]) * 0.01, len(weights))


def concat(nodes: int) -> Function:
    return lambda x: mt.concat([x * (at + 2.0) for at in range(nodes // 3)])


def terms(nodes: int) -> Function:
    weights = _weights(nodes // 3)
    return lambda x: sum(x @ weight for weight in weights)


def recurrence(nodes: int) -> Function:
    (weight,) = _weights(1)

    def states(x: AnyTensor) -> AnyTensor:
        found = [x]
        for at in range(nodes // 4):
            found.append(mt.tanh(found[-1] @ weight + x[at % 4]))
        return mt.stack(found)

    return states


def gradient(nodes: int) -> Function:
    def loss(weight: AnyTensor, x: AnyTensor) -> AnyTensor:
        return _repeated(lambda h, _: mt.tanh(h @ weight + x), nodes // 10)(x).sum()

    (weight,) = _weights(1)
    return lambda x: mt.grad(loss)(weight, x)


def scan(nodes: int) -> Function:
    (weight,) = _weights(1)
    body = _repeated(lambda h, _: mt.tanh(h @ weight), nodes // 2)
    return lambda x: mt.scan(lambda h, row: (body(h + row), None), x, x)[0]


def outputs(nodes: int) -> Function:
    return lambda x: [x + row for row in [weight[0] for weight in _weights(nodes // 3)]]


def updates(nodes: int) -> Function:
    return _repeated(lambda x, at: x.at[at % 4].set(x[(at + 1) % 4] * 0.5 + 0.25), nodes // 6)


def training(nodes: int) -> Function:
    weights = {str(at): mt.Param(weight) for at, weight in enumerate(_weights(nodes // 12))}
    model = _repeated(lambda x, at: x + mt.tanh(x @ weights[str(at)].value), len(weights))

    def step(x: AnyTensor) -> AnyTensor:
        grads, loss = mt.grad(lambda: model(x).mean(), weights, return_value=True)()
        for name, weight in weights.items():
            weight.value = weight.value - 1e-4 * grads[name]
        return loss

    return step


def onnx(nodes: int) -> Function:
    from onnx import helper, numpy_helper

    names, steps, stored = ["x"], [], []
    for at, weight in enumerate(_weights(nodes // 4)):
        stored.append(numpy_helper.from_array(weight.numpy(), f"w{at}"))
        for kind, others in (("MatMul", [f"w{at}"]), ("Relu", []), ("Add", ["x"])):
            steps.append(helper.make_node(kind, [names[-1], *others], [f"v{len(names)}"]))
            names.append(f"v{len(names)}")
    ends = ([helper.make_tensor_value_info(name, 1, X.shape)] for name in (names[0], names[-1]))
    return mt.load_onnx(helper.make_model(helper.make_graph(steps, "long", *ends, stored)))


# Each gives a function of X, whose graph has about that many nodes.
KINDS = {
    kind.__name__: kind
    for kind in (chain, views, residual, concat, terms, recurrence, gradient, scan, outputs, updates, training, onnx)
}


def seconds(kind: str, nodes: int, backend: str) -> float:
    gc.collect()
    with TemporaryDirectory() as os.environ["MONOTENSOR_CACHE"]:
        start = time.process_time()
        mt.specialize(KINDS[kind](nodes), X, backend=backend)(X)
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[2000, 20000])
    parser.add_argument("--backend", default="ndarray")
    options = parser.parse_args()
    seconds("residual", 12, options.backend)  # imports the compiler
    tables.heading("Seconds to specialise", *[f"{nodes:,} nodes" for nodes in options.nodes], "Growth")
    for kind in options.only:
        times = [seconds(kind, nodes, options.backend) for nodes in options.nodes]
        growth = (times[-1] / options.nodes[-1]) / (times[0] / options.nodes[0])
        tables.row(kind, *map(tables.number, [*times, growth]))


if __name__ == "__main__":
    main()
