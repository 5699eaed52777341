"""Every op case under the transforms: gradients against finite differences in float64, and batching against a loop."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest

import monotensor as mt
from monotensor.tensors.graph import replay
from monotensor.tensors.ops import Op
from monotensor.tensors.plans import PATIENCE
from monotensor.tensors.symbolic import substitute
from monotensor.testing.cases import FAMILIES
from monotensor.transforms.tracing import trace
from tests.paths import COMPILED, assert_matches

_STEP, _EXAMPLES = 1e-6, 3
_CASES_IN_A_PROGRAM = 2


def _results(value):
    return value if isinstance(value, tuple) else (value,)


def _floats(case):
    return tuple(at for at, x in enumerate(case.operands) if x.dtype.startswith("float"))


def _differentiable(family):
    """A cast to float32 rounds too coarsely for differences, and a bitcast needs its own width."""
    return [case for case in FAMILIES[family] if _floats(case) and family != "casts"]


_SMOOTH = [family for family in FAMILIES if _differentiable(family)]


def _arrays(case, sizes, dtype=None):
    """Floats are kept small, and nudged off the ties and whole numbers where a function has a corner or a jump."""
    rng = np.random.default_rng(0)

    def nudged(x):
        x = np.where(np.isfinite(x) & (abs(x) > 100), rng.standard_normal(x.shape), x)
        return np.asarray(x * 0.95 + np.copysign(rng.uniform(0.05, 0.1, x.shape), x))

    with np.errstate(invalid="ignore"):
        return [nudged(x).astype(dtype or x.dtype) if x.dtype.kind == "f" else x for x in case.arrays(sizes, True)]


def _modest(case):
    """In a very long sort, any step crosses corners."""
    return [sizes for sizes in case.sizes if max(sizes.values(), default=0) < 10_000] or case.sizes


def _weighed(values):
    """One number that depends on every finite float in a different way."""
    total = mt.zeros((), "float64")
    for y in (y for y in values if y.dtype.kind == "f"):
        weights = (mt.arange(y.size).astype("float64") * 0.01 + 1).sin().astype(y.dtype).reshape(y.shape)
        total += (mt.where(y.isfinite(), y, 0) * weights).sum().astype("float64")
    return total


def _loss(case):
    return lambda *operands: _weighed(_results(case.function(*operands)))


def _check_slope(label, function, arrays, places):
    """Along one random direction for each float operand."""
    rng, tensors = np.random.default_rng(1), list(map(mt.tensor, arrays))
    for at, gradient in zip(places, mt.grad(function, argnums=places)(*tensors), strict=True):
        assert (gradient.shape, gradient.dtype) == (arrays[at].shape, arrays[at].dtype), label
        direction = rng.standard_normal(gradient.shape)
        terms = (gradient.numpy() * direction)[np.isfinite(arrays[at])]

        def agrees(step, at=at, direction=direction, terms=terms):
            moved = ([*tensors[:at], tensors[at] + way * direction, *tensors[at + 1 :]] for way in (step, -step))
            ahead, behind = (float(function(*operands)) for operands in moved)
            allowed = 1e-5 * np.linalg.norm(terms) + 1e-14 / step * (1 + abs(ahead) + terms.size**0.5)
            return abs(terms.sum() - (ahead - behind) / (2 * step)) <= allowed

        assert agrees(_STEP) or agrees(_STEP / 1000), f"{label}, operand {at}"  # the longer step may cross a corner


def test_every_operation_has_its_rules():
    ops = [op for name in dir(mt.Backend) if isinstance(op := getattr(mt.Backend, name), Op) and not op.definition]
    assert {op.name for op in ops if op.batching is None} == {"full", "iota"}  # which have no operands
    assert {op.name for op in ops if op.gradient is None} == {"full", "iota", "argsort", "top_k"}


@pytest.mark.parametrize("family", _SMOOTH)
def test_gradients(family):
    for case in _differentiable(family):
        _check_slope(case.name, _loss(case), _arrays(case, _modest(case)[0], "float64"), _floats(case))


@pytest.mark.full
@pytest.mark.parametrize("family", _SMOOTH)
def test_gradients_at_the_other_sizes(family):
    for case in _differentiable(family):
        for sizes in _modest(case)[1:6]:
            _check_slope(f"{case.name} at {sizes}", _loss(case), _arrays(case, sizes, "float64"), _floats(case))


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("family", _SMOOTH)
def test_second_derivatives(family, every):
    for case in _differentiable(family)[::every]:

        def curved(*operands, case=case):  # so that the gradient of each result is differentiated too
            return _weighed([(y * 0.1).tanh() for y in _finite(case.function(*operands))])

        def slope(*operands, curved=curved, case=case):
            return _weighed(mt.grad(curved, argnums=_floats(case))(*operands))

        _check_slope(case.name, slope, _arrays(case, _modest(case)[0], "float64"), _floats(case))


def _finite(value):
    return [mt.where(y.isfinite(), y, 0) for y in _results(value) if y.dtype.kind == "f"]


def _assert_close(got, want, label):
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        a, b = np.asarray(a), np.asarray(b)
        assert_matches(a, b, 512, np.abs(b[np.isfinite(b)]).max(initial=1), f"{label}, result {number}")


@pytest.mark.parametrize("family", _SMOOTH)
def test_planned_gradients_equal_the_first_ones(family):
    for case in _differentiable(family)[::7]:
        gradient = partial(mt.grad(_loss(case), argnums=_floats(case)), *map(mt.tensor, _arrays(case, case.sizes[0])))
        first, *_, last = [gradient() for _ in range(PATIENCE + 1)]
        _assert_close(last, first, case.name)


def _examples(case, sizes):
    """Each operand for a few examples. Rolling keeps its values valid, and a scalar is moved toward 0."""
    arrays = _arrays(case, sizes)
    varied = lambda x, n: np.roll(x, n) if x.ndim or x.dtype.kind == "b" else (x // (n + 1)).astype(x.dtype)  # noqa: E731
    return [np.stack([varied(x, n) for n in range(_EXAMPLES)]) for x in arrays]


def _in_axes(case):
    """All operands mapped, each alone, and all but each."""
    places = range(len(case.operands))
    chosen = {each for count in (len(places), 1, len(places) - 1) if count > 0 for each in combinations(places, count)}
    return [tuple(0 if at in each else None for at in places) for each in sorted(chosen, key=len, reverse=True) if each]


def _looped(case, stacks, in_axes):
    rows = [
        _results(
            case.function(*[mt.tensor(x[0 if axis is None else n]) for x, axis in zip(stacks, in_axes, strict=True)])
        )
        for n in range(_EXAMPLES)
    ]
    return [np.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_batching(family):
    for case in FAMILIES[family]:
        stacks = _examples(case, case.sizes[0])
        for in_axes in _in_axes(case):
            given = [mt.tensor(x[0] if axis is None else x) for x, axis in zip(stacks, in_axes, strict=True)]
            got = _results(mt.vmap(case.function, in_axes)(*given))
            _assert_close(got, _looped(case, stacks, in_axes), f"{case.name} over {in_axes}")


@pytest.mark.parametrize("every", [16, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("family", _SMOOTH)
def test_rules_hold_for_symbolic_sizes(family, every):
    """One trace of a batched gradient serves every size, empty ones too, and has no guard that refuses any."""
    for case in _differentiable(family)[::every]:
        function = mt.vmap(mt.grad(_loss(case), argnums=_floats(case)))
        specs = [mt.Spec(("examples", *x.shape), x.dtype) for x in case.operands]
        source = trace({"run": (function, *specs)}, mt.get_backend(), training=False).source
        for sizes in _modest(case)[:5]:
            inputs = list(map(mt.tensor, _examples(case, sizes)))
            known = {dim: (sizes | {"examples": _EXAMPLES})[dim.name] for dim in source.entries[0].sizes}
            for guard in source.entries[0].guards:
                assert guard.condition.under(partial(substitute, values=known)), f"{case.name} at {sizes}: {guard}"
            _assert_close(replay(source.graph, *inputs), function(*inputs), f"{case.name} at {sizes}")


def _samples():
    """One program for each family is quick. The paths take turns."""
    for number, family in enumerate(_SMOOTH):
        cases = _differentiable(family)
        for start in range(3):
            some = cases[start :: -(-len(cases) // _CASES_IN_A_PROGRAM)]
            path, marks = COMPILED[(number + 2 * start) % len(COMPILED)], [pytest.mark.full] * (start > 0)
            yield pytest.param(path, some, id=f"{family}{start}-{path}", marks=marks)


def _check_compiled(path, cases, transformed, arrays, leading=()):
    """One program of all the cases agrees with eager code, at several sizes if they are symbolic."""
    specs = []
    for number, case in enumerate(cases):
        names = {name: f"{name}{number}" for name in case.sizes[0]} if path.symbolic else case.sizes[0]
        specs.append([mt.Spec((*leading, *x.shape_at(names)), x.dtype) for x in case.operands])
    functions = list(map(transformed, cases))
    program = path.prepare(lambda *given: [f(*own) for f, own in zip(functions, given, strict=True)], *specs)
    for turn in range(4 if path.symbolic else 1):
        inputs = [arrays(case, case.sizes[turn % len(case.sizes)]) for case in cases]
        for case, f, own, got in zip(cases, functions, inputs, program(*inputs), strict=True):
            _assert_close(_results(got), _results(f(*map(mt.tensor, own))), f"{case.name}, turn {turn}")


@pytest.mark.parametrize(("path", "cases"), list(_samples()))
def test_compiled_gradients(path, cases):
    _check_compiled(path, cases, lambda case: mt.grad(_loss(case), argnums=_floats(case)), _arrays)


@pytest.mark.parametrize(("path", "cases"), list(_samples()))
def test_compiled_batching(path, cases):
    examples = "examples" if path.symbolic else _EXAMPLES
    _check_compiled(path, cases[-1:], lambda case: mt.vmap(case.function), _examples, (examples,))
