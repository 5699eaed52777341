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
