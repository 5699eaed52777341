"""Times every op case, specialised, against NumPy and PyTorch: `python -m benchmarks.ops`."""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

import monotensor as mt
from benchmarks import tables
from benchmarks.__main__ import THREAD_VARIABLES, positive
from benchmarks.op_problems import LIBRARIES, OURS, contenders, sizes_for
from benchmarks.timing import Contender, wait_until_quiet
from monotensor.testing.cases import FAMILIES
from monotensor.testing.operands import DTYPES, Case

ELEMENTS = (1000, 1_000_000)
LIMIT = 1.25  # our time over the faster peer's
_USUAL_DTYPES = {"float32", "int32"}
_DTYPE = re.compile(rf"\b({'|'.join(DTYPES)})\b")
_BATCH_SECONDS = 0.0005  # hides the clock, and mostly escapes other processes
_LONG_SECONDS = 0.02  # a call this long gains nothing from warm caches
_ROUNDS, _ROUNDS_IF_SLOW = 2, 8
_HOPELESS = 4  # a peer that takes this many times as long as the other is not timed again


@dataclass(frozen=True)
class Row:
    title: str
    seconds: dict[str, float]

    @property
    def ratio(self) -> float:
        return self.seconds[OURS] / min(seconds for name, seconds in self.seconds.items() if name != OURS)


def selected(pattern: str, every_dtype: bool) -> Iterator[tuple[str, Case]]:
    """Of the cases whose names differ only in dtypes, those in the usual dtypes, or else the first."""
    groups = defaultdict(list)
    for family, cases in FAMILIES.items():
        for case in cases:
            if re.search(pattern, title := f"{family}: {case.name}"):
                groups[_DTYPE.sub("", title)].append((title, case))
    for group in groups.values():
        usual = [(title, case) for title, case in group if set(_DTYPE.findall(title)) <= _USUAL_DTYPES]
        yield from group if every_dtype else usual or group[:1]


def _time(contender: Contender, threads: int) -> float:
    timer = contender.timer()
    if threads > 1:
        wait_until_quiet()
    else:
        timer.timer = time.thread_time  # which stops while another process has the core
    calls = 1
    while (seconds := timer.timeit(calls)) < _BATCH_SECONDS / 2:
        calls *= 4
    return (seconds if seconds > _LONG_SECONDS else min(seconds, timer.timeit(calls))) / calls


def race(title: str, calls: Mapping[str, Contender], threads: int) -> Row:
    """The least times of interleaved rounds. A row near the limit gets more rounds, so that noise does not fail it."""
    row = Row(title, {name: _time(contender, threads) for name, contender in calls.items()})
    for done in range(1, _ROUNDS_IF_SLOW):
        if done >= _ROUNDS and row.ratio < 1:
            break
        for name, contender in calls.items():
            if name == OURS or row.seconds[name] * row.ratio < _HOPELESS * row.seconds[OURS]:
                row.seconds[name] = min(row.seconds[name], _time(contender, threads))
    return row


def compare(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    np.seterr(all="ignore")
    rows, left_out = [], defaultdict(list)
    for title, case in selected(options.only, options.every_dtype):
        if case.peer is None:
            left_out["No peer"].append(title)
            continue
        try:
            for sizes in {str(sizes): sizes for sizes in (sizes_for(case, n) for n in ELEMENTS)}.values():
                calls = contenders(case, sizes, options.threads)
                label = " ".join([title, *[f"{name}={size}" for name, size in sizes.items()]])
                if len(calls) > 1:
                    rows.append(race(label, calls, options.threads))
                else:
                    left_out["No peer gave the same result"].append(label)
        except (mt.ShapeError, IndexError, ValueError) as error:
            left_out["Sizes that cannot be scaled"].append(f"{title} ({type(error).__name__})")
    report(sorted(rows, key=lambda row: -row.ratio), left_out, options.threads)


def report(rows: list[Row], left_out: Mapping[str, list[str]], threads: int) -> None:
    print(f"Threads: {threads}. NumPy {np.__version__}, PyTorch {torch.__version__}.")
    print("Times are the least of interleaved rounds. The ratio is our time over the faster peer's.")
    tables.heading("Case, µs", OURS, *LIBRARIES, "Ratio")
    for row in rows:
        times = [tables.number(1e6 * row.seconds[name]) if name in row.seconds else "" for name in (OURS, *LIBRARIES)]
        tables.row(row.title, *times, f"{row.ratio:.2f}")
    for reason, titles in left_out.items():
        print(f"\n{reason} ({len(titles)}): {'; '.join(titles)}.")
    if ratios := [row.ratio for row in rows]:
        print(f"\n{sum(ratio > LIMIT for ratio in ratios)} of {len(ratios)} rows are over {LIMIT}.", end=" ")
        print(f"Ratios: geometric mean {statistics.geometric_mean(ratios):.2f}, highest {ratios[0]:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.ops",
        description="Time each op case at about a thousand and a million elements, and print the worst ratios first.",
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for 'family: case'")
    parser.add_argument("--threads", type=positive, default=1, metavar="N", help="default: %(default)s")
    parser.add_argument("--every-dtype", action="store_true", help="not just float32 and int32")
    options = parser.parse_args()
    try:
        if not any(selected(options.only, options.every_dtype)):
            parser.error(f"no case matches {options.only!r}; the families are {', '.join(FAMILIES)}")
    except re.error as error:
        parser.error(f"{options.only!r} is not a regular expression: {error}")
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(options.threads)))
    process = multiprocessing.get_context("spawn").Process(target=compare, args=(options,))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"The benchmarks failed with exit status {process.exitcode}")


if __name__ == "__main__":
    main()
