"""The command works where monotensor is installed, away from the checkout."""

import os
import sys
import venv
from pathlib import Path

import pytest

from tests.artifacts.programs import run

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_command_builds_an_artifact(tmp_path, source):
    origin = f"git+{CHECKOUT.as_uri()}".replace("///", "//localhost/")  # older pips need a host after "name @"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT)
        origin = next(tmp_path.glob("*.whl")).as_uri()
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    away = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        f"monotensor[export] @ {origin}",
        **away,
    )

    (tmp_path / "model.py").write_text("def double(x):\n    return x + x\n")
    run(tmp_path / "env/bin/monotensor", "specialize", "model.py:double", "--input", "x:float32:n", **away)
    script = "import sys; sys.path.insert(0, 'build'); import double; print(double.run([1, 2]))"
    assert run(python, "-c", script, **away) == "[2. 4.]\n"
