"""`vmap`: axes, `State`, random draws, control flow and errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from monotensor import nn
from tests.draws import normal

A, B = normal(3, 4), normal(4, 3, seed=1)


def looped(function, *stacks):
    rows = [function(*map(mt.tensor, example)) for example in zip(*stacks, strict=True)]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def test_axes_may_be_nested_negative_or_missing():
    def f(pair, name, *, scale):
        return {"sum": pair["a"] + pair["b"] * scale, "rest": (name, 1.0)}

    got = mt.vmap(f, ({"a": 0, "b": -1}, None), {"sum": -1, "rest": (None, 0)})({"a": A, "b": B}, "text", scale=A[:, 0])
    assert_allclose(got["sum"], A.T + B * A[:, 0])
    assert (got["rest"][0], got["rest"][1].tolist()) == ("text", [1, 1, 1])


def test_maps_nest(path):
    product = mt.vmap(mt.vmap(mt.dot, (None, 1)), (0, None))
    assert_allclose(path(product, A, B), A @ B, rtol=1e-5)


def test_no_examples(path):
    def f(x):
        return mt.cond(x[0] > 0, mt.softmax, mt.negative, x)

    assert path(mt.vmap(mt.grad(lambda x: f(x)[0])), A[:0]).shape == (0, 4)


def test_gradients_for_each_example(path):
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(0), nn.Linear(4, 3))
    by_parameter = mt.grad(lambda x, y: nn.cross_entropy(model(x[None]), y), model.parameters())

    def gradients(x, y):
        return list(by_parameter(x, y).values())

    x, y = normal(7, 5), np.arange(7) % 3
    got = path.prepare(mt.vmap(gradients), mt.Spec(("n", 5)), mt.Spec(("n",), y.dtype))(x, y)
    for a, b in zip(got, looped(gradients, x, y), strict=True):
        assert_allclose(a, b, atol=1e-6)


def test_each_example_has_its_own_slice_of_a_mapped_state(path):
    totals, last, shared = mt.State(A), mt.State(mt.zeros((4, 3))), mt.State(0)

    def f(x):
        for _ in range(2):
            totals.value += x
        _, _ = mt.scan(lambda _, a: (None, setattr(last, "value", totals.value * a)), None, x)
        shared.value += 1

    def run(x):
        mt.vmap(f, in_states=totals, out_states={0: [totals], 1: [last]})(x)
        return totals.value, last.value, shared.value

    got = path(run, B.T)
    assert_allclose(got[0], A + 2 * B.T, atol=1e-6)
    assert_allclose(got[1], (A.T + 2 * B) * B[-1], atol=1e-6)
    assert got[2] == 1


def test_an_ensemble_is_made_and_trained_as_one(path):
    def build():
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))

    ensemble, x = mt.vmap(build, axis_size=3)(), normal(6, 4)
    assert ensemble[0].weight.value.shape == (3, 5, 4) and ensemble[1].num_batches_tracked.value.shape == (3,)
    assert not mt.allclose(*ensemble[0].weight.value[:2])
    member = build()
    for name, state in member.states().items():
        state.value = ensemble.states()[name].value[2]

    def step(x):
        loss = lambda: ensemble(x).square().mean()  # noqa: E731
        outside = mt.grad(lambda: mt.vmap(loss, in_states=ensemble)().sum(), ensemble)()
        means = ensemble[1].running_mean.value
        inside = mt.vmap(mt.grad(loss, ensemble), in_states=ensemble)()
        return outside["0.weight"], inside["0.weight"], means

    got = step(mt.tensor(x)) if path.target is None else mt.specialize(step, x, target=path.target, training=True)(x)
    want = mt.grad(lambda: member(x).square().mean(), member)()["0.weight"]
    for a, b in zip(got, [want, want, member[1].running_mean.value], strict=True):
        assert_allclose(a[2], b, atol=1e-5)


def test_an_ensemble_of_copied_layers():
    ensemble = mt.vmap(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 2), axis_size=3)()
    assert {state.value.shape[0] for state in ensemble.states().values()} == {3}
    assert mt.vmap(lambda: ensemble(mt.tensor(A)), in_states=ensemble)().shape == (3, 3, 4)


def test_draws_differ_by_example_and_by_call_and_are_those_of_eager_code(path):
    def draw(x):
        _, rows = mt.scan(lambda _, a: (None, mt.random.uniform(2)), None, x)
        return mt.concat([mt.random.uniform(2), rows.flatten()])

    def run(x):
        mt.random.seed(5)
        return mt.concat([mt.vmap(draw)(x), mt.vmap(draw)(x)]), mt.vmap(mt.vmap(lambda _: mt.random.uniform()))(x)

    got = path(run, A)
    for drawn, eager in zip(got, run(mt.tensor(A)), strict=True):
        assert len(np.unique(drawn)) == drawn.size
        assert_array_equal(drawn, eager)


def test_a_function_that_draws_nothing_leaves_the_stream_alone():
    before = mt.random.state.value
    mt.vmap(mt.sin)(A)
    assert mt.random.state.value is before


def test_each_example_may_have_its_own_seed():
    def draw(seed):
        mt.random.seed(seed)
        return (mt.random.normal(3),)

    assert_array_equal(mt.vmap(draw)(np.arange(4))[0], looped(draw, np.arange(4))[0])


def test_control_flow_goes_each_example_its_own_way(path):
    table = mt.tensor(A[0])

    def f(n, x):
        def collatz(pair):
            return mt.cond(pair[0] % 2 == 0, lambda a: a // 2, lambda a: 3 * a + 1, pair[0]), pair[1] + x

        return (
            mt.while_loop(lambda pair: pair[0] > 1, collatz, (n, mt.zeros(3)))[1],
            mt.while_loop(lambda pair: pair[0] < 3, lambda pair: (pair[0] + 1, pair[1] * x), (0, mt.ones(3)))[1],
            mt.cond(n < 4, lambda: table[n], lambda: x[0]),  # the other examples would be out of range
            mt.cond(table[0] > 100, lambda: table[:3], lambda: x),
            mt.grad(lambda a: mt.cond(a > 0, mt.sqrt, mt.square, a))(x[0]),
            *mt.scan(lambda total, a: (total * a + 1, table * a), 1.0, x, reverse=True),
        )

    n = np.array([1, 6, 3, 27])
    for got, want in zip(path(mt.vmap(f), n, B), looped(f, n, B), strict=True):
        assert_allclose(got, want, rtol=1e-5)


def test_no_nan_comes_back_from_a_branch_that_an_example_does_not_take(path):
    gradient = mt.grad(lambda x: mt.vmap(lambda a: mt.cond(a > 0, mt.sqrt, mt.negative, a))(x).sum())
    assert path(gradient, np.float32([-1, 4, 0])).tolist() == [-1, 0.25, -1]


@pytest.mark.parametrize("offset", [-1, 3])
def test_each_offset_is_checked(path, offset):
    with pytest.raises(mt.BoundsError):
        path(mt.vmap(lambda x, at: mt.dynamic_slice(x, [at], [2])), A, np.array([0, offset, 1]))


def test_jit_inside_and_outside():
    for function in (mt.jit(mt.vmap(mt.softmax)), mt.vmap(mt.jit(mt.softmax))):
        assert_allclose(function(A), mt.softmax(A), rtol=1e-6)


def escape():
    seen = []
    mt.vmap(seen.append)(A)
    return seen[0] + 1


@pytest.mark.parametrize(
    ("error", "text", "mistake"),
    [
        (mt.ShapeError, r"same number of examples.*\[3, 4\]", lambda: mt.vmap(mt.add)(A, B)),
        (mt.ShapeError, "axis 2 is out of range", lambda: mt.vmap(mt.sin, 2)(A)),
        (mt.ShapeError, r"over shape \(\)", lambda: mt.vmap(mt.add)(A, 1.0)),
        (mt.ShapeError, "out_axes is None", lambda: mt.vmap(mt.sin, 0, None)(A)),
        (mt.OptionError, "in_axes must be", lambda: mt.vmap(mt.add, (0,))(A, A)),
        (mt.OptionError, "nothing to map", lambda: mt.vmap(mt.sin, None)(A)),
        (mt.DTypeError, "through in_states", lambda: mt.vmap(lambda model, x: model(x))(nn.ReLU(), A)),
        (mt.DTypeError, "dict of State", lambda: mt.vmap(mt.sin, in_states=mt.tensor(A))),
        (mt.TraceError, "out_states", lambda: mt.vmap(nn.BatchNorm1d(4))(normal(2, 3, 4))),
        (mt.TraceError, "mt.cond", lambda: mt.vmap(lambda x: x if x[0] > 0 else -x)(A)),
        (mt.TraceError, "depends on data", lambda: mt.vmap(lambda x: x[x > 0])(A)),
        (mt.BoundsError, "but one is 7", lambda: mt.vmap(nn.cross_entropy)(A, np.array([1, 7, 0]))),
        (mt.TraceError, "outside the function", escape),
    ],
)
def test_errors(error, text, mistake):
    with pytest.raises(error, match=text):
        mistake()
