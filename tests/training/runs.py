"""A run of `fit` with dropout and batch norm, which as a script sends itself a signal partway through."""

import os
import sys

import numpy as np

import monotensor as mt
from monotensor import nn, optim


def blobs(count, seed=0):
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 3, count)
    return generator.standard_normal((count, 6)) + 3 * np.eye(3, 6)[labels], labels


def network():
    mt.random.seed(1)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))


def noisy(epoch):
    """Batches whose order and noise both come from the random stream."""
    x, y = blobs(90)
    for rows in np.array_split(mt.random.permutation(90).numpy(), 6):
        yield x[rows] + mt.random.normal((15, 6)).numpy() / 10, y[rows]


def train(path, source="arrays", **options):
    """Three epochs of six batches."""
    model = network()
    adam = optim.AdamW(model, 0.02, schedule=optim.warm_up(3, optim.cosine_decay(15)), clip_norm=1)
    data, scored = noisy if source == "iterable" else blobs(90), {"metrics": {"accuracy": mt.accuracy}}
    options = {"epochs": 3, "batch_size": 16, "validation": blobs(16, 1), "progress": False} | scored | options
    return mt.fit(model, adam, nn.cross_entropy, data, checkpoint=path, **options)


def signal_at(call, number, patch=setattr):
    """Send this process a signal as a batch, of training or of validation, is counted."""
    from monotensor.training.metrics import Tally

    add, calls = Tally.add, iter(range(1, 1000))

    def counted(*args):
        add(*args)
        if next(calls) == call:
            os.kill(os.getpid(), number)

    patch(Tally, "add", counted)


if __name__ == "__main__":
    signal_at(int(sys.argv[3]), 9)
    train(sys.argv[1], sys.argv[2], checkpoint_every=2)
