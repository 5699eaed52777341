"""Trains a small network on scikit-learn's digits, and builds it for the page beside this file.

    python examples/browser/train.py
    python -m http.server --bind 127.0.0.1 --directory examples/browser

The data are the 1,797 images of 8×8 from E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten Digits.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import monotensor as mt
from monotensor import B, Tensor, nn, optim

BUILD = Path(__file__).with_name("build")
HELD_OUT = 300
COPIES = 12  # of each image, each distorted in its own way


class Digits(nn.Module):
    def __init__(self) -> None:
        self.filters = nn.Conv2d(1, 16, 3, padding=1)
        self.hidden = nn.Linear(16 * 8 * 8, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, ink: Tensor[B, 3]) -> Tensor[B, 2]:
        return self.head(nn.relu(self.hidden(nn.relu(self.filters(ink[:, None])).flatten(1))))


def distorted(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Slanted, stretched, moved, and fainter or bolder: a mouse draws less evenly than a pen."""
    count = len(images)
    warps = np.eye(2, 3) + random.uniform(-1, 1, (count, 2, 3)) * [[0.25, 0.25, 0.12], [0.1, 0.08, 0.08]]
    grid = nn.affine_grid(mt.tensor(warps, "float32"), (count, 1, 8, 8))
    warped = nn.grid_sample(mt.tensor(images[:, None]), grid).numpy()[:, 0]
    return np.clip(warped * random.uniform(0.7, 1.6, (count, 1, 1)), 0, 1).astype("float32")


def main(folder: Path = BUILD) -> float:
    """Gives the accuracy on images that it was not trained on."""
    digits, model = load_digits(), Digits()
    images, labels = (digits.images / 16).astype("float32"), digits.target
    copies = np.tile(np.arange(HELD_OUT, len(images)), COPIES)
    data = distorted(images[copies], np.random.default_rng(0)), labels[copies]
    mt.fit(model, optim.Adam(model.parameters(), lr=2e-3), nn.cross_entropy, data, epochs=6, batch_size=64)

    classify = mt.specialize(lambda ink: mt.softmax(model(ink)), mt.Spec(("batch", 8, 8)))
    accuracy = float((classify(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).mean())
    print(f"{accuracy:.1%} right on {HELD_OUT} other images; wrote {classify.save(folder, 'digits', 'wasm32')}")
    return accuracy


if __name__ == "__main__":
    main()
