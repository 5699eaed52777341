"""Networks of many kinds of layer train as PyTorch's do, with static and then with symbolic batch sizes."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn, optim
from tests.draws import normal
from tests.pytorch import torch_module

pytestmark = pytest.mark.full


def module(lib, forward, **layers):
    made = type("Network", (lib.Module,), {"forward": forward})()
    for name, layer in layers.items():
        setattr(made, name, layer)
    return made


def classes(count, *shape):
    return np.random.default_rng(shape).integers(0, count, shape)


def mobile(lib):
    stem = lib.Conv2d(3, 9, 3, 2, 1, bias=False), lib.BatchNorm2d(9), lib.ReLU(), lib.MaxPool2d(3, 2, 1)
    block = lib.Conv2d(9, 9, 3, padding=1, groups=9, bias=False), lib.BatchNorm2d(9, momentum=None), lib.Hardswish()
    head = lib.Conv2d(9, 18, 1), lib.AdaptiveAvgPool2d(1), lib.Flatten(), lib.Linear(18, 5)
    loss = lib.CrossEntropyLoss(label_smoothing=0.1)
    return lib.Sequential(*stem, *block, *head), loss, lambda n: (normal(n, 3, 17, 13), classes(5, n))


def segmenter(lib):
    down = lib.Conv2d(2, 8, 3, padding=2, dilation=2, padding_mode="reflect"), lib.GroupNorm(2, 8), lib.PReLU(8)
    up = lib.AvgPool2d(2), lib.ConvTranspose2d(8, 4, 4, 2, 1), lib.InstanceNorm2d(4, affine=True)
    model = lib.Sequential(*down, *up, lib.Upsample(scale_factor=2, mode="bilinear"), lib.Conv2d(4, 1, 1))
    return model, lib.BCEWithLogitsLoss(), lambda n: (normal(n, 2, 8, 10), classes(2, n, 1, 16, 20).astype("float32"))


def tied_language_model(lib):
    model = module(
        lib,
        lambda self, x: self.head(self.block(self.words(x))).swapaxes(1, 2),
        words=lib.Embedding(23, 16, padding_idx=0),
        block=lib.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=True),
        head=lib.Linear(16, 23, bias=False),
    )
    model.head.weight = model.words.weight
    padded = np.arange(7) > 4
    return model, lib.CrossEntropyLoss(), lambda n: (classes(23, n, 7), np.where(padded, -100, classes(22, n, 7)))


def recurrent(lib):
    model = module(
        lib,
        lambda self, x: self.head(self.lstm(self.gru(self.conv(x).swapaxes(1, 2))[0])[1][0][-1]),
        conv=lib.Conv1d(4, 6, 5, 2),
        gru=lib.GRU(6, 5, batch_first=True, bidirectional=True),
        lstm=lib.LSTM(10, 17, batch_first=True),
        head=lib.Linear(17, 3),
    )
    return model, lib.HuberLoss(), lambda n: (normal(n, 4, 21), normal(n, 3))


@pytest.mark.parametrize("make", [mobile, segmenter, tied_language_model, recurrent])
def test_losses_weights_and_statistics_follow_pytorchs(make):
    torch = torch_module()
    (theirs, their_loss, _), (ours, our_loss, batch) = make(torch.nn), make(nn)
    mt.load(theirs.state_dict(), ours)
    options = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
    peer, sgd = torch.optim.SGD(theirs.parameters(), **options), optim.SGD(ours, clip_norm=1, **options)

    @mt.jit
    def step(x, y):
        loss, grads = mt.value_and_grad(lambda: our_loss(ours(x), y), ours)()
        sgd.step(grads)
        return loss

    for x, y in map(batch, (6, 6, 5, 7, 13)):
        peer.zero_grad()
        (loss := their_loss(theirs(torch.tensor(x)), torch.tensor(y))).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        peer.step()
        assert step(x, y).item() == pytest.approx(loss.item(), 1e-4)
    for name, state in ours.states().items():
        np.testing.assert_allclose(state.value, theirs.state_dict()[name], atol=1e-4, err_msg=name)
