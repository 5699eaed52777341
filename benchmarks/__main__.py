"""The command line: picks the rows, and starts one process for each thread count."""

import argparse
import multiprocessing
import os
import sys

from benchmarks.comparison import compare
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
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--only", nargs="+", choices=[*WORKLOADS, *OVERHEADS], metavar="NAME", help="run these rows")
    rows.add_argument("--untuned", action="store_true", help="run the odd and larger shapes instead")
    return parser.parse_args()


def main() -> None:
    options = parse()
    names = options.only or ([*UNTUNED] if options.untuned else [*TUNED, *OVERHEADS])
    for threads in options.threads:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        settings = Settings(threads, tuple(options.peers), options.rounds)
        process = multiprocessing.get_context("spawn").Process(target=compare, args=(names, settings))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The benchmarks failed with exit status {process.exitcode}")
        if not options.only:
            names = [name for name in names if name in WORKLOADS or name in THREADED]


if __name__ == "__main__":
    main()
