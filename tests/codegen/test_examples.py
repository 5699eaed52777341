"""A batch that goes through a run of layers a few examples at a time."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.artifacts.deployment import Deployment
from tests.artifacts.emulated import EmulatedPath
from tests.draws import normal

PARTS = "parts of the batch"


def features():
    return nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.MaxPool2d(2))


def workspace(program, batch):
    return sum(n for name, n in program.memory_ledger(batch=batch).items() if name.startswith("workspace"))


def assert_as_eager(program, function, *arrays):
    np.testing.assert_allclose(program(*arrays), function(*map(mt.tensor, arrays)).numpy(), atol=2e-5)


def test_any_batch_gives_the_same_bits_on_any_number_of_threads():
    model = nn.Sequential(features(), nn.Flatten(), nn.Linear(8 * 16 * 16, 5))
    one, *others = (
        mt.specialize(model, mt.Spec(("batch", 8, 32, 32)), backend=mt.NdArray(threads=n)) for n in (1, 2, 5)
    )
    assert f"each of batch {PARTS}" in one.explain()
    for batch in (0, 1, 2, 7, 70):
        x = normal(batch, 8, 32, 32)
        assert_as_eager(one, model, x)
        for program in others:
            np.testing.assert_array_equal(program(x), one(x))


def test_the_workspace_stops_growing_with_the_batch():
    program = mt.specialize(features(), mt.Spec(("batch", 8, 32, 32)))
    assert workspace(program, 64) == workspace(program, 6400) == 64 * workspace(program, 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda y, codes: (y[:, None] - codes).square().mean(),
        lambda y, codes: (y[:, None] - codes.broadcast_to((y.shape[0], *codes.shape))).square().sum(2),
    ],
    ids=["leaving", "entering"],
)
def test_a_broadcast_is_never_stored_for_the_sake_of_a_run(use):
    model, codes = nn.Sequential(features(), nn.Flatten()), mt.tensor(normal(300, 2048))
    program = mt.specialize(lambda x: use(model(x), codes), mt.Spec(("batch", 8, 32, 32)))
    assert workspace(program, 64) < 64 * codes.numpy().nbytes / 8


def test_small_examples_go_several_at_a_time():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), normal(48, 16, 32)
    program = mt.specialize(model, x)
    assert f"each of 6 {PARTS}" in program.explain()
    assert_as_eager(program, model, x)


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y - y.mean(0, keepdims=True),
        lambda y: y.flip(0),
        lambda y: y.swapaxes(0, 1),
        lambda y: y.reshape(4, 16, 32, 32).cumsum(0).reshape(y.shape),
        lambda y: mt.concat([y[4:], y[:4]]),
        lambda y: y * mt.arange(8)[:, None, None, None] / 8,
        lambda y: (y.reshape(8, -1)[:, :8] @ y.reshape(8, -1)).reshape(y.shape),
    ],
)
def test_what_mixes_examples_lies_between_two_runs(mix):
    first, second, x = nn.Conv2d(8, 8, 5, padding=2), nn.Conv2d(8, 8, 5, padding=2), normal(8, 8, 32, 32)

    def function(x):
        y = first(x)
        return second(mix(y)) + y

    program = mt.specialize(function, x)
    assert PARTS in program.explain()
    assert_as_eager(program, function, x)


def test_entry_points_with_the_same_batch_stay_apart():
    model, x = features(), normal(3, 8, 32, 32)
    program = mt.specialize({"plain": (model, x), "negated": (lambda x: model(-x), x)})
    assert program.explain().count(PARTS) == 2
    assert_as_eager(program.plain, model, x)
    np.testing.assert_array_equal(program.negated(-x), program.plain(x))


@pytest.mark.parametrize("batch", [55, "batch"])
def test_a_recurrent_batch_need_not_share_out_evenly(batch):
    layer = nn.GRU(5, 20, batch_first=True)

    def function(x):
        outputs, last = layer(x)
        return mt.concat([outputs, last.swapaxes(0, 1)], 1)

    one, three = (mt.specialize(function, mt.Spec((batch, 4, 5)), backend=mt.NdArray(threads=n)) for n in (1, 3))
    assert PARTS in one.explain()
    for count in (0, 1, 11, 12, 13, 55, 401) if batch == "batch" else (batch,):
        assert_as_eager(one, function, x := normal(count, 4, 5))
        np.testing.assert_array_equal(three(x), one(x))


def test_uneven_parts_of_a_computed_batch_with_32_bit_indices():
    layer, x = nn.GRU(5, 20, batch_first=True), normal(26, 4, 5)

    def function(x):
        return layer(mt.concat([x, x[:1] + 1]))[0]

    program = EmulatedPath(Deployment("wasm32")).prepare(function, mt.Spec((mt.Dim("batch", min=1), 4, 5)))
    assert_as_eager(program, function, x)
