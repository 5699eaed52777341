"""Specialises a small classifier, checks it against eager mode, and times both."""

import time
import timeit
from collections.abc import Callable

import numpy as np

import monotensor as mt
from monotensor import B, Tensor, nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        self.hidden = nn.Linear(64, 128)
        self.norm = nn.LayerNorm(128)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor[B, 2]) -> Tensor[B, 2]:
        return self.head(nn.gelu(self.norm(self.hidden(x)))).softmax()


def microseconds(function: Callable[..., object], x: object) -> float:
    return 1e6 * min(timeit.repeat(lambda: function(x), number=50, repeat=5)) / 50


def main() -> None:
    model = Classifier()

    start = time.perf_counter()
    fast = mt.specialize(model, mt.Spec(("batch", 64)))
    print(f"Specialised a 64-128-10 classifier for any batch size in {time.perf_counter() - start:.2f} s\n")

    print("batch   eager, µs   specialised, µs   speed-up   largest difference")
    for batch in (1, 16, 256):
        array = np.random.default_rng(batch).standard_normal((batch, 64), np.float32)
        tensor = mt.tensor(array)

        expected, result = model(tensor).numpy(), fast(array)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        difference = np.abs(result - expected).max()

        eager, specialised = microseconds(model, tensor), microseconds(fast, array)
        print(f"{batch:5} {eager:11.1f} {specialised:17.1f} {eager / specialised:9.1f}× {difference:20.1e}")


if __name__ == "__main__":
    main()
