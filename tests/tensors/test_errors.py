"""Bad input raises one of our errors, which says what was wrong and where."""

import numpy as np
import pytest

import monotensor as mt

X, PLACES = np.ones((2, 3), "float32"), np.zeros(2, "int32")

MISTAKES = [
    (lambda x, i: x + x.T, mt.ShapeError, r"add.*\(2, 3\) and \(3, 2\)"),
    (lambda x, i: x @ x, mt.ShapeError, r"matmul.*\(2, 3\) by \(2, 3\)"),
    (lambda x, i: x @ 2, mt.ShapeError, r"multiply with \*"),
    (lambda x, i: (x > 0) @ (x.T > 0), mt.DTypeError, "matmul.*bool.*astype"),
    (lambda x, i: x.reshape(4, -1), mt.ShapeError, r"reshape \(2, 3\)"),
    (lambda x, i: x.reshape(-1, -1), mt.ShapeError, "the -1 could be any size"),
    (lambda x, i: x.reshape(-2, -3), mt.ShapeError, "not negative"),
    (lambda x, i: x.reshape(2.0, 3), mt.DTypeError, "needs integers"),
    (lambda x, i: x.permute(0, 0), mt.ShapeError, "names an axis twice"),
    (lambda x, i: x.permute(0), mt.ShapeError, "each axis"),
    (lambda x, i: x.squeeze(0), mt.ShapeError, "only axes of size 1"),
    (lambda x, i: x.broadcast_to((4, 3)), mt.ShapeError, "only axes of size 1 stretch"),
    (lambda x, i: x.split(2, 1), mt.ShapeError, "2 equal parts"),
    (lambda x, i: x.sum(2), mt.ShapeError, "sum: axis 2 .* from -2 to 1"),
    (lambda x, i: x[:0].argmax(0), mt.ShapeError, "argmax of no elements"),
    (lambda x, i: mt.concat([x, x.T]), mt.ShapeError, "differ only on axis 0"),
    (lambda x, i: mt.concat([x, x[0]]), mt.ShapeError, "concat"),
    (lambda x, i: mt.concat([]), mt.ShapeError, "at least one"),
    (lambda x, i: mt.stack([]), mt.ShapeError, "at least one"),
    (lambda x, i: x[2], mt.BoundsError, "index 2 .* size 2"),
    (lambda x, i: x[0, 0, 0], mt.BoundsError, "too many indices"),
    (lambda x, i: x[:0][i], mt.BoundsError, "empty axis"),
    (lambda x, i: x[0.5], mt.DTypeError, "needs integers"),
    (lambda x, i: x[x], mt.DTypeError, "indices must be integers"),
    (lambda x, i: x[[[0], [0, 1]]], mt.ShapeError, "uneven length"),
    (lambda x, i: x[::0], mt.ShapeError, "step cannot be 0"),
    (lambda x, i: x[i, [0, 1, 2]], mt.ShapeError, "indexing cannot broadcast"),
    (lambda x, i: mt.take_along_axis(x, i, 1), mt.ShapeError, "same rank"),
    (lambda x, i: x & x, mt.DTypeError, "bitwise_and takes Int or Bool.*float32"),
    (lambda x, i: -(x > 0), mt.DTypeError, "negative"),
    (lambda x, i: i + 2**31, mt.DTypeError, "does not fit int32"),
    (lambda x, i: x + "1", mt.DTypeError, "str is not a tensor"),
    (lambda x, i: mt.maximum(x, np.complex64(1j)), mt.DTypeError, "complex"),
    (lambda x, i: x + mt.State(X), mt.DTypeError, r"\.value"),
    (lambda x, i: x.astype("longdouble"), mt.DTypeError, "not a supported element type"),
    (lambda x, i: x.astype(None), mt.DTypeError, "not a supported element type"),
    (lambda x, i: x.bitcast("int64"), mt.DTypeError, "one width"),
    (lambda x, i: x.__setitem__(0, 1), mt.DTypeError, "immutable"),
    (lambda x, i: mt.layer_norm(x, 2), mt.ShapeError, r"ends with \(2,\)"),
    (lambda x, i: mt.attention(x, x.T, x.T), mt.ShapeError, "attention needs q"),
    (lambda x, i: mt.attention(x[0], x, x), mt.ShapeError, "two axes or more"),
    (lambda x, i: mt.attention(x, x, x, i), mt.DTypeError, "mask != 0"),
    (lambda x, i: mt.attention(x, x, x, x > 0), mt.ShapeError, "attention's mask"),
    (lambda x, i: mt.attention(x, x, x, kv_length=i), mt.ShapeError, "kv_length"),
    (lambda x, i: mt.attention(x, x, x, kv_length=1.5), mt.DTypeError, "Int"),
    (lambda x, i: mt.zeros(-1), mt.ShapeError, "not negative"),
    (lambda x, i: mt.arange(0, 5, 0), mt.ShapeError, "step"),
    (lambda x, i: mt.arange(np.inf), mt.ShapeError, "finite"),
    (lambda x, i: mt.tensor([300], "uint8"), mt.DTypeError, "300 does not fit uint8"),
    (lambda x, i: mt.tensor([-1, 2**63]), mt.DTypeError, "does not fit int64"),
]


@pytest.mark.parametrize(("function", "error", "message"), MISTAKES)
def test_a_mistake_is_the_same_error_eager_and_traced(function, error, message):
    for attempt in (lambda: function(mt.tensor(X), mt.tensor(PLACES)), lambda: mt.specialize(function, X, PLACES)):
        with pytest.raises(error, match=message) as caught:
            attempt()
        assert str(caught.value).endswith(f"{__file__}:{function.__code__.co_firstlineno}")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "mt.where"),
        (lambda x: x if x.shape[0] == 3 else -x, "cannot branch on n == 3"),
        (lambda x: list(x), "a Python number is needed"),
    ],
)
def test_python_cannot_see_what_only_a_call_knows(function, message):
    with pytest.raises(mt.TraceError, match=message):
        mt.specialize(function, mt.Spec(("n",)))


def test_an_error_from_inside_an_eager_operation_names_the_users_line():
    with pytest.raises(mt.BoundsError, match=r"index 5 .* size 2") as caught:
        mt.tensor(X)[[5]]
    assert __file__ in caught.value.location


def test_only_one_element_is_a_number():
    with pytest.raises(mt.ShapeError, match=r"shape \(2, 3\) is not one value"):
        bool(mt.tensor(X))
