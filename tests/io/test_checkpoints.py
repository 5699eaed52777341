"""Modules survive a trip through a file, and a file that does not fit changes nothing."""

import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import monotensor as mt
from monotensor import nn, optim
from monotensor.cli.onnx import parse_const


class Holder(nn.Module):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def network():
    return Holder(layers=[nn.Linear(3, 4), nn.Linear(4, 2)], steps=mt.State(0), flags=mt.State([True, False]))


def tied():
    weight = nn.Linear(2, 2).weight
    return Holder(first=weight, second=weight)


def values(module):
    return {key: state.value.numpy() for key, state in module.states().items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_round_trip(path):
    saved, loaded = network(), network()
    saved.steps.value = 7
    mt.save(path, saved, meta={"epoch": 3, "labels": ["a", "b"]})
    assert mt.load(str(path), loaded) == {"epoch": 3, "labels": ["a", "b"]}
    np.testing.assert_equal(values(loaded), values(saved))
    np.testing.assert_equal(load_file(path), values(saved))
    assert not any(state.untrained for state in loaded.states().values())


def test_meta_alone_checks_no_weights(path):
    mt.save(path, network())
    assert mt.load(path) == {}


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x[0, 1], lambda x: x[:0]])
def test_views_are_saved_by_value(path, view):
    array = np.arange(12, dtype="float32").reshape(3, 4)
    mt.save(path, Holder(x=mt.State(view(mt.tensor(array)))))
    loaded = Holder(x=mt.State(np.zeros_like(view(array))))
    mt.load(path, loaded)
    np.testing.assert_array_equal(loaded.x.value.numpy(), view(array), strict=True)


def test_loaded_values_outlive_the_file(path):
    module = Holder(x=mt.State(mt.ones(5000)))
    mt.save(path, module)
    mt.load(path, module)
    path.write_bytes(bytes(path.stat().st_size))
    assert module.x.value.sum().item() == 5000


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_foreign_floats_are_cast(path, dtype):
    save_file({"x": np.array([1.5, -np.inf, np.nan], dtype)}, path, {"format": "pt"})
    module = Holder(x=mt.State(mt.zeros(3)))
    assert mt.load(path, module) == {"format": "pt"}
    np.testing.assert_array_equal(module.x.value.numpy(), np.float32([1.5, -np.inf, np.nan]), strict=True)


def test_integers_of_another_width_load_if_they_fit(path):
    save_file({"x": np.int64([-5, 100])}, path)
    module = Holder(x=mt.State(np.int8([0, 0])))
    mt.load(path, module)
    assert module.x.value.tolist() == [-5, 100]


@pytest.mark.parametrize(
    ("stored", "dtype", "problem"),
    [
        (np.int64([300]), "int8", "out of range"),
        (np.int64([-1]), "uint64", "out of range"),
        (np.float64([1e300]), "float32", "out of range"),
        (np.float32([1]), "int32", "mistyped"),
        (np.int8([1]), "float32", "mistyped"),
        (np.ones(1, ml_dtypes.float8_e5m2), "float32", "mistyped"),
    ],
)
def test_values_are_never_mangled(path, stored, dtype, problem):
    save_file({"x": stored}, path)
    with pytest.raises(mt.FormatError, match=f"{problem}: x"):
        mt.load(path, Holder(x=mt.State(mt.zeros(1, dtype))))


def test_tied_parameters_are_stored_once(path):
    mt.save(path, tied())
    assert list(load_file(path)) == ["first"]


@pytest.mark.parametrize("keys", [["first"], ["second"], ["first", "second"]])
def test_tied_parameters_load_from_any_path(path, keys):
    save_file({key: np.eye(2) for key in keys}, path)
    mt.load(path, module := tied())
    assert module.first is module.second
    assert module.first.value.tolist() == [[1, 0], [0, 1]]


def test_tied_parameters_must_agree(path):
    save_file({"first": np.eye(2), "second": np.ones((2, 2))}, path)
    with pytest.raises(mt.FormatError, match="first and second differ"):
        mt.load(path, tied())


def test_state_that_is_not_persistent_is_skipped(path):
    module = Holder(cache=mt.State([1.0], persistent=False))
    mt.save(path, module)
    assert load_file(path) == {}
    mt.load(path, module)
    save_file({"cache": np.float32([2])}, path)
    mt.load(path, module)
    assert module.cache.value.item() == 1


@pytest.mark.parametrize("rename", [{"old": "x", "unused": None}, {"old": "x", "y": "y"}.get])
def test_rename(path, rename):
    save_file({"old": np.float32([1]), "y": np.float32([2]), "unused": np.float32([3])}, path)
    mt.load(path, module := Holder(x=mt.State([0.0]), y=mt.State([0.0])), rename=rename)
    assert (module.x.value.item(), module.y.value.item()) == (1, 2)


def test_all_problems_are_listed_and_nothing_is_loaded(path):
    arrays = values(network()) | {"stray": np.zeros(1), "layers.1.bias": np.zeros(5)}
    del arrays["steps"], arrays["flags"]
    save_file(arrays, path)
    module = network()
    before = values(module)
    with pytest.raises(mt.FormatError) as caught:
        mt.load(path, module)
    for problem in ("missing: steps", "missing: flags", "extra: stray", "misshapen: layers.1.bias is (5,)"):
        assert problem in str(caught.value)
    with pytest.raises(mt.FormatError, match="misshapen"):
        mt.load(path, module, strict=False)
    np.testing.assert_equal(values(module), before)


def test_lenient_loading_takes_what_is_there(path):
    save_file({"bias": np.float32([1, 2]), "stray": np.zeros(1)}, path)
    mt.load(path, module := nn.Linear(2, 2), strict=False)
    assert module.bias.value.tolist() == [1, 2]
    assert module.weight.untrained


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"monotensor.version": "2"}, "format version 2.*upgrade"),
        ({"monotensor.version": "1", "monotensor.meta": "{"}, "damaged"),
    ],
)
def test_unreadable_metadata(path, metadata, message):
    save_file({"x": np.zeros(1)}, path, metadata)
    with pytest.raises(mt.FormatError, match=message):
        mt.load(path)


def test_truncated_and_wrong_files(path):
    mt.save(path, module := network())
    whole = path.read_bytes()
    for data in [*(whole[:length] for length in range(0, len(whole), 7)), whole + b"x", b"PK\3\4" * 20]:
        path.write_bytes(data)
        with pytest.raises(mt.FormatError, match="not a safetensors file"):
            mt.load(path, module)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError):
        mt.load(path, network())


def test_a_refused_save_keeps_the_old_file(path):
    mt.save(path, meta={"old": True})
    with pytest.raises(mt.DTypeError, match="JSON"):
        mt.save(path, network(), meta={"loss": mt.zeros(())})
    with pytest.raises(mt.DTypeError, match="one Module"):
        mt.save(path, network(), network())
    with pytest.raises(mt.DTypeError, match="not a dict"):
        mt.save(path, network().states())
    with pytest.raises(mt.FormatError, match="two States"):
        mt.save(path, Holder(x={1: mt.State(1), "1": mt.State(2)}))
    assert mt.load(path) == {"old": True}


def stepped(optimizer, steps=1):
    for _ in range(steps):
        optimizer.step({name: mt.random.normal(param.value.shape) for name, param in optimizer.params.items()})
    return optimizer


def test_training_goes_on_from_a_checkpoint(path):
    def make():
        model = Holder(tied=tied(), head=nn.Linear(2, 1))
        options = {"schedule": optim.cosine_decay(9), "accumulate": 2, "groups": [{"params": "*.bias", "lr": 0.1}]}
        return model, optim.Adam(model, **options), optim.SGD(model.head, momentum=0.9)

    saved, loaded = make(), make()
    stepped(saved[1], 3).lr = 0.5
    mt.save(path, *saved, mt.random.state)
    stepped(saved[1], 3)
    stepped(saved[2], 2)
    mt.load(path, mt.random.state, *loaded)
    stepped(loaded[1], 3)
    stepped(loaded[2], 2)
    np.testing.assert_equal(list(map(values, loaded)), list(map(values, saved)))


def test_only_what_is_passed_is_restored_or_checked(path):
    model = network()
    first, second = stepped(optim.Adam(model.layers[0])), stepped(optim.Adam(model.layers[1]), 2)
    mt.save(path, model, first, second, mt.random.state)
    mt.load(path, network())
    for saved, layer in zip((first, second), network().layers, strict=True):
        mt.load(path, loaded := optim.Adam(layer))
        np.testing.assert_equal(values(loaded), values(saved))


def test_optimisers_that_do_not_fit_are_refused(path):
    model = network()
    mt.save(path, model)
    with pytest.raises(mt.FormatError, match=r"missing: optimizer\.exp_avg\.layers"):
        mt.load(path, model, optim.Adam(model))
    mt.save(path, model, optim.Adam(model))
    with pytest.raises(mt.FormatError, match=r"extra: optimizer\.exp_avg\.layers"):
        mt.load(path, model, optim.SGD(model))
    mt.save(path, optim.Adam(model), optim.Adam(model))
    with pytest.raises(mt.FormatError, match="holds 2 optimisers"):
        mt.load(path, optim.Adam(model))


def test_an_optimiser_that_a_module_holds_is_saved_with_it(path):
    saved, loaded = network(), network()
    saved.adam, loaded.adam = stepped(optim.Adam(saved)), optim.Adam(loaded)
    mt.save(path, saved, saved.adam)
    mt.load(path, loaded)
    np.testing.assert_equal(values(loaded), values(saved))


def test_a_dict_of_arrays_loads_as_a_file_does():
    arrays = {"weight": np.ones((1, 2), ml_dtypes.bfloat16), "bias": np.float32([3])}
    mt.load(arrays, layer := nn.Linear(2, 1))
    arrays["bias"][0] = 4
    assert layer(mt.ones((1, 2))).item() == 5
    with pytest.raises(mt.FormatError, match="missing: weight\n  mistyped: bias"):
        mt.load({"bias": ["text"]}, layer)


@pytest.mark.parametrize("action", [mt.save, mt.load])
def test_the_path_comes_first(path, action):
    with pytest.raises(mt.DTypeError, match="path"):
        action(network(), path)


def test_the_file_libraries_are_imported_on_use():
    code = "import sys, monotensor; assert not {'safetensors', 'ml_dtypes'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pickle_is_refused_and_never_run(path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    path.write_bytes(pickle.dumps(MakesAFolder()))
    np.save(path.with_name("objects.npy"), np.array(MakesAFolder()))
    for read in (mt.load, mt.load_onnx, lambda _: parse_const([f"x={path.with_name('objects.npy')}"])):
        with pytest.raises(mt.Error):
            read(path)
    assert not path.with_name("ran").exists()
