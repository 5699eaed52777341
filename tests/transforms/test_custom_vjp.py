"""A gradient rule of the user's holds under every other transform."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import monotensor as mt
from monotensor import nn
from tests.paths import COMPILED, EAGER

X = np.float32([0.5, -1.5, 2])


@mt.custom_vjp
def grown(x, scale):
    """`scale * exp(x)`, which only its rule can differentiate."""
    return (scale * x.exp()).detach()


grown.defvjp(lambda x, scale: (y := grown(x, scale), (y, scale)), lambda kept, g: (g * kept[0], g * kept[0] / kept[1]))

WAYS = {
    "plain": lambda f: lambda x, s: f(x[0], s) * f(x[1], x[2]),
    "vmap": lambda f: lambda x, s: mt.vmap(f, (0, None))(x, s).prod(),
    "vmap twice": lambda f: lambda x, s: mt.vmap(lambda a: mt.vmap(f, (0, None))(x, a * s))(x).sum(),
    "scan": lambda f: lambda x, s: mt.scan(lambda total, a: (f(a, total), None), s, x)[0],
    "cond in vmap": lambda f: lambda x, s: mt.vmap(lambda a: mt.cond(a > 0, f, mt.multiply, a, s))(x).sum(),
    "checkpoint": lambda f: mt.checkpoint(lambda x, s: f(x[0] * s, s).sin()),
    "inner grad": lambda f: lambda x, s: mt.vmap(mt.grad(lambda a: a * f(x[0], s) * f(a, s)))(x).sum(),
}


@pytest.mark.parametrize("path", [EAGER, COMPILED[-1]], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_the_rule_holds_to_the_second_order(path, way):
    def derivatives(f):
        loss = WAYS[way](f)
        return lambda x, s: (loss(x, s), *mt.grad(loss, (0, 1))(x, s), mt.hessian(loss)(x, s))

    want = derivatives(lambda x, scale: scale * x.exp())(mt.tensor(X), mt.tensor(0.7))
    for got, expected in zip(path(derivatives(grown), X, np.float32(0.7)), want, strict=True):
        assert_allclose(got, expected, rtol=1e-4)


def test_nested_arguments_options_and_missing_gradients(path):
    def scaled(factor, pair, index, shift=0.0):
        return {"sum": pair[0] + pair[1][index] + shift}

    reverse = mt.custom_vjp(scaled, nondiff_argnums=(0,))
    reverse.defvjp(
        lambda *args: (scaled(*args), args[1][1]),
        lambda factor, kept, g: ((g["sum"] * float(factor), kept), None, None),
    )
    gradient = mt.grad(lambda a, b: reverse("-2", (a, b), 1, shift=a)["sum"], (0, 1))
    by_a, by_b = path(gradient, X[0], X)
    assert (by_a, by_b.tolist()) == (-2, X.tolist())


def test_jit_notices_what_a_rule_reads():
    strength, reversal = 1.0, mt.custom_vjp(lambda x: x)
    reversal.defvjp(lambda x: (x, None), lambda _, g: (-strength * g,))
    gradient = mt.jit(mt.grad(reversal))
    assert gradient(X[0]) == -1
    strength = 2.0
    assert gradient(X[0]) == -2


def test_an_eager_rule_may_be_any_python():
    sine = mt.custom_vjp(lambda x: mt.tensor(np.sin(x.numpy())))
    sine.defvjp(lambda x: (sine(x), x.numpy()), lambda x, g: (np.cos(x) * g.numpy(),))
    assert_allclose(mt.grad(lambda x: sine(x * 2).sum())(X), 2 * np.cos(2 * X))
    with pytest.raises(mt.TraceError, match="cannot read a gradient"):
        mt.jvp(sine, (X,), (X,))


def test_a_traced_rule_draws_and_writes_once_and_sees_what_it_closes_over(path):
    calls = mt.State(0)

    def step(total, factor):
        def forward(x):
            calls.value += 1
            mask = nn.dropout(mt.ones(20)) * factor
            return x * mask, mask

        masked = mt.custom_vjp(lambda x: forward(x)[0])
        masked.defvjp(forward, lambda mask, g: (g * mask,))
        return total, masked(total)

    def run(factors):
        slopes, value = mt.grad(lambda x: mt.scan(step, x, factors)[1].sum(), return_value=True)(mt.ones(20))
        return slopes.sum(), value, calls.value

    total, value, count = path(run, X)
    assert (total, count) == (value, 3)


def test_a_differentiated_value_that_is_no_argument_is_an_error(path):
    def loss(x):
        times = mt.custom_vjp(lambda a: a * x[0])
        times.defvjp(lambda a: (times(a), None), lambda _, g: (g,))
        return mt.vmap(times)(x).sum() if path.symbolic else times(x[1])

    with pytest.raises(mt.TraceError, match="pass the value as an argument"):
        path(mt.grad(loss), X)


@pytest.mark.parametrize(
    ("error", "text", "rules"),
    [
        (mt.TraceError, "defvjp", None),
        (mt.DTypeError, r"pair \(result, residuals\)", (mt.sin, mt.sin)),
        (mt.DTypeError, "tuple of 1 gradients", (lambda x: (x, None), lambda _, g: g)),
        (mt.ShapeError, r"one shape, not \(3,\) and \(2,\)", (lambda x: (x, None), lambda _, g: (g[:2],))),
    ],
)
def test_errors(error, text, rules):
    function = mt.custom_vjp(mt.sin)
    if rules:
        function.defvjp(*rules)
    with pytest.raises(error, match=text):
        mt.grad(lambda x: function(x).sum())(X)


@pytest.mark.parametrize("fixed", [0, ("x",), (1,), (-1,)])
def test_wrong_nondiff_argnums_are_named(fixed):
    with pytest.raises(mt.Error, match="nondiff_argnums"):
        mt.grad(mt.custom_vjp(lambda x: x, fixed))(1.0)
