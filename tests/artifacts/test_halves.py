"""Artifacts whose inputs, outputs and state are 16-bit floats."""

import sys
import tomllib

import numpy as np
import pytest
from typer.testing import CliRunner

import monotensor as mt
from monotensor.cli import app
from tests.artifacts.emulated import need_programs
from tests.artifacts.programs import compiled, run
from tests.halves import each_half, rounded

FROM_PYTHON = """
import sys
sys.modules["monotensor"] = None
import doubler
print(doubler.run([1, 2, 3]).tolist(), [x.dtype.name for x in doubler.get_state().values()], "ml_dtypes" in sys.modules)
"""
FROM_JAVASCRIPT = """
const model = await (await import(process.argv[1])).load();
console.log(model.run(new Uint16Array(3).fill(Number(process.argv[2]))).data.join(" "));
try { model.run([1, 2, 3]); } catch (error) { console.log(error.message); }
"""


def _doubler(dtype, backend="ndarray", weight=None):
    total, steps = mt.State(mt.ones(3, dtype, backend)), mt.tensor([2, 4, 8], weight or dtype, backend)

    def add(x):
        total.value += (x * steps).astype(dtype)
        return total.value

    return mt.specialize(add, mt.Spec((3,), dtype), backend=backend)


def _bits(values, dtype):
    return rounded(values, dtype).view("uint16").tolist()


@each_half
def test_from_python(dtype, backend, tmp_path):
    """Weights of bfloat16 alone need no ml_dtypes."""
    package = _doubler(dtype, backend, "bfloat16").save(tmp_path, "doubler")
    needs = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any("ml_dtypes" in name for name in needs) == (dtype == "bfloat16")
    text = run(sys.executable, "-c", FROM_PYTHON, cwd=tmp_path)
    assert f"[3.0, 9.0, 25.0] ['{dtype}'] {dtype == 'bfloat16'}" in text
    result = CliRunner().invoke(app, ["bench", str(package), "--seconds", "0.01"])
    assert result.exit_code == 0, result.output


@pytest.mark.full
@each_half
def test_from_c_and_javascript(dtype, tmp_path):
    program, wanted = _doubler(dtype), _bits([3, 5, 9], dtype)
    package = program.save(tmp_path / "c", "doubler")
    printed = run(compiled(package / "example.c", tmp_path / "example", package)).partition(":")[2]
    assert [int(word, 16) for word in printed.split()] == wanted
    need_programs("node")
    module = program.save(tmp_path / "web", "doubler", "wasm32") / "doubler.js"
    values, refusal = run("node", "--input-type=module", "-e", FROM_JAVASCRIPT, module, _bits(1, dtype)).splitlines()
    assert np.array(values.split(), int).tolist() == wanted and f"the bits of its {dtype} values" in refusal
