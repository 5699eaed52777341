"""The rows that are timed against peers: a model, its inputs and its target."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import numpy as np

import monotensor as mt
from benchmarks import models
from examples import minilm
from monotensor import nn
from monotensor.tensors.module import members

Inputs = tuple[np.ndarray, ...]
MULTIPLYING = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.LSTM, nn.GRU)


@dataclass(frozen=True)
class Workload:
    """`target` is the ratio to reach over the best peer. Peers always get static shapes; we do unless `symbolic`."""

    title: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    target: float = 1.0
    symbolic: bool = False
    padded: bool = False
    varying: tuple[str | None, ...] = ()  # the symbolic axes, if not the batch and a sequence's length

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

    def specialized(self, threads: int, symbolic: bool, tune: bool = False) -> "mt.Specialized":
        backend = mt.NdArray(threads=threads, tune=tune)
        if not symbolic:
            return mt.specialize(self.model(), *self.inputs(), backend=backend)
        if self.takes_tokens:
            return _symbolic_minilm(threads)
        names = self.varying or ("batch", "seq")[: 1 if len(self.shape) == 4 else len(self.shape) - 1]
        shape = [name or size for name, size in zip_longest(names, self.shape)]
        return mt.specialize(self.model(), mt.Spec(tuple(shape)), backend=backend)

    def flops(self) -> int:
        """The arithmetic of the matrix products and of direct convolutions, at every position, padding included."""
        model, counts = copy.deepcopy(self.model()), []

        def counted(layer: nn.Module, forward: Callable[..., Any], x: mt.Tensor, *others: Any) -> Any:
            result = forward(x, *others)
            counts.append(_multiply_adds(layer, x, result))
            return result

        for _, layer in list(members(model)):
            if isinstance(layer, (*MULTIPLYING, minilm.SelfAttention)):
                layer.forward = partial(counted, layer, layer.forward)
        model(*map(mt.tensor, self.inputs()))
        return 2 * sum(counts)

    def traffic(self, result: np.ndarray) -> int:
        """The bytes that any program must touch: the inputs, the weights that it multiplies by, and the result."""
        weights = [weight for _, layer in members(self.model()) for weight in _weights(layer)]
        return sum(np.asarray(array).nbytes for array in (*self.inputs(), *weights, result))


def _weights(layer: object) -> list[mt.Tensor]:
    parameters = layer.parameters() if isinstance(layer, MULTIPLYING) else {}
    return [parameter.value for key, parameter in parameters.items() if key.startswith("weight")]


def _multiply_adds(layer: nn.Module, x: mt.Tensor, result: Any) -> int:
    """Those of one call, without what its own layers do. Each weight is used once at each position."""
    match layer:
        case minilm.SelfAttention():
            return 2 * x.size * x.shape[1]
        case nn.Conv2d():
            positions = result.size // layer.out_channels
        case nn.ConvTranspose2d():
            positions = x.size // layer.in_channels
        case _:
            positions = math.prod(x.shape[:-1])
    return positions * sum(weight.size for weight in _weights(layer))


@cache
def _symbolic_minilm(threads: int) -> "mt.Specialized":
    model = models.minilm()
    return mt.specialize(model, *minilm.specs(model.config), backend=mt.NdArray(threads=threads))


_policy = partial(models.mlp, 17, 64, 64, 6, activation=nn.Tanh)
_mlp = partial(models.mlp, 784, 256, 128, 10)
_odd_mlp = partial(models.mlp, 301, 173, 95, 7)
_transformer = partial(models.encoder, 64, 4, 2)
_minilm = partial(Workload, model=models.minilm, symbolic=True)
_lstm = partial(models.recurrent, "LSTM", 40, 64)
_wide_lstm = partial(models.recurrent, "LSTM", 257, 384, 2, bidirectional=True)
_unet = partial(models.unet, 16, 32, 64)
_any_image = partial(Workload, symbolic=True, varying=("batch", None, "height", "width"))

TUNED = {
    "policy": Workload("Policy MLP 17-64-64-6, batch 1", _policy, (1, 17), 4),
    "mlp-1": Workload("MLP 784-256-128-10, batch 1", _mlp, (1, 784), 1.6),
    "mlp-256": Workload("MLP 784-256-128-10, batch 256", _mlp, (256, 784), 1.0),
    "cnn": Workload("Small CNN on 28×28", models.cnn, (1, 1, 28, 28), 1.3),
    "kws": Workload("Keyword spotter on 49×10", models.keyword_spotter, (1, 1, 49, 10), 1.25),
    "lstm": Workload("LSTM 40→64, 100 steps", _lstm, (1, 100, 40), 1.6),
    "transformer": Workload("Encoder 64 wide, 2 layers, 32 tokens", _transformer, (1, 32, 64), 1.6),
    "minilm-16": _minilm("MiniLM-L6, 16 tokens", shape=(1, 16), target=1.4),
    "minilm-128": _minilm("MiniLM-L6, 128 tokens", shape=(1, 128), target=1.1),
    "resnet": Workload("ResNet-18, batch 1", models.resnet, (1, 3, 224, 224), 1.6),
    "linear": Workload("Linear 1024→1024, 1024 rows", partial(models.mlp, 1024, 1024), (1024, 1024), 1.15),
    "softmax": Workload("Softmax 512×1024", models.Softmax, (512, 1024), 1.3),
    "elementwise": Workload("Elementwise, 2²⁰ values", models.Elementwise, (2**20,), 2.2),
}

# The target of these is never to be slower. Do not tune the compiler to them.
UNTUNED = {
    "mlp-odd-3": Workload("MLP 301-173-95-7, batch 3", _odd_mlp, (3, 301)),
    "mlp-odd-77": Workload("MLP 301-173-95-7, symbolic batch 77", _odd_mlp, (77, 301), symbolic=True),
    "mlp-2561": Workload("MLP 784-256-128-10, batch 2561", _mlp, (2561, 784)),
    "cnn-odd": Workload("Small CNN on 45×37, batch 3", partial(models.cnn, 45, 37), (3, 1, 45, 37)),
    "cnn-67": Workload("Small CNN, symbolic batch 67", models.cnn, (67, 1, 28, 28), symbolic=True),
    "kws-odd": Workload("Keyword spotter on 101×13, batch 5", models.keyword_spotter, (5, 1, 101, 13)),
    "resnet-odd": Workload("ResNet-18 on 173×251", models.resnet, (1, 3, 173, 251)),
    "resnet-7": Workload("ResNet-18, symbolic batch 7", models.resnet, (7, 3, 224, 224), symbolic=True),
    "resnet-any": _any_image("ResNet-18, symbolic 2×199×301", models.resnet, (2, 3, 199, 301)),
    "mobile": Workload("Inverted residual blocks on 160×160", models.mobile, (1, 3, 160, 160)),
    "mobile-any": _any_image("Inverted residual blocks, symbolic 3×97×131", models.mobile, (3, 3, 97, 131)),
    "unet": Workload("U-Net 16-32-64 on 100×148", _unet, (1, 3, 100, 148)),
    "lstm-any": Workload("LSTM 40→64, symbolic 5×333", _lstm, (5, 333, 40), symbolic=True),
    "lstm-wide": Workload("Two-way LSTM 257→384, 2 layers, 8×61", _wide_lstm, (8, 61, 257)),
    "gru": Workload("GRU 33→96, 151 steps", partial(models.recurrent, "GRU", 33, 96), (1, 151, 33)),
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
