"""Times a new process to its first answer: from C, and from Python on a read-only file system, beside ONNX Runtime.

A C process is timed from before it is spawned until it has ended. A Python one times itself, from after `import numpy`.
The files are in the page cache. The read-only mount is made with `unshare`, in a namespace of the child's own.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import tables
from benchmarks.peers import exported
from benchmarks.timing import Timing
from benchmarks.web import SMALL
from benchmarks.workloads import WORKLOADS

C_TARGET, PYTHON_TARGET = 5, 20  # milliseconds

_TIMED = """
import sys, time, numpy
x, start = numpy.ones({shape}, "float32"), time.perf_counter()
{work}
print(time.perf_counter() - start)
"""
_OURS = "sys.path.insert(0, sys.argv[1]); import model; model.run(x)"
_PEER = """import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx", providers=["CPUExecutionProvider"])
session.run(None, {session.get_inputs()[0].name: x})"""
_READ_ONLY = 'mount --bind -o ro "$0" "$0" && ! touch "$0/probe" 2>/dev/null && exec "$@"'


def time_c(program: Path) -> float:
    silenced = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    start = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(program, [program], {}, file_actions=silenced), 0)
    assert status == 0
    return time.perf_counter() - start


def time_python(work: str, shape: tuple[int, ...], folder: Path) -> float:
    python = [sys.executable, "-I", "-c", _TIMED.format(shape=shape, work=work), folder]
    return float(
        subprocess.check_output(["unshare", "--map-root-user", "--mount", "sh", "-c", _READ_ONLY, folder, *python])
    )


def contenders(name: str, folder: Path) -> dict[str, Callable[[], float]]:
    workload, bare, installed = WORKLOADS[name], folder / "bare", folder / "installed"
    package = workload.specialized(1, False).save(bare)
    library = [f"-L{package}", "-lmodel", f"-Wl,-rpath,{package}", "-pthread"]
    subprocess.run(["cc", "-O2", package / "example.c", *library, "-o", folder / "example"], check=True)
    compileall.compile_dir(shutil.copytree(bare, installed), quiet=1)  # as pip does
    shutil.copy(exported(workload.model(), workload.inputs()), installed / "model.onnx")
    return {
        "C": partial(time_c, folder / "example"),
        "Python, installed": partial(time_python, _OURS, workload.shape, installed),
        "Python, no bytecode": partial(time_python, _OURS, workload.shape, bare),
        "ONNX Runtime": partial(time_python, _PEER, workload.shape, installed),
    }


def main() -> None:
    names = [name for name, workload in WORKLOADS.items() if not workload.takes_tokens]
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=SMALL, metavar="NAME", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for name in options.only:
        with TemporaryDirectory() as folder:
            timers = contenders(name, Path(folder))
            rounds = [[timer() for timer in timers.values()] for _ in range(options.rounds)]
        times = [1e3 * Timing.of(samples).median for samples in zip(*rounds, strict=True)]
        if name == options.only[0]:
            tables.heading("To the first answer, ms", *timers, "Targets")
        met = times[0] < C_TARGET and max(times[1:3]) < PYTHON_TARGET
        tables.row(
            WORKLOADS[name].title, *map(tables.number, times), tables.verdict(f"{C_TARGET}, {PYTHON_TARGET}", met)
        )


if __name__ == "__main__":
    main()
