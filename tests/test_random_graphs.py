"""Random graphs, specialised, against the eager backend in float64. `python -m tests.sweep` runs many more."""

import os
import signal

import numpy as np
import pytest

from tests.sweep.oracle import Oracle
from tests.sweep.trial import Trial
from tests.sweep.workers import sweep


@pytest.mark.parametrize(("backend", "seed"), [("ndarray", n) for n in range(12)] + [("wgpu", n) for n in range(5)])
def test_a_few_random_graphs(backend, seed):
    Trial(backend, seed).check()


@pytest.mark.full
@pytest.mark.usefixtures("checked_scratch")
@pytest.mark.parametrize("seed", range(12, 500))
def test_many_random_graphs(seed):
    Trial("ndarray", seed).check()


@pytest.mark.full
@pytest.mark.parametrize("seed", [2949, 5867, 6002, 7717, 7864, 12155, 15889, 16050, 16150])
def test_graphs_that_magnify_their_rounding(seed):
    Trial("ndarray", seed).check()


@pytest.mark.full
@pytest.mark.parametrize("seed", range(50))
def test_random_graphs_on_other_machines(seed):
    Trial("emulated", seed).check()


@pytest.mark.full
@pytest.mark.parametrize("seed", range(5, 65))
def test_many_random_graphs_on_the_gpu(seed):
    Trial("wgpu", seed).check()


def test_the_oracle_notices_a_small_error_in_most_gradients():
    noticed = []
    for trial in [trial for seed in range(60) if (trial := Trial("ndarray", seed)).recipe.varied]:
        oracle = Oracle(trial.recipe, trial.recipe.arrays(trial.rng, trial.turns[-1]), trial.rng)
        *others, gradient = [x.astype("float32") for x in oracle.expected]
        oracle.check([*others, gradient], "rounded")
        if gradient.any():
            try:
                oracle.check([*others, gradient * np.float32(1.001)], "changed")
            except AssertionError:
                noticed.append(True)
            else:
                noticed.append(False)
    assert np.mean(noticed) > 0.6


def _ends_its_process(backend, seed):
    if seed < 2:
        os.kill(os.getpid(), [signal.SIGTERM, signal.SIGPROF][seed])
    return [backend], None


@pytest.mark.full
def test_a_sweep_outlives_a_crash_and_a_hang():
    crashed, hung, passed = [failure for _, _, failure, _ in sweep("ndarray", range(3), _ends_its_process)]
    assert (crashed.split(",")[0], hung.split(",")[0], passed) == ("crashed", "hung", None)
