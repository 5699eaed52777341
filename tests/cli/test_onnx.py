"""`monotensor specialize model.onnx`."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from monotensor import cli
from tests.artifacts.programs import imported
from tests.draws import normal
from tests.io.onnx.graphs import assert_same, model

AWKWARD = 'a*/b"c:0'


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """(float[rows, 4] x, float[1, columns] z, int64[2] shape) => (y, w) {
        p = MatMul(x, weight)
        y = Reshape(p, shape)
        w = Neg(z)
    }"""
    proto = model(text, weight=normal(4, 6))
    proto.graph.input[0].name = proto.graph.node[0].input[0] = AWKWARD
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = 'n */ "\n\\ + 1'
    onnx.save(proto, "My-Model.v2.onnx")

    def invoke(*options, status=0):
        result = CliRunner().invoke(cli.app, ["specialize", "My-Model.v2.onnx", "--target=x86_64-sse", *options])
        assert result.exit_code == status and isinstance(result.exception, SystemExit | None), result.output
        return result.output

    return invoke


def test_the_artifact_takes_inputs_by_position_or_by_their_names(command, tmp_path):
    output = command("--const", "shape=[-1,3]", "--input", "z:batch,columns", "--dim", "columns=2")
    assert "z: float32[batch, 2]" in output
    package, x, z = imported(tmp_path / "build" / "my_model_v2"), normal(5, 4), normal(3, 2)
    for got in (package.run(x, z), package.run(z=z, **{AWKWARD: x})):
        assert_same(got, [(x @ normal(4, 6)).reshape(10, 3), -z])


def test_a_constant_may_come_from_a_file_and_a_name_may_hold_a_colon(command):
    np.save("shape.npy", np.array([2, 6]))
    assert "-> float32[2, 6]" in command("--const", "shape=shape.npy", "--input", f"{AWKWARD}:float32:2,4")


@pytest.mark.parametrize(("options", "message"), [
    ("", "--const shape=VALUE"),
    ("--const shape=two", "--const takes NAME=VALUE"),
    ("--const shape=[1,2,3]", "shape must have shape (2,)"),
    ("--const shape=[1.5,2]", "shape must be int64"),
    ("--const other=1", "no input called other"),
    ("--dim depth=1", "no input has a size called depth"),
    ("--input z:int64:1,2", "z is float32 in the file"),
    ("--input other:1,2", "no input called other"),
    ("--name= -o build/out", "cannot be called ''"),
    ("--name a/b", "cannot be called 'a/b'"),
])  # fmt: skip
def test_a_mistake_gives_one_message_and_writes_nothing(command, tmp_path, options, message):
    assert message in command(*options.split(), status=1)
    assert not (tmp_path / "build").exists()


@pytest.mark.parametrize(("file", "message"), [
    ("模型.onnx", "Give it one with --name"),
    ("lists.onnx", "if it is a sequence"),
])  # fmt: skip
def test_a_file_that_needs_more_says_what(tmp_path, file, message):
    onnx.save(model("(seq(float[2]) x) => (y) { y = ConcatFromSequence <axis = 0> (x) }"), tmp_path / file)
    result = CliRunner().invoke(cli.app, ["specialize", str(tmp_path / file), "-o", str(tmp_path / "out")])
    assert result.exit_code == 1 and message in result.output
