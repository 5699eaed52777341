"""`fit` and `evaluate` see every example once, report true means, and name mistakes."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn, optim
from tests.training.runs import blobs, network

ACCURACY = {"accuracy": mt.accuracy}


class Recorder(nn.Module):
    def __init__(self):
        self.weight, self.seen = mt.Param(0.0), []

    def forward(self, x):
        self.seen.append(x.tolist())
        return (x.mean() - self.weight.value).square()


def seen(data, **options):
    model = Recorder()
    mt.fit(model, optim.SGD(model), None, data, compile=False, progress=False, **options)
    return model.seen


def test_it_learns_and_compiles_to_the_eager_run(capsys):
    histories = []
    for compile in (True, False):
        model, options = network(), {"epochs": 3, "metrics": ACCURACY, "validation": blobs(64, 1), "compile": compile}
        histories.append(mt.fit(model, optim.SGD(model, 0.1, 0.9), nn.cross_entropy, blobs(192), **options))
    fast, eager = histories
    assert list(fast) == ["loss", "accuracy", "val_loss", "val_accuracy", "lr"]
    assert fast["val_accuracy"][-1] > 0.9 and not fast.interrupted
    np.testing.assert_allclose(list(fast.values()), list(eager.values()), rtol=1e-3)
    assert capsys.readouterr().err.count("Epoch 3/3  loss") == 2


@pytest.mark.parametrize("compile", [True, False])
def test_batches_and_the_optimiser_go_where_the_model_is(backend, compile):
    def weights(home, compile):
        mt.random.seed(0)
        adam = optim.Adam(model := nn.Linear(6, 3), 0.1, schedule=optim.cosine_decay(4))
        batches = [blobs(8), tuple(map(mt.tensor, blobs(8, 1)))]
        mt.fit(model.to(home), adam, nn.cross_entropy, batches, compile=compile, progress=False)
        assert all(state.value.backend is home for state in adam.states().values())
        return model.weight.value.numpy()

    np.testing.assert_allclose(weights(backend, compile), weights(mt.NdArray(), False), atol=1e-5)


def test_each_epoch_has_every_example_in_a_new_order():
    batches = seen(np.arange(10.0), epochs=2, batch_size=4)
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert list(map(len, batches)) == [2, 4, 4] * 2
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert list(map(len, seen(np.arange(10.0), batch_size=4, drop_last=True))) == [4, 4]
    assert seen(([1.0, 2.0, 3.0],), batch_size=2, shuffle=False) == [[1, 2], [3]]
    assert seen((mt.arange(5.0),), batch_size=2, shuffle=False, drop_last=True) == [[0, 1], [2, 3]]


def test_iterables_of_batches():
    assert seen([([1.0, 2.0],), (mt.ones(1),)], epochs=2) == [[1, 2], [1]] * 2
    assert seen(np.full(1, value) for value in (1.0, 2.0)) == [[1], [2]]
    assert seen(lambda epoch: [np.full(1, float(epoch))], epochs=2) == [[0], [1]]


def test_means_weigh_a_short_batch_by_its_size():
    model, (x, y) = network(), blobs(37)
    scores = mt.evaluate(model, nn.cross_entropy, [x, y.tolist()], metrics=ACCURACY, batch_size=32)
    assert model.training
    logits = model.eval()(mt.tensor(x, "float32"))
    want = {"loss": nn.cross_entropy(logits, y).item(), "accuracy": (logits.numpy().argmax(1) == y).mean()}
    assert scores == pytest.approx(want, 1e-5)


def test_accuracy():
    logits = mt.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    assert mt.accuracy(logits, [0, 0, -100]).item() == 0.5
    assert mt.accuracy(logits, logits.softmax()).item() == 1
    for wrong in ((logits, [[0], [1], [0]]), (logits[:, :1], [0, 1, 0])):
        with pytest.raises(mt.ShapeError, match="accuracy needs"):
            mt.accuracy(*wrong)


def test_modes_and_frozen_parts_are_respected():
    model, options = network(), {"progress": False, "compile": False}
    sgd, before = optim.SGD(model, 0.1), model[1].weight.value.tolist()
    model[1].freeze().eval()
    mt.fit(model, sgd, nn.cross_entropy, blobs(8), validation=blobs(8), **options)
    assert (model[1].num_batches_tracked.value.item(), model[1].weight.value.tolist()) == (0, before)
    assert model.training and not model[1].training
    mt.fit(model.eval(), sgd, nn.cross_entropy, blobs(8), **options)
    assert model[1].num_batches_tracked.value.item() == 1 and not model.training


def test_on_epoch_sets_the_rate_and_stops_early():
    model = nn.Linear(6, 3)
    sgd = optim.SGD(model, 0.5)

    def halve(history):
        sgd.lr /= 2
        return sgd.lr < 0.1

    history = mt.fit(model, sgd, nn.cross_entropy, blobs(8), epochs=9, on_epoch=halve, progress=False)
    assert history["lr"] == [0.5, 0.25, 0.125]


def test_on_epoch_may_evaluate_and_return_anything():
    model, options = network(), {"progress": False, "compile": False}
    mt.fit(model, optim.SGD(model), nn.cross_entropy, blobs(8), epochs=3, on_epoch=lambda _: model.eval(), **options)
    assert model[1].num_batches_tracked.value.item() == 3


def test_the_bar_of_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    mt.fit(model := Recorder(), optim.SGD(model), None, np.arange(10.0), batch_size=4, compile=False)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (np.ones((4, 6)), np.ones(3, int))}, "one length"),
        ({"data": (np.ones((2, 6)), ["cat", "dog"])}, "must hold numbers"),
        ({"data": (np.ones((0, 6)), np.ones(0, int))}, "at least one example"),
        ({"data": np.ones((4, 6))}, "inputs, targets"),
        ({"data": (np.ones((2, 6)), np.array([1, 3]))}, "from 0 to 2, but one is 3"),
        ({"data": list(zip(*blobs(4), strict=True))}, "first axis of each array"),
        ({"data": []}, "no batch"),
        ({"data": [{"x": 1}]}, "a batch must be a tuple"),
        ({"data": "train.csv"}, "not a str"),
        ({"data": iter([blobs(4)]), "epochs": 2}, "only once"),
        ({"drop_last": True}, "no batch"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"checkpoint_every": 5}, "needs a file"),
        ({"checkpoint": "."}, "is a folder"),
        ({"metrics": ["accuracy"]}, "functions by name"),
        ({"metrics": {"loss": mt.accuracy}}, "cannot be called"),
        ({"loss": nn.CrossEntropyLoss}, "must be a function"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"optimizer": optim.Adam}, "needs an optimiser"),
        ({"optimizer": optim.Adam(nn.Linear(6, 3))}, "not this model's"),
        ({"model": print}, "nn.Module"),
    ],
)
def test_mistakes_are_named_before_anything_is_learnt(changes, message):
    model = nn.Linear(6, 3)
    with pytest.raises(mt.Error, match=message):
        mt.fit(**{"model": model, "optimizer": optim.SGD(model), "loss": nn.cross_entropy, "data": blobs(4)} | changes)
    assert model.weight.untrained
