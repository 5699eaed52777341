"""Small programs to save, and ways to run what was saved."""

import importlib.util
import itertools
import subprocess
import sys

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn

AWKWARD = 'a*/b"c??/\\\n/*é'
_imports = itertools.count()


class Classifier(nn.Module):
    def __init__(self):
        self.hidden, self.head = nn.Linear(48, 96), nn.Linear(96, 5)

    def forward(self, x):
        return self.head(nn.relu(self.hidden(x)))


class Memory(nn.Module):
    def __init__(self):
        self.total, self.calls = mt.State(np.float32([1, 2, 3])), mt.State(np.int64(0))
        self.table = mt.Param(np.arange(12, dtype="float32").reshape(4, 3))

    def add(self, x):
        self.total.value += x.sum(axis=0)
        self.calls.value += 1
        return self.total.value, self.calls.value

    def look_up(self, batch):
        return {AWKWARD: self.table.value[batch[AWKWARD]]}


def classifier():
    return mt.specialize(Classifier(), mt.Spec(("batch", 48)))


def memory():
    model, rows = Memory(), mt.Spec((mt.Dim("rows", max=9), 3))
    keys = mt.Spec((mt.Dim(AWKWARD, max=7),), "int64")
    return mt.specialize({"add": (model.add, rows), "look_up": (model.look_up, {AWKWARD: keys})})


def example_input(*shape):
    """What example.c fills a float input with."""
    return ((np.arange(np.prod(shape)) % 7 + 1) / 8).astype("float32").reshape(shape)


def imported(package):
    name = f"artifact_{next(_imports)}"
    spec = importlib.util.spec_from_file_location(name, package / "__init__.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def compiled(source, binary, *packages):
    pytest.importorskip("ziglang")
    options = ["-std=c11", "-mcpu=baseline", "-Wall", "-Wextra", "-Werror", "-pthread"]
    for package in packages:
        options += [f"-I{package}", f"-L{package}", f"-l{package.name}", f"-Wl,-rpath,{package}"]
    run(sys.executable, "-m", "ziglang", "cc", source, *options, "-o", binary)
    return binary


def printed(text):
    return [np.array(line.partition(":")[2].split(), "float32") for line in text.splitlines() if " out_" in line]
