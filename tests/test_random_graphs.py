"""Random graphs, specialised, against the eager backend in float64.

The tolerance comes from the graph itself: the oracle runs again with an error of float32's size added after each
inexact step, and a program may stray a small multiple of how far those runs do.
"""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

import monotensor as mt
from monotensor.artifacts.deployment import Deployment
from monotensor.tensors.tracer import Tracer
from tests.artifacts.emulated import FOREIGN, EmulatedPath
from tests.gpus import PORTABLE, WHOLE, gpu
from tests.guard_pages import call_guarded
from tests.paths import TARGETS
from tests.random_graphs import LARGEST_RUN_SIZE, Drawing

_EPSILON = float(np.finfo("float32").eps)
_MARGIN = 16  # a step may be a few ulp off, and the disturbed runs may happen to stay close
_DISTURBED_RUNS = 3
_ROUGHNESS = {"convolution": 4}  # Winograd's transforms lose a few bits


def _largest(x):
    return np.abs(np.asarray(x)).max(initial=0)


def _oracle(recipe, arrays, rng):
    """Each result, and the error that it may have."""

    def disturb(name, value, operands):
        if isinstance(value.backend, Tracer):  # a scan of no steps traces its body to learn the shapes
            return value
        # Partial sums of n terms wander to sqrt(n) times the size of a term, even where the whole sum is small.
        floats = [np.asarray(x) for x in (value, *operands) if x.dtype.kind == "f"]
        size = max(max(_largest(x), np.linalg.norm(x.ravel()) / max(value.size, 1) ** 0.5) for x in floats)
        size *= _ROUGHNESS.get(name, 1)
        return value + np.asarray(_EPSILON * size * rng.choice([-1, 1], value.shape) * rng.uniform(0.5, 1, value.shape))

    inputs = [mt.tensor(x, "float64" if x.dtype.kind == "f" else None) for x in arrays]
    runs = [recipe(*inputs, disturb=disturb) for _ in range(_DISTURBED_RUNS)]
    for want, *disturbed in zip(recipe(*inputs), *runs, strict=True):
        yield want.numpy(), _MARGIN * max(_largest(x - want) for x in disturbed)


def check_random_graph(random, report=note, gpus=(), emulated=None):
    drawing = Drawing(random, "float32" if PORTABLE in gpus else "float64")
    recipe, rng = drawing.draw(), np.random.default_rng(random.getrandbits(32))
    assert not drawing.tracer.assumptions.solved
    specs = [spec for spec, _ in recipe.inputs.values()]
    programs = {name: mt.specialize(recipe, *specs, backend=gpu(name)) for name in gpus}
    if emulated:
        programs = {emulated: EmulatedPath(Deployment(emulated)).prepare(recipe, *specs)}
    else:
        programs = programs or {target: mt.specialize(recipe, *specs, target=target) for target in TARGETS[:2]}
        report(next(iter(programs.values())).explain("graph"))
    turns = [(LARGEST_RUN_SIZE, 5), (0, 3), (1, 1), (2, 0), (16, 17), rng.integers(1, LARGEST_RUN_SIZE, 2).tolist()]
    for turn in turns if drawing.dims else turns[:1]:
        sizes = {dim.name: max(size, dim.low) for dim, size in zip(drawing.dims, turn, strict=False)}
        arrays = recipe.arrays(rng, sizes)
        expected = list(_oracle(recipe, arrays, rng))
        for target, program in programs.items():
            results = program(*arrays)
            if not gpus and not emulated:
                call_guarded(program, arrays, results)
            for number, (got, (want, allowed)) in enumerate(zip(results, expected, strict=True)):
                label = f"result {number} on {target} at {sizes}"
                assert (got.dtype, got.shape) == (np.float32, want.shape), label
                error = _largest(got - want)
                assert error <= allowed + np.finfo("float32").tiny, f"{label} is off by {error}, not {allowed}"


def _sweep(examples):
    # A graph comes from one seed, so there is nothing to shrink.
    fixed = {"derandomize": True, "deadline": None, "database": None, "phases": [Phase.generate]}
    return settings(max_examples=examples, suppress_health_check=list(HealthCheck), **fixed)


@seed(2)
@_sweep(8)
@given(st.randoms(use_true_random=True))
def test_a_few_random_graphs(random):
    check_random_graph(random)


@pytest.mark.full
@pytest.mark.usefixtures("checked_scratch")
@seed(1)
@_sweep(280)
@given(st.randoms(use_true_random=True))
def test_many_random_graphs(random):
    check_random_graph(random)


@pytest.mark.full
@seed(5)
@_sweep(50)
@given(st.randoms(use_true_random=True))
def test_random_graphs_on_other_machines(random):
    check_random_graph(random, emulated=random.choice(FOREIGN))


@seed(3)
@_sweep(5)
@given(st.randoms(use_true_random=True))
def test_a_few_random_graphs_on_the_gpu(random):
    check_random_graph(random, gpus=[WHOLE])


@pytest.mark.full
@seed(4)
@_sweep(60)
@given(st.randoms(use_true_random=True))
def test_many_random_graphs_on_the_gpu(random):
    check_random_graph(random, gpus=[random.choice([WHOLE, PORTABLE])])
