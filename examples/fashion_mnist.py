"""Trains a small convolutional network on Fashion-MNIST, plots its curves, and specialises it.

pip install ".[examples]"
apt-get install dataset-fashion-mnist    # or name a folder with the four IDX files, gzipped or not: --data FOLDER
python examples/fashion_mnist.py

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence:
https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import math
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

import monotensor as mt
from monotensor import B, Int, Tensor, nn, optim

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
BATCH = 100


class Network(nn.Module):
    """From 28×28 bytes to the logits of ten kinds of clothing."""

    def __init__(self) -> None:
        self.first = nn.Conv2d(1, 16, 3, padding=1)
        self.second = nn.Conv2d(16, 32, 3, padding=1)
        self.hidden = nn.Linear(32 * 7 * 7, 128)
        self.dropout = nn.Dropout(0.25)
        self.head = nn.Linear(128, 10)

    def forward(self, images: Tensor[B, 3, Int]) -> Tensor[B, 2]:
        x = images.unsqueeze(1) / 90 - 0.8  # about zero mean and unit variance
        x = nn.max_pool2d(nn.relu(self.first(x)), 2)
        x = nn.max_pool2d(nn.relu(self.second(x)), 2)
        return self.head(self.dropout(nn.relu(self.hidden(x.flatten(1)))))


def read_idx(folder: Path, name: str, item: tuple[int, ...]) -> NDArray[np.uint8]:
    """An IDX file is a magic number, the sizes as big-endian words, and then the bytes."""
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        raise ValueError(f"{folder} has no {name}.gz; install dataset-fashion-mnist, or name a folder with --data")
    data, rank = path.read_bytes(), 1 + len(item)
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, count, *sizes = np.frombuffer(data, ">u4", 1 + rank).tolist()
        if (magic, *sizes) == (0x800 + rank, *item):
            return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(count, *item)
    except (OSError, EOFError, ValueError, zlib.error):
        pass
    raise ValueError(f"{path} is truncated, or is not the IDX file that its name says")


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    return read_idx(folder, f"{split}-images-idx3-ubyte", (28, 28)), read_idx(folder, f"{split}-labels-idx1-ubyte", ())


def plot(history: mt.History, path: Path) -> None:
    figure, epochs = Figure(figsize=(9, 3.5), layout="constrained"), range(1, len(history["loss"]) + 1)
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        axes.plot(epochs, history[name], "o-", label="training, with dropout")
        axes.plot(epochs, history[f"val_{name}"], "o-", label="test")
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.savefig(path)


def train(model: Network, data: Any, test: Any, epochs: int, checkpoint: Path) -> mt.History:
    steps = epochs * math.ceil(len(data[0]) / BATCH)
    rise = math.ceil(steps / 20)
    adamw = optim.AdamW(model.parameters(), lr=4e-3, schedule=optim.warm_up(rise, then=optim.cosine_decay(steps)))
    return mt.fit(
        model,
        adamw,
        nn.cross_entropy,
        data,
        epochs=epochs,
        batch_size=BATCH,
        metrics={"accuracy": mt.accuracy},
        validation=test,
        checkpoint=checkpoint,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on Fashion-MNIST. After Ctrl-C, run it again to go on.")
    parser.add_argument("--data", type=Path, default=DEBIAN, help="the folder of IDX files (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("-o", dest="output", type=Path, default=Path("build/fashion_mnist"), help="where results go")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        data, test = read_split(options.data, "train"), read_split(options.data, "t10k")
    except ValueError as error:
        parser.error(str(error))

    # The schedule depends on the number of epochs, so each number is a run of its own.
    model, checkpoint = Network(), options.output / f"epochs-{options.epochs}.safetensors"
    history = train(model, data, test, options.epochs, checkpoint)
    if history.interrupted:
        raise SystemExit(130)
    plot(history, curves := options.output / "curves.png")
    print(f"The curves are in {curves}, and the weights in {checkpoint}")

    classify = mt.specialize(lambda images: model(images).argmax(axis=1), mt.Spec(("batch", 28, 28), "uint8"))
    (images, labels), start = test, time.perf_counter()
    guesses = np.concatenate([classify(images[at : at + BATCH]) for at in range(0, len(images), BATCH)])
    each = 1e6 * (time.perf_counter() - start) / len(images)
    print(f"Specialised: {(guesses == labels).mean():.2%} of {len(images):,} test images right, {each:.0f} µs each")


if __name__ == "__main__":
    main()
