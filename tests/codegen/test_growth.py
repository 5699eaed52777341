"""Large graphs: no stage recurses along them, and neither the work nor the code grows faster than they do."""

import cProfile
import pstats
from functools import reduce
from operator import add, mul

import numpy as np
import pytest

import monotensor as mt
from benchmarks.growth import KINDS, X
from monotensor.codegen.memory import plan_slots


def _calls(kind, nodes):
    function = KINDS[kind](nodes)
    with cProfile.Profile() as profile:
        mt.specialize(function, X)
    return pstats.Stats(profile).total_calls


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_the_compiler_makes_as_many_calls_for_each_node_of_a_larger_graph(kind):
    mt.specialize(KINDS[kind](24), X)
    assert _calls(kind, 1600) < 4.3 * _calls(kind, 400)


@pytest.mark.parametrize(
    ("kind", "nodes"), [("chain", 6000), *[pytest.param(kind, 3000, marks=pytest.mark.full) for kind in KINDS]]
)
def test_a_graph_deeper_than_pythons_stack(kind, nodes):
    got, eager = mt.specialize(KINDS[kind](nodes), X)(X), KINDS[kind](nodes)(mt.tensor(X))
    np.testing.assert_allclose(got, np.array(eager), rtol=1e-3, atol=1e-4)


def test_eager_gradients_of_a_long_chain():
    def halved(x):
        for _ in range(1500):
            x = -(x + 1.0)
        return x.sum() / 2

    np.testing.assert_array_equal(mt.grad(halved)(mt.tensor(X)), np.full_like(X, 0.5))


@pytest.mark.parametrize("rows", [4, "rows"])
def test_unrolled_steps_share_their_kernels(backend, rows):
    def states(xs, weight):
        found = [xs[0]]
        for at in range(1, xs.shape[0]):
            found.append(mt.tanh(found[-1] @ weight + xs[at]))
        return mt.stack(found)

    xs, weight = np.tile(X, (40, 1, 1)) * np.linspace(0, 1, 40, dtype=np.float32)[:, None, None], X.T @ X / 16
    fast = mt.specialize(states, mt.Spec((40, rows, 16)), weight, backend=backend)
    np.testing.assert_allclose(fast(xs, weight), states(mt.tensor(xs), mt.tensor(weight)), atol=1e-4)
    assert int(fast.explain().split()[0]) <= 8


@pytest.mark.parametrize("steps", [1, 7, 64, 101])
def test_each_value_takes_the_first_slot_that_is_free(steps):
    lives = np.sort(np.random.default_rng(steps).integers(0, steps, (200, 2))).tolist()
    touched = [[item for item, life in enumerate(lives) if step in life] for step in range(steps)]
    expected = []
    for item, (first, last) in enumerate(lives):
        free = [slot for slot in expected if all(lives[x][1] < first or last < lives[x][0] for x in slot)]
        free[0].append(item) if free else expected.append([item])
    assert [slot.items for slot in plan_slots(touched, lambda item: 1000 - item)] == expected


def test_the_call_from_python_has_no_more_code_for_more_arrays():
    def branches(count):
        text = mt.specialize(lambda xs: [-x for x in xs], [X] * count).explain("llvm")
        return text[text.index("@call0(") :].count(" br ")

    assert branches(40) == branches(2)


def test_a_long_loop_body_is_not_copied_kernel_by_kernel():
    small, large = (mt.specialize(KINDS["scan"](nodes), X).metadata()["code_bytes"] for nodes in (100, 400))
    assert large - small < 150 * 200  # bytes for each further launch


@pytest.mark.parametrize(
    "function",
    [
        lambda x: mt.softmax(reduce(mul, [1.001] * 1100, x @ x.T)) @ x,
        lambda x: mt.scan(lambda total, row: (reduce(add, [row] * 1100, total), None), x[0], x)[0],
    ],
    ids=["scales before a softmax", "terms of a carry"],
)
def test_patterns_are_not_followed_down_pythons_stack(function):
    np.testing.assert_allclose(mt.specialize(function, X)(X), function(mt.tensor(X)), rtol=1e-3, atol=1e-3)
