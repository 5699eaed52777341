"""Tensors of more than 2³¹ elements work, and input past a stated limit is refused before any work is done."""

from functools import reduce

import numpy as np
import pytest

import monotensor as mt
from monotensor.testing.cases.ordering import cumulative
from tests.gpus import gpu
from tests.paths import EAGER, Path

ROWS, COLUMNS = 2**15 + 1, 2**16 + 2
COUNT = ROWS * COLUMNS
BEYOND = 2**31 + 6
MARKS = {7: 1, BEYOND: 9, COUNT - 1: 3}
PLACES = np.array([*MARKS, -1, 2**31])


@pytest.fixture(scope="module")
def marked():
    """Its pages of zeros take no memory."""
    x = np.zeros(COUNT, np.int8)
    x[list(MARKS)] = list(MARKS.values())
    return x


def _nonzero(x):
    flat = x.reshape(-1)
    starts = [at for at in range(0, flat.size, 2**24) if flat[at : at + 2**24].any()]
    return {start + at: flat[start + at] for start in starts for at in np.flatnonzero(flat[start : start + 2**24])}


def _by(place):
    """The marks, added up by their places in a result."""
    totals = {}
    for at, value in MARKS.items():
        totals[place(*divmod(at, COLUMNS))] = totals.get(place(*divmod(at, COLUMNS)), 0) + value
    return totals


def _running(x):
    totals = cumulative(x, 0, "add")  # `cumsum` would widen to 17 GB of int64
    return mt.stack([totals[at] for at in (6, BEYOND - 1, BEYOND, -1)])


def _matrix(x):
    return x.reshape(ROWS, COLUMNS)


# Each function, with the elements of its result that are not zero.
CASES = {
    "map": (lambda x: -x, {at: -value for at, value in MARKS.items()}),
    "sum": (lambda x: x.sum(), {0: 13}),
    "columns": (lambda x: _matrix(x).max(0), _by(lambda row, column: column)),
    "argmax": (lambda x: x.argmax(), {0: BEYOND}),
    "gather": (lambda x: x[PLACES], {0: 1, 1: 9, 2: 3, 3: 3}),
    "scatter": (lambda x: x.at[PLACES[1:3]].set(0), {7: 1}),
    "slice": (lambda x: x[BEYOND - 4 : BEYOND + 4 : 2], {2: 9}),
    "transposition": (lambda x: _matrix(x).T, _by(lambda row, column: column * ROWS + row)),
    "cumulative sum": (_running, {1: 1, 2: 10, 3: 13}),
    "product": (lambda x: (_matrix(x) @ mt.ones((COLUMNS, 2), "int8"))[:, 1], _by(lambda row, column: row)),
}


@pytest.mark.full
@pytest.mark.parametrize("path", [EAGER, Path("native"), Path("native", symbolic=True)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_more_elements_than_int32_counts(marked, path, name):
    function, expected = CASES[name]
    if name == "sum" and path is EAGER:  # which would widen it first, to 17 GB
        function = lambda x: x.backend.sum(x, axes=(0,))  # noqa: E731
    assert _nonzero(path(function, marked)) == expected


def _repeat(step, size="n"):
    return mt.specialize(lambda x: reduce(lambda x, _: step(x), range(100), x), mt.Spec((size,)))


def test_formulas_that_stay_short():
    x = np.arange(103, dtype=np.float32)
    shortened = _repeat(lambda x: x[1:])
    assert [shortened(x).tolist(), shortened(x[:9]).tolist()] == [[100, 101, 102], []]
    rolled = _repeat(lambda x: mt.concat([x[1:], x[:1]]), mt.Dim("n", min=1))
    np.testing.assert_array_equal(rolled(x), np.roll(x, -100))


@pytest.mark.parametrize(("attempt", "error", "message"), [
    (lambda: mt.zeros((1,) * 33), mt.ShapeError, "at most 32"),
    (lambda: mt.tensor(np.zeros((1,) * 33)), mt.ShapeError, "at most 32"),
    (lambda: mt.zeros((1,) * 32)[None], mt.ShapeError, "at most 32"),
    (lambda: mt.stack([mt.zeros((1,) * 32)] * 2), mt.ShapeError, "at most 32"),
    (lambda: mt.zeros((1,) * 20)[mt.zeros((1,) * 20, "int64")], mt.ShapeError, "at most 32"),
    (lambda: mt.zeros((2**30, 2**30)), MemoryError, "larger than any memory"),
    (lambda: mt.ones(2**55) + 1, MemoryError, "36028797018963968"),
    (lambda: mt.Spec((2**30, 2**30)), MemoryError, "larger than any memory"),
    (lambda: mt.Dim("n", max=2**48 + 1), mt.ShapeError, r"2\*\*48"),
    (lambda: mt.specialize(lambda x: x, mt.Spec(("n", 0)))(np.zeros((2**48 + 1, 0), "float32")), mt.ShapeError, "n <="),
    (lambda: _repeat(lambda x: mt.pad(x[::2], 1)), mt.TraceError, "formula in n has grown too long"),
    (lambda: _repeat(lambda x: mt.concat([x[1:], x[:1]])), mt.TraceError, "formula in n has grown too long"),
    (lambda: mt.NdArray(threads=257), mt.BackendError, "from 1 to 256"),
    (lambda: mt.ones(2**31 + 1, "bool", backend=gpu()).numpy(), (mt.BackendError, MemoryError), r"\d"),
])  # fmt: skip
def test_past_a_limit(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
