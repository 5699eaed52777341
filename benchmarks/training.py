"""Times one Adam step against JAX and PyTorch, and measures its peak memory. Run `python -m benchmarks.training`."""

import argparse
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import tables
from benchmarks.__main__ import THREAD_VARIABLES, positive
from benchmarks.timing import Contender, interleaved
from benchmarks.training_steps import PEERS, PROBLEMS, TUNED, UNTUNED, Problem, jitted, pytorch

_CHECKED_STEPS = 3
_WARM_UP = 0.08  # seconds in which the system spreads a contender's threads over the cores again


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_memory(name: str, ours: bool) -> int:
    """The most bytes that this process ever holds, if it compiles a step and takes a few."""
    step, batch = (jitted if ours else pytorch)(PROBLEMS[name]), PROBLEMS[name].batch()
    for _ in range(_CHECKED_STEPS):
        step(*batch)
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _row(name: str, problem: Problem, peers: list[str], rounds: int) -> float | None:
    steps = {"jit": jitted(problem), "specialize": problem.specialized()} | {x: PEERS[x](problem) for x in peers}
    batch = problem.batch()
    losses = {who: [float(step(*batch)) for _ in range(_CHECKED_STEPS)] for who, step in steps.items()}
    for who, found in losses.items():
        np.testing.assert_allclose(found, losses["jit"], rtol=5e-3, err_msg=f"{who} learns differently")
    timings = interleaved({who: Contender(step, batch) for who, step in steps.items()}, rounds, _WARM_UP)
    ratio = min((timings[peer].median / timings["jit"].median for peer in peers), default=None)
    verdict = (
        ("", "")
        if ratio is None
        else (f"{ratio:.2f}×", tables.verdict(f"{problem.target:g}×", ratio >= problem.target))
    )
    tables.row(f"`{name}` {problem.title}", *map(tables.microseconds, timings.values()), *verdict)
    return ratio


def compare(names: list[str], peers: list[str], rounds: int) -> None:
    tables.heading("One Adam step, µs", "`jit`", "`specialize`", *peers, "Ratio", "Target")
    ratios = [_row(name, PROBLEMS[name], peers, rounds) for name in names]
    if known := [ratio for ratio in ratios if ratio is not None]:
        print(f"\nRatios: geometric mean {statistics.geometric_mean(known):.2f}×, lowest {min(known):.2f}×.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--threads", type=positive, default=2, metavar="N", help="default: %(default)s")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all; may be empty")
    parser.add_argument("--rounds", type=positive, default=7, metavar="N", help="default: %(default)s")
    parser.add_argument("--no-memory", action="store_true", help="leave out the table of peak memory")
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--only", nargs="+", choices=PROBLEMS, metavar="NAME", help=f"of {', '.join(PROBLEMS)}")
    rows.add_argument("--untuned", action="store_true", help="run other models and shapes instead")
    options = parser.parse_args()
    names = options.only or list(UNTUNED if options.untuned else TUNED)
    os.environ.update(dict.fromkeys([*THREAD_VARIABLES, "MONOTENSOR_THREADS"], str(options.threads)))

    print(f"Threads: {options.threads}. {', '.join(f'{x} {version(x)}' for x in ('monotensor', 'jax', 'torch'))}.")
    print(f"Times are medians of {options.rounds} interleaved rounds, ± half the interquartile range.")
    print("The ratio is the best peer's time over that of `jit`.", flush=True)
    apart(compare, names, options.peers, options.rounds)
    if not options.no_memory:
        tables.heading("Peak memory of the process, MB", "`jit`", "PyTorch")
        for name in names:
            tables.row(f"`{name}`", *[f"{apart(peak_memory, name, ours) / 1e6:.0f}" for ours in (True, False)])


if __name__ == "__main__":
    main()
