"""The way back, compiled: its rewrites against eager float64, and launch counts that hold its fusion in place."""

import copy
import re
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from benchmarks import models
from benchmarks.training_steps import TUNED, jitted, pytorch
from monotensor import nn, optim
from tests.draws import normal
from tests.pytorch import torch_module


def gradients_of(model):
    def loss(x):
        y = model(x)
        return (y * (y.detach() + 1).sin()).sum()

    return lambda x: [mt.grad(loss)(x), *mt.grad(lambda: loss(x), model.parameters())().values()]


def pooled(*layers):
    return nn.Sequential(nn.Conv2d(3, 18, 3, padding=1), nn.ReLU(), *layers)


class Attends(nn.Module):
    def __init__(self):
        self.keys, self.bias = mt.Param(normal(1, 2, 750, 8)), mt.Param(normal(750))

    def forward(self, x):
        return mt.attention(x, self.keys.value, x[:, :1], self.bias.value, causal=True)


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
    "large filters, many places": (lambda: nn.Conv2d(80, 48, 3), (2, 80, 9, 8)),
    "lstm": (lambda: models.Recurrent(nn.LSTM(7, 20, bidirectional=True, batch_first=True)), (12, 35, 7)),
    "gru": (lambda: models.Recurrent(nn.GRU(7, 20, batch_first=True)), (24, 9, 7)),
    "long attention": (Attends, (3, 2, 750, 8)),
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


def test_the_way_back_through_attention_holds_the_scores_of_one_head_and_agrees_with_the_whole():
    def loss(x):
        return mt.attention(x, x * 0.5, x.sin(), causal=True).square().sum()

    x = normal(2, 4, 1024, 4)
    fast = mt.specialize(mt.grad(loss), x)
    assert sum(size for name, size in fast.memory_ledger().items() if "workspace" in name) < 3 * 4 * 1024**2
    assert_allclose(fast(x)[1, 2], mt.grad(loss)(mt.tensor(x[1, 2])), atol=2e-4)


def test_an_embedding_holds_back_no_update_and_its_bad_index_changes_nothing():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 3))
    adam, tokens = optim.Adam(model.parameters()), np.arange(20)
    fast = mt.specialize(lambda x: adam.step(mt.grad(lambda: model(x).sum(), model.parameters())()), tokens)
    assert fast.explain().index("[3, 24] and 2 more") < fast.explain().index("Scatter")
    fast(tokens)
    before = fast.get_state()
    with pytest.raises(IndexError):
        fast(tokens + 31)
    assert all(np.array_equal(value, before[name]) for name, value in fast.get_state().items())


def launches(fast):
    return Counter(re.findall(r"^ +kernel\d+  (\w+)", fast.explain(), re.MULTILINE))


def test_a_layer_takes_three_products_and_its_update_is_in_the_last():
    fast = TUNED["mlp"].specialized()
    assert launches(fast)["Product"] == 8  # the first layer's input needs no gradient
    assert launches(fast).total() <= 23
    assert len(re.findall(r"Product float32\[256, 784\] and 2 more", fast.explain())) == 1
    assert "copy" not in fast.explain()


def test_a_recurrent_step_is_a_product_and_a_map_each_way():
    plan = TUNED["lstm"].specialized().explain()
    assert plan.count("in each of 2 parts of the batch") == 2
    assert re.findall(r"^ {6}kernel\d+  (\w+)", plan, re.MULTILINE) == ["Product", "Map", "Map", "Product"]


@pytest.mark.full
@pytest.mark.parametrize(("name", "most"), [("cnn", 50), ("transformer", 130)])
def test_launches_of_a_step(name, most):
    assert launches(TUNED[name].specialized()).total() <= most


def test_parts_of_a_batch_give_the_same_bits_on_any_threads():
    weight, shift = normal(9, 9) / 3, normal(9)

    def run(start, xs, gains):
        def step(carry, now):
            h = (carry[0] @ weight + now[0] * now[1] + shift).tanh()
            return (h, carry[1] + h.sum(1)), mt.concat([h, mt.zeros((48, 2))], 1)

        (h, total), ys = mt.scan(step, (start, start[:, 0]), (xs, gains), reverse=True)
        return h, total, ys

    given = normal(48, 9), normal(7, 48, 9), normal(7, 9)
    specs = given[0], mt.Spec(("steps", 48, 9)), mt.Spec(("steps", 9))
    programs = [mt.specialize(run, *specs, backend=mt.NdArray(threads)) for threads in (1, 3)]
    assert "in each of 4 parts" in programs[0].explain()
    for one, three, wanted in zip(programs[0](*given), programs[1](*given), run(*map(mt.tensor, given)), strict=True):
        assert_array_equal(one, three)
        assert_allclose(one, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "mix", [lambda h: h - h.mean(0), lambda h: h[::-1], lambda h: h.T, lambda h: h @ h, lambda h: h + h[0]]
)
def test_a_scan_that_mixes_its_rows_stays_whole(mix):
    weight = normal(24, 24) / 9

    def run(start):
        return mt.scan(lambda h, _: (mix(h @ weight).tanh(), None), start, length=3)[0]

    assert_allclose(mt.specialize(run, normal(24, 24))(normal(24, 24)), run(mt.tensor(normal(24, 24))), atol=1e-5)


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
