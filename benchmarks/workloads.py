"""The rows that are timed against peers: a model, its inputs and its target."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

import monotensor as mt
from benchmarks import models
from examples import minilm
from monotensor import nn
from monotensor.tensors.module import members

Inputs = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Workload:
    """`target` is the ratio to reach over the best peer. Peers always get static shapes; we do unless `symbolic`."""

    title: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    target: float = 1.0
    symbolic: bool = False
    padded: bool = False

    @property
    def takes_tokens(self) -> bool:
        return self.model is models.minilm

    def inputs(self) -> Inputs:
        random = np.random.default_rng(1)
        if not self.takes_tokens:
            return (random.standard_normal(self.shape, np.float32),)
        batch, length = self.shape
        lengths = np.linspace(length, length // 4 if self.padded else length, batch).astype(int)
        mask = np.arange(length) < lengths[:, None]
        return random.integers(1000, minilm.Config.vocab_size, self.shape) * mask, mask

    def expected(self) -> np.ndarray:
        """What eager mode gives, to which every contender is held."""
        return self.model()(*map(mt.tensor, self.inputs())).numpy()

    def specialized(self, threads: int, symbolic: bool) -> "mt.Specialized":
        backend = mt.NdArray(threads=threads)
        if not symbolic:
            return mt.specialize(self.model(), *self.inputs(), backend=backend)
        if self.takes_tokens:
            return _symbolic_minilm(threads)
        shape = (*("batch", "seq")[: len(self.shape) - 1], self.shape[-1])
        return mt.specialize(self.model(), mt.Spec(shape), backend=backend)

    def flops(self) -> int:
        """The arithmetic of the matrix products, at every position, padding included."""
        positions = math.prod(self.shape if self.takes_tokens else self.shape[:-1])
        total = 0
        for _, layer in members(self.model()):
            if isinstance(layer, nn.Linear):
                total += 2 * positions * layer.in_features * layer.out_features
            elif isinstance(layer, minilm.SelfAttention):
                total += 4 * positions * self.shape[1] * layer.query.out_features
        return total

    def traffic(self, result: np.ndarray) -> int:
        """The bytes that any program must touch: the inputs, the matrices that it multiplies by, and the result."""
        matrices = [layer.weight.value for _, layer in members(self.model()) if isinstance(layer, nn.Linear)]
        return sum(np.asarray(array).nbytes for array in (*self.inputs(), *matrices, result))


@cache
def _symbolic_minilm(threads: int) -> "mt.Specialized":
    model = models.minilm()
    return mt.specialize(model, *minilm.specs(model.config), backend=mt.NdArray(threads=threads))


_policy = partial(models.mlp, 17, 64, 64, 6, activation=nn.Tanh)
_mlp = partial(models.mlp, 784, 256, 128, 10)
_odd_mlp = partial(models.mlp, 301, 173, 95, 7)
_transformer = partial(models.encoder, 64, 4, 2)
_minilm = partial(Workload, model=models.minilm, symbolic=True)

TUNED = {
    "policy": Workload("Policy MLP 17-64-64-6, batch 1", _policy, (1, 17), 4),
    "mlp-1": Workload("MLP 784-256-128-10, batch 1", _mlp, (1, 784), 1.6),
    "mlp-256": Workload("MLP 784-256-128-10, batch 256", _mlp, (256, 784), 1.0),
    "transformer": Workload("Encoder 64 wide, 2 layers, 32 tokens", _transformer, (1, 32, 64), 1.6),
    "minilm-16": _minilm("MiniLM-L6, 16 tokens", shape=(1, 16), target=1.4),
    "minilm-128": _minilm("MiniLM-L6, 128 tokens", shape=(1, 128), target=1.1),
    "linear": Workload("Linear 1024→1024, 1024 rows", partial(models.mlp, 1024, 1024), (1024, 1024), 1.15),
    "softmax": Workload("Softmax 512×1024", models.Softmax, (512, 1024), 1.3),
    "elementwise": Workload("Elementwise, 2²⁰ values", models.Elementwise, (2**20,), 2.2),
}

# The target of these is never to be slower. Do not tune the compiler to them.
UNTUNED = {
    "mlp-odd-3": Workload("MLP 301-173-95-7, batch 3", _odd_mlp, (3, 301)),
    "mlp-odd-77": Workload("MLP 301-173-95-7, symbolic batch 77", _odd_mlp, (77, 301), symbolic=True),
    "mlp-2561": Workload("MLP 784-256-128-10, batch 2561", _mlp, (2561, 784)),
    "transformer-odd": Workload("Encoder 120 wide, 3 layers, 3×45", partial(models.encoder, 120, 5, 3), (3, 45, 120)),
    "transformer-333": Workload("Encoder 64 wide, 2 layers, 333 tokens", _transformer, (1, 333, 64)),
    "minilm-7": _minilm("MiniLM-L6, 7 tokens", shape=(1, 7)),
    "minilm-397": _minilm("MiniLM-L6, 397 tokens", shape=(1, 397)),
    "minilm-padded": _minilm("MiniLM-L6, 11×43 tokens, padded", shape=(11, 43), padded=True),
    "linear-odd": Workload("Linear 1999→2503, 1021 rows", partial(models.mlp, 1999, 2503), (1021, 1999)),
    "linear-thin": Workload("Linear 4099→3001, 1 row", partial(models.mlp, 4099, 3001), (1, 4099)),
    "softmax-short": Workload("Softmax 20011×13", models.Softmax, (20011, 13)),
    "softmax-long": Workload("Softmax 101×50257", models.Softmax, (101, 50257)),
    "elementwise-odd": Workload("Elementwise, 10000019 values", models.Elementwise, (10_000_019,)),
}

WORKLOADS = TUNED | UNTUNED
