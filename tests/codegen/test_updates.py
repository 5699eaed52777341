"""Updates take over the buffer of a value that is not needed again, and never that of one which is."""

import numpy as np
import pytest

import monotensor as mt


def fibonacci(x):
    def step(table, i):
        return table.at[i + 2].set(table[i] + table[i + 1]), None

    return mt.scan(step, x, mt.arange(x.shape[0] - 2))[0]


def histogram_and_trail(x):
    def step(counts, i):
        counts = counts.at[i % 3].add(1).at[i].multiply(2)
        return counts, counts[:2]

    return mt.scan(step, x, mt.arange(x.shape[0]))


def old_value_is_read_later(x):
    def step(table, i):
        new = table.at[i].set(-1.0)
        return new, (new * table).sum()

    return mt.scan(step, x, mt.arange(x.shape[0]))


def carries_trade_places(x):
    return mt.scan(lambda pair, i: ((pair[1].at[i].add(1), pair[0]), None), (x, -x), mt.arange(x.shape[0]))[0]


def shifted_onto_itself(x):
    doubled = x * 2
    return doubled.at[1:].set(doubled[:-1]).at[0].add(1), x


@pytest.mark.parametrize(
    "function", [fibonacci, histogram_and_trail, old_value_is_read_later, carries_trade_places, shifted_onto_itself]
)
def test_updates_agree_with_eager_code(compiled_path, function):
    x = np.arange(1, 30, dtype=np.float32)
    before, expected = x.copy(), function(mt.tensor(x))
    got = compiled_path(function, x)
    np.testing.assert_equal(got, tuple(map(np.asarray, expected)) if isinstance(expected, tuple) else expected.numpy())
    np.testing.assert_array_equal(x, before)


def test_a_step_that_updates_one_element_copies_nothing():
    fast = mt.specialize(fibonacci, mt.Spec((mt.Dim("n", min=2),)))
    body = [line for line in fast.explain().splitlines() if line.startswith("    kernel")]
    assert [line.split()[1] for line in body if "[n]" in line] == ["Scatter"]


@pytest.mark.parametrize("flat", [False, True])
def test_threads_do_not_race_on_indices_that_are_overlapping_windows_of_a_range(flat):
    def overlap_add(frames):
        places = mt.unfold(mt.arange(2999), 0, 1000, 1)
        return mt.zeros(2999).at[places.flatten() if flat else places].add(frames.flatten() if flat else frames)

    frames = np.ones((2000, 1000), np.float32)
    fast = mt.specialize(overlap_add, frames, backend=mt.NdArray(threads=2))
    assert "b0[g0] = value" in fast.explain("kernels")  # a race is too rare to wait for
    np.testing.assert_array_equal(fast(frames), np.convolve(np.ones(2000), np.ones(1000)))
