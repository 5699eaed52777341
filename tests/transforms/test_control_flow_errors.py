"""What `scan`, `cond` and `while_loop` refuse, and what they say."""

import pytest

import monotensor as mt
from tests.draws import normal
from tests.transforms.loop_paths import compiled_path as compiled_path
from tests.transforms.loop_paths import path as path

MISTAKES = [
    (mt.ShapeError, "carry must have one shape", lambda x: mt.scan(lambda c, r: (r, None), 0.0, x)),
    (mt.ShapeError, "carry must have one shape", lambda x: mt.scan(lambda c, r: (r, None), 0.0, x[:0])),
    (mt.DTypeError, "carry must have one dtype", lambda x: mt.scan(lambda c, r: (c + r.sum(), None), 0, x)),
    (mt.DTypeError, r"carry .*\(tensor, tensor\).* tensor", lambda x: mt.scan(lambda c, r: (r, None), (x, x), x)),
    (mt.DTypeError, r"carry .* \(tensor, tensor\)", lambda x: mt.scan(lambda c, r: ((r, r), None), x[0], x)),
    (mt.DTypeError, "carry .* None", lambda x: mt.scan(lambda c, r: (r, None), None, x)),
    (mt.DTypeError, "carry .* None", lambda x: mt.scan(lambda c, r: (None, r), x, x)),
    (mt.DTypeError, "'a'.*'b'", lambda x: mt.scan(lambda c, r: ({"b": x}, None), {"a": x}, x)),
    (mt.DTypeError, "must return a pair", lambda x: mt.scan(lambda c, r: c + r, x[0], x)),
    (mt.DTypeError, "not a tensor", lambda x: mt.scan(lambda c, r: (c, "y"), x[0], x)),
    (mt.ShapeError, "one first axis", lambda x: mt.scan(lambda c, r: (c, r), x, (mt.zeros(3), mt.zeros(2)))),
    (mt.ShapeError, "one first axis", lambda x: mt.scan(lambda c, r: (c, r), x, x.sum())),
    (mt.ShapeError, "length=None", lambda x: mt.scan(lambda c, r: (c, r), x)),
    (mt.ShapeError, "length=2", lambda x: mt.scan(lambda c, r: (c, r), x, mt.zeros(3), length=2)),
    (mt.ShapeError, "not negative", lambda x: mt.scan(lambda c, r: (c, r), x, length=-1)),
    (mt.ShapeError, "predicate must be one value", lambda x: mt.cond(x > 0, lambda: x, lambda: x)),
    (mt.DTypeError, "needs functions", lambda x: mt.cond(x.sum() > 0, x, -x)),
    (mt.ShapeError, "condition must be one value", lambda x: mt.while_loop(lambda v: v > 0, lambda v: v, x)),
    (mt.ShapeError, "value must have one shape", lambda x: mt.while_loop(lambda v: True, lambda v: v[0], x)),
    (mt.DTypeError, "value must have one dtype", lambda x: mt.while_loop(lambda v: v < 3, lambda v: v + 0.5, 0)),
    (mt.DTypeError, "value .* structure", lambda x: mt.while_loop(lambda v: True, lambda v: v[:1], (x, x))),
]


def _escape(x):
    kept = []
    mt.scan(lambda c, row: (kept.append(row), None), None, x)
    return kept[0]


def _escape_to_the_other_branch(x):
    kept = []
    return mt.cond(x.sum() > 0, lambda: kept.append(x + 1) or x, lambda: kept[0])


TRACED_MISTAKES = [
    (mt.ShapeError, "branches must have one shape", lambda x: mt.cond(x.sum() > 0, lambda: x, lambda: x[0])),
    (mt.DTypeError, "branches must have one dtype", lambda x: mt.cond(x.sum() > 0, lambda: 1, lambda: 1.0)),
    (mt.DTypeError, "branch.* structure", lambda x: mt.cond(x.sum() > 0, lambda: (x, x), lambda: x)),
    (mt.TraceError, "only at run time", lambda x: mt.scan(lambda c, r: (c if r.sum() > 0 else r, None), x[0], x)),
    (mt.TraceError, "only at run time", lambda x: mt.scan(lambda c, r: (c if x.sum() > 0 else r, None), x[0], x)),
    (mt.TraceError, "outside", _escape),
    (mt.TraceError, "outside", lambda x: _escape(x) + 1),
    (mt.TraceError, "outside", _escape_to_the_other_branch),
]


@pytest.mark.parametrize(("error", "text", "mistake"), MISTAKES)
def test_mistakes(path, error, text, mistake):
    with pytest.raises(error, match=text):
        path(mistake, normal(4, 3))


@pytest.mark.parametrize(("error", "text", "mistake"), TRACED_MISTAKES)
def test_mistakes_that_only_a_trace_sees(compiled_path, error, text, mistake):
    with pytest.raises(error, match=text):
        compiled_path(mistake, normal(4, 3))
