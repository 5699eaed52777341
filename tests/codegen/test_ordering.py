"""What the table of op cases cannot say of cumulative operations and sorting: threads, drift and exact bits."""

import numpy as np
import pytest

import monotensor as mt
from monotensor.testing.cases.ordering import accumulated, argsort, cumulative, order, sort, top_k
from monotensor.testing.operands import DTYPES, edges
from tests.paths import TARGETS, Path


def _everything(x):
    columns = x.reshape(x.shape[1], x.shape[0])
    return cumulative(x, 1, "add"), cumulative(columns, 0, "add"), sort(x), argsort(x, True), top_k(x, 9)


def test_the_number_of_threads_changes_no_bit():
    programs = [mt.specialize(_everything, mt.Spec(("m", "n")), backend=mt.NdArray(threads=n)) for n in (1, 3)]
    for shape in [(1, 300_001), (3, 70_000), (200, 1500), (20_000, 11)]:
        x = np.random.default_rng(0).standard_normal(shape, np.float32).round(2)
        alone, shared = ([result.tobytes() for result in program(x)] for program in programs)
        assert shared == alone, shape


@pytest.mark.parametrize(("shape", "axis"), [((1, 5_000_000), 1), ((1_000_000, 2), 0), ((60_000, 20), 0)])
def test_long_running_sums_do_not_drift(shape, axis):
    x = np.full(shape, 0.3, np.float32)
    for path in (Path(), Path(TARGETS[0])):
        got = np.moveaxis(path(lambda x: cumulative(x, axis, "add"), x), axis, 0)[::997, -1]
        np.testing.assert_allclose(got, np.arange(1, shape[axis] + 1, 997) * float(x[0, 0]), rtol=1e-6)


def test_sorting_keeps_signed_zeros_and_subnormals():
    x = np.array([1e-40, -0.0, 0.0, -np.nan, -1e-45, -0.0, np.nan, 1e-45, -np.inf], np.float32)
    values, places = Path(TARGETS[0])(lambda x: (sort(x), argsort(x)), x)
    assert places.tolist() == [8, 4, 1, 2, 5, 7, 0, 3, 6]
    assert values[:7].tobytes() == x[[8, 4, 1, 5, 2, 7, 0]].tobytes()
    assert np.isnan(values[7:]).all()


def test_top_k_of_a_row_in_which_every_element_is_a_new_best():
    x = np.arange(200_000, dtype=np.float32)
    np.testing.assert_array_equal(Path(TARGETS[0])(lambda x: top_k(x, 100), x), x[:-101:-1])


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(compiled_path, dtype):
    combines = ("maximum", "minimum") if "float" in dtype else ("add", "multiply", "maximum", "minimum")
    scans = [(axis, combine) for axis in (0, 1) for combine in combines]

    def function(x):
        return sort(x), argsort(x, True), top_k(x, 7, False), *[cumulative(x, *scan) for scan in scans]

    for shape in [(67, 301), (2, 140_001)]:
        x = edges(np.random.default_rng(0), shape, np.dtype(dtype))
        wanted = np.sort(x), order(x, True), order(x, False, 7), *[accumulated(x, *scan) for scan in scans]
        for got, want in zip(compiled_path(function, x), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
