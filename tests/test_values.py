"""Every op case against NumPy, on every path."""

from functools import partial

import numpy as np
import pytest

import monotensor as mt
from monotensor.testing.cases import FAMILIES
from monotensor.testing.comparison import check_result
from tests.guard_pages import guarded
from tests.paths import COMPILED, EAGER, GPU_COMPILED, GPU_EAGER, GPU_PORTABLE

_CASES_IN_A_PROGRAM = {"elementwise": 16, "casts": 16, "products": 4, "attentions": 3}


def _batches():
    for family, cases in FAMILIES.items():
        size = _CASES_IN_A_PROGRAM.get(family, 8)
        for start in range(0, len(cases), size):
            yield f"{family}{start}", cases[start : start + size]


def _strided(array):
    """The same values, transposed in memory and with gaps."""
    return np.repeat(array.T[..., None], 2, -1)[..., 0].T


def _run(path, cases, turns):
    """Make one program of the cases. Each turn holds the sizes of every case; a static program suits only one."""
    functions, specs = [], []
    for number, (case, sizes) in enumerate(zip(cases, turns[0], strict=True)):
        functions.append(case.bind([mt.tensor(array) for array in case.arrays(sizes)]))
        names = {name: f"{name}{number}" for name in sizes} if path.symbolic else sizes
        specs.append([mt.Spec(x.shape_at(names), x.dtype) for x in case.operands if not x.weight])
    program = path.prepare(lambda *given: [f(*inputs) for f, inputs in zip(functions, given, strict=True)], *specs)
    for number, turn in enumerate(turns):
        arrays = [case.arrays(sizes) for case, sizes in zip(cases, turn, strict=True)]
        lay_out = _strided if number % 3 == 2 else partial(guarded, side=("end", "start")[number % 3])
        inputs = [
            [lay_out(array) for array, x in zip(own, case.operands, strict=True) if not x.weight]
            for case, own in zip(cases, arrays, strict=True)
        ]
        for each in zip(cases, turn, arrays, program(*inputs), strict=True):
            check_result(path.slack, *each)


def _turns(cases):
    return [[case.sizes[n % len(case.sizes)] for case in cases] for n in range(max(len(x.sizes) for x in cases))]


def _parameters(paths):
    """Every other batch is quick on one compiled path, and the paths take turns. The GPU has the batches between."""
    return [
        pytest.param(path, cases, id=f"{name}-{path}", marks=() if quick else pytest.mark.full)
        for number, (name, cases) in enumerate(_batches())
        for path in paths
        for quick in [path is EAGER or (number % 2 and path is COMPILED[number // 2 % len(COMPILED)])]
    ]


@pytest.mark.parametrize(("path", "cases"), _parameters([EAGER, *COMPILED]))
def test_values(path, cases):
    turns = _turns(cases)
    _run(path, cases, turns if path.symbolic or path is EAGER else turns[:1])


def _gpu_parameters():
    """A software adapter compiles slowly, so the quick run has one path of every other batch."""
    paths = [GPU_EAGER, *GPU_COMPILED]
    for number, (name, cases) in enumerate(_batches()):
        quick = paths[number // 2 % 3] if number % 2 == 0 else None
        for path in paths:
            yield pytest.param(path, cases, id=f"{name}-{path}", marks=() if path is quick else pytest.mark.full)
        if narrow := [case for case in cases if "float64" not in f"{case.name} {[x.dtype for x in case.operands]}"]:
            path = GPU_PORTABLE[number % 2]
            yield pytest.param(path, narrow, id=f"{name}-{path}", marks=() if number % 6 == 1 else pytest.mark.full)


@pytest.mark.parametrize(("path", "cases"), list(_gpu_parameters()))
def test_values_on_the_gpu(path, cases):
    turns = _turns(cases)
    _run(path, cases, turns if path.symbolic else turns[:2] if path is GPU_EAGER else turns[:1])


@pytest.mark.full
@pytest.mark.usefixtures("checked_scratch")
@pytest.mark.parametrize("cases", [pytest.param(cases, id=name) for name, cases in _batches()])
def test_values_at_the_other_static_sizes(cases):
    """Each size needs a program of its own, so the targets take turns. Scratch is checked on the way."""
    static = [path for path in COMPILED if not path.symbolic]
    pairs = [(case, sizes) for case in cases for sizes in case.sizes[1:]]
    for number, start in enumerate(range(0, len(pairs), 8)):
        some, turn = zip(*pairs[start : start + 8], strict=True)
        _run(static[number % len(static)], some, [turn])


@pytest.mark.usefixtures("checked_scratch")
def test_attention_with_one_channel_stays_inside_its_scratch(compiled_path):
    cases = [case for case in FAMILIES["attentions"] if case.name == "widths 1 1"]
    _run(compiled_path, cases, _turns(cases)[:1])


def test_names_are_unique():
    for cases in FAMILIES.values():
        assert len({case.name for case in cases}) == len(cases)
