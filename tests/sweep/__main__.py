"""`python -m tests.sweep`: checks random graphs against the oracle, and prints each seed that fails."""

import argparse
import os
import sys
import tempfile
from collections import Counter

from tests.sweep.trial import PLACES, Trial
from tests.sweep.workers import sweep

_COUNTS_EVERY = 100


def main():
    parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
    parser.add_argument("--backend", choices=PLACES, default="ndarray")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 1000), metavar=("FIRST", "STOP"))
    parser.add_argument("--show", type=int, metavar="SEED", help="print one graph, and check it in this process")
    options = parser.parse_args()
    if options.show is not None:
        trial = Trial(options.backend, options.show)
        print(trial.recipe, flush=True)
        return trial.check()
    seeds, counts, seconds = range(*options.seeds), Counter(graphs=0, failed=0), 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MONOTENSOR_CACHE"] = cache
        for seed, kinds, failure, taken in sweep(options.backend, seeds):
            counts.update(["graphs", *kinds], failed=int(failure is not None))
            seconds += taken
            if failure:
                print(f"seed {seed}: {failure}", flush=True)
            if counts["graphs"] % _COUNTS_EVERY == 0 or seed == seeds[-1]:
                print(*[f"{count} {kind}," for kind, count in counts.items()], f"{seconds:.0f} s of CPU", flush=True)
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
