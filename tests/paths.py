"""The ways to run a function on NumPy arrays, and the comparison of their results."""

from dataclasses import dataclass

import numpy as np

import monotensor as mt
from monotensor.codegen.target import AVX2, AVX512, SSE, runs_here

TARGETS = [target.name for target in (AVX512, AVX2, SSE) if runs_here(target)] or ["native"]


def map_leaves(change, tree):
    return type(tree)(map_leaves(change, x) for x in tree) if isinstance(tree, tuple | list) else change(tree)


@dataclass(frozen=True)
class Path:
    """Eager if there is no target. A symbolic path leaves to run time whichever sizes can be left."""

    target: str | None = None
    symbolic: bool = False

    def __str__(self):
        return "eager" if self.target is None else f"{self.target}-{'symbolic' if self.symbolic else 'static'}"

    def prepare(self, function, *specs, backend=None):
        """The function as one from arrays to arrays."""
        if self.target is not None:
            return mt.specialize(function, *specs, target=self.target, backend=backend)
        return lambda *arrays: map_leaves(mt.Tensor.numpy, function(*map_leaves(mt.tensor, arrays)))

    def spec(self, array):
        """On a symbolic path, equal sizes share a name. A size of 1 stays, since only that broadcasts."""
        return mt.Spec([f"n{n}" if self.symbolic and n != 1 else n for n in array.shape], array.dtype)

    def __call__(self, function, *arrays):
        return self.prepare(function, *map(self.spec, arrays))(*arrays)


EAGER = Path()
COMPILED = [Path(target, symbolic) for symbolic in (False, True) for target in TARGETS]


def assert_matches(got, want, tolerance=0, scale=0.0, label=""):
    """Equal in dtype, shape, NaNs and infinities, and elsewhere within `tolerance * eps * max(|want|, scale)`."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), label
    if tolerance and want.dtype.kind == "f":
        info = np.finfo(want.dtype)
        with np.errstate(all="ignore"):
            allowed = tolerance * info.eps * np.maximum(abs(want), scale) + info.tiny  # programs flush subnormals
            right = np.where(np.isfinite(want), abs(got - want) <= allowed, got == want)
    else:
        right = got == want
    right = right | ((got != got) & (want != want))
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(f"{label}: {(~right).sum()} of {want.shape} differ; at {at}, {got[at]} is not {want[at]}")
