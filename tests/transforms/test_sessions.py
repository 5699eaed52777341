"""State in programs: sessions, several entry points, and failed calls."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn


class Recurrent(nn.Module):
    def __init__(self):
        self.mix = nn.Linear(4, 4)
        self.memory = {"hidden": mt.State(mt.full(4, 0.5))}
        self.steps = mt.State(mt.tensor(0), persistent=False)

    def forward(self, x):
        self.memory["hidden"].value = mt.tanh(self.mix(self.memory["hidden"].value) + x)
        self.steps.value += 1
        return self.memory["hidden"].value


STREAMS = np.random.default_rng(0).standard_normal((4, 6, 4), np.float32)


def test_state_persists_as_in_eager_code_and_the_module_is_untouched():
    model = Recurrent()
    fast = mt.specialize(model, mt.Spec((4,)))
    compiled = [fast(x) for x in STREAMS[0]]
    assert model.steps.value.item() == 0
    np.testing.assert_allclose(compiled, [model(mt.tensor(x)).numpy() for x in STREAMS[0]], atol=1e-6)
    np.testing.assert_equal(fast.get_state(), {"memory.hidden": compiled[-1], "steps": 6})


def test_interleaved_sessions_equal_separate_runs():
    fast = mt.specialize(Recurrent(), mt.Spec((4,)))
    separate = []
    for stream in STREAMS:
        fast.reset()
        separate.append([fast(x) for x in stream])
    sessions = [fast.session() for _ in STREAMS]
    together = [[session(x) for session, x in zip(sessions, step, strict=True)] for step in STREAMS.swapaxes(0, 1)]
    np.testing.assert_array_equal(np.swapaxes(together, 0, 1), separate)


def test_state_can_be_moved_and_is_set_whole_or_not_at_all():
    fast = mt.specialize(Recurrent(), mt.Spec((4,)))
    x = STREAMS[0, 0]
    fast(x)
    saved, other, copy = fast.get_state(), fast.session(), pickle.loads(pickle.dumps(fast))
    other.set_state(saved)
    fast.profile(x)
    for bad in ({"steps": 9, "memory.hidden": np.zeros(5, np.float32)}, {"steps": 9, "nope": 0}):
        with pytest.raises(mt.ShapeError):
            fast.set_state(bad)
    np.testing.assert_equal(fast.get_state(), saved)
    np.testing.assert_array_equal([other(x), copy(x)], [fast(x)] * 2)
    assert saved["steps"] == 1


def test_states_are_written_together_at_the_end():
    a, b = mt.State([1.0, 2.0]), mt.State([3.0, 4.0])

    def swap():
        old = a.value
        a.value, b.value = b.value[::-1], a.value
        return old

    fast = mt.specialize(swap)
    np.testing.assert_array_equal([fast() for _ in range(3)], [[1, 2], [4, 3], [2, 1]])
    np.testing.assert_equal(fast.get_state(), {"a": [3, 4], "b": [2, 1]})


def test_a_failed_call_or_trace_changes_no_state():
    total, table = mt.State(0.0), mt.tensor([10.0, 20.0])

    def add(index):
        total.value += 1
        total.value += table[index]

    fast = mt.specialize(add, mt.Spec((), "int64"))
    assert fast(1) is None
    with pytest.raises(IndexError):
        fast(2)
    assert fast.get_state()["total"] == 21
    with pytest.raises(mt.DTypeError):
        mt.specialize(add, mt.Spec(()))
    assert total.value.item() == 0


def test_a_state_made_inside_the_function_is_a_local_value():
    def double(x):
        cell = mt.State(x)
        cell.value += x
        return cell.value

    fast = mt.specialize(double, mt.Spec(("n",)))
    np.testing.assert_array_equal([fast([1.0]), fast([1.0])], [[2], [2]])
    assert fast.get_state() == {}


def test_entry_points_share_weights_and_state():
    layer, total = nn.Linear(64, 64), mt.State(mt.zeros(64))

    def many(x):
        total.value += layer(x).sum(0)

    def one(x):
        return layer(x) + total.value

    fast = mt.specialize({"many": (many, mt.Spec(("n", 64))), "one": (one, mt.Spec((64,)))})
    assert fast.memory_ledger("one")["weights"] == 4 * (64 * 64 + 64)
    x = np.ones(64, np.float32)
    fast.many(np.stack([x, x]))
    np.testing.assert_allclose(fast.one(x), 3 * layer(mt.tensor(x)), atol=1e-5)
    np.testing.assert_allclose(fast.session().one(x), layer(mt.tensor(x)), atol=1e-5)
    with pytest.raises(TypeError, match=r"call one of \.many, \.one"):
        fast(x)


def test_overlapping_calls_on_a_stateful_session_are_an_error():
    entered, go_on = threading.Event(), threading.Event()

    class Slow:
        """An input that holds its call open while it is converted."""

        def __array__(self, dtype=None, copy=None):
            entered.set()
            go_on.wait(30)
            return STREAMS[0, 0]

    fast = mt.specialize(Recurrent(), mt.Spec((4,)))
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(fast, Slow())
        assert entered.wait(30)
        try:
            for use in (lambda: fast(STREAMS[0, 0]), fast.reset, fast.get_state):
                with pytest.raises(mt.BackendError, match="in use by another call"):
                    use()
        finally:
            go_on.set()
        first.result()
    assert fast.get_state()["steps"] == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_from_the_same_state_by_itself(duplicate):
    fast = mt.specialize(Recurrent(), mt.Spec((4,)))
    for session in (fast.session(), fast):
        session(STREAMS[0, 0])
        twin = duplicate(session)
        assert type(twin) is type(session)
        np.testing.assert_array_equal(twin(STREAMS[0, 1]), session(STREAMS[0, 1]))


def test_parts_of_a_program_say_why_they_cannot_be_pickled():
    fast = mt.specialize(Recurrent(), mt.Spec((4,)))
    for part in (fast.session(), fast.run):
        with pytest.raises(mt.DTypeError, match="pickle the whole program"):
            pickle.dumps(part)
    with pytest.raises(mt.DTypeError, match="takes a dict"):
        fast.set_state(np.zeros(4))


def test_a_stateless_call_under_way_does_not_hold_the_state():
    fast = mt.specialize({"step": (Recurrent(), mt.Spec((4,))), "double": (lambda x: x * 2, mt.Spec((4,)))})

    class Interrupting:
        def __array__(self, dtype=None, copy=None):
            return fast.step(STREAMS[0, 0])

    np.testing.assert_array_equal(fast.double(Interrupting()), fast.get_state()["memory.hidden"] * 2)
