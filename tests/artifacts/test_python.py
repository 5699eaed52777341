"""An artifact as a Python package: calls, state, damage, and installation beside NumPy alone."""

import json
import os
import shutil
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import monotensor as mt
from tests.artifacts.programs import AWKWARD, example_input, imported, run


def test_it_agrees_with_the_program_in_process_on_any_number_of_threads(saved):
    package, x = imported(saved.classifier), example_input(600, 48)
    package.set_threads(1)
    alone = package.run(x)
    np.testing.assert_allclose(alone, saved.fast(x), atol=1e-5)
    package.set_threads(3)
    np.testing.assert_array_equal(package.run(x=x), alone)
    np.testing.assert_array_equal(package.session()(x), alone)
    with pytest.raises(package.BackendError, match="from 1 to"):
        package.set_threads(0)


def test_it_may_be_called_from_threads_and_after_a_fork(saved):
    script = """
import os, numpy, classifier
from concurrent.futures import ThreadPoolExecutor
classifier.set_threads(3)
inputs = [numpy.full((count, 48), 1 / count, "float32") for count in range(1, 2000, 99)]
expected = list(map(classifier.run, inputs))
child = os.fork()
with ThreadPoolExecutor(4) as threads:
    numpy.testing.assert_equal(list(threads.map(classifier.run, inputs)), expected)
assert not child or os.waitpid(child, 0)[1] == 0
"""
    run(sys.executable, "-B", "-c", script, cwd=saved.folder)


def test_the_environment_sizes_the_pool(saved, monkeypatch):
    monkeypatch.setenv("MONOTENSOR_THREADS", "5")
    assert imported(saved.classifier)._program.pool[1] == 5


def test_weights_are_mapped_read_only_from_the_library(saved):
    address = imported(saved.classifier)._program.weights.ctypes.data
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    (found,) = [m for m in maps if address in range(*[int(end, 16) for end in m[0].split("-")])]
    assert found[1] == "r--p" and found[5].endswith("libclassifier.so")


def test_entry_points_share_state_and_sessions_do_not(saved):
    package, ones = imported(saved.memory), np.ones((2, 3), "float32")
    other = package.session()
    package.add(ones)
    total, calls = package.add(ones)
    assert (total.tolist(), calls) == ([5, 6, 7], 2)
    assert other.add(ones)[1] == 1
    package.reset()
    assert package.get_state()["total"].tolist() == [1, 2, 3]
    assert package.look_up({AWKWARD: [-1]})[AWKWARD].tolist() == [[9, 10, 11]]
    with pytest.raises(IndexError):
        package.look_up({AWKWARD: [4]})


def test_an_error_names_the_callers_line(saved):
    package = imported(saved.classifier)
    with pytest.raises(package.ShapeError) as caught:
        package.run(example_input(2, 47))
    assert str(caught.value).endswith(f"{__file__}:{caught.tb.tb_lineno}")


def test_a_program_without_weights_or_inputs(tmp_path):
    fast = mt.specialize({"count": (lambda: mt.arange(3),)})
    assert imported(fast.save(tmp_path, "bare", "x86_64-sse")).count().tolist() == [0, 1, 2]


def _edit(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("manifest.json", _edit(format=99), "format 99, newer"),
        ("manifest.json", _edit(state_bytes=0), "damaged, or belongs to another build"),
        ("manifest.json", lambda data: data[:100], "missing or damaged"),
        ("manifest.json", lambda data: b"[]", "missing or damaged"),
        ("libmemory.so", lambda data: data[: len(data) // 2], "truncated"),
        ("libmemory.so", lambda data: data[:-1], "truncated"),
        ("libmemory.so", lambda data: b"", "truncated"),
    ],
)
def test_damage_is_a_clear_error(saved, tmp_path, file, damage, message):
    package = shutil.copytree(saved.memory, tmp_path / "memory")
    (package / file).write_bytes(damage((package / file).read_bytes()))
    with pytest.raises(ValueError, match=message) as caught:
        imported(package)
    assert type(caught.value).__name__ == "FormatError" and "programs.py" in caught.value.location


def test_pip_installs_it_where_there_is_only_numpy(saved, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (site,) = (tmp_path / "env/lib").glob("*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (site / part.name).symlink_to(part)
    shutil.copytree(saved.folder, tmp_path / "build")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "./build"]
    run(*install, cwd=tmp_path, env=environment)
    shutil.rmtree(tmp_path / "build")
    assert "py3-none-linux_x86_64" in next(site.glob("classifier-*/WHEEL")).read_text()
    assert (site / "memory/memory.h").exists()

    script = """
import importlib.util, numpy, classifier, memory
assert not any(map(importlib.util.find_spec, ["monotensor", "llvmlite", "numba", "cffi"]))
assert memory.add(numpy.ones((1, 3), "float32"))[1] == 1
print(*classifier.run(numpy.ones((1, 48), "float32"))[0])
"""
    got = np.array(run(python, "-I", "-c", script, cwd=tmp_path).split(), "float32")
    np.testing.assert_allclose(got, saved.fast(np.ones((1, 48), "float32"))[0], atol=1e-5)
