"""Models on PyTorch, JAX and Dask, and what is particular to each."""

import copy
import pickle

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn, optim
from tests.draws import normal
from tests.libraries import library


def small_model():
    mt.random.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.25), nn.Linear(8, 3))


@pytest.fixture(params=["torch", "jax", "dask"])
def name(request):
    library(request.param)
    return request.param


def test_training_follows_ndarray(name):
    def train(backend):
        model, x, y = small_model().to(backend), mt.tensor(normal(5, 4), backend=backend), np.array([0, 1, 2, 0, 1])
        sgd = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        step = mt.jit(lambda x: sgd.step(mt.grad(lambda: nn.cross_entropy(model(x), y), model.parameters())()))
        for _ in range(2):
            step(x)
        return model.eval()(x)

    result = train(name)
    assert result.backend.name == name
    np.testing.assert_allclose(result.compute(), train("ndarray"), atol=1e-5)


def test_a_repeated_call_gives_the_same_through_its_plan(name):
    x, i = mt.tensor([7, -7, 9], backend=name), mt.tensor([2, 2, 0], "uint32", backend=name)
    for _ in range(6):
        assert (x.at[i].set(x) // (x - 9)).compute().tolist() == [-5, 0, 0]


def test_extremes_of_large_arrays_keep_nan(name):
    x = normal(500, 70)
    x[::3, 5] = np.nan
    for axis in (0, 1, None):
        np.testing.assert_array_equal(mt.tensor(x, backend=name).max(axis).compute(), x.max(axis))
        np.testing.assert_array_equal(mt.tensor(x, backend=name).min(axis).compute(), x.min(axis))


def test_moving_pickling_and_wrapping(name):
    x = mt.tensor([2**40, 1]).to(name)
    assert x.to(name) is x and mt.asarray(x.native).backend is x.backend
    again = pickle.loads(pickle.dumps(x))
    assert again.backend is x.backend and again.to("cpu").tolist() == [2**40, 1]
    assert (x + x.native).compute().tolist() == [2**41, 2]
    assert x.backend.metadata()["driver"].startswith(name) and x.backend.available_memory() > 0
    with pytest.raises(mt.BackendError, match="nowhere"):
        x.to(name, device="nowhere")
    with pytest.raises(mt.OptionError, match="ndarray takes no chunks="):
        x.to("cpu", chunks=1)


def test_autograd_flows_through_eager_code_and_jit():
    torch, model, x = library("torch"), small_model().eval(), normal(5, 4)
    want = mt.grad(lambda: model(mt.tensor(x)).square().sum(), model.parameters())()
    weights = {key: p.value.native.requires_grad_() for key, p in model.to("torch").parameters().items()}
    with torch.inference_mode():  # where the plans are made
        for _ in range(5):
            model(mt.tensor(x, backend="torch"))
    for run in (model, mt.jit(model)):
        loss = run(mt.asarray(torch.tensor(x))).square().sum()
        for key, got in zip(weights, torch.autograd.grad(loss.native, list(weights.values())), strict=True):
            np.testing.assert_allclose(got, want[key], atol=1e-4)


def test_a_gradient_is_not_lost_in_silence():
    x = mt.tensor(library("torch").ones(2, requires_grad=True), backend="torch")
    for attempt in (lambda: x.to("cpu"), lambda: np.asarray(x), lambda: mt.jit(lambda y: x * y)(x)):
        with pytest.raises(mt.BackendError, match="detach"):
            attempt()
    assert x.detach().to("cpu").tolist() == x.numpy().tolist() == [1, 1]


def test_a_write_in_pytorch_changes_no_other_tensor():
    array, before = library("torch").zeros(2), mt.zeros(2)
    there, copied = before.to("torch"), mt.tensor(array, backend="torch")
    back = there.to("cpu")
    there.native.add_(1), array.add_(1)
    assert before.tolist() == back.tolist() == copied.tolist() == [0, 0]


def test_devices_are_kept_apart():
    torch = library("torch")
    x = mt.ones(2).to("torch", device="meta")
    assert (x * 2).native.device.type == "meta" and mt.asarray(x.native).backend is x.backend
    with pytest.raises(mt.BackendError, match=r"Torch\(meta\) and Torch\(cpu\)"):
        x + mt.ones(2, backend="torch")
    with pytest.raises(mt.DTypeError, match="float8"):
        mt.asarray(torch.ones(2, dtype=torch.float8_e5m2))


def test_jax_transforms_our_code_and_keeps_its_settings():
    jax, x = library("jax"), normal(5)

    def loss(x, i):
        return (x[i].tanh() * 2).sum()

    theirs = jax.jit(jax.value_and_grad(lambda *arrays: loss(*map(mt.asarray, arrays)).native))
    for count in range(1, 7):  # a plan must not keep a tracer
        i = np.array([0, 3, 3], np.int32)
        np.testing.assert_allclose(theirs(np.resize(x, 4 + count), i)[1][:5], mt.grad(loss)(mt.tensor(x), i), atol=1e-6)
    with pytest.raises(Exception, match="index 9 is out of range"):
        jax.block_until_ready(theirs(x, np.array([9], np.int32)))
    np.testing.assert_allclose(
        jax.vmap(lambda row: mt.asarray(row).softmax().native)(normal(2, 3)), mt.softmax(normal(2, 3)), 1e-6
    )
    assert jax.numpy.arange(2).dtype == np.int32


def test_dask_computes_nothing_until_it_is_asked():
    dask, model = library("dask"), small_model().eval()
    want = model(mt.tensor(normal(6, 4)))

    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        lazy = model.to("dask")(mt.tensor(normal(6, 4)).to("dask", chunks=(2, 3)))
        assert lazy.native.chunks[0] == (2, 2, 2) and "lazy" in repr(pickle.loads(pickle.dumps(lazy)))
        for read in (lazy.numpy, lazy.sum().item, lambda: np.asarray(lazy), lambda: lazy[lazy > 0]):
            with pytest.raises(mt.BackendError, match=r"\.compute\(\)"):
                read()
        wrong = lazy[mt.tensor([6], backend="dask")]
    np.testing.assert_allclose(lazy.compute(), want, atol=1e-5)
    with pytest.raises(mt.BoundsError):
        wrong.compute()
    with pytest.raises(mt.OptionError, match="chunks="):
        want.to("dask", chunks="many")


def test_a_deep_copy_on_pytorch_has_its_own_weights():
    torch, model = library("torch"), nn.Linear(4, 1).to("torch")
    bias = model.bias.value.native.requires_grad_()
    twin, before = copy.deepcopy(model), bias.item()
    twin(mt.asarray(torch.ones(4))).sum().native.backward()
    with torch.no_grad():
        bias += 1
    assert (twin.bias.value.item(), twin.bias.value.native.grad.item(), bias.grad) == (before, 1, None)


def test_jit_refuses_an_array_that_it_would_take_for_a_constant(name):
    with pytest.raises(mt.DTypeError, match=r"mt\.asarray"):
        mt.jit(lambda x, other: x + other)(mt.ones(2), mt.ones(2).to(name).native)
