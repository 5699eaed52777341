"""Checks random graphs by seed, in a second process so that a crash or a hang ends only one graph."""

import gc
import multiprocessing
import signal
import time
import traceback
from pathlib import Path

from tests.sweep.trial import Trial

_CPU_SECONDS = 120  # for one graph
_WAITS = 900  # of a second each, for a graph that hangs without using the CPU. A pause of the sweep counts as one


def verdict(backend, seed):
    """What kind of graph it was, and one line about its failure if it failed."""
    kinds = []
    try:
        trial = Trial(backend, seed)
        kinds = trial.kinds
        trial.check()
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        words = " ".join(str(error).split())[:200]
        return kinds, f"{type(error).__name__}: {words} ({Path(frame.filename).name}:{frame.lineno})"
    return kinds, None


def _serve(connection, judge, backend):
    gc.set_threshold(50_000)  # collecting takes 6% of the time otherwise
    while True:
        seed, began = connection.recv(), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # whose signal ends the process, in native code too
        connection.send((*judge(backend, seed), time.process_time() - began))


def sweep(backend, seeds, judge=verdict):
    """Each seed with its kinds, its failure or None, and its seconds of CPU."""
    context, worker = multiprocessing.get_context("spawn"), None
    try:
        for seed in seeds:
            if worker is None or not worker.is_alive():
                connection, theirs = context.Pipe()
                worker = context.Process(target=_serve, args=(theirs, judge, backend))
                worker.start()
                theirs.close()
            connection.send(seed)
            if not any(connection.poll(1) for _ in range(_WAITS)):
                worker.kill()
            try:
                yield seed, *connection.recv()
            except (EOFError, ConnectionError):
                worker.join()
                hung = -worker.exitcode in (signal.SIGPROF, signal.SIGKILL)
                yield seed, [], f"{'hung' if hung else 'crashed'}, with exit code {worker.exitcode}", 0
    finally:
        if worker is not None:
            worker.kill()
            worker.join()
