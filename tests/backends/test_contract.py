"""The backend contract, as another backend would meet it, and the choice of backend."""

import threading

import numpy as np
import pytest

import monotensor as mt


class Counting(mt.TableBackend):
    """NdArray's primitives under another name, with one composed operation overridden."""

    name = "counting"
    table = mt.NdArray.table
    softmaxes = 0

    def wrap(self, native):
        array = np.asarray(native)
        return mt.Tensor(array, self, array.shape, array.dtype)

    from_numpy = wrap

    def to_numpy(self, x):
        return x.native

    def softmax(self, x, *, axis):
        self.softmaxes += 1
        return super().apply(mt.Backend.softmax, x, axis=axis)


def test_a_table_of_primitives_gives_every_operation():
    backend, x = Counting(), np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)

    def model(x):
        return mt.attention(x, x, mt.layer_norm(x), causal=True).softmax().mean(0)

    result = model(mt.tensor(x, backend=backend))
    assert result.backend is backend and backend.softmaxes == 1
    np.testing.assert_array_equal(result, model(mt.tensor(x)))


def test_an_incomplete_table_is_refused_when_the_class_is_made():
    with pytest.raises(mt.BackendError, match="lacks the primitives gather, tanh"):

        class Partial(Counting):
            table = {name: f for name, f in Counting.table.items() if name not in ("tanh", "gather")}  # noqa: RUF012


def test_mixed_operands_need_a_default():
    a, b = mt.ones(2), mt.ones(2, backend=Counting)
    with pytest.raises(mt.BackendError, match=r"\.to\(backend\)"):
        a + b
    assert (b + np.ones(2, np.float32)).backend is b.backend
    assert a.to("CPU") is a
    with mt.use_backend(Counting):
        assert (a + b).backend is b.backend


def test_use_backend_holds_for_one_thread():
    seen = []
    with mt.use_backend(mt.NdArray(float="float64")):
        other = threading.Thread(target=lambda: seen.append(mt.ones(1).dtype))
        other.start()
        other.join()
        seen.append(mt.ones(1).dtype)
    assert [*seen, mt.ones(1).dtype] == [mt.float32, mt.float64, mt.float32]


def test_set_backend_holds_until_it_is_reset():
    assert mt.available_backends()[0] == "ndarray"
    mt.set_backend(Counting)
    try:
        assert mt.ones(1).backend is mt.get_backend(Counting)
    finally:
        mt.set_backend(None)
    assert mt.get_backend() is mt.get_backend("cpu")
