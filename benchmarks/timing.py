"""Checks that contenders agree, and times them in interleaved rounds."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

BATCH_SECONDS = 0.005  # long enough to hide the clock, short enough that most batches escape other processes
TURN_SECONDS = 0.03  # what one contender gets in one round
QUIET_SECONDS = 0.012  # over one scheduler tick, which is when a spinning thread's time is counted


@dataclass(frozen=True)
class Settings:
    threads: int
    peers: tuple[str, ...]
    rounds: int
    interfaces: tuple[str, ...] = ("python",)


@dataclass(frozen=True)
class Contender:
    """One way to compute a result: `function(*inputs)`, called within `context`, does the work `repeats` times."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    repeats: int = 1

    def result(self) -> np.ndarray:
        with self.context():
            return np.array(self.function(*self.inputs))

    def timer(self) -> timeit.Timer:
        return timeit.Timer("function(*inputs)", globals={"function": self.function, "inputs": self.inputs})


@dataclass(frozen=True)
class Timing:
    """The median of some samples in seconds, and their interquartile range as a share of it."""

    median: float
    spread: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        low, median, high = np.quantile(samples, [0.25, 0.5, 0.75])
        return Timing(float(median), float((high - low) / median))


def wait_until_quiet() -> None:
    """Sleep until no thread of this process spins."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(QUIET_SECONDS)
        if time.process_time() - before < 0.1 * QUIET_SECONDS:
            return
    raise RuntimeError("a thread keeps spinning while idle, and would slow whatever is timed next")


def _turn(contender: Contender, warm_up: float) -> float:
    """The seconds that the work takes: the median over a few batches of calls."""
    timer = contender.timer()
    wait_until_quiet()
    with contender.context():
        while warm_up > 0:
            warm_up -= timer.timeit(1)
        # Finding the batch size also wakes the contender's threads and refills the caches.
        calls = 1
        while timer.timeit(calls) < BATCH_SECONDS / 2:
            calls *= 2
        batches: list[float] = []
        while sum(batches) < TURN_SECONDS:
            batches.append(timer.timeit(calls))
    return statistics.median(batches) / calls / contender.repeats


def race(contenders: Mapping[str, Contender], expected: np.ndarray, rounds: int) -> dict[str, Timing]:
    """Each contender's time, once all have given the expected result."""
    tolerance = 1e-4 * np.abs(expected).max()
    for name, contender in contenders.items():
        np.testing.assert_allclose(
            contender.result(), expected, rtol=0, atol=tolerance, strict=True, err_msg=f"{name} gave a wrong result"
        )
    return interleaved(contenders, rounds)


def interleaved(contenders: Mapping[str, Contender], rounds: int, warm_up: float = 0) -> dict[str, Timing]:
    """Each round starts with a different contender, and each turn with `warm_up` seconds that do not count."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for place in range(len(names)):
            name = names[(first + place) % len(names)]
            samples[name].append(_turn(contenders[name], warm_up))
    return {name: Timing.of(times) for name, times in samples.items()}
