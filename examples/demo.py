"""Trains a small classifier of digits, specialises it, checks it against eager mode, and times both."""

import time
import timeit
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import monotensor as mt
from monotensor import B, Tensor, nn, optim

FONT = """
###  #  ### ### # # ### ### ### ### ###
# # ##    #   # # # #   #     # # # # #
# #  #  ###  ## ### ### ###  #  ### ###
# #  #  #     #   #   # # #  #  # #   #
### ### ### ###   # ### ###  #  ### ###
"""


class Classifier(nn.Module):
    def __init__(self) -> None:
        self.hidden = nn.Linear(64, 128)
        self.norm = nn.LayerNorm(128)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor[B, 2]) -> Tensor[B, 2]:
        return self.head(nn.gelu(self.norm(self.hidden(x))))


def digits(count: int, seed: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Noisy 8×8 images with a 3×5 digit anywhere in them, and their labels."""
    ink = np.array([[mark == "#" for mark in row] for row in FONT.strip().splitlines()])
    generator = np.random.default_rng(seed)
    images = 0.15 * generator.standard_normal((count, 8, 8), np.float32)
    labels, tops, lefts = (generator.integers(limit, size=count) for limit in (10, 4, 6))
    for image, label, top, left in zip(images, labels, tops, lefts, strict=True):
        image[top : top + 5, left : left + 3] += ink[:, 4 * label : 4 * label + 3]
    return images.reshape(count, 64), labels


def microseconds(function: Callable[..., object], x: object) -> float:
    return 1e6 * min(timeit.repeat(lambda: function(x), number=50, repeat=5)) / 50


def main() -> None:
    model, (images, labels) = Classifier(), digits(1000, seed=1)

    start = time.perf_counter()
    adam = optim.Adam(model.parameters(), lr=0.02, schedule=optim.cosine_decay(5 * 400))
    mt.fit(model, adam, nn.cross_entropy, digits(400 * 128, seed=0), epochs=5, batch_size=128)
    print(f"Trained a 64-128-10 classifier on noisy digits in {time.perf_counter() - start:.2f} s")

    start = time.perf_counter()
    fast = mt.specialize(model, mt.Spec(("batch", 64)))
    print(f"Specialised it for any batch size in {time.perf_counter() - start:.2f} s")
    print(f"It reads {(fast(images).argmax(axis=1) == labels).mean():.1%} of {len(labels)} new digits right\n")

    print("batch   eager, µs   specialised, µs   speed-up   largest difference")
    for batch in (1, 16, 256):
        array = images[:batch]
        tensor = mt.tensor(array)

        expected, result = model(tensor).numpy(), fast(array)
        np.testing.assert_allclose(result, expected, atol=1e-4)
        difference = np.abs(result - expected).max()

        eager, specialised = microseconds(model, tensor), microseconds(fast, array)
        print(f"{batch:5} {eager:11.1f} {specialised:17.1f} {eager / specialised:9.1f}× {difference:20.1e}")


if __name__ == "__main__":
    main()
