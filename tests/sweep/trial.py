"""One random graph, from its seed to the verdict."""

from contextlib import nullcontext
from random import Random
from unittest.mock import patch

import numpy as np

import monotensor as mt
from monotensor.artifacts.deployment import Deployment
from monotensor.codegen.passes import examples
from monotensor.tensors.symbolic import variables
from tests.artifacts.emulated import FOREIGN, EmulatedPath
from tests.gpus import PORTABLE, WHOLE, gpu
from tests.guard_pages import call_guarded
from tests.paths import EAGER, TARGETS
from tests.sweep.drawing import Drawing
from tests.sweep.moves import LARGEST_RUN_SIZE
from tests.sweep.oracle import Oracle

PLACES = {"ndarray": TARGETS, "wgpu": (WHOLE, PORTABLE), "emulated": FOREIGN}
_EDGES = (0, 3), (1, 1), (2, 0), (16, 17)
# Few graphs are large enough to be taken a few examples at a time, so some are made to.
_ALWAYS_IN_PARTS = {"_PART_WORK": 1, "_ROWS": 1, "_ROWS_FOR_FAR_WEIGHTS": 1, "_is_worth": lambda *_: True}


class Trial:
    """The seed chooses the graph, its data, and one of the backend's targets."""

    def __init__(self, backend, seed):
        random = Random(f"{backend} {seed}")
        self.in_parts = backend == "ndarray" and seed % 3 == 0
        self.backend, self.place = backend, PLACES[backend][seed % len(PLACES[backend])]
        drawing = Drawing(random, "float32" if self.place == PORTABLE else "float64")
        self.recipe, self.rng = drawing.draw(), np.random.default_rng(random.getrandbits(32))
        assert not drawing.tracer.assumptions.solved
        turns = [(LARGEST_RUN_SIZE, 5), *_EDGES, random.choices(range(1, LARGEST_RUN_SIZE), k=2)]
        self.turns = [
            {dim.name: max(size, dim.low) for dim, size in zip(drawing.dims, turn, strict=False)}
            for turn in (turns if drawing.dims else turns[:1])
        ]

    @property
    def kinds(self):
        has = {
            "with gradients": self.recipe.varied,
            "with control flow": any(name == "control" for name, *_ in self.recipe.steps.values()),
            "with symbolic sizes": any(variables(*spec.shape) for spec, _ in self.recipe.inputs.values()),
        }
        return [kind for kind, present in has.items() if present]

    def program(self):
        specs = [spec for spec, _ in self.recipe.inputs.values()]
        if self.backend == "emulated":
            return EmulatedPath(Deployment(self.place)).prepare(self.recipe, *specs)
        options = {"backend": gpu(self.place)} if self.backend == "wgpu" else {"target": self.place}
        with patch.multiple(examples, **_ALWAYS_IN_PARTS) if self.in_parts else nullcontext():
            return mt.specialize(self.recipe, *specs, **options)

    def check(self):
        program = self.program()
        for sizes in self.turns:
            arrays = self.recipe.arrays(self.rng, sizes)
            results, oracle = program(*arrays), Oracle(self.recipe, arrays, self.rng)
            oracle.check(results, f"on {self.place} at {sizes}")
            if self.backend == "ndarray":
                call_guarded(program, arrays, results)
                if sizes is self.turns[-1]:  # eager code has routines of its own for float32
                    oracle.check(EAGER(self.recipe, *arrays), f"in eager code at {sizes}")
