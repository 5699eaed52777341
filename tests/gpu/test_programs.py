"""Specialised programs on a GPU: what a call costs, and all that they share with native ones."""

import pickle
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from examples import minilm, resnet
from monotensor import nn, optim
from monotensor.backends.wgpu.build import GpuBuild
from monotensor.transforms.tracing import trace
from tests.gpus import gpu


def ones(*shape):
    return np.ones(shape, "float32")


def spent(backend, work):
    before = Counter(backend.gpu.counts)
    work()
    return backend.gpu.counts - before


def test_a_call_is_one_submit_and_creates_nothing_for_a_shape_that_it_has_seen():
    backend, total, layer = gpu(), mt.State(np.zeros(8, "float32")), nn.Linear(8, 8)

    def step(x, at):
        last, rows = mt.scan(lambda h, row: ((layer(h) + row).tanh(), h), total.value, x)
        total.value = last
        return rows[at], x.sort(0)

    fast = mt.specialize(step, mt.Spec(("n", 8)), mt.Spec((), "int64"), backend=backend)
    calls = [lambda n=n: fast(ones(n, 8), 1) for n in (300, 3, 20)]
    first = spent(backend, lambda: [call() for call in calls])
    assert first["pipelines"] == 0 and first["submits"] == 3
    for call in calls:
        again = spent(backend, call)
        assert again["submits"] == 1 and again.keys() == {"submits", "dispatches"}


def test_a_predicate_costs_a_submit_and_nothing_more():
    backend = gpu()
    fast = mt.specialize(lambda x: mt.while_loop(lambda y: y.sum() < 50, lambda y: y * 2, x), ones(4), backend=backend)
    assert_array_equal(fast(ones(4)), [16] * 4)
    again = spent(backend, lambda: fast(ones(4)))
    assert again["submits"] == 6 and again.keys() == {"submits", "dispatches"}


def test_tensors_stay_on_the_device():
    backend = gpu()
    fast = mt.specialize(lambda x, at: {"y": x[at] * 2}, mt.Spec(("n", 2)), mt.Spec("m", "int64"), backend=backend)
    x = mt.arange(6, dtype="float32", backend=backend).reshape(2, 3).T
    first, second, failed = (fast(x, at)["y"] for at in ([0], np.array([2], "int32"), [3]))
    assert first.backend is backend and (first.tolist(), second.tolist()) == ([[0, 6]], [[4, 10]])
    with pytest.raises(IndexError):
        failed.numpy()
    with pytest.raises(IndexError):
        fast(failed, [0], out={"y": ones(1, 2)})
    assert fast(x.to("cpu"), [1])["y"].backend.name == "ndarray"


def test_calls_are_checked_as_native_ones_are():
    fast = mt.specialize(lambda x: x[:3] + 1, mt.Spec(("n", 2)), backend=gpu())
    out = np.zeros((2, 3), "float32").T
    assert fast(x=ones(2, 4).T.astype(">f4"), out=out) is out and (out == 2).all()
    for error, x in ((mt.DTypeError, np.ones((4, 2))), (mt.ShapeError, ones(4, 3)), (mt.ShapeError, ones(4))):
        with pytest.raises(error):
            fast(x)
    with pytest.raises(mt.ShapeError, match="out="):
        fast(ones(4, 2), out=ones(1, 2))
    with pytest.raises(mt.ShapeError, match="needs n <= 3"):
        mt.specialize(lambda x: x + mt.ones(3)[: x.shape[0]], mt.Spec("n"), backend=gpu())(ones(4))
    with pytest.raises(mt.BackendError, match="names a CPU"):
        mt.specialize(lambda x: x, ones(1), backend=gpu(), target="x86_64-avx2")


def test_sessions_keep_their_state_on_the_device():
    count, seen = mt.State(np.array([5, -1], "int8")), mt.State(np.zeros(2, bool))

    def step(x):
        count.value, seen.value = count.value + 1, seen.value | (x > 0)
        return count.value

    fast = mt.specialize({"step": (step, ones(2)), "peek": (lambda: count.value * 2,)}, backend=gpu())
    other, x = fast.session(), np.array([1, 0], "float32")
    assert [fast.step(x).tolist(), fast.step(x).tolist(), other.step(-x).tolist()] == [[6, 0], [7, 1], [6, 0]]
    assert {name: x.tolist() for name, x in fast.get_state().items()} == {"count": [7, 1], "seen": [True, False]}
    assert pickle.loads(pickle.dumps(fast)).peek().tolist() == [14, 2]
    fast.set_state({"count": [-3, 3]})
    assert fast.peek().tolist() == [-6, 6]
    fast.reset()
    assert {name: x.tolist() for name, x in fast.get_state().items()} == {"count": [5, -1], "seen": [False, False]}


def test_it_can_be_looked_into_and_frees_its_buffers():
    backend = gpu()
    before = backend.metadata()["used_bytes"]
    fast = mt.specialize(nn.Sequential(nn.Linear(64, 256), nn.Softmax(-1)), mt.Spec(("n", 64)), backend=backend)
    assert "Product float32[n, 256]" in fast.explain() and "@compute" in fast.explain("wgsl")
    assert "barrier" in fast.explain("loops")
    assert [name.split()[0] for name, _ in fast.profile(ones(3, 64)).launches] == ["Product", "Reduce"]
    ledger = fast.memory_ledger(n=3)
    assert (ledger["weights"], ledger["input x"], ledger["workspace 0"]) == (4 * 65 * 256, 4 * 3 * 64, 4 * 3 * 256)
    assert fast.metadata()["adapter"] == backend.device
    with pytest.raises(mt.OptionError, match="wgsl"):
        fast.explain("llvm")
    with pytest.raises(mt.BackendError, match="Numba"):
        _ = fast.njit
    fast.close()
    assert backend.metadata()["used_bytes"] <= before


def test_training_follows_the_cpu():
    rng = np.random.default_rng(0)
    x, y, losses = rng.standard_normal((8, 1, 8, 8), "float32"), rng.integers(0, 3, 8), []
    for backend in ("ndarray", gpu()):
        mt.random.seed(0)
        layers = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        model = nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(64, 3)).to(backend)
        adam = optim.Adam(model.parameters(), 1e-2)

        @mt.jit
        def step(x, y, model=model, adam=adam):
            grads, loss = mt.grad(lambda: nn.cross_entropy(model(x), y), model.parameters(), return_value=True)()
            adam.step(grads)
            return loss

        losses.append([step(mt.tensor(x, backend=backend), mt.tensor(y, backend=backend)).item() for _ in range(10)])
    assert_allclose(*losses, rtol=1e-3)
    assert losses[1][-1] < losses[1][0] / 2


def _dispatches(backend, model, specs, cases):
    source = GpuBuild.optimised(trace({"run": (model, *specs)}, backend, False).source)
    build = GpuBuild(source, backend.gpu, backend.target, None)
    return [sum(not each.is_split for each in build.dispatches(0, sizes)) for sizes in cases]


def test_minilm_takes_at_most_45_dispatches():
    config = minilm.Config(vocab_size=100)
    cases = [{"batch": 1, "seq": 16}, {"batch": 1, "seq": 128}, {"batch": 32, "seq": 128}]
    assert max(_dispatches(gpu(), minilm.MiniLM(config), minilm.specs(config), cases)) <= 45


def test_resnet_takes_at_most_35_dispatches():
    specs = [mt.Spec(("batch", 3, 224, 224))]
    assert max(_dispatches(gpu(), resnet.ResNet18(), specs, [{"batch": 1}, {"batch": 32}])) <= 35
