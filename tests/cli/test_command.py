"""`monotensor specialize`, from its options to its refusals."""

import json
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import monotensor as mt
from monotensor import cli
from monotensor.cli import native
from tests.artifacts.programs import imported, run

MODELS = """\
import numpy as np
import monotensor as mt
from monotensor import B, Int, Tensor, nn

class Net(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(4, 3)

    def forward(self, x: Tensor[B, 2]) -> Tensor[B, 2]:
        return self.layer(x)

class Needy(nn.Module):
    def __init__(self, width): ...

instance, number, total = Net(), 3, mt.State(np.zeros(3, "float32"))

def builder():
    return Net()

def pick(x, index: Tensor[B, 1, Int], unused=None, scale=None):
    return x[index] * scale

def sensitive(x: Tensor[B, 1]):
    return (x - 0.5).log(), (x + 1e4) - 1e4, (x * 1e30) * 1e30, x.argmax(), x > 0

def add(x):
    total.value += x
    return {"total": total.value}

def entries():
    return {"add": (add, mt.Spec((3,))), "read": (lambda: total.value,)}

def mismatched(x):
    return x @ x

def buggy(x):
    return 1 / 0
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "zoo.py").write_text(MODELS)
    (tmp_path / "unparsed.py").write_text("def (")

    def invoke(line, status=0):
        result = CliRunner().invoke(
            cli.app, ["specialize", *["--target=x86_64-sse"] * ("--target" not in line), *line.split()]
        )
        assert result.exit_code == status and isinstance(result.exception, SystemExit | None), result.output
        return result.output

    yield invoke
    sys.modules.pop("zoo", None)


def test_version():
    assert run(sys.executable, "-m", "monotensor", "--version").startswith("monotensor 0.")


def test_weights_are_loaded_and_every_stage_is_a_plain_line(command, tmp_path):
    holder = mt.nn.Module()
    holder.layer = mt.nn.Linear(4, 3)
    mt.save("w.safetensors", holder)
    options = "--input x:float32:batch,4 --backend ndarray --name n -o out --target x86_64-linux"
    output = command(f"zoo.py:Net {options} --weights w.safetensors")
    assert "\x1b" not in output and "n.run(x: float32[batch, 4]) -> float32[batch, 3]" in output
    assert {"Loading", "Tracing", "Compiling", "Linking", "Checking", "Writing"} <= set(output.split())
    x = np.ones((2, 4), "float32")
    np.testing.assert_allclose(imported(tmp_path / "out/n").run(x), holder.layer(mt.tensor(x)).numpy(), atol=1e-6)


@pytest.mark.parametrize("model", ["zoo:instance", "zoo.py:builder", "zoo:instance.forward"])
def test_annotations_give_the_inputs(command, model):
    assert "run(x: float32[x.0, 4])" in command(f"{model} --random-weights")


def test_inputs_go_by_name_and_sizes_are_bounded_or_fixed(command, tmp_path):
    command("zoo:pick --input scale:float32: --input x:float32:rows,width --size rows=1..5 --size width=2")
    (entry,) = json.loads((tmp_path / "build/pick/manifest.json").read_text())["entries"]
    assert [x["shape"] for x in entry["inputs"]] == [["rows", 2], ["index.0"], []]
    assert any(guard.startswith("rows <= 5") for guard in entry["guards"])


def test_rounding_nan_and_overflow_are_no_disagreement(command):
    command("zoo:sensitive")


def test_several_stateful_entry_points_beside_a_users_project(command, tmp_path):
    (tmp_path / "pyproject.toml").write_text("")
    assert "left alone" in command("zoo:entries -o .")
    assert imported(tmp_path / "entries").read().tolist() == [0, 0, 0]


def test_a_wrong_program_is_never_written(command, tmp_path, monkeypatch):
    def spoil(*arguments):
        graph = optimise(*arguments)
        weight = max((node for node in graph.nodes if node.data is not None), key=lambda node: node.data.size)
        object.__setattr__(weight, "data", weight.data * np.float32(1.01))
        return graph

    optimise = native.optimise
    monkeypatch.setattr(native, "optimise", spoil)
    assert "disagrees with the float64 oracle" in command("zoo:Net --random-weights", 1)
    assert not (tmp_path / "build").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("zoo:Net", "never loaded or trained: layer."),
        ("zoo.py", "file.py:attribute"),
        ("absent.py:f", "no file absent.py"),
        ("absent.inner:f", "no module absent.inner"),
        ("unparsed.py:f", "SyntaxError"),
        ("zoo:absent", "no attribute 'absent'"),
        ("zoo:number", "gives int"),
        ("zoo:Needy", "needs the arguments width"),
        ("zoo:add", "--input x:float32:"),
        ("zoo:add --input y:float32:3", "no input called y; it takes (x)"),
        ("zoo:add --input x:3", "NAME:DTYPE:SHAPE"),
        ("zoo:add --input x:float32:-1", "NAME:DTYPE:SHAPE"),
        ("zoo:add --input x:real:3", "real"),
        ("zoo:Net --size n=1..4", "no input has a size called n"),
        ("zoo:Net --size x.0=4..1", "min <= max"),
        ("zoo:Net --size x.0", "NAME=MIN..MAX"),
        ("zoo:Net --weights absent", "absent"),
        ("zoo:Net --weights zoo.py", "zoo.py"),
        ("zoo:add --weights zoo.py", "needs a Module"),
        ("zoo:Net --name [my-net]", "cannot be called '[my-net]'"),
        ("zoo:Net --target vax", "no target called 'vax'"),
        ("zoo:Net --backend abacus", "abacus"),
        ("zoo:Net -o zoo.py", "not a folder"),
        ("zoo:entries --input x:float32:3", "their own specs"),
        ("zoo:mismatched --input x:float32:2,3", f"zoo.py:{MODELS.splitlines().index('    return x @ x') + 1}"),
        ("zoo:buggy --input x:float32:2", "return 1 / 0"),
    ],
)
def test_a_users_error_is_one_message(command, tmp_path, line, message):
    _, error = command(line, 1).split("error: ")
    assert message in error and "Traceback" not in error and "monotensor/" not in error
    assert not (tmp_path / "build").exists()
