"""The training problems, and one Adam step of each, ours and the peers', from NumPy arrays to the loss."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import monotensor as mt
from benchmarks import models
from monotensor import nn, optim

Step = Callable[[np.ndarray, np.ndarray], Any]
RATE = 1e-3


@dataclass(frozen=True)
class Problem:
    """With `classes` the loss is the cross-entropy, and else the mean squared error. `target` is the ratio to reach."""

    title: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: int = 0
    target: float = 1.0
    width: int = 0  # of each step of the result, if that is a sequence
    tokens: int = 0  # how many there are to choose from, if the input is tokens

    def batch(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(seed)
        x = random.integers(0, self.tokens, self.shape) if self.tokens else random.standard_normal(self.shape, "f4")
        if self.classes:
            return x, random.integers(0, self.classes, self.shape[0])
        return x, random.standard_normal((*x.shape[:2], self.width), "f4")

    def eager(self) -> Step:
        """Our step, on a copy of the model."""
        model = copy.deepcopy(self.model()).train()
        adam, loss = optim.Adam(model.parameters(), RATE), nn.cross_entropy if self.classes else nn.mse_loss

        def step(x: Any, y: Any) -> Any:
            grads, value = mt.grad(lambda: loss(model(x), y), model.parameters(), return_value=True)()
            adam.step(grads)
            return value

        return step

    def specialized(self, threads: int | None = None) -> "mt.Specialized":
        return mt.specialize(self.eager(), *self.batch(), backend=mt.NdArray(threads), training=True)


def jitted(problem: Problem) -> Step:
    return mt.jit(problem.eager())


def pytorch(problem: Problem, compiled: bool = False) -> Step:
    """With the fused Adam, which is the quickest on a CPU; and if it has convolutions, with the channels last."""
    import torch
    from torch.nn import functional

    from benchmarks.torch_models import twin

    model = twin(problem.model()).train().requires_grad_()
    model = model.to(memory_format=torch.channels_last) if len(problem.shape) == 4 else model
    adam = torch.optim.Adam(model.parameters(), RATE, fused=True)
    criterion = functional.cross_entropy if problem.classes else functional.mse_loss

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return criterion(model(x), y)

    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, dynamic=False)

    def step(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        adam.zero_grad()
        value = loss(torch.from_numpy(x), torch.from_numpy(y))
        value.backward()
        adam.step()
        return value.detach().numpy()

    return step


def jax_jit(problem: Problem) -> Step:
    """The whole step under one `jax.jit`, which is given the buffers of the weights and the moments to overwrite."""
    import jax
    from jax import numpy as jnp

    from benchmarks.jax_models import run

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    model = problem.model()
    names = {parameter: name for name, parameter in model.parameters().items()}

    def loss(weights: dict[str, jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
        result = run(model, lambda parameter: weights[names[parameter]], x)
        if problem.classes:
            return -jnp.take_along_axis(jax.nn.log_softmax(result), y[:, None], 1).mean()
        return jnp.square(result - y).mean()

    @partial(jax.jit, donate_argnums=0)
    def update(held: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        weights, means, squares, count = *held[:3], held[3] + 1
        value, grads = jax.value_and_grad(loss)(weights, x, y)
        means = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad, means, grads)
        squares = jax.tree.map(lambda square, grad: 0.999 * square + 0.001 * grad * grad, squares, grads)
        size, correction = RATE / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
        weights = jax.tree.map(
            lambda w, m, s: w - size * m / (jnp.sqrt(s) * correction + 1e-8), weights, means, squares
        )
        return (weights, means, squares, count), value

    first = {name: jnp.array(parameter.value.numpy()) for parameter, name in names.items()}
    held = (first, jax.tree.map(jnp.zeros_like, first), jax.tree.map(jnp.zeros_like, first), jnp.float32(0))

    def step(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        nonlocal held
        held, value = update(held, x, y)
        return np.asarray(value)

    return step


PEERS = {"JAX": jax_jit, "PyTorch": pytorch, "torch.compile": partial(pytorch, compiled=True)}

_mlp, _encoder, _lstm = models.mlp, models.encoder, partial(models.recurrent, "LSTM")

TUNED = {
    "mlp": Problem("MLP 784-256-128-10, batch 128", partial(_mlp, 784, 256, 128, 10), (128, 784), 10, 2),
    "cnn": Problem("Small CNN on 28×28, batch 64", models.cnn, (64, 1, 28, 28), 10, 2.5),
    "transformer": Problem(
        "Encoder 64 wide, 2 layers, 16×32", partial(_encoder, 64, 4, 2), (16, 32, 64), width=64, target=2.5
    ),
    "lstm": Problem("LSTM 40→64, 32×100", partial(_lstm, 40, 64), (32, 100, 40), width=64, target=2),
}

# The target of these is never to be slower. Do not tune the compiler to them.
UNTUNED = {
    "mlp-odd": Problem("MLP 301-173-95-7, batch 77", partial(_mlp, 301, 173, 95, 7), (77, 301), 7),
    "mlp-large": Problem("MLP 1000-1500-1500-100, batch 300", partial(_mlp, 1000, 1500, 1500, 100), (300, 1000), 100),
    "cnn-odd": Problem("Small CNN on 45×37, batch 19", partial(models.cnn, 45, 37), (19, 1, 45, 37), 10),
    "kws": Problem("Keyword spotter on 49×10, batch 32", models.keyword_spotter, (32, 1, 49, 10), 12),
    "resnet": Problem("ResNet-18 on 64×64, batch 8", models.resnet, (8, 3, 64, 64), 1000),
    "transformer-odd": Problem(
        "Encoder 120 wide, 3 layers, 5×145", partial(_encoder, 120, 5, 3), (5, 145, 120), width=120
    ),
    "words": Problem("Embedding 20000×96, encoder, 12×50", models.words, (12, 50), width=96, tokens=20000),
    "lstm-wide": Problem("LSTM 97→200, 2 layers, 11×61", partial(_lstm, 97, 200, 2), (11, 61, 97), width=200),
    "gru": Problem("GRU 33→96, 24×70", partial(models.recurrent, "GRU", 33, 96), (24, 70, 33), width=96),
}

PROBLEMS = TUNED | UNTUNED
