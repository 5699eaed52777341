"""`debug_nans`, eagerly and under transforms."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.draws import normal


def test_debug_nans_names_the_first_operation_and_its_line():
    def forward(x):
        y = mt.logaddexp(x - np.inf, -np.inf).exp() + x  # which makes a NaN inside, and drops it
        return y.log() * 2

    def backward(x):
        y = (x - 0.5).abs().sqrt()
        return y.sum()

    x = mt.tensor([0.5, -1.5, 2])
    for function, line, text in [
        (forward, 2, "log produced NaN, from operands that range over -1.5 to 2"),
        (mt.jit(forward), 2, "log produced"),
        (mt.vmap(forward), 2, "log produced"),
        (mt.grad(lambda x: forward(x).sum()), 2, "log produced"),
        (mt.grad(backward), 1, "the gradient of abs produced NaN"),
        (mt.jit(mt.grad(backward)), 1, "the gradient of abs"),
    ]:
        function(x)
        first = (backward if "gradient" in text else forward).__code__.co_firstlineno
        with mt.debug_nans(), pytest.raises(mt.NaNError, match=f"{text}.*\n.*test_nans.py:{first + line}$"):
            function(x)
    with mt.debug_nans(), pytest.raises(FloatingPointError, match="linear was given a NaN"):
        nn.Linear(1, 1)(mt.tensor([np.nan]))


def test_debug_nans_finds_none_in_a_row_that_is_all_padding():
    layer, x, padding = nn.MultiheadAttention(4, 2), mt.tensor(normal(3, 2, 4)), mt.tensor([[True] * 3, [False] * 3])
    with mt.debug_nans():
        assert mt.grad(lambda x: layer(x, x, x, padding)[0].sum())(x).isfinite().all()
