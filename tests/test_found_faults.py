"""The smallest form of each fault that a sweep of random graphs has found."""

import numpy as np


def test_argsort_of_int64_along_a_product_of_run_time_sizes(compiled_path):
    x = np.array([[5, -2, 9], [0, 7, -4]])
    np.testing.assert_array_equal(compiled_path(lambda x: x.reshape(-1).argsort(), x), [5, 1, 3, 0, 4, 2])
