"""The ways in which users reach a program. Each gives a function of a workload's arrays, for a number of threads."""

import importlib
import sys
import uuid
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import monotensor as mt
from benchmarks.peers import exported
from benchmarks.workloads import Workload


def python(workload: Workload, threads: int) -> "mt.Specialized":
    return workload.specialized(threads, workload.symbolic)


def tuned(workload: Workload, threads: int) -> "mt.Specialized":
    """Only products of fixed sizes are tuned."""
    return workload.specialized(threads, symbolic=False, tune=True)


def onnx(workload: Workload, threads: int) -> "mt.Specialized":
    """The file that ONNX Runtime gets, whose shapes are static."""
    model = mt.load_onnx(exported(workload.model(), workload.inputs()))
    return mt.specialize(model, backend=mt.NdArray(threads=threads))


def artifact(workload: Workload, threads: int) -> Callable[..., Any]:
    """Saved as it is by default, for every CPU of this platform."""
    name = f"benchmarked_{uuid.uuid4().hex}"
    with TemporaryDirectory() as folder:
        python(workload, threads).save(folder, name=name)
        sys.path.append(folder)
        package = importlib.import_module(name)
        sys.path.remove(folder)
        package.set_threads(threads)
        package.run(*workload.inputs())
    return sys.modules.pop(name).run


INTERFACES = {"python": python, "tuned": tuned, "onnx": onnx, "artifact": artifact}
