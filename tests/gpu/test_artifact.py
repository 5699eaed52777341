"""GPU packages: from `save` and from the command, run without the engine."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import monotensor as mt
from monotensor.cli import app
from monotensor.runtime.gpu import artifact
from monotensor.runtime.gpu.device import Device
from monotensor.runtime.session import Session
from tests.gpus import PORTABLE, gpu

MODEL = """
import numpy as np
import monotensor as mt
from monotensor import nn

class Counter(nn.Module):
    def __init__(self):
        self.words, self.head, self.calls = nn.Embedding(9, 8), nn.Linear(8, 3), mt.State(np.int64(2**40))

    def forward(self, tokens):
        self.calls.value += 1
        return self.head(self.words(tokens)).softmax(-1), self.calls.value
"""
ALONE = """
import sys
for name in ("monotensor", "numba", "llvmlite"):
    sys.modules[name] = None
import numpy as np
import counter_ndarray, counter_wgpu

tokens = np.arange(18).reshape(2, 9) % 9
for _ in range(2):
    for ours, theirs in zip(counter_wgpu.run(tokens), counter_ndarray.run(tokens)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
try:
    counter_wgpu.run(tokens + 1)
except counter_wgpu.BoundsError:
    print(counter_wgpu.get_state()["calls"] - 2**40, counter_wgpu.session().run(tokens[:1, :2])[1] - 2**40)
"""


def test_the_command_builds_a_package_for_each_backend(tmp_path, monkeypatch):
    gpu()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "counting.py").write_text(MODEL)
    options = "--input tokens:int64:batch,seq --random-weights --backend ndarray --backend wgpu --target native"
    done = CliRunner().invoke(app, ["specialize", "counting.py:Counter", *options.split()])
    assert done.exit_code == 0 and "checked on" in done.output, done.output
    assert subprocess.check_output([sys.executable, "-c", ALONE], cwd="build", text=True) == "2 1\n"
    project = tomllib.loads((tmp_path / "build/pyproject.toml").read_text())
    assert "counter_wgpu._runtime.gpu" in project["tool"]["setuptools"]["packages"]
    assert [need.split(">")[0] for need in project["project"]["dependencies"]] == ["numpy", "wgpu"]
    for command, wanted in (("inspect", "for wgpu"), ("bench", "takes")):
        assert wanted in CliRunner().invoke(app, [command, "build/counter_wgpu"]).output


@pytest.fixture
def saved(tmp_path):
    weight = mt.tensor(np.arange(12, dtype="float32").reshape(3, 4))
    fast = mt.specialize(lambda x: (x @ weight).cumsum(0), mt.Spec(('a*/"b\n', 3)), backend=gpu())
    fast.save(tmp_path, "twice")
    return fast, fast.save(tmp_path, "twice")


def test_a_package_runs_with_only_what_webgpu_guarantees(saved):
    (fast, package), x = saved, np.ones((5, 3), "float32")
    assert_allclose(Session(artifact.load(package, gpu(PORTABLE).gpu))(x), fast(x))
    assert not any("a*/" in shader["code"] for shader in json.loads((package / "code.json").read_bytes())["shaders"])
    with pytest.raises(mt.OptionError, match="any WebGPU adapter"):
        fast.save(package.parent, "other", "wasm32")


def test_an_entry_point_that_python_cannot_name_is_refused(tmp_path):
    with pytest.raises(mt.FormatError, match="cannot be called 'class'"):
        mt.specialize({"class": (lambda x: x, mt.Spec((2,)))}, backend=gpu()).save(tmp_path)


@pytest.mark.parametrize("file", ["manifest.json", "code.json", "weights.bin"])
def test_a_damaged_package_is_refused(saved, file, monkeypatch):
    monkeypatch.setattr(Device, "__init__", None)
    path = saved[1] / file
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole.replace(b"4", b"5", 1) if "json" in file else b"\1" + whole[1:], None):
        path.unlink() if damaged is None else path.write_bytes(damaged)
        with pytest.raises(mt.FormatError, match="build the artifact again"):
            artifact.load(saved[1])


def test_float64_is_asked_for_only_where_it_is_used(tmp_path):
    package = mt.specialize(lambda x: x / 3, np.ones(2), backend=gpu()).save(tmp_path)
    assert Session(artifact.load(package, gpu().gpu))(np.ones(2)).tolist() == [1 / 3] * 2
    with pytest.raises(mt.BackendError, match="float64"):
        artifact.load(package, gpu(PORTABLE).gpu)
