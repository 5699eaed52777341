"""Training in two processes."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file

import monotensor as mt
from tests.distributed import job
from tests.gpus import gpu
from tests.jobs import mpiexec


def launched(task, folder):
    return mpiexec("-m", "tests.distributed.job", task, str(folder))


def results(task, folder):
    done = launched(task, folder)
    assert done.returncode == 0, done.stderr
    return [pickle.loads((folder / f"{task}{rank}.pickle").read_bytes()) for rank in range(2)]


def assert_close(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_allclose(got[name], want[name], rtol=0, atol=1e-5, err_msg=name)


def test_two_processes_match_one_on_the_joint_batch_and_get_the_same_errors(tmp_path):
    compared, alone = results("compare", tmp_path), job.fitted(False, compile=False)
    for name, want in (("by hand", job.by_hand(False)), ("fit", alone), ("eager fit", alone)):
        assert_close(compared[0][name], want)
        assert_equal(compared[0][name], compared[1][name])
    for rank, seen in enumerate(compared):
        assert_equal(seen["eager"]["a"].numpy(), np.full(3, 0.5), strict=True)
        assert_equal(seen["eager"]["b"][0].numpy(), np.float32(1), strict=True)
        assert (seen["pickled"].tolist(), seen["slope"], seen["stopped"]) == ([0.5, 1], 2 * (rank + 1), 1)
        assert seen["in order"] == [1.5, 15][rank]
        assert [(x.item(), x.dtype.name) for x in seen["halves"]] == [(45056, "float16"), (45056, "bfloat16")]
        assert "cannot be saved" in seen["saving"]
        assert "process 1 has other data" in seen["data"]
        assert "process 1 has State of other shapes" in seen["model"]
        assert "no run to resume" in seen["no run"]
        assert "float tensors" in seen["integers"] and "communicator" in seen["group"]


def test_a_job_ends_with_one_of_its_processes_and_resumes_to_the_same_bits(tmp_path):
    assert "Killed" in launched("kill", tmp_path).stderr
    assert not list(tmp_path.glob("*.pickle"))
    assert [mt.load(tmp_path / "killed")["fit"][key] for key in ("epoch", "batch")] == [1, 2]
    first, second = results("resume", tmp_path)
    assert first == second and first["stopped"]["interrupted"]
    for name in ("killed", "interrupted"):
        assert first[name] == first["whole"]
        assert_equal(load_file(tmp_path / name), load_file(tmp_path / "whole"))


def test_an_exception_in_one_process_ends_the_job(tmp_path):
    done = launched("failing", tmp_path)
    assert done.returncode != 0 and "a mistake in one process" in done.stderr


@pytest.mark.full
def test_processes_train_on_a_gpu(tmp_path):
    gpu()
    assert_close(results("on_gpu", tmp_path)[0], job.fitted(False))
