"""Compares results with what they should be."""

from collections.abc import Mapping, Sequence

import numpy as np

from monotensor.tensors.dtypes import float16, float_info, is_float, working
from monotensor.testing.operands import Array, Case


def assert_matches(got: Array, want: Array, tolerance: float = 0, scale: float = 0.0, label: str = "") -> None:
    """Equal in dtype, shape, NaNs and infinities, and elsewhere within `tolerance * eps * max(|want|, scale)`."""
    want = np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise AssertionError(f"{label}: the result is {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
    if tolerance and is_float(want.dtype):
        info, wide = float_info(want.dtype), working(want.dtype)
        got, want = got.astype(wide, copy=False), want.astype(wide, copy=False)
        eps, tiny = wide.type(info.eps), info.smallest_subnormal if info.dtype == float16 else info.tiny
        with np.errstate(all="ignore"):
            allowed = tolerance * eps * np.maximum(abs(want), scale) + tiny  # programs flush subnormals
            right = np.where(np.isfinite(want), abs(got - want) <= allowed, got == want)
    else:
        right = got == want
    right = right | ((got != got) & (want != want))
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(f"{label}: {(~right).sum()} of {want.shape} differ; at {at}, {got[at]} is not {want[at]}")


def check_result(slack: float, case: Case, sizes: Mapping[str, int], arrays: Sequence[Array], got: Array) -> None:
    """Hold what a case gave for these operands to its reference, with `slack` more ulps than the case allows."""
    with np.errstate(all="ignore"):
        want = case.reference(*arrays)
    got, want = (x if isinstance(x, tuple) else (x,) for x in (got, want))
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if case.cancels else 0
        assert_matches(ours, theirs, case.tolerance + slack, scale, f"{case.name} at {sizes}, result {number}")
