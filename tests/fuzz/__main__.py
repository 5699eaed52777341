"""Feeds a reader damaged input, under caps on memory and time: `python -m tests.fuzz READER --cases 5000`.

A case must succeed, or end in one of our errors, or in a `MemoryError` that names the size. Any other is printed with
its seed, and `--first SEED --cases 1` repeats it. So is a crash, as the cases run in a child process.
A model that was read is also run. It may rightly ask for more work than the cap allows, and then counts as long.
"""

import argparse
import contextlib
import mmap
import os
import random
import re
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from tempfile import TemporaryDirectory

MOST_BYTES = 3 << 30
MOST_SECONDS = 3  # of CPU time for one case
_RUNNING = 8  # the child shares the seed in hand with its parent, and then this byte


class OutOfTime(BaseException):
    pass


def _out_of_time(*_):
    raise OutOfTime


def _is_clear(error):
    """An artifact has copies of our error classes, which all have a location."""
    return bool(re.search(r"\d", str(error)) if isinstance(error, MemoryError) else hasattr(error, "location"))


def _attempt(read, seed, progress):
    progress[:] = seed.to_bytes(8) + b"\0"
    # The timer cannot interrupt native code, so this limit ends the process.
    used = int(sum(os.times()[:2]))
    resource.setrlimit(resource.RLIMIT_CPU, (used + 2 * MOST_SECONDS, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        if run := read(random.Random(seed)):
            progress[_RUNNING] = 1
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS / 8)
            run()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _attempt_all(read, seeds, progress):
    signal.signal(signal.SIGPROF, _out_of_time)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    outcomes, seen = Counter(), set()
    for seed in seeds:
        try:
            _attempt(read, seed, progress)
            outcomes["read"] += 1
        except (Exception, OutOfTime) as error:
            is_long = isinstance(error, OutOfTime) and progress[_RUNNING]
            outcomes[outcome := "long" if is_long else "refused" if _is_clear(error) else "faults"] += 1
            frames = [x for x in traceback.extract_tb(error.__traceback__) if "monotensor/" in x.filename]
            places = [f"{x.filename.rpartition('monotensor/')[2]}:{x.lineno}" for x in frames]
            where = " > ".join([place for place in places[:-3] if "operators" in place][-1:] + places[-3:])
            if outcome == "faults" and where not in seen:
                seen.add(where)
                print(f"seed {seed}: {error!a:.200} in {where}", flush=True)
    print(", ".join(f"{outcomes[name]} {name}" for name in ("read", "refused", "long", "faults")), flush=True)
    return int(outcomes["faults"] > 0)


def main():
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "MONOTENSOR_THREADS": "1"}  # each thread takes address space
    from tests.fuzz.readers import READERS

    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("readers", nargs="+", choices=READERS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=1000)
    options, failed, progress = parser.parse_args(), False, mmap.mmap(-1, _RUNNING + 1)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name in options.readers:
        with TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["MONOTENSOR_CACHE"] = folder
            read, seeds = READERS[name](), range(options.first, options.first + options.cases)
            print(f"{name}:", flush=True)
            while seeds:
                if (child := os.fork()) == 0:
                    os._exit(_attempt_all(read, seeds, progress))
                status, last = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int.from_bytes(progress[:_RUNNING])
                is_long = status == -signal.SIGXCPU and progress[_RUNNING]
                if status < 0:
                    print(f"seed {last}: {'long' if is_long else signal.strsignal(-status)}", flush=True)
                failed, seeds = failed or not (status == 0 or is_long), range(last + 1, seeds.stop)
    sys.exit(failed)


if __name__ == "__main__":
    main()
