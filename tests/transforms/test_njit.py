"""Specialised functions called from Numba code."""

import gc

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import monotensor as mt
from monotensor import nn


def test_a_loop_in_numba_calls_the_program_even_after_it_is_closed():
    model = nn.Sequential(nn.Linear(3, 80), nn.Tanh(), nn.Linear(80, 3))
    fast = mt.specialize(model, mt.Spec(("n", 3)))
    policy = fast.njit

    @numba.njit
    def roll_out(x, steps):
        for _ in range(steps):
            x = policy(x)
        return x

    x = np.random.default_rng(0).standard_normal((7, 3), np.float32)
    expected = fast(fast(fast(x)))
    fast.close()
    del fast
    gc.collect()
    np.testing.assert_array_equal(roll_out(x, 3), expected)
    np.testing.assert_array_equal(policy(np.asfortranarray(x)), policy(x))


def test_every_check_holds_in_numba():
    pick = mt.specialize(lambda x, i: (x[i], x.sum()), mt.Spec((mt.Dim("n", max=4), 2)), mt.Spec((), "int64")).njit
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_equal(pick(x, -1), ([4, 5], 15))
    with pytest.raises(IndexError):
        pick(x, 3)
    with pytest.raises(mt.ShapeError, match=r"x must have shape \(n, 2\)"):
        pick(x.reshape(2, 3), 0)
    with pytest.raises(mt.ShapeError, match="n <= 4"):
        pick(np.ones((5, 2), np.float32), 0)
    with pytest.raises((mt.DTypeError, TypingError)):
        pick(x.astype(">f4"), 0)
    with pytest.raises(TypingError, match="x must be an array of float32 with 2 axes"):
        pick(x.astype(float), 0)


def test_state_is_that_of_the_default_session():
    count = mt.State(0)

    def tick():
        count.value += 1
        return count.value

    fast = mt.specialize(tick)
    assert [fast.njit().item(), fast().item(), fast.njit().item()] == [1, 2, 3]
