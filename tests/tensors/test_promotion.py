"""Which dtype mixed operands give, and that comparisons never round an integer to fit."""

import itertools

import numpy as np
import pytest

import monotensor as mt
from monotensor.testing.operands import DTYPES, INTEGERS

RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


def rank(dtype):
    return RANK[np.dtype(dtype).kind]


def test_tensors_with_axes():
    for a, b in itertools.product(DTYPES, repeat=2):
        x, y = mt.ones(2, a), mt.ones(2, b)
        want = np.promote_types(a, b) if rank(a) == rank(b) else max(a, b, key=rank)
        if rank(want) > max(rank(a), rank(b)):
            with pytest.raises(mt.DTypeError, match="no integer type holds both"):
                x + y
        else:
            assert {z.dtype for z in (x + y, mt.concat([x, y]), mt.where(x, x, y))} == {np.dtype(want)}, (a, b)


def test_a_tensor_of_rank_zero_matters_only_if_its_kind_is_higher():
    for a, b in itertools.product(DTYPES, repeat=2):
        assert (mt.ones(2, a) * mt.ones((), b)).dtype == (b if rank(b) > rank(a) else a), (a, b)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_never_widen_a_tensor(dtype):
    for numbers, own in [((True, np.True_), "bool"), ((3, np.int64(3)), "int64"), ((0.5, np.float64(2)), "float32")]:
        for number, shape in itertools.product(numbers, [(), (2,)]):
            x = mt.ones(shape, dtype)
            assert (x * number).dtype == (number * x).dtype == (own if rank(own) > rank(dtype) else dtype)


@pytest.mark.parametrize("float", ["float32", "float64"])
def test_a_float_result_from_integers_has_the_backends_float_type(float):
    x = mt.ones(2, "int16", mt.NdArray(float=float))
    assert {y.dtype.name for y in (x / x, x * 0.5, x.sqrt(), x.mean(), x.softmax(), mt.atan2(x, x), x**0.5)} == {float}


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_integer_sums_are_int64(dtype):
    x = mt.ones(300, dtype)
    assert (x.sum().dtype, x.prod().dtype, x.max().dtype, x.sum().item()) == ("int64", "int64", dtype, 300)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_comparisons_with_integers_beyond_the_dtype_are_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = mt.tensor([low, high], dtype)
    for beyond in (low - 1, high + 1, -(2**70), 2**70):
        assert (x < beyond).tolist() == (beyond >= x).tolist() == [beyond > high] * 2
        assert (x > beyond).tolist() == (beyond <= x).tolist() == [beyond < low] * 2
        assert (x != beyond).all() and not (x == beyond).any()
    assert not (mt.tensor([0], "int8") == mt.tensor(256)).any()


def test_new_tensors():
    made = [mt.tensor(data) for data in (1.5, [1.5], 1, [1], True, [], np.ones(1), np.float64(1), np.ones(1, ">i2"))]
    names = "float32 float32 int64 int64 bool float32 float64 float64 int16"
    assert [x.dtype for x in made] == names.split()
    assert mt.tensor([1, 2**64 - 1], "uint64").tolist() == [1, 2**64 - 1]
