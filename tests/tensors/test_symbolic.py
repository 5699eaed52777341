"""Symbolic sizes, their proofs and the layout arithmetic, against plain integers at every value of the variables."""

import itertools
import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import monotensor as mt
from monotensor.tensors import layout, symbolic
from monotensor.tensors.guards import Assumptions
from monotensor.tensors.symbolic import Condition, Dim, Extreme, Floor, Polynomial, Variable, at_most, same, substitute

M, N = Dim("m", 0, 5), Dim("n", 1, 4)
I, J = Variable("i", 0, M - 1), Variable("j", 0, 2 * N)  # noqa: E741
POINTS = [
    {"m": m, "n": n, "i": i, "j": j} for m in range(6) for n in range(1, 5) for i in range(m) for j in range(2 * n + 1)
]
COLUMNS = {name: np.array([point[name] for point in POINTS], object) for name in "mnij"}
OPERATIONS = [(op, op) for op in (operator.add, operator.add, operator.sub, operator.mul)]
OPERATIONS += [(symbolic.minimum, np.minimum), (symbolic.maximum, np.maximum)]
DIVISIONS = [operator.floordiv, operator.floordiv, operator.mod]


def seeded(function):
    fixed = settings(max_examples=40, derandomize=True, deadline=None, database=None)
    return settings(fixed, suppress_health_check=list(HealthCheck))(given(st.randoms(use_true_random=True))(function))


def value(size, columns=COLUMNS):
    """A size at every point, read off its structure with no simplification."""
    match size:
        case Variable():
            return columns[size.name]
        case Floor(left, right):
            return value(left, columns) // np.maximum(value(right, columns), 1)
        case Extreme(which, left, right):
            return (np.minimum if which == "min" else np.maximum)(value(left, columns), value(right, columns))
        case Polynomial(terms):
            return sum(c * math.prod((value(x, columns) for x in m), start=value(1, columns)) for m, c in terms)
    return np.full(len(columns["m"]), size, object)


def draw(random, depth, leaves=(M, N, I, J), columns=COLUMNS):
    """A size, and what plain integers give for it."""
    if not depth or random.random() < 0.1:
        leaf = random.choice([*leaves, *leaves, -3, -1, 0, 1, 2, 3, 4, 8])
        return leaf, value(leaf, columns)
    a, plain_a = draw(random, depth - 1, leaves, columns)
    b, plain_b = draw(random, random.randrange(depth), leaves, columns)
    if random.random() < 0.4:
        if not (at_most(0, b) and (plain_b > 0).all()):
            plain_b = value(b := random.choice([2, 3, 4, 6, -2, N, 2 * N, N + 1]), columns)
        ours = theirs = random.choice(DIVISIONS)
    else:
        ours, theirs = random.choice(OPERATIONS)
    return ours(a, b), theirs(plain_a, plain_b)


@seeded
def test_simplification_keeps_values_and_bounds_hold(random):
    for _ in range(10):
        size, plain = draw(random, 4)
        assert (value(size) == plain).all(), size
        assert symbolic.bounds(size)[0] <= plain.min() and plain.max() <= symbolic.bounds(size)[1], size
        assert same(pickle.loads(pickle.dumps(size)), size)
        at = random.randrange(len(POINTS))
        first, *rest = random.sample([M, N], 2)
        fixed = substitute(size, {I: POINTS[at]["i"], J: POINTS[at]["j"], first: POINTS[at][first.name]})
        assert substitute(fixed, {dim: POINTS[at][dim.name] for dim in rest}) == plain[at], size


@seeded
def test_proofs_are_sound(random):
    for _ in range(10):
        (a, plain_a), (b, plain_b) = draw(random, 3), draw(random, 2)
        gap = (plain_a - plain_b).max()
        assert not at_most(a, b + gap - 1), f"{a} <= {b} + {gap - 1} is false by one"
        for compare in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
            if isinstance(answer := compare(a, b + gap), bool):
                assert (compare(plain_a, plain_b + gap) == answer).all(), (a, compare, b + gap)


@seeded
def test_a_slope_rebuilds_its_size(random):
    for _ in range(10):
        size, plain = draw(random, 3)
        if (parts := symbolic.linear(size, J)) is not None:
            assert J not in symbolic.variables(*parts)
            assert (value(parts[0]) * COLUMNS["j"] + value(parts[1]) == plain).all()


@seeded
def test_assumptions_admit_exactly_the_sizes_that_meet_them(random):
    grid = np.array(list(itertools.product(range(6), range(1, 5))), object)
    columns, relations = {"m": grid[:, 0], "n": grid[:, 1]}, {"==": operator.eq, "<=": operator.le}
    for _ in range(10):
        known, wanted = Assumptions(), np.ones(len(grid), bool)
        for _ in range(3):
            (a, plain_a), (b, plain_b) = (draw(random, depth, (M, N), columns) for depth in (2, 1))
            relation = random.choice(["==", "<=", "<="])
            wanted &= relations[relation](plain_a, plain_b)
            if not known.assume(Condition(a, relation, b), "a test"):
                assert not wanted.any()
                break
            conditions = [guard.condition for guard in known.guards]
            conditions += [Condition(dim, "==", size) for dim, size in known.solved.items()]
            met = [relations[c.relation](value(c.left, columns), value(c.right, columns)) for c in conditions]
            assert (np.all(met, axis=0) == wanted).all()


def test_the_proofs_that_kernels_count_on_succeed():
    n = Dim("n")
    i, j = Variable("i", 0, n - 1), Variable("j", 0, 63)
    assert at_most(i * 64 + j, n * 64 - 1) and at_most(n // 16 * 16, n) and at_most(n % 16, 15)
    assert same((i * 64 + j) // 64, i) and same((i * 64 + j) % 64, j) and same((j * n + i) // n, j)
    assert isinstance(n <= 512, Condition)


@seeded
def test_unflatten_inverts_flatten(random):
    shape = [random.choice([1, 2, 3, 4, M, N, M + 1, 2 * N]) for _ in range(random.randint(0, 4))]
    position = Variable("p", 0, symbolic.product(shape) - 1)
    index = layout.unflatten(position, shape)
    if any(not same(size, 1) for size in shape):
        assert same(layout.flatten(index, shape), position)
    for m, n in [(1, 1), (2, 3), (5, 2)]:
        plain = [substitute(size, {M: m, N: n}) for size in shape]
        places = np.arange(math.prod(plain))
        columns = {"p": places, "m": places * 0 + m, "n": places * 0 + n}
        assert [value(at, columns).tolist() for at in index] == np.indices(plain).reshape(-1, len(places)).tolist()


def test_unbroadcast_reads_stretched_axes_at_zero():
    assert same(layout.unbroadcast((7, I, 3, J), (M, 1, 2 * N + 1)), (I, 0, J))
    assert layout.unbroadcast((I, J), ()) == ()


@pytest.mark.parametrize("kind", [np.uint8, np.int8, np.int64])
def test_numpy_integers_count_as_their_values(kind):
    n, top = Dim("big"), min(np.iinfo(kind).max, 2**40)
    for operation in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
        assert same(operation(n * n, kind(top)), operation(n * n, top))
        assert same(operation(kind(top), n), operation(top, n))
    for compare in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        assert repr(compare(n, kind(top))) == repr(compare(n, top))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "ge"])
def test_a_float_needs_the_value_of_a_size(name):
    for operands in ((N, 2.0), (2.5, N)):
        with pytest.raises(mt.TraceError, match="known only at run time"):
            getattr(operator, name)(*operands)
