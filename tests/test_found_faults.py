"""The smallest form of each fault that a sweep of random graphs has found."""

import numpy as np
import pytest

import monotensor as mt
from tests.paths import GPU_PORTABLE


def test_argsort_of_int64_along_a_product_of_run_time_sizes(compiled_path):
    x = np.array([[5, -2, 9], [0, 7, -4]])
    np.testing.assert_array_equal(compiled_path(lambda x: x.reshape(-1).argsort(), x), [5, 1, 3, 0, 4, 2])


def test_an_empty_row_has_its_total_beside_a_result_that_fills_the_row(compiled_path):
    def scaled(x):
        total = x.sum(-1, keepdims=True) + 2
        return x * total, total

    program = compiled_path.prepare(scaled, mt.Spec((20, "n" if compiled_path.symbolic else 0)))
    np.testing.assert_array_equal(program(np.ones((20, 0), "float32"))[1], np.full((20, 1), 2))


@pytest.mark.parametrize("rank", [5, pytest.param(9, marks=pytest.mark.full)])
def test_more_indices_than_a_gpu_can_bind(rank):
    rng = np.random.default_rng(0)
    x, indices = rng.integers(9, size=(2,) * rank, dtype="int32"), tuple(rng.integers(-2, 2, (rank, 12), "int32"))
    taken, added = GPU_PORTABLE[0](lambda x, *at: (x[at], x.at[at].add(x[at])), x, *indices)
    np.testing.assert_array_equal(taken, x[indices])
    np.add.at(x, indices, x[indices])
    np.testing.assert_array_equal(added, x)


@pytest.mark.parametrize("width", [2, 4])
def test_narrow_rows_written_at_a_run_time_place(compiled_path, width):
    x, row = np.zeros((64, width), "float32"), np.arange(1, width + 1, dtype="float32")
    put = compiled_path.prepare(
        lambda x, row, at: mt.dynamic_update_slice(x, row.broadcast_to((40, width)), at, axis=0), x, row, np.array(7)
    )
    got = put(x, row, np.array(7))
    x[7:47] = row
    np.testing.assert_array_equal(got, x)
    with pytest.raises(IndexError):
        put(x, row, np.array(25))
