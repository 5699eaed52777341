"""For each reader, a function that writes valid files in the current folder, and gives one that reads a damaged copy.

That may in turn give a function, which runs what was read.
"""

import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from typer.testing import CliRunner

import monotensor as mt
from monotensor import cli, nn, optim
from monotensor.cli import build
from monotensor.codegen.passes import optimise
from monotensor.codegen.plan import plan_program
from monotensor.runtime.artifact import Artifact
from monotensor.runtime.session import Session
from tests.artifacts import programs
from tests.draws import normal
from tests.fuzz.mutations import damage_model, damaged_bytes, damaged_data, damaged_text
from tests.io.onnx import node_cases
from tests.io.onnx.graphs import model

_MODELS = [
    """(float[n, 2, 4] x) => (y) {
        a = Conv <pads = [1, 1], strides = [1], group = 1> (x, w)
        b = Transpose <perm = [0, 2, 1]> (a)
        c = Cast <to = 11> (b)
        d = Pad <mode = "edge"> (c, pads)
        y = If(yes) <then_branch = t () => (r) { r = Softmax <axis = 1> (d) }, else_branch = e () => (r) { r = Neg(d) }>
    }""",
    """(float[n, 2, 4] x) => (y, z) {
        s = Shape(x)
        a = local.Twice <axis = 1> (x)
        y, z = Loop(three, yes, a) <body = b (i, go, v) => (go, u, t) { u = Tanh(v) t = Expand(i, s) }>
    }""",
    """(float[n, 2, 4] x) => (y) {
        a = com.microsoft.FastGelu(x)
        b = MaxPool <kernel_shape = [2], strides = [2]> (a)
        y = Gather <axis = 0> (b, pads)
    }""",
]
_TWICE = '<domain: "local", opset_import: ["" : 20]> Twice <axis> (v) => (u) { u = Concat <axis: int = @axis> (v, v) }'


def _onnx_reader(models):
    def read(rng):
        proto, arrays = copy.deepcopy(rng.choice(models))
        for declared, array in zip(proto.graph.input, arrays, strict=True):  # what decides a shape must be stored
            if isinstance(array, np.ndarray | np.generic) and rng.random() < (0.9 if array.dtype.kind == "i" else 0.3):
                proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), declared.name))
        given = dict(zip([x.name for x in proto.graph.input], arrays, strict=True))
        for _ in range(count := rng.choice((0, 1, 1, 1, 2, 3))):
            damage_model(rng, proto)
        data = proto.SerializeToString()
        Path("model.onnx").write_bytes(data if count else damaged_bytes(rng, data))
        module = mt.load_onnx("model.onnx")
        inputs = [given.get(name) for name in module.input_specs]
        return partial(module if rng.randrange(3) else mt.specialize(module), *inputs)

    return read


def graphs():
    stored = {"w": normal(2, 2, 3), "pads": np.ones(6, np.int64), "yes": True, "three": 3}
    return _onnx_reader([(model(text, functions=_TWICE, **stored), [normal(3, 2, 4)]) for text in _MODELS])


def operators():
    """One of the standard's tests, for each of several hundred operators."""
    by_kind = {}
    for case in node_cases.cases():
        if "expanded" not in case.name and node_cases.is_plain(case):
            by_kind.setdefault(case.model.graph.node[0].op_type, []).append(case)
    readers = [
        _onnx_reader([(case.model, node_cases.arrays(case.data_sets[0][0])) for case in cases])
        for cases in by_kind.values()
    ]
    return lambda rng: rng.choice(readers)(rng)


def _damaged_json(rng, data):
    return json.dumps(damaged_data(rng, json.loads(data))).encode() if rng.randrange(4) else damaged_bytes(rng, data)


def checkpoints():
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    module.extras = [mt.State(x) for x in (True, np.ones(2, "complex128"), np.ones((0, 2), "float16"))]
    objects = module, optim.Adam(module.parameters()), mt.random.state
    mt.save("whole.safetensors", *objects, meta={"step": [1, 2]})
    whole = Path("whole.safetensors").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    keys = [key for key in json.loads(whole[8:end]) if key != "__metadata__"]
    index = json.dumps({"metadata": {"total_size": 1}, "weight_map": dict.fromkeys(keys, "whole.safetensors")}).encode()

    def read(rng):
        header = _damaged_json(rng, whole[8:end])
        name, data = rng.choice([
            ("damaged.safetensors", damaged_bytes(rng, whole)),
            ("damaged.safetensors", len(header).to_bytes(8, "little") + header + whole[end:]),
            ("damaged.safetensors.index.json", _damaged_json(rng, index)),
        ])  # fmt: skip
        Path(name).write_bytes(data)
        before = module.states()["0.weight"].stored
        try:
            mt.load(name, *objects, strict=bool(rng.randrange(2)))
        except mt.Error:
            assert module.states()["0.weight"].stored is before, "it was half loaded"
            raise

    return read


def _command(*arguments):
    """A refusal becomes an error again. It must be one of ours, and not one that was only caught and printed."""
    result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    cause = result.exception
    while cause is not None and isinstance(cause, SystemExit | cli.typer.Exit):
        cause = cause.__context__
    if result.exit_code:
        raise cause if result.exit_code == 1 else mt.OptionError(result.output)


def manifests():
    package = programs.memory().save("build", "memory", "x86_64-sse")
    whole = (package / "manifest.json").read_bytes()

    def read(rng):
        (package / "manifest.json").write_bytes(_damaged_json(rng, whole))
        match rng.randrange(8):
            case 0:
                _command("bench", "build", "--seconds=0")
            case 1 | 2 | 3:
                Session(Artifact(package, "memory").program()).add(np.ones((2, 3), "float32"))
            case _:
                _command("inspect", "build", *["--json"] * (rng.randrange(4) == 0))

    return read


_SOURCE = """
import monotensor as mt

def model(x, index):
    return (x @ mt.ones((4, 3)))[index].cumsum(0)
"""
_ENTRIES = [
    {"model": "source.py:model", "inputs": ["x:float32:batch,4", "index:int64:n"], "sizes": ["batch=1..8", "n=3"]},
    {"model": "source.onnx", "inputs": ["x:rows,4"], "sizes": ["rows=2.."], "const": ["shape=[-1,2]", "scale=0.5"]},
]
_COMMON = {"name": "net", "targets": ["aarch64-linux"], "cpu": "cortex-a76", "features": "+sve,-lse"}
_COMMON |= {"max-ram": "128K", "max-flash": "1.5M", "precision": "int8-weights"}


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_toml, value)) + "]" if isinstance(value, list) else json.dumps(value)


def commands():
    """Options and pyproject.toml, as far as the plan of a program. Nothing is compiled or written."""
    Path("source.py").write_text(_SOURCE)
    text = "(float[n, 4] x, int64[2] shape, float scale) => (y) { a = Mul(x, scale) y = Reshape(a, shape) }"
    onnx.save(model(text), "source.onnx")

    def plan(job, source, origin, report):
        plan_program(replace(source, graph=optimise(source.graph, job.backend)))

    build._write = plan

    def read(rng):
        entry = rng.choice(_ENTRIES) | _COMMON
        if rng.randrange(3) == 0:
            text = f"[tool.monotensor]\nspecialize = {_toml(damaged_data(rng, {'net': entry}))}".encode()
            Path("pyproject.toml").write_bytes(text if rng.randrange(4) else damaged_bytes(rng, text))
            return _command("specialize")
        listed = {key: x if isinstance(x, list) else [x] for key, x in entry.items() if key != "model"}
        flags = {"inputs": "input", "sizes": "size", "targets": "target"}
        options = [[f"--{flags.get(key, key)}", text] for key, texts in listed.items() for text in texts]
        for option in rng.choices(options[:4] if rng.randrange(2) else options, k=rng.choice((1, 1, 2))):
            option[1] = damaged_text(rng, option[1])
        return _command("specialize", entry["model"], *[f"{flag}={text}" for flag, text in options])

    return read


READERS = {reader.__name__: reader for reader in (graphs, operators, checkpoints, manifests, commands)}
