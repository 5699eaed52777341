"""The ways to run a function on NumPy arrays, and the comparison of their results."""

from contextlib import nullcontext
from dataclasses import dataclass

import monotensor as mt
from monotensor.codegen.target import AVX2, AVX512, SSE, runs_here
from monotensor.testing.comparison import assert_matches as assert_matches
from tests.gpus import PORTABLE, WHOLE, gpu

TARGETS = [target.name for target in (AVX512, AVX2, SSE) if runs_here(target)] or ["native"]


def map_leaves(change, tree):
    return type(tree)(map_leaves(change, x) for x in tree) if isinstance(tree, tuple | list) else change(tree)


@dataclass(frozen=True)
class Path:
    """Eager if there is no target. A symbolic path leaves to run time whichever sizes can be left."""

    target: str | None = None
    symbolic: bool = False
    gpu: str | None = None

    def __str__(self):
        way = "eager" if self.target is None else "symbolic" if self.symbolic else "static"
        return "-".join(filter(None, (self.gpu or self.target, way)))

    @property
    def backend(self):
        return gpu(self.gpu) if self.gpu else mt.get_backend("ndarray")

    @property
    def slack(self):
        """The further ulps by which a hardware GPU may be off: WGSL lets its division and square root be."""
        return 3 if self.gpu and not self.backend.metadata()["software"] else 0

    def prepare(self, function, *specs, backend=None):
        """The function as one from arrays to arrays."""
        if self.target is not None:
            return mt.specialize(function, *specs, target=self.target, backend=self.backend if self.gpu else backend)

        def run(*arrays):
            with mt.use_backend(self.backend) if self.gpu else nullcontext():
                return map_leaves(mt.Tensor.numpy, function(*map_leaves(mt.tensor, arrays)))

        return run

    def spec(self, array):
        """On a symbolic path, equal sizes share a name. A size of 1 stays, since only that broadcasts."""
        return mt.Spec([f"n{n}" if self.symbolic and n != 1 else n for n in array.shape], array.dtype)

    def __call__(self, function, *arrays):
        return self.prepare(function, *map(self.spec, arrays))(*arrays)


EAGER = Path()
COMPILED = [Path(target, symbolic) for symbolic in (False, True) for target in TARGETS]
GPU_EAGER = Path(gpu=WHOLE)
GPU_COMPILED = [Path("native", symbolic, WHOLE) for symbolic in (False, True)]
GPU_PORTABLE = [Path("native", symbolic, PORTABLE) for symbolic in (False, True)]
