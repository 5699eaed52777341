"""Numba kernels inside artifacts."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import monotensor as mt
from monotensor.artifacts.deployment import Deployment
from tests.artifacts.emulated import built, need_programs
from tests.artifacts.test_targets import BOARDS, cross_compiled

X = np.linspace(-2, 2, 111, dtype=np.float32).reshape(3, 37)
doubled = mt.kernel(lambda x: x * 2)


@mt.kernel("(n)->(n)")
def wavy(x, out):
    spare = np.empty(len(x))
    for i in range(len(x)):
        if x[i] > 100:
            raise ValueError("too large")
        spare[i] = math.sin(x[i]) + math.cos(x[i]) + math.exp(x[i])
    for i in range(len(x)):
        out[i] = spare[-1 - i]


def model(x):
    return wavy(doubled(x)) + 1


EXPECTED = (np.sin(2 * X) + np.cos(2 * X) + np.exp(2 * X))[:, ::-1] + 1
SPEC = mt.Spec(("rows", "n"))


def test_a_package_runs_a_kernel_from_python_and_from_c_without_numba(tmp_path):
    need_programs("cc")
    mt.specialize(model, SPEC).save(tmp_path, name="waves")
    np.save(tmp_path / "x.npy", X)
    script = """
import sys, numpy as np, waves
print(waves.run(np.load("x.npy")).tolist())
assert not {"numba", "llvmlite", "monotensor"} & set(sys.modules)
waves.run(np.full((1, 1), 99, np.float32))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "a kernel raised an exception" in done.stderr
    assert_allclose(json.loads(done.stdout), EXPECTED, rtol=1e-5, atol=1e-6)
    command = "cc example.c -L. -lwaves -pthread -Wl,-rpath,. -o example && ./example"  # the library finds libm itself
    subprocess.run(command, shell=True, cwd=tmp_path / "waves", check=True, capture_output=True)


@pytest.mark.full
@pytest.mark.parametrize("target", ["aarch64-linux", "riscv64-linux"])
def test_a_kernel_runs_on_another_processor(target, tmp_path):
    package = built(tmp_path, "waves", Deployment(target), model, X)
    (tmp_path / "main.c").write_text("""
#include <stdio.h>
#include <stdlib.h>
#include "waves.h"
int main(void) {
    float x[111], y[111];
    void *workspace = malloc(waves_workspace_bytes());
    if (fread(x, sizeof x, 1, stdin) != 1 || waves_run(NULL, workspace, x, y)) return 1;
    return fwrite(y, sizeof y, 1, stdout) != 1;
}
""")
    library = f"-I{package}", f"-L{package}", "-lwaves", f"-Wl,-rpath,{package}"
    command = *cross_compiled(target, tmp_path / "main.c", tmp_path / "main", *library), BOARDS[target][2]
    done = subprocess.run([*command, tmp_path / "main"], input=X.tobytes(), capture_output=True, check=True)
    assert_allclose(np.frombuffer(done.stdout, np.float32), EXPECTED.ravel(), rtol=1e-5, atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize(("target", "library"), [("x86_64-windows", b"ucrtbase.dll"), ("aarch64-macos", b"libSystem")])
def test_a_kernel_links_to_another_system(target, library, tmp_path):
    package = built(tmp_path, "waves", Deployment(target), model, SPEC)
    assert library in (package / json.loads((package / "manifest.json").read_text())["library"]).read_bytes()


def test_a_narrow_target_is_refused(tmp_path):
    with pytest.raises(mt.BackendError, match=r"cannot be linked for wasm32: .* 64-bit"):
        mt.specialize(doubled, SPEC).save(tmp_path / "build", target="wasm32")
    assert not (tmp_path / "build" / "model").exists()
