"""The way back, compiled: its rewrites against eager float64, and launch counts that hold its fusion in place."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from benchmarks import models
from benchmarks.training_steps import TUNED, jitted, pytorch
from monotensor import nn
from tests.pytorch import torch_module


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def gradients_of(model):
    def loss(x):
        y = model(x)
        return (y * (y.detach() + 1).sin()).sum()

    return lambda x: [mt.grad(loss)(x), *mt.grad(lambda: loss(x), model.parameters())().values()]


def pooled(*layers):
    return nn.Sequential(nn.Conv2d(3, 18, 3, padding=1), nn.ReLU(), *layers)


MODELS = {
    "deep products": (
        lambda: nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.LayerNorm(48), nn.Linear(48, 5)),
        (4, 200, 32),
    ),
    "even pool": (lambda: pooled(nn.MaxPool2d(2), nn.Conv2d(18, 70, 3)), (3, 3, 31, 34)),
    "overlapping pools": (lambda: pooled(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d((3, 2), (1, 3), 1)), (2, 3, 15, 18)),
    "strides and groups": (
        lambda: pooled(nn.Conv2d(18, 12, (3, 2), 2, 1, groups=3), nn.BatchNorm2d(12)),
        (4, 3, 30, 29),
    ),
    "depthwise": (lambda: pooled(nn.Conv2d(18, 18, 3, padding=2, dilation=2, groups=18)), (2, 3, 9, 11)),
    "large filters": (lambda: nn.Conv2d(80, 96, 3, padding=1), (2, 80, 5, 4)),
    "lstm": (lambda: models.Recurrent(nn.LSTM(7, 20, bidirectional=True, batch_first=True)), (12, 35, 7)),
    "gru": (lambda: models.Recurrent(nn.GRU(7, 20, batch_first=True)), (3, 9, 7)),
    "attention": (lambda: models.encoder(32, 2, 1), (3, 37, 32)),
}


@pytest.mark.parametrize("symbolic", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", MODELS)
def test_compiled_gradients_equal_the_oracle(name, symbolic):
    mt.random.seed(0)
    model, x = MODELS[name][0](), normal(*MODELS[name][1])
    wide = copy.deepcopy(model)
    for state in wide.states().values():
        state.stored = state.stored.astype("float64") if state.stored.dtype.kind == "f" else state.stored
    spec = mt.Spec((mt.Dim("batch", min=1), *x.shape[1:])) if symbolic else x
    got = mt.specialize(gradients_of(model), spec, training=True)(x)
    wanted = gradients_of(wide)(mt.tensor(x, "float64"))
    scale = max(np.abs(each.numpy()).max() for each in wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs.numpy()).max() + 1e-5 * scale)


@pytest.mark.parametrize("shape", [(1 << 17,), (100_003,), (9973, 24), (mt.Dim("n"),)])
def test_long_sums_are_shared_among_threads_with_the_same_bits(shape):
    def sums(x):
        return x.sum(0), (x * x).sum(), x.max(0) if isinstance(shape[0], int) else x.sum()

    programs = [mt.specialize(sums, mt.Spec(shape), backend=mt.NdArray(threads)) for threads in (1, 3)]
    assert programs[0].metadata()["launches"] > 3
    for length in (shape[0],) if isinstance(shape[0], int) else (0, 5, 70_001):
        x = normal(length, *shape[1:])
        for one, three, wanted in zip(programs[0](x), programs[1](x), sums(mt.tensor(x, "float64")), strict=True):
            assert_array_equal(one, three)
            assert_allclose(one, wanted, rtol=1e-5, atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", TUNED)
def test_twenty_adam_steps_track_pytorch(name):
    torch_module()
    problem = TUNED[name]
    batches, steps = (
        [problem.batch(seed % 4) for seed in range(20)],
        (pytorch(problem), jitted(problem), problem.specialized()),
    )
    theirs, *ours = ([float(step(*batch)) for batch in batches] for step in steps)
    assert theirs[16] < theirs[0]
    for losses in ours:
        assert_allclose(losses, theirs, rtol=0, atol=1e-3)
