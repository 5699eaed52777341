"""The command line: picks the rows, and starts one process for each thread count."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.comparison import compare
from benchmarks.interfaces import INTERFACES
from benchmarks.overheads import OVERHEADS, THREADED
from benchmarks.peers import PEERS
from benchmarks.timing import Settings
from benchmarks.workloads import TUNED, UNTUNED, WORKLOADS

# OpenMP, NumPy's BLAS and JAX size their pools from these, once in a process.
THREAD_VARIABLES = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Time monotensor and its peers in interleaved rounds, and print Markdown tables.",
        epilog=f"Rows: {', '.join([*TUNED, *OVERHEADS])}. Untuned rows: {', '.join(UNTUNED)}.",
    )
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2], metavar="N", help="default: 1 2")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all; may be empty")
    parser.add_argument("--rounds", type=positive, default=7, metavar="N", help="default: %(default)s")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=["python"], help="the slowest counts")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios, as SVG or PNG")
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--only", nargs="+", choices=[*WORKLOADS, *OVERHEADS], metavar="NAME", help="run these rows")
    rows.add_argument("--untuned", action="store_true", help="run the odd and larger shapes instead")
    rows.add_argument("--draws", nargs=2, type=int, metavar=("SEED", "COUNT"), help="run random models instead")
    return parser.parse_args()


def main() -> None:
    options = parse()
    names = options.only or ([*UNTUNED] if options.untuned else [*TUNED, *OVERHEADS])
    if options.draws:
        names = [str(options.draws[0] + number) for number in range(options.draws[1])]
    runs = {}
    for threads in options.threads:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        settings = Settings(threads, tuple(options.peers), options.rounds, tuple(options.interfaces))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[threads] = process.submit(compare, names, settings).result()
        if not options.only:
            names = [name for name in names if name not in OVERHEADS or name in THREADED]
    if options.chart and all(runs.values()):
        draw_chart(runs, options.chart)


if __name__ == "__main__":
    main()
