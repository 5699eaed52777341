"""Initialisers, embeddings, dropout, `Sequential`, and how modules print."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.nn import init
from tests.pytorch import assert_agree, torch_module, twins

DRAWS = [("uniform_", 2, 5), ("normal_", 1, 3), ("constant_", 7), ("zeros_",), ("ones_",), ("orthogonal_", 2)]
DRAWS += [("xavier_uniform_", 2), ("xavier_normal_",), ("kaiming_uniform_", 5**0.5)]
DRAWS += [("kaiming_normal_", 0, "fan_out", "relu"), ("trunc_normal_", 1, 2, 0, 3), ("trunc_normal_", 0, 1, 1, 2)]


@pytest.mark.full
@pytest.mark.parametrize("draw", DRAWS, ids=str)
def test_initialisers_have_pytorchs_distributions(draw):
    (name, *args), torch, shape = draw, torch_module(), (200, 50, 9)
    want = getattr(torch.nn.init, name)(torch.empty(shape), *args).numpy()
    got = getattr(init, name)(mt.Param(mt.zeros(shape)), *args).value.numpy()
    shares = np.linspace(0.02, 0.98, 9)
    np.testing.assert_allclose(np.quantile(got, shares), np.quantile(want, shares), atol=0.05 * want.std())


def test_the_seed_governs_new_parameters():
    def weights(seed):
        mt.random.seed(seed)
        return nn.Linear(3, 4).weight.value.tolist()

    assert weights(1) == weights(1) != weights(2)


def test_only_random_values_count_as_untrained():
    weight = nn.Embedding(4, 3, padding_idx=-1).weight
    assert weight.untrained and weight.value.any(1).tolist() == [True, True, True, False]
    assert not init.zeros_(weight).untrained and init.normal_(weight).untrained


@pytest.mark.parametrize("shape", [(3, 2, 4), (9, 4)])
def test_orthogonal(shape):
    matrix = init.orthogonal(shape, 2).value.numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix)[1], 2, rtol=1e-5)


@pytest.mark.parametrize(("a", "b", "mean"), [(-1, 1, 0), (10, 11, 10.098), (-np.inf, -10, -10.098)])
def test_truncated_normal_holds_in_the_tails(a, b, mean):
    values = init.trunc_normal((20000,), a=a, b=b).value.numpy()
    assert a <= values.min() and values.max() <= b and abs(values.mean() - mean) < 0.02


@pytest.mark.full
def test_embedding(path):
    assert_agree(path, *twins("Embedding", 5, 19, 2), np.array([[2, 0, 4], [1, 2, 2]]))


def test_dropout(path):
    def function(x):
        mt.random.seed(5)
        return nn.dropout(x, 0.25), nn.dropout2d(x, 0.75), nn.dropout(x, 1), nn.dropout(x, training=False)

    x = np.ones((20, 30, 2, 3), "float32")
    elements, channels, nothing, everything = path(function, x)
    assert np.array_equal(elements, function(mt.tensor(x))[0]) and not nothing.any() and everything.all()
    assert np.unique(elements).tolist() == [0, np.float32(4 / 3)] and abs(elements.mean() - 1) < 0.05
    assert (channels == channels[..., :1, :1]).all() and abs((channels == 4).mean() - 0.25) < 0.06


def test_sequential():
    model = nn.Sequential(nn.Linear(2, 3), nn.relu, head=nn.Linear(3, 1, bias=False)).append(nn.Tanh())
    assert list(model.parameters()) == ["0.weight", "0.bias", "head.weight"]
    assert model[2] is model[-2] is model["head"] is model.head and len(model) == 4
    assert list(model[1:].parameters()) == ["head.weight"] and not model.eval()[1:].training
    x = mt.ones((1, 2))
    assert model[2:](model[:2](x)).item() == model(x).item()
    model[-1] = mt.zeros_like
    assert model(x).item() == 0 and nn.Sequential()(x) is x


def test_a_module_prints_as_a_tree():
    class Model(nn.Module):
        def __init__(self):
            self.name, self.table, self._hidden, self.parent = "demo", mt.zeros((2, 3)), 1, self
            self.scale = mt.Param(mt.ones(1))
            self.blocks = [nn.Sequential(nn.Linear(30, 30), nn.relu) for _ in range(3)]
            self.heads = {"a": self.blocks[0][0], "b": nn.Dropout(0.1)}

    assert repr(Model()).splitlines() == [
        "Model(name='demo', table=float32[2, 3])  # 2,791 parameters",
        "  parent: ...",
        "  scale: Param(shape=(1,), dtype=float32)",
        "  blocks: list  # 2,790 parameters",
        "    0-2, each: Sequential()  # 930 parameters",
        "      0: Linear(in_features=30, out_features=30)  # 930 parameters",
        "      1: relu",
        "  heads: dict  # 930 parameters",
        "    a: Linear(in_features=30, out_features=30)  # 930 parameters",
        "    b: Dropout(p=0.1)",
    ]


def test_a_tensor_prints_its_shape_where_its_values_do_not_show_it():
    assert ["shape=" in repr(mt.zeros(shape)) for shape in [(2, 3), (0, 3), (50, 50)]] == [False, True, True]


@pytest.mark.parametrize(
    ("error", "text", "mistake"),
    [
        (mt.ShapeError, "two axes", lambda: init.xavier_uniform((3,))),
        (mt.Error, "mode", lambda: init.kaiming_normal((3, 3), mode="fan")),
        (mt.Error, "nonlinearity", lambda: init.calculate_gain("gelu")),
        (mt.Error, "nothing from", lambda: init.trunc_normal((3,), a=1, b=0)),
        (mt.DTypeError, "Param", lambda: init.zeros_(mt.zeros(3))),
        (mt.BoundsError, "padding_idx", lambda: nn.Embedding(3, 2, 3)),
        (mt.ShapeError, "indices and then", lambda: nn.embedding(mt.zeros((3, 2)), mt.arange(2))),
        (mt.Error, "from 0 to 1", lambda: nn.Dropout(1.5)),
        (mt.ShapeError, "channels", lambda: nn.Dropout2d()(mt.ones((2, 3)))),
        (mt.DTypeError, r"\*layers", lambda: nn.Sequential([nn.ReLU()])),
        (mt.Error, "taken", lambda: nn.Sequential(train=nn.ReLU())),
        (mt.BoundsError, "no layer 1", lambda: nn.Sequential(nn.relu)[1]),
    ],
)
def test_errors(error, text, mistake):
    with pytest.raises(error, match=text):
        mistake()


def test_the_mode_of_one_module_can_be_assigned():
    model = nn.Sequential(nn.Dropout())
    model.training = False
    assert (model.training, model[0].training) == (False, True)
