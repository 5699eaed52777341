"""`checkpoint`: the same gradients in less memory."""

import tracemalloc

from numpy.testing import assert_allclose

import monotensor as mt
from monotensor import nn
from tests.draws import normal


def test_checkpoint_replays_the_same_draws_and_writes_once(path):
    layer, norm, x = nn.Linear(4, 4), nn.BatchNorm1d(4), normal(6, 4)

    def derivatives(wrap, x):
        def block(h):
            h = wrap(lambda h: nn.dropout(layer(h).tanh()))(h) * x
            return mt.scan(lambda a, b: (a * b,) * 2, h[0], nn.batch_norm(h, norm.running_mean, None, training=True))[1]

        def loss(x):
            mt.random.seed(0)
            norm.running_mean.value = mt.zeros(4)
            return wrap(block)(x).sin().sum() + mt.vmap(wrap(mt.exp))(x).sum()

        first = mt.grad(loss, layer.weight, argnums=0)(x)
        second = mt.grad(lambda x: mt.grad(loss)(x).sum())(x)
        return *first, norm.running_mean.value, mt.random.state.value, second

    got = path.prepare(lambda x: derivatives(mt.checkpoint, x), x)(x)
    for a, b in zip(got, derivatives(lambda f: f, mt.tensor(x)), strict=True):
        assert_allclose(a, b, rtol=1e-3, atol=1e-3)


def deep(wrap):
    def block(h):
        for _ in range(4):
            h = (h @ h[:32] * 0.01).sin()
        return h

    def loss(h):
        for _ in range(6):
            h = wrap(block)(h)
        return h.sum()

    return mt.grad(loss)


def test_checkpoint_saves_memory():
    def peak(gradient):
        tracemalloc.start()
        gradient(x)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    def workspace(gradient):
        return sum(mt.specialize(gradient, x).memory_ledger().values())

    x = mt.tensor(normal(4096, 32))
    assert peak(deep(mt.checkpoint)) < 0.6 * peak(deep(lambda f: f))
    assert workspace(deep(mt.checkpoint)) < 0.6 * workspace(deep(lambda f: f))
