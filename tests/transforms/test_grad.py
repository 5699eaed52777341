"""`grad` and its kin: arguments, `State`, control flow, the corners of functions, and errors."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from monotensor import nn
from monotensor.tensors.plans import PATIENCE
from tests.draws import normal
from tests.paths import COMPILED

X = np.float32([0.5, -1.5, 2])
INF = np.inf


def slope(function):
    return mt.grad(lambda x: function(x).sum())


def test_what_a_call_returns():
    x, square = mt.tensor(3.0), lambda x: x * x
    with_aux = lambda x: (x * x, {"twice": 2 * x, "note": "text"})  # noqa: E731
    assert mt.grad(square)(x) == mt.grad(square)(3.0) == 6
    assert mt.grad(square, return_value=True)(x) == (6, 9)
    assert mt.grad(with_aux, has_aux=True)(x) == (6, {"twice": 6, "note": "text"})
    assert mt.grad(with_aux, return_value=True, has_aux=True)(x) == (6, 9, {"twice": 6, "note": "text"})
    assert mt.value_and_grad(square)(x) == (9, 6)
    assert mt.value_and_grad(with_aux, has_aux=True)(x) == ((9, {"twice": 6, "note": "text"}), 6)


def test_arguments_may_be_chosen_and_nested():
    def f(a, b, c, *, scale):
        return (a["x"] * a["rest"][0] + b * b) * scale

    args = {"x": 2.0, "rest": [3.0, 7.0]}, 5.0, "ignored"
    assert mt.grad(f)(*args, scale=2) == {"x": 6, "rest": [4, 0]}
    assert mt.grad(f, argnums=(-2, 0))(*args, scale=1) == (10, {"x": 3, "rest": [2, 0]})
    assert mt.grad(f, 1)(*args, scale=1) == 10


def test_gradients_of_state_have_its_keys():
    layer, unused = nn.Linear(3, 1), mt.Param(X)
    states = layer.parameters() | {"tied": layer.weight, "unused": unused}
    by_state, by_argument = mt.grad(lambda x: layer(x).sum(), states, argnums=0)(mt.tensor(X))
    assert {key: g.tolist() for key, g in by_state.items()} == {
        "weight": [X.tolist()],
        "bias": [1],
        "tied": [X.tolist()],
        "unused": [0, 0, 0],
    }
    assert_array_equal(by_argument, layer.weight.value[0])
    assert list(mt.grad(lambda: layer(X).sum(), layer)()) == ["weight", "bias"]
    assert mt.grad(lambda: layer(X).sum(), layer.bias)().tolist() == [1]


def test_gradients_flow_through_writes_which_happen_once(path):
    memory, calls = mt.State(mt.zeros(3)), mt.State(0)

    def f(x):
        memory.value, calls.value = memory.value + x * x, calls.value + 1
        return (memory.value * mt.State(x).value).sum()

    gradient, kept, count = path(lambda x: (mt.grad(f)(x), memory.value, calls.value), X)
    assert_allclose([gradient, kept], [3 * X**2, X**2])
    assert count == 1


def test_eager_code_may_branch_on_values():
    def halved_until_small(x):
        while x > 1:
            x = x / 2
        return x * float(x)

    assert mt.grad(halved_until_small)(5.0) == 0.625 / 8
    assert slope(lambda x: x[x > 0] ** 2)(X).tolist() == [1, 0, 4]
    assert mt.grad(lambda x: mt.while_loop(lambda y: y < 50, lambda y: y * x, x))(3.0) == 4 * 27


def test_eager_values_can_be_printed(capsys):
    mt.grad(lambda x: print(x * 2) or x)(1.25)
    assert "2.5" in capsys.readouterr().out


def test_a_tensor_that_is_left_behind_is_an_ordinary_one():
    seen = []
    mt.grad(lambda x: mt.grad(lambda y: seen.append(x * y) or seen[0])(2.0))(3.0)
    assert seen[0].backend is mt.get_backend() and seen[0] == 6


def test_nested_gradients_do_not_mix_up_their_variables(path):
    outer = mt.grad(lambda x: x * mt.grad(lambda y: x + y)(x))
    fourth = mt.grad(mt.grad(mt.grad(mt.grad(mt.sin))))
    assert_allclose(path(lambda x: (outer(x), fourth(x)), X[0]), [1, np.sin(X[0])], rtol=1e-6)


def test_a_traced_constant_may_come_from_outside(path):
    def gradients(x):
        scaled = lambda w: (w * mt.diff(x, prepend=0.0)).sum()  # noqa: E731
        return mt.grad(scaled)(1.0), mt.vmap(scaled)(x[:1])[0], mt.cond(x[0] > 0, scaled, scaled, 1.0)

    assert path(gradients, X) == (2, 1, 2)


def test_many_results(path):
    def f(x):
        return x[:2] * x[1:].sin()

    def derivatives(x):
        value, pullback = mt.vjp(f, x)
        along = mt.jvp(f, (x,), (x * 2,))[1]
        return value, mt.jacobian(f)(x), *pullback(x[:2]), along, mt.hessian(lambda x: f(x).sum())(x)

    (a, b, _), sin, cos = X, np.sin(X), np.cos(X)
    jacobian = np.array([[sin[1], a * cos[1], 0], [0, sin[2], b * cos[2]]])
    hessian = [[0, cos[1], 0], [cos[1], -a * sin[1], cos[2]], [0, cos[2], -b * sin[2]]]
    want = [X[:2] * sin[1:], jacobian, X[:2] @ jacobian, jacobian @ (2 * X), hessian]
    for got, expected in zip(path(derivatives, X), want, strict=True):
        assert_allclose(got, expected, rtol=1e-5)


def test_jacobians_nest_results_outside_inputs():
    weight = mt.Param(X)
    f = lambda x: ({"scaled": weight.value * x, "total": weight.value.sum()}, "aux")  # noqa: E731
    for _ in range(PATIENCE + 1):
        found, aux = mt.jacobian(f, {"w": weight}, argnums=0, has_aux=True)(2.0)
        assert aux == "aux"
        assert_array_equal(found["scaled"][0]["w"], 2 * np.eye(3))
        assert_array_equal(found["scaled"][1], X)
        assert (found["total"][0]["w"].tolist(), found["total"][1]) == ([1, 1, 1], 0)
    assert_array_equal(mt.hessian(lambda: (weight.value**3).sum(), weight)(), np.diag(6 * X))
    assert_array_equal(mt.vjp(lambda: weight.value * 2, states={"w": weight})[1](X)["w"], 2 * X)


def recurrence(weight, memory, reverse):
    def step(carry, row):
        h, count = carry
        h = mt.cond(count % 2 == 0, lambda: (h @ weight.value + row).tanh(), lambda: h * row + memory.value)
        inner, _ = mt.scan(lambda total, x: (total * 0.5 + x * h[0], None), mt.zeros(()), row)
        memory.value = memory.value * 0.5 + nn.dropout(h, 0.3) * inner
        return (h, count + 1), (h.sum(), count)

    def loss(rows):
        mt.random.seed(3)
        memory.value = rows[0]
        (h, _), (sums, _) = mt.scan(step, (rows[0] * 2, 0), rows, reverse=reverse)
        return (h * memory.value).sum() + (sums * sums).sum()

    return loss


@pytest.mark.parametrize(
    ("compiled_path", "reverse"), [(COMPILED[0], False), pytest.param(COMPILED[-1], True, marks=pytest.mark.full)]
)
def test_traced_control_flow_has_the_gradients_of_python_loops(compiled_path, reverse):
    weight, rows = mt.Param(normal(4, 4)), normal(5, 4)
    loss = recurrence(weight, mt.State(mt.zeros(4)), reverse)

    def derivatives(rows):
        return *mt.grad(loss, weight, argnums=0)(rows), mt.jvp(mt.grad(loss), (rows,), (rows,))[1]

    spec = mt.Spec(("time" if compiled_path.symbolic else 5, 4))
    for got, want in zip(compiled_path.prepare(derivatives, spec)(rows), derivatives(mt.tensor(rows)), strict=True):
        assert_allclose(got, want, rtol=1e-3, atol=1e-4)


def test_the_untaken_branch_of_cond_gives_no_nan(path):
    safe_root = mt.grad(lambda x: mt.cond(x > 0, mt.sqrt, lambda x: x * 3, x))
    assert path(lambda a, b: (safe_root(a), safe_root(b)), np.float32(-1), np.float32(4)) == (3, 0.25)


def test_what_a_loop_computes_on_the_side_gives_no_nan(path):
    def loss(x):
        step = lambda carry, a: ((carry[0] + a[0], carry[1].sqrt() * a[0] + a[1]), None)  # noqa: E731
        return mt.scan(step, (0.0, x[0] * 0), (x, (x * 0).sqrt()))[0][0]

    assert path(mt.grad(loss), X).tolist() == [1, 1, 1]


def test_a_traced_while_loop_is_refused_only_if_a_gradient_reaches_it():
    def steps(x):
        return mt.while_loop(lambda pair: pair[0] < 50, lambda pair: (pair[0] * x, pair[1] + 1), (x, 0.0))

    assert mt.specialize(mt.grad(lambda x: x * steps(x)[1]), 3.0)(3.0) == 3
    with pytest.raises(mt.TraceError, match=r"while_loop cannot be differentiated.*mt\.scan"):
        mt.specialize(mt.grad(lambda x: steps(x)[0]), 3.0)


def test_activations_over_the_whole_range(path):
    x, ramp, flat = np.float32([-3e38, -120, 0, 120, 3e38]), [0, 0, 0.5, 1, 1], [0, 0, 1, 0, 0]
    expected = dict.fromkeys([nn.softplus, nn.gelu, lambda x: nn.gelu(x, "tanh"), nn.silu, nn.hardswish], ramp)
    expected |= {
        mt.tanh: flat,
        nn.logsigmoid: ramp[::-1],
        mt.sigmoid: [0, 0, 0.25, 0, 0],
        nn.mish: [0, 0, 0.6, 1, 1],
        nn.elu: [0, 0, 1, 1, 1],
        lambda x: mt.logaddexp(x, 0): ramp,
        lambda x: nn.binary_cross_entropy_with_logits(x, mt.zeros_like(x), reduction="none"): ramp,
    }
    assert_allclose(path(lambda x: [slope(f)(x) for f in expected], x), [*expected.values()], atol=1e-6)


def test_smooth_functions_have_their_curvature_where_their_formulas_change():
    functions = [
        nn.softplus,
        lambda x: -nn.logsigmoid(x),
        lambda x: mt.logaddexp(x, 0),
        lambda x: nn.binary_cross_entropy_with_logits(x, 0.3),
        lambda x: nn.huber_loss(x, 0.0) / 4,
    ]
    assert_allclose([mt.hessian(f)(0.0) for f in functions], 0.25)


def test_softmax_of_extreme_scores(path):
    def slopes(x):
        return slope(lambda x: x.softmax()[0])(x), mt.grad(lambda x: nn.cross_entropy(x, mt.tensor(0)))(x)

    want = [[0.19661193, -0.19661193, 0], [-0.26894142, 0.26894142, 0]]
    assert_allclose(path(slopes, np.float32([-30000, -30001, -INF])), want, rtol=1e-5)


def test_corners_and_ties(path):
    """As in PyTorch."""
    expected = {
        nn.relu: [0, 0, 1, 1],
        mt.abs: [0, 0, 1, 1],
        nn.relu6: [0, 0, 0, 0],
        nn.leaky_relu: [0.01, 0.01, 1, 1],
        lambda x: x.clip(0, 6): [1, 1, 1, 1],
        lambda x: mt.maximum(x, 0): [0.5, 0.5, 1, 1],
        mt.max: [0, 0, 0.5, 0.5],
        lambda x: x[1:].prod(): [0, 36, 0, 0],
        lambda x: x[::-1].cumprod(): [0, 36, 6, 7],
        mt.cummax: [1, 1, 1, 1],
        lambda x: nn.max_pool1d(x[None], 2): [1, 0, 1, 0],
        lambda x: nn.adaptive_max_pool1d(x[None], 1): [0, 0, 1, 0],
        lambda x: nn.adaptive_max_pool1d(x[None], 3): [1, 0, 2, 0],
        lambda x: x[:2].norm() + x[:2].norm(3) + x[:2].norm(0.5) + x[2:].std(): [0, 0, 0, 0],
        lambda x: x**0.0 + mt.hypot(x[0], x[1]) + mt.atan2(x[0], x[1]) + x.detach(): [0, 0, 0, 0],
        lambda x: nn.normalize(x[None, :2], eps=0.5): [2, 2, 0, 0],
        lambda x: (x - INF).logsumexp(): [0, 0, 0, 0],
        lambda x: x.astype("float64").sqrt()[2:].astype("float32") ** 2: [np.nan, np.nan, 1, 1],
        lambda x: mt.zeros(2).at[mt.tensor([0, 0, 0, 1])].set(x): [0, 0, 1, 1],
        lambda x: mt.ones(2).at[mt.tensor([0, 1, 1, 1])].multiply(x): [1, 36, 0, 0],
    }
    got = path(lambda x: [slope(f)(x) for f in expected], np.float32([0, 0, 6, 6]))
    assert_allclose(got, [*expected.values()], rtol=1e-6)


def test_the_padding_row_of_an_embedding_learns_nothing(path):
    table = nn.Embedding(3, 2, padding_idx=1)
    got = path(lambda rows: mt.grad(lambda: table(rows).sum(), table.weight)(), np.array([0, 1, -2, 2, 2]))
    assert got.tolist() == [[1, 1], [0, 0], [2, 2]]


def test_hidden_keys_and_blind_queries_have_no_gradient(path):
    q, k, v = (normal(4, 3, seed=seed) for seed in range(3))
    k[3] = v[3] = np.nan
    mask = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 1], [1, 1, 0, 0]], bool)
    masked = mt.grad(lambda q, k, v: mt.attention(q, k, v, mask, kv_length=3).square().sum(), (0, 1, 2))

    def plain(q, k, v):
        scores = (q @ k[:2].T / 3**0.5).masked_fill(~mask[:, :2], -INF)[[0, 2, 3]]
        return (scores.softmax() @ v[:2]).square().sum()

    assert_allclose(path(masked, q, k, v), mt.grad(plain, (0, 1, 2))(q, k, v), atol=1e-6)


def test_specialize_needs_the_mode_of_a_differentiated_layer():
    def step_of(model):
        return lambda x: mt.grad(lambda: model(x).sum(), model.parameters())()

    x = normal(6, 4)
    for layer in (nn.Dropout(), nn.BatchNorm1d(4)):
        step = step_of(nn.Sequential(nn.Linear(4, 4), layer))
        with pytest.raises(mt.TraceError, match="training=True"):
            mt.specialize(step, x)
        assert mt.specialize(step, x, training=True).get_state()
        assert not mt.specialize(step, x, training=False).get_state()
    assert mt.specialize(step_of(nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0)), x)(x)


def test_annotations_are_those_of_the_function_before_it_is_transformed():
    def total(x: mt.Tensor[mt.B, 1]) -> mt.Tensor[mt.B, 0]:
        return x.square().sum()

    assert_array_equal(mt.specialize(mt.grad(total))(x=X), 2 * X)
    assert_array_equal(mt.jit(mt.hessian(total))(X), 2 * np.eye(3))
    assert_array_equal(mt.specialize(mt.vmap(total), X[:, None])(x=X[:, None]), X**2)
    assert mt.specialize(mt.vmap(nn.Linear(3, 2)), X[None])(X[None]).shape == (1, 2)


def test_a_pullback_outlives_a_step_that_updates_the_weights():
    weight = mt.Param(X)
    step = mt.jit(lambda: setattr(weight, "value", weight.value * 2))
    for _ in range(PATIENCE + 2):
        before, pullback = weight.value.numpy(), mt.vjp(lambda x: x * weight.value, X)[1]
        step()
        assert_array_equal(pullback(np.ones(3, "float32"))[0], before)


def test_eager_code_may_call_a_program_on_constants():
    features = mt.specialize(mt.square, X)
    assert_array_equal(slope(lambda w: w * features(mt.tensor(X)))(X), X**2)
    with pytest.raises(mt.TraceError, match="call the function that it was made from"):
        slope(features)(X)


def test_a_program_keeps_no_history_that_its_gradient_does_not_read():
    def loss(x):
        (total, _), _ = mt.scan(lambda c, a: ((c[0] * 0.5 + a, c[1].sin() + a), c[1]), (0.0, mt.zeros(1000)), x)
        return total

    program = mt.specialize(mt.grad(loss), mt.Spec((500,)))
    assert program(np.ones(500, "float32"))[-2:].tolist() == [0.5, 1]
    assert sum(program.memory_ledger().values()) < 10_000


def test_jit_inside_and_outside():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    x, results = mt.tensor(normal(6, 4)), []

    def loss(x):
        return model(x).square().mean()

    for gradient in (mt.grad(loss, model), mt.grad(mt.jit(loss), model), mt.jit(mt.grad(loss, model))):
        mt.random.seed(1)
        results.append(gradient(x)["0.weight"])
    assert_allclose(results[1:], results[:1] * 2, atol=1e-5)
    assert model[1].num_batches_tracked.value == 3


@pytest.mark.parametrize(
    ("error", "text", "mistake"),
    [
        (mt.ShapeError, r"one number, not shape \(3,\)", lambda: mt.grad(mt.sin)(X)),
        (mt.DTypeError, "has_aux=True", lambda: mt.grad(lambda x: (x, x))(1.0)),
        (mt.DTypeError, "has_aux=True", lambda: mt.grad(lambda x: None)(1.0)),
        (mt.DTypeError, r"pair \(value, aux\)", lambda: mt.grad(mt.sin, has_aux=True)(1.0)),
        (mt.DTypeError, "returns a real float, not int64", lambda: mt.grad(mt.argmax)(X)),
        (mt.DTypeError, "2.0 for 2", lambda: mt.grad(mt.sin)(2)),
        (mt.DTypeError, "is int64", lambda: mt.grad(mt.sin, nn.BatchNorm1d(2).states())(2.0)),
        (mt.DTypeError, "dict of State", lambda: mt.grad(mt.sin, {"w": mt.tensor(X)})),
        (mt.DTypeError, "needs functions", lambda: mt.grad(mt.tensor(X))),
        (mt.OptionError, "model.parameters", lambda: mt.grad(lambda: mt.tensor(1.0))()),
        (mt.TraceError, "lose its gradient", lambda: mt.grad(lambda x: mt.tensor([x, x]).sum())(1.0)),
        (mt.TraceError, "lose its gradient", lambda: mt.grad(lambda x: np.dot(x, x))(X)),
        (mt.TraceError, "mt.sin for math.sin", lambda: mt.grad(math.sin)(1.0)),
        (mt.TraceError, "compute the loss inside", lambda: mt.grad(mt.tensor(X).sum, mt.Param(X))()),
        (mt.DTypeError, r"mt.grad\(fn, model\)", lambda: mt.grad(lambda model: model(X))(nn.Linear(3, 1))),
        (mt.OptionError, "twice", lambda: mt.grad(mt.add, (0, -2))(1.0, 2.0)),
        (mt.ShapeError, "a result and its gradient", lambda: mt.vjp(mt.sin, X)[1](X[:2])),
        (mt.DTypeError, "tuple of primals", lambda: mt.jvp(mt.sin, X, X)),
        (mt.ShapeError, "primals and tangents", lambda: mt.jvp(mt.sin, (X,), (1.0,))),
        (mt.DTypeError, "results are floats", lambda: mt.jacobian(mt.argmax)(X)),
    ],
)
def test_errors(error, text, mistake):
    with pytest.raises(error, match=text):
        mistake()
