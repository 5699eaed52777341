"""The command for other targets and for a whole project, and `inspect`, `bench` and `targets`."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import monotensor as mt
from monotensor import cli
from monotensor.cli import native
from monotensor.codegen.target import NAMED
from tests.artifacts.emulated import need_programs
from tests.artifacts.programs import imported

MODEL = """\
import numpy as np
import monotensor as mt
from helper import SCALE

class Net(mt.nn.Module):
    def __init__(self):
        self.layer, self.calls = mt.nn.Linear(4, 3), mt.State(np.int32(0))

    def forward(self, x):
        self.calls.value += 1
        return self.layer(x) * SCALE

def double(x):
    return x + x
"""
PROJECT = """\
[tool.monotensor.specialize]
targets = "x86_64-sse"

[tool.monotensor.specialize.net]
model = "model.py:Net"
inputs = ["x:float32:batch,4"]
weights = "net.safetensors"

[tool.monotensor.specialize.twice]
model = "model:double"
inputs = ["x:float32:n"]
sizes = ["n=1..8"]
max-ram = 4096
"""
NET = "specialize model.py:Net --input x:float32:batch,4 --random-weights"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within the second would not outdate it
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "helper.py").write_text("SCALE = 2")

    def invoke(line, status=0):
        result = CliRunner().invoke(cli.app, shlex.split(line))
        assert result.exit_code == status and isinstance(result.exception, SystemExit | None), result.output
        return result.output

    yield invoke
    for name in ("model", "helper"):
        sys.modules.pop(name, None)


def _save_weights():
    holder = mt.nn.Module()
    holder.layer, holder.calls = mt.nn.Linear(4, 3), mt.State(mt.zeros((), "int32"))
    mt.save("net.safetensors", holder)


def test_a_bare_command_builds_what_has_changed(command, tmp_path, monkeypatch):
    def rebuilt(line="specialize"):
        return re.findall(r"Wrote build/(\w+)", command(line))

    (tmp_path / "pyproject.toml").write_bytes(PROJECT.replace("\n", "\r\n").encode("utf-8-sig"))
    _save_weights()
    assert rebuilt() == ["net", "twice"] and imported(tmp_path / "build/twice").run([1]).tolist() == [2]
    (tmp_path / "model.py").write_text(f"# A comment\n{MODEL}")
    assert rebuilt() == []
    (tmp_path / "helper.py").write_text("SCALE = 3")
    assert rebuilt() == ["net"]
    mt.random.seed(1)
    _save_weights()
    assert rebuilt() == ["net"]
    (tmp_path / "pyproject.toml").write_text(PROJECT.replace("1..8", "1..9"))
    assert rebuilt() == ["twice"]
    (tmp_path / "build/net/libnet.a").write_bytes(b"damaged")
    monkeypatch.chdir(tmp_path / "build")
    assert rebuilt() == ["net"]
    assert rebuilt("specialize --force") == ["net", "twice"]


def test_a_change_to_a_kernel_is_built(command, tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.monotensor.specialize.k]\nmodel = "model.py:f"\ninputs = "x:float32:1"\ntargets = "x86_64-sse"'
    )
    for factor in (2, 3):
        (tmp_path / "model.py").write_text(
            f"import monotensor as mt\nscale = mt.kernel(lambda x: x * {factor})\nf = lambda x: scale(x)"
        )
        assert "Wrote" in command("specialize")
    assert imported(tmp_path / "build/k").run([1]).tolist() == [3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PROJECT, "[project]", "lists no model"),
        (PROJECT, "[tool]\nmonotensor = 3", "lists no model"),
        ("]\nmodel", "\nmodel", "not valid TOML"),
        ("targets", "target", "unknown key 'target'; use targets"),
        ('model = "model:double"', "", "specialize.twice] needs a model"),
        ('["n=1..8"]', "[8]", "sizes in [tool.monotensor.specialize.twice] must be a list of strings"),
        ("max-ram = 4096", 'random-weights = "no"', "must be true or false"),
        ("max-ram = 4096", 'name = "net"', "would both write"),
        ("max-ram = 4096", 'targets = ["vax"]', "no target called 'vax'"),
    ],
)
def test_a_mistake_in_the_project_stops_it_before_any_build(command, tmp_path, old, new, message):
    (tmp_path / "pyproject.toml").write_text(PROJECT.replace(old, new))
    assert message in command("specialize", 1) and not (tmp_path / "build").exists()


def test_several_targets_are_checked_inspected_and_timed(command, tmp_path):
    need_programs("node", "qemu-aarch64")
    output = command(f"{NET} --size batch=1..64 --target wasm32 --target aarch64-linux --target x86_64-sse")
    assert re.findall("checked (.*):", output) == [
        "wasm32-simd under node",
        "aarch64-neon under qemu-aarch64",
        "x86_64-sse",
    ]

    shown = command("inspect build/wasm32/net")
    for line in ("net, for ndarray, wasm32", "run(x: float32[batch, 4])", "needs batch <= 64", "state calls: int32[]"):
        assert line in shown
    assert re.search(r"inputs and outputs +1,792 bytes", shown) and "net.d.ts" in shown
    assert [x["target"] for x in json.loads(command("inspect --json")).values()] == [
        "aarch64-linux",
        "wasm32",
        "x86_64-sse",
    ]

    skipped, *timed = command("bench --size batch=5 --seconds 0.01 --threads 1").splitlines()
    assert (
        "is not timed" in skipped
        and [bool(re.search(r"run\(batch=5\) takes [\d.]+ .?s", x)) for x in timed] == [True] * 2
    )
    for line, message in [
        ("bench build/aarch64-linux", "cannot be timed here"),
        ("bench build/wasm32 --size batch=65", "batch <= 64"),
        ("bench build/x86_64-sse --size batch=65", "batch <= 64"),
        ("bench build/x86_64-sse --threads 0", "from 1 to"),
        ("bench --size n=1", "no input has a size called n"),
        ("bench --size batch=1..2", "takes one number"),
        ("inspect absent", "no folder absent"),
        ("inspect build/x86_64-sse/net/_runtime", "holds no artifact"),
    ]:
        assert message in command(line, 1)
    (tmp_path / "build/wasm32/net/manifest.json").write_text('{"format": 1}')
    assert "is damaged" in command("inspect", 1)


def test_it_says_when_a_target_could_not_be_run(command, monkeypatch):
    assert "NOT CHECKED: this machine cannot run" in command(f"{NET} --target x86_64-windows --cpu znver3")
    need_programs("node")
    monkeypatch.setattr(native, "_PATIENCE", 0)
    assert "NOT CHECKED: node had not finished" in command(f"{NET} --target wasm32")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "needs qemu-riscv64 to run here" in command(f"{NET} --target riscv64-linux")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target cortex-m4 --size batch=64 --max-ram 1K", r"RAM, [\d,]+ more than the limit of 1,024\n.*stack"),
        ("--target cortex-m4 --size batch=1 --max-flash 100", r"more than the limit of 100\n  flash.*weights"),
        ("--target cortex-m4 --max-ram 1M", "RAM without bound.*unbounded"),
        ("--max-ram lots", "number of bytes"),
        ("--target aarch64-linux --cpu cortex-a72x", "no CPU called 'cortex-a72x'; it has cortex-a72"),
        ("--target aarch64-linux --features +sev", "no CPU feature called 'sev'"),
        ("--target aarch64-linux --features=-neon", "needs neon"),
        ("--target cortex-m4 --cpu cortex-a7", "needs mclass"),
        ("--cpu core2", "needs popcnt"),
        ("--cpu 'a\" b'", "names no CPU"),
        ("--target native --cpu znver4", "already names an instruction set"),
        ("--target wasm32 --target cortex-m4 --cpu cortex-m7", "go with one --target"),
        ("--training step", "list of entry points"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(command, tmp_path, options, message):
    assert re.search(message, command(f"{NET} {options}", 1), re.DOTALL) and not (tmp_path / "build").exists()


def test_options_without_a_model_are_refused(command):
    assert "need a model" in command("specialize --target wasm32", 1)
    assert "name a model" in command("specialize", 1)


def test_the_list_of_targets_is_that_of_the_guide(command):
    listed = [line.split()[0] for line in command("targets").splitlines()[1:]]
    guide = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    assert listed == ["native", *NAMED] and [name for name in listed if f"`{name}`" not in guide] == []
