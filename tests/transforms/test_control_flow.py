"""`scan`, `cond` and `while_loop` against the Python loops that they stand for."""

import pickle
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import monotensor as mt
from monotensor import nn
from monotensor.cli import app
from monotensor.runtime.artifact import Artifact
from tests.draws import normal
from tests.paths import assert_matches
from tests.pytorch import leaves
from tests.transforms.loop_paths import compiled_path as compiled_path
from tests.transforms.loop_paths import path as path


def _python_scan(f, carry, xs, reverse=False):
    ys = []
    for x in xs[:: -1 if reverse else 1]:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, mt.stack(ys[:: -1 if reverse else 1])


def _python_while(test, body, value):
    while test(value):
        value = body(value)
    return value


PYTHON = SimpleNamespace(
    scan=_python_scan, while_loop=_python_while, cond=lambda p, f, g, *args: f(*args) if p else g(*args)
)


def assert_all_match(got, want):
    for number, (a, b) in enumerate(zip(leaves(got), leaves(want), strict=True)):
        assert_matches(a, np.asarray(b), 32, 1.0, f"result {number}")


def assert_as_python(path, function, *arrays):
    """`function` takes the namespace of the three operations first."""
    want = [mt.tensor(x) for x in leaves(function(PYTHON, *map(mt.tensor, arrays)))]
    assert_all_match(path(lambda *inputs: function(mt, *inputs), *arrays), want)


def _count_to(flow, n, body, value):
    return flow.while_loop(lambda v: v[0] < n, lambda v: (v[0] + 1, body(v[1])), (mt.tensor(0), value))[1]


@pytest.mark.parametrize("reverse", [False, True])
def test_trip_counts(path, reverse):
    def running(x):
        return mt.scan(lambda total, row: (total + row, total * 2), mt.ones(x.shape[1:]), x, reverse=reverse)

    shapes = [(5, 19), (0, 3), (1, 1), (2, 0), (64, 2)]
    programs = [path.prepare(running, mt.Spec(("t", "n") if path.symbolic else shape)) for shape in shapes[:2]]
    for number, shape in enumerate(shapes if path.symbolic or path.target is None else shapes[:2]):
        x = normal(*shape).round()
        order = slice(None, None, -1 if reverse else 1)
        before = (1 + x[order].cumsum(0) - x[order])[order]
        assert_all_match(programs[number % 2](x), (1 + x.sum(0), before * 2))


def test_a_length_instead_of_xs(path):
    def powers(x):
        doubled = mt.scan(lambda c, _: (c * 2, c), x[0], length=x.shape[0] - 1)
        return doubled, mt.scan(lambda c, _: (c + 1, c), 0, length=3), mt.scan(lambda c, _: (c + 1, c), 7, length=0)

    want = np.float32(8), np.float32([1, 2, 4]), 3, np.arange(3), 7, np.zeros(0, "int64")
    assert_all_match(path(powers, np.ones(4, "float32")), want)


def test_nested_structures(path):
    Pair = namedtuple("Pair", "low high")

    def step(carry, x):
        span, (count, nothing) = carry["span"], carry["rest"]
        span = Pair(mt.minimum(span.low, x["value"]), mt.maximum(span.high, x["value"]))
        return {"rest": [count + x["flags"][0], nothing], "span": span}, {"width": span.high - span.low, "no": None}

    def function(values, flags):
        first = {"span": Pair(values[0], values[0]), "rest": [0, None]}
        last, ys = mt.scan(step, first, {"value": values, "flags": (flags,)})
        assert ys["no"] is None and isinstance(last["rest"], list)
        chosen = mt.cond(flags[0], lambda: last["span"], lambda: first["span"])
        return chosen.low, chosen.high, last["rest"][0], ys["width"]

    x, flags = normal(7, 3), np.arange(7) % 3 == 0
    widths = np.maximum.accumulate(x) - np.minimum.accumulate(x)
    assert_all_match(path(function, x, flags), (x.min(0), x.max(0), 3, widths))


def _swaps(flow, x):
    def step(carry, row):
        a, b, same, square = carry
        return (b, a + row, same, square.T), a

    return flow.scan(step, (x[0], x[1], x[2], x[:3, :3]), x), _count_to(flow, 3, lambda v: v[::-1], (x[0], x[1]))


def _repeats(flow, x):
    """One value in several roles, and results that no kernel computes."""
    return (
        flow.scan(lambda c, row: ((c[0] + row,) * 2, c[0] + row), (x[0], x[0]), x),
        flow.scan(lambda c, row: (row, row), x[0], x, reverse=True),
        flow.scan(lambda c, row: (x[1], x), x[0], x),
        flow.scan(lambda c, row: (mt.ones(2), mt.tensor([3, 4])), mt.zeros(2), x),
        flow.cond(x[0, 0] > 0, lambda: (x, x, 1.0), lambda: (x, -x, 2.0)),
        flow.cond(x[0, 0] < 0, lambda: (x, x, 1.0), lambda: (x, -x, 2.0)),
    )


def _unused(flow, x):
    def step(carry, row):
        return (carry[0] + carry[1], carry[1] * row, carry[2] - 1), row * 2

    flow.scan(step, (x[0], x[1], x[2]), x)
    chosen = flow.cond(x.sum() > 0, lambda: (x + 1, x.exp()), lambda: (x - 1, x.sin()))
    return flow.scan(step, (x[0], x[1], x[2]), x)[0][0], flow.scan(step, (x[0],) * 3, x)[1], chosen[1]


def _neighbours(flow, x):
    """Views go in, and results go on into views, joins, sums and another loop."""
    last, ys = flow.scan(lambda c, row: (c + row, mt.concat([c[::-1], row])), x[::2, 0], x[::2, ::-1].T)
    again = flow.scan(lambda c, row: (c * 0.5 + row.sum(), c > 0), last, ys)
    return mt.concat([last, again[0], last]), ys.T, ys.sum(0), again[1]


def _constants(flow, x):
    table = mt.tensor(normal(4, 3))
    last, ys = flow.scan(lambda c, row: (c + row, c), table[0], table)
    return last + x[0, 0], ys, flow.cond(True, lambda: x, lambda: -x), _count_to(flow, 0, lambda v: v + 1, x)


def _narrow_types(flow, x):
    def step(carry, row):
        return (carry[0] ^ (row > 0), carry[1] + (row * 9).astype("int8"), carry[2][:0]), carry[1]

    return flow.scan(step, (x[0] > 0, x[0].astype("int8"), x[0, :0].astype("float64")), x)


@pytest.mark.parametrize("function", [_swaps, _repeats, _unused, _neighbours, _constants, _narrow_types])
def test_the_flow_of_values(path, function):
    assert_as_python(path, function, normal(5, 19))


def _wrappers(flow, x):
    """Each runs a body some times, as the data decides, and brings in a value from outside."""

    def scan(body, value):
        last, ys = flow.scan(lambda c, row: (body(c) * 0.5 + row, c.sum()), value, x[:3], reverse=True)
        return last + ys[1]

    return (
        scan,
        lambda body, value: flow.cond(value.sum() > 0, body, lambda v: body(x[1] - v) * 0.5, value),
        lambda body, value: _count_to(flow, value.argmax() % 3 + 1, lambda v: body(v) * 0.5 - x[2], value),
    )


@pytest.mark.parametrize("outer", range(3), ids=["scan", "cond", "while_loop"])
def test_nesting_with_state_and_random_draws(path, outer):
    def function(flow, x):
        mt.random.seed(3)
        calls, wrappers = mt.State(mt.tensor(0)), _wrappers(flow, x)

        def innermost(value):
            calls.value += 1
            return (value + x[3] + mt.random.uniform(value.shape)).tanh()

        results = [wrappers[outer](lambda v, inner=inner: inner(innermost, v), x[0]) for inner in wrappers]
        return results, calls.value, mt.random.uniform(2)

    assert_as_python(path, function, normal(4, 5))


def test_three_levels(path):
    def function(flow, x):
        scan, cond, loop = _wrappers(flow, x)
        return scan(lambda a: loop(lambda b: cond(lambda c: (c + a * b).tanh(), b), a), x[0])

    assert_as_python(path, function, normal(4, 5))


def test_a_loop_runs_as_long_as_its_data_says(path):
    def collatz(n):
        def step(value):
            return mt.cond(value[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, value[0]), value[1] + 1

        return mt.while_loop(lambda value: value[0] != 1, step, (n, 0))[1]

    program = path.prepare(collatz, mt.Spec((), "int64"))
    assert [int(program(np.array(n))) for n in (1, 2, 27, 6)] == [0, 1, 111, 8]


def test_a_branch_on_a_size(path):
    def function(x):
        n = x.shape[0]
        return [mt.cond(p, lambda: x.sum(), lambda: -1.0) for p in (n > 3, n <= 3, n == 4, n != 4, n % 2)]

    assert path(function, np.ones(4, "float32")) == [4, -1, 4, -1, -1]


def test_sizes_that_a_body_ties_together(path):
    def function(x, first):
        return mt.scan(lambda c, row: (c + row, None), first, x)[0]

    program = path.prepare(function, mt.Spec(("t", "n")), mt.Spec(("m",)))
    assert program(np.ones((3, 2), "float32"), np.ones(2, "float32")).tolist() == [4, 4]
    with pytest.raises(mt.ShapeError):
        program(np.ones((3, 2), "float32"), np.ones(5, "float32"))


def test_a_weight_is_packed_and_stored_once(compiled_path):
    layer = nn.Linear(64, 128, bias=False)

    def function(flow, x):
        def step(c, row):
            return flow.cond(row.sum() > 0, layer, lambda v: layer(-v), c[:, :64] + row), c

        last, _ = flow.scan(step, layer(x[0]), x)
        return _count_to(flow, 2, lambda v: layer(v[:, 64:]), last)

    x = normal(4, 3, 64)
    program = compiled_path.prepare(lambda x: function(mt, x), compiled_path.spec(x))
    assert_all_match(program(x), function(PYTHON, mt.tensor(x)))
    sizes = {"n4": 4, "n3": 3, "n64": 64} if compiled_path.symbolic else {}
    sizes = {name: sizes[name] for name in program.metadata()["entries"][0]["sizes"]}
    assert program.memory_ledger(**sizes)["weights"] == 64 * 128 * 4
    assert "= pack(" not in program.explain("graph")


def test_state_that_only_some_parts_write(path):
    def function(flow, x):
        tests, left, right, read = (mt.State(mt.tensor(float(n))) for n in range(4))
        before = left.value

        def test(value):
            tests.value += read.value
            return tests.value < 10

        def add_to(state, amount):
            state.value += amount
            return left.value - right.value

        def step(carry, row):
            own = mt.State(row[0])
            gap = flow.cond(row[1] > 0, lambda: add_to(left, own.value), lambda: add_to(right, add_to(own, 1)))
            return carry + own.value, gap

        results = flow.scan(step, x[0, 0], x), flow.while_loop(test, lambda v: v + tests.value, x[0])
        return results, before, tests.value, left.value, right.value

    assert_as_python(path, function, normal(6, 2))


def test_no_steps_leave_state_and_the_random_stream_alone(path):
    def function(x):
        mt.random.seed(1)
        calls = mt.State(0)

        def step(carry, row):
            calls.value += 1
            return carry, row + mt.random.normal()

        return mt.scan(step, None, x)[1], calls.value, mt.random.uniform()

    mt.random.seed(1)
    want = np.zeros((0, 2), "float32"), 0, mt.random.uniform().numpy()
    assert_all_match(path(function, normal(0, 2)), want)


class Stream(nn.Module):
    """A GRU that keeps its state, and counts its large inputs."""

    def __init__(self):
        self.gru = nn.GRU(3, 5)
        self.hidden, self.large = mt.State(mt.zeros((1, 5)), persistent=False), mt.State(0, persistent=False)

    def count(self):
        self.large.value += 1

    def forward(self, x):
        output, self.hidden.value = self.gru(x, self.hidden.value)
        mt.scan(lambda _, row: (mt.cond(row.max() > 1, self.count, lambda: None), None), None, x)
        return mt.while_loop(lambda v: (v * v).sum() > 1e6, lambda v: v / 2, output)


@pytest.fixture
def stream():
    """The model, an input, and the output that the whole input gives."""
    model, x = Stream(), normal(9, 3)
    return model, x, model.gru(mt.tensor(x))[0].numpy()


def test_state_streams_between_calls_and_not_between_sessions(compiled_path, stream):
    model, x, want = stream
    program = compiled_path.prepare(model, mt.Spec(("t", 3)))
    other = program.session()
    pieces = [program(x[:4]), other(x[:2]), program(x[:0]), program(x[4:]), other(x[2:])]
    assert_all_match(pieces, [want[:4], want[:2], want[:0], want[4:], want[2:]])
    assert program.get_state()["large"] == (x.max(1) > 1).sum() > 0
    program.reset()
    assert_all_match(program(x), want)


def test_pickling_profiling_and_saving(stream, tmp_path):
    model, x, want = stream
    program = mt.specialize(model, mt.Spec(("t", 3)))
    program(x[:4])
    profile = program.profile(x)
    assert len(profile.launches) == program.metadata()["launches"] and profile.total > 0
    assert_all_match([pickle.loads(pickle.dumps(program))(x[4:]), program(x[4:])], [want[4:]] * 2)
    assert all(program.explain(stage) for stage in ("graph", "plan", "kernels", "loops"))
    artifact = Artifact(program.save(tmp_path, "stream", "native"), "stream")
    assert_all_match(mt.Session(artifact.program(artifact.variants[0]))(x), want)


def test_the_command_checks_loops_against_the_oracle(tmp_path):
    arguments = [f"{__file__}:Stream", "--input", "x:float32:t,3", "--random-weights", "--target", "native"]
    done = CliRunner().invoke(app, ["specialize", *arguments, "--name", "stream", "-o", str(tmp_path)])
    assert done.exit_code == 0 and "oracle" in done.output, done.output


def test_an_index_is_checked_only_where_it_is_used(path):
    table, far = mt.tensor([10.0, 20.0, 30.0]), mt.State(5)

    def function(i):
        def guarded(index):
            return mt.cond(index < 3, lambda: table[index], lambda: -1.0)

        never = mt.while_loop(lambda v: v[0] < 3, lambda v: (v[0] + 1, v[1] + table[i]), (i, 0.0))[1]
        return guarded(i), guarded(far.value), never

    program = path.prepare(function, mt.Spec((), "int64"))
    assert [list(program(np.array(i))) for i in (7, 1)] == [[-1, -1, 0], [20, -1, 40]]


@pytest.mark.parametrize("kind", ["scan", "while_loop"])
def test_an_index_error_ends_a_loop_and_leaves_state_alone(path, kind):
    calls = mt.State(0)

    def function(links):
        if kind == "scan":
            end = mt.scan(lambda at, _: (links[at], None), 0, length=3)[0]
        else:
            end = mt.while_loop(lambda at: at != 2, lambda at: links[at], 0)
        calls.value += 1
        return end, calls.value

    program = path.prepare(function, path.spec(np.arange(3)))
    with pytest.raises(mt.BoundsError):
        program(np.array([1, 9, 2]))
    assert list(program(np.array([1, 2, 2]))) == [2, 1]
