"""A run that is killed or interrupted, and resumed, ends with the bits of one that was not."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import monotensor as mt
from monotensor import nn, optim
from tests.training.runs import blobs, network, signal_at, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "run.safetensors"


@pytest.fixture(scope="module", params=["arrays", "iterable"])
def whole(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "run.safetensors"
    return request.param, train(path, request.param), path


def assert_resumes_to(whole, path):
    source, history, finished = whole
    assert train(path, source) == history
    bits = [{key: array.tobytes() for key, array in load_file(file).items()} for file in (path, finished)]
    assert bits[0] == bits[1]
    assert {"1.running_var", "optimizer.exp_avg.0.weight", "monotensor/random"} < bits[0].keys()


def test_killed_in_the_middle_of_an_epoch(whole, path):
    command = [sys.executable, "-m", "tests.training.runs", path, whole[0], "12"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert [mt.load(path)["fit"][key] for key in ("epoch", "batch")] == [1, 4]
    assert_resumes_to(whole, path)


@pytest.mark.parametrize(
    ("call", "position"), [(10, [1, 3]), (6, [0, 6]), (7, [0, 6])], ids=["amid", "end", "validating"]
)
def test_ctrl_c(whole, path, monkeypatch, call, position):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    try:
        signal_at(call, signal.SIGINT, monkeypatch.setattr)
        assert train(path, whole[0]).interrupted
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [mt.load(path)["fit"][key] for key in ("epoch", "batch")] == position
    assert_resumes_to(whole, path)


def test_a_finished_run_can_be_lengthened_or_started_again(whole, path):
    source, history, _ = whole
    train(path, source, epochs=1)
    assert_resumes_to(whole, path)
    assert train(path, source, epochs=1, resume=False)["loss"] == history["loss"][:1]


@pytest.mark.parametrize(
    "mistake", [{"validation": (np.ones((2, 5)), [0, 1])}, {"on_epoch": lambda history: history[0]}]
)
def test_a_mistake_after_an_epoch_loses_no_training(whole, path, mistake):
    with pytest.raises((mt.ShapeError, KeyError)):
        train(path, whole[0], **mistake)
    assert load_file(path)["optimizer.steps"] == 6
    assert_resumes_to(whole, path)


def test_half_an_epoch_needs_the_same_batches(path):
    def stop(epoch):
        yield blobs(16)
        raise EOFError

    model = network()
    with pytest.raises(EOFError):
        mt.fit(model, optim.SGD(model), nn.cross_entropy, stop, checkpoint=path, checkpoint_every=1, compile=False)
    with pytest.raises(mt.OptionError, match="partway through an epoch"):
        mt.fit(model, optim.SGD(model), nn.cross_entropy, blobs(16), checkpoint=path)


@pytest.mark.parametrize("write", [lambda path: mt.save(path, network()), lambda path: path.write_text("notes")])
def test_another_file_is_never_overwritten(tmp_path, write):
    write(path := tmp_path / "precious")
    before = path.read_bytes()
    with pytest.raises(mt.FormatError, match="no run to resume"):
        train(path)
    assert path.read_bytes() == before


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(path):
    model, (x, y) = nn.Linear(6, 3), blobs(8)
    batches = [(x, y), (x * np.nan, y)]
    with pytest.raises(FloatingPointError, match="loss is nan after 0 epochs and 1 batch"):
        mt.fit(model, optim.SGD(model), nn.cross_entropy, batches, checkpoint=path, checkpoint_every=1, compile=False)
    before, steep = path.read_bytes(), lambda output, _: (output * 0).square().sum().sqrt()
    with pytest.raises(FloatingPointError, match="no longer finite"):
        mt.fit(model := nn.Linear(6, 3), optim.SGD(model), steep, (x, y), checkpoint=path, resume=False, compile=False)
    assert path.read_bytes() == before
