"""The corners in which WebGPU, or a driver, differs from a CPU."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from monotensor import nn
from tests.gpus import PORTABLE, WHOLE, gpu
from tests.paths import GPU_COMPILED, GPU_EAGER, GPU_PORTABLE, Path

inf, nan = np.inf, np.nan


@pytest.fixture(params=[GPU_EAGER, GPU_COMPILED[0], Path(gpu=PORTABLE), GPU_PORTABLE[1]], ids=str)
def path(request):
    return request.param


def test_infinities_nans_tanh_and_pow(path):
    def function(flags, x):
        return mt.where(flags, 2, -inf), mt.where(flags, nan, inf), x != x, ~(x < 1), x.tanh(), x**2, (-2) ** x

    x = np.array([nan, 200, -3], "float32")
    wanted = [2, -inf], [nan, inf], x != x, [True, True, False], [nan, 1, np.tanh(-3)], x**2, [nan, inf, -0.125]
    for got, want in zip(path(function, np.array([True, False]), x), wanted, strict=True):
        assert_allclose(got, want, rtol=1e-6)


def test_a_batch_of_more_than_65535_products(path):
    x = np.ones((70000, 2, 2), "float32")
    assert_array_equal(path(lambda a, b: a @ b, x, x), 2 * x)


def test_more_than_65535_workgroups(path):
    x = np.arange(4099, dtype="int32")
    assert_array_equal(path(lambda x: x[:, None] // 3 + x, x), x[:, None] // 3 + x)


def test_a_tensor_over_the_binding_limit_works_or_is_an_error_that_names_it(path):
    def run():
        return path(lambda x: mt.ones(2**25 + 1) * x, np.float32(2))

    if (limit := path.backend.available_memory()) > 2**27 + 4:
        assert_array_equal(run(), np.full(2**25 + 1, 2, "float32"))
    else:
        with pytest.raises(MemoryError, match=f"binding limit .* is {limit:,}"):
            run()


def test_a_broadcast_beyond_32_bits_is_refused_rather_than_wrapped(path):
    with pytest.raises(MemoryError):
        path(
            lambda x: x[:, None].broadcast_to((70001, 70001)).reshape(-1)[::1_000_003],
            np.arange(70001, dtype="float32"),
        )


def test_a_formula_with_more_operands_than_bindings(path):
    arrays = [np.full(5, n, "float32") for n in range(17)]
    got = path(lambda *xs: (sum(a * b for a, b in pairwise(xs)), mt.stack(xs).sum(0)), *arrays)
    assert_array_equal(got, [[sum(n * (n + 1) for n in range(16))] * 5, [136] * 5])


def test_int64_is_whole_with_or_without_the_feature(path):
    def function(x, table, at):
        return x - 1, x * x, x // 7, x % -7, x >> 33, x.astype("float32"), (x / 2).astype("int64"), table[at]

    x, table = np.array([2**33 + 5, -(2**62) - 2**38 - 1]), np.array([10, 20, 30], "float32")
    wanted = (
        x - 1,
        x * x,
        x // 7,
        x % -7,
        x >> 33,
        x.astype("float32"),
        (x.astype("float32") / 2).astype("int64"),
        [30, 10],
    )
    for got, want in zip(path(function, x, table, np.array([-1, 0])), wanted, strict=True):
        assert_array_equal(got, want)
    with pytest.raises(IndexError):  # its low word is in range
        path(lambda table, at: table[at], table, np.array([2**32 + 1, 0]))


def test_without_float64_it_is_refused_and_float32_does_without():
    backend = gpu(PORTABLE)
    for make in (
        lambda: mt.tensor(np.ones(2), backend=backend),
        lambda: mt.ones(2, backend=backend).astype("float64"),
        lambda: mt.specialize(lambda x: x.astype("float64").sum(), mt.Spec(3), backend=backend),
        lambda: mt.Wgpu(float="float64", portable=True),
    ):
        with pytest.raises(mt.BackendError, match="has no float64"):
            make()
    with mt.use_backend(backend):
        assert_allclose(mt.arange(0, 1, 0.1), np.arange(0, 1, 0.1), rtol=1e-6)
        assert_allclose(mt.linspace(1, 2, 7), np.linspace(1, 2, 7), rtol=1e-6)
        assert mt.full(2, 3e9, "int32").tolist() == [2**31 - 1] * 2
        assert mt.allclose(mt.arange(3), mt.arange(3))


def test_no_loop_is_long_enough_for_mesa_to_end_it(path):
    def function(x, at):
        few = mt.zeros(3).at[at].add(x)
        return x.sum(), x @ x, x.cumsum(0)[-1], few, (x[None] * mt.ones((40, 1))) @ (x[:, None] * mt.ones(40))

    x, at = np.ones(200000, "float32"), np.arange(200000, dtype="int32") % 2
    for got, want in zip(path(function, x, at), (200000, 200000, 200000, [100000, 100000, 0], 200000), strict=True):
        assert_array_equal(got, want)


def test_a_loop_that_the_driver_ends_is_an_error_and_never_a_wrong_value():
    backend, keys = gpu(WHOLE), 1 << 18
    q, v = mt.ones((2, 1), backend=backend), mt.arange(keys, dtype="float32", backend=backend)[:, None]
    try:
        assert_allclose(mt.attention(q, v * 0, v), [[(keys - 1) / 2]] * 2, rtol=1e-3)
    except mt.BackendError as error:
        assert backend.metadata()["software"] and "65535" in str(error)


def test_roundings_stay_where_the_driver_compiles_again_with_the_uniforms_as_constants():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((72, 384), "float32"), mt.tensor(rng.standard_normal((384, 1536), "float32") / 20)
    fast = mt.specialize(lambda x: nn.gelu(x @ weight), mt.Spec(("n", 384)), backend=gpu())
    assert_allclose(fast(x), nn.gelu(mt.tensor(x) @ weight), atol=1e-5)
