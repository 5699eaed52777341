"""The smallest form of each fault that a sweep of random graphs has found."""

import numpy as np

import monotensor as mt


def test_argsort_of_int64_along_a_product_of_run_time_sizes(compiled_path):
    x = np.array([[5, -2, 9], [0, 7, -4]])
    np.testing.assert_array_equal(compiled_path(lambda x: x.reshape(-1).argsort(), x), [5, 1, 3, 0, 4, 2])


def test_an_empty_row_has_its_total_beside_a_result_that_fills_the_row(compiled_path):
    def scaled(x):
        total = x.sum(-1, keepdims=True) + 2
        return x * total, total

    program = compiled_path.prepare(scaled, mt.Spec((20, "n" if compiled_path.symbolic else 0)))
    np.testing.assert_array_equal(program(np.ones((20, 0), "float32"))[1], np.full((20, 1), 2))
