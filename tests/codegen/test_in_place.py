"""`State` is updated in place, in one pass, and neither a reader nor a failed call can tell."""

import random
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from monotensor import nn, optim

START = np.arange(36, dtype=np.float32).reshape(6, 6) / 36


def workspace(fast):
    return sum(size for name, size in fast.memory_ledger().items() if name.startswith("workspace"))


def address(state):
    x = state.value
    return x.native.array.memory.buffer if x.backend.name == "wgpu" else np.asarray(x).ctypes.data


def swap(a, b, x, at):
    a.value, b.value = b.value, a.value


def transpose(a, b, x, at):
    a.value = a.value.T + x
    b.value = b.value[::-1] * 2


def read_after_write(a, b, x, at):
    old = a.value
    a.value = old * 2 + x
    b.value = b.value + a.value @ old
    return old.sum(0) + a.value[at]


def own_product(a, b, x, at):
    a.value = a.value - a.value @ x * 0.1
    b.value = b.value + x.T @ x


def own_rows(a, b, x, at):
    a.value = mt.softmax(a.value + x)
    b.value = b.value - b.value.mean(0)


def same_value(a, b, x, at):
    a.value = b.value = a.value + b.value[at]
    return a.value


def cache(a, b, x, at):
    a.value = mt.dynamic_update_slice(a.value, x[:2] + a.value[:2], (0, 0))
    a.value = mt.dynamic_update_slice(a.value, x[2:3], (at, 0))
    b.value = b.value.at[mt.stack([at % 3, at % 3])].add(a.value[:2])
    return a.value[at] + b.value.sum(0)


def shifted(a, b, x, at):
    a.value = mt.concat([a.value[1:], x[at][None]])
    b.value = mt.cond(at > 1, lambda: b.value.T, lambda: b.value + 1)


def branched(a, b, x, at):
    old, row = b.value, x[at]

    def change():
        a.value, b.value = b.value.T + a.value * row, a.value + old
        return a.value.sum(0)

    return mt.cond(at > 1, change, lambda: row) + a.value[0]


def crossed(a, b, x, at):
    a.value, b.value = mt.cond(at > 1, lambda: (b.value, a.value * 2), lambda: (a.value + x, b.value.T))
    return x[at]


def looped(a, b, x, at):
    a.value = a.value.at[0].set(x[1])
    count = mt.while_loop(lambda n: n < x[at, 0] * 0 + 2, lambda n: n + 1, mt.tensor(0))
    b.value = mt.dynamic_update_slice(b.value, x[:1], (count, 0))


@pytest.mark.parametrize(
    "change",
    [swap, transpose, read_after_write, own_product, own_rows, same_value, cache, shifted, branched, crossed, looped],
)
def test_a_program_changes_state_as_eager_code_does_or_not_at_all(change, backend):
    def made(home=backend):
        a, b = mt.State(mt.tensor(START, backend=home)), mt.State(mt.tensor(1 - START, backend=home))
        return a, b, lambda x, at: change(a, b, x, at)

    (a, b, eager), (c, d, jitted) = made("ndarray"), made()
    fast = mt.specialize(made()[2], START, np.int64(0), backend=backend)
    jitted = mt.jit(jitted)
    for at in (1, 4, 9, 2):
        x, before = START[::-1] + at, (a.value, b.value)
        try:
            wanted = eager(mt.tensor(x), mt.tensor(at))
        except IndexError:
            a.value, b.value = before
            for each in (jitted, fast):
                with pytest.raises(IndexError):
                    each(x, np.array(at))
        else:
            for got in (jitted(x, np.array(at)), fast(x, np.int64(at))):
                assert got is wanted is None or np.allclose(got, wanted, rtol=1e-5)
        for state, twin, name in ((a, c, "a"), (b, d, "b")):
            assert_allclose(twin.value, state.value, rtol=1e-5, atol=1e-5)
            assert_allclose(fast.get_state()[name], state.value, rtol=1e-5, atol=1e-5)


STEPS = [
    lambda a, b, at: a * b * 0.5,
    lambda a, b, at: a.T + b,
    lambda a, b, at: a.T,
    lambda a, b, at: a @ b / 20,
    lambda a, b, at: (a.T @ b).T / 20,
    lambda a, b, at: a - a.mean(1, keepdims=True),
    lambda a, b, at: a * b.mean(1) + a.mean(0),
    lambda a, b, at: mt.softmax(a),
    lambda a, b, at: mt.concat([a[10:] * 2, b[:10] + 1]),
    lambda a, b, at: a.at[at].set(b[1]),
    lambda a, b, at: mt.dynamic_update_slice(a, b[:1] * 2, (at, 0)),
    lambda a, b, at: mt.cond(at > 1, lambda: a + 1, lambda: b.T),
    lambda a, b, at: mt.scan(lambda c, _: ((c @ b / 20).tanh() + a, None), a, length=2)[0],
]


@pytest.mark.parametrize("seed", [*range(4), *[pytest.param(n, marks=pytest.mark.full) for n in range(4, 40)]])
def test_random_changes_of_state(seed):
    def change(states, at):
        choose, values = random.Random(seed).choice, [state.value for state in states]
        for _ in range(10):
            values.append(choose(STEPS)(choose(values[-3:]), choose(values), at))
        for state in states:
            state.value = choose(values)
        return values[-1][at]

    starts = np.random.default_rng(seed).standard_normal((3, 20, 20), np.float32)
    ours, theirs, fast = list(map(mt.State, starts)), list(map(mt.State, starts)), mt.jit(change)
    for at in map(mt.tensor, (1, 3)):
        with pytest.raises(IndexError):
            fast(ours, at + 20)
        result, wanted = fast(ours, at), change(theirs, at)
        for a, b in zip([result, *[x.value for x in ours]], [wanted, *[x.value for x in theirs]], strict=True):
            assert_allclose(a, b, atol=1e-4 * (1 + float(b.abs().max())))


@pytest.mark.parametrize(
    "hold", [lambda x: x, np.asarray, lambda x: x.T[1:], lambda x: x.T, lambda x: x.reshape(-1), mt.State]
)
def test_a_buffer_is_overwritten_only_when_nothing_else_shares_it(hold, backend):
    p = mt.State(mt.tensor(START, backend=backend))

    @mt.jit
    def step():
        p.value += 1

    step()
    first = address(p)
    step()
    assert address(p) == first
    old = hold(p.value)
    values = np.array(getattr(old, "value", old))
    step()
    assert_array_equal(getattr(old, "value", old), values)
    assert_allclose(p.value, START + 3, rtol=1e-6)


def test_a_state_may_be_passed_to_the_function_that_updates_it(backend):
    p = mt.State(mt.tensor(START, backend=backend))

    @mt.jit
    def step(x):
        p.value += x.T

    wanted = START
    for _ in range(3):
        step(p.value)
        wanted = wanted + wanted.T
    assert_array_equal(p.value, wanted)


def test_another_thread_never_sees_half_an_update():
    p, done = mt.State(np.zeros(1 << 18, np.float32)), threading.Event()

    @mt.jit
    def step():
        p.value += 1

    def train():
        for _ in range(300):
            step()
        done.set()

    step()
    worker = threading.Thread(target=train)
    worker.start()
    while not done.is_set():
        seen = np.asarray(p.value)
        assert seen.min() == seen.max()
        del seen
        done.wait(1e-4)
    worker.join()


@pytest.mark.parametrize("rule", [optim.Adam, optim.AdamW, optim.RMSprop, lambda p: optim.SGD(p, momentum=0.9)])
def test_an_update_is_one_pass_with_no_copy(rule):
    p = mt.Param(np.ones((300, 70), np.float32))
    optimizer = rule({"p": p})
    fast = mt.specialize(lambda g: optimizer.step({"p": g}), p.value)
    assert fast.explain().count("[300, 70]") == 2  # in the signature, and one kernel
    assert workspace(fast) < 1024


def test_an_update_in_a_branch_is_in_place_too():
    made = [optim.Adam({"p": mt.Param(np.ones((300, 70), np.float32))}, accumulate=2) for _ in "ab"]
    grads = np.random.default_rng(0).standard_normal((5, 300, 70), np.float32)
    fast = mt.specialize(lambda g: made[0].step({"p": g}), grads[0])
    assert workspace(fast) < grads[0].nbytes + 1024
    for g in grads:
        fast(g), made[1].step({"p": mt.tensor(g)})
    (name,) = [name for name in fast.get_state() if not name.startswith("optimizer.")]
    assert_allclose(fast.get_state()[name], made[1].params["p"].value, rtol=1e-6)


def test_a_cache_costs_only_the_part_that_is_written():
    keys, values, length = *[mt.State(np.zeros((2, 4096, 16), np.float32)) for _ in "kv"], mt.State(0)

    def decode(x):
        keys.value = mt.dynamic_update_slice(keys.value, x, (0, length.value, 0))
        values.value = mt.dynamic_update_slice(values.value, nn.relu(x), (0, length.value, 0))
        length.value += 1
        return mt.attention(x, keys.value, values.value, kv_length=length.value)

    x = np.random.default_rng(0).standard_normal((3, 2, 1, 16), np.float32)
    fast = mt.specialize(decode, x[0])
    assert workspace(fast) < 2048
    for token in x:
        assert_allclose(fast(token), decode(mt.tensor(token)), rtol=1e-5, atol=1e-6)
