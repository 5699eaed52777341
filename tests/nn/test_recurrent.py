"""Recurrent layers against PyTorch, and their errors."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.draws import normal
from tests.pytorch import assert_agree, torch_module, twins

OPTIONS = [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}, {"bias": False}]
LAYERS = [(name, options) for name in ("RNN", "GRU", "LSTM") for options in OPTIONS]
LAYERS += [("RNN", {"nonlinearity": "relu"}), ("LSTM", {"proj_size": 6, "num_layers": 2, "bidirectional": True})]


def _with_state(layer):
    return lambda x, *state: (layer(x), layer(x, state[0] if len(state) == 1 else state))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("batch", [(3,), ()])
@pytest.mark.parametrize(("name", "options"), LAYERS, ids=str)
def test_layers(path, name, options, batch):
    theirs, ours = twins(name, 5, 19, **options)
    x = normal(*batch, 7, 5) if ours.batch_first else normal(7, *batch, 5)
    widths = [ours.proj_size or 19, 19][: 1 + (name == "LSTM")]
    state = [normal(ours.num_layers * (1 + ours.bidirectional), *batch, n, seed=i) for i, n in enumerate(widths)]
    assert_agree(path, _with_state(theirs), _with_state(ours), x, *state)


@pytest.mark.full
@pytest.mark.parametrize("batch", [(3,), ()])
@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_cells(path, name, batch):
    state = [normal(*batch, 19, seed=seed) for seed in range(1 + (name == "LSTMCell"))]
    assert_agree(path, *map(_with_state, twins(name, 5, 19)), normal(*batch, 5), *state)


@pytest.mark.full
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_lengths_act_as_a_packed_sequence(path, name):
    theirs, ours = twins(name, 5, 19, num_layers=2, bidirectional=True)
    packing = torch_module().nn.utils.rnn

    def packed(x, lengths):
        output, state = theirs(packing.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return packing.pad_packed_sequence(output, total_length=7)[0], state

    x, lengths = normal(7, 3, 5), np.array([4, 7, 1])
    x[4:, 0] = np.nan
    assert_agree(path, packed, lambda x, lengths: ours(x, lengths=lengths), x, lengths)


def test_a_sequence_may_come_in_pieces(path):
    layer = nn.LSTM(5, 19, num_layers=2)

    def both(x):
        head, state = layer(x[:3])
        return layer(x)[0], mt.concat([head, layer(x[3:], state)[0]])

    np.testing.assert_allclose(*path(both, normal(7, 2, 5)), atol=1e-6)


@pytest.mark.parametrize(
    ("error", "text", "mistake"),
    [
        (mt.ShapeError, r"\(time, batch, 5\)", lambda: nn.GRU(5, 4)(mt.zeros((2, 3, 6)))),
        (mt.ShapeError, r"\(batch, 5\)", lambda: nn.GRUCell(5, 4)(mt.zeros((2, 3, 5)))),
        (mt.ShapeError, r"state h .* \(1, 3, 4\)", lambda: nn.GRU(5, 4)(mt.zeros((2, 3, 5)), mt.zeros((3, 4)))),
        (mt.DTypeError, "a pair", lambda: nn.LSTM(5, 4)(mt.zeros((2, 3, 5)), mt.zeros((1, 3, 4)))),
        (mt.ShapeError, r"lengths .* \(3,\)", lambda: nn.RNN(5, 4)(mt.zeros((2, 3, 5)), lengths=mt.arange(2))),
        (mt.DTypeError, "integers", lambda: nn.RNN(5, 4)(mt.zeros((2, 3, 5)), lengths=mt.ones(3))),
        (mt.ShapeError, "proj_size", lambda: nn.LSTM(5, 4, proj_size=4)),
        (mt.ShapeError, "proj_size", lambda: nn.GRU(5, 4, proj_size=2)),
        (mt.ShapeError, "hidden_size", lambda: nn.GRU(5, 0)),
        (mt.Error, "nonlinearity", lambda: nn.RNN(5, 4, nonlinearity="gelu")),
        (mt.Error, "dropout", lambda: nn.RNN(5, 4, dropout=2)),
    ],
)
def test_errors(error, text, mistake):
    with pytest.raises(error, match=text):
        mistake()
