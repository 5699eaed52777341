"""Attention, the norms and GELU are recovered from their spellings, and still give what those give."""

import math

import numpy as np
import pytest

import monotensor as mt
from monotensor.codegen.passes.recovery import recover
from monotensor.transforms.tracing import trace

LOWEST = float(np.finfo(np.float32).min)


def recovered(function, *arrays):
    backend = mt.get_backend()
    return recover(trace({"run": (function, *arrays)}, backend, False).source.graph, backend).count()


def guarded(p):
    return mt.where(p.isnan(), 0, p)


def by_matrices(q, k, v, seen, bias):
    scores = (q.flatten(0, 1) @ k.flatten(0, 1).mT).unflatten(0, q.shape[:2]) + bias
    return scores.flatten(0, 1).softmax() @ v.flatten(0, 1)


ATTENTION = {
    "plain": lambda q, k, v, seen, bias: (q @ k.mT / 3).softmax() @ v,
    "biased": lambda q, k, v, seen, bias: (bias + 0.3 * (q @ k.mT)).softmax() @ v,
    "exported": lambda q, k, v, seen, bias: guarded(((q * 0.5) @ (k.mT * 0.5) + bias).softmax()) @ v,
    "hidden": lambda q, k, v, seen, bias: (q @ k.mT).masked_fill(~seen, -math.inf).softmax() @ v,
    "lowered": lambda q, k, v, seen, bias: mt.where(seen, q @ k.mT, -1e4).softmax() @ v,
    "both": lambda q, k, v, seen, bias: mt.where(seen, q @ k.mT + bias, LOWEST).softmax() @ v,
    "by matrices": by_matrices,
    "one query": lambda q, k, v, seen, bias: (q[:, :, 1:2] @ k.mT + bias[:, :, 1:2]).softmax() @ v,
}


def operands(queries=5, keys=19):
    """One query sees no key. A key that nobody sees is NaN in one head, and a bias is +inf in one row."""
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, 3, n, 8), np.float32) for n in (queries, keys, keys))
    seen = random.random((2, 1, queries, keys)) < 0.7
    seen[0, :, 1], seen[..., 2:3] = False, False
    bias = np.where(seen, random.standard_normal(seen.shape), -np.inf).astype(np.float32)
    k[1, 1, 2:3], bias[1, 0, 3, :1], seen[1, 0, 3, :1] = np.nan, np.inf, True
    return q, k, v, seen, bias


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_recovered(name):
    counts = recovered(ATTENTION[name], *operands())
    assert (counts["attention"], counts["softmax"], counts["matmul"]) == (1, 0, 0)


def test_recovered_attention_keeps_every_nan(compiled_path):
    def every(*given):
        return [function(*given) for function in ATTENTION.values()]

    expected = dict(zip(ATTENTION, every(*map(mt.tensor, operands())), strict=True))
    assert expected["hidden"].isnan()[0, :, 1].all() and not expected["exported"].isnan().any()
    for name, got in zip(ATTENTION, compiled_path(every, *operands()), strict=True):
        np.testing.assert_allclose(got, expected[name], atol=1e-5, err_msg=name)


def test_attention_over_constants_or_no_keys():
    q, k, v, seen, bias = operands()
    fast = mt.specialize(lambda k, v: ATTENTION["plain"](mt.tensor(q), k, v, 0, 0), *[mt.Spec((2, 3, "n", 8))] * 2)
    assert not fast(k[:, :, :0], v[:, :, :0]).any()
    for function in ATTENTION.values():

        def constant(function=function):
            return function(mt.tensor(q), mt.tensor(k) + 1, *map(mt.tensor, (v, seen, bias)))

        np.testing.assert_allclose(mt.specialize(constant)(), constant(), atol=1e-5)


@pytest.mark.parametrize("function", [
    lambda q, k, v: ((p := (q @ k.mT).softmax()) @ v, p),
    lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    lambda q, k, v: ((q @ k.mT).tanh() * 5).softmax() @ v,
])  # fmt: skip
def test_what_only_looks_like_attention_stays(function):
    assert recovered(function, *operands()[:3])["attention"] == 0


def centred(x):
    return x - x.mean(-1, keepdims=True)


def cubic(x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x ** mt.tensor(3.0))


SPELLINGS = [
    ("layer_norm", 1, lambda x: centred(x) / mt.sqrt((centred(x) ** mt.tensor(2.0)).mean(-1, keepdims=True) + 1e-5)),
    ("layer_norm", 1, lambda x: centred(x) * (1e-5 + x.var(-1, keepdims=True)).rsqrt()),
    ("layer_norm", 0, lambda x: centred(x) * (1e-5 + x.var(-1, keepdims=True, correction=1)).rsqrt()),
    ("layer_norm", 0, lambda x: centred(x) / (centred(x).square().mean(0, keepdims=True) + 1e-5).sqrt()),
    ("multiply", 2, lambda x: x / (x.square().mean(-1, keepdims=True) + 1e-6).sqrt()),
    ("gelu", 1, lambda x: x * (mt.erf(x / 1.4142135381698608) + 1) * 0.5),
    ("gelu", 1, lambda x: 0.5 * x * (1 + mt.erf(x * math.sqrt(0.5)))),
    ("gelu", 1, lambda x: (x + 1) * (0.5 + mt.erf((x + 1) / math.sqrt(2)) / 2)),
    ("gelu", 0, lambda x: 0.5 * x * (1 + mt.erf(x / 1.41))),
    ("tanh", 0, lambda x: 0.5 * x * (1 + mt.tanh(cubic(x)))),
    ("tanh", 1, lambda x: 0.5 * x * (2 + mt.tanh(cubic(x)))),
]


def test_norms_and_gelu_are_recovered(compiled_path):
    x = np.random.default_rng(0).standard_normal((4, 21), np.float32) * 3
    x[1, 0], x[2, 1], x[3, 2] = np.nan, np.inf, -np.inf
    results = compiled_path(lambda x: [function(x) for *_, function in SPELLINGS], x)
    for number, ((op, count, function), got) in enumerate(zip(SPELLINGS, results, strict=True)):
        assert recovered(function, x)[op] == count, number
        np.testing.assert_allclose(got, function(mt.tensor(x)), rtol=1e-5, atol=1e-6, err_msg=str(number))
