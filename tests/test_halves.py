"""The float32 op cases on float16 and bfloat16: each function gives its float32 result, rounded once."""

import re

import numpy as np
import pytest

from monotensor.tensors.dtypes import is_half
from monotensor.testing.cases import FAMILIES
from tests.halves import HALVES, check_conversions, rounded
from tests.paths import EAGER, GPU_COMPILED, TARGETS, Path, assert_matches, map_leaves

# These cases call several functions, each of which rounds.
_SEVERAL = re.compile(
    r"sum of sum|centred both ways|.* float32 weight$|(\d key )?heads|positions|residual block|concat$|pooled"
    r"|(depthwise )?batch norm|(RNN|GRU|LSTM) |linspace|logsumexp"
)
_OWN_TYPES = re.compile(r"bitcast|astype|nan_to_num|.* uint16 float32")  # whose results depend on the type
_IN_A_PROGRAM = 12
CASES = [
    case
    for cases in FAMILIES.values()
    for case in cases
    for dtypes in [{x.dtype for x in case.operands}]
    if "float32" in dtypes and "float64" not in dtypes and not _OWN_TYPES.match(case.name)
]


def _check(path, cases, dtype):
    given = [[rounded(x, dtype) if x.dtype == "float32" else x for x in case.arrays(case.sizes[0])] for case in cases]
    results = path.prepare(
        lambda *every: [case.function(*own) for case, own in zip(cases, every, strict=True)],
        *map_leaves(path.spec, given),
    )(*given)
    for case, arrays, got in zip(cases, given, results, strict=True):
        want = EAGER(case.function, *[x.astype("float32") if is_half(x.dtype) else x for x in arrays])
        for ours, theirs in zip(*[x if isinstance(x, tuple) else (x,) for x in (got, want)], strict=True):
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if theirs.dtype == "float32" else 0
            if theirs.dtype != "float32" or case in FAMILIES["spectra"]:  # which are complex on the way
                assert_matches(ours, theirs, 256, largest, case.name)
            elif _SEVERAL.match(case.name):
                assert_matches(ours, rounded(theirs, dtype), 4, largest, case.name)
            else:  # a program's float32 result may round the other way
                assert_matches(
                    ours, rounded(theirs, dtype), int(path is not EAGER), largest / 64 * case.cancels, case.name
                )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.full)])
def test_eager(dtype, step):
    _check(EAGER, CASES[HALVES.index(dtype) % step :: step], dtype)


def _programs():
    """A program has cases from all over the table. The types and the paths take turns."""
    first, last = Path(TARGETS[0]), Path(TARGETS[-1])
    count, paths = -(-len(CASES) // _IN_A_PROGRAM), [first, GPU_COMPILED[0], last, first]
    for number in range(count):
        path, dtype = paths[number % len(paths)], HALVES[(number + number // 4) % 2]
        marks = pytest.mark.full if number > 1 else ()
        yield pytest.param(path, CASES[number::count], dtype, id=f"{number}-{dtype}-{path}", marks=marks)


@pytest.mark.parametrize(("path", "cases", "dtype"), list(_programs()))
def test_programs(path, cases, dtype):
    _check(path, cases, dtype)


def test_conversions(path):
    check_conversions(path)
