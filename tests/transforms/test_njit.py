"""Specialised functions called from Numba code."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numba.core.runtime import _nrt_python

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


def test_a_loop_takes_sessions_and_writes_to_out():
    total = mt.State(np.zeros(3, np.float32))

    def add(x, scale):
        total.value += x * scale
        return total.value, total.value.sum()

    fast = mt.specialize(add, mt.Spec((3,)), mt.Spec(()))
    step, one, other, x = fast.njit, fast.session(), fast.session(), np.float32([1, 2, 3])

    @numba.njit
    def loop(session, x, rows, last):
        for t in range(len(rows)):
            step(x, 2.0, out=(rows[t], last), session=session)
        step(x, 1.0, session=other)

    rows, last = np.empty((4, 3), np.float32), np.empty((), np.float32)
    loop(one, x, rows, last)
    np.testing.assert_equal((rows, last), (np.outer([2, 4, 6, 8], x), 48))
    loop(fast, x, rows[:1], last)
    assert [each(x, 0.0)[1] for each in (one, other, fast)] == [48, 12, 12]
    assert one.njit(x, 1.0)[1] == 54
    with pytest.raises(TypingError, match="must come from this program's"):
        loop(mt.specialize(add, mt.Spec((3,)), mt.Spec(())), x, rows, last)
    one.close()
    with pytest.raises(mt.BackendError, match="closed"):
        loop(one, x, rows, last)


def test_out_may_be_strided_or_an_input_and_is_checked():
    square = mt.specialize(lambda x: x @ x, mt.Spec(("n", "n"))).njit
    x, wide = np.arange(400, dtype=np.float32).reshape(20, 20) % 7, np.zeros((20, 40), np.float32)
    expected = x @ x
    square(x, out=wide[:, ::2])
    square(x, out=x)
    np.testing.assert_equal((x, wide[:, ::2], wide[:, 1::2].any()), (expected, expected, False))
    with pytest.raises(mt.ShapeError, match="out= for result must have shape"):
        square(x, out=wide)
    x.flags.writeable = False
    with pytest.raises(TypingError, match="must be a writable array of float32"):
        square(x, out=x)


def test_a_loop_with_out_allocates_no_array_and_threads_share_the_function():
    model = nn.Sequential(nn.Linear(3, 300), nn.Tanh(), nn.Linear(300, 3))
    fast = mt.specialize(model, mt.Spec(("n", 3)))
    policy = fast.njit

    @numba.njit(nogil=True)
    def repeat(x, out, times):
        for _ in range(times):
            policy(x, out=out)

    def allocations(rows, times):
        x = np.random.default_rng(rows).standard_normal((rows, 3), np.float32)
        out, before = np.empty_like(x), _nrt_python.memsys_get_stats_alloc()
        repeat(x, out, times)
        count = _nrt_python.memsys_get_stats_alloc() - before
        np.testing.assert_array_equal(out, fast(x))
        return count

    _nrt_python.memsys_enable_stats()
    try:
        assert allocations(1, 1) == allocations(1, 50) == allocations(500, 50)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(allocations, range(100, 900, 100), [50] * 8))
    finally:
        _nrt_python.memsys_disable_stats()


def test_overlapping_calls_on_one_session_are_refused():
    total = mt.State(np.zeros((256, 256), np.float32))

    def add(x):
        total.value += x @ x

    fast, x = mt.specialize(add, mt.Spec((256, 256))), np.eye(256, dtype=np.float32)

    def succeeds(_):
        try:
            fast.njit(x)
        except mt.BackendError:
            return False
        return True

    assert succeeds(0)
    with ThreadPoolExecutor(2) as threads:
        done = 1 + sum(threads.map(succeeds, range(100)))
    np.testing.assert_array_equal(*fast.get_state().values(), done * x)


def test_a_complex_input_of_rank_0_may_be_a_number():
    doubled = mt.specialize(lambda z: z + z, mt.Spec((), "complex64")).njit
    assert numba.njit(lambda z: doubled(z))(1j) == 2j
