"""A planned call gives what the checked one gave: the same bits, or the same error."""

import threading

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.tensors.plans import PATIENCE, planned
from monotensor.testing.cases import FAMILIES

REPEATS = PATIENCE + 2


def repeated(function, *arguments):
    return [function(*arguments) for _ in range(REPEATS)][-1]


def contents(result):
    arrays = [x.numpy() for x in (result if isinstance(result, tuple | list) else [result])]
    return [(x.dtype, x.shape, x.tobytes()) for x in arrays]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plan_gives_the_same_bits(family):
    for case in FAMILIES[family]:
        for sizes in case.sizes[:2]:
            tensors = [mt.tensor(array) for array in case.arrays(sizes)]
            inputs = [x for x, operand in zip(tensors, case.operands, strict=True) if not operand.weight]
            function = case.bind(tensors)
            first = contents(function(*inputs))
            assert contents(repeated(function, *inputs)) == first, case.name
            assert contents(repeated(planned(function), *inputs)) == first, case.name


def test_a_plan_replaces_the_function_and_takes_new_values():
    calls = []

    @planned
    def function(x, parts, *, scale):
        calls.append(None)
        return (x + parts[0]) * scale, parts[1].sum()

    for value in range(3 * REPEATS):
        x = mt.tensor([value])
        a, b = function(x, [x + 1, x + 2], scale=3)
        assert (a.tolist(), b.tolist()) == ([6 * value + 3], value + 2)
    assert len(calls) == PATIENCE + 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_planned_layers(dtype):
    with mt.use_backend(mt.NdArray(float=dtype)):
        image, sequence, lengths = mt.random.normal((2, 4, 9, 8)), mt.random.normal((5, 2, 4)), mt.tensor([5, 3])
        layers = nn.Sequential(
            *(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2), nn.GroupNorm(2, 8)),
            *(nn.ConvTranspose2d(8, 8, 3, 2, groups=8), nn.AvgPool2d(3, 1, 1), nn.AdaptiveAvgPool2d(4), nn.SiLU()),
        ).eval()
        assert contents(layers(image)) == contents(repeated(layers, image))
        for layer in (nn.RNN(4, 3), nn.RNN(4, 3, nonlinearity="relu"), nn.GRU(4, 3), nn.LSTM(4, 3, bidirectional=True)):
            for given in ((sequence,), (sequence, None, lengths), (sequence[:0],)):
                assert contents(layer(*given)[0]) == contents(repeated(layer, *given)[0])


def test_a_planned_scan_of_numbers():
    calls = []

    @planned
    def running_sums(x, scale):
        calls.append(None)
        return mt.scan(lambda total, item: (total + item * scale, total), x[0] * 0, x, reverse=True)

    for _ in range(REPEATS):
        assert [y.tolist() for y in running_sums(mt.arange(4), mt.tensor(2))] == [12, [12, 10, 6, 0]]
    assert len(calls) == PATIENCE + 1


def test_numbers_that_compare_equal_have_their_own_plans():
    x, truth = mt.ones(2), mt.tensor([True])
    assert [np.signbit(repeated(mt.multiply, x, zero).numpy()[0]) for zero in (0.0, -0.0)] == [False, True]
    assert [repeated(mt.add, truth, one).dtype for one in (True, 1, 1.0)] == ["bool", "int64", "float32"]
    repeated(x.reshape, (2, 1))
    with pytest.raises(mt.DTypeError):
        x.reshape((2.0, 1))


def test_a_call_that_reads_values_is_never_planned():
    x, state = mt.arange(9), mt.State(0)
    plus_state = planned(lambda x: x + state.value)
    for n in range(REPEATS):
        state.value = n
        assert x[: mt.tensor(n)].shape == (n,)
        assert plus_state(x)[0].item() == n


def test_a_plan_checks_indices_and_names_the_users_line():
    x = mt.arange(3)
    repeated(x.take, mt.tensor([1]))
    with pytest.raises(mt.BoundsError, match=r"(?s)index 3 is out of range.*test_plans\.py"):
        x.take(mt.tensor([3]))


def test_a_plan_keeps_to_its_backend():
    wide = mt.NdArray(float="float64")
    for backend in (mt.get_backend(), wide):
        result = repeated(mt.sqrt, mt.arange(3, backend=backend))
        assert result.backend is backend and result.dtype == backend.float_dtype


def test_a_backends_own_method_is_always_called():
    class Counting(mt.TableBackend):
        name, table, calls = "counting", mt.NdArray.table, 0
        from_numpy = wrap = mt.NdArray.wrap
        to_numpy = mt.NdArray.to_numpy

        def tanh(self, x):
            self.calls += 1
            return x

    x = mt.ones(2, backend=Counting())
    repeated(mt.tanh, x)
    assert x.backend.calls == REPEATS


def test_numpy_stays_quiet_in_every_thread_and_keeps_the_users_settings():
    x, results = mt.zeros(100_000), []

    def divide():
        with np.errstate(all="raise"):
            results.append(repeated(mt.divide, x, x).isnan().all().item() and np.geterr()["invalid"] == "raise")

    threads = [threading.Thread(target=divide) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 4


def test_a_call_that_depends_on_the_default_backend_follows_it():
    pair, x = planned(lambda x: (x, mt.zeros(1))), mt.ones(1)
    assert repeated(pair, x)[1].dtype == "float32"
    with mt.use_backend(mt.NdArray(float="float64")):
        assert repeated(pair, x)[1].dtype == "float64"
