"""The definition of `fourier`, which compiled code reaches in full only for rows of millions of points."""

import numpy as np
import pytest

import monotensor as mt
from monotensor.tensors.fourier import plain_fourier


@pytest.mark.parametrize("n", [6, 400, 401, 1001])
@pytest.mark.parametrize(("parts", "sign", "mirrored"), [(1, -1, False), (2, -1, False), (2, 1, False), (2, 1, True)])
def test_the_definition_agrees_with_numpy(n, parts, sign, mirrored):
    arrays = np.random.default_rng(n).standard_normal((parts, 2, 3, n // 2 + 1))
    x = [mt.tensor(array, dtype="float64") for array in arrays]
    backend, options = x[0].backend, {"n": n, "sign": sign, "keep": n if mirrored else n - 1, "mirrored": mirrored}
    got, want = plain_fourier(backend, *x, **options), backend.fourier(*x, **options)
    np.testing.assert_allclose(backend.to_numpy(got), backend.to_numpy(want), atol=1e-11)
