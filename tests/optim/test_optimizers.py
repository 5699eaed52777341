"""Optimisers give PyTorch's numbers, eager and compiled, with every option that they share."""

import copy
import math
import pickle

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn, optim
from tests.draws import normal
from tests.paths import assert_matches
from tests.pytorch import torch_module

SHAPES = {"weight": (5, 19), "bias": (5,), "scale": ()}
RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.6), "amsgrad": True, "eps": 0.01}),
    ("AdamW", {"lr": 0.05}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]


def parameters(dtype="float32"):
    return {name: mt.Param(normal(*shape).astype(dtype)) for name, shape in SHAPES.items()}


def gradients(step, dtype="float32"):
    return {name: np.asarray(normal(*shape, seed=step + 1), dtype) for name, shape in SHAPES.items()}


def values(states):
    return {name: state.value.numpy() for name, state in states.items()}


def descent(**options):
    """Plain descent at a rate of 1 from 0, so that a parameter shows the sum of what was applied."""
    params = {name: mt.Param(mt.zeros(2)) for name in ("a.weight", "a.bias", "b.weight")}
    return params, optim.SGD(params, **{"lr": 1} | options)


def ones(names, factor=1):
    return {name: mt.ones(2) * factor for name in names}


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_numbers_are_pytorchs(name, options, dtype):
    """The bias has no gradient at first, so it counts its own steps."""
    torch, ours = torch_module(), parameters(dtype)
    theirs = {key: torch.tensor(value, requires_grad=True) for key, value in values(ours).items()}
    mine, peer = getattr(optim, name)(ours, **options), getattr(torch.optim, name)(theirs.values(), **options)
    for step in range(12):
        grads = {key: grad for key, grad in gradients(step, dtype).items() if key != "bias" or step > 2}
        for key, grad in grads.items():
            theirs[key].grad = torch.tensor(grad)
        mine.step(grads)
        peer.step()
    for key, value in values(ours).items():
        assert_matches(value, theirs[key].detach().numpy(), 32, 1, key)
        for kind, moment in peer.state[theirs[key]].items():
            if kind != "step":
                assert_matches(getattr(mine, kind)[key].value.numpy(), moment.numpy(), 32, 1, kind)


def test_adam_follows_its_paper():
    params = parameters("float64")
    adam, x = optim.Adam(params, lr=0.1), values(params)["weight"]
    m = v = 0
    for t in range(1, 6):
        adam.step(grads := gradients(t, "float64"))
        m, v = 0.9 * m + 0.1 * grads["weight"], 0.999 * v + 0.001 * grads["weight"] ** 2
        x = x - 0.1 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    assert_matches(values(params)["weight"], x, 1000, 1)


def test_every_rule_compiles_to_the_eager_numbers():
    shared = {"schedule": optim.warm_up(2, optim.cosine_decay(4)), "clip_norm": 5, "clip_value": 2, "accumulate": 2}
    optimizers = [getattr(optim, name)(parameters(), **options) for name, options in RULES]
    optimizers.append(optim.AdamW(parameters(), 0.1, groups=[{"params": "bias", "lr": 0.3}], **shared))

    def step(grads):
        for optimizer in optimizers:
            optimizer.step(grads)
        return [param.value for optimizer in optimizers for param in optimizer.params.values()]

    fast = mt.specialize(step, gradients(0))
    for number in range(8):
        for got, want in zip(fast(gradients(number)), step(gradients(number)), strict=True):
            assert_matches(got, want.numpy(), 32, 1)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (optim.step_decay(2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
        (optim.step_decay(2, 0), [1, 1, 0, 0]),
        (optim.exponential_decay(0.5), [1, 0.5, 0.25]),
        (optim.cosine_decay(3), [1, 0.75, 0.25, 0, 0]),
        (optim.cosine_decay(2, floor=0.2), [1, 0.6, 0.2, 0.2]),
        (optim.warm_up(4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (optim.warm_up(2, then=optim.cosine_decay(2)), [0.5, 1, 1, 0.5, 0]),
        (lambda step: 1 / (step + 1), [1, 1 / 2, 1 / 3]),
    ],
)
def test_schedules(schedule, factors):
    params, sgd = descent(lr=2, schedule=schedule)
    for factor in factors:
        assert sgd.current_lr.item() == pytest.approx(2 * factor, abs=1e-6)
        sgd.step(ones(params))
    assert params["a.bias"].value.tolist() == pytest.approx([-2 * sum(factors)] * 2)


def test_a_slow_decay_keeps_its_digits():
    assert optim.exponential_decay(0.999999)(mt.tensor(1e6)).item() == pytest.approx(0.999999**1e6, 1e-6)


def test_clipping():
    grads = {"a": mt.tensor([3.0, 0.0]), "b": mt.tensor(-4.0)}
    assert optim.global_norm(grads).item() == 5
    np.testing.assert_allclose(optim.clip_by_norm(grads, 1)["a"], [0.6, 0], rtol=1e-6)
    assert optim.clip_by_norm(grads, 6)["b"].item() == -4
    assert [x.tolist() for x in optim.clip_by_value(grads, 2).values()] == [[2, 0], -2]
    assert optim.clip_by_norm({"a": mt.zeros(2)}, 1)["a"].tolist() == [0, 0]


def test_accumulation_averages_and_then_clips():
    params, sgd = descent(accumulate=3, clip_value=4, schedule=optim.exponential_decay(0.5))
    seen = []
    for factor in (9, 0, 0, 6, 6, 6):
        sgd.step(ones(params, factor))
        seen.append(params["a.bias"].value.tolist()[0])
    assert seen == pytest.approx([0, 0, -3, -3, -3, -5])


def test_groups_and_rates_set_by_hand():
    params, sgd = descent(groups=[{"params": "a.*", "lr": 10}, {"params": ["*.bias"], "maximize": True}])
    sgd.step(ones(params))
    assert [param.value.tolist()[0] for param in params.values()] == [-10, 10, -1]
    sgd.lr *= 2
    sgd.groups[0].lr = 100
    sgd.step(ones(params))
    assert [param.value.tolist()[0] for param in params.values()] == [-110, 110, -3]


def test_a_group_may_be_a_part_of_the_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for part in (model[1], model[1].parameters(), [model[1].weight, model[1].bias]):
        sgd = optim.SGD(model, groups=[{"params": part, "momentum": 0.9}])
        assert list(sgd.momentum_buffer) == ["1.weight", "1.bias"]


def test_frozen_parameters_stay_and_count_in_no_norm():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    sgd, before = optim.SGD(model.parameters(), lr=1, clip_norm=1), values(model.states())
    model[0].freeze()
    assert list(model.parameters()) == ["1.weight", "1.bias"]
    sgd.step({name: np.ones_like(value) for name, value in before.items()})
    for name, value in values(model.states()).items():
        np.testing.assert_allclose(before[name] - value, name.startswith("1") / math.sqrt(3), atol=1e-6)
    assert len(model.unfreeze().parameters()) == 4


def test_state_follows_its_parameter():
    model, elsewhere = nn.Linear(2, 2), mt.NdArray(threads=1)
    adam = optim.Adam(model)
    adam.step({"bias": mt.ones(2)})
    model.to(elsewhere)
    assert all(state.value.backend is elsewhere for state in adam.states().values())
    assert adam.exp_avg["bias"].value.tolist() == pytest.approx([0.1, 0.1])


def test_one_optimiser_for_each_member_of_an_ensemble():
    def member(rate):
        layer = nn.Linear(2, 1)
        adam = optim.Adam(layer)
        adam.lr = rate
        return layer, adam

    layers, adams = mt.vmap(member)(mt.tensor([0.5, 0.25, 0.0]))
    before = layers.bias.value
    mt.vmap(lambda: adams.step({"bias": mt.ones(1)}), in_states=layers, out_states=adams)()
    np.testing.assert_allclose(before - layers.bias.value, [[0.5], [0.25], [0]], atol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_updates_its_own_model(duplicate):
    params, sgd = descent(momentum=0.5, schedule=optim.warm_up(2))
    twins, other = duplicate((params, sgd))
    other.step(ones(params))
    assert (twins["a.bias"].value.tolist(), params["a.bias"].value.tolist()) == ([-0.5, -0.5], [0, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optim.SGD(p, lr=-1), "lr must be"),
        (lambda p: optim.SGD(p, lr=math.nan), "lr must be"),
        (lambda p: optim.SGD(p, lr="1e-3"), "lr must be"),
        (lambda p: optim.SGD(p, nesterov=True), "nesterov needs"),
        (lambda p: optim.Adam(p, betas=(0.9, 1)), "beta2 must be"),
        (lambda p: optim.Adam(p, betas=0.9), "two numbers"),
        (lambda p: optim.Adam(p, accumulate=0), "accumulate must be"),
        (lambda p: optim.Adam(p, schedule=0.1), "schedule must be"),
        (lambda p: optim.Adam(p, clip_norm=0), "None is no clipping"),
        (lambda p: optim.Adam({}), "at least one"),
        (lambda p: optim.Adam(list(p.values())), "by name"),
        (lambda p: optim.Adam({"n": mt.State(1)}), "of floats"),
        (lambda p: optim.Adam({"a": p["bias"], "b": p["bias"]}), "twice"),
        (lambda p: optim.Adam(p, groups=[{"params": "bais"}]), "none of the optimiser's"),
        (lambda p: optim.Adam(p, groups=[{"params": "bias", "momentum": 1}]), "not momentum"),
        (lambda p: optim.Adam(p, groups=[{"params": "bias", "eps": -1}]), "eps must be"),
        (lambda p: optim.Adam(p, groups=[{"lr": 1}]), "a group is a dict"),
        (lambda p: optim.Adam(p).step((gradients(0), 1.0)), "unpack"),
        (lambda p: optim.Adam(p).step(gradients(0) | {"other": mt.ones(5)}), "gradient for other"),
        (lambda p: optim.Adam(p).step(gradients(0) | {"scale": mt.ones(5)}), "its gradient has"),
        (lambda p: optim.cosine_decay(0), "steps must be"),
    ],
)
def test_mistakes_are_named_and_change_nothing(make, message):
    params = parameters()
    with pytest.raises(mt.Error, match=message):
        make(params)
    np.testing.assert_equal(values(params), values(parameters()))


@pytest.mark.parametrize("wrap", [lambda step: step, mt.jit], ids=["eager", "jit"])
def test_accumulation_keeps_a_gradient_that_the_last_call_lacks(wrap):
    params = {name: mt.Param(mt.ones(2)) for name in "abc"}
    adam = optim.AdamW(params, lr=0.5, weight_decay=0.5, accumulate=2)
    step = wrap(adam.step)
    step(ones("a"))
    step(ones("b"))
    assert [param.value.tolist()[0] for param in params.values()] == pytest.approx([0.25, 0.25, 1], abs=1e-5)
    assert adam.counts.value.tolist() == [1, 1, 0]
