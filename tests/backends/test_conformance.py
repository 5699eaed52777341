"""The op table on the other array libraries, and the suite itself."""

from contextlib import nullcontext

import numpy as np
import pytest

import monotensor as mt
from monotensor import testing
from tests.backends.test_contract import Counting
from tests.libraries import library
from tools.backend_table import PAGE, updated

CASES = testing.all_cases()
FAMILIES = sorted({name.partition(":")[0] for name in CASES})
# Of each family, every so-manieth case at some of its sizes. JAX compiles each operation, and ndonnx starts a session.
QUICK = {"torch": (1, slice(2)), "jax": (24, slice(1)), "dask": (10, slice(2)), "ndonnx": (64, slice(1))}
FULL = {"torch": (1, slice(2, None)), "jax": (4, slice(1)), "dask": (1, slice(1)), "ndonnx": (16, slice(1))}


def _small_chunks(name):
    return (
        library("dask").config.set({"array.chunk-size": "16KiB", "scheduler": "sync"})
        if name == "dask"
        else nullcontext()
    )


@pytest.mark.filterwarnings("ignore:Increasing number of chunks")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize(
    "sample", [pytest.param(QUICK, id="quick"), pytest.param(FULL, id="full", marks=pytest.mark.full)]
)
def test_the_op_table(sample, name, family):
    library(name)
    step, sizes = sample[name]
    cases = [case for label, case in CASES.items() if label.startswith(f"{family}:")]
    with _small_chunks(name):
        for case in cases[(sample is FULL) % step :: step]:
            try:
                testing.check_case(name, case, sizes, slack=name == "torch")
            except mt.BackendError as error:
                assert name == "ndonnx" and error.message.startswith(("ndonnx cannot do", "ndonnx has no")), case.name


@pytest.mark.parametrize("name", ["ndarray", "torch", "jax", "dask"])
def test_the_contract(name):
    library("numpy" if name == "ndarray" else name)
    assert len(testing.check_contract(name).passed) == 5


def test_the_suite_finds_a_wrong_value_and_a_clamped_index():
    class Careless(Counting):
        table = {**Counting.table, "tanh": np.sin, "gather": lambda x, *i: x[tuple(j.clip(-2, 2) for j in i)]}  # noqa: RUF012

    with pytest.raises(AssertionError, match=r"2 failed(.|\n)*elementwise: tanh float64"):
        testing.check_backend(Careless, "elementwise: tanh", slice(1))
    with pytest.raises(AssertionError, match="past the end must be an IndexError"):
        testing.check_backend(Careless, "contract: bounds")
    with pytest.raises(mt.OptionError, match="no check has"):
        testing.check_backend(Careless, "nothing like it")


def test_the_table_of_what_a_library_lacks_is_current_and_true():
    assert updated(PAGE.read_text()) == PAGE.read_text()
    library("ndonnx")
    report = testing.check_backend("ndonnx", "elementwise: atan2", slice(1), refusals=True)
    assert not report.passed and report.refused["elementwise: atan2 float32"].startswith("ndonnx cannot do atan2")
