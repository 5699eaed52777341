"""Launch counts and memory, which hold fusion in place without a clock."""

import re

import pytest

import monotensor as mt
from examples import minilm
from monotensor import nn

X = mt.Spec(("n", 64))
LINEAR, NORM, TABLE = nn.Linear(64, 64), nn.LayerNorm(64), nn.Embedding(9, 64)


def kinds(function, *specs):
    return re.findall(r"^  kernel\d+  (\w+)", mt.specialize(function, *specs).explain(), re.MULTILINE)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: mt.tanh(1.5 * x + 0.5) * mt.sigmoid(x) + x * x, ["Map"]),
        (lambda x: x.T[::2].reshape(4, 8, -1).exp(), ["Map"]),
        (mt.softmax, ["Reduce"]),
        (lambda x: NORM(x + x.exp()), ["Reduce"]),
        (lambda x: x * (x.square().mean(-1, keepdims=True) + 1e-6).rsqrt(), ["Reduce"]),
        (lambda x: (x - x.max(-1, keepdims=True)).exp().sum(-1).log(), ["Reduce"]),
        (lambda x: x.argmax(-1), ["Reduce"]),
        (lambda x: x + nn.silu(LINEAR(x)), ["Product"]),
        (lambda x: LINEAR(x).reshape(-1, 4, 16) * 2, ["Product"]),
        (lambda x: mt.concat([nn.relu(LINEAR(x)), x], axis=1), ["Product", "Map"]),
        (lambda x: x @ (LINEAR.weight.value * 2).exp(), ["Product"]),
        (lambda x: NORM(TABLE(x[:, 0].astype("int64"))), ["Reduce"]),
        (lambda x: x * x[0].exp(), ["Map", "Map"]),
    ],
)
def test_launches(function, expected):
    assert kinds(function, X) == expected


def encoder(layers):
    config = minilm.Config(hidden_size=64, intermediate_size=256, num_attention_heads=4)
    model = nn.Sequential(*[minilm.EncoderLayer(config) for _ in range(layers)])
    return mt.specialize(model, mt.Spec(("batch", "seq", 64)))


def test_layers_share_their_kernels_and_their_workspace():
    few, many = encoder(2), encoder(5)
    assert many.metadata()["launches"] == 5 * 7
    assert many.metadata()["kernels"] == few.metadata()["kernels"] == 6
    assert workspace(many, batch=2, seq=10) == workspace(few, batch=2, seq=10) <= 4 * 20 * (256 + 3 * 64)


def workspace(fast, **sizes):
    return sum(size for name, size in fast.memory_ledger(**sizes).items() if name.startswith("workspace"))


def test_attention_holds_no_scores():
    fast = mt.specialize(lambda x: mt.attention(x, x, x, causal=True), mt.Spec((2, "seq", 32)))
    assert workspace(fast, seq=100_000) == 0


def test_a_program_calls_nothing_outside_itself():
    code = encoder(1).explain("assembly")
    defined = set(re.findall(r"^([\w.]+):", code, re.MULTILINE))
    assert set(re.findall(r"\b(?:callq?|jmp)\s+([A-Za-z_][\w.]*)", code)) <= defined
