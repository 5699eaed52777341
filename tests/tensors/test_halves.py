"""float16 and bfloat16: every function gives its float32 result, rounded once."""

import numpy as np
import pytest

import monotensor as mt
from monotensor.tensors.dtypes import is_half
from monotensor.testing.cases import FAMILIES
from tests.paths import EAGER, assert_matches, map_leaves

HALVES = ("float16", "bfloat16")
halves = pytest.mark.parametrize("dtype", HALVES)


def rounded(array, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(array, "float32").astype(mt.zeros((), dtype).dtype)


def _float32_cases():
    for cases in FAMILIES.values():
        for case in cases:
            dtypes = {x.dtype for x in case.operands}
            if "float32" in dtypes and "float64" not in dtypes and not case.name.startswith("bitcast"):
                yield case


def _check(path, cases, dtype):
    """One program of the cases on rounded operands, against eager float32 on the same values."""
    given = [[rounded(x, dtype) if x.dtype == "float32" else x for x in case.arrays(case.sizes[0])] for case in cases]
    results = path.prepare(
        lambda *every: [case.function(*own) for case, own in zip(cases, every, strict=True)],
        *map_leaves(path.spec, given),
    )(*given)
    for case, arrays, got in zip(cases, given, results, strict=True):
        want = EAGER(case.function, *[x.astype("float32") if is_half(x.dtype) else x for x in arrays])
        for ours, theirs in zip(*[x if isinstance(x, tuple) else (x,) for x in (got, want)], strict=True):
            if theirs.dtype == "float32" and not case.name.startswith("astype"):
                scale = 2.0**-8 * np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if case.cancels else 0
                assert_matches(ours, rounded(theirs, dtype), path is not EAGER, scale, case.name)
            elif theirs.dtype.kind != "c":
                assert_matches(ours, theirs, 0, 0, case.name)
            else:
                np.testing.assert_allclose(ours, theirs, 1e-3, 1e-3, err_msg=case.name, strict=True)
