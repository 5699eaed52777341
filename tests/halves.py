"""What the tests of float16 and bfloat16 share."""

import numpy as np
import pytest

import monotensor as mt
from tests.paths import assert_matches

HALVES = ("float16", "bfloat16")
each_half = pytest.mark.parametrize("dtype", HALVES)


def rounded(array, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(array, "float32").astype(getattr(mt, dtype))


def _every_value(dtype):
    return np.arange(2**16, dtype="uint16").view(getattr(mt, dtype))


def _around_ties(dtype):
    """Each value, each point halfway to the next, and the neighbours of those in float32."""
    with np.errstate(all="ignore"):
        values = _every_value(dtype).astype("float32")
        ties = values[:-1] / 2 + values[1:] / 2
        beyond = np.float32([65519.996, 65520, 65536, 1e-10, 3.3961e38, 3.3962e38, np.finfo("float32").max])
        points = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    return np.concatenate([points, -beyond, np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF]).view("float32")])


def check_conversions(path):
    """Both ways for both types, bit for bit but for the payload of a NaN."""
    given = [(_every_value(dtype), _around_ties(dtype)) for dtype in HALVES]
    specs = [(mt.Spec(("m",), x.dtype), mt.Spec((f"n{x.dtype}",), "float32")) for x, _ in given]
    program = path.prepare(lambda *pairs: [(x.astype("float32"), y.astype(x.dtype)) for x, y in pairs], *specs)
    for dtype, (narrow, wide), results in zip(HALVES, given, program(*given), strict=True):
        with np.errstate(all="ignore"):
            for got, want in zip(results, (narrow.astype("float32"), rounded(wide, dtype)), strict=True):
                assert_matches(got, want, label=dtype)
                assert (np.signbit(got) == np.signbit(want))[want == want].all()
