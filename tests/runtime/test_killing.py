"""A process that is killed at any point of a save leaves the old file or the new one, and all that is not its own."""

import subprocess
import sys

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.artifacts.publish import publish_package
from tests.artifacts.programs import run

# Forks a save for each of its dealings with the file system, and kills it there. The last dies inside a write.
_KILLER = """
import itertools, os, resource, shutil, signal, sys
from pathlib import Path
import safetensors.numpy
import monotensor as mt
from monotensor.artifacts.publish import publish_package

layer = mt.nn.Linear(8, 8)
mt.load("new/weights", layer)
save = {
    "weights": lambda folder: mt.save(folder / "weights", layer),
    "model": lambda folder: publish_package(Path("new/model"), folder),
}[sys.argv[1]]

def is_killed(name, prepare):
    folder = Path(shutil.copytree("old", f"killed/{name}"))
    if (child := os.fork()) == 0:
        prepare()
        save(folder)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status <= 0
    return status < 0

def die_at(last):
    count = itertools.count()
    def hook(event, arguments):
        if event.startswith(("open", "os.", "ctypes.")) and event != "os.kill" and next(count) == last:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

def die_in_a_write():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

for last in itertools.count(0, int(sys.argv[2])):
    if not is_killed(last, lambda: die_at(last)):
        break
assert is_killed("writing", die_in_a_write)
"""


def _kill(folder, what, step=1):
    (folder / "old/notes").write_text("mine")
    subprocess.run([sys.executable, "-c", _KILLER, what, str(step)], cwd=folder, check=True)
    killed = sorted((folder / "killed").iterdir())
    assert len(killed) > 3 and all((each / "notes").read_text() == "mine" for each in killed)
    return killed


def _weight(path):
    mt.load(path, layer := nn.Linear(8, 8))
    return layer.weight.value.numpy().tobytes()


def _save_both(folder, save):
    for name in ("old", "new"):
        (folder / name).mkdir()
        mt.save(folder / name / "weights", layer := nn.Linear(8, 8))
        save(layer, folder / name)


def test_a_checkpoint(tmp_path):
    _save_both(tmp_path, lambda layer, folder: None)
    found = {_weight(folder / "weights") for folder in _kill(tmp_path, "weights")}
    assert found == {_weight(tmp_path / name / "weights") for name in ("old", "new")}


def _contents(package):
    return frozenset((x.relative_to(package), x.read_bytes()) for x in package.rglob("*") if x.is_file())


@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.full)])
def test_an_artifact(tmp_path, step):
    x = np.ones(8, np.float32)
    _save_both(tmp_path, lambda layer, folder: mt.specialize(layer, x).save(folder, "model", "x86_64-sse"))
    (tmp_path / "new/model/.monotensor-files.json").unlink()  # as it was before it was published
    (tmp_path / "old/model/notes").write_text("mine too")
    old, killed = _contents(tmp_path / "old/model"), _kill(tmp_path, "model", step)
    found = {_contents(folder / "model") for folder in killed}
    new = _contents(publish_package(tmp_path / "new/model", killed[-1]))  # over what a killed save has left
    assert found == {old, new} and (killed[-1] / "model/notes").exists()
    run(sys.executable, "-c", "import model; model.run([1.0] * 8)", cwd=killed[1])
