"""Symbolic sizes, guards, annotations, and what tracing refuses."""

import functools

import numpy as np
import pytest

import monotensor as mt
from monotensor import B, Bool, D, Int, Tensor, nn


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def shapes(fast):
    return [info["shape"] for info in fast.metadata()["entries"][0]["inputs"]]


def test_one_program_serves_every_size():
    model = nn.Sequential(nn.Linear(5, 70), nn.LayerNorm(70))
    fast = mt.specialize(model, mt.Spec(("batch", "seq", 5)))
    for shape in [(0, 3), (3, 0), (1, 1), (7, 13), (2, 200)]:
        x = np.random.default_rng(0).standard_normal((*shape, 5), np.float32)
        np.testing.assert_allclose(fast(x), model(mt.tensor(x)), atol=1e-5, strict=True)


def test_a_slice_by_a_size_becomes_a_guard():
    positions = mt.arange(512.0)
    fast = mt.specialize(lambda x: x + positions[: x.shape[0]], mt.Spec(("seq",)))
    np.testing.assert_array_equal(fast(ones(512)), np.arange(1, 513))
    with pytest.raises(mt.ShapeError, match=r"needs seq <= 512 \(for a slice\), but seq = 513"):
        fast(ones(513))


def test_bounds_are_checked_and_decide_branches():
    fast = mt.specialize(lambda x: x * 2 if x.shape[0] > 1 else x, mt.Spec((mt.Dim("n", min=2, max=4),)))
    np.testing.assert_array_equal(fast(ones(2)), [2, 2])
    for count in (1, 5):
        with pytest.raises(mt.ShapeError, match=f"but n = {count}"):
            fast(ones(count))


def test_sizes_that_must_agree_become_one():
    fast = mt.specialize(lambda a, b: a + b, mt.Spec(("n",)), mt.Spec(("m",)))
    assert shapes(fast) == [["m"], ["m"]]
    with pytest.raises(mt.ShapeError):
        fast(ones(3), ones(1))  # a symbolic size never broadcasts as 1


def test_a_size_that_is_a_formula_of_another_is_guarded():
    fast = mt.specialize(lambda a, b: mt.concat([a, a]) + b, mt.Spec(("n",)), mt.Spec(("m",)))
    np.testing.assert_array_equal(fast(ones(2), ones(4)), [2] * 4)
    with pytest.raises(mt.ShapeError, match=r"m == 2\*n"):
        fast(ones(2), ones(5))


def test_a_reshape_that_needs_a_multiple_is_guarded():
    fast = mt.specialize(lambda x: x.reshape(-1, 4).sum(1), mt.Spec(("n",)))
    np.testing.assert_array_equal(fast(ones(8)), [4, 4])
    with pytest.raises(mt.ShapeError, match="for reshape"):
        fast(ones(9))


def test_dividing_by_a_size_is_guarded():
    fast = mt.specialize(lambda x: x.sum() + 7 // x.shape[0], mt.Spec(("n",)))
    assert fast(ones(2)) == 5
    with pytest.raises(mt.ShapeError, match="for a division"):
        fast(ones(0))


def test_annotations_stand_in_for_specs():
    table, head = nn.Embedding(10, 4), nn.Linear(6, 4)

    def model(x: Tensor[B, 2], ids: Tensor[B, 1, Int], keep: Tensor[B, 1, Bool]) -> Tensor[B, 2]:
        return (head(x) + table(ids)) * keep[:, None]

    fast = mt.specialize(model)
    assert shapes(fast) == [["ids.0", 6], ["ids.0"], ["ids.0"]]
    inputs = ones(3, 6), np.array([1, 9, 0]), np.array([True, False, True])
    np.testing.assert_allclose(fast(*inputs), model(*map(mt.tensor, inputs)), atol=1e-6)
    with pytest.raises(mt.TraceError, match="rank of x is unknown"):
        mt.specialize(lambda x: x)


def test_annotations_are_checked():
    def flat(x: Tensor[B, 2]) -> "Tensor[B, 2]":
        return x.reshape(-1)

    def same_rank(x: Tensor[B, D]) -> tuple[Tensor[B, D], Tensor[B, D]]:
        return x, x.sum()

    with pytest.raises(mt.ShapeError, match=r"argument x of .*flat is annotated with rank 2"):
        mt.specialize(flat, ones(3))
    with pytest.raises(mt.DTypeError, match="annotated as Float, but is int32"):
        mt.specialize(flat, ones(3, 3, dtype="int32"))
    with pytest.raises(mt.ShapeError, match=r"the result of .*flat is annotated with rank 2"):
        mt.specialize(flat, ones(3, 3))
    with pytest.raises(mt.ShapeError, match=r"same_rank\[1\] is annotated with rank 1"):
        mt.specialize(same_rank, ones(3))
    with pytest.raises(mt.DTypeError, match=r"Embedding\.forward is annotated as Int"):
        mt.specialize(nn.Sequential(nn.Embedding(3, 3)), ones(3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "mt.where"),
        (lambda x: x * x.numpy(), "only at run time"),
        (lambda x: x if x.shape[0] == 3 else -x, "cannot branch on n == 3"),
        (lambda x: x if x.shape[0] > 3 else -x, "cannot branch"),
        (lambda x: x if x.shape[0] in {2, 3} else -x, "set or a dict"),
        (lambda x: sum(x), "a Python number is needed"),
    ],
)
def test_what_cannot_be_traced_names_the_line(function, message):
    with pytest.raises(mt.TraceError, match=message) as error:
        mt.specialize(function, mt.Spec(("n",)))
    assert f"test_tracing.py:{function.__code__.co_firstlineno}" in str(error.value)


def test_a_traced_value_cannot_escape():
    leaked = []
    mt.specialize(lambda x: leaked.append(x) or x, ones(2))
    for use in (lambda: leaked[0] + 1, leaked[0].numpy, lambda: mt.specialize(lambda x: x + leaked[0], ones(2))):
        with pytest.raises(mt.TraceError, match="outside the function"):
            use()


def test_modules_are_traced_in_evaluation_mode_and_left_alone():
    class Moody(nn.Module):
        def forward(self, x):
            return x + self.training

    model = Moody()
    assert mt.specialize(lambda x: model(x), ones())(ones()) == 1
    assert model.training
    assert mt.specialize(model.eval(), ones(), training=True)(ones()) == 2
    assert not model.training


def test_weights_are_frozen_when_the_program_is_made():
    layer = nn.Linear(2, 2)
    fast = mt.specialize(layer, ones(2))
    before = fast(ones(2))
    layer.weight.value = layer.weight.value + 1
    np.testing.assert_array_equal(fast(ones(2)), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mt.specialize(lambda x: x, (2, 3)), r"mt.Spec\(\(2, 3\)\)"),
        (lambda: mt.specialize(lambda x: x, ("batch", 3)), "inside mt.Spec"),
        (lambda: mt.specialize(lambda x: x, ones(1), ones(1)), "got 2 specs"),
        (lambda: mt.specialize(lambda x: "text", ones(1)), "str is not a tensor"),
        (lambda: mt.specialize(nn.ReLU, ones(1)), "instance of a Module"),
        (lambda: mt.specialize(lambda x: x, ones(1), target="vax"), "no target called 'vax'"),
        (lambda: mt.specialize(lambda x: x, ones(1), backend="tpu"), "no backend called 'tpu'"),
        (lambda: mt.specialize({"reset": (lambda x: x, ones(1))}), "cannot be called 'reset'"),
        (lambda: mt.Spec((None, 3)), "give a size that varies a name"),
        (lambda: mt.Spec((2,), "datetime64[s]"), "not a supported element type"),
    ],
)
def test_bad_requests_are_explained(call, message):
    with pytest.raises(mt.Error, match=message):
        call()


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for step in range(1500):
            x = (x + step % 3).reshape(2, 2).T.reshape(4)
        return x

    x = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(mt.specialize(chain, x)(x), chain(mt.tensor(x)))


class Forgetful(nn.Module):
    def __init__(self, change):
        self.hidden, self.position, self.keys, self.lazy = mt.zeros(2), 0, [], None
        self.cell, self.change = mt.State(mt.zeros(2)), change

    def forward(self, x):
        self.change(self, x)
        return x


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("hidden", lambda self, x: setattr(self, "hidden", self.hidden + x)),
        ("position", lambda self, x: setattr(self, "position", self.position + 1)),
        ("keys.0", lambda self, x: self.keys.append(x)),
        ("lazy", lambda self, x: setattr(self, "lazy", mt.State(mt.zeros(2)))),
        ("cell", lambda self, x: setattr(self, "cell", self.cell.value + x)),
    ],
)
def test_a_change_to_a_modules_attributes_is_refused_and_undone(path, change):
    model = Forgetful(change)
    before, hidden_away = dict(vars(model)), [model]
    for function in (model, model.forward, lambda x: model.forward(x), lambda x: hidden_away[0](x)):
        with pytest.raises(mt.TraceError, match=f"changed Forgetful.{path}, .* mt.State"):
            mt.specialize(function, ones(2))
        assert all(value is before[name] for name, value in vars(model).items())
        assert not model.keys


def test_a_traced_value_cannot_be_carried_in_a_variable():
    total = mt.zeros(2)

    def add(x):
        nonlocal total
        total = total + x
        return total

    with pytest.raises(mt.TraceError, match="assigned a traced tensor to total"):
        mt.specialize(add, ones(2))


def test_moves_modes_and_cached_properties_inside_a_trace_leave_the_module_as_it_was():
    class Shifted(nn.Linear):
        @functools.cached_property
        def shift(self):
            return mt.arange(2.0)

    model = Shifted(2, 2)
    fast = mt.specialize(lambda x: model.to("cpu").eval()(x) + model.shift, ones(2))
    assert model.training
    np.testing.assert_allclose(fast(ones(2)), model(mt.ones(2)) + model.shift, atol=1e-6)


def test_annotations_and_variables_that_mean_nothing_yet_are_ignored():
    def function(x, y):
        return x + y if x.ndim else later

    function.__annotations__ = {"x": "a batch of images", "y": "np.Missing", "return": "int[3]"}
    assert mt.specialize(function, ones(1), ones(1))(ones(1), ones(1)) == 2
    later = None


def test_a_callable_object_is_read_from_its_annotations():
    class Doubler:
        def __call__(self, x: "Tensor[B, 1]"):
            return x * 2

    assert shapes(mt.specialize(Doubler())) == [["x.0"]]


def test_a_program_cannot_be_traced():
    fast = mt.specialize(lambda x: x, ones(2))
    for function in (fast, lambda x: fast(x)):
        with pytest.raises(mt.Error, match="that it was made from"):
            mt.specialize(function, ones(2))
